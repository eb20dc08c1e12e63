"""The approximations that a formula may use when its result is stored in 16 bits, or fewer."""

from __future__ import annotations

import math

from nncc.base.dtypes import FLOAT32, computed_as, is_float
from nncc.compiler.codegen.syntax import literal, rounded_product
from nncc.compiler.ir import scalar
from nncc.compiler.ir.magnitudes import LARGEST_HALF
from nncc.compiler.ir.scalar import Apply, Element, Literal, Value, Variable

# These do not magnify an error in the last digit. A floor, a comparison or an exp could.
# A quantiser's near-ties may fall either way in any case.
WELL_CONDITIONED = {
    "add",
    "multiply",
    "divide",
    "negate",
    "minimum",
    "maximum",
    "erf",
    "tanh",
    "cast",
    "level",
}

Spelling = tuple[str, tuple[Value, ...]]  # C with a gap for each of the values


def clipped(x: Value) -> tuple[Value, tuple[float, ...]]:
    """`x` without a last ReLU or clip, and the bounds that `to_halves` applies in its place."""
    inner, highest = x, math.inf
    match x:
        case Apply(_, "minimum", (operand, Literal() as bound)) if (
            abs(bound.number) <= LARGEST_HALF
        ):
            inner, highest = operand, bound.number
    match inner:
        case Apply(_, "maximum", (operand, Literal() as bound)):
            if -LARGEST_HALF <= bound.number <= min(highest, LARGEST_HALF):
                return operand, (bound.number, highest)
    return x, ()


def approximations(root: Value) -> dict[Value, Spelling]:
    """The values under `root` that have a cheaper approximation in C, and may use it."""
    values = list(scalar.walk(root))
    exact = set(scalar.walk(*(child for x in values for child in _magnified(x))))
    floats = (x for x in values if x not in exact and computed_as(x.dtype) == FLOAT32)
    return {x: spelling for x in floats if (spelling := _approximated(x))}


def _magnified(x: Value) -> tuple[Value, ...]:
    match x:
        case Apply(_, "where", (condition, _, _)):
            return (condition,)
        case Apply() if x.operator in WELL_CONDITIONED and is_float(x.dtype):
            return ()
    return x.children


def _approximated(x: Value) -> Spelling | None:
    match _after_one(x), x:
        case _, Apply(_, "add", (total, Apply(_, "multiply", (weight, y)))) if _is_position(weight):
            return "fmaf({}, {}, {})", (weight, y, total)  # a tap of an interpolation
        case Apply(_, "erf" | "tanh" as name, operands), _:
            return f"one_plus_{name}({{}})", operands
        case _, Apply(_, "divide", (a, Literal() as b)) if 1e-30 < abs(b.number) < 1e30:
            return rounded_product(FLOAT32, "{}", literal(1 / b.number, FLOAT32)), (a,)
        case _, Apply(_, "divide", (a, b)):
            match _after_one(b):
                case Apply(_, "exp", (Apply(_, "negate", operands),)) if scalar.is_number(a, 1):
                    return "approx_sigmoid({})", operands
            return "approx_divide({}, {})", (a, b)
    return None


def _is_position(x: Value) -> bool:
    """Whether it depends on indices, and on no data."""
    data = (isinstance(y, Element | Variable) for y in scalar.walk(x))
    return bool(x.symbols) and not any(data)


def _after_one(x: Value) -> Value | None:
    """The y for which `x` is 1 + y."""
    match x:
        case Apply(_, "add", (a, b)):
            return b if scalar.is_number(a, 1) else a if scalar.is_number(b, 1) else None
    return None
