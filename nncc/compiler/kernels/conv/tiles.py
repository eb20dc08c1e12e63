"""The tiles of a direct convolution that fit a problem and a target, and what each costs.

M is a rectangle of positions, and a warp's part of it is eight wide. K is one round of the main
loop: some of the channels at every tap. What loads and stores cost comes from a warp's addresses.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from math import ceil, prod

import numpy as np

from nncc.base.dtypes import INT64
from nncc.compiler.ir import algebra, scalar
from nncc.compiler.ir.algebra import Symbol, high
from nncc.compiler.ir.evaluate import tabulate
from nncc.compiler.ir.products import volume
from nncc.compiler.ir.program.storage import Layouts
from nncc.compiler.ir.rewrite import spread, substitute
from nncc.compiler.ir.scalar import ElementIndex
from nncc.compiler.ir.tensor import Load, loads
from nncc.compiler.kernels.common import cost
from nncc.compiler.kernels.common.copy import ADDRESS, Copy, is_bare
from nncc.compiler.kernels.common.cost import (
    L1_BYTES,
    LINE,
    SECTOR,
    Counts,
    Resources,
    stays_in_cache,
    total,
)
from nncc.compiler.kernels.common.epilogue import Epilogue
from nncc.compiler.kernels.common.formulas import arithmetic, bytes_read, rounding_cost
from nncc.compiler.kernels.common.functors import elements, parameter
from nncc.compiler.kernels.common.mma import Mma
from nncc.compiler.kernels.common.target import Target
from nncc.compiler.kernels.common.tile import SplitK, Tile, round_up
from nncc.compiler.kernels.common.window import WindowAxis
from nncc.compiler.kernels.conv.convolution import Convolution

SAMPLE = 16  # of a thread's pieces of one pixel; any others are taken to be like them
WARP_HEIGHTS, WARP_N = (2, 4, 6, 8, 10, 14), (16, 32, 64)
# Down the rectangle, across it, along N and along K.
WARPS = [x for x in product(*[(1, 2, 4)] * 3, (1, 2, 4, 8)) if prod(x) in (2, 4, 8)]
# For a number of filters that three or five divides, such as 80 or 96.
ODD_WARPS = [x for x in product((1, 2, 4), (1, 2), (3, 5), (1, 2)) if prod(x) <= 12]
LONGEST_ROUND = 2048  # mmas in the unrolled loop, which should stay in the instruction cache
MOST_REGISTERS = 208  # by an estimate, so this leaves ptxas some to spare
# Instructions: of a warp before it copies, and around each round; to find a pixel and test it for
# padding; and to store a vector for the pool.
START, ROUND, PIXEL, POOL = 110, 10, 22, 6
BATCH = 6  # the vectors that a thread loads before it waits


@dataclass(frozen=True)
class Problem:
    """At the dimensions' upper bounds."""

    mma: Mma
    fold: int
    groups: int
    phases: int  # of a transposed convolution's stride, if they count among the groups
    images: int  # with the groups
    height: int  # in positions, or in the pool's outputs
    width: int
    n: int
    vectors: int  # of 16 bytes, in a pixel
    y: WindowAxis
    x: WindowAxis
    pool: tuple[WindowAxis, WindowAxis] | None
    group_size: int  # the threads that copy one pixel
    input: Copy
    gathers: float  # the loads of a pixel, if one thread makes them all
    output_width: int
    epilogue: Epilogue

    @property
    def chunk(self) -> int:
        """The vectors of each pixel that one round of the main loop takes."""
        return self.vectors if self.vectors % 2 else 2

    @property
    def rounds(self) -> int:
        return self.vectors // self.chunk

    @property
    def pairs(self) -> int:
        """Of vectors, in one row of the window in one round. An mma takes a pair."""
        return ceil(self.x.taps * self.chunk / 2)

    @property
    def together(self) -> int:
        """The rows of the window that share their pixels' fragments, and load weights at once."""
        return 1 if self.mma.emulates else self.y.taps


def problem_of(convolution: Convolution) -> Problem:
    window, pool = convolution.window, convolution.layers.pool
    grouped = set(window.groups) - set(convolution.layers.window.groups)
    groups, phases, n = (high(volume(axes)) for axes in (window.groups, grouped, window.n))
    _, height, width = (pool.window if pool else window).bounds
    sizes = (
        convolution.fold,
        groups,
        phases,
        window.bounds[0],
        height,
        width,
        n,
        convolution.vectors,
    )
    axes = *window.axes, pool.window.axes if pool else None
    loading = convolution.group_size, *_input(convolution)
    storing = convolution.output_width, _output(convolution)
    return Problem(convolution.mma, *sizes, *axes, *loading, *storing)


