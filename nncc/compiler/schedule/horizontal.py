"""Horizontal fusion: short independent layers, such as Q, K and V, share one launch.

They do so if the cost model finds that launch cheaper than theirs. Their tiles are then chosen
again, since what suits a layer that has the whole GPU may not suit one that has a part of it.

Long layers share a launch only if they all read one large input. Their blocks then alternate, so
that each part of that input is still in the L2 cache when the next layer wants it.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from math import ceil, gcd
from typing import cast

from nncc.compiler.ir.algebra import Dim, ceil_div, high
from nncc.compiler.ir.program import Program
from nncc.compiler.ir.program.launch import Launch
from nncc.compiler.ir.program.selection import Selection, Variant
from nncc.compiler.kernels.common.cost import (
    LAUNCH_TIME,
    Counts,
    Resources,
    Time,
    stays_in_cache,
    together,
)
from nncc.compiler.kernels.common.target import Target
from nncc.compiler.schedule.deferred import deferrable
from nncc.compiler.schedule.merging import merged

LOOKAHEAD = 12  # how far a layer may move forward, which keeps its result alive for longer
MOST_FUNCTORS, MOST_SOURCES = 8, 200  # the latter keeps its parameters well within 4 KB
FEW_BLOCKS = 32  # even on a small GPU, so many take about as long as starting a launch
SHORT = 16 * LAUNCH_TIME  # a longer launch has less to gain than the cost model's error
BRIEF = 3 * LAUNCH_TIME  # so much of such a launch is its start that its grid does not matter
# A layer keeps a few tiles for each block size: the best if it has all, half or a quarter of a GPU.
KEPT, SHARERS = 2, (1, 2, 4)
LONGEST_ROUND = 16  # of alternating blocks
BEAM_WIDTH = 12  # the combinations of tiles that are kept as layers join

Block = tuple[int, int]  # the threads of a block, and the blocks of a cluster


def fuse_horizontally(program: Program, target: Target) -> Program:
    """Deferred weight gradients go last, as they are: the next pass places and merges them."""
    deferred, planner = deferrable(program), _Planner(program, target)
    waiting, fused = deque(x for x in program.selections if x not in deferred), []
    while waiting:
        group = planner.alone(first := waiting.popleft())
        for other in list(_independent(first, waiting, program)):
            both = planner.cheapest([*group.members, other])
            if both and both.beats(group, planner.alone(other)):
                group = both
                waiting.remove(other)
        fused.append(planner.shared(group) if group.variants else first)
    return program.selecting([*fused, *(x for x in program.selections if x in deferred)])


def _independent(
    first: Selection, waiting: deque[Selection], program: Program
) -> Iterator[Selection]:
    """The next ones that depend neither on `first` nor on any in between."""
    pending = set(first.stages)
    for selection in islice(waiting, LOOKAHEAD):
        if all(pending.isdisjoint(program.awaited(stage)) for stage in selection.stages):
            yield selection
        pending.update(selection.stages)


@dataclass(frozen=True)
class _Group:
    """Layers that one launch runs."""

    members: Sequence[Selection]
    variants: Sequence[Variant]  # one for each, if there are several
    time: float
    least: float  # the time if all the GPU's other units were hidden behind the busiest

    def selected(self) -> list[Selection]:
        return [x.select() for x in self.variants]

    def beats(self, a: _Group, b: _Group) -> bool:
        """By both times, since layers that run one after the other hide little of each other."""
        is_cheaper = self.time < a.time + b.time and self.least < a.least + b.least
        return is_cheaper and all(map(_shareable, self.selected()))


@dataclass(frozen=True)
class _Planner:
    program: Program
    target: Target
    _variants: dict[Selection, dict[Block, list[Variant]]] = field(default_factory=dict)

    def _is_short(self, x: Selection) -> bool:
        if not (launch := _shareable(x)):  # but another kernel for its stages may be
            return x.cost <= SHORT and bool(self.variants(x))
        blocks, processors = high(launch.blocks), self.target.processors
        if blocks <= max(2 * processors, FEW_BLOCKS):
            return True
        if blocks * launch.threads <= 1024 * processors or x.cost <= BRIEF:
            return True
        # Off the tensor cores, all the launches of a decoder are short, whatever their grids.
        return x.cost <= SHORT if launch.mma else bool(self.program.caches)

    def alone(self, x: Selection) -> _Group:
        if not (launch := _shareable(x)):
            return _Group([x], (), x.cost, x.cost)
        return self._group([x], (), together(_usages(launch), self.target))

    def _group(
        self, members: Sequence[Selection], variants: Sequence[Variant], used: Resources
    ) -> _Group:
        least = LAUNCH_TIME + max(used.cycles(self.target)) / self.target.device.megahertz
        return _Group(members, variants, used.time(self.target), least)

    def cheapest(self, group: Sequence[Selection]) -> _Group | None:
        if not all(map(self._is_short, group)) and not self._large_input(group):
            return None
        sized_by_data = any(self.program.counts_of_outputs(y) for x in group for y in x.stages)
        if sized_by_data or len({x.launches[0].when for x in group}) > 1:
            return None
        if sum(len(x.launches[0].shares) or 1 for x in group) > MOST_FUNCTORS:
            return None
        if sum(len(stage.sources) for x in group for stage in x.stages) > MOST_SOURCES:
            return None
        fixed = [x for x in group if not _takes_any_block(x)]
        blocks = [*self.variants(fixed[0])] if fixed else [(group[0].launches[0].threads, 1)]
        found = (self._tiles(group, block) for block in blocks)
        return min(filter(None, found), key=lambda x: x.time, default=None)

    def _tiles(self, group: Sequence[Selection], block: Block) -> _Group | None:
        """A beam search, which changes the variant of one layer after another."""
        options = [self._with_block(x, block) for x in group]
        if not all(options):
            return None
        saved, times = self._bytes_read_again(group), dict[tuple[Variant, ...], Time]()

        large = self._large_input(group) * (len(group) - 1)

        def time(variants: tuple[Variant, ...]) -> Time:
            if variants not in times:
                usages = [cast(Resources, y) for x in variants for y in x.usages]
                alternates = large and _turns([x.blocks for x in usages], block[1])
                used = together(usages, self.target, saved + (large if alternates else 0))
                times[variants] = used.time(self.target)
            return times[variants]

        # Layers of one shape often do best with one tile, which no single step may lead to.
        ranks = range(max(map(len, options)))
        beam = [tuple(x[min(rank, len(x) - 1)] for x in options) for rank in ranks]
        for n, variants in enumerate(options):
            changed = ((*x[:n], variant, *x[n + 1 :]) for x in beam for variant in variants)
            beam = sorted(dict.fromkeys(changed), key=time)[:BEAM_WIDTH]
        return self._group(group, beam[0], time(beam[0]).usage)

    def _with_block(self, x: Selection, block: Block) -> list[Variant]:
        found = self.variants(x).get(block, [])
        if not _takes_any_block(x) or block[1] > 1:
            return found
        resized = tuple(_resized(usage, block[0]) for usage in _usages(x.launches[0]))
        return [Variant(resized, lambda: x), *found]

    def variants(self, x: Selection) -> dict[Block, list[Variant]]:
        """Those worth trying, for each size of block."""
        if x not in self._variants:
            offered, own = defaultdict[Block, list[Variant]](list), list[Variant]()
            if (launch := _shareable(x)) and _has_fixed_block(launch):
                own.append(Variant((*_usages(launch),), lambda: x))
            for variant in (*own, *x.variants()):
                usage = cast(Resources, variant.usages[0])
                if variant in own or all(variant.usages != y.usages for y in own):
                    offered[usage.threads, usage.cluster].append(variant)
            self._variants[x] = {block: self._best(found) for block, found in offered.items()}
        return self._variants[x]

    def _best(self, variants: Sequence[Variant]) -> list[Variant]:
        def time(variant: Variant, copies: int) -> float:
            x = cast(Resources, variant.usages[0])
            repeated = replace(x, blocks=copies * x.blocks, dram_bytes=copies * x.dram_bytes)
            return repeated.time(self.target)

        ranked = (sorted(variants, key=lambda x: time(x, n))[:KEPT] for n in SHARERS)
        return [*dict.fromkeys(x for best in ranked for x in best)]

    def shared(self, group: _Group) -> Selection:
        return _sharing(group.selected(), self.target, bool(self._large_input(group.members)))

    def _large_input(self, group: Sequence[Selection]) -> int:
        """The bytes that all these products read, and that are too many to stay in the L2 cache.

        Their weights, which alternating blocks need all at once, must stay there.
        """
        if not all(x.stages[0].form for x in group):
            return 0
        sources, size = [{*x.stages[0].sources} for x in group], self.program.layouts.bytes
        common = sum(
            size(x)
            for x in set.intersection(*sources)
            if not x.steady and not stays_in_cache(size(x), self.target)
        )
        weights = sum(x.capacity for x in set.union(*sources) if x.steady) if common else 0
        return common if stays_in_cache(2 * weights, self.target) else 0

    def _bytes_read_again(self, group: Sequence[Selection]) -> int:
        """Those of inputs that several layers read, and that the L2 cache holds meanwhile."""
        readers = Counter(y for x in group for y in {*x.stages[0].sources})
        sizes = ((self.program.layouts.bytes(x), n - 1) for x, n in readers.items() if n > 1)
        return sum(size * again for size, again in sizes if stays_in_cache(size, self.target))


def _usages(launch: Launch) -> list[Resources]:
    return [cast(Resources, functor.usage) for functor in launch.functors]


def _shareable(x: Selection) -> Launch | None:
    match x.launches:
        case [launch] if launch.fuses_horizontally and all(y.usage for y in launch.functors):
            return launch
    return None


def _takes_any_block(x: Selection) -> bool:
    launch = _shareable(x)
    return launch is not None and not _has_fixed_block(launch)


def _has_fixed_block(launch: Launch) -> bool:
    return any(functor.threads is None for functor in launch.functors)


def _resized(usage: Resources, threads: int) -> Resources:
    """The same work in blocks of another size."""
    blocks, old = ceil(usage.blocks * usage.threads / threads), usage.counts
    counts = Counts._make(x * threads / usage.threads for x in old)
    counts = counts._replace(dependent_loads=old.dependent_loads, registers=old.registers)
    return replace(usage, blocks=blocks, threads=threads, counts=counts)


def _turns(blocks: Sequence[Dim], cluster: int) -> tuple[int, ...]:
    """The blocks of each layer in one round, if a short round repeats to give all of them."""
    rounds = gcd(*map(high, blocks))
    turns = tuple(high(x) // max(rounds, 1) for x in blocks)
    is_exact = all(x * turns[0] == blocks[0] * n for x, n in zip(blocks, turns, strict=True))
    return turns if is_exact and cluster == 1 and 0 < sum(turns) <= LONGEST_ROUND else ()


def _sharing(group: Sequence[Selection], target: Target, alternating: bool) -> Selection:
    """Unless they alternate, the longest blocks start first, and short ones fill the gaps."""
    launches = [x.launches[0] for x in group]
    like = next(filter(_has_fixed_block, launches), launches[0])
    ordered = sorted(launches, key=lambda x: -max(y.block_cycles for y in _usages(x)))
    blocks = [
        count if functor.threads is None else ceil_div(functor.threads, like.threads)
        for x in ordered
        for functor, count in zip(x.functors, x.shares or [x.blocks], strict=True)
    ]
    launch = merged(ordered, like, blocks)
    used = together([_resized(y, like.threads) for y in _usages(launch)], target)
    launch = replace(
        launch,
        turns=_turns(blocks, launch.cluster) if alternating else (),
        nodes=tuple(dict.fromkeys(node for x in launches for node in x.nodes)),
        resident_blocks=max(launch.resident_blocks, used.resident_blocks(target)),
    )
    rankings = {key: ranked for x in group for key, ranked in x.rankings.items()}
    return Selection(tuple(stage for x in group for stage in x.stages), (launch,), rankings)
