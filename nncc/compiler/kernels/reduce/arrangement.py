"""Lays out a stage's formula: which axes are rows, what is a vector, and who shares a row."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

from nncc.base.dtypes import DType
from nncc.compiler.ir import algebra, scalar
from nncc.compiler.ir.algebra import Dim, Symbol, high
from nncc.compiler.ir.products import Axes, arrange, split_digits, term_of, volume
from nncc.compiler.ir.program.storage import Layouts, main_load
from nncc.compiler.ir.rewrite import rewrite_loops, substitute
from nncc.compiler.ir.scalar import ElementIndex, Product, Reduce, Value
from nncc.compiler.ir.tensor import Load, Tensor, loads
from nncc.compiler.kernels.common.functors import elements, vector_width

SHORT_LOOP = 32  # a window of this many taps is unrolled in one thread
WARP = 32


@dataclass(frozen=True)
class Formula:
    body: Value
    place: Value  # the element that it writes
    axes: Axes  # in the order of that element's memory
    narrowed: Mapping[Tensor, DType] = field(default_factory=dict)  # weights stored in fewer bits

    @cached_property
    def loops(self) -> list[Reduce]:
        return outermost(self.body)


def formula_of(
    target: Tensor, body: Value, layouts: Layouts, given: Collection[Symbol] = ()
) -> Formula:
    """`given` axes are the caller's to set.

    An axis that addresses take apart by division is split. So the channels of a normalisation's
    group share their statistics, and a channel shuffle can move vectors.
    """

    def split(axes: list[Symbol], x: Value) -> tuple[Axes, dict[Symbol, Dim]]:
        offsets = [layouts.offset(load) for load in loads(x)]
        return split_digits(axes, offsets)

    def as_reduction(loop: Reduce, inside: Value) -> Value:
        found = scalar.bind(type(loop), loop.operator, loop.variables, inside)
        if isinstance(found, Product):
            form = arrange(found, ())
            return scalar.bind(Reduce, "add", form.k, term_of(form.a, form.b, form.present))
        variables, digits = split([*loop.variables], inside)
        return scalar.bind(Reduce, loop.operator, variables, substitute(inside, digits))

    body, ordered = rewrite_loops(body, as_reduction), layouts[target].order
    axes = [a for a in (target.axes[n] for n in ordered) if a.top != 0 and a not in given]
    parts, digits = split(axes, body)
    return Formula(substitute(body, digits), substitute(target.at(*target.index), digits), parts)


def outermost(body: Value) -> list[Reduce]:
    """The reductions that depend on no other's variable."""
    loops = [x for x in scalar.walk(body) if isinstance(x, Reduce)]
    counters = {variable for loop in loops for variable in loop.variables}
    return [loop for loop in loops if loop.symbols.isdisjoint(counters)]


@dataclass(frozen=True)
class Arrangement:
    body: Value
    place: Value  # the element that it writes
    outer: Axes  # these count the rows
    inner: Axes  # and these the vectors of a row, which share its reductions
    element: ElementIndex
    across: bool  # neighbours in memory belong to neighbouring rows, and not to one
    narrowed: Mapping[Tensor, DType]  # as in its formula
    group_size: int = 1  # the threads that share a row
    interleaved: int = 1  # the groups whose threads alternate, so that their loads coalesce
    guard: Value | None = None  # of the store
    known: dict[Any, Any] = field(default_factory=dict, compare=False)  # shared with its copies

    @property
    def count(self) -> Dim:
        return volume(self.outer)

    @cached_property
    def loops(self) -> list[Reduce]:
        return outermost(self.body)

    @property
    def length(self) -> int:
        """The most work that a thread group could divide."""
        return max(map(high, (volume(self.inner), *(loop.extent for loop in self.loops))))

    @property
    def span(self) -> int:
        """The neighbouring threads among which a thread group lies."""
        return self.group_size * self.interleaved

    @property
    def threads(self) -> Dim:
        return algebra.ceil_div(self.count, self.interleaved) * self.span

    def shared_bytes(self, threads: int) -> int:
        """Where the warps of a thread group meet: a vector of the widest type for each."""
        vectors = threads // WARP * self.interleaved if self.span > WARP else 0
        return vectors * (self.element.high + 1) * 8


@dataclass(frozen=True)
class Space:
    """A formula's arrangements, each worked out once for all the searches among them."""

    formula: Formula
    layouts: Layouts

    @cached_property
    def widest(self) -> int:
        moved = (x for x in loads(self.formula.body, self.formula.place) if not x.tensor.steady)
        return 8 if any(self.layouts[x.tensor].dtype.itemsize < 4 for x in moved) else 4

    @cached_property
    def vectors(self) -> Callable[[int, bool], Arrangement]:
        return cache(partial(arranged, self.formula, self.layouts))

    def guess(self, threads: int, largest: int) -> Arrangement:
        return with_groups(self.vectors(self.widest, False), threads, largest)


