"""One launch for the bytes of rounded rows and their scales, and for a normalisation before it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil

from nncc.base.dtypes import FLOAT32
from nncc.compiler.ir.algebra import ceil_div, high
from nncc.compiler.ir.program import Program
from nncc.compiler.ir.program.choices import Configuration
from nncc.compiler.ir.program.launch import Function, Functor, Launch
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.quantised.blocks import INT8, RoundedRows
from nncc.compiler.ir.rewrite import substitute, swap
from nncc.compiler.ir.scalar import Value
from nncc.compiler.ir.tensor import loads
from nncc.compiler.kernels.common.candidate import Context, Offers
from nncc.compiler.kernels.common.copy import copy_of
from nncc.compiler.kernels.common.cost import Counts, Resources, total
from nncc.compiler.kernels.common.formulas import arithmetic, bytes_read
from nncc.compiler.kernels.common.functors import (
    elements,
    given,
    in_vectors,
    inlined,
    parameter,
    picked,
)
from nncc.compiler.kernels.common.launch import launch_of, offers
from nncc.compiler.kernels.common.pack import pack
from nncc.compiler.kernels.common.tuning import tuning_key
from nncc.compiler.kernels.reduce.arrangement import vectorised
from nncc.compiler.kernels.reduce.functor import in_thread_group
from nncc.compiler.kernels.reduce.normalisations import with_statistics_handed

THREADS, GROUP_SIZES, VECTOR = 128, (16, 32, 64, 128), 8
START, ROUNDING = 40, 6  # instructions: of a warp at first, and for an element
IN_FLIGHT = 4  # the vectors that a thread loads before it waits


@dataclass(frozen=True)
class _Rounding:
    stages: tuple[Stage, ...]
    levels: RoundedRows
    floats: Value  # over the axes of the levels, with a variable for each statistic
    statistics: Sequence[Value] = ()


def candidates(stage: Stage, levels: RoundedRows, context: Context) -> Offers:
    plain = _Rounding((*context.program.writers[levels.scales], stage), levels, levels.floats)
    for found in filter(None, (plain, _with_source(plain, context.program))):
        rows, k = map(high, levels.shape)
        key = tuning_key(rows=rows, k=k, block=levels.block, statistics=len(found.statistics))
        used = {Configuration(group_size=n): _usage(found, n, context) for n in GROUP_SIZES}
        timed = ((tile, x.time(context.target)) for tile, x in used.items())
        build = partial(_launches, found, context)
        yield from offers("blockwise_quantise", found.stages, None, key, timed, build)


def _with_source(plain: _Rounding, program: Program) -> _Rounding | None:
    """With the normalisation or the elementwise stage whose result nothing else reads."""
    match loads(plain.floats):
        case [load] if load.tensor not in program.dense and load.tensor not in program.placed:
            writers = program.writers.get(load.tensor, [])
        case _:
            return None
    if len(writers) != 1 or {*program.readers[load.tensor]} != {*plain.stages}:
        return None
    [source], k = writers, plain.levels.axes[1]
    if source.call or source.form or source.targets != (load.tensor,) or program.counts_of(source):
        return None
    floats = swap(plain.floats, load, inlined(source.bodies[0], load))
    handed = with_statistics_handed(floats, {k})
    return handed and _Rounding((source, *plain.stages), plain.levels, *handed)


def _usage(found: _Rounding, group_size: int, context: Context) -> Resources:
    layouts, levels, floats = context.layouts, found.levels, found.floats
    (rows, k), each = map(high, levels.shape), THREADS // group_size
    turns, passes = ceil(k / VECTOR / group_size), 1 + len(found.statistics)
    copy = copy_of(floats, levels.axes[1:], levels.axes[:1], FLOAT32, layouts)
    stored = layouts.bytes(levels) + layouts.bytes(levels.scales)
    own = THREADS / 32 * (START + turns * VECTOR * ROUNDING)
    own += each * sum(arithmetic(x, FLOAT32, layouts) for x in found.statistics) / 32
    counts = total(
        Counts(own, stored / max(rows, 1) * each, 0, passes * ceil(turns / IN_FLIGHT), 64),
        copy.counts(each * k / 4),
    )
    moved = bytes_read(floats, layouts) + stored
    shared = THREADS // 32 * 8 * bool(found.statistics and group_size > 32)
    return Resources(ceil(rows / each), THREADS, moved, counts, shared)


def _launches(found: _Rounding, context: Context, tile: Configuration) -> list[Launch]:
    levels, element, one = found.levels, elements(VECTOR), elements(1)
    (rows, k), (line, column) = levels.shape, levels.axes
    row, block = parameter("row", rows).dim, parameter("block", k // levels.block).dim
    along = in_vectors("vector", k, element)
    floats = substitute(pack(found.floats, levels.axes), {line: row, column: along})
    scale = levels.scales.at(block, row)
    functions = {
        "values": Function(floats, element, FLOAT32, rough=True),
        "store_levels": Function(
            given("levels", INT8, element), element, target=levels.at(row, along)
        ),
        "store_scale": Function(given("scale", FLOAT32, one), one, target=scale),
    }
    if found.statistics:
        which = elements(len(found.statistics))
        each = picked(which.dim, [x.cast(FLOAT32) for x in found.statistics])
        each = in_thread_group(vectorised(substitute(each, {line: row}), context.layouts, VECTOR))
        functions["statistics"] = Function(each, which, FLOAT32, by_group=True)
    settings = {"vectors": k // VECTOR, "block": levels.block}
    functor = Functor("blockwise_quantise", settings, {"rows": rows}, functions)
    used = _usage(found, tile.group_size, context)
    grid = ceil_div(rows, THREADS // tile.group_size), 3 * levels.capacity
    launch = launch_of("blockwise_quantise", functor, found.stages, used, *grid, tile, heavy=False)
    return [replace(launch, targets=(levels.scales, levels), fuses_horizontally=False)]
