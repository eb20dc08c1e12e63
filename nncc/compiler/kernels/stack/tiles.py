"""The tiles of a stack, and what each costs. Its layers run one after another in each block."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import product
from math import ceil, gcd, hypot, inf
from typing import NamedTuple

from nncc.compiler.kernels.common import cost
from nncc.compiler.kernels.common.cost import Counts, Resources, total
from nncc.compiler.kernels.common.mma import Mma
from nncc.compiler.kernels.common.target import Target
from nncc.compiler.kernels.common.tile import Tile
from nncc.compiler.kernels.stack.patches import Node, Patch, Problem, Reach, Work, patches, reaches

WAVES = (0.125, 0.25, 0.5, 1, 2, 3, 4, 6, 8, 12, 16)  # blocks for each multiprocessor
FEWEST_PIXELS, MOST_PIXELS = 6, 640
STRIPS, N8_TILES, WARPS = (1, 2, 3, 4, 5, 6), (1, 2, 3, 4), (8, 16)
SLICES, FEWEST_VECTORS = (1, 2, 4, 8), 4  # of the last layers' channels, and the vectors in one
# Of a thread: all its registers, the most for weights and for sums, and for both in two steps.
REGISTERS, WEIGHT_REGISTERS, MOST_ACCUMULATORS, HELD_REGISTERS = 128, 64, 32, 76
START, STEP = 50, 16  # instructions of every warp: at first, and in each step
PART, TASK, PLACE = 20, 36, 20  # and those to find its weights, 16 strips, or a thread's vector
BARRIER = 150  # cycles in which a step's last stores and the next one's first loads are alone
HOPELESS = 1.5  # times the time of the cheapest tile
KEPT = 4  # the cheapest tiles with each number of warps, which `nncc tune` can measure


class Share(NamedTuple):
    """How the warps divide a layer, and what that costs a block."""

    strip: int
    n8_tiles: int
    counts: Counts
    read: int = 0  # the vectors of a pixel that a warp reads
    weight_bytes: int = 0
    weight_registers: int = 0

    def leaves_registers_for(self, other: Share) -> bool:
        """Whether a thread can load the other's weights while it works on this one."""
        held = self.weight_registers + 4 * self.strip * self.n8_tiles
        return held + other.weight_registers <= HELD_REGISTERS


@dataclass(frozen=True, kw_only=True)
class StackTile(Tile):
    """M is a rectangle of the last layer's pixels, N its channels, and K those of the input."""

    nodes: tuple[Node, ...]
    rows: tuple[Reach, ...]
    columns: tuple[Reach, ...]
    shares: tuple[Share, ...]
    patches: tuple[Patch, ...]
    usage: Resources

    @property
    def slices_of_n(self) -> int:
        return dict(self.variant)["n_blocks"]


Division = tuple[int, int, int, int]  # a tile's height and width, its slices, and its warps


class Search(NamedTuple):
    """The cheapest tiles with their microseconds, and the divisions that were far from them."""

    timed: Sequence[tuple[StackTile, float]] = ()
    hopeless: frozenset[Division] = frozenset()


@lru_cache(maxsize=1 << 11)
def search(problem: Problem, mma: Mma, target: Target, hopeless: frozenset[Division]) -> Search:
    """What was hopeless for the last layers of a stack is not tried for all of them."""
    tried = [x for x in _divisions(problem, target.processors) if x not in hopeless]
    reach = cache(partial(reaches, problem.nodes))
    tiles = {x: _tile(problem, x, reach(0, x[0]), reach(1, x[1]), mma, target) for x in tried}
    times = {x: tile.usage.time(target) for x, tile in tiles.items() if tile}
    ranked = sorted(times, key=times.__getitem__)
    kept = (x for n in WARPS for x in [x for x in ranked if x[3] == n][:KEPT])
    most = HOPELESS * min(times.values(), default=0)
    return Search(
        [(tile, times[x]) for x in kept if (tile := tiles[x])],
        hopeless.union(x for x in tried if times.get(x, inf) > most),
    )


