"""Computes a weighted sum of a short softmax where the softmax is, and with what follows it.

A detector regresses each side of a box as the expectation of a distribution over some 16 bins. The
softmax, the sum and the arithmetic on the four sides become one stage, whose row is an anchor.
"""

from __future__ import annotations

from dataclasses import replace

from nncc.compiler.ir import scalar
from nncc.compiler.ir.program import Program
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.rewrite import expand, substitute, swap
from nncc.compiler.ir.scalar import Apply, Product, Reduce, Value
from nncc.compiler.ir.tensor import Load, loads
from nncc.compiler.kernels.common.functors import inlined, picked

MOST_TERMS = 64  # of the sum, which a thread or a few then hold in registers
MOST_UNROLLED = 4  # the elements of an axis along which a reader mixes the sums


def fuse_expectations(program: Program) -> Program:
    if program.objective or program.backward:  # gradients need the softmax
        return program
    for stage in program.stages:
        if stage in program.stages and (found := _with_its_terms(stage, program)):
            program = _replacing(program, *found, stage)
            if following := _in_its_reader(found[0], program):
                program = _replacing(program, *following, found[0])
    return program


def _with_its_terms(stage: Stage, program: Program) -> tuple[Stage, Stage] | None:
    """A short sum with the normalisation that only it reads, and the stage of that."""
    match _loops(*stage.bodies):
        case [Reduce(operator="add") as total] if not stage.call:
            read = [x for x in loads(total) if not x.tensor.steady]
        case _:
            return None
    if len(read) != 1 or not isinstance(total.extent, int) or total.extent > MOST_TERMS:
        return None
    [load], [target] = read, stage.targets
    first = program.private_writer(load.tensor)
    if not first or first.call or load.children or load.tensor.size != target.size * total.extent:
        return None
    statistics = _loops(formula := inlined(first.bodies[0], load))
    if not statistics or program.counts_of(first) or program.counts_of(stage):
        return None
    for x in statistics:  # each must be one of this sum's own terms, and so be computed once
        is_row = x.extent == total.extent and x.symbols.isdisjoint(total.variables)
        if isinstance(x, Product) or not is_row:
            return None
    body = swap(stage.bodies[0], total, _summed(total, swap(total.body, load, formula)))
    if any(x.tensor is load.tensor for x in loads(body)):
        return None
    return _joined(first, stage, body), first


def _summed(total: Reduce, term: Value) -> Value:
    """A softmax's division leaves the sum, which then shares the loop of its denominator."""
    for share, weight in (term.operands, term.operands[::-1]) if _is(term, "multiply") else ():
        match share:
            case Apply(_, "divide", (power, Reduce(_, "add", (own,), summed) as denominator)):
                renamed = dict.fromkeys(total.variables[:1], own.dim)
                if substitute(power, renamed) is summed and _is_at_most_one(power):
                    weighted = summed * substitute(weight, renamed)
                    return scalar.bind(Reduce, "add", [own], weighted) / denominator
    return scalar.bind(Reduce, "add", total.variables, term)


def _is_at_most_one(power: Value) -> bool:
    match power:
        case Apply(_, "exp", (Apply(_, "subtract", (_, Reduce(operator="maximum"))),)):
            return True
    return False


def _in_its_reader(stage: Stage, program: Program) -> tuple[Stage, Stage] | None:
    """The elementwise stage that alone reads it, if that can compute each sum only once."""
    [source], readers = stage.targets, program.readers.get(stage.targets[0], ())
    if not program.private_writer(source) or not readers:
        return None
    [reader] = readers
    if reader.call or _loops(*reader.bodies) or program.counts_of(reader):
        return None
    [target], [body] = reader.targets, reader.bodies
    short = (x for x in target.axes if isinstance(x.top, int) and 0 < x.top < MOST_UNROLLED)
    for axis in (None, *short):
        count = axis.high + 1 if axis else 1
        each = [substitute(body, {axis: n}) for n in range(count)] if axis else [body]
        read = [x for x in loads(*each) if x.tensor is source]
        if len(read) * target.capacity <= count * source.capacity and not _gathers(read):
            formulas: dict[Value, Value] = {x: inlined(stage.bodies[0], x) for x in read}
            unrolled = picked(axis.dim if axis else 0, [expand(x, formulas) for x in each])
            return _joined(stage, reader, unrolled), reader
    return None


def _gathers(read: list[Load]) -> bool:
    return any(x.children for x in read)


def _joined(first: Stage, second: Stage, body: Value) -> Stage:
    return Stage(second.targets, (body,), tuple(dict.fromkeys(first.nodes + second.nodes)))


def _replacing(program: Program, new: Stage, *old: Stage) -> Program:
    """The new stage runs where the one with its result did."""
    kept = (x for x in program.stages if x not in old or x.targets == new.targets)
    return replace(program, stages=tuple(new if x in old else x for x in kept))


def _loops(*bodies: Value) -> list[Reduce]:
    return [x for x in scalar.walk(*bodies) if isinstance(x, Reduce)]


def _is(x: Value, operator: str) -> bool:
    return isinstance(x, Apply) and x.operator == operator
