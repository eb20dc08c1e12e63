"""Recognises a stage that reduces a layer's result over its pixels or rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from nncc.base.dtypes import FLOAT32, computed_as
from nncc.compiler.ir import algebra, scalar
from nncc.compiler.ir.algebra import Symbol
from nncc.compiler.ir.products import Axes, split_digits
from nncc.compiler.ir.program import Program
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.program.storage import main_load
from nncc.compiler.ir.rewrite import substitute, swap
from nncc.compiler.ir.scalar import Apply, Reduce, Value, Variable
from nncc.compiler.ir.tensor import Load, Tensor, loads

Kind = Literal["Sums", "Maxima", "Moments"]  # as in tile/statistics.cuh

_ELEMENT = scalar.variable("element", 2)


@dataclass(frozen=True)
class Loop:
    """A reduction of terms, or a sum of their squared deviations from a `centre`."""

    total: Reduce
    variables: Axes
    load: Load  # over those
    whole: Mapping[int, Symbol]  # the tensor's axes that one of them runs through
    term: Value  # over the tensor's own axes
    centre: Value | None


@dataclass(frozen=True)
class Statistic:
    """All the reductions of a stage, which have the same term of one layer's result."""

    reader: Stage
    writer: Stage
    loops: tuple[Loop, ...]
    axes: frozenset[int]  # of that result, which every loop runs through

    @property
    def source(self) -> Tensor:
        return self.writer.targets[0]

    @property
    def kind(self) -> Kind:
        if self.loops[0].total.operator == "maximum":
            return "Maxima"
        return "Sums" if all(x.centre is None for x in self.loops) else "Moments"

    def term(self, place: Load, element: Value | None = None) -> Value:
        """At a place in the result. The caller may have the element that lies there."""
        at = dict(zip(self.source.axes, place.index, strict=True))
        term = substitute(self.loops[0].term, at)
        return swap(term, _element(self.source), place if element is None else element)


def statistic_of(stage: Stage, program: Program) -> Statistic | None:
    if stage.call or stage.form:
        return None
    totals = [x for x in scalar.walk(*stage.bodies) if isinstance(x, Reduce)]
    loops = [loop for x in totals if (loop := _loop(x, program))]
    alike = {(x.load.tensor, x.term, x.total.operator) for x in loops}
    if len(alike) != 1 or len(loops) < len(totals) or program.counts_of(stage):
        return None
    source = loops[0].load.tensor
    writer = next((x for x in program.writers.get(source, ()) if x.targets == (source,)), None)
    if not writer or not writer.form or program.counts_of(writer):
        return None
    # A block has only some of the columns, and those lie last in memory.
    last = [n for n in program.layouts[source].order if source.shape[n] != 1][-1:]
    axes = frozenset(loops[0].whole).intersection(*(x.whole for x in loops)).difference(last)
    return Statistic(stage, writer, tuple(loops), axes) if axes else None


def _loop(total: Reduce, program: Program) -> Loop | None:
    if total.operator not in ("add", "maximum") or computed_as(total.dtype) != FLOAT32:
        return None
    term, centre = _deviation(total)
    load = main_load(term)
    if load is None or load.children or any(isinstance(x, Reduce) for x in scalar.walk(term)):
        return None
    variables, digits = split_digits(total.variables, load.index)
    term, load, tensor = substitute(term, digits), main_load(substitute(load, digits)), load.tensor
    if load is None or not scalar.is_number(load.inside, 1):
        return None
    bare = {n: x for n, i in enumerate(load.index) if isinstance(x := algebra.only_atom(i), Symbol)}
    bare = {
        n: x
        for n, x in bare.items()
        if x.extent == tensor.shape[n] and sum(x in algebra.symbols(i) for i in load.index) == 1
    }
    term = swap(term, load, _element(tensor))
    known = {_ELEMENT, *bare.values(), *program.dimensions}
    if not term.symbols <= known or any(x.tensor is tensor for x in loads(term)):
        return None
    term = substitute(term, {x: tensor.axes[n].dim for n, x in bare.items()}).cast(FLOAT32)
    whole = {n: x for n, x in bare.items() if x in variables}
    return Loop(total, variables, load, whole, term, centre)


def _deviation(total: Reduce) -> tuple[Value, Value | None]:
    """The term and the centre, if it adds up the squares of their difference."""
    match total.body:
        case Apply(_, "multiply", (Apply(_, "subtract", (term, centre)) as deviation, same)):
            is_fixed = centre.symbols.isdisjoint(total.variables)
            if total.operator == "add" and deviation is same and is_fixed:
                return term, centre.cast(FLOAT32)
    return total.body, None


def _element(tensor: Tensor) -> Value:
    """Stands in a term for the element of the tensor."""
    return algebra.intern(Variable, tensor.dtype, "element", (_ELEMENT.dim,))