def _divisions(problem: Problem, processors: int) -> Iterator[Division]:
    """Each slice repeats the earlier layers, which pays only where pixels are too few to divide."""
    last = problem.nodes[-1]
    for slices in SLICES:
        if slices > 1 and (last.vectors < slices * FEWEST_VECTORS or not problem.sliced(slices)):
            continue
        for height, width in _rectangles(problem.images * slices, last.size, processors):
            if slices == 1 or _blocks(problem, height, width, slices) <= 2 * processors:
                yield from ((height, width, slices, warps) for warps in WARPS)


def _blocks(problem: Problem, height: int, width: int, slices: int) -> int:
    rows, columns = problem.nodes[-1].size
    return problem.images * slices * ceil(rows / height) * ceil(columns / width)


def _tile(
    problem: Problem,
    division: Division,
    rows: Sequence[Reach] | None,
    columns: Sequence[Reach] | None,
    mma: Mma,
    target: Target,
) -> StackTile | None:
    """None unless it fits the target."""
    height, width, slices, warps = division
    if not rows or not columns or not (nodes := problem.sliced(slices)):
        return None
    spans = [*zip(nodes, rows, columns, strict=True)]
    found = [_share(x.work, len(a.computed), len(b.computed), warps) for x, a, b in spans]
    if len(shares := [x for x in found if x]) < len(found):
        return None
    held = patches(nodes, rows, columns, [x.strip for x in shares])
    if (shared := max(x.end for x in held)) > target.shared_bytes:
        return None
    moving = (_moving(problem, *span) for span in spans)
    fixed = Counts(warps * (START + STEP * len(nodes)), registers=REGISTERS)
    counts = total(fixed, *moving, *(x.counts for x in shares))
    weights = (x.weight_bytes * slices**y.is_sliced for x, y in zip(shares, nodes, strict=True))
    blocks, moved = _blocks(problem, height, width, slices), problem.dram_bytes + sum(weights)
    shape = height * width, nodes[-1].channels, nodes[0].channels, (warps, 1, 1)
    return StackTile(
        mma,
        *shape,
        width=width,
        variant=(("n_blocks", slices),),
        nodes=tuple(nodes),
        rows=tuple(rows),
        columns=tuple(columns),
        shares=tuple(shares),
        patches=tuple(held),
        usage=Resources(blocks, 32 * warps, moved, counts, shared),
    )


