"""Finds a convolution among the stages, with the map before it and the max pool after it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from nncc.base.dtypes import C_TYPES, FLOAT16, DType, is_byte
from nncc.compiler.ir import algebra, scalar
from nncc.compiler.ir.numerics import identity
from nncc.compiler.ir.products import volume
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.program.storage import main_load
from nncc.compiler.ir.quantised.levels import fill_of
from nncc.compiler.ir.rewrite import expand
from nncc.compiler.ir.scalar import Reduce, Value
from nncc.compiler.ir.tensor import Load, loads
from nncc.compiler.kernels.common.candidate import Candidate, Context
from nncc.compiler.kernels.common.functors import Place, inlined
from nncc.compiler.kernels.common.mma import is_narrow
from nncc.compiler.kernels.common.product import Gemm, only_source, with_packed_weights
from nncc.compiler.kernels.common.window import Window, window_of
from nncc.compiler.kernels.conv.filter import Filter, filter_of, pointwise_filter
from nncc.compiler.kernels.conv.stored_input import shared_source, stored_place
from nncc.compiler.kernels.reduce.family import as_map


@dataclass(frozen=True)
class Pool:
    """A stage that takes the largest of a convolution's outputs in each window."""

    stage: Stage
    largest: Reduce
    window: Window
    padding: tuple[int, int]  # above and to the left
    others: Place  # its other axes, in terms of the convolution's
    dtype: DType  # in which the kernel compares results

    @property
    def type_name(self) -> str:
        return C_TYPES[self.dtype.name]


@dataclass(frozen=True)
class Layers:
    """What one launch computes."""

    gemm: Gemm
    window: Filter
    before: Stage | None = None  # whose formula is a part of the window's pixel
    pool: Pool | None = None
    statistics: Candidate | None = None  # the launches that `before` needs, if it normalises
    stored: Value | None = None  # where each pixel of `before` belongs, if other stages read it

    @property
    def stages(self) -> list[Stage]:
        return [x for x in (self.before, self.gemm.stage, self.pool and self.pool.stage) if x]


def layers_ending_with(stage: Stage, context: Context) -> Iterator[Layers]:
    if layers := context.analysed(_convolution, stage) or _pooled(stage, context):
        yield layers
        yield from filter(None, [_computing_its_input(layers, context)])


def _convolution(stage: Stage, context: Context, pooled: bool = False) -> Layers | None:
    gemm = context.analysed(with_packed_weights, stage)
    if not gemm or not gemm.mma.kind or (gemm.form.batch and not gemm.form.n):
        return None
    found = filter_of(gemm.form) or (pointwise_filter(gemm.form) if pooled else None)
    return Layers(gemm, found) if found and loads(gemm.form.b) else None


def _computing_its_input(layers: Layers, context: Context) -> Layers | None:
    """A pixel is loaded about once, so a map can run as it is loaded."""
    pixel = layers.window.pixel
    if (load := main_load(pixel)) is None:
        return None
    gemm, stored = layers.gemm, None
    before = only_source(load, [pixel, gemm.epilogue], context)
    if not before and not layers.pool and (before := shared_source(load, gemm)):
        stored = stored_place(load, layers.window, gemm)
        before = None if stored is None else before
    if not before or before.call or not (found := context.analysed(as_map, before)):
        return None
    value, statistics = inlined(found[0], load), found[1]
    fill = fill_of(pixel if pixel.dtype == value.dtype else value)
    pixel = expand(pixel, {load: scalar.where(load.inside, value, fill)})
    window = replace(layers.window, pixel=pixel)
    return Layers(gemm, window, before, layers.pool, statistics, stored)


def _pooled(stage: Stage, context: Context) -> Layers | None:
    match [x for x in scalar.walk(*stage.bodies) if isinstance(x, Reduce)]:
        case [Reduce(_, "maximum", (_, _), term) as largest] if not stage.call:
            load = main_load(term)
        case _:
            return None
    if load is None or term is not scalar.where(load.inside, load, identity("maximum", load.dtype)):
        return None
    writer, stored = only_source(load, stage.bodies, context), context.layouts[load.tensor].dtype
    layers = writer and context.analysed(_convolution, writer, True)
    if not layers or not (is_narrow(stored) or is_byte(stored)) or context.program.counts_of(stage):
        return None
    pool = _pool_over(layers, stage, largest, load, stored)
    return replace(layers, pool=pool) if pool else None


def _pool_over(
    layers: Layers, stage: Stage, largest: Reduce, load: Load, stored: DType
) -> Pool | None:
    """If it slides along the convolution's positions, and keeps its images and channels."""
    window, place = layers.window, layers.gemm.place
    axes = [axis for axis in stage.targets[0].axes if axis.top != 0]
    pool = window_of(load, axes, largest.variables)
    if not pool or pool.channels or not isinstance(place, Load):
        return None
    read = dict(zip(place.index, load.index, strict=True))
    pairs = zip(pool.axes, window.axes, strict=True)
    top, left = (own.place - read.pop(axis.position.dim, 0) for own, axis in pairs)
    kept = {algebra.only_atom(index): axis for axis, index in read.items() if axis != 0}
    apart = set(kept) == set(pool.images) and len(kept) == sum(axis != 0 for axis in read)
    if not apart or not isinstance(top, int) or not isinstance(left, int):
        return None
    whole = volume(pool.images) == volume((*window.images, *window.n))
    others = {axis: kept[axis] for axis in pool.images}
    compared = FLOAT16 if is_byte(stored) else stored  # which holds any 8-bit integer
    return Pool(stage, largest, pool, (top, left), others, compared) if whole else None
