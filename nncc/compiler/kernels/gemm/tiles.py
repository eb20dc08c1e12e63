"""The tiles of the GEMM kernel that fit a problem and a target, and what each costs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from math import ceil, inf

from nncc.compiler.ir.algebra import high, symbols
from nncc.compiler.ir.tensor import Load
from nncc.compiler.kernels.common.copy import Copy, contiguous
from nncc.compiler.kernels.common.cost import Counts, Resources, total
from nncc.compiler.kernels.common.epilogue import STORE, Epilogue
from nncc.compiler.kernels.common.functors import vector_width
from nncc.compiler.kernels.common.mma import Mma
from nncc.compiler.kernels.common.product import Gemm
from nncc.compiler.kernels.common.target import Target
from nncc.compiler.kernels.common.tile import SplitK, Tile

START, STEP = 70, 10  # a warp's instructions: beside setting its accumulators, and around a step
LOOPED_STEP, UNROLLED = 32, 12  # the same where there are too many steps to unroll them

Shape = tuple[int, int, int, tuple[int, int, int]]  # M, N, K in vectors of 16 bytes, and the warps

# With their pipeline stages: shapes that were measured, and then small ones for the other layers.
SHAPES: dict[Shape, int] = {
    (16, 16, 32, (1, 1, 8)): 6,
    (16, 16, 16, (1, 1, 4)): 9,
    (16, 32, 32, (1, 1, 8)): 4,
    (32, 16, 32, (1, 1, 8)): 4,
    (16, 32, 16, (1, 2, 4)): 8,
    (32, 32, 16, (1, 1, 4)): 6,
    (32, 32, 16, (2, 2, 2)): 5,
    (32, 32, 8, (2, 2, 1)): 9,
    (64, 16, 16, (2, 1, 4)): 5,
    (64, 32, 8, (2, 2, 2)): 7,
    (32, 64, 8, (2, 2, 2)): 7,
    (64, 32, 8, (4, 1, 1)): 5,
    (64, 64, 8, (2, 2, 1)): 4,
    (64, 64, 8, (4, 2, 1)): 5,
    (128, 64, 8, (4, 2, 1)): 4,
    (128, 64, 8, (2, 2, 1)): 3,
    (64, 128, 8, (2, 2, 1)): 3,
    (128, 128, 4, (2, 2, 1)): 4,
    (128, 128, 8, (2, 4, 1)): 3,
    (256, 64, 4, (4, 1, 1)): 4,
    (256, 128, 8, (4, 2, 1)): 3,
    (64, 16, 4, (4, 1, 1)): 4,
    (128, 32, 4, (4, 1, 1)): 4,
    (64, 64, 4, (2, 2, 1)): 4,
    (32, 32, 4, (2, 2, 1)): 4,
}


@dataclass(frozen=True)
class Problem:
    """A GEMM at the dimensions' upper bounds, with K rounded up to whole vectors."""

    batch: int
    m: int
    n: int
    k: int
    atoms: tuple[Mma, ...]
    a: Copy
    b: Copy
    epilogue: Epilogue
    output_width: int = 8  # of a vector, at most


def problem_of(gemm: Gemm) -> Problem:
    form, key = gemm.form, gemm.key
    a, b = (gemm.copying(x, form.k, (*form.m, *form.n)) for x in (form.a, form.b))
    sizes = key.batch, key.m, key.n, key.k_vectors * gemm.mma.vector
    return Problem(*sizes, gemm.atoms, a, b, *_output(gemm))


def _output(gemm: Gemm) -> tuple[Epilogue, int]:
    """The epilogue, and the widest vector that suits the output's addresses."""
    epilogue, place, columns, layouts = (
        gemm.storing(),
        gemm.place,
        gemm.form.n,
        gemm.context.layouts,
    )
    if not isinstance(place, Load) or not columns or columns[-1].extent % 4 != 0:
        return epilogue, 8
    if columns[-1] in symbols(layouts.offset(place) - columns[-1].dim):  # so each is stored alone
        return replace(epilogue, instructions=epilogue.instructions + STORE), 8
    # If a row is contiguous but not aligned, wider vectors would only spread a warp's stores.
    return epilogue, 8 if (width := contiguous(place, columns, layouts, 4)) == 4 else width


@lru_cache(maxsize=1024)
def timed(problem: Problem, target: Target) -> list[tuple[Tile, float]]:
    """Each tile that fits the target, with its microseconds."""

    def time(tile: Tile) -> float:
        # Split-K only pays while it fills the GPU, unless a tuning file says otherwise.
        blocks = problem.batch * high(tile.blocks(problem.m, problem.n))
        crowded = tile.split_k > 1 and blocks > 2 * target.processors
        return inf if crowded else usage(problem, tile, target).time(target)

    return [(x, time(x)) for mma in problem.atoms for x in _tiles(problem, mma, target)]


