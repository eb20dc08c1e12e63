"""Gathers and scatters. An index that is out of range at run time is a fault."""

from collections.abc import Sequence

import numpy as np

from nncc.base.dtypes import FLOAT64, INT32, INT64, Array, is_float
from nncc.compiler.ir import algebra, context, scalar
from nncc.compiler.ir.algebra import Dim, Shape
from nncc.compiler.ir.functions import fill_in, full, narrow, replaced, require_shape, viewed
from nncc.compiler.ir.scalar import Value
from nncc.compiler.ir.tensor import Constant, Tensor, compute, constant, elementwise
from nncc.compiler.onnx.indices import Indices, Positions, looked_up
from nncc.compiler.onnx.operators.elementwise import Mod
from nncc.compiler.onnx.operators.scatters import fits_a_table, overwritten, scatter_rows
from nncc.compiler.onnx.registry import op

LARGE_SCATTER = 1 << 16  # elements


@op
def Gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = x.axis(axis)
    rows, end = Positions(indices, x.shape[axis]), axis + indices.rank
    if isinstance(indices, Constant) and indices.rank == 1 and indices.capacity > 1:
        first, steps = int(indices.array[0]), np.diff(indices.array)
        if indices.array.min() >= 0 and (steps == steps[0]).all():  # a slice reads whole vectors
            return narrow(x, axis, first, indices.size, int(steps[0]))

    def element(*i: Dim) -> Value:
        return looked_up(lambda row: x.at(*i[:axis], row, *i[end:]), [rows], i[axis:end])

    return compute(replaced(x.shape, axis, *indices.shape), element)


@op
def GatherElements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis, places = _elements_axis(x, indices, axis)
    return compute(
        indices.shape, lambda *i: looked_up(lambda at: x.at(*replaced(i, axis, at)), [places], i)
    )