def _input(convolution: Convolution) -> tuple[Copy, float]:
    """It looks at each piece of a pixel apart, since nvcc drops what a channel does not need."""
    window, layouts, piece = convolution.window, convolution.layouts, convolution.piece
    dtype, size = convolution.mma.a, bytes_read(window.pixel, layouts)
    group, rank = convolution.group_size, parameter("rank", convolution.group_size)
    count = high(volume(window.channels)) / (piece.high + 1) / group
    numbers = (n * group + rank.dim for n in range(min(ceil(count), SAMPLE)))
    pieces = [convolution.pixel(piece, n) for n in numbers]
    read = [load for load in loads(*pieces) if window.x.coordinate in load.symbols]
    requests = sum(1 if convolution.is_contiguous(x, piece) else piece.high + 1 for x in read)
    stored = [layouts[load.tensor].dtype for load in loads(pieces[0]) if load.symbols]
    ready = set(stored) == {dtype} and is_bare(window.pixel)
    each = 0 if ready else sum(arithmetic(x, dtype, layouts) + rounding_cost(dtype) for x in pieces)
    scale = count / len(pieces) / convolution.vectors  # from the sample to one vector
    instructions = scale * group * (requests * ADDRESS + each * (piece.high + 1))
    moved, lines = _traffic(read, window.x.coordinate, rank, piece, layouts)
    if (before := convolution.layers.before) and convolution.layers.stored is not None:
        size, instructions = size + layouts.bytes(before.targets[0]), instructions + PIXEL
        moved, lines = moved + 16 / scale, lines + 1 / 8 / scale
    copied = ready and piece.extent == convolution.mma.vector
    gathers = requests * count / len(pieces) * (group == 1)
    return Copy(size, instructions, 8 * scale * lines, scale * moved, asynchronous=copied), gathers


def _output(convolution: Convolution) -> Epilogue:
    window, layouts, gemm = convolution.window, convolution.layouts, convolution.layers.gemm
    element, rank = elements(convolution.output_width), parameter("rank", 4)
    count = min(ceil(high(volume(window.n)) / (element.high + 1) / 4), SAMPLE)
    columns = ((4 * n + rank.dim) * element.extent + element.dim for n in range(count))
    places = loads(*(substitute(convolution.place, spread(window.n, x)) for x in columns))
    moved, lines = _traffic(places, window.x.position, rank, element, layouts)
    found = gemm.storing()
    scale = (1 + found.residuals) / (4 * count * (element.high + 1))
    written = layouts.bytes(convolution.layers.stages[-1].targets[0]) - layouts.bytes(gemm.target)
    size = found.dram_bytes + written
    return replace(found, dram_bytes=size, l2_bytes=scale * moved, lines=scale * lines)


