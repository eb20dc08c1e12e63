"""Keeps the fill of a mask finite where masked scores are stored in 16 bits.

A model hides a score from its softmax by adding, or putting in its place, a number such as -1e9.
That is no overflow: -65504 hides the score just as well, and a row that is wholly masked stays
uniform, where infinities would make it NaN. Nothing else is clamped. In bf16 the same holds for
float32's lowest number, which would round to minus infinity.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping
from dataclasses import replace

import numpy as np

from nncc.base.dtypes import BFLOAT16, FLOAT32, SIXTEEN_BITS, finfo, is_float
from nncc.compiler.ir import scalar
from nncc.compiler.ir.program import Program
from nncc.compiler.ir.program.launch import Function, Functor
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.rewrite import rewrite
from nncc.compiler.ir.scalar import Apply, Literal, Product, Reduce, Value, Variable
from nncc.compiler.ir.tensor import Constant, Load, Tensor

FILL = 32768.0  # the least magnitude of a fill: with a smaller one, no ordinary score overflows
MILDEST_SCALE = 2.0**-8  # after which exp(-65504) is still zero
_KEEPING = "add", "subtract", "negate", "maximum", "where", "cast", "retype"  # a fill stays huge


def clamp_masks(program: Program) -> Program:
    clamped: dict[Tensor, float] = {}  # each with the lowest number of its type
    for stage in program.stages:
        target = stage.targets[0]
        dtype = program.layouts[target].dtype
        narrowed = target.dtype == FLOAT32 and dtype in SIXTEEN_BITS.values()
        masked = narrowed and target in program.stored and _may_be_masked(stage, program, clamped)
        if masked and (dtype == BFLOAT16 or _only_exponentiated(target, program)):
            clamped[target] = float(finfo(dtype).min)  # which in bf16 is no more than a rounding
    launches = (
        replace(launch, functors=tuple(_clamping(functor, clamped) for functor in launch.functors))
        for launch in program.launches
    )
    return replace(program, launches=tuple(launches), clamped=frozenset(clamped))


def _may_be_masked(stage: Stage, program: Program, clamped: Container[Tensor]) -> bool:
    """Whether the epilogue of its product has a huge constant, or a float that could be one."""

    def is_huge(x: Value) -> bool:
        match x:
            case Literal() if is_float(x.dtype):
                return bool(FILL <= abs(x.number) < math.inf)
            case Load(tensor=Constant(data=data)) if is_float(x.dtype):
                return bool(np.any(np.isfinite(data) & (np.abs(data) >= FILL)))
            case Load():
                return program.layouts[x.tensor].dtype == FLOAT32 or x.tensor in clamped
        return False

    return bool(stage.form) and any(map(is_huge, scalar.walk(_without_sum(stage.bodies[0]))))


def _only_exponentiated(tensor: Tensor, program: Program) -> bool:
    """Whether its huge values reach nothing but an exponential, however many stages later."""
    if (whole := program.whole(tensor)) in program.dense:
        return False
    for stage in {x for part in program.wholes(tensor) for x in program.readers.get(part, ())}:
        if stage.call:
            return False
        huge: set[Value] = set()
        for x in _children_first(stage.bodies[0]):
            if isinstance(x, Load) and program.whole(x.tensor) is whole:
                huge.add(x)
            elif huge.isdisjoint(x.children) or (isinstance(x, Apply) and x.operator == "exp"):
                continue
            elif _stays_huge(x):
                huge.add(x)
            else:
                return False
        if stage.bodies[0] in huge and not _only_exponentiated(stage.targets[0], program):
            return False
    return True


def _children_first(root: Value) -> list[Value]:
    ordered: dict[Value, None] = {}

    def visit(x: Value) -> None:
        for child in (child for child in x.children if child not in ordered):
            visit(child)
        ordered[x] = None

    visit(root)
    return [*ordered]


def _stays_huge(x: Value) -> bool:
    match x:
        case Apply(_, "multiply", (_, Literal() as factor) | (Literal() as factor, _)):
            return bool(abs(factor.number) >= MILDEST_SCALE)
        case Apply(_, "divide", (_, Literal() as divisor)):
            return bool(abs(divisor.number) <= 1 / MILDEST_SCALE)
        case Apply() | Reduce(operator="maximum"):
            return is_float(x.dtype) and x.operator in _KEEPING
    return False


def _without_sum(epilogue: Value, bias: Value | None = None) -> Value:
    """What it gives when the product is zero. A template's sum starts from the `bias`."""

    def rule(x: Value) -> Value | None:
        if isinstance(x, Product):
            return scalar.literal(0, x.dtype)
        if isinstance(x, Variable) and x.text.startswith("acc["):
            return scalar.literal(0, x.dtype) if bias is None else bias
        return None

    return rewrite(epilogue, rule)


def _clamping(functor: Functor, clamped: Mapping[Tensor, float]) -> Functor:
    """Only the masked elements are clamped, so a score that overflows by itself is still a fault.

    A fill of minus infinity stays that.
    """
    bias = functor.functions["bias"].value if "bias" in functor.functions else None

    def changed(function: Function) -> Function:
        x, place = function.value, function.target
        tensor = place.tensor if isinstance(place, Load) else function.gives
        if tensor is None or tensor not in clamped or x.dtype != FLOAT32:  # or rounded already
            return function
        # A functor may instead hand its template one table, with the biases of several layers.
        is_own = bias is not None and bias.symbols <= {y for z in function.roots for y in z.symbols}
        fill = _without_sum(x, bias if is_own else None)
        masked = (fill <= -FILL) & (fill > -math.inf)
        lowest = clamped[tensor]
        return replace(function, value=scalar.where(masked, scalar.maximum(x, lowest), x))

    return replace(functor, functions={name: changed(x) for name, x in functor.functions.items()})
