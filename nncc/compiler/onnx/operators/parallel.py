"""Sorts, scans and compaction, which need hand-written kernels."""

import numpy as np

from nncc.base.dtypes import BOOL, INT32, DType, computed_as
from nncc.compiler.ir import algebra, calls, scalar
from nncc.compiler.ir.algebra import Dim, ceil_div, high, least
from nncc.compiler.ir.calls import OPS
from nncc.compiler.ir.functions import full, narrow, viewed
from nncc.compiler.ir.numerics import identity, widen
from nncc.compiler.ir.scalar import Apply, Value, lookup
from nncc.compiler.ir.tensor import Load, Map, Tensor, compute, constant

SORT, SELECT, SCAN = (OPS / f"{name}.cuh" for name in ("sort", "select", "scan"))
THREADS = 256
TILE = 1024  # the most elements that one block sorts or scans
WAYS = 8  # runs that one launch merges into one
HELD = 24  # elements that a thread holds while its block selects
MOST_SELECTED = 768  # which leaves a block some spare threads, and so shortens its search
SHORT_MASK = 32 * TILE  # up to here, each block of a compaction counts all that is before it
SERIAL_SCAN = 16  # up to here, each element sums its own prefix, and the scan fuses


def sort(
    x: Tensor, keep: Dim | None = None, descending: bool = False, place: DType = INT32
) -> tuple[Tensor, Tensor]:
    """The first `keep` of each row in stable order, and their places. NaN is the greatest."""
    *outer, length = x.shape
    rows, keep = algebra.product(outer), length if keep is None else keep
    if high(rows * keep) == 0:
        return full((*outer, keep), 0, x.dtype), full((*outer, keep), 0, place)
    if high(keep) <= MOST_SELECTED and high(length) > TILE and x.dtype.itemsize <= 4:
        return _select(x, keep, descending, place)
    values, places = _one_run(x, keep, descending, place)
    return values.reshape(*outer, keep), places.reshape(*outer, keep)


def _one_run(x: Tensor, keep: Dim, descending: bool, place: DType) -> tuple[Tensor, Tensor]:
    """Sorts tiles, and merges them. The results have the shape [*outer, 1, keep]."""
    *outer, length = x.shape
    rows = algebra.product(outer)

    def runs(span: int) -> tuple[Dim, Dim]:
        return (ceil_div(length, span), least(keep, span)) if span < high(length) else (1, keep)

    span = tile_for(length, 64)
    found = calls.kernel(
        SORT,
        "sort_tiles",
        [x],
        [((*outer, *runs(span)), dtype) for dtype in (x.dtype, place)],
        blocks=rows * runs(span)[0],
        threads=span // 2,
        arguments=(rows, length, *runs(span)),
        template=(x.dtype, place, descending, span),
    )
    while span < high(length):
        found = calls.kernel(
            SORT,
            "merge_runs",
            found,
            [((*outer, *runs(span * WAYS)), dtype) for dtype in (x.dtype, place)],
            blocks=ceil_div(found[0].size, THREADS),
            arguments=(rows, length, span, *runs(span), runs(span * WAYS)[1]),
            template=(x.dtype, place, descending, WAYS),
        )
        span *= WAYS
    return found[0], found[1]


def _select(x: Tensor, keep: Dim, descending: bool, place: DType) -> tuple[Tensor, Tensor]:
    """Selects the best `keep` of each tile, and then the best of those."""
    *outer, length = x.shape
    threads = tile_for(max(high(keep) * 4 // 3, high(ceil_div(length, HELD))), 128)
    held = min(high(ceil_div(length, threads)), HELD)
    span, rows = threads * held, algebra.product(outer)
    whole = span >= high(length)
    tiles = 1 if whole else ceil_div(length, span)
    kept = keep if whole else length // span * keep + least(length % span, keep)
    values, places = calls.kernel(
        SELECT,
        "select_tiles",
        [x],
        [((*outer, kept), dtype) for dtype in (x.dtype, place)],
        blocks=rows * tiles,
        threads=threads,
        shared_bytes=threads // 8,
        arguments=(rows, length, tiles, keep, kept),
        template=(x.dtype, place, descending, threads, held),
    )
    if whole:
        return values, places
    best, among = sort(values, keep, descending)
    return best, compute(best.shape, lambda *i: places.at(*i[:-1], lookup(among.at(*i), kept)))


def scan(operator: str, x: Tensor) -> Tensor:
    """The running sum or product along the last axis."""
    *outer, length = x.shape
    neutral = identity(operator, x.dtype)
    if x.known:
        return constant(getattr(np, operator).accumulate(widen(x.array, x.dtype), -1), x.dtype)
    if operator == "add" and _is_all_ones(x):  # as models count positions
        return compute(x.shape, lambda *i: scalar.value(i[-1] + 1, x.dtype))
    if high(length) <= SERIAL_SCAN or x.capacity == 0:

        def prefix(*i: Dim) -> Value:
            def term(k: Dim) -> Value:
                return scalar.where(scalar.holds(i[-1] - k), x.at(*i[:-1], k), neutral)

            return scalar.reduce(operator, [length], term)

        return compute(x.shape, prefix)
    tile, rows, wide = tile_for(length, 32), algebra.product(outer), computed_as(x.dtype)
    tiles = ceil_div(length, tile)
    [local] = calls.kernel(
        SCAN,
        "scan_tiles",
        [x],
        [(x.shape, wide)],
        blocks=rows * tiles,
        threads=tile,
        arguments=(rows, length),
        template=(x.dtype, operator == "multiply", tile),
    )
    if high(length) <= tile:
        return local.cast(x.dtype)
    carries = scan(operator, narrow(local, len(outer), tile - 1, length // tile, tile))

    def element(*i: Dim) -> Value:
        carry = carries.padded((*i[:-1], i[-1] // tile - 1), neutral)
        return scalar.apply(operator, carry, local.at(*i)).cast(x.dtype)

    return compute(x.shape, element)


def _is_all_ones(x: Tensor) -> bool:
    """Through any casts and views."""
    element = viewed(x)
    if isinstance(element, Load) and type(source := element.tensor) is Map:
        match source.body:
            case Apply(_, "cast", (Load() as given,)):
                return _is_all_ones(given.tensor)
    return scalar.is_number(element, 1)


def compact(mask: Tensor) -> Tensor:
    """The int32 row-major positions at which `mask` is not zero. The data decides how many.

    The kernel takes the tensor as the model names it, so that the golden check sees what decided.
    """
    if mask.known or mask.capacity == 0:
        return constant(np.flatnonzero(mask.array if mask.known else []), INT32)
    flat, tile = mask.cast(BOOL).reshape(mask.size), tile_for(mask.size, 32)
    earlier, blocks, summed = mask, mask.size // tile + 1, mask.capacity > SHORT_MASK

    def in_tile_before(block: Dim) -> Value:
        first = (block - 1) * tile
        return scalar.reduce("add", [tile], lambda k: flat.padded([first + k]).cast(INT32))

    if summed:
        earlier = scan("add", compute((blocks,), in_tile_before))
    places, count = calls.kernel(
        SCAN,
        "compact",
        [mask, earlier],
        [(flat.shape, INT32), ((), INT32)],
        blocks=blocks,
        threads=tile,
        arguments=[mask.size],
        template=(tile, summed),
    )
    return compute((calls.counted(count, mask.size),), places.at)


def tile_for(length: Dim, smallest: int) -> int:
    """The smallest power of two that holds `length`, but no more than one block takes."""
    return min(max(1 << (high(length) - 1).bit_length(), smallest), TILE)
