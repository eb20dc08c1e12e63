"""Max pools at stride 1 over one small map, in a chain or side by side, as one launch.

Two such pools in a row are one with a wider window. So both forms are a list of growing windows
over one source, and the kernel gets each from the one before.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, product
from math import ceil

from nncc.base.dtypes import C_TYPES, FLOAT16, FLOAT32, DType, computed_as, is_byte
from nncc.compiler.ir import scalar
from nncc.compiler.ir.algebra import Symbol, high
from nncc.compiler.ir.numerics import identity
from nncc.compiler.ir.products import Axes, volume
from nncc.compiler.ir.program.choices import Configuration
from nncc.compiler.ir.program.launch import Function, Functor, Launch
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.quantised.levels import as_float, quantise
from nncc.compiler.ir.rewrite import substitute, swap
from nncc.compiler.ir.scalar import Reduce
from nncc.compiler.ir.tensor import Tensor, loads
from nncc.compiler.kernels.common import cost
from nncc.compiler.kernels.common.candidate import Context, Offers
from nncc.compiler.kernels.common.cost import SECTOR, Counts, Resources
from nncc.compiler.kernels.common.epilogue import epilogue_of
from nncc.compiler.kernels.common.functors import elements, flat, flat_vectors, given, vector_width
from nncc.compiler.kernels.common.launch import launch_of, offers
from nncc.compiler.kernels.common.pack import pack
from nncc.compiler.kernels.common.tuning import method_choice, tuning_key

THREADS, VECTORS = (256, 512), (1, 2, 4)  # of a block, and of each pixel in it
MOST_POOLS, LONGEST_STEP = 6, 8  # which bound the unrolled code
START, PIXEL, TAP = (
    30,
    12,
    4,
)  # instructions: of a warp, for a pixel in each pass, and to load a tap


@dataclass(frozen=True)
class Pool:
    """A stage that takes the largest of its source's elements in a centred window."""

    stage: Stage
    largest: Reduce
    source: Tensor  # or the source of the pools before it
    axes: tuple[int, ...]  # the two along which it slides
    radii: tuple[int, ...]


@dataclass(frozen=True)
class Chain:
    pools: tuple[Pool, ...]  # the narrowest first
    stages: tuple[Stage, ...]  # in the order of the program
    images: Axes
    pixels: Axes
    channel: Symbol
    width: int  # of a vector
    compared: DType

    @property
    def steps(self) -> list[tuple[int, ...]]:
        radii = (0, 0), *(x.radii for x in self.pools)
        return [tuple(b - a for a, b in zip(*pair, strict=True)) for pair in pairwise(radii)]

    @property
    def vectors(self) -> int:
        return (self.channel.high + 1) // self.width


def candidates(stage: Stage, context: Context) -> Offers:
    if not (chain := _chain_ending_with(stage, context)):
        return
    shape = high(volume(chain.images)), *(x.high + 1 for x in (*chain.pixels, chain.channel))
    steps = tuple(n for step in chain.steps for n in step)
    key = tuning_key(kernel="pool_chain", shape=shape, steps=steps, compared=chain.compared.name)
    sizes = (x for x in product(THREADS, VECTORS) if chain.vectors % x[1] == 0)
    tiles = (Configuration(threads=threads, vectors=vectors) for threads, vectors in sizes)
    used = ((tile, _usage(chain, tile, context)) for tile in tiles)
    timed = [
        (x, y.time(context.target))
        for x, y in used
        if y.shared_bytes <= context.target.shared_bytes
    ]
    method, apart = (method_choice(key, name) for name in ("pool_chain", "apart"))
    build = partial(_launches, chain, context)
    yield from offers("pool", chain.stages, method, key, timed, build, apart=apart)


