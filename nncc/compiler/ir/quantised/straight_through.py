"""The straight-through estimator: within its range, quantising has the slope that it would have
without rounding."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nncc.base.dtypes import FLOAT32
from nncc.compiler.ir import scalar
from nncc.compiler.ir.algebra import Dim
from nncc.compiler.ir.functions import differentiate_as, rint
from nncc.compiler.ir.scalar import Value
from nncc.compiler.ir.tensor import Map, Rule, Tensor, compute, copy, elementwise, loads


@dataclass(frozen=True)
class _Quantised(Rule):
    """Marks a quantiser's result. Its sources are the floats and their scale."""

    zero: Tensor


def mark_quantised(levels: Tensor, x: Tensor, scale: Tensor, zero: Tensor) -> None:
    """`levels` may be an earlier quantiser's, of which `x` was made, and then keep their mark."""
    if not levels.known and levels.serial > x.serial:
        levels.rules.append(_Quantised((levels,), (x, scale), lambda _: (), zero))


def pass_straight_through(y: Tensor, levels: Tensor, scale: Tensor, zero: Tensor) -> None:
    """`y` is (levels - zero) * scale. Its gradient goes on to the floats that were quantised."""
    if not (sources := [x for mark in _marks(levels) for x in mark.sources]):
        return

    def formula() -> Tensor:
        real = copy(levels.cast(FLOAT32))
        differentiate_as(real, sources, lambda: _unrounded(levels))
        return (real - zero.cast(FLOAT32)) * scale.cast(FLOAT32)

    differentiate_as(y, [*sources, scale], formula)


def _marks(levels: Tensor) -> Iterator[_Quantised]:
    """Integers may be moved, joined, cast or clipped on their way to being dequantised."""
    match levels:
        case Tensor(rules=[*_, _Quantised() as mark]):
            yield mark
        case Map() if not scalar.reduces(levels.body):
            for source in levels.sources:
                yield from _marks(source) if source.dtype.kind in "iu" else ()


def _unrounded(levels: Tensor) -> Tensor:
    """The number of steps from the zero point, and 0 where a limit has cut it off."""

    def quantised(x: Value, scale: Value, zero: Value) -> Value:
        steps, limits = x.cast(FLOAT32) / scale.cast(FLOAT32), np.iinfo(levels.dtype)
        level = rint(steps) + zero.cast(FLOAT32)
        return scalar.where((level >= limits.min) & (level <= limits.max), steps, 0)

    match levels:
        case Tensor(rules=[*_, _Quantised() as mark]):
            return elementwise(quantised, *mark.sources, mark.zero)
    assert isinstance(levels, Map)
    before = {x: _unrounded(x) for x in levels.sources if x.dtype.kind in "iu" and any(_marks(x))}

    def moved(*index: Dim) -> Value:
        body, total = levels.inlined(index), scalar.value(0.0)
        for load in (load for load in loads(body) if load.tensor in before):
            steps = before[load.tensor].at(*load.index)
            kept = load.inside & scalar.equal(body.cast(FLOAT32), load.cast(FLOAT32))
            total += steps if body is load else scalar.where(kept, steps, 0)
        return total

    return compute(levels.shape, moved)
