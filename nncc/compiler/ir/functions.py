"""The tensor functions that many operators share, each a few lines over `compute`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import numpy as np

from nncc.base.dtypes import DType, computed_as
from nncc.compiler.ir import algebra, context, scalar
from nncc.compiler.ir.algebra import Dim, Shape
from nncc.compiler.ir.persistent import Rows
from nncc.compiler.ir.scalar import Operand, Value
from nncc.compiler.ir.tensor import (
    FOLD_SIZE,
    Load,
    Map,
    Rule,
    Tensor,
    compute,
    constant,
    elementwise,
)

CONCAT_PARTS = 32  # more would make one kernel test too many ranges

Number = TypeVar("Number", Value, Tensor)


class Unary(Protocol):
    def __call__(self, x: Number, /) -> Number: ...


def unary(name: str) -> Unary:
    """The scalar operator `name`, for a value or for a whole tensor."""
    return lambda x: x.operate(name, x)


exp, expm1, log, log1p = map(unary, ("exp", "expm1", "log", "log1p"))
sqrt, tanh, erf, floor, ceil, rint = map(unary, ("sqrt", "tanh", "erf", "floor", "ceil", "rint"))


def sigmoid(x: Number) -> Number:
    return 1 / (1 + exp(-x))


def softplus(x: Value) -> Value:
    return scalar.maximum(x, 0) + log1p(exp(-abs(x)))


def clip(x: Value, lowest: Operand, highest: Operand) -> Value:
    return scalar.minimum(scalar.maximum(x, lowest), highest)


def replaced(index: Sequence[Dim], axis: int, *new: Dim) -> Shape:
    """An index or a shape with one axis replaced by any number of others."""
    return (*index[:axis], *new, *index[axis + 1 :])


def positions(axes: Sequence[Dim], rank: int) -> list[int]:
    """Distinct ONNX axes, which may count from the end, as positions."""
    found = [axis % rank for axis in axes if isinstance(axis, int) and -rank <= axis < rank]
    if len(set(found)) != len(axes):
        raise ValueError(f"{list(axes)} are not distinct axes of a tensor of rank {rank}")
    return found


def require_shape(x: Tensor | None, shape: Shape, what: str) -> None:
    if x is None:
        return
    if x.rank != len(shape):
        raise ValueError(f"{what} must have the shape {list(shape)}, and cannot be {x}")
    for own, wanted in zip(x.shape, shape, strict=True):
        context.require_equal(own, wanted, f"actual and expected sizes of {what}")


def wide(x: Tensor) -> Tensor:
    """16-bit floats as float32, in which a stored sum neither overflows nor loses digits."""
    return x.cast(computed_as(x.dtype))


def retyped(x: Tensor, dtype: DType) -> Tensor:
    """A cast. To a 16-bit float, it keeps float32's range and digits unless it is stored."""
    return x if x.dtype == dtype else elementwise(lambda value: scalar.retype(value, dtype), x)


def differentiable(
    results: Sequence[Tensor], sources: Sequence[Tensor], backward: Callable[..., Sequence[Tensor]]
) -> None:
    """In training, `backward(*gradients of results)` gives the gradient of each of the sources.

    No other tensor that the results were computed from gets any from them.
    """
    rule = Rule((*results,), (*sources,), lambda *g: zip(sources, backward(*g), strict=True))
    _attach(rule)


def differentiate_as(y: Tensor, sources: Sequence[Tensor], formula: Callable[[], Tensor]) -> None:
    """In training, `y` has the gradient of `formula()`, which has the same values."""
    _attach(Rule((y,), (*sources,), lambda gradient: [(formula(), gradient)]))


def _attach(rule: Rule) -> None:
    """An operator with nothing to do may return its input, which then keeps its own rule."""
    if all(x.serial < y.serial for x in rule.sources for y in rule.results):
        for y in rule.results:
            y.rules.append(rule)


def full(shape: Sequence[Dim], fill: Operand, dtype: Any) -> Tensor:
    return compute(shape, lambda *_: scalar.value(fill, dtype))


def viewed(x: Tensor) -> Value:
    """Its element over its own axes, in terms of what it is a view of."""
    element = x.at(*x.index)
    while isinstance(element, Load) and type(view := element.tensor) is Map:
        if not isinstance(view.body, Load | scalar.Literal):
            break
        element = view.inlined(element.index)
    return element


def fill_in(x: Tensor) -> Value | None:
    """The number that all its elements are, if any. Small weights are never taken for one."""
    element = viewed(x)
    if isinstance(element, Load) and element.tensor.is_plain and not element.children:
        array = element.tensor.array
        bits = array.view(f"u{array.itemsize}")
        if array.size > FOLD_SIZE and bits.min() == bits.max():
            return scalar.literal(array.flat[0], x.dtype)
    return element if isinstance(element, scalar.Literal) else None


