"""The tiles of attention, and what each costs.

A tile is that of the second GEMM: M counts queries, N the width of a value, and K keys. Where
blocks split K, as for one token against a long KV cache, a second launch joins their results.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import ceil

from nncc.compiler.kernels.common.copy import Copy
from nncc.compiler.kernels.common.cost import Counts, Resources, total
from nncc.compiler.kernels.common.epilogue import Epilogue
from nncc.compiler.kernels.common.mma import Mma
from nncc.compiler.kernels.common.target import Target
from nncc.compiler.kernels.common.tile import SplitK, Tile, round_up

SPLITS, FEWEST_KEYS = (2, 3, 4, 6, 8, 12, 16), 64  # of a block, if there is a split
JOIN_THREADS = 128
MOST_ACCUMULATORS = 160  # of a thread with four rows: those for the scores and those for the result
START, STEP, SOFTMAX = 100, 20, 5  # instructions: of a warp at first and in each step; of a score


@dataclass(frozen=True)
class Problem:
    """At the dimensions' upper bounds."""

    mma: Mma
    copies: tuple[Copy, ...]  # of the queries, the keys and the values
    scoring: float  # the instructions that scale and mask one score
    epilogue: Epilogue
    heads: int
    queries: int
    keys: int
    key_width: int  # and that of a query; padded to whole fragments, like that of a value
    value_width: int


def timed(problem: Problem, target: Target) -> Iterator[tuple[Tile, float]]:
    """The tiles whose steps divide the keys evenly and that leave registers to spare."""
    few = problem.queries <= 32  # so whole heads may leave the GPU idle
    most = min(problem.keys // FEWEST_KEYS, 4 * target.processors // max(problem.heads, 1)) * few
    widths = (16, 32, 64, 96)[: 4 if not problem.mma.converts else 1 + (problem.value_width <= 96)]
    heights = (16,) if few or problem.mma.converts else (16, 32)
    for split in (1, *(n for n in SPLITS if n <= most)):
        keys = ceil(problem.keys / split)
        for along_m, along_k in product((1, 2, 3, 4, 6, 8) if split == 1 else (1, 2), (1, 2, 4)):
            counts = (max(ceil(keys / (along_k * n)), 1) for n in widths)
            depths = dict.fromkeys(round_up(ceil(keys / n) or 1, 16 * along_k) for n in counts)
            for rows, k in product(heights, depths):
                shape = rows * along_m, problem.value_width, k, (along_m, 1, along_k)
                tile = Tile(problem.mma, *shape, 1 + (keys > k), split)
                fits = shared_bytes(problem, tile) <= target.shared_bytes
                if tile.threads >= 64 and _has_registers(tile) and fits:
                    yield tile, sum(x.time(target) for x in usages(problem, tile))


def shared_bytes(problem: Problem, tile: Tile) -> int:
    """The queries and a pipeline of keys and values. Split-K slices then meet in their place."""
    key, value = (n * tile.mma.a.itemsize + 16 for n in (problem.key_width, tile.n))
    partial = (tile.warps[2] - 1) * tile.m * (tile.n + 8) * 4
    return max(tile.m * key + tile.stages * tile.k * (key + value), partial)


def _registers(tile: Tile) -> int:
    return 40 + _accumulators(tile) * 3 // 2


def _accumulators(tile: Tile) -> int:
    return tile.warp_m * (tile.k // tile.warps[2] + tile.n) // 32


def _has_registers(tile: Tile) -> bool:
    if tile.warp_m > 16:
        return tile.threads <= 256 and _accumulators(tile) <= MOST_ACCUMULATORS
    return 65536 // round_up(tile.threads, 128) >= 1.5 * _registers(tile)


def usages(problem: Problem, tile: Tile) -> list[Resources]:
    """That of the kernel, and with split-K that of the launch that joins."""
    (query, key, value), epilogue, vector = problem.copies, problem.epilogue, tile.mma.vector
    steps, width = tile.steps(problem.keys), problem.key_width
    keys = steps * tile.k
    # Both GEMMs load their B from shared memory, but the second's A is in registers already.
    operands, sixteens = (
        tile.warps[0] * keys / 16 * (width + tile.n) / (2 * vector),
        tile.warp_m / 16,
    )
    queries = tile.m / 16 * tile.warps[2] * steps * width / (2 * vector)
    own = tile.threads / 32 * (START + (steps + tile.warps[2]) * sixteens * (STEP + tile.n / 2))
    own += tile.m * keys / 32 * (SOFTMAX + problem.scoring)
    counts = total(
        Counts(own, 0, 0, 1 + steps / 2, _registers(tile)),
        query.counts(min(tile.m, problem.queries) * width / vector),
        key.counts(keys * width / vector),
        value.counts(keys * tile.n / vector),
        tile.mma.counts(operands * sixteens, operands + queries),
        SplitK(tile, tile.warps[2] - 1).counts,
        epilogue.counts(min(tile.m, problem.queries) * tile.n, 2),
    )
    blocks = problem.heads * ceil(problem.queries / tile.m) * tile.split_k
    moved = sum(copy.dram_bytes for copy in problem.copies) + epilogue.dram_bytes
    main = Resources(blocks, tile.threads, moved, counts, shared_bytes(problem, tile))
    each = 30 + 10 * tile.split_k  # the instructions of a warp that joins
    joining = Counts(JOIN_THREADS / 32 * each, JOIN_THREADS * 8 * tile.split_k, dependent_loads=1)
    blocks = ceil(problem.heads * problem.queries * tile.n / 2 / JOIN_THREADS)
    return [main, Resources(blocks, JOIN_THREADS, 0, joining)][: 1 + (tile.split_k > 1)]
