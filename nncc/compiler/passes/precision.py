"""Decides which products multiply in reduced precision, and which tensors are stored in 16 bits."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from nncc.base.dtypes import BFLOAT16, FLOAT16, FLOAT32, SIXTEEN_BITS, DType, computed_as, is_float
from nncc.base.options import Options, Precision
from nncc.base.protos import matching
from nncc.compiler.ir import scalar
from nncc.compiler.ir.program import Program
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.quantised.float8 import float8_levels
from nncc.compiler.ir.scalar import Product
from nncc.compiler.ir.tensor import Load, Pinned, Tensor, loads
from nncc.compiler.passes.sensitive import find_sensitive

_RECURRENT = "a recurrence would add up its roundings from step to step"


def choose_precision(program: Program, options: Options) -> Program:
    """In fp16 and bf16, the floats that enter and leave products are halved.

    What is precision-sensitive, kept or raised is float32, even in a model of 16 bits.
    """
    precision = "fp16" if options.precision == "int8" else options.precision  # for all else
    named = {x.name: x.reason for x in options.raised if x.to == "fp32"}
    named |= dict.fromkeys(matched(program, "--keep-fp32", options.keep_fp32), "of --keep-fp32")
    kept = named_stages(program, named)
    multiplying = {stage: found for stage in program.stages if (found := _products(stage))}
    wanted = {stage: _own_precision(found) or precision for stage, found in multiplying.items()}
    only_bf16 = SIXTEEN_BITS.keys() & wanted.values() == {"bf16"}
    exact, floats = find_sensitive(program, "bf16" if only_bf16 else "fp16")
    floats |= {program.whole(x) for stage in kept for x in (*stage.targets, *stage.sources)}
    floats |= {program.whole(x) for stage in program.deferred for x in stage.targets}  # long sums
    floats |= _loss_and_its_inputs(program)

    precisions, halved, raised = dict[Stage, Precision](), set[Tensor](), dict[Stage, str]()
    for stage, products in multiplying.items():
        if (asked := wanted[stage]) == "fp32":
            continue
        real = any(is_float(x.dtype) for x in products)
        if reason := kept.get(stage) or (_RECURRENT if stage.call else exact.get(stage)):
            raised.update({stage: reason} if real else {})
        else:
            precisions.update({stage: asked} if real else {})
            ends = [*stage.targets, *(load.tensor for load in loads(*products))]
            halved.update(map(program.whole, ends if asked in (precision, "fp8") else ()))

    def stored_as(tensor: Tensor) -> DType:
        if tensor in floats:
            return computed_as(tensor.dtype)
        narrows = tensor in halved and tensor.dtype == FLOAT32
        return SIXTEEN_BITS.get(precision, FLOAT32) if narrows else tensor.dtype

    free = [x for x in program.writers if x not in program.dense and x not in program.placed]
    free += _shared_factors(program, precisions)
    for cache in program.caches:  # whose readers and writers must all agree
        alike = {cache.before.memory, *cache.writes}
        floats.update(alike if alike & floats else ())
        halved.update(alike if alike & halved else ())
        free += alike
    retyped = {x: dtype for x in free if (dtype := stored_as(x)) != x.dtype}
    return replace(program, precisions=precisions, retyped=retyped, raised=raised)


def _products(stage: Stage) -> list[Product]:
    return [x for x in scalar.walk(*stage.bodies) if isinstance(x, Product)]


def _own_precision(products: Sequence[Product]) -> Precision | None:
    """That of products which have 16 bits or 8-bit floats in the model, whatever was asked for."""
    if all(float8_levels(factor) is not None for x in products for factor in x.factors):
        return "fp8"
    types = {x.dtype for x in products}
    return "fp16" if FLOAT16 in types else "bf16" if BFLOAT16 in types else None


def _loss_and_its_inputs(program: Program) -> set[Tensor]:
    """In training, all from the last layers' results on. A residual may have any magnitude."""
    found = set[Tensor]()
    pending = [x for _, x in program.outputs] if program.name == "backward" else []
    while pending:
        if (tensor := program.whole(pending.pop())) not in found:
            found.add(tensor)
            for stage in program.writers.get(tensor, ()):
                pending += () if _products(stage) else stage.sources
    return found


def _shared_factors(program: Program, reduced: Container[Stage]) -> list[Tensor]:
    """The pinned weights that are factors of products, and of none that must be exact."""
    readers: dict[Tensor, list[Stage]] = defaultdict(list)
    for stage in program.stages:
        for factor in (stage.form.a, stage.form.b) if stage.form else ():
            if isinstance(factor, Load) and isinstance(factor.tensor, Pinned):
                readers[factor.tensor].append(stage)
    return [x for x, stages in readers.items() if all(stage in reduced for stage in stages)]


def matched(program: Program, flag: str, patterns: Sequence[str]) -> list[str]:
    if not patterns:
        return []
    origins = (x.origin for x in program.named.values() if isinstance(x, Tensor))
    nodes = (node for stage in program.stages for node in stage.nodes)
    known = {*program.named, *(x.name for x in origins if x)}
    known = known.union(*((node.name, *node.inputs, *node.outputs) for node in nodes)) - {""}
    return [x for glob in patterns for x in matching(flag, "node or tensor", glob, known)]


def named_stages(program: Program, reasons: Mapping[str, str]) -> dict[Stage, str]:
    """Those with a node that is named, or that reads or writes a tensor which is, and why."""
    return {
        stage: reasons[name]
        for stage in (program.stages if reasons else ())
        for node in stage.nodes
        for name in (str(node), node.name, *node.inputs, *node.outputs)
        if name in reasons
    }
