"""How much of a buffer some accesses touch, where they keep to slices of it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from math import gcd, prod

from nncc.compiler.ir.algebra import Dim, Shape, high, low
from nncc.compiler.ir.program import Program
from nncc.compiler.ir.scalar import Apply, Test, Value
from nncc.compiler.ir.tensor import Load, Tensor
from nncc.compiler.kernels.common.cost import SECTOR

Span = tuple[int, int]  # from the first to past the last
Box = tuple[Span, ...]


def boxes_read(roots: Iterable[Value]) -> Iterator[tuple[Tensor, Box]]:
    """For each load, a box that holds all that it reads where the tests around it choose it."""
    seen, stack = set(), [(x, tuple[Dim, ...]()) for x in roots]
    while stack:
        if (found := stack.pop()) in seen:
            continue
        seen.add(found)
        match found:
            case Apply(_, "where", (Test(margins=(margin,)), yes, no)), margins if _picks(yes, no):
                stack += [(yes, (*margins, margin)), (no, (*margins, -1 - margin))]
            case x, margins:
                stack += [(child, ()) for child in x.children]
                if isinstance(x, Load):
                    yield x.tensor, _box(x, margins)


def _picks(*options: Value) -> bool:
    return any(isinstance(x, Load) for x in options)


def _box(load: Load, margins: Shape) -> Box:
    spans = []
    for i, extent in zip(load.index, load.tensor.shape, strict=True):
        first = max(0, low(i), *(low(i - margin) for margin in margins))
        last = min(high(extent) - 1, high(i), *(high(i + margin) for margin in margins))
        spans.append((first, max(last + 1, first)))
    return tuple(spans)


def whole_box(tensor: Tensor) -> Box:
    return tuple((0, high(extent)) for extent in tensor.shape)


def in_buffer(tensor: Tensor, box: Box, program: Program) -> Box:
    """The box within the concatenation that the tensor is stored in."""
    while tensor in program.placed:
        tensor, corner = program.placed[tensor]
        pairs = zip(box, corner, strict=True)
        box = tuple((first + high(at), end + high(at)) for (first, end), at in pairs)
    return box


def bytes_touched(buffer: Tensor, boxes: Sequence[Box], program: Program) -> int:
    """Memory moves in sectors, so a slice of a pixel's channels counts all that it lies in."""
    storage = program.layouts[buffer]
    sizes = [high(buffer.shape[axis]) for axis in storage.order]
    spans = [_merged(box[axis] for box in boxes) for axis in storage.order]
    counts = [sum(end - first for first, end in some) for some in spans]
    cut = [n for n, size in enumerate(sizes) if counts[n] < size]
    if not cut:
        return program.layouts.bytes(buffer)
    axis = cut[-1]
    step = prod(sizes[axis + 1 :]) * storage.dtype.itemsize
    rows, pitch = prod(counts[:axis]), sizes[axis] * step
    starts = range(0, SECTOR, gcd(pitch, SECTOR)) if rows > 1 else [0]  # of a row in its sector
    sectors = (
        _merged(((at + a * step) // SECTOR, -(-(at + b * step) // SECTOR)) for a, b in spans[axis])
        for at in starts
    )
    count = sum(end - first for some in sectors for first, end in some)
    return min(-(-rows * count // len(starts)) * SECTOR, program.layouts.bytes(buffer))


def _merged(spans: Iterable[Span]) -> list[Span]:
    found: list[Span] = []
    for first, end in sorted(spans):
        if found and first <= found[-1][1]:
            found[-1] = found[-1][0], max(found[-1][1], end)
        elif end > first:
            found.append((first, end))
    return found
