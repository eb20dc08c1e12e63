"""A convolution's window with its weights, and ways to reshape both to fill the tensor cores."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nncc.compiler.ir import scalar
from nncc.compiler.ir.algebra import Dim, Symbol, ceil_div
from nncc.compiler.ir.products import Axes, Form
from nncc.compiler.ir.rewrite import substitute
from nncc.compiler.ir.scalar import Apply, Test, Value
from nncc.compiler.kernels.common.functors import Place
from nncc.compiler.kernels.common.window import Window, WindowAxis, window_axis, window_of


@dataclass(frozen=True)
class Filter(Window):
    """Each output is the sum of `pixel` times `weight`, over the taps and the channels."""

    groups: Axes  # the images that have weights of their own
    n: Axes  # the outputs at one position
    weight: Value  # over groups, N, taps and channels
    present: Value  # over the same: false where the weight is a zero that only fills the window
    replaced: Place  # the GEMM's axes, where those above have taken their place


def filter_of(form: Form) -> Filter | None:
    if len(form.m) < 2 or not (found := window_of(form.a, form.m[-2:], form.k, reversible=True)):
        return None
    weight, present = (substitute(x, found.flips) for x in (form.b, form.present))
    window = (*form.batch, *form.m[:-2]), found.y, found.x, found.channels, found.pixel
    return Filter(*window, form.batch, form.n, weight, present, {})


def pointwise_filter(form: Form) -> Filter | None:
    """A 1x1 layer as a window of one tap, which only a pool after it makes worth while."""
    if len(form.m) < 2:
        return None
    y, x = map(window_axis, form.m[-2:])
    pixel = substitute(form.a, {axis.position: axis.coordinate.dim for axis in (y, x)})
    window = (*form.batch, *form.m[:-2]), y, x, form.k, pixel
    return Filter(*window, form.batch, form.n, form.b, form.present, {})


def phased(window: Filter) -> Filter | None:
    """Makes groups of the phases of a transposed convolution's stride, where they miss some taps.

    A 4x4 filter at stride 2 is a window of 3x3, but each phase has weights for only 2x2 of it.
    """
    rows, y = _phased_along(window, window.y)
    both, x = _phased_along(rows, window.x)
    return None if both is window else replace(both, y=y, x=x)


def _phased_along(window: Filter, old: WindowAxis) -> tuple[Filter, WindowAxis]:
    for phase in window.n if old.dilation == 1 else ():
        if (first := _first_tap(window.weight, phase, old.tap)) is not None:
            new = window_axis(old.position, scalar.variable("k", old.taps - 1), old.stride)
            grouped = replace(
                window,
                groups=(phase, *window.groups),
                images=(phase, *window.images),
                n=tuple(axis for axis in window.n if axis is not phase),
                pixel=substitute(window.pixel, {old.coordinate: new.coordinate.dim + first}),
                weight=substitute(window.weight, {old.tap: new.tap.dim + first}),
                present=substitute(window.present, {old.tap: new.tap.dim + first}),
            )
            return grouped, new
    return window, old


def _first_tap(weight: Value, phase: Symbol, tap: Symbol) -> Dim | None:
    """If the early phases have no weight at the last tap, and the late ones none at the first."""
    if not any(isinstance(x, Test) and {phase, tap} <= x.symbols for x in scalar.walk(weight)):
        return None
    phases = range(phase.high + 1)
    early = sum(_is_zero(substitute(weight, {phase: n, tap: tap.top})) for n in phases)
    ends = ({phase: n, tap: tap.top if n < early else 0} for n in phases)
    if not all(_is_zero(substitute(weight, end)) for end in ends):
        return None
    return (phase.dim + phase.extent - early) // phase.extent


def _is_zero(x: Value) -> bool:
    match x:
        case Apply(_, "multiply" | "divide", (scaled, _)):  # as by a batch norm
            return _is_zero(scaled)
    return scalar.is_number(x, 0)


def folded(window: Filter, count: int) -> Filter:
    """Fills N when filters are few: `count` neighbouring outputs become one wider window's."""
    old, phase = window.x, scalar.variable("phase", count)
    position = scalar.variable("x", ceil_div(old.position.extent, count))
    new = window_axis(position, scalar.variable("k", old.span(count)), count * old.stride)
    return replace(
        _at_tap(window, new.tap.dim - phase.dim * old.stride),
        x=replace(new, coordinate=old.coordinate),
        n=(phase, *window.n),
        replaced={old.position: position.dim * count + phase.dim},
    )


def packed(window: Filter, shift: int) -> Filter:
    """Fills K when channels are few: the pixels of a stride, from `shift` early, become one's."""
    old, stride = window.x, window.x.stride
    phase = scalar.variable("phase", stride)
    new = window_axis(old.position, scalar.variable("k", ceil_div(old.taps + shift, stride)))
    within = phase.dim - shift
    return replace(
        _at_tap(window, new.tap.dim * stride + within),
        x=new,
        channels=(phase, *window.channels),
        pixel=substitute(window.pixel, {old.coordinate: new.coordinate.dim * stride + within}),
    )


def unrolled(window: Filter) -> Filter:
    """Fills K when channels are few and taps many: a whole row of the window becomes one pixel."""
    old, new = window.x, window_axis(window.x.position)
    place = new.coordinate.dim * old.stride + old.tap.dim * old.dilation
    pixel = substitute(window.pixel, {old.coordinate: place})
    return replace(window, x=new, channels=(old.tap, *window.channels), pixel=pixel)


def _at_tap(window: Filter, place: Dim) -> Filter:
    """With the weights of the horizontal tap at `place`, and zeros where there is no such tap."""
    tap = window.x.tap
    inside = scalar.inside([place], [tap.extent])
    weight, present = (substitute(x, {tap: place}) for x in (window.weight, window.present))
    return replace(window, weight=scalar.where(inside, weight, 0), present=inside & present)