@op
def GatherND(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    axes, outer = _addressed(x, indices, batch_dims), indices.rank - 1

    def element(*i: Dim) -> Value:
        return looked_up(lambda *at: x.at(*i[:batch_dims], *at, *i[outer:]), axes, (*i[:outer], 0))

    return compute((*indices.shape[:-1], *x.shape[batch_dims + len(axes) :]), element)


@op("Scatter")
@op
def ScatterElements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    axis, places = _elements_axis(x, indices, axis)
    require_shape(updates, indices.shape, "the updates")
    shared = _shared_axes(x, indices, axis)
    own = [n for n in range(x.rank) if n not in shared]

    def slot(*i: Dim) -> Value:
        def position(at: Dim) -> Value:
            return _slot(replaced(i, own.index(axis), at), [x.shape[n] for n in own])

        place = tuple(i[own.index(n)] if n in own else 0 for n in range(x.rank))
        return looked_up(position, [places], place)

    slots, order = compute([indices.shape[n] for n in own], slot), [*own, *shared]
    if order == sorted(order):
        return scatter(x, len(own), slots, updates, reduction)
    y = scatter(x.transpose(*order), len(own), slots, updates.transpose(*order), reduction)
    return y.transpose(*map(order.index, range(x.rank)))


def _shared_axes(x: Tensor, indices: Tensor, axis: int) -> list[int]:
    """Those along which the indices are only repeated, so that whole rows can be scattered."""
    varying = viewed(indices).symbols
    whole = (n for n in range(x.rank) if n != axis and indices.shape[n] == x.shape[n])
    found = [n for n in whole if indices.axes[n] not in varying and algebra.low(x.shape[n]) > 0]
    if indices.capacity >= LARGE_SCATTER:  # which is worth the transposes
        return [n for n in found if n > axis or x.shape[n] != 1]
    return [n for n in found if set(range(n, x.rank)).issubset(found)]


@op
def ScatterND(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    axes = _addressed(x, indices, 0)
    sizes = x.shape[: len(axes)]
    require_shape(updates, (*indices.shape[:-1], *x.shape[len(sizes) :]), "the updates")
    slots = compute(
        indices.shape[:-1], lambda *i: looked_up(lambda *at: _slot(at, sizes), axes, (*i, 0))
    )
    return scatter(x, len(sizes), slots, updates, reduction)


@op
def TensorScatter(
    cache: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    if (axis := cache.axis(axis)) == 0 or mode not in ("linear", "circular"):
        raise ValueError(f"cannot update axis {axis} in the mode {mode}")
    size, length = cache.shape[axis], update.shape[axis]
    require_shape(update, replaced(cache.shape, axis, length), "the updates")
    context.require_at_least(size, length, "length of the cache")
    starts: Tensor | Indices | None = write_indices
    if write_indices is not None and mode == "linear":
        starts = Indices(write_indices, 0, size - length, "the start of an update")

    def element(*i: Dim) -> Value:
        step = i[axis] - (scalar.value(0) if starts is None else starts.at(i[0]))
        if mode == "circular":
            step = scalar.apply("remainder", step, size)
            step = scalar.where(step < 0, step + size, step)
        new = update.at(*replaced(i, axis, scalar.lookup(step, length)))
        return scalar.where((step >= 0) & (step < length), new, cache.at(*i))

    return compute(cache.shape, element)


def scatter(x: Tensor, depth: int, slots: Tensor, updates: Tensor, reduction: str) -> Tensor:
    """`x` updated in order at `slots`, the row-major positions in its first `depth` axes."""
    sizes, rest = x.shape[:depth], x.shape[depth:]
    if slots.size == 0 or x.size == 0:
        return x
    if (fill := fill_in(x)) is not None:  # An exporter saves a canvas of zeros as a weight.
        x = full(x.shape, fill, x.dtype)
    if reduction == "mean":
        exact = FLOAT64 if is_float(x.dtype) else INT64
        totals = scatter(x.cast(exact), depth, slots, updates.cast(exact), "add")
        counts = scatter(full(sizes, 1, exact), depth, slots, full([slots.size], 1, exact), "add")
        return elementwise(_mean, totals, counts.reshape(*sizes, *[1] * len(rest))).cast(x.dtype)
    if reduction == "none" and slots.known and not algebra.symbols(*sizes):
        fused = _overlay(x, [algebra.high(size) for size in sizes], slots.array.ravel(), updates)
        if fused is not None:
            return fused
    return scatter_rows(x, slots.reshape(slots.size), updates.reshape(slots.size, *rest), reduction)


def _mean(total: Value, count: Value) -> Value:
    return (total if is_float(total.dtype) else total - Mod(total, count)) / count


def _overlay(x: Tensor, sizes: list[int], slots: Array, updates: Tensor) -> Tensor | None:
    """A scatter with constant slots as a gather, which can fuse."""
    depth, targets = len(sizes), np.stack(np.unravel_index(slots, sizes), axis=1)
    corner, box = targets.min(axis=0).tolist(), (np.ptp(targets, axis=0) + 1).tolist()
    if np.prod(box) == len(slots) and (np.diff(slots) > 0).all():  # as in x[a:b, c:d] = updates
        block = updates.reshape(*box, *x.shape[depth:])
        shifts = [*corner, *[0] * (x.rank - depth)]
        return compute(
            x.shape, lambda *i: block.padded([a - shifts[n] for n, a in enumerate(i)], x.at(*i))
        )
    if not fits_a_table(int(np.prod(sizes)), len(slots)):
        return None
    latest = np.full(np.prod(sizes), -1, np.int32)
    np.maximum.at(latest, slots, np.arange(len(slots), dtype=np.int32))
    rows = updates.reshape(len(slots), *x.shape[depth:])
    return overwritten(x, constant(latest.reshape(sizes)), rows)


def _slot(index: Shape, sizes: Sequence[Dim]) -> Value:
    return scalar.value(algebra.flatten(index, sizes), INT32)


def _addressed(x: Tensor, indices: Tensor, batch_dims: int) -> list[Positions]:
    """A column of `indices` for each axis of `x` that they address."""
    depth = indices.shape[-1] if 0 <= batch_dims < indices.rank else None
    if not isinstance(depth, int) or not 0 < depth <= x.rank - batch_dims:
        raise ValueError(f"{indices} cannot index {x}")
    for own, other in zip(x.shape[:batch_dims], indices.shape, strict=False):
        context.require_equal(own, other, "batch sizes")
    sizes = x.shape[batch_dims : batch_dims + depth]
    columns = (narrow(indices, indices.rank - 1, n, 1) for n in range(depth))
    return [*map(Positions, columns, sizes)]


def _elements_axis(x: Tensor, indices: Tensor, axis: int) -> tuple[int, Positions]:
    if x.rank != indices.rank:
        raise ValueError(f"{indices} cannot index {x}")
    axis = x.axis(axis)
    for size, used in zip(replaced(x.shape, axis), replaced(indices.shape, axis), strict=True):
        context.require_at_least(size, used, "size of an indexed axis")
    return axis, Positions(indices, x.shape[axis])
