"""How a block's warps divide the chained layers, and what those add to the first layer's cost."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import product
from math import ceil

from nncc.compiler.kernels.common.copy import Copy
from nncc.compiler.kernels.common.cost import (
    L1_BYTES,
    LOAD_LATENCY,
    STALL,
    Counts,
    Resources,
    total,
)
from nncc.compiler.kernels.common.epilogue import STORE, Epilogue
from nncc.compiler.kernels.common.functors import vector_width
from nncc.compiler.kernels.common.mma import Mma
from nncc.compiler.kernels.common.target import Target
from nncc.compiler.kernels.common.tile import round_up

WARP_M, WARP_N, MOST_FRAGMENTS = (16, 32, 48, 64, 80, 112), (16, 32, 48, 64, 80), 8
# Instructions: of a warp around each share of a layer, and to find a row for a copy.
SHARE, ROW = 40, 8
REGISTERS = 44  # of a thread, beside its accumulators and weights


@dataclass(frozen=True)
class Layer:
    """A chained layer, with K rounded up to whole steps."""

    mma: Mma
    k: int
    n: int
    epilogue: Epilogue
    first: int = 0  # where its results lie in the next layer's K, if it is beside the first layer

    @property
    def steps(self) -> int:
        return self.vectors // 2

    @property
    def vectors(self) -> int:
        return self.k // self.mma.vector

    def shared_bytes(self, m: int) -> int:
        """Of its A, whose lines have a vector of padding."""
        return m * (self.vectors + 1) * 16


@dataclass(frozen=True)
class Problem:
    next: Layer
    beside: Layer | None
    own: int  # where the first layer's results lie in the next layer's K
    channels: int  # of those
    unstored_bytes: int  # that the first layer no longer writes
    before: int  # the vectors of the next layer's rows that come from memory
    after: int
    copies: tuple[tuple[Copy, int], ...]  # each with its vectors in a row


@dataclass(frozen=True)
class Shares:
    """A layer as a block runs it: the warps take warp_m x warp_n outputs in turn."""

    layer: Layer
    m: int
    warps: int
    warp_m: int
    warp_n: int
    ahead: int  # the steps whose weights are in registers

    @property
    def strips(self) -> int:
        return ceil(self.layer.n / self.warp_n)

    @property
    def width(self) -> int:
        each = self.warp_n // 4
        return vector_width(self.layer.n, min(each & -each, self.layer.mma.vector))

    @property
    def weight_bytes(self) -> int:
        return self.strips * self.warp_n * self.layer.vectors * 16

    @property
    def weight_registers(self) -> int:
        return (self.ahead + 1) * self.warp_n // 4  # with the bias

    @cached_property
    def counts(self) -> Counts:
        layer, down = self.layer, self.m // self.warp_m
        shares, fragments = down * self.strips, self.warp_m * self.warp_n / 256
        turns, kept = ceil(shares / self.warps), self.ahead == layer.steps
        loaded = min(shares, self.warps) if kept and self.warps % self.strips == 0 else shares
        operands = layer.steps * (shares * self.warp_m + loaded * self.warp_n) / 16
        work = total(
            Counts(shares * (SHARE + 8 * fragments)),
            layer.mma.counts(shares * layer.steps * fragments, operands),
            layer.epilogue.counts(self.m * layer.n, self.width),
        )
        missed = self.weight_bytes * (1 if self.weight_bytes <= L1_BYTES else (1 + down) / 2)
        waits: float = turns * (ceil(layer.steps / self.ahead) - 1 + bool(layer.epilogue.residuals))
        # Warps with fewer turns than others wait for those.
        waits += STALL * work.instructions * (turns / shares - 1 / self.warps) / LOAD_LATENCY
        registers = REGISTERS + 8 * fragments + self.weight_registers + layer.epilogue.instructions
        registers += min(32, 4 * fragments) * bool(layer.epilogue.residuals)
        return total(work, Counts(0, missed, 0, waits, registers))

    def __str__(self) -> str:
        return f"{self.layer.n}x{self.layer.k} in shares of {self.warp_m}x{self.warp_n}"


@lru_cache(maxsize=4096)
def shares_of(layer: Layer, m: int, warps: int, registers: int) -> Shares:
    """The quickest for one block, with weights in about so many registers."""

    def arranged(warp_m: int, warp_n: int) -> Shares:
        rounds = ceil(layer.steps / max(4 * registers // warp_n, 2))
        return Shares(layer, m, warps, warp_m, warp_n, ceil(layer.steps / rounds))

    def cycles(x: Shares) -> float:
        alone = x.counts.dependent_loads * LOAD_LATENCY + STALL * x.counts.instructions / warps
        return alone + x.counts.wavefronts + 2 * x.counts.mmas + x.counts.l2_bytes / 32

    sides = (x for x in product(WARP_M, WARP_N) if m % x[0] == 0 and x[1] < layer.n + 16)
    return min((arranged(a, b) for a, b in sides if a * b <= 256 * MOST_FRAGMENTS), key=cycles)


@dataclass(frozen=True)
class ChainTile:
    """What a block does after the first layer, from the byte `offset` of its shared memory on."""

    problem: Problem
    offset: int
    next: Shares
    beside: Shares | None

    @property
    def layers(self) -> list[Shares]:
        return [x for x in (self.beside, self.next) if x]

    @property
    def shared_bytes(self) -> int:
        return self.offset + sum(x.layer.shared_bytes(x.m) for x in self.layers)

    def __str__(self) -> str:
        return f", beside {self.beside}" * bool(self.beside) + f", then {self.next}"


def chain_tile(problem: Problem, rows: int, threads: int, offset: int, held: float) -> ChainTile:
    """Weights are loaded during the first layer's epilogue, beside `held` accumulators."""
    block = round_up(rows, 16), threads // 32, 32 if held > 32 else 64
    beside = shares_of(problem.beside, *block) if problem.beside else None
    return ChainTile(problem, offset, shares_of(problem.next, *block), beside)


def usage(first: Resources, tile: ChainTile, held: float, target: Target) -> Resources:
    """`first` is the first layer's, as if it stored its results."""
    problem, m, layers = tile.problem, tile.next.m, tile.layers
    kept = m * problem.channels // problem.next.mma.vector  # in vectors
    unstored = problem.unstored_bytes / max(first.blocks, 1)
    keeping = Counts(kept * STORE / 32 * (not unstored), -unstored, kept / 4 - unstored / 64)
    copying = (copy.counts(m * vectors, ROW) for copy, vectors in problem.copies)
    # The first layer's epilogue hides a part of the wait for weights and copies.
    waits = Counts(dependent_loads=len(layers) / 2 + bool(problem.copies) / 2)
    counts = total(first.counts, keeping, waits, *copying, *(x.counts for x in layers))
    registers = [first.counts.registers, REGISTERS + held + layers[0].weight_registers]
    counts = counts._replace(registers=max(*registers, *(x.counts.registers for x in layers)))
    weights = sum(x.weight_bytes for x in layers)
    moved = first.dram_bytes - problem.unstored_bytes + weights
    moved += sum(x.layer.epilogue.dram_bytes for x in layers)
    moved += sum(copy.dram_bytes for copy, _ in problem.copies)
    shared_bytes = max(first.shared_bytes, tile.shared_bytes)
    found = replace(first, dram_bytes=moved, counts=counts, shared_bytes=shared_bytes)
    return found.rereading(weights, first.blocks, target)
