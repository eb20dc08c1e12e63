"""Which pixels of each tensor a block holds and computes, and where they lie in shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from nncc.compiler.kernels.common.copy import Copy
from nncc.compiler.kernels.common.window import WindowAxis

BANKS = 8  # of 16 bytes each


class Work(NamedTuple):
    """What a layer does for each pixel, which is all that its cost depends on."""

    kind: str
    y: WindowAxis
    x: WindowAxis
    read: int  # the vectors in a pixel of its source
    written: int
    inputs: int  # the channels in each of a convolution's groups
    outputs: int
    epilogue: float  # instructions for each element
    has_residual: bool  # in a patch
    global_loads: int  # in its epilogue


class Node(NamedTuple):
    """A tensor of a stack, at the dimensions' upper bounds."""

    size: tuple[int, int]
    vectors: int
    work: Work | None = None  # None for the input
    source: int = 0
    pads: tuple[int, int] = (0, 0)
    residual: int | None = None
    piece: int = 0  # the channels in one store to global memory, if it goes there
    channels: int = 0
    is_sliced: bool = False  # then `vectors` are those of one block


@dataclass(frozen=True)
class Problem:
    images: int
    nodes: tuple[Node, ...]
    input: Copy
    dram_bytes: int  # of activations

    def sliced(self, count: int) -> Sequence[Node] | None:
        """So many blocks divide the channels of the last dense layer, and of all after it."""
        if count == 1:
            return self.nodes
        works = [*enumerate(x.work for x in self.nodes)]
        first = max((n for n, x in works if x and x.kind in ("dense", "grouped")), default=0)
        whole, (dense, *later) = self.nodes[:first], self.nodes[first:]
        vectors = ceil(dense.vectors / count)
        if not dense.work or dense.work.kind != "dense" or ceil(dense.vectors / vectors) < count:
            return None
        if dense.residual is not None:
            return None
        if any(x.source < first or x.residual in range(first) for x in later):
            return None
        return *whole, *(
            x._replace(vectors=vectors, work=x.work._replace(written=vectors), is_sliced=True)
            for x in (dense, *later)
            if x.work
        )


class Reach(NamedTuple):
    """Along one axis, counted from `scale` times the place of the block's tile."""

    scale: int
    held: range
    computed: range
    stored: range


def reaches(nodes: Sequence[Node], axis: int, tile: int) -> list[Reach] | None:
    """From the last tensor back. None if two readers of one move over it at different rates."""
    needs: list[list[tuple[int, int, int]]] = [[] for _ in nodes]
    needs[-1].append((1, 0, tile))
    found: list[Reach] = []
    for node, wanted in zip(reversed(nodes), reversed(needs), strict=True):
        if len(scales := {scale for scale, _, _ in wanted}) != 1:
            return None
        # A block that is alone along this axis knows beforehand where the image ends.
        [scale], size, is_alone = scales, node.size[axis], tile >= nodes[-1].size[axis]
        stored = range(min(scale * tile, size) if node.piece else 0)
        wanted += [(scale, 0, len(stored))] * bool(stored)
        held = computed = range(min(x[1] for x in wanted), max(x[2] for x in wanted))
        if is_alone:
            computed = range(max(held.start, 0), min(held.stop, size))
        if not computed:
            return None
        found.append(Reach(scale, held, computed, stored))
        if node.work:
            window = node.work.x if axis else node.work.y
            first = computed.start * window.stride - node.pads[axis]
            span = first, first + window.span(len(computed))
            needs[node.source].append((scale * window.stride, *span))
        if node.residual is not None:
            needs[node.residual].append((scale, computed.start, computed.stop))
    return found[::-1]


class Patch(NamedTuple):
    """As in stack_layer.cuh."""

    offset: int
    height: int
    width: int
    vectors: int
    row_pitch: int
    odd_columns: int

    @property
    def end(self) -> int:
        return self.offset + 16 * self.height * self.row_pitch


def patches(
    nodes: Sequence[Node], rows: Sequence[Reach], columns: Sequence[Reach], strips: Sequence[int]
) -> list[Patch]:
    """Each takes the lowest place that no patch has which a later step still reads."""
    found: list[Patch] = []
    last_read = {x: n for n, node in enumerate(nodes) for x in (node.source, node.residual)}
    for n, node in enumerate(nodes):
        readers = [(m, x.work) for m, x in enumerate(nodes) if x.work and x.source == n]
        height, width, pitch = len(rows[n].held), len(columns[n].held), node.vectors | 1
        odd, length, phases = 0, width * pitch, 1
        if readers and width > 1 and all(work.x.stride % 2 == 0 for _, work in readers):
            odd, phases = _first_with(ceil(width / 2) * pitch, [(1, BANKS // 2)]), 2
            length = odd + width // 2 * pitch
        # A next row of strips should go on in the banks where one ends: for loads, then for stores.
        wanted = [
            (strips[m] * work.y.stride, len(columns[m].computed) * work.x.stride // phases * pitch)
            for m, work in reversed(readers)
        ]
        length = _first_with(length, [*wanted, (strips[n], len(columns[n].computed) * pitch)])
        patch = Patch(0, height, width, node.vectors, length, odd)
        # A patch goes to global memory while the next one is computed.
        live = (x for m, x in enumerate(found) if last_read.get(m, m) >= n or m == n - 1)
        for other in sorted(live):
            if other.offset < patch.end and patch.offset < other.end:
                patch = patch._replace(offset=other.end)
        found.append(patch)
    return found


def _first_with(least: int, wanted: Sequence[tuple[int, int]]) -> int:
    """The first pitch whose multiples lie in the wanted banks, or else in the earliest of them."""
    pitches: Sequence[int] = range(least, least + BANKS)
    for factor, bank in wanted:
        pitches = [n for n in pitches if (n * factor - bank) % BANKS == 0] or pitches
    return pitches[0]
