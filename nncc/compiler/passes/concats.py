"""What `fuse` needs to know of a concatenation, in order that no launch copies its parts.

Either the parts' own kernels write into its buffer, or its readers choose a part by the channel.
"""

from __future__ import annotations

from collections.abc import Iterable

from nncc.base.dtypes import is_byte
from nncc.compiler.ir import algebra
from nncc.compiler.ir.algebra import Dim, Shape
from nncc.compiler.ir.functions import replaced
from nncc.compiler.ir.tensor import Load, Map, Tensor

MOST_SOURCES = 4  # among which a load chooses: each costs it a few instructions

Part = tuple[Tensor, Shape]  # with its corner


def joined_axis(whole: Map) -> int:
    return next((n for n, start in enumerate(whole.parts[-1][1]) if start != 0), 0)


def viewed(tensor: Tensor) -> tuple[Tensor, Shape]:
    """The tensor whose elements it only picks, or else itself, and the index into that one."""
    index = tensor.index
    while type(tensor) is Map and isinstance(load := tensor.inlined(index), Load):
        if load.children or load.dtype != load.tensor.dtype:
            break
        tensor, index = load.tensor, load.index
    return tensor, index


def rejoined(whole: Map) -> list[Part]:
    """Its parts, with a tensor in place of neighbours that are all the slices of that tensor."""
    parts, axis = list(whole.parts), joined_axis(whole)
    found: list[Part] = []
    while parts:
        (first, corner), count = parts[0], 0
        source, _ = viewed(first)
        end: Dim = 0
        while count < len(parts) and _is_slice(parts[count][0], source, axis, end):
            end, count = end + parts[count][0].shape[axis], count + 1
        is_whole = count > 1 and end == source.shape[axis]
        found.append((source if is_whole else first, corner))
        del parts[: count if is_whole else 1]
    return found


def _is_slice(part: Tensor, source: Tensor, axis: int, start: Dim) -> bool:
    if part.rank != source.rank or replaced(part.shape, axis) != replaced(source.shape, axis):
        return False
    return viewed(part) == (source, replaced(part.index, axis, part.index[axis] + start))


def fills_sectors(whole: Map, parts: Iterable[Part]) -> bool:
    """Whether the kernels of its parts would write whole sectors of 32 bytes into its buffer."""
    axis = joined_axis(whole)
    return all(part.shape[axis] % (2 * _vector(whole)) == 0 for part, _ in parts)


def is_copied_in_vectors(whole: Map, parts: Iterable[Part]) -> bool:
    """Whether each 16 bytes of its channels are 16 aligned bytes of one other tensor."""
    axis, vector = joined_axis(whole), _vector(whole)
    for part, _ in parts:
        source, index = viewed(part)
        channel = part.axes[axis]
        moving = [n for n, i in enumerate(index) if channel in algebra.symbols(i)]
        if len(moving) != 1 or not isinstance(start := index[moving[0]] - channel.dim, int):
            return False
        if any(size % vector != 0 for size in (start, channel.extent, source.shape[moving[0]])):
            return False
    return True


def _vector(tensor: Tensor) -> int:
    """The elements in 16 bytes. Types are chosen later, so floats count as 16 bits."""
    return 16 if is_byte(tensor.dtype) else 8
