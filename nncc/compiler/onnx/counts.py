"""Turns the numbers that a model computes from its data, such as the sum of a mask, into sizes."""

from __future__ import annotations

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nncc.base.dtypes import INT32, INT64, is_float
from nncc.compiler.ir import algebra, calls, context, scalar
from nncc.compiler.ir.algebra import Dim, Shape
from nncc.compiler.ir.calls import Count, Length, Result
from nncc.compiler.ir.functions import clip
from nncc.compiler.ir.program.traversal import reachable
from nncc.compiler.ir.rewrite import rewrite
from nncc.compiler.ir.scalar import Apply, Value
from nncc.compiler.ir.tensor import TABLE_SIZE, Load, Map, Table, Tensor, compute
from nncc.compiler.onnx.bounds import Bounds
from nncc.compiler.onnx.sizes import as_formula, extremes
from nncc.errors import NnccError

LARGEST_BOUND = 1 << 24  # a larger bound is useless as a capacity
LARGEST = np.iinfo(INT32).max
COMBINED = "add", "subtract", "multiply", "minimum", "maximum"


class NeedsCapacity(NnccError):
    def __init__(self, what: str) -> None:
        node = context.current.get().node
        self.tensor = node.outputs[0] if node else "TENSOR"
        hint = f"add --capacity {shlex.quote(f'{self.tensor}=N')}, where N is its largest value"
        super().__init__(f"the data decides {what}, and nothing bounds it", hint=hint)


def is_counted(tensor: Tensor) -> bool:
    """Whether it holds sizes computed from data. A plain input must be given by --const."""
    if tensor.known or isinstance(tensor, Table) or not _is_small(tensor):
        return False
    behind = reachable([tensor])
    bodies = (x.body for x in behind if isinstance(x, Map))
    summarised = any(isinstance(x, Result) for x in behind) or any(map(scalar.reduces, bodies))
    return summarised or context.current.get().capacity is not None


def counted_dims(tensor: Tensor, what: str, limit: int | None = None) -> Shape:
    """The tensor's values as sizes. `limit` is the largest that the operator accepts."""
    places = np.ndindex(*map(algebra.high, tensor.shape))
    entries = (rewrite(tensor.at(*place), _inlined).cast(INT64) for place in places)
    return tuple(map(_Counter(what, limit).dim, entries))


def with_own_counts(outputs: Sequence[Any]) -> list[Any]:
    """Gives a count of its own to each size of an output that is a formula of counts.

    A caller then reads the size itself, and need not know how the model came by it.
    """
    own: dict[Dim, Dim] = {}

    def counted(size: Dim) -> Dim:
        counts = [x for x in _counts() if x in algebra.symbols(size) and not isinstance(x, Length)]
        if not counts or size == counts[0].dim:
            return size
        if size not in own:
            value = scalar.value(size, INT32)
            own[size] = calls.counted(compute((), lambda: value), size, max(algebra.low(size), 0))
        return own[size]

    def resized(x: Tensor) -> Tensor:
        shape = tuple(map(counted, x.shape))
        return x if shape == x.shape else replace(compute(shape, x.at), origin=x.origin)

    return [resized(x) if isinstance(x, Tensor) else x for x in outputs]


def computed_dim(x: Value) -> Dim | None:
    """An integer that depends on sizes alone, as a dim.

    Where no formula rounds just as its floats do, the device computes it, and it is a count.
    """

    def counting(y: Value) -> Value | None:
        match y:
            case Apply(dtype, "cast", (real,)) if dtype in (INT32, INT64) and is_float(real.dtype):
                low, high = extremes(y) or Bounds(_counts())(y)
                if max(high, -low) <= LARGEST_BOUND:
                    return scalar.index(_count_of(y, int(low), int(high)), dtype)
        return None

    exact = as_formula(x.cast(INT64))
    if (dim := scalar.as_dim(exact)) is not None:
        return dim
    return scalar.as_dim(as_formula(rewrite(exact, counting)))


def _count_of(x: Value, low: int, high: int) -> Dim:
    shift = min(low, 0)  # since a count is never negative
    source = x.cast(INT64) - shift
    if low == high:
        return low
    if count := next((count for count in _counts() if count.source is source), None):
        return count.dim + shift
    return calls.counted(compute((), lambda: source), high - shift, low - shift, source) + shift


def _is_small(tensor: Tensor) -> bool:
    return not algebra.symbols(*tensor.shape) and tensor.capacity <= TABLE_SIZE


def _inlined(x: Value) -> Value | None:
    """Inlines small tensors, so that a number is the same value after any Reshape or Concat."""
    match x:
        case Load(tensor=Map() as source) if _is_small(source) and not scalar.reduces(source.body):
            return rewrite(source.inlined(x.index), _inlined)
    return None


def _counts() -> list[Count]:
    return [x for x in context.current.get().counts if isinstance(x, Count)]


@dataclass(frozen=True)
class _Counter:
    what: str
    limit: int | None
    bounds: Bounds = field(default_factory=lambda: Bounds(_counts()))

    def dim(self, x: Value) -> Dim:
        if (dim := scalar.as_dim(as_formula(x))) is not None:
            return dim
        if count := next((count for count in _counts() if count.source is x), None):
            return count.dim
        match x:
            case Apply(_, "cast", (inner,)) if inner.dtype in (INT32, INT64):
                return self.dim(inner)
            case Apply(_, "maximum", (a, b)) if self.bounds(a)[0] >= self.bounds(b)[1]:
                return self.dim(a)
            case Apply(_, "where", (Apply(_, "less", (a, b)), _, no)):
                if self.bounds(a)[0] >= self.bounds(b)[1]:
                    return self.dim(no)
            case Apply(dtype, operator, sides) if operator in COMBINED and all(
                map(self.is_size, sides)
            ):
                both = scalar.apply(operator, *(scalar.index(self.dim(y), dtype) for y in sides))
                if (dim := scalar.as_dim(both)) is not None:
                    return dim
        return self.new(x)

    def is_size(self, x: Value) -> bool:
        low, high = self.bounds(x)
        return scalar.as_dim(x) is not None or 0 <= low <= high <= LARGEST_BOUND

    def new(self, x: Value) -> Dim:
        state, (low, high) = context.current.get(), self.bounds(x)
        most = int(high) if high <= LARGEST_BOUND else LARGEST
        if most == LARGEST and state.capacity is None:
            if self.limit is None:
                raise NeedsCapacity(self.what)
            most = self.limit
            context.check(x > most, f"{self.what} is over {most}")
        if not low >= 0:
            context.check(x < 0, f"{self.what} is negative")
        counter = compute((), lambda: clip(x.cast(INT64), -1, LARGEST))
        return calls.counted(counter, max(most, 0), int(low) if 0 <= low < math.inf else 0, x)
