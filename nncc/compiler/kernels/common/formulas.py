"""What a generated formula costs: the instructions that nvcc makes of it, and its bytes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import starmap

from nncc.base.dtypes import DType
from nncc.compiler.ir import scalar
from nncc.compiler.ir.algebra import Symbol, high
from nncc.compiler.ir.products import volume
from nncc.compiler.ir.program.storage import Layouts
from nncc.compiler.ir.quantised.levels import unclamped
from nncc.compiler.ir.scalar import Apply, Literal, Reduce, Value, Variable
from nncc.compiler.ir.tensor import Load, loads
from nncc.compiler.kernels.common.mma import is_narrow
from nncc.compiler.kernels.common.pack import stays_in_place

# The instructions of each operator that does not take one.
INSTRUCTIONS: dict[str, float] = {
    **dict.fromkeys(("negate", "retype", "bitcast"), 0),
    **dict.fromkeys(("level", "nibble"), 2),
    **dict.fromkeys(("divide", "sqrt", "exp"), 9),
    **dict.fromkeys(("expm1", "log", "log1p", "tanh", "erf", "sin", "cos"), 24),
    **dict.fromkeys(("power", "remainder"), 80),
}
# A result of 16 bits or fewer takes approximations of a division, and of one plus these functions.
APPROXIMATE_DIVISION, ONE_PLUS = 2, {"exp": 2, "tanh": 6, "erf": 10}


def costs(root: Value, result: DType) -> Iterator[tuple[Value, float]]:
    """Each value that a kernel computes for a result of that type, with its own instructions.

    Those of a reduction are for one term. A formula of weights alone counts as its largest load.
    """
    rough, seen, stack = result.itemsize < 4, set(), [root]
    while stack:
        if (x := stack.pop()) in seen:
            continue
        seen.add(x)
        children, cost = x.children, 0.0
        match x:
            case Apply() if _is_table(x):
                children = (max(loads(x), key=lambda load: load.tensor.capacity),)
            case Apply(_, "add", (Literal(), Apply(_, f, y)) | (Apply(_, f, y), Literal())):
                children, cost = (y, ONE_PLUS[f]) if rough and f in ONE_PLUS else (children, 1)
            case Apply(_, "divide") if rough:
                cost = APPROXIMATE_DIVISION
            case Apply(_, "minimum" | "maximum") if rough and x is root:
                pass  # the instruction that rounds a pair also clamps it
            case Apply():
                cost = INSTRUCTIONS.get(x.operator, 1)
            case Reduce():  # an addition fuses with the multiplication before it
                cost = not isinstance(x.body, Apply) or x.body.operator != "multiply"
        yield x, cost
        stack += children


@lru_cache(1024)
def _is_table(x: Value) -> bool:
    read = loads(x)
    steady = bool(read) and all(load.tensor.steady and not load.children for load in read)
    handed = (isinstance(y, Variable) for y in scalar.walk(x))  # by the template, at run time
    return steady and not stays_in_place(x) and not any(handed)


def rounding_cost(result: DType) -> float:
    """For one element. Pairs are converted at once, and narrow floats are tested for overflow."""
    return 0.5 * (result.itemsize < 4) + is_narrow(result)


def arithmetic(
    x: Value, result: DType, layouts: Layouts, along: Sequence[Symbol] = (), width: int = 1
) -> float:
    """The instructions for one element of `x`, without those that load it.

    The elements of a vector `along` some axes share what does not depend on those.
    """
    found = dict(costs(x if (level := unclamped(x)) is None else level, result))
    loops = frozenset(v for y in found if isinstance(y, Reduce) for v in y.variables)

    def repeated(y: Value, cost: float) -> float:
        widens = isinstance(y, Load) and not y.tensor.steady and is_narrow(layouts[y.tensor].dtype)
        repeats = volume(loops & (y.body if isinstance(y, Reduce) else y).symbols)
        return (
            (cost + widens)
            * high(repeats)
            / (width if along and y.symbols.isdisjoint(along) else 1)
        )

    return sum(starmap(repeated, found.items()))


def terms(x: Value) -> int:
    """Those of its reductions, or one."""
    return sum(high(y.extent) for y in scalar.walk(x) if isinstance(y, Reduce)) or 1


def bytes_read(x: Value, layouts: Layouts) -> int:
    """Of each tensor, it counts no more elements than the formula has indices for."""
    return sum(
        min(load.tensor.capacity, high(volume(load.symbols))) * layouts[load.tensor].dtype.itemsize
        for load in {load.tensor: load for load in loads(x)}.values()
    )
