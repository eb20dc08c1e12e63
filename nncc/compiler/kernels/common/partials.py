"""A statistic in parts: each block of a layer reduces its own rows, and the reader adds those."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import permutations, takewhile
from math import ceil, prod

from nncc.base.dtypes import FLOAT32
from nncc.compiler.ir import algebra, scalar
from nncc.compiler.ir.algebra import Dim, Symbol, ceil_div, high, low
from nncc.compiler.ir.numerics import identity
from nncc.compiler.ir.products import Axes, volume
from nncc.compiler.ir.program.launch import Function
from nncc.compiler.ir.program.output_tile import OutputTile
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.rewrite import expand, spread, substitute
from nncc.compiler.ir.scalar import Reduce, Value, Variable
from nncc.compiler.ir.tensor import Load, Tensor
from nncc.compiler.kernels.common.functors import Place, elements, flat, given, parameter, picked
from nncc.compiler.kernels.common.pack import pack
from nncc.compiler.kernels.common.statistic import Loop, Statistic

FEW_PARTS = 8  # are added with no loop, so that the reader can become a prologue


@dataclass(frozen=True)
class Side:
    """Some rows that tiles cut into parts: a side of an image, or one group of a GEMM's rows."""

    axes: Axes
    size: int  # of a tile
    offset: Dim = 0  # of the first row in its tile, over the axes of the groups

    @property
    def parts(self) -> Dim:
        return ceil_div(volume(self.axes) + (self.size - 1) * (self.offset != 0), self.size)

    def count(self, part: Dim) -> Dim:
        """The rows in a part. With an offset, the last part may have none."""
        start = part * self.size - self.offset
        return algebra.least(start + self.size, volume(self.axes)) - algebra.greatest(start, 0)


