"""Convolutions of any rank, as sums of products."""

from collections.abc import Callable, Sequence
from typing import Any

from nncc.compiler.ir import algebra, context, scalar
from nncc.compiler.ir.algebra import Dim, Shape
from nncc.compiler.ir.functions import along, concat, narrow, replaced
from nncc.compiler.ir.scalar import Value
from nncc.compiler.ir.tensor import Interpolated, Map, Tensor, compute
from nncc.compiler.onnx.operators.windows import (
    Window,
    per_axis,
    sliding_window,
    spacing,
    split_padding,
)
from nncc.compiler.onnx.registry import op

Reader = Callable[[Dim, Dim, Shape, Shape], Value]  # from an image, channel, tap and position


@op
def Conv(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int = 1, **rest: Any
) -> Tensor:
    window = sliding_window(x.shape[2:], kernel_of(x, w, group, rest.pop("kernel_shape", ())), rest)
    origin, position = [0] * (x.rank - 2), x.index[2:]
    in_place = window.output == x.shape[2:] and tuple(window.source(position, origin)) == position
    is_1x1 = group == 1 and in_place and all(size == 1 for size in w.shape[2:])
    if is_1x1 and (y := _before_enlarging(x, w, bias)) is not None:
        return y

    def read(n: Dim, channel: Dim, tap: Shape, position: Shape) -> Value:
        return x.padded((n, channel, *window.source(position, tap)))

    return convolve(x, w, bias, group, window, read)


def _before_enlarging(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor | None:
    """A 1x1 layer on enlarged maps, or on a Concat with some, applied while they are small."""
    pieces = [part for part, _ in x.parts] if type(x) is Map else []
    if not pieces or any(replaced(part.shape, 1) != replaced(x.shape, 1) for part in pieces):
        pieces = [x]
    terms, others = list[Tensor](), list[tuple[Tensor, Tensor]]()
    if x.shape[1] != w.shape[1] or not any(_gains(part, w.shape[0]) for part in pieces):
        return None
    start: Dim = 0
    for part in pieces:
        own, start = narrow(w, 1, start, part.shape[1]), start + part.shape[1]
        if isinstance(part, Interpolated) and _gains(part, w.shape[0]):
            terms.append(part.resize(Conv(part.source, own)))
        else:
            others.append((part, own))
    if others:  # It comes last, so that the sum can be its epilogue.
        terms.insert(0, Conv(*(concat(some, 1) for some in zip(*others, strict=True))))
    return sum(terms[1:], _biased(terms[0], bias))


def _gains(part: Tensor, filters: Dim) -> bool:
    """Whether the layer would have at most half the pixels, and the Resize no more channels."""
    enlarged = isinstance(part, Interpolated) and 2 * part.source.capacity <= part.capacity
    return enlarged and algebra.at_most(filters, part.shape[1])


def convolve(
    x: Tensor, w: Tensor, bias: Tensor | None, group: int, window: Window, read: Reader
) -> Tensor:
    filters, depth = w.shape[:2]
    context.require_equal(x.shape[1], depth * group, "channel counts")

    def element(n: Dim, f: Dim, *position: Dim) -> Value:
        first = f // (filters // group) * depth
        return scalar.dot(
            w.shape[1:], lambda c, *tap: (read(n, first + c, tap, position), w.at(f, c, *tap))
        )

    return _biased(compute((x.shape[0], filters, *window.output), element), bias)


@op
def ConvTranspose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **rest: Any,
) -> Tensor:
    kernel = kernel_of(x, w, group, rest.pop("kernel_shape", ()))
    context.require_equal(x.shape[1], w.shape[0], "channel counts")
    rank, depth, width = x.rank - 2, w.shape[0] // group, w.shape[1]
    auto_pad, pads, strides, dilations = spacing(rank, **rest)
    extra = per_axis(output_padding, rank, 0, "output_padding")
    before: list[Dim] = list(pads[:rank])
    sizes, taps = [], []
    # Without a stride, a step of the sum goes straight to the next tap of a dilated filter.
    hops = [d if stride == 1 else 1 for stride, d in zip(strides, dilations, strict=True)]
    for n, (size, stride) in enumerate(zip(x.shape[2:], strides, strict=True)):
        span = (kernel[n] - 1) * dilations[n] + 1
        whole = (size - 1) * stride + span + extra[n]
        sizes.append(whole - pads[n] - pads[n + rank])
        if output_shape or auto_pad.startswith("SAME"):
            same = algebra.least(size * stride, whole)
            sizes[n] = output_shape[n - rank] if output_shape else same
            before[n] = split_padding(algebra.greatest(whole - sizes[n], 0), auto_pad)[0]
        # An output sums only the taps of its own phase, so nothing multiplies an inserted zero.
        taps.append(algebra.ceil_div(span + -before[n] % stride, stride * hops[n]))

    def element(n: Dim, f: Dim, *position: Dim) -> Value:
        def factors(c: Dim, *steps: Dim) -> tuple[Value, Value, Value]:
            source, reach = [], []
            along_axes = zip(position, steps, strides, before, hops, strict=True)
            for p, step, stride, pad, hop in along_axes:
                shift = algebra.ceil_div(pad, stride) - step * hop
                source.append(p // stride + shift)
                reach.append(p % stride + pad - shift * stride)
            channel, spaced = f // width * depth + c, list(zip(reach, dilations, strict=True))
            place = (channel, f % width, *(r // d for r, d in spaced))
            on_tap = scalar.holds(*(-(r % d) for r, d in spaced))
            present = on_tap & scalar.inside(place, w.shape)
            return x.padded((n, channel, *source)), w.at(*place), present

        return scalar.dot((depth, *taps), factors)

    # Rounded up to whole strides, the phases join the GEMM's N. The surplus is cut off later.
    rounded = [algebra.ceil_div(size, s) * s for size, s in zip(sizes, strides, strict=True)]
    y = _biased(compute((x.shape[0], width * group, *rounded), element), bias)
    return y if rounded == sizes else compute((*y.shape[:2], *sizes), y.at)


def kernel_of(x: Tensor, w: Tensor, group: int, kernel_shape: Sequence[int]) -> Shape:
    if x.rank != w.rank or x.rank < 3 or tuple(kernel_shape) not in ((), w.shape[2:]):
        raise ValueError(f"cannot convolve {x} with {w}")
    if group < 1 or w.shape[0] % group != 0:
        raise ValueError(f"cannot split {w} into {group} groups")
    return w.shape[2:]


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is not None:
        context.require_equal(bias.size, y.shape[1], "sizes of the bias and the channels")
    return y if bias is None else y + along(bias, 1, y.rank)
