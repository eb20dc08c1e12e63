"""A depthwise layer alone. A thread computes a vertical strip of outputs, which share loads."""

from __future__ import annotations

from functools import partial
from itertools import product
from math import ceil

from nncc.base.dtypes import C_TYPES, computed_as, is_float
from nncc.compiler.ir import algebra
from nncc.compiler.ir.algebra import Dim, ceil_div, high
from nncc.compiler.ir.products import volume
from nncc.compiler.ir.program.choices import Choice, Configuration
from nncc.compiler.ir.program.launch import Function, Functor, Launch
from nncc.compiler.ir.program.output_tile import OutputTile
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.rewrite import substitute
from nncc.compiler.kernels.common.candidate import Candidate, Context, Offers
from nncc.compiler.kernels.common.cost import Counts, Resources, total
from nncc.compiler.kernels.common.formulas import bytes_read
from nncc.compiler.kernels.common.functors import elements, flat
from nncc.compiler.kernels.common.launch import launch_of
from nncc.compiler.kernels.common.pack import table
from nncc.compiler.kernels.common.planes import Planes, planes_of
from nncc.compiler.kernels.common.product import Gemm
from nncc.compiler.kernels.common.statistic import statistic_of
from nncc.compiler.kernels.depthwise.chain import depthwise

THREADS = 128
STRIPS, WIDTHS = (1, 2, 4, 7, 8), (1, 2, 4, 8)
MOST_ACCUMULATORS, MOST_TAPS_DOWN = 32, 13  # of a thread, for its registers to hold
START, LOAD = 40, 3  # instructions: to find a thread's strip, and to guard and make a load
LOADS_IN_FLIGHT = 12


def candidates(stage: Stage, context: Context) -> Offers:
    chain, layouts = context.analysed(depthwise, stage), context.layouts
    if not chain or chain.window.y.taps > MOST_TAPS_DOWN:
        return
    if not (planes := planes_of(chain.window, chain.filter.form.a, layouts)):
        return
    gemm, key = chain.filter, planes.key("depthwise")
    (y, x), (count, height, columns), size = planes.window.axes, planes.bounds, planes.element_bytes
    tiled = _feeds_statistic(gemm, planes)
    epilogue = gemm.storing(gemm.finished(elements(1)))
    moved, taps = bytes_read(gemm.form.a, layouts) + epilogue.dram_bytes, y.taps * x.taps
    for strip, width in product(STRIPS, WIDTHS):
        if strip > height or width > planes.widest or strip * width > MOST_ACCUMULATORS:
            continue
        # Of one thread. The N filters of a channel share its pixels.
        pixels, products = y.span(strip) * x.taps, width * strip * taps
        widening = width * (taps + pixels / min(gemm.key.n, width)) * (size < 4)
        lines = 8 * pixels + taps if tiled else (pixels + taps) * (ceil(width * size / 4) + 0.5)
        own = Counts(
            THREADS / 32 * (START + LOAD * (pixels + taps) + widening + products),
            THREADS * width * size * y.span(strip) * planes.overlap(THREADS * width) / gemm.key.n,
            THREADS / 32 * lines,
            dependent_loads=1 + (pixels + taps) / LOADS_IN_FLIGHT,
            registers=40 + 3 * strip * width,
            fmas=THREADS / 32 * (widening + products) * is_float(gemm.mma.a),
        )
        counts = total(own, epilogue.counts(THREADS * strip * width, width))
        blocks = ceil(count * ceil(height / strip) * columns / width / THREADS)
        blocks = high(_tiles(planes, strip, width)) if tiled else blocks
        tile, used = (
            Configuration(strip=strip, width=width),
            Resources(blocks, THREADS, moved, counts),
        )
        build, time = partial(_launches, gemm, planes, tile, used, tiled), used.time(context.target)
        yield Candidate("depthwise", (stage,), time, build, (Choice(key, tile),))


def _feeds_statistic(gemm: Gemm, planes: Planes) -> bool:
    """Whether a pool or a normalisation reads it. A block then takes a rectangle of pixels."""
    program, window = gemm.context.program, planes.window
    is_last = planes.inner[0:1] == (window.x.position,) and {*planes.inner[1:]} == {
        *window.channels
    }
    readers = program.readers.get(gemm.target, ()) if is_last and not program.backward else ()
    holds_floats = computed_as(gemm.accumulator.dtype).itemsize == 4
    return holds_floats and any(statistic_of(x, program) for x in readers)


def _warps(planes: Planes, width: int) -> tuple[int, int]:
    """Down the image and along the channels, of which each warp takes four vectors."""
    warps = ceil(high(volume(planes.inner[1:])) / width / 4)
    along = next(n for n in (4, 2, 1) if -warps % n <= warps / 8)
    return THREADS // 32 // along, along


def _tiles(planes: Planes, strip: int, width: int) -> Dim:
    down, along = _warps(planes, width)
    sizes = *planes.window.sizes.values(), volume(planes.inner[1:])
    tiles = map(ceil_div, sizes, (down * strip, 8, 4 * along * width))
    return volume(planes.outer) * algebra.product(tiles)


def _launches(
    gemm: Gemm, planes: Planes, tile: Configuration, used: Resources, tiled: bool
) -> list[Launch]:
    window, element, (y, x), mma = planes.window, elements(tile.width), planes.window.axes, gemm.mma
    weight = table(gemm.form.b, (*window.taps, *window.channels), mma.b)
    weight = substitute(weight, flat(tap_y=[y.tap], tap_x=[x.tap]) | planes.place(element))
    # An input that is stored in more bits than the weights is not rounded to their type first.
    pixel, wider = planes.input(element), planes.element_bytes != mma.a.itemsize
    loaded = element if element in pixel.symbols else elements(1)
    functions = {
        "weight": Function(weight, element, mma.b),
        "input": Function(pixel, loaded, computed_as(mma.a) if wider else mma.a),
        "finish": planes.finish(gemm.finished(element), gemm.place, element),
    }
    sizes, summed = planes.sizes(tile.width), C_TYPES[computed_as(gemm.accumulator.dtype).name]
    threads = sizes["planes"] * ceil_div(sizes["height"], tile.strip) * sizes["columns"]
    functor = Functor("depthwise", {"y": y, "x": x, "sum": summed}, sizes, functions, threads)
    grid = ceil_div(threads, THREADS), gemm.operations
    if tiled:
        functor = _in_tiles(functor, gemm, planes, tile)
        grid = _tiles(planes, tile.strip, tile.width), gemm.operations
    return [launch_of("depthwise", functor, [gemm.stage], used, *grid, tile)]


def _in_tiles(functor: Functor, gemm: Gemm, planes: Planes, tile: Configuration) -> Functor:
    (down, along), (y, x) = _warps(planes, tile.width), planes.window.axes
    axes = planes.outer, (y.position, x.position), planes.inner[1:]
    shape = (down * tile.strip, 8), 4 * along * tile.width, 8 * tile.strip
    sizes = {"height": y.position.extent, "width": x.position.extent, "channels": volume(axes[2])}
    settings, output = (
        {**functor.settings, "warps": (down, along)},
        OutputTile(gemm.place, *axes, *shape),
    )
    return Functor("depthwise_tiled", settings, sizes, functor.functions, output_tile=output)