def _pool_in(stage: Stage, context: Context) -> Pool | None:
    match [x for x in scalar.walk(*stage.bodies) if isinstance(x, Reduce)]:
        case [Reduce(_, "maximum", (_, _) as taps, term) as largest] if not stage.call:
            read, [target] = loads(term), stage.targets
        case _:
            return None
    if len(read) != 1 or (load := read[0]).tensor.shape != target.shape or not target.capacity:
        return None
    if term is not scalar.where(load.inside, load, identity("maximum", load.dtype)):
        return None
    shifts = {n: i - own for n, (i, own) in enumerate(zip(load.index, target.index, strict=True))}
    shifts = {n: shift for n, shift in shifts.items() if shift != 0}
    centred = [tap.dim - tap.high // 2 for tap in taps if tap.top == tap.high // 2 * 2]
    if [*shifts.values()] != centred or len(centred) != 2 or context.program.counts_of(stage):
        return None
    pool = Pool(stage, largest, load.tensor, (*shifts,), tuple(tap.high // 2 for tap in taps))
    writers = context.program.writers.get(load.tensor, ())
    before = context.analysed(_pool_in, writers[0]) if len(writers) == 1 else None
    if not before or before.axes != pool.axes or before.stage.targets != (load.tensor,):
        return pool
    if before.stage.bodies[0] is not before.largest:
        return pool
    radii = tuple(a + b for a, b in zip(before.radii, pool.radii, strict=True))
    return replace(pool, source=before.source, radii=radii)


def _chain_ending_with(stage: Stage, context: Context) -> Chain | None:
    if not (last := context.analysed(_pool_in, stage)):
        return None
    program, source = context.program, last.source
    stages: list[Stage] = []
    pools: list[Pool] = []
    # The launch runs where its last stage did, so nothing before that may read its results.
    read_meanwhile = set[Tensor]()
    for other in program.stages[program.stages.index(stage) :: -1]:
        pool = context.analysed(_pool_in, other)
        is_free = read_meanwhile.isdisjoint(program.wholes(other.targets[0]))
        if pool and (pool.source, pool.axes) == (source, last.axes) and is_free:
            stages.insert(0, other)
            pools.insert(0, pool)
            read_meanwhile.update(
                x.tensor for x in loads(swap(other.bodies[0], pool.largest, _given(pool)))
            )
        else:
            read_meanwhile.update(other.sources)
    if not any(source in x.sources for x in stages):  # so another launch may keep it to itself
        return None
    storage, own = context.layouts[source], stage.targets[0].axes
    channel = own[storage.order[-1]]
    if not 1 < len(pools) <= MOST_POOLS or storage.order[-1] in last.axes:
        return None
    if not isinstance(channel.top, int) or not (
        is_byte(storage.dtype) or computed_as(storage.dtype) == FLOAT32
    ):
        return None
    compared = FLOAT16 if is_byte(storage.dtype) else storage.dtype  # which holds any 8-bit integer
    width = vector_width(channel.extent, 16 // compared.itemsize)
    pixels = tuple(own[n] for n in last.axes)
    images = tuple(x for x in own if x is not channel and x not in pixels)
    ordered = tuple(sorted(pools, key=lambda x: x.radii))
    chain = Chain(ordered, (*stages,), images, pixels, channel, width, compared)
    grows = all(0 <= n <= LONGEST_STEP for step in chain.steps for n in step)
    return chain if grows and width * compared.itemsize >= 4 else None


def _given(pool: Pool) -> scalar.Value:
    return given("largest", pool.largest.dtype, elements(1))


def _usage(chain: Chain, tile: Configuration, context: Context) -> Resources:
    layouts, source = context.layouts, chain.pools[0].source
    vectors, size = high(volume(chain.pixels)) * tile.vectors, chain.width * chain.compared.itemsize
    taps, passes = sum(2 * n + 1 for step in chain.steps for n in step), 2 * len(chain.pools)
    turns, run = (
        ceil(vectors / tile.threads),
        tile.vectors * chain.width * layouts[source].dtype.itemsize,
    )
    each = (1 + passes) * PIXEL + taps * (TAP + size / 4)
    waste = max(SECTOR / run, 1)  # neighbouring blocks then share a sector
    own = Counts(
        instructions=tile.threads / 32 * START + vectors / 32 * each,
        l2_bytes=vectors / tile.vectors * run * waste,
        wavefronts=vectors * (1 + passes + taps) * size / 128,
        dependent_loads=ceil(turns / 4),
        registers=48,
    )
    epilogues = [
        epilogue_of(swap(x.stage.bodies[0], x.largest, _given(x)), x.stage.targets[0], layouts)
        for x in chain.pools
    ]
    stores = (replace(x, l2_bytes=x.l2_bytes * waste) for x in epilogues)
    counts = cost.total(own, *(x.counts(vectors * chain.width, chain.width) for x in stores))
    moved = layouts.bytes(source) + sum(x.dram_bytes for x in epilogues)
    blocks = high(volume(chain.images)) * chain.vectors // tile.vectors
    return Resources(blocks, tile.threads, moved, counts, 2 * vectors * size)


def _launches(chain: Chain, context: Context, tile: Configuration) -> list[Launch]:
    source, element = chain.pools[0].source, elements(chain.width)
    place = flat(image=chain.images, pixel=chain.pixels) | flat_vectors([chain.channel], element)
    pixel = substitute(source.at(*source.index), place)
    largest = given("largest", source.dtype, element, convert=True)
    if is_byte(source.dtype):
        largest = given("largest", FLOAT32, element, convert=True)
        pixel, largest = as_float(pixel), quantise(largest, scalar.literal(0, source.dtype))
    functions = {"input": Function(pixel, element, chain.compared)}
    for n, pool in enumerate(chain.pools):
        [target], [body] = pool.stage.targets, pool.stage.bodies
        value = substitute(pack(swap(body, pool.largest, largest), [chain.channel]), place)
        stored = substitute(target.at(*target.index), place)
        functions[f"finish_{n}"] = Function(value, element, target=stored)

    settings = {
        "pooled": C_TYPES[chain.compared.name],
        "width": chain.width,
        "reaches": chain.steps,
    }
    settings |= {"channels": chain.vectors, "most_pixels": high(volume(chain.pixels))}
    sizes = {"pixels": volume(chain.pixels), "width": chain.pixels[1].extent}
    functor, used = Functor("pool_chain", settings, sizes, functions), _usage(chain, tile, context)
    blocks = volume(chain.images) * (chain.vectors // tile.vectors)
    operations = source.capacity * sum(2 * n for step in chain.steps for n in step)
    launch = launch_of("pool", functor, chain.stages, used, blocks, operations, tile, heavy=False)
    return [replace(launch, targets=tuple(x.targets[0] for x in chain.stages))]
