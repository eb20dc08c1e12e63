"""A segmented reduction: one whose terms lie between two bounds that it loads.

It is an ordinary reduction with a guard, so any pass may treat it as one. Those that recognise it
visit only the terms between the bounds.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from nncc.compiler.ir import algebra, scalar
from nncc.compiler.ir.algebra import Dim, Symbol, ceil_div, high
from nncc.compiler.ir.numerics import identity
from nncc.compiler.ir.scalar import Apply, Lookup, Reduce, Test, Value, lookup
from nncc.compiler.ir.tensor import loads


class Segment(NamedTuple):
    first: Lookup
    end: Lookup

    @property
    def symbols(self) -> frozenset[Symbol]:
        """Those that choose the segment."""
        return self.first.value.symbols | self.end.value.symbols

    @property
    def mean_length(self) -> int:
        segments = max((x.tensor.capacity - 1 for x in loads(self.first.value)), default=1)
        return high(ceil_div(self.end.high, max(segments, 1)))


def reduce_segment(
    operator: str, first: Value, end: Value, count: Dim, term: Callable[[Dim, Dim], Value]
) -> Value:
    """Of `count` terms, those from `first` up to `end`, in order. Each is `term(first, k)`."""
    low, top = lookup(first, count + 1), lookup(end, count + 1)

    def guarded(k: Dim) -> Value:
        x = term(low, k)
        return scalar.where(scalar.holds(k - low, top - 1 - k), x, identity(operator, x.dtype))

    return scalar.reduce(operator, [count], guarded)


def segment_of(x: Value) -> Segment | None:
    match x:
        case Reduce(_, operator, (k,), Apply(_, "where", (Test() as test, _, other))) if (
            scalar.is_number(other, identity(operator, x.dtype))
        ):
            first = _bound([k.dim - margin for margin in test.margins], k)
            end = _bound([k.dim + margin + 1 for margin in test.margins], k)
            return Segment(first, end) if first and end else None
    return None


def segments_in(*roots: Value) -> dict[Reduce, Segment]:
    loops = (x for x in scalar.walk(*roots) if isinstance(x, Reduce))
    return {x: segment for x in loops if (segment := segment_of(x))}


def terms_of(loop: Reduce) -> int:
    """How many it combines on average, at the dimensions' upper bounds."""
    return segment.mean_length if (segment := segment_of(loop)) else high(loop.extent)


def _bound(dims: list[Dim], k: Symbol) -> Lookup | None:
    found = (x for x in map(algebra.only_atom, dims) if isinstance(x, Lookup))
    return next((x for x in found if x.top == k.extent and k not in x.value.symbols), None)
