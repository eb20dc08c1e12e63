"""Scatters, as gathers: each row of the result finds its own updates, so there are no atomics.

Hand-written kernels sort the updates by the row, or slot, in which they land. The rest is a
formula, which fuses with what computes the updates and with what reads the result.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from nncc.base.dtypes import INT32, is_float
from nncc.compiler.ir import algebra, calls, scalar
from nncc.compiler.ir.algebra import Dim, Shape, ceil_div, high, least
from nncc.compiler.ir.calls import OPS
from nncc.compiler.ir.functions import differentiable, fill_in, full
from nncc.compiler.ir.numerics import identity
from nncc.compiler.ir.scalar import Value, equal, lookup, where
from nncc.compiler.ir.segments import reduce_segment
from nncc.compiler.ir.tensor import Tensor, compute, constant, elementwise
from nncc.compiler.onnx.operators.parallel import THREADS, TILE, sort

SEGMENTS = OPS / "segments.cuh"
OPERATORS = {"add": "add", "mul": "multiply", "min": "minimum", "max": "maximum"}
FEW_COMPARISONS = 1 << 17  # up to here, comparing each slot with all updates beats a sort
RADIX_BITS, RADIX_THREADS = 5, 128  # as in segments.cuh
SMALL_TILE, LARGE_TILE = 512, 2048  # keys, of which a few are spread over more blocks
RADIX_BLOCKS = 256  # at most, since each reads the counts of all
SPARSE_SLOTS = 8  # that one thread searches for, if they outnumber the updates
TABLE_SLOTS = 1 << 16  # up to so many, constant slots give a table, however few the updates


def scatter_rows(x: Tensor, slots: Tensor, updates: Tensor, reduction: str) -> Tensor:
    """`slots` are row-major positions in the leading axes of `x`. At -1, an update is dropped."""
    if reduction not in ("none", *OPERATORS) or updates.dtype != x.dtype:
        raise ValueError(f"cannot scatter {updates} into {x} with the reduction {reduction}")
    sizes = x.shape[: x.rank - updates.rank + 1]
    count = algebra.product(sizes)
    if reduction == "none":
        y = overwritten(x, _last_updates(slots, count).reshape(*sizes), updates)
    else:
        y = _combined(x, slots, updates, OPERATORS[reduction])

    def backward(gradient: Tensor) -> list[Tensor]:
        old, new, given = (z.reshape(count, *updates.shape[1:]) for z in (x, y, gradient))
        kept, taken = _scatter_gradients(old, slots, updates, reduction, new, given)
        return [kept.reshape(*x.shape), taken]

    differentiable([y], [x, updates], backward)
    return y


def fits_a_table(slots: int, updates: int) -> bool:
    """Whether an entry for each slot is worth its room in the weights."""
    return slots <= max(TABLE_SLOTS, 4 * updates)


def overwritten(x: Tensor, writers: Tensor, updates: Tensor) -> Tensor:
    """`x` with each row replaced by the update that `writers` names, unless that is negative."""

    def element(*i: Dim) -> Value:
        writer = writers.at(*i[: writers.rank])
        new = _update(updates, writer, i[writers.rank :])
        return where(writer < 0, x.at(*i), new)

    return compute(x.shape, element)


def _update(updates: Tensor, number: Value, index: Shape) -> Value:
    """It is loaded even where it is not used, so the load needs a guard if there may be none."""
    count = updates.shape[0]
    return updates.at(lookup(number, count + (algebra.low(count) == 0)), *index)


def _combined(x: Tensor, slots: Tensor, updates: Tensor, operator: str) -> Tensor:
    depth, size = x.rank - updates.rank + 1, slots.size
    rounds = is_float(x.dtype) and operator in ("add", "multiply")  # so the order matters
    compares = slots.capacity <= 1 or (not rounds and _are_few(slots, x.capacity))
    segments = None if compares else _segments(slots, algebra.product(x.shape[:depth]))
    begins_with_x = rounds and fill_in(x) is not scalar.literal(
        identity(operator, x.dtype), x.dtype
    )

    def element(*i: Dim) -> Value:
        slot, old = algebra.flatten(i[:depth], x.shape[:depth]), x.at(*i)
        if segments is None:
            total = _by_comparing(operator, slots, slot, lambda k: updates.at(k, *i[depth:]))
            return scalar.apply(operator, old, total)
        starts, origins = segments

        def update(_: Dim, k: Dim) -> Value:
            return _update(updates, origins.at(k), i[depth:])

        def old_or_update(first: Dim, k: Dim) -> Value:
            return where(scalar.holds(first - k), old, update(first, k - 1))

        first, end = starts.at(slot), starts.at(slot + 1)
        if begins_with_x:
            return reduce_segment(operator, first, end + 1, size + 1, old_or_update)
        total = reduce_segment(operator, first, end, size, update)
        return total if rounds else scalar.apply(operator, old, total)

    return compute(x.shape, element)


def _segments(slots: Tensor, count: Dim) -> tuple[Tensor, Tensor]:
    """Where each slot's updates begin in the sorted order, and which update each of those is."""
    keys, origins = _sorted(slots, count)
    if keys.known and isinstance(count, int) and fits_a_table(count, slots.capacity):
        return constant(np.searchsorted(keys.array, np.arange(count + 1)), INT32), origins
    return _find_segments(keys, origins, count + 1, last=False), origins


