"""Arranges a segmented reduction, such as the sums of a scatter.

Each term is a row that an index picks, so vectors and neighbouring threads lie along that row's
channels, whatever the order of the result.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from nncc.compiler.ir import algebra, scalar
from nncc.compiler.ir.algebra import Symbol
from nncc.compiler.ir.program import Program
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.program.storage import Layouts, main_load
from nncc.compiler.ir.rewrite import rewrite, rewrite_loops, substitute
from nncc.compiler.ir.scalar import Reduce, Value
from nncc.compiler.ir.segments import segment_of, segments_in
from nncc.compiler.ir.tensor import Load, Map, axes, loads
from nncc.compiler.kernels.common.candidate import LayoutPreferences
from nncc.compiler.kernels.common.functors import elements, vector_width
from nncc.compiler.kernels.reduce.arrangement import Arrangement, Space, split_last


def layout_preferences(stage: Stage, program: Program) -> LayoutPreferences | None:
    if not segments_in(*stage.bodies):
        return None
    return [(load.tensor, axis) for load, axis in _picked_rows(stage)]


def by_channels(space: Space) -> Arrangement:
    """One thread takes a whole segment of its channels, since a scatter promises their order."""
    formula = space.formula
    channels = _channels(formula.body, formula.axes)
    rows = [x for x in loads(*segments_in(formula.body)) if x.children and x.symbols & {*channels}]
    channels = [*space.layouts.sorted(channels, main_load(*rows))]
    outer = [*(axis for axis in formula.axes if axis not in channels), *channels]
    element = elements(vector_width(channels[-1].extent, space.widest) if channels else 1)
    digits = split_last(outer, element)
    body, place = substitute(formula.body, digits), substitute(formula.place, digits)
    return Arrangement(body, place, (*outer,), (), element, bool(channels), formula.narrowed)


def at_mean_lengths(x: Value) -> Value:
    """The same work with segments that are all equally long, which the cost model can count."""

    def rule(loop: Reduce, inside: Value) -> Value:
        if not (segment := segment_of(loop)):
            return scalar.bind(type(loop), loop.operator, loop.variables, inside)
        k = scalar.variable("k", max(segment.mean_length, 2))
        term = substitute(inside, {loop.variables[0]: segment.first.dim + k.dim})
        return scalar.bind(Reduce, loop.operator, [k], term)

    return rewrite_loops(x, rule)


def with_rows_copied(stage: Stage, layouts: Layouts) -> list[Stage]:
    """Stages that move the channels of its rows last, and then the stage that reads those copies.

    It is empty if they lie last already.
    """
    copies: dict[Value, Value] = {}
    stages = []
    for load, axis in _picked_rows(stage):
        source = load.tensor
        if layouts.innermost(load) == load.index[axis] or layouts[source].dtype != source.dtype:
            continue
        order = sorted(range(source.rank), key=lambda n: n == axis)
        shape = tuple(source.shape[n] for n in order)
        index = [axes(shape)[order.index(n)].dim for n in range(source.rank)]
        copy = Map(shape, source.dtype, source.at(*index), origin=None)
        stages.append(Stage((copy,), (copy.body,), stage.nodes))
        copies[load] = copy.at(*(load.index[n] for n in order))
    return stages and [*stages, replace(stage, bodies=(rewrite(stage.bodies[0], copies.get),))]


def _channels(body: Value, among: Sequence[Symbol]) -> list[Symbol]:
    """The axes along which the terms change, but not the segments."""
    segments = segments_in(body)
    choosing = frozenset().union(*(segment.symbols for segment in segments.values()))
    return [x for x in among if x not in choosing and any(x in loop.symbols for loop in segments)]


def _picked_rows(stage: Stage) -> Iterator[tuple[Load, int]]:
    """The loads of activations whose rows an index picks, each with its axis of channels."""
    channels = _channels(stage.bodies[0], stage.targets[0].axes)
    widest = max(reversed(channels), key=lambda axis: axis.high, default=None)
    for load in loads(*segments_in(*stage.bodies)):
        along = [n for n, index in enumerate(load.index) if widest in algebra.symbols(index)]
        if along and load.children and not load.tensor.steady:
            yield load, along[-1]
