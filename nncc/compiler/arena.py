"""Places buffers in one arena, so that those alive at the same time never overlap."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

ALIGNMENT = 128  # a line of the cache


@dataclass(frozen=True)
class Lifetime:
    bytes: int
    first: int  # the launches that touch it, both included
    last: int


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def place(buffers: Sequence[Lifetime]) -> tuple[list[int], int]:
    """The offsets and the arena's size: by size, or by size times life if that is better."""
    orders = (
        sorted(range(len(buffers)), key=lambda n: -buffers[n].bytes),
        sorted(
            range(len(buffers)),
            key=lambda n: -buffers[n].bytes * (buffers[n].last - buffers[n].first + 1),
        ),
    )
    return min((_first_fit(buffers, order) for order in orders), key=lambda placed: placed[1])


def _first_fit(buffers: Sequence[Lifetime], order: Sequence[int]) -> tuple[list[int], int]:
    taken: dict[int, list[tuple[int, int]]] = defaultdict(list)  # spans, by launch
    offsets, total = [0] * len(buffers), 0
    for n in order:
        size, launches = aligned(buffers[n].bytes), range(buffers[n].first, buffers[n].last + 1)
        for start, end in sorted({span for launch in launches for span in taken[launch]}):
            if start >= offsets[n] + size:
                break
            offsets[n] = max(offsets[n], end)
        for launch in launches:
            taken[launch].append((offsets[n], offsets[n] + size))
        total = max(total, offsets[n] + size)
    return offsets, total