def expand(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    shape = context.broadcast(x.shape, shape)
    return x if shape == x.shape else compute(shape, lambda *i: x.stretched(i, shape))


def narrow(x: Tensor, axis: int, start: Dim, length: Dim, step: int = 1) -> Tensor:
    if (start, length, step) == (0, x.shape[axis], 1):
        return x
    return compute(
        replaced(x.shape, axis, length), lambda *i: x.at(*replaced(i, axis, start + i[axis] * step))
    )


def flipped(x: Tensor, axis: int) -> Tensor:
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def moved(x: Tensor, source: int, destination: int) -> Tensor:
    """NumPy's moveaxis."""
    order = [n for n in range(x.rank) if n != x.axis(source)]
    order.insert(x.axis(destination), x.axis(source))
    return x if order == sorted(order) else x.transpose(*order)


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along `axis` of a tensor of that rank."""
    return x.reshape(x.size, *[1] * (rank - axis - 1))


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    axis, shape = parts[0].axis(axis), parts[0].shape
    parts = [part for part in parts if part.shape != (0,) or len(shape) == 1] or parts
    for part in parts:
        if (part.rank, part.dtype) != (len(shape), parts[0].dtype):
            raise ValueError(f"cannot concatenate {parts[0]} with {part}")
        pairs = enumerate(zip(shape, part.shape, strict=True))
        shape = tuple(a if n == axis else context.require_equal(a, b) for n, (a, b) in pairs)
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    if all(part.is_plain for part in parts):
        return constant(np.concatenate([part.array for part in parts], axis))
    if isinstance(parts[0], Rows) and parts[0].growing == axis:
        return parts[0].append(concat(parts[1:], axis))
    if (rolled := _rolled(parts, axis)) is not None:
        return rolled
    if len(parts) > CONCAT_PARTS:
        groups = range(0, len(parts), CONCAT_PARTS)
        return concat([concat(parts[n : n + CONCAT_PARTS], axis) for n in groups], axis)
    starts: list[Dim] = [0]
    for part in parts:
        starts.append(starts[-1] + part.shape[axis])

    def element(*i: Dim) -> Value:
        result = parts[0].at(*i)
        for part, start in zip(parts[1:], starts[1:], strict=False):
            piece = part.at(*replaced(i, axis, i[axis] - start))
            result = scalar.where(scalar.holds(i[axis] - start), piece, result)
        return result

    whole = compute(replaced(shape, axis, starts[-1]), element)
    corners = [replaced([0] * len(shape), axis, start) for start in starts]
    pieces = tuple(zip(parts, corners, strict=False))
    return replace(whole, parts=pieces) if isinstance(whole, Map) else whole


def _rolled(parts: Sequence[Tensor], axis: int) -> Tensor | None:
    """A tensor's end and then its start, as a view. Along the last axis, vectors would wrap."""
    match parts:
        case [Map(body=Load(tensor=x)) as end, Map() as start] if axis + 1 < x.rank == end.rank:
            size, shift = x.shape[axis], start.shape[axis]
        case _:
            return None
    is_start = start.shape == replaced(x.shape, axis, shift) and start.body is x.at(*start.index)
    is_end = end.body is x.at(*replaced(end.index, axis, end.index[axis] + shift))
    if not is_start or not is_end or end.shape[axis] + shift != size:
        return None

    def shifted(y: Tensor, by: Dim) -> Tensor:
        return compute(y.shape, lambda *i: y.at(*replaced(i, axis, (i[axis] + by) % size)))

    rolled = shifted(x, shift)
    _attach(Rule((rolled,), (x,), lambda gradient: [(x, shifted(gradient, size - shift))]))
    return rolled


def reduce_axes(operator: str, x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    """`x` combined along `axes` by add, multiply, minimum or maximum."""
    axes = sorted({x.axis(axis) for axis in axes})

    def element(*i: Dim) -> Value:
        def term(*k: Dim) -> Value:
            return x.at(*(k[axes.index(n)] if n in axes else i[n] for n in range(x.rank)))

        return scalar.reduce(operator, [x.shape[axis] for axis in axes], term)

    result = compute([1 if n in axes else size for n, size in enumerate(x.shape)], element)
    return result if keep else result.reshape(*(s for n, s in enumerate(x.shape) if n not in axes))


def mean(x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    count = algebra.product(x.shape[axis] for axis in {x.axis(axis) for axis in axes})
    return elementwise(lambda total: total / count, reduce_axes("add", x, axes, keep))


def softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    weights = exp(x - reduce_axes("maximum", x, axes))
    y = elementwise(
        lambda weight, total: weight / total, weights, reduce_axes("add", weights, axes)
    )
    differentiable([y], [x], lambda g: [y * (g - reduce_axes("add", g * y, axes))])
    return y


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's matmul."""
    if not a.rank or not b.rank:
        raise ValueError(f"cannot multiply {a} by {b}")
    depth = context.require_equal(a.shape[-1], b.shape[-min(b.rank, 2)], "inner sizes")
    batch = context.broadcast(a.shape[:-2], b.shape[:-2])
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else ()

    def element(*i: Dim) -> Value:
        outer, m, n = i[: len(batch)], i[len(batch) :][: len(rows)], i[len(i) - len(columns) :]
        return scalar.dot(
            [depth],
            lambda k: (
                a.stretched((*outer, *m, k), (*batch, *rows, a.shape[-1])),
                b.stretched((*outer, k, *n), (*batch, *b.shape[-2:])),
            ),
        )

    return compute((*batch, *rows, *columns), element)
