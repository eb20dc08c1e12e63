"""Puts a stage's formula into the function that loads a product's operand, and counts its cost."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from nncc.base.dtypes import FLOAT32
from nncc.compiler.ir import scalar
from nncc.compiler.ir.program.launch import Function, Functor
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.program.storage import Layouts
from nncc.compiler.ir.quantised.levels import fill_of
from nncc.compiler.ir.rewrite import expand
from nncc.compiler.ir.tensor import Tensor, loads
from nncc.compiler.kernels.common.copy import Copy, copy_of
from nncc.compiler.kernels.common.cost import Counts, Resources, total
from nncc.compiler.kernels.common.formulas import arithmetic, rounding_cost
from nncc.compiler.kernels.common.functors import elements, given, inlined
from nncc.compiler.kernels.reduce.arrangement import vectorised
from nncc.compiler.kernels.reduce.functor import in_thread_group
from nncc.compiler.kernels.reduce.normalisations import with_statistics_handed

REGISTERS = 40  # of a thread, for the vectors on their way and the statistics of its rows


def reads(functions: Iterable[Function], tensor: Tensor) -> bool:
    return any(x.tensor is tensor for x in loads(*(x for f in functions for x in f.roots)))


def with_prologue(functor: Functor, stage: Stage, layouts: Layouts, keeps: bool) -> Functor | None:
    """The functor with the stage's formula in place of loads of its result, if that can be.

    The formula's reductions become the function `statistics`, which runs once for each row. If it
    `keeps` the result, the function `keep` stores it.
    """
    [result], [body], functions = stage.targets, stage.bodies, dict(functor.functions)
    if not (prologue := functor.prologue):
        return None
    loader = functions.pop(prologue.loader)
    if reads(functions.values(), result) or "statistics" in functions:
        return None
    if keeps:
        if not prologue.vectors or not (keep := _storing(loader, result, layouts)):
            return None
        functions["keep"] = keep
    read = (x for x in loads(loader.value) if x.tensor is result)
    fill = fill_of(loader.value) if loader.value.dtype == body.dtype else 0
    value = expand(loader.value, {x: scalar.where(x.inside, inlined(body, x), fill) for x in read})
    along_row = {x for x in value.symbols if x is loader.element or x.name == "k"}
    if not (handed := with_statistics_handed(value, along_row)):
        return None
    value, statistics = handed
    if statistics:
        element = elements(len(statistics))
        first, last = statistics[0].cast(FLOAT32), statistics[-1].cast(FLOAT32)
        both = scalar.where(scalar.holds(-element.dim), first, last)
        both = in_thread_group(vectorised(both, layouts, min(loader.element.high + 1, 8)))
        functions["statistics"] = Function(both, element, FLOAT32, by_group=True)
    functions[prologue.loader] = replace(loader, value=value, copies=False)
    fused = replace(functor, functions=functions)
    return _counted(fused, layouts) if prologue.vectors else fused


def _storing(loader: Function, result: Tensor, layouts: Layouts) -> Function | None:
    """A store of what the loader gives, if its rows are all of `result`, each once."""
    [load, *others] = loads(loader.value)
    named, element = {x.name: x for x in load.symbols}, loader.element
    if others or loader.dtype is None or layouts[result].dtype != loader.dtype:
        return None
    if not {"row", "k"} <= named.keys():
        return None
    row, k = named["row"], named["k"]
    width, column = result.shape[layouts[result].order[-1]], k.dim * element.extent + element.dim
    in_order = layouts.offset(load) == row.dim * width + column
    is_whole = row.extent * width == result.size and scalar.is_number(
        scalar.holds(k.extent * element.extent - width), 1
    )
    is_plain = loader.value is scalar.where(load.inside, load, fill_of(loader.value))
    if not (in_order and is_whole and is_plain):
        return None
    value = given("a", loader.dtype, element, convert=True)
    return Function(value, element, target=load, guard=load.inside)


def _counted(functor: Functor, layouts: Layouts) -> Functor:
    """With the cost of computing each vector, in place of an asynchronous copy."""
    usage, prologue, functions = functor.usage, functor.prologue, functor.functions
    assert isinstance(usage, Resources) and prologue
    loader, vectors = functions[prologue.loader], prologue.vectors
    assert loader.dtype is not None
    # What is the same for all its rows, a thread loads once.
    rows = tuple(x for x in loader.value.symbols if x.name == "row")
    read = (x for x in loads(loader.value) if not x.symbols.isdisjoint(rows))
    copies = [copy_of(x, (loader.element,), rows, loader.dtype, layouts) for x in read]
    floats = arithmetic(loader.value, loader.dtype, layouts) + rounding_cost(loader.dtype)
    floats *= vectors * (loader.element.high + 1) / 32
    added = [*(x.counts(vectors) for x in copies), Copy(0).counts(-vectors)]
    if statistics := functions.get("statistics"):
        floats += arithmetic(statistics.value, FLOAT32, layouts) * prologue.rows / 32
        added += [x.counts(vectors)._replace(l2_bytes=0) for x in copies]
    added.append(Counts(floats, 0, 0, prologue.waits, REGISTERS, fmas=floats))
    kept = functions.get("keep")
    stored = sum(layouts.bytes(x.tensor) for x in loads(*kept.roots)) if kept else 0
    counts = total(usage.counts, *added)
    usage = replace(usage, counts=counts, dram_bytes=usage.dram_bytes + stored)
    settings = {**functor.settings, "has_prologue": True}
    return replace(functor, usage=usage, settings=settings, prologue=None)
