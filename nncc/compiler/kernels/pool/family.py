"""A pool whose windows overlap, as one pass along its rows and one down its columns."""

from __future__ import annotations

from functools import partial
from itertools import product
from math import ceil

from nncc.base.dtypes import C_TYPES, FLOAT32, INT32, computed_as, is_byte
from nncc.compiler.ir import algebra, scalar
from nncc.compiler.ir.algebra import ceil_div
from nncc.compiler.ir.program.choices import Choice, Configuration
from nncc.compiler.ir.program.launch import Function, Functor, Launch
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.program.storage import main_load
from nncc.compiler.ir.rewrite import expand, swap
from nncc.compiler.ir.scalar import Reduce
from nncc.compiler.kernels.common import cost
from nncc.compiler.kernels.common.candidate import Candidate, Context, Offers
from nncc.compiler.kernels.common.cost import Counts, Resources
from nncc.compiler.kernels.common.epilogue import epilogue_of
from nncc.compiler.kernels.common.formulas import arithmetic, bytes_read
from nncc.compiler.kernels.common.functors import elements, given
from nncc.compiler.kernels.common.launch import launch_of
from nncc.compiler.kernels.common.planes import Planes, channelwise_window, planes_of
from nncc.compiler.kernels.pool import chain

THREADS = 256
HEIGHTS, COLUMNS = (4, 8, 16, 32), (8, 16, 32, 64)  # of a block's outputs, in vectors
WIDEST = 4  # floats, which then lie in shared memory without bank conflicts
START, ROW, LOAD = 40, 10, 3  # instructions: to find a column and a row, and to make a load


def candidates(stage: Stage, context: Context) -> Offers:
    yield from chain.candidates(stage, context)
    if not (found := _pool_in(stage, context)):
        return
    (total, planes), [target], layouts = found, stage.targets, context.layouts
    (y, x), (count, rows, columns), key = planes.window.axes, planes.bounds, planes.key("pool")
    width, size = min(planes.widest, WIDEST), planes.element_bytes
    term = arithmetic(total.body, FLOAT32, layouts) + 1
    finished = swap(stage.bodies[0], total, given("acc", total.dtype, elements(1)))
    epilogue = epilogue_of(finished, target, layouts)
    moved = bytes_read(total, layouts) + epilogue.dram_bytes
    first = ROW + x.taps * (LOAD + width * term)
    second = ROW + y.taps * (1 + width)
    for height, across in product(sorted({min(most, rows) for most in HEIGHTS}), COLUMNS):
        span = y.span(height)
        instructions = THREADS / 32 * START + (span * first + height * second) * across / 32
        wavefronts = span * (x.taps * ceil(width * size / 4) + width) + height * y.taps * width
        loaded = across * width * size * min(span, rows * y.stride) * planes.overlap(across * width)
        waits = 1 + ceil(span / (THREADS // across))
        own = Counts(instructions, loaded, wavefronts * across / 32, waits, 40)
        counts = cost.total(own, epilogue.counts(height * across * width, width))
        blocks = count * ceil(rows / height) * ceil(columns / width / across)
        used = Resources(blocks, THREADS, moved, counts, span * across * width * 4)
        if used.shared_bytes <= context.target.shared_bytes:
            tile, time = Configuration(height=height, columns=across), used.time(context.target)
            build = partial(_launches, stage, total, planes, tile, used)
            yield Candidate("pool", (stage,), time, build, (Choice(key, tile),), block=(THREADS, 1))


def _pool_in(stage: Stage, context: Context) -> tuple[Reduce, Planes] | None:
    layouts, sized_by_data = context.layouts, context.program.counts_of(stage)
    if stage.call or stage.form or sized_by_data or not stage.targets[0].capacity:
        return None
    match [x for x in scalar.walk(*stage.bodies) if isinstance(x, Reduce)]:
        case [Reduce(dtype, "add" | "minimum" | "maximum", (_, _) as taps, term) as total]:
            load = main_load(term)
        case _:
            return None
    if load is None or not (computed_as(dtype) == FLOAT32 or is_byte(dtype)):
        return None
    axes = layouts.sorted([a for a in stage.targets[0].axes if a.top != 0], load)
    last = algebra.symbols(layouts.innermost(load))
    channels = tuple(a for a in axes[-1:] if last == {a} and isinstance(a.top, int))
    pixels = tuple(a for a in axes if a not in channels)
    window = channelwise_window(term, pixels, layouts.sorted(taps, load), channels)
    if not window or window.y.position not in pixels or window.y.overlap <= 0:
        return None
    return (total, planes) if (planes := planes_of(window, term, layouts)) else None


def _launches(
    stage: Stage, total: Reduce, planes: Planes, tile: Configuration, used: Resources
) -> list[Launch]:
    [target], [body], (y, x) = stage.targets, stage.bodies, planes.window.axes
    element, wide = elements(min(planes.widest, WIDEST)), INT32 if is_byte(total.dtype) else FLOAT32
    epilogue = expand(body, {total: given("acc", total.dtype, element)})
    functions = {
        "input": Function(planes.input(element), element, wide),
        "finish": planes.finish(epilogue, target.at(*target.index), element),
    }
    settings = {"y": y, "x": x, "combine": total.operator.title(), "width": element.extent}
    sizes = planes.sizes(element.high + 1)
    tiles = ceil_div(sizes["height"], tile.height) * ceil_div(sizes["columns"], tile.columns)
    functor = Functor("pool", settings | {"sum": C_TYPES[wide.name]}, sizes, functions)
    grid = sizes["planes"] * tiles, target.capacity * (y.taps + x.taps)
    return [launch_of("pool", functor, [stage], used, *grid, tile, heavy=False)]