def _traffic(
    accesses: Sequence[Load], x: Symbol, rank: Symbol, element: ElementIndex, layouts: Layouts
) -> tuple[float, float]:
    """The bytes and the cache lines for one pixel, when thread groups take neighbours along `x`."""
    pixel = parameter("pixel", 32 // (rank.high + 1))
    sectors, lines = set(), 0
    for load in accesses:
        offset = layouts.offset(load)
        others = algebra.symbols(offset) - {rank, element}
        axes = load.symbols - algebra.symbols(*load.tensor.shape)  # sizes stay at their largest
        middle = {s: (s.low + s.high) // 2 if s in axes else s.high for s in others}
        offset = algebra.substitute(offset, middle | {x: pixel.dim + x.high // 64 * 32})
        addresses = tabulate(scalar.value(offset), (pixel, rank, element), INT64)
        addresses *= layouts[load.tensor].dtype.itemsize
        sectors |= {(load.tensor, sector) for sector in np.unique(addresses // SECTOR)}
        lines += len(np.unique(addresses // LINE))
    return SECTOR * len(sectors) / (pixel.high + 1), lines / (pixel.high + 1)


@lru_cache(maxsize=1024)
def timed(problem: Problem, target: Target) -> list[tuple[Tile, float]]:
    """Each tile that fits the target, with its microseconds."""
    fitting = (x for x in _tiles(problem) if shared_bytes(problem, x) <= target.shared_bytes)
    return [(tile, usage(problem, tile, target).time(target)) for tile in fitting]


def _tiles(problem: Problem) -> Iterator[Tile]:
    """Those that the problem fills more than half on every side."""
    steps = problem.pairs * problem.y.taps
    k = 2 * steps * problem.mma.vector
    variant = ("fold", problem.fold), ("phases", problem.phases)
    most = max(2 * problem.height - 1, 4), max(2 * problem.width - 1, 8), max(2 * problem.n - 1, 16)
    odd = (
        (n, x) for n, x in product(WARP_N, ODD_WARPS) if round_up(problem.n, 16) % (n * x[2]) == 0
    )
    shapes = [*product(WARP_N, WARPS), *odd]
    for rows, (warp_n, (down, across, along_n, along_k)) in product(WARP_HEIGHTS, shapes):
        height, width, n = rows * down, 8 * across, warp_n * along_n
        sides = zip((*stored(problem, height, width), n), most, strict=True)
        filled = all(0 < side <= longest for side, longest in sides)
        if filled and problem.rounds % along_k == 0 and steps * rows * warp_n <= 16 * LONGEST_ROUND:
            warps = down * across, along_n, along_k
            tile = Tile(problem.mma, height * width, n, k, warps, width=width, variant=variant)
            if _registers(problem, tile) <= MOST_REGISTERS:
                yield tile


def stored(problem: Problem, height: int, width: int) -> tuple[int, int]:
    """The rectangle of outputs that a block stores, if it computes so many positions."""
    if not problem.pool:
        return height, width
    y, x = problem.pool
    return (height - y.overlap) // y.stride, (width - x.overlap) // x.stride


def shared_bytes(problem: Problem, tile: Tile) -> int:
    """The pixels with their halo. Split-K slices, and then a pool's inputs, take their place."""
    height, stride = tile.m // tile.width, problem.x.stride
    row = ceil(problem.x.span(tile.width) / stride) * (stride * problem.vectors | 1) * 16
    phases = problem.pool[1].stride if problem.pool else 0
    pooled = phases and height * phases * (ceil(tile.width / phases) * tile.n + 32)
    return max(problem.y.span(height) * row, SplitK(tile, tile.slices - 1).shared_bytes, pooled * 2)


def _a_fragments(problem: Problem, tile: Tile) -> int:
    """Those of pixels that a warp loads for the rows of the window that it takes together."""
    return min(problem.y.span(tile.warp_m // 16), tile.warp_m // 16 * problem.together)


def _registers(problem: Problem, tile: Tile) -> int:
    pixels = min(_a_fragments(problem, tile), tile.warp_m // 16 * problem.y.stride + 2)
    held = 28 + tile.registers + problem.together * tile.warp_n // 4 + 4 * pixels
    return round(held * (1.7 if tile.mma.emulates else 1.15 if tile.mma.converts else 1))


def usage(problem: Problem, tile: Tile, target: Target) -> Resources:
    source, epilogue, warps = problem.input, problem.epilogue, tile.threads // 32
    rows, n_blocks = tile.m // tile.width, ceil(problem.n / tile.n)
    height, width = stored(problem, rows, tile.width)
    places = problem.images * ceil(problem.height / height) * ceil(problem.width / width)
    pixels = problem.y.span(rows) * problem.x.span(tile.width)
    turns = ceil(pixels * problem.group_size / tile.threads)  # in each, a thread has one pixel
    share = problem.vectors / problem.group_size
    instructions = warps * turns * (PIXEL + share * source.instructions)
    copying = source.counts(pixels * problem.vectors)._replace(instructions=instructions)
    # A warp's load that passes the end of a row of the halo touches another cache line.
    copying = total(copying, Counts(wavefronts=problem.gathers * problem.y.span(rows)))

    # Weights come straight from global memory. Warps share them through the L1 cache, and half of
    # their loads miss it if they do not stay there.
    steps = problem.rounds // tile.slices * problem.pairs * problem.y.taps
    b = warps * steps * tile.warp_n // 16
    a = warps * steps // problem.together * _a_fragments(problem, tile)
    multiplying, weights = tile.mma.counts(b * tile.warp_m // 16, a + b), b * 512 // tile.warps[0]
    missed = weights if weights * n_blocks <= L1_BYTES else (weights + b * 512) / 2

    outputs = height * width * problem.n / n_blocks
    storing = epilogue.counts(outputs, vector := min(problem.output_width, tile.warp_n // 4))
    if problem.pool:  # every result goes through shared memory first
        taps, results = prod(axis.taps for axis in problem.pool), tile.m * tile.n
        pooling = outputs / vector * (PIXEL + taps * (1 + vector / 2))
        pooling += results * (epilogue.instructions + POOL / vector)
        storing = total(storing, Counts(pooling / 32, wavefronts=(results + taps * outputs) / 64))

    # Weights are asked for early, but a block's pixels must all arrive before its first mma.
    waits = (copying.l2_bytes + storing.l2_bytes) / cost.L2_RATE / cost.LOAD_LATENCY
    waits += 1 if source.asynchronous else ceil(turns * share / BATCH)
    waits += steps / problem.together / 2 + 2 * bool(epilogue.residuals)
    registers = max(_registers(problem, tile), 0 if source.asynchronous else 80)
    own = Counts(
        warps * (START + ROUND * problem.rounds / tile.slices), missed, 0, waits, registers
    )
    counts = total(own, copying, multiplying, SplitK(tile, tile.slices - 1).counts, storing)
    # The phases of a stride run one after another, and each reads the whole input.
    read = source.dram_bytes * (1 if stays_in_cache(source.dram_bytes, target) else problem.phases)
    moved = read + weights * n_blocks * problem.groups + epilogue.dram_bytes
    found = Resources(places * n_blocks, tile.threads, moved, counts, shared_bytes(problem, tile))
    return found.rereading(weights * n_blocks, places - problem.groups + 1, target)
