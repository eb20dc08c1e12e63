"""The tiles of the blockwise GEMM that fit a problem and a target, and what each costs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from math import ceil

from nncc.compiler.ir.quantised.blocks import BLOCKS, INT8
from nncc.compiler.kernels.common.copy import Copy
from nncc.compiler.kernels.common.cost import Counts, Resources, total
from nncc.compiler.kernels.common.epilogue import Epilogue
from nncc.compiler.kernels.common.functors import vector_width
from nncc.compiler.kernels.common.mma import ATOMS
from nncc.compiler.kernels.common.target import Target
from nncc.compiler.kernels.common.tile import Tile

[MMA] = (x for x in ATOMS if x.a == x.b == INT8)
WARP_SHAPES = (16, 32), (16, 64), (32, 32), (32, 64), (64, 32), (64, 64), (32, 128)
WARP_GRIDS = (1, 2), (2, 1), (1, 4), (2, 2), (4, 1), (2, 4), (4, 2), (8, 1)
MOST_REGISTERS, MOST_STAGES = 255, 4
START, STEP, SCALE = 120, 30, 8  # instructions: of a warp at first and in each step; of a scale


@dataclass(frozen=True)
class Problem:
    """At the dimensions' upper bounds."""

    m: int
    n: int
    k: int
    block: int
    bits: int  # of a weight
    has_zeros: bool
    weight_bytes: int  # with their scales and zero points
    epilogue: Epilogue


@lru_cache(maxsize=256)
def timed(problem: Problem, target: Target) -> list[tuple[Tile, float]]:
    return [(x, usage(problem, x, target).time(target)) for x in _tiles(problem, target)]


def store_width(problem: Problem) -> int:
    return vector_width(problem.n, 8)


def _tiles(problem: Problem, target: Target) -> Iterator[Tile]:
    depths = [k for k in BLOCKS if problem.k % k == 0 and k >= problem.block][:2]
    for (m, n), (down, across), k in product(WARP_SHAPES, WARP_GRIDS, depths):
        for stages in range(min(MOST_STAGES, problem.k // k), 0, -1):
            tile = Tile(MMA, m * down, n * across, k, (down, across, 1), stages)
            held = MOST_REGISTERS if stages <= 3 else _registers(problem, tile)
            # A fourth stage must not keep another block from the multiprocessor.
            blocks = 1 if stages <= 3 else target.resident_blocks(tile.threads, 0, held)
            if blocks * _shared_bytes(problem, tile) <= target.shared_bytes:
                pipelined = stages > 1 or k == problem.k
                yield from [tile] * (pipelined and _registers(problem, tile) <= MOST_REGISTERS)
                break


def _scales(problem: Problem, tile: Tile) -> int:
    """The floats of one step: scales and zero points."""
    return tile.k // problem.block * (tile.m + tile.n * (1 + problem.has_zeros))


def _shared_bytes(problem: Problem, tile: Tile) -> int:
    """Lines are padded to an odd number of the units in which a warp reads them."""
    unit = 32 if problem.bits == 4 else 16
    a, b = (tile.k // unit | 1) * unit, (tile.k * problem.bits // 128 | 1) * 16
    return tile.stages * (tile.m * a + tile.n * b) + 2 * 4 * _scales(problem, tile)


def _registers(problem: Problem, tile: Tile) -> float:
    """Beside its accumulators, a warp holds its rows of A for a whole block, and their scales."""
    rows = tile.warp_m * problem.block / 128 + tile.warp_m / 8 * (4 + problem.has_zeros)
    return 64 + tile.registers + rows + _scales(problem, tile) / tile.threads


def usage(problem: Problem, tile: Tile, target: Target) -> Resources:
    steps, warps, blocks = problem.k // tile.k, tile.threads // 32, problem.k // problem.block
    # A warp's operands of 16 lines and 32 terms, and what it does at the end of each block.
    rows, columns = (warps * n / 16 * problem.k / 32 for n in (tile.warp_m, tile.warp_n))
    fragments = rows * (tile.warp_n / 16 + problem.has_zeros / 2)
    unpacking = 5 * rows + 5.5 * columns if problem.bits == 4 else 4 * columns
    scaling = blocks * tile.m * tile.n / 32 * (2 + problem.has_zeros)
    scale_loads = blocks * warps * (tile.warp_m + tile.warp_n * (1 + problem.has_zeros)) / 8
    scales = steps * _scales(problem, tile)
    own = warps * (START + tile.registers + steps * STEP) + unpacking + scaling + 2 * scale_loads
    waits = 2 + steps / max(tile.stages - 1, 1) + bool(problem.epilogue.residuals)
    counts = total(
        Counts(own, 0, 1.5 * scale_loads, waits, _registers(problem, tile), fmas=scaling),
        Counts(SCALE * scales / 32, 4 * scales, scales / 16 + steps * tile.n),
        Copy(0).counts(problem.k / 16 * (tile.m + tile.n * problem.bits / 8)),
        MMA.counts(fragments, rows + columns * problem.bits / 8),
        problem.epilogue.counts(tile.m * tile.n, store_width(problem)),
    )
    activations = problem.m * (problem.k + 4 * blocks)
    moved = activations + problem.weight_bytes + problem.epilogue.dram_bytes
    grid = ceil(problem.m / tile.m) * ceil(problem.n / tile.n)
    found = Resources(grid, tile.threads, moved, counts, _shared_bytes(problem, tile))
    return found.rereading(activations, ceil(problem.n / tile.n), target)
