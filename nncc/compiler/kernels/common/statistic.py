"""Recognises a stage that reduces a layer's result over its pixels or rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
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
from nncc.compiler.kernels.common.pack import pack

Kind = Literal["Sums", "Maxima", "Moments", "MaskedMoments"]  # as in tile/statistics.cuh

_ELEMENT = scalar.variable("element", 2)


@dataclass(frozen=True)
class Loop:
    """A reduction of terms, or a sum of their squared deviations from a `centre`."""

    total: Reduce
    variables: Axes
    load: Load  # over those
    along: Mapping[int, Symbol]  # the tensor's axes that one of them runs through
    periods: Mapping[int, int]  # of those, the ones that hold many groups, and the size of a group
    term: Value  # over the tensor's own axes
    present: Value  # over the same: whether there is a term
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
        if all(x.centre is None for x in self.loops):
            return "Sums"
        return "Moments" if scalar.is_number(self.loops[0].present, 1) else "MaskedMoments"

    @property
    def operator(self) -> str:
        return self.loops[0].total.operator

    @property
    def numbers(self) -> int:
        """Of a partial result: a total, its squared deviations, and a count that no size gives."""
        return {"Moments": 2, "MaskedMoments": 3}.get(self.kind, 1)

    def term(self, place: Load, element: Value) -> tuple[Value, Value]:
        """Whether there is a term at a place in the result, and the term of its element."""
        loop, at = self.loops[0], dict(zip(self.source.axes, place.index, strict=True))
        term = substitute(pack(loop.term, self.source.axes), at)
        return substitute(loop.present, at), swap(term, _element(self.source), element)


def statistic_of(stage: Stage, program: Program) -> Statistic | None:
    if stage.call or stage.form:
        return None
    totals = [x for x in scalar.walk(*stage.bodies) if isinstance(x, Reduce)]
    loops = [loop for x in totals if (loop := _loop(x, program))]
    alike = {
        (x.load.tensor, x.term, x.present, x.total.operator, *x.periods.items()) for x in loops
    }
    if len(alike) != 1 or len(loops) < len(totals) or program.counts_of(stage):
        return None
    source = loops[0].load.tensor
    writer = next((x for x in program.writers.get(source, ()) if x.targets == (source,)), None)
    if not writer or not writer.form or program.counts_of(writer):
        return None
    # A block has only some of the columns, and those lie last in memory.
    last = [program.layouts.last_axis(source)]
    axes = frozenset(loops[0].along).intersection(*(x.along for x in loops)).difference(last)
    return Statistic(stage, writer, tuple(loops), axes) if axes else None


def _loop(total: Reduce, program: Program) -> Loop | None:
    if total.operator not in ("add", "maximum") or computed_as(total.dtype) != FLOAT32:
        return None
    term, centre = _deviation(total)
    load = main_load(term)
    if load is None or load.children or scalar.reduces(term):
        return None
    variables, digits = split_digits(total.variables, load.index)
    tensor = load.tensor
    term, load = substitute(term, digits), main_load(substitute(load, digits))
    if load is None or not scalar.is_number(load.inside, 1):
        return None
    runs = dict(_runs(load, variables, {*program.dimensions}))
    periods = dict(_periods(load, variables, runs))
    at = {x: tensor.axes[n].dim - (load.index[n] - x.dim) for n, x in runs.items()}
    at |= {x: tensor.axes[n].dim % x.extent for n, x in periods.items()}
    term = swap(term, load, _element(tensor))
    if not term.symbols <= {_ELEMENT, *at, *program.dimensions}:
        return None
    if any(x.tensor is tensor for x in loads(term)):
        return None
    along = {n: x for n, x in (runs | periods).items() if x in variables}
    present = scalar.inside([at[x] for x in along.values()], [x.extent for x in along.values()])
    sizes, term = {n: x.high + 1 for n, x in periods.items()}, substitute(term, at).cast(FLOAT32)
    return Loop(total, variables, load, along, sizes, term, present, centre)


def _runs(load: Load, variables: Axes, sizes: set[Symbol]) -> Iterator[tuple[int, Symbol]]:
    """Each axis that is indexed by a symbol of its own. A loop's variable may skip its borders."""
    used = [algebra.symbols(index) - sizes for index in load.index]
    for n, (index, extent) in enumerate(zip(load.index, load.tensor.shape, strict=True)):
        for x in (x for x in used[n] if sum(x in other for other in used) == 1):
            is_cropped = x in variables and algebra.symbols(index - x.dim) <= sizes
            if is_cropped or (index, extent) == (x.dim, x.extent):
                yield n, x


def _periods(
    load: Load, variables: Axes, runs: Mapping[int, Symbol]
) -> Iterator[tuple[int, Symbol]]:
    """Each other axis whose last digit is a loop's variable, as where a Reshape makes groups."""
    for x in (x for x in variables if isinstance(x.extent, int)):
        match [n for n, index in enumerate(load.index) if x in algebra.symbols(index)]:
            case [n] if n not in runs and load.tensor.shape[n] % x.extent == 0:
                first = load.index[n] - x.dim
                if first % x.extent == 0 and x not in algebra.symbols(first):
                    yield n, x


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
