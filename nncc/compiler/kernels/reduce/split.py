"""Cuts a formula for several launches or several functors.

Rows that are too few and too long to fill the GPU are cut into parts. A launch leaves each part's
totals in scratch memory, and whoever needs a whole total adds those up. A concatenation is cut at
its seams, so that no thread works out the addresses of every piece.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from nncc.base.dtypes import computed_as
from nncc.compiler.ir import scalar
from nncc.compiler.ir.algebra import Dim, Symbol, ceil_div, high, intern
from nncc.compiler.ir.numerics import identity
from nncc.compiler.ir.products import Axes, volume
from nncc.compiler.ir.rewrite import rewrite, substitute
from nncc.compiler.ir.scalar import Reduce, Value
from nncc.compiler.ir.seams import pieces_along
from nncc.compiler.ir.tensor import Load, Tensor
from nncc.compiler.kernels.common.functors import elements, picked
from nncc.compiler.kernels.reduce.arrangement import Arrangement, Formula, outermost

LONG_LOOP = 256  # a shorter one is repeated by every part that needs it


def in_parts(rows: Arrangement, parts: int) -> tuple[list[Arrangement], list[Tensor]]:
    """The launches, and the scratch that each but the last writes."""
    launches, scratch = [], []
    parts = min(parts, LONG_LOOP - 1)
    while waiting := [loop for loop in rows.loops if high(loop.extent) >= LONG_LOOP]:
        ready = [x for x in waiting if set(waiting).isdisjoint(outermost(x.body))]
        first = ready[0].variables, ready[0].symbols
        together = [loop for loop in ready if (loop.variables, loop.symbols) == first]
        launch, tensor, totals = _partial(rows, together, parts)
        launches.append(launch)
        scratch.append(tensor)
        rows = replace(rows, body=rewrite(rows.body, totals.get))
    if high(volume(rows.inner)) < LONG_LOOP:
        return [*launches, rows], scratch
    part, inner, digits, inside = _cut(rows.inner, parts)
    body, place = substitute(rows.body, digits), substitute(rows.place, digits)
    last = replace(rows, body=body, place=place, inner=inner, guard=inside)
    return [*launches, replace(last, outer=(part, *rows.outer))], scratch


def _partial(
    rows: Arrangement, loops: Sequence[Reduce], parts: int
) -> tuple[Arrangement, Tensor, dict[Value, Value]]:
    """One launch for loops over the same variables, its scratch, and their totals from that."""
    part, variables, digits, inside = _cut(loops[0].variables, parts)
    element = rows.element if rows.element in loops[0].symbols else elements(1)
    outer = [axis for axis in rows.outer if axis in loops[0].symbols]
    which, again = scalar.variable("i", len(loops)), scalar.variable("k", part.extent)
    axes = (which, part, *outer, element)
    tensor = Tensor(tuple(a.extent for a in axes), computed_as(loops[0].dtype), origin=None)
    index = [axis.dim for axis in axes]

    def of_part(loop: Reduce) -> Value:
        term = substitute(loop.body, digits)
        term = scalar.where(inside, term, identity(loop.operator, loop.dtype))
        return scalar.bind(Reduce, loop.operator, variables, term)

    def whole(n: int, loop: Reduce) -> Value:
        stored = intern(Load, loop.dtype, (n, again.dim, *index[2:]), tensor)
        return scalar.bind(Reduce, loop.operator, [again], stored)

    body = picked(which.dim, [of_part(loop) for loop in loops])
    inner = (which,) if loops[1:] else ()
    place, outer = tensor.at(*index), [part, *outer]
    launch = Arrangement(body, place, (*outer,), inner, element, rows.across, rows.narrowed)
    return launch, tensor, {loop: whole(n, loop) for n, loop in enumerate(loops)}


def _cut(axes: Axes, parts: int) -> tuple[Symbol, Axes, dict[Symbol, Dim], Value]:
    """An axis for the parts, the axes of one part, the old in the new, and whether it exists."""
    axis = max(axes, key=lambda axis: min(axis.high + 1, parts))
    count = high(ceil_div(axis.high + 1, ceil_div(axis.high + 1, parts)))
    part = scalar.variable("part", count)
    rest = scalar.variable(axis.name, ceil_div(axis.extent, count))
    position = part.dim * rest.extent + rest.dim
    shorter = tuple(rest if a is axis else a for a in axes)
    return part, shorter, {axis: position}, scalar.holds(axis.top - position)


def in_pieces(formula: Formula) -> Iterator[list[Formula]]:
    """For each axis along which the formula changes."""
    for axis in formula.axes:
        if pieces := pieces_along(formula.body, axis):
            yield [_piece(formula, axis, *x) for x in pieces]


def _piece(formula: Formula, axis: Symbol, start: Dim, length: Dim) -> Formula:
    own = scalar.variable(axis.name, length)
    body, place = (substitute(x, {axis: start + own.dim}) for x in (formula.body, formula.place))
    axes = (own if a is axis else a for a in formula.axes)
    return Formula(body, place, tuple(a for a in axes if a.top != 0))
