"""Packs the filters in the order of the mma's fragments, so that a warp's load is 512 bytes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import ceil

from nncc.compiler.ir import scalar
from nncc.compiler.ir.algebra import Dim, Symbol, divide, flatten, unflatten
from nncc.compiler.ir.products import volume
from nncc.compiler.ir.program.launch import Function
from nncc.compiler.ir.rewrite import spread, substitute
from nncc.compiler.ir.scalar import ElementIndex, Value
from nncc.compiler.kernels.common.functors import elements, flat, in_fragments, parameter
from nncc.compiler.kernels.common.pack import table
from nncc.compiler.kernels.common.tile import Tile
from nncc.compiler.kernels.conv.filter import Filter
from nncc.compiler.kernels.conv.tiles import Problem


@dataclass(frozen=True)
class Weights:
    window: Filter
    problem: Problem
    tile: Tile
    width: int  # the outputs in one vector of the epilogue

    @cached_property
    def axes(self) -> tuple[Symbol, Symbol, Symbol, ElementIndex]:
        """Those of the table, after the groups. A strip is one warp's part of N."""
        problem, tile = self.problem, self.tile
        strip = parameter("strip", ceil(problem.n / tile.n) * tile.warps[1])
        step = parameter("step", problem.rounds * problem.pairs * problem.y.taps)
        return strip, step, parameter("k", 2 * tile.warp_n), elements(tile.mma.vector)

    @cached_property
    def packed(self) -> Value:
        window, problem, tile = self.window, self.problem, self.tile
        strip, step, k, element = self.axes
        column, second, within = in_fragments(k.dim, element, tile.warp_n, self.width)
        column += strip.dim * tile.warp_n
        round_, pair, row = unflatten(step.dim, (0, problem.pairs, problem.y.taps))
        tap, vector = divide(2 * pair + second, problem.chunk)
        channel = (round_ * problem.chunk + vector) * tile.mma.vector + within

        place = {window.y.tap: row, window.x.tap: tap}
        place |= spread(window.channels, channel) | spread(window.n, column)
        sizes = problem.x.taps, volume(window.channels), problem.n
        exists = scalar.inside((tap, channel, column), sizes)
        weight = scalar.where(exists, substitute(window.weight, place), 0)
        return table(weight, (*window.groups, *self.axes), tile.mma.b)

    def loader(self) -> Function:
        value = substitute(self.packed, flat(image=self.window.images))
        return Function(value, self.axes[-1], self.tile.mma.b, copies=True)

    def at(self, column: Dim, channel: Dim) -> Value:
        """The weight at the window's taps, read from where `packed` has put it."""
        problem, per_word = self.problem, self.tile.mma.vector // 4
        strip, in_strip = divide(column, self.tile.warp_n)
        own, holder, within = unflatten(in_strip, (0, 4, self.width))
        sixteen, half, held = unflatten(own * self.width + within, (0, 2, 2))
        round_, vector, word, in_word = unflatten(channel, (0, problem.chunk, 4, per_word))
        pair, second = divide(self.window.x.tap.dim * problem.chunk + vector, 2)
        step = flatten((round_, pair, self.window.y.tap.dim), (0, problem.pairs, problem.y.taps))
        k = flatten((sixteen, holder, held, word), (0, 4, 2, 4))
        place = strip, step, k, flatten((half, second, in_word), (2, 2, per_word))
        return substitute(self.packed, dict(zip(self.axes, place, strict=True)))