def arranged(formula: Formula, layouts: Layouts, widest: int, transposed: bool) -> Arrangement:
    """With a thread for each row.

    Vectors lie along the reductions when that is how memory runs, and else along the outputs.
    `transposed` takes the other way, which in a map coalesces the loads and not the stores.
    """
    body, axes, loops = formula.body, list(formula.axes), formula.loops
    outer = [a for a in axes if not loops or any(a in loop.symbols for loop in loops)]
    inner = [axis for axis in axes if axis not in outer]
    along_loops = any(_contiguous(loop, layouts, 8)[1] > 1 for loop in loops) and not transposed
    home = inner if axes[-1:] == inner[-1:] else [] if along_loops else outer
    element = elements(vector_width(home[-1].extent, widest) if home else 1)
    digits = split_last(home, element)
    body = substitute(body, digits)
    body = vectorised(body, layouts, widest if home is not outer or element.top == 0 else 1)
    if transposed and not loops:
        outer = list(layouts.sorted(outer, main_load(body)))
    across = bool(loops and outer) and _rows_alternate(outer[-1], body, layouts)
    place = substitute(formula.place, digits)
    return Arrangement(body, place, (*outer,), (*inner,), element, across, formula.narrowed)


def with_groups(rows: Arrangement, threads: int, largest: int) -> Arrangement:
    """A first guess at groups that keep about `threads` busy, and span at most `largest`.

    Neighbours share a contiguous row. Otherwise threads join only to fill the GPU.
    """
    count, length, group_size = high(rows.count), rows.length, 1
    if rows.across and length <= SHORT_LOOP:
        return rows
    interleaved = 1 << (min(rows.outer[-1].high + 1, 4) - 1).bit_length() if rows.across else 1
    while group_size * interleaved < largest and 2 * group_size <= length:
        coalesces = not rows.across and group_size < 8
        least = group_size * (8 if rows.across else 2)
        idle = 2 * count * group_size <= threads and length >= least
        if not coalesces and not idle:
            break
        group_size *= 2
    return replace(rows, group_size=group_size, interleaved=interleaved if group_size > 1 else 1)


def _rows_alternate(axis: Symbol, body: Value, layouts: Layouts) -> bool:
    """Whether the rows along the axis are interleaved in the largest activation's memory."""
    counters = [v for loop in outermost(body) for v in loop.variables]
    moving = [load for load in loads(body) if not load.symbols.isdisjoint(counters)]
    load = main_load(*moving)
    if load is None or axis not in load.symbols:
        return False
    offset = layouts.offset(load)

    def stride(variable: Symbol) -> int:
        return abs(high(algebra.substitute(offset, {variable: variable.dim + 1}) - offset))

    return stride(axis) <= max(map(stride, counters))


def split_last(axes: list[Symbol], element: ElementIndex) -> dict[Symbol, Dim]:
    """Replaces the last axis, in place, by one that counts vectors."""
    if element.top == 0:
        return {}
    axis, axes[-1] = axes[-1], scalar.variable(axes[-1].name, axes[-1].extent // element.extent)
    return {axis: axes[-1].dim * element.extent + element.dim}


def _contiguous(loop: Reduce, layouts: Layouts, widest: int) -> tuple[list[Symbol], int]:
    """The loop's variables in the order of memory, and the vector that the last one allows."""
    moving = [x for x in scalar.walk(loop.body) if not x.symbols.isdisjoint(loop.variables)]
    read = [x for x in moving if isinstance(x, Load)]
    load = max(read, key=lambda x: (not x.tensor.steady, x.tensor.capacity), default=None)
    variables = list(layouts.sorted(loop.variables, load))
    if load is None or not variables or any(isinstance(x, Reduce) for x in moving):
        return variables, 1
    rest = layouts.innermost(load) - variables[-1].dim
    width = vector_width(variables[-1].extent, widest)
    return variables, 1 if variables[-1] in algebra.symbols(rest) else vector_width(rest, width)


def vectorised(body: Value, layouts: Layouts, widest: int) -> Value:
    """Its loops follow memory, a vector at a time. Those with the same variables keep them so."""
    made: dict[Axes, tuple[list[Symbol], ElementIndex, dict[Symbol, Dim]]] = {}

    def rule(loop: Reduce, inside: Value) -> Value:
        if loop.variables not in made:
            variables, width = _contiguous(loop, layouts, widest)
            element = elements(width)
            made[loop.variables] = variables, element, split_last(variables, element)
        variables, element, digits = made[loop.variables]
        vector = scalar.bind(Reduce, loop.operator, [element], substitute(inside, digits))
        return scalar.bind(Reduce, loop.operator, variables, vector)

    return rewrite_loops(body, rule)
