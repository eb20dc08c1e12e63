"""The two operands of a product that has a scale for each block of K, on both of its sides."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nncc.base.dtypes import FLOAT32, is_byte
from nncc.compiler.ir import scalar
from nncc.compiler.ir.algebra import Dim, Shape
from nncc.compiler.ir.node import Node
from nncc.compiler.ir.quantised.levels import dequantised, quantise
from nncc.compiler.ir.quantised.nibbles import WORD, unpacking
from nncc.compiler.ir.rewrite import substitute
from nncc.compiler.ir.scalar import Value
from nncc.compiler.ir.tensor import Map, Tensor, axes, loads

INT8 = np.dtype(np.int8)
BLOCKS = 128, 64, 32  # The least is one mma, and a larger one would lose more to its outliers.
_LARGEST_LEVEL = 127


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RoundedRows(Map):
    """Rows of activations as bytes. Each block's scale takes its largest magnitude to 127."""

    floats: Value  # over its axes
    scales: Map  # by block and row
    block: int

    @staticmethod
    def of(floats: Value, shape: Shape, block: int, origin: Node) -> RoundedRows:
        (row, k), by_block = axes(shape), (shape[1] // block, shape[0])
        number, line = axes(by_block)

        def magnitude(within: Dim) -> Value:
            return abs(substitute(floats, {row: line.dim, k: number.dim * block + within}))

        peak = scalar.reduce("maximum", [block], magnitude)
        scales = Map(by_block, FLOAT32, peak / _LARGEST_LEVEL, origin=origin)
        step = scalar.maximum(scales.at(k.dim // block, row.dim), float(np.finfo(FLOAT32).tiny))
        body = quantise(floats / step, scalar.literal(0, INT8))
        return RoundedRows(
            shape, INT8, body, floats=floats, scales=scales, block=block, origin=origin
        )

    def restored(self, row: Dim, k: Dim) -> Value:
        levels, scale = Tensor.at(self, row, k), self.scales.at(k // self.block, row)
        return levels.cast(FLOAT32) * scale


def rounded_rows_in(x: Value) -> RoundedRows | None:
    return next((y.tensor for y in loads(x) if isinstance(y.tensor, RoundedRows)), None)


@dataclass(frozen=True)
class WeightBlock:
    """A block of one column's weights: (level - zero) * scale."""

    bits: int
    is_unsigned: bool
    zero: Value  # both are floats
    scale: Value

    @property
    def has_zeros(self) -> bool:
        """Whether the zero point is anything but the middle of the levels."""
        return not scalar.is_number(self.zero, self.is_unsigned * 2 ** (self.bits - 1))


def weight_block(weight: Callable[[Dim], Value], number: Dim, block: int) -> WeightBlock | None:
    """`weight(k)` is a column's formula. None unless these are integers with one scale and zero."""
    word, place = scalar.variable("word", block // 8), scalar.variable("place", 8)
    x = weight(number * block + word.dim * 8 + place.dim)
    if nibbles := unpacking(x):
        along_k = (
            nibbles.place is scalar.value(place.dim, WORD) and place not in nibbles.word.symbols
        )
        is_steady = {word, place}.isdisjoint(nibbles.zero.symbols | nibbles.scale.symbols)
        fits = along_k and is_steady and nibbles.code is None
        return WeightBlock(4, True, nibbles.zero, nibbles.scale) if fits else None
    found = dequantised(x, [word, place])
    if not found or not is_byte(found.levels.dtype):
        return None
    return WeightBlock(8, found.levels.dtype != INT8, found.zero.cast(FLOAT32), found.scale)