def _last_updates(slots: Tensor, count: Dim) -> Tensor:
    """For each slot, the number of the last update that lands there, or a negative one."""
    if _are_few(slots, high(count)):
        return compute(
            [count], lambda n: _by_comparing("maximum", slots, n, lambda k: scalar.value(k, INT32))
        )
    return compute([count], _find_segments(*_sorted(slots, count), count, last=True).at)


def _are_few(slots: Tensor, results: int) -> bool:
    return slots.capacity <= 1 or slots.capacity * results <= FEW_COMPARISONS


def _by_comparing(operator: str, slots: Tensor, slot: Dim, term: Callable[[Dim], Value]) -> Value:
    def guarded(k: Dim) -> Value:
        x = term(k)
        return where(equal(slots.at(k), slot), x, identity(operator, x.dtype))

    return scalar.reduce(operator, [slots.size], guarded)


def _sorted(slots: Tensor, count: Dim) -> tuple[Tensor, Tensor]:
    """The slots in stable order, and the number of the update that each belongs to."""
    if slots.known:
        order = np.argsort(slots.array, kind="stable")
        return constant(slots.array[order]), constant(order, INT32)
    if slots.capacity <= TILE:  # which one block sorts in one launch
        return sort(slots)
    keys = origins = slots
    tile = SMALL_TILE if slots.capacity <= 16 * LARGE_TILE else LARGE_TILE
    blocks = least(ceil_div(slots.size, tile), RADIX_BLOCKS)
    for shift in range(0, high(count).bit_length(), RADIX_BITS):
        launch = partial(
            calls.kernel,
            SEGMENTS,
            blocks=blocks,
            threads=RADIX_THREADS,
            arguments=(slots.size, blocks, shift),
        )
        counts = launch(
            "count_digits", [keys], [((blocks, 1 << RADIX_BITS), INT32)], template=[tile]
        )
        keys, origins = launch(
            "place_digits",
            [keys, origins, *counts],
            [(slots.shape, INT32)] * 2,
            template=(tile, shift == 0),
        )
    return keys, origins


def _find_segments(keys: Tensor, origins: Tensor, count: Dim, last: bool) -> Tensor:
    """The result is padded to whole vectors."""
    each = SPARSE_SLOTS if high(count) > keys.capacity else 1
    threads = ceil_div(count, each)
    [found] = calls.kernel(
        SEGMENTS,
        "find_segments",
        [keys, origins],
        [((threads * each,), INT32)],
        blocks=ceil_div(threads, THREADS),
        arguments=(threads * each, keys.size),
        template=(last, each),
    )
    return found


def _scatter_gradients(
    x: Tensor, slots: Tensor, updates: Tensor, reduction: str, y: Tensor, gradient: Tensor
) -> list[Tensor]:
    """Where several values tie for the result, the first gets the gradient."""

    def met(target: Tensor) -> Tensor:
        """For each update, the row where it lands."""
        return compute(updates.shape, lambda k, *i: target.at(lookup(slots.at(k), x.shape[0]), *i))

    def merged(element: Callable[[Value], Value], how: str) -> Tensor:
        return scatter_rows(elementwise(element, x), slots, elementwise(element, updates), how)

    if reduction == "add":
        return [gradient, met(gradient)]
    if reduction == "mul":
        zeros = merged(lambda v: equal(v, 0).cast(INT32), "add")
        rest = gradient * merged(lambda v: where(equal(v, 0), 1, v), "mul")

        def others(v: Value, rest: Value, zeros: Value) -> Value:
            return where(
                equal(v, 0), where(equal(zeros, 1), rest, 0), where(zeros > 0, 0, rest / v)
            )

        pairs = (x, rest, zeros), (updates, met(rest), met(zeros))
        return [elementwise(others, *operands) for operands in pairs]
    positions = compute(updates.shape, lambda k, *_: scalar.value(k, INT32))
    if reduction == "none":
        winner = scatter_rows(full(x.shape, -1, INT32), slots, positions, "none")
    else:
        never = np.iinfo(INT32).max
        first = elementwise(lambda v, y: where(equal(v, y), scalar.value(-1, INT32), never), x, y)
        tied = elementwise(lambda v, y, k: where(equal(v, y), k, never), updates, met(y), positions)
        winner = scatter_rows(first, slots, tied, "min")
    return [
        elementwise(lambda won, g: where(won < 0, g, 0), winner, gradient),
        elementwise(
            lambda won, k, g: where(equal(won, k), g, 0), met(winner), positions, met(gradient)
        ),
    ]