def shared_bytes(tile: Tile) -> int:
    """The pipeline, whose lines have a vector of padding. Split-K slices then meet in its place."""
    pipeline = tile.stages * (tile.m + tile.n) * (tile.k_vectors + 1) * 16
    return max(pipeline, SplitK(tile, tile.warps[2] * (tile.slices > 1)).shared_bytes)


def store_width(problem: Problem, tile: Tile) -> int:
    """The most neighbouring outputs that a thread can store, while all split-K slices have work."""
    each = tile.warp_n // 4
    return min(each & -each, problem.output_width, 8 if tile.fragments >= 2 * tile.slices else 4)


def _tiles(problem: Problem, mma: Mma, target: Target) -> Iterator[Tile]:
    vectors = problem.k // mma.vector
    clusters = [n for n in (1, 2, 4, 8) if n <= target.largest_cluster]
    fitted = {x: 3 if x[2] == 8 else 4 for x in _cut_to_size(problem, vectors) if x not in SHAPES}
    for (m, n, k, warps), stages in (SHAPES | fitted).items():
        if m * n > 256 * mma.most_fragments * warps[0] * warps[1] or k > max(4, vectors + 2):
            continue
        for split in (1,) if (m, n, k, warps) in fitted else clusters:
            steps = ceil(vectors / (k * split))
            fitting = max(target.shared_bytes // ((m + n) * (k + 1) * 16), 2)
            tile = Tile(mma, m, n, k * mma.vector, warps, min(stages, steps, fitting), split)
            if (split == 1 or steps >= 2) and shared_bytes(tile) <= target.shared_bytes:
                yield tile


def _cut_to_size(problem: Problem, vectors: int) -> Iterator[Shape]:
    """Shapes that divide the problem with little left over, as a GPU with few processors needs."""

    def sides(size: int, warps: int) -> list[int]:
        """Of the sides that take equally many tiles, only the least."""
        least = {ceil(size / (warps * n)): warps * n for n in (64, 48, 32, 16)}
        return [n for n in least.values() if n < 2 * size or warps == 1]

    # Steps are as long as possible, unless more than a seventh of K would be padding.
    k = next((n for n in (8, 4) if -vectors % n <= vectors / 7), 2)
    for down, across in ((4, 1), (2, 2), (1, 4), (8, 1), (4, 2), (2, 4)):
        for m, n in product(sides(problem.m, down), sides(problem.n, across)):
            yield m, n, k, (down, across, 1)


def usage(problem: Problem, tile: Tile, target: Target) -> Resources:
    a, b, epilogue, steps = problem.a, problem.b, problem.epilogue, tile.steps(problem.k)
    vectors, outputs = steps * tile.k_vectors, tile.m * tile.n / tile.split_k
    ahead = steps if steps <= tile.stages else max(tile.stages - 1, 1)
    waits = 1 + (steps / ahead if a.asynchronous and b.asynchronous else steps)
    rounds = outputs / 8 / tile.threads  # of the epilogue; more than four load their residual late
    waits += rounds if epilogue.residuals and rounds > 4 else 0
    # Beside the accumulators: two sets of fragments, the residuals, and what the loaders need.
    registers = 48 + tile.registers + 6 * (tile.warp_m + tile.warp_n) / 16 + epilogue.instructions
    registers += min(32, 8 * tile.fragments) * bool(epilogue.residuals)
    registers += max(a.registers, b.registers, 64 * tile.mma.converts)
    own = START + tile.registers + steps * (STEP if steps <= UNROLLED else LOOPED_STEP)
    counts = total(
        Counts(tile.threads / 32 * own, 0, 0, waits, registers),
        a.counts(vectors * tile.m),
        b.counts(vectors * tile.n),
        tile.multiplying(steps * tile.k),
        SplitK(tile, tile.warps[2] * (tile.slices > 1)).counts,
        epilogue.counts(outputs, vector_width(problem.n, store_width(problem, tile))),
    )
    blocks = problem.batch * high(tile.blocks(problem.m, problem.n))
    moved = a.dram_bytes + b.dram_bytes + epilogue.dram_bytes
    found = Resources(blocks, tile.threads, moved, counts, shared_bytes(tile), tile.split_k)
    return found.rereading(b.dram_bytes / max(problem.batch, 1), ceil(problem.m / tile.m), target)