@dataclass(frozen=True)
class Partials:
    statistic: Statistic
    tile: OutputTile
    place: Load
    groups: Axes  # each has a statistic of its own for each column
    sides: tuple[Side, ...]
    digits: tuple[Axes, ...]  # of each axis of the result, among the tile's axes

    @cached_property
    def tensor(self) -> Tensor:
        parts = algebra.product(side.parts for side in self.sides)
        shape = volume(self.groups), parts, self.statistic.numbers, volume(self.tile.columns)
        return Tensor(shape, FLOAT32, origin=None)

    def groups_within(self, rows: int) -> int:
        """The most that so many neighbouring rows of a tile belong to."""
        if self.groups == self.tile.images:
            return 1
        size = volume(self.sides[0].axes)
        is_aligned = isinstance(size, int) and 0 in (size % rows, rows % size)
        return (
            ceil((rows - 1) / max(low(size), 1)) + 1 if not is_aligned else ceil(rows / low(size))
        )

    @property
    def slots(self) -> int:
        """Of shared memory, in which the warps of a block meet."""
        rows = prod(self.tile.sides)
        return rows // self.tile.span + self.groups_within(rows) - 1

    @cached_property
    def stage(self) -> Stage:
        """What the blocks compute, as a formula."""
        group, part, which, column = self.tensor.index
        rows = [scalar.variable("k", side.size) for side in self.sides]
        at, inside = spread(self.tile.columns, column), scalar.holds()
        for side, n, row in zip(self.sides, self._numbers(part), rows, strict=True):
            position = n * side.size + row.dim - side.offset
            at |= spread(side.axes, position)
            inside &= scalar.inside([position], [volume(side.axes)])

        present, term = (substitute(x, at) for x in self.statistic.term(self.place, self.place))
        operator = self.statistic.operator

        def over_rows(term: Value) -> Value:
            term = scalar.where(inside & present, term, identity(operator, FLOAT32))
            return scalar.bind(Reduce, operator, rows, term)

        total, count = over_rows(term), over_rows(scalar.literal(1, FLOAT32))
        deviation = term - total / scalar.maximum(count, 1)
        body = picked(which, [total, over_rows(deviation * deviation), count])
        return Stage((self.tensor,), (substitute(body, spread(self.groups, group)),), ())

    @cached_property
    def reader(self) -> Stage:
        """The statistic's stage, reading the parts."""
        stage, loops = self.statistic.reader, self.statistic.loops
        totals: dict[Value, Value] = {x.total: self._total(x) for x in loops}
        return replace(stage, bodies=(expand(stage.bodies[0], totals),))

    def keep(self) -> Function:
        """Stores a block's part."""
        groups, parts, numbers, columns = self.tensor.shape
        group, part = parameter("group", groups).dim, parameter("part", parts).dim
        element, column = elements(min(high(numbers), 2)), parameter("column", columns).dim
        target = self.tensor.at(group, part, element.dim, column)
        stores = Function(given("partial", FLOAT32, element), element, target=target)
        if numbers != 3:
            return stores
        count = Variable(FLOAT32, "partial[2]", (column,))
        third = Function(count, elements(1), target=self.tensor.at(group, part, 2, column))
        return replace(stores, epilogues=(third,))

    def keep_whole(self) -> Function | None:
        """Stores the reader's own result, if a block has all the rows of each of its elements."""
        (loop, *others), stage = self.statistic.loops, self.statistic.reader
        [target], [body] = stage.targets, stage.bodies
        rows = {axis for side in self.sides for axis in side.axes}
        kept = [n for n, axes in enumerate(self.digits) if not rows.issuperset(axes)]
        axes = {algebra.only_atom(loop.load.index[n] // self._period(n)): n for n in kept}
        own = [axis for axis in target.axes if axis.top != 0]
        is_whole = self.tensor.shape[1] == 1 and loop.centre is None and not others
        if not is_whole or axes.keys() != set(own) or target.size != self.tensor.size:
            return None
        element = elements(1)
        total = scalar.retype(given("partial", FLOAT32, element), loop.total.dtype)
        place = flat(group=self.groups, column=self.tile.columns)
        index = [i // self._period(n) for n, i in enumerate(self.place.index)]
        at = {axis: algebra.substitute(index[axes[axis]], place) for axis in own}
        value = substitute(pack(expand(body, {loop.total: total}), target.axes), at)
        return Function(value, element, target=substitute(target.at(*target.index), at))

    def _period(self, axis: int) -> int:
        """The rows of a group, if this axis of the result holds many groups. Else one."""
        is_reduced = not {*self.digits[axis]}.isdisjoint(self.sides[-1].axes)
        return self.statistic.loops[0].periods.get(axis, 1) if is_reduced else 1

    def _numbers(self, part: Dim) -> Sequence[Dim]:
        return algebra.unflatten(part, [side.parts for side in self.sides])

    def _count(self, part: Dim) -> Value:
        counts = (side.count(n) for side, n in zip(self.sides, self._numbers(part), strict=True))
        return scalar.value(algebra.product(counts), FLOAT32)

    def _total(self, loop: Loop) -> Value:
        """An axis of the result may also have digits among the columns, as in a folded filter."""
        rows = {axis for side in self.sides for axis in side.axes}
        at, variables = Place(), list(loop.variables)
        for n, axes in enumerate(self.digits):
            if rows.isdisjoint(axes):
                at |= spread(axes, loop.load.index[n])
                continue
            others = [x for x in axes if x not in rows]
            if n in loop.periods:
                at, others = at | spread(others, loop.load.index[n] // self._period(n)), []
            fresh = {x: scalar.variable("k", x.extent) for x in others}
            at |= {x: variable.dim for x, variable in fresh.items()}
            variables = [x for x in variables if x is not loop.along[n]] + [*fresh.values()]

        part, operator = scalar.variable("k", self.tensor.shape[1]), self.statistic.operator
        group, column = (
            algebra.substitute(_position(x), at) for x in (self.groups, self.tile.columns)
        )
        term, *more = (
            self.tensor.at(group, part.dim, n, column) for n in range(self.statistic.numbers)
        )
        if loop.centre is not None:
            count = more[1] if more[1:] else substitute(self._count(part.dim), at)
            gap = term * (1 / scalar.maximum(count, 1)) - loop.centre
            term = more[0] + count * gap * gap
        if self.sides[0].offset != 0:
            has_rows = substitute(scalar.holds(self.sides[0].count(part.dim) - 1), at)
            term = scalar.where(has_rows, term, identity(operator, FLOAT32))
        if not more and part.top in range(FEW_PARTS):
            terms = (substitute(term, {part: n}) for n in range(part.high + 1))
            term = reduce(lambda a, b: scalar.apply(operator, a, b), terms)
        else:
            variables.insert(0, part)
        total = scalar.bind(Reduce, operator, variables, term)
        return scalar.retype(total, loop.total.dtype)


def partials_of(statistic: Statistic, tile: OutputTile) -> Partials | None:
    """If the statistic runs through all the pixels of an image, or through a GEMM's last rows."""
    periods = {n: size for n, size in statistic.loops[0].periods.items() if n in statistic.axes}
    tile, within = _in_groups(tile, periods)
    place, own = tile.place, {*tile.images, *tile.rows, *tile.columns}
    if not isinstance(place, Load) or place.tensor is not statistic.source:
        return None
    pairs = zip(place.index, place.tensor.shape, strict=True)
    digits = [found for i, size in pairs if (found := _digits(i, size, own)) is not None]
    if len(digits) < place.tensor.rank:
        return None
    reduced = {x for n in statistic.axes.difference(periods) for x in digits[n]}
    reduced |= {*within} | {x for x in own if x.top == 0}
    if len(tile.sides) > 1:
        sides = tuple(Side((x,), size) for x, size in zip(tile.rows, tile.sides, strict=True))
        in_images = Partials(statistic, tile, place, tile.images, sides, (*digits,))
        return in_images if reduced.issuperset(tile.rows) else None
    rows = (*takewhile(reduced.__contains__, reversed(tile.rows)),)[::-1]
    outer, [size] = tile.rows[: len(tile.rows) - len(rows)], tile.sides
    is_aligned = isinstance(count := volume(rows), int) and size % count == 0
    side = Side(rows, size, 0 if is_aligned else _position(outer) * count % size)
    return (
        Partials(statistic, tile, place, tile.images + outer, (side,), (*digits,)) if rows else None
    )


def _in_groups(tile: OutputTile, periods: Mapping[int, int]) -> tuple[OutputTile, Axes]:
    """If a GEMM's rows hold such groups, the axes within one. Its last axis may be split."""
    index = tile.place.index if isinstance(tile.place, Load) and len(tile.sides) == 1 else ()
    for n, size in periods.items() if index and tile.rows else ():
        for within in (tile.rows[first:] for first in range(len(tile.rows))):
            if volume(within) == size and index[n] % size == _position(within):
                return tile, within
        if (last := tile.rows[-1]).extent % size == 0 and index[n] % size == last.dim % size:
            pair = scalar.variable("group", last.extent // size), scalar.variable("row", size)
            place = substitute(tile.place, {last: _position(pair)})
            return replace(tile, place=place, rows=(*tile.rows[:-1], *pair)), pair[1:]
    return tile, ()


def _digits(index: Dim, size: Dim, axes: set[Symbol]) -> Axes | None:
    """The axes of which an index is made, if it takes each value below the size once."""
    used = algebra.symbols(index) & axes
    return next(
        (x for x in permutations(used) if _position(x) == index and volume(x) == size), None
    )


def _position(axes: Sequence[Symbol]) -> Dim:
    return algebra.flatten([x.dim for x in axes], [x.extent for x in axes])
