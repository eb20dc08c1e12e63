"""Rewrites a normalisation: to read its input once, or to let another kernel apply it."""

from __future__ import annotations

from collections.abc import Collection

from nncc.base.dtypes import FLOAT32, computed_as
from nncc.compiler.ir import scalar
from nncc.compiler.ir.algebra import Symbol
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.rewrite import expand, rewrite, spread, substitute
from nncc.compiler.ir.scalar import Apply, Reduce, Value, Variable
from nncc.compiler.ir.tensor import Tensor
from nncc.compiler.kernels.common.functors import parameter, picked
from nncc.compiler.kernels.reduce.arrangement import outermost

MOST_STATISTICS = 2  # that a kernel holds for a row, such as its mean and variance
SAMPLES = 31  # a prime, so that they do not line up with an image's columns


def in_one_pass(body: Value) -> Value:
    """Each sum of (x - mean)² becomes sums of d and d², where d is x less a guess at the mean.

    Any guess gives the same result but for rounding. Zero would lose all the digits of a small
    variance about a large mean, and one element could be an outlier, so it averages a few.
    """
    return rewrite(body, _shifted)


def _shifted(x: Value) -> Value | None:
    if (found := _mean_of(x)) is None:
        return None
    total, count = found
    sample = scalar.variable("k", SAMPLES)
    places = spread(total.variables, sample.dim * (total.extent // SAMPLES))
    guess = scalar.bind(Reduce, "add", [sample], substitute(total.body, places) / SAMPLES)
    d = total.body - guess
    first, second = (scalar.bind(Reduce, "add", total.variables, term) for term in (d, d * d))
    return scalar.maximum(second - first * (first / count), 0)


def _mean_of(x: Value) -> tuple[Reduce, Value] | None:
    """The sum and the count behind the mean, if `x` adds up the squares of deviations from it."""
    match x:
        case Reduce(_, "add", variables, Apply(_, "multiply", (deviation, same))):
            pass
        case _:
            return None
    match deviation:
        case Apply(_, "subtract", (term, Apply(_, "divide", (Reduce() as total, count)))):
            pass
        case _:
            return None
    extents = [[v.extent for v in loop] for loop in (variables, total.variables)]
    if deviation is not same or total.operator != "add" or extents[0] != extents[1]:
        return None
    renamed = substitute(term, {a: b.dim for a, b in zip(variables, total.variables, strict=True)})
    is_mean = count is scalar.value(total.extent, x.dtype) and x.dtype.kind == "f"
    return (total, count) if is_mean and renamed is total.body else None


def statistics_in(root: Value, along_row: Collection[Symbol]) -> list[Value]:
    """The largest parts of the formula that hold a reduction, and do not change along the row."""
    found, stack = dict[Value, None](), [root]
    while stack:
        if (x := stack.pop()).symbols.isdisjoint(along_row):
            found |= {x: None} if scalar.reduces(x) else {}
        elif not isinstance(x, Reduce):
            stack += reversed(x.children)
    return [*found]


def with_statistics_handed(
    root: Value, along_row: Collection[Symbol]
) -> tuple[Value, list[Value]] | None:
    """The formula over the parameter `statistics`, and those, if they are all its reductions."""
    found, moves = statistics_in(root, along_row), (parameter("statistics", MOST_STATISTICS).dim,)
    if len(found) > MOST_STATISTICS or any(computed_as(x.dtype) != FLOAT32 for x in found):
        return None
    root = expand(
        root, {x: Variable(x.dtype, f"statistics[{n}]", moves) for n, x in enumerate(found)}
    )
    return None if scalar.reduces(root) else (root, found)


def statistics_apart(stage: Stage) -> tuple[Stage, Value] | None:
    """A stage for what the outputs of a row share, and their formula over its result."""
    [target], [body] = stage.targets, stage.bodies
    shared = frozenset().union(*(loop.symbols for loop in outermost(body)))
    along = {axis for axis in target.axes if axis not in shared and axis.top != 0}
    found = statistics_in(body, along)
    if not along or not found or any(x.dtype != FLOAT32 for x in found):
        return None
    rows = [axis for axis in target.axes if axis not in along]
    table = Tensor((len(found), *(axis.extent for axis in rows)), FLOAT32, origin=None)
    which, *index = table.index
    chosen = picked(which, [substitute(x, dict(zip(rows, index, strict=True))) for x in found])
    stored = {x: table.at(n, *(axis.dim for axis in rows)) for n, x in enumerate(found)}
    return Stage((table,), (chosen,), stage.nodes), rewrite(body, stored.get)