@lru_cache(maxsize=256)
def _rectangles(images: int, size: tuple[int, int], processors: int) -> list[tuple[int, int]]:
    """For each number of blocks, the two ways to divide the images that have the least halo."""
    pixels, found = size[0] * size[1], dict[tuple[int, int], None]()
    counts = [max(int(x * processors / images), 1) for x in WAVES]
    counts += [n for x in (MOST_PIXELS, 256, 128, 64) if (n := ceil(pixels / x)) > counts[-1]]
    for count in counts:
        downs = {ceil(size[0] / n) for n in range(1, min(count, size[0]) + 1)}
        ways = {(n, ceil(size[1] / (count // ceil(size[0] / n)))) for n in downs}
        best = sorted(ways, key=lambda x: ((x[0] + 2) * (x[1] + 2), x))[:2]
        least = min(FEWEST_PIXELS, pixels)
        found |= {x: None for x in best if least <= x[0] * x[1] <= 2 * MOST_PIXELS}
    return [*found]


def _moving(problem: Problem, node: Node, rows: Reach, columns: Reach) -> Counts:
    """The copy of the input, the zeros around a patch, and its way to global memory."""
    vectors = len(rows.computed) * len(columns.computed) * node.vectors
    zeros = len(rows.held) * len(columns.held) * node.vectors - vectors
    own = Counts(zeros * PLACE / 32, wavefronts=zeros / 6)
    if node.work is None:
        waits = 1 if problem.input.asynchronous else ceil(vectors / 2048) + 0.5
        indexing = 8 if problem.input.asynchronous else PLACE + 8
        return total(own, problem.input.counts(vectors, indexing), Counts(dependent_loads=waits))
    if not node.piece:
        return own
    stored = len(rows.stored) * len(columns.stored) * min(node.channels, 8 * node.vectors)
    return total(own, Counts(stored / node.piece * PLACE / 32, 2 * stored, stored / 24))


@lru_cache(maxsize=1 << 14)
def _share(work: Work | None, height: int, width: int, warps: int) -> Share | None:
    """The quickest, or None if no warp has the registers for its weights."""
    if work is None:
        return Share(1, 1, Counts())
    if work.kind == "pool":
        turns, taps = height * width * work.written / 32, work.y.taps * work.x.taps
        waits = BARRIER / cost.LOAD_LATENCY
        return Share(1, 1, Counts(turns * (PLACE + 5 * taps), 0, 5 * turns * (taps + 1), waits))
    best, least = None, inf
    for strip, n8, read, task, words in _tasks(work):
        if strip > height:
            continue
        parts, turns = ceil(work.written / n8), ceil(ceil(height / strip) * width / 16)
        across = min(parts, warps)
        down, rounds = min(warps // across, turns), ceil(parts / across)
        tasks, loads = parts * turns, ceil(words / 4)
        start = PART + loads + n8 + (words if work.kind == "depthwise" else 0)
        instructions = tasks * task.instructions + parts * down * start
        busiest = rounds * (ceil(turns / down) * task.instructions + start)
        # Eight lines that go on in the next row of strips share banks, unless a pitch parts them.
        # The pitch of the source suits its loads if any can, and that of the result its reader.
        stores = 2 * strip * n8 * (1 + work.has_residual)
        is_parted = width % gcd(strip * work.y.stride, 8) == 0
        wraps = min((8 - gcd(width, 8)) / width, 1) * (height > strip)
        conflicts = wraps * (stores * 3 / 4 if is_parted else task.wavefronts)
        wavefronts = tasks * (task.wavefronts + conflicts) + parts * down * (4 * loads + n8)
        cycles = hypot(cost.STALL * busiest, instructions / cost.INSTRUCTION_RATE, wavefronts)
        if cycles < least:
            size = parts * (16 * loads * (4 if work.kind == "depthwise" else 32) + 32 * n8)
            # Warps that have run out of tasks wait for the others, as if for a load.
            idle = BARRIER + cost.STALL * (busiest - instructions / warps)
            waits = idle / cost.LOAD_LATENCY + rounds - 1 + bool(work.global_loads)
            fetched = size + work.global_loads * height * width * 16 * work.written
            counts = Counts(instructions, fetched, wavefronts, waits, mmas=tasks * task.mmas)
            best, least = Share(strip, n8, counts, read, size, words + 2 * n8), cycles
    return best


@lru_cache(maxsize=1 << 10)
def _tasks(work: Work) -> list[tuple[int, int, int, Counts, int]]:
    """Each strip and count of n8 tiles, with the vectors it reads, its counts and B's words."""
    found, (y, x), is_depthwise = [], (work.y, work.x), work.kind == "depthwise"
    for strip, n8 in product(STRIPS, N8_TILES):
        if n8 > work.written or not (read := _vectors_read(work, n8)):
            continue
        row = x.taps * read
        terms = x.taps if is_depthwise else row
        words, tiles = n8 * y.taps * terms, strip * n8
        if words + 2 * n8 > WEIGHT_REGISTERS or 4 * tiles > MOST_ACCUMULATORS:
            continue
        lines = {n * y.stride + tap * y.dilation for n in range(strip) for tap in range(y.taps)}
        loads = len(lines) * ceil(row / 2)
        mmas = tiles * y.taps * (terms if is_depthwise and n8 > 1 else ceil(terms / 2))
        each = (
            4 * work.epilogue + 5 + 2 * (is_depthwise + work.has_residual) + 8 * work.global_loads
        )
        wavefronts = 4 * loads + tiles * (2 + 2 * work.has_residual + 16 * work.global_loads)
        instructions = TASK + loads + mmas + 4 * strip + tiles * each
        counts = Counts(instructions, 0, wavefronts, mmas=tiles * y.taps * terms / 2)
        found.append((strip, n8, read, counts, words))
    return found


def _vectors_read(work: Work, n8_tiles: int) -> int:
    """In which so many tiles of outputs have their inputs, or 0 if those do not line up."""
    columns = 8 * n8_tiles
    if work.kind == "dense" or (work.kind == "grouped" and n8_tiles == work.written):
        return work.read
    if work.written % n8_tiles or (columns % work.outputs and work.outputs % columns):
        return 0
    inputs = max(columns // work.outputs, 1) * work.inputs
    parts = ceil(8 * work.written / max(columns, work.outputs))
    return 0 if inputs % 8 or parts * inputs > 8 * work.read else inputs // 8
