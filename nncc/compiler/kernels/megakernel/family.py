"""Small stages that wait for each other, as the steps of one launch with barriers between.

Only a block, or a cluster, can wait for itself. So without a cluster, every block runs all of a
step that a later one reads, and blocks divide only the others. A squeeze-and-excite layer's blocks
each work out the same few factors, and then scale their own part of the image.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from heapq import nlargest
from itertools import zip_longest
from math import inf

from nncc.compiler.ir.algebra import ceil_div, high
from nncc.compiler.ir.persistent import Update
from nncc.compiler.ir.program.choices import Choice, Configuration
from nncc.compiler.ir.program.launch import Functor, Launch
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.segments import segments_in
from nncc.compiler.ir.tensor import Input, Tensor, loads
from nncc.compiler.kernels.common.candidate import Candidate, Context, Offers
from nncc.compiler.kernels.common.cost import LAUNCH_TIME, LOAD_LATENCY, Counts, Resources, total
from nncc.compiler.kernels.common.launch import completed, launch_of
from nncc.compiler.kernels.common.target import Target
from nncc.compiler.kernels.common.tuning import method_choice, tuning_key
from nncc.compiler.kernels.reduce.arrangement import WARP, Arrangement
from nncc.compiler.kernels.reduce.family import space_of
from nncc.compiler.kernels.reduce.functor import functor_of
from nncc.compiler.kernels.reduce.search import first, search
from nncc.compiler.kernels.reduce.usage import operations_of, usage

THREADS = 512
BLOCKS = 8  # the most in a cluster, and the most that repeat each other's work
MOST_STEPS, MOST_LOADS = 48, 240  # which bound its code, and keep its parameters within 4 KB
LOOKBACK = 64  # stages
SHORT_CHAINS, LONG_CHAINS = 4, 4  # the former are always offered, and at most so many others
MOST_OPERATIONS = 1 << 19  # of a step, for each block: no more are worth counting
# The largest tensor that a block copies to shared memory: if it runs all of a step, and if a part.
NEAR_BYTES = 32 << 10, 4 << 10
MOST_SHARED = 96 << 10
STEP = 15  # the instructions of every warp around a step, even if it has no rows there
BARRIER, CLUSTER_BARRIER, CLUSTER_START = 40, 200, 1000  # cycles


def candidates(last: Stage, context: Context) -> Offers:
    if (target := context.target).winograd in ("f2", "f4") or not _fits(last, context, BLOCKS):
        return
    blocks, cluster = (min(BLOCKS, n) for n in (target.processors, target.largest_cluster))
    for stages in _likely_chains(last, context):
        runs = [_Run(stages, context, 1)]
        if not any(map(context.program.updated, stages)):  # a slower block may still need the old
            runs.append(_Run(stages, context, blocks))
        runs += [_Run(stages, context, cluster, cluster=True)] * (cluster > 1)
        sizes = tuple(stage.targets[0].capacity for stage in stages)
        work = tuple(context.analysed(_operations, stage) for stage in stages)
        key = tuning_key(outputs=sizes, work=work)
        fused, apart = method_choice(key, "megakernel"), method_choice(key, "apart")
        for run in (x for x in runs if all(_fits(y, context, x.dividers(y)) for y in stages)):
            choices = fused, Choice(key, Configuration(blocks=run.blocks, cluster=run.cluster))
            build, cost = run.launches, run.cost()
            yield Candidate("megakernel", stages, cost, build, choices, apart=apart, in_order=True)


def _likely_chains(last: Stage, context: Context) -> Iterable[tuple[Stage, ...]]:
    """The short ones, and those that begin after a stage for which one block is too little."""
    chains, losses = list(_chains(last, context)), dict[tuple[Stage, ...], float]()
    for chain, longer in zip_longest(chains[SHORT_CHAINS:], chains[SHORT_CHAINS + 1 :]):
        added = set(longer or ()).difference(chain)
        losses[chain] = max((_loss(x, context) for x in added), default=inf)
    likeliest = nlargest(LONG_CHAINS, losses, key=losses.__getitem__)
    likely = [*chains[:SHORT_CHAINS], *(x for x in likeliest if losses[x] > LAUNCH_TIME / 2)]
    found = dict.fromkeys(_without_side_work(chain, context) for chain in likely)
    return [chain for chain in found if len(chain) > 1]


def _without_side_work(chain: tuple[Stage, ...], context: Context) -> tuple[Stage, ...]:
    """A stage that awaits nothing, and is not on the longest path, can share an earlier launch."""
    heights = dict.fromkeys(chain, 0)
    for stage in reversed(chain):
        for before in context.analysed(_awaited, stage).intersection(heights):
            heights[before] = max(heights[before], heights[stage] + 1)
    top = max(heights.values())
    free = (x for x in chain if heights[x] < top and not context.analysed(_awaited, x))
    left_out = {x for x in free if _loss(x, context) > LAUNCH_TIME / 2}
    return tuple(x for x in chain if x not in left_out)


def _loss(stage: Stage, context: Context) -> float:
    """How much longer one block takes for it than the whole GPU. A selected stage has no offers."""
    if stage not in context.least or not _fits(stage, context, 1):
        return inf
    return context.analysed(_best_step, stage, 1)[1] - (context.least[stage] - LAUNCH_TIME)


def _chains(last: Stage, context: Context) -> Iterator[tuple[Stage, ...]]:
    """Ever more of the stages that lead to `last`, with those between that must wait for them."""
    stages = context.program.stages
    end = stages.index(last)
    members, needed, passed = {last}, {*context.analysed(_awaited, last)}, list[Stage]()
    for stage in reversed(stages[max(end - LOOKBACK, 0) : end]):
        added = {stage}
        for later in passed if stage in needed else ():
            added.update([later] if added & context.analysed(_awaited, later) else [])
        if stage not in needed or not all(_fits(x, context, BLOCKS) for x in added):
            passed.insert(0, stage)
            continue
        members |= added
        needed.update(*(context.analysed(_awaited, x) for x in added))
        passed = [x for x in passed if x not in added]
        count = sum(context.analysed(_loads, x) for x in members)
        if len(members) > MOST_STEPS or count > MOST_LOADS:
            return
        yield tuple(x for x in stages[max(end - LOOKBACK, 0) : end + 1] if x in members)


@dataclass(frozen=True)
class _Run:
    stages: tuple[Stage, ...]
    context: Context
    blocks: int
    cluster: bool = False

    @cached_property
    def awaited(self) -> set[Stage]:
        return set().union(*(self.context.analysed(_awaited, stage) for stage in self.stages))

    def dividers(self, stage: Stage) -> int:
        """The blocks that divide this step."""
        return self.blocks if self.cluster or stage not in self.awaited else 1

    def arrangement(self, stage: Stage) -> tuple[Arrangement, float]:
        return self.context.analysed(_best_step, stage, self.dividers(stage))

    @cached_property
    def depths(self) -> dict[Stage, int]:
        """Steps of one depth need no barrier between them."""
        depths: dict[Stage, int] = {}
        for stage in self.stages:
            before = (depths.get(x, 0) for x in self.context.analysed(_awaited, stage))
            depths[stage] = 1 + max(before, default=0)
        return depths

    def cost(self) -> float:
        """It saves only the launches of its longest chain: the others could have shared one."""
        depth = max(self.depths.values())
        launches = 1 + len(self.stages) - depth
        start, barrier = (CLUSTER_START, CLUSTER_BARRIER) if self.cluster else (0, BARRIER)
        barriers = depth + self.cluster  # a cluster also meets before it exits
        waits = (start + LOAD_LATENCY + barrier * barriers) / self.context.target.device.megahertz
        return launches * LAUNCH_TIME + waits + sum(self.arrangement(x)[1] for x in self.stages)

    def launches(self) -> list[Launch]:
        stages = sorted(self.stages, key=self.depths.__getitem__)
        arranged, functors = [self.arrangement(stage)[0] for stage in stages], []
        taken = dict[int, int]()  # by depth, the warps that its steps have been given
        for stage, rows in zip(stages, arranged, strict=True):
            n, depth = self.dividers(stage), self.depths[stage]
            own = _usage(rows, self.context, n, self.context.target).counts
            step = Resources(self.blocks, THREADS, 0, total(own, Counts(STEP * THREADS / 32)))
            first_warp = taken.get(depth, 0) % (THREADS // WARP) if rows.span <= WARP else 0
            place = {"blocks": n, "waits": depth not in taken, "first_warp": first_warp}
            taken[depth] = first_warp + high(ceil_div(rows.threads, n * WARP))
            functors.append(completed(functor_of(rows), step, **place))
        offsets, size = self.shared_memory(
            dict(zip(stages, functors, strict=True)), max(x.shared_bytes(THREADS) for x in arranged)
        )
        kind = "megakernel" + "_steps" * (len(stages) < len(self.context.program.stages))
        used = Resources(
            self.blocks, THREADS, 0, Counts(), size, self.blocks if self.cluster else 1
        )
        work = sum(self.context.analysed(_operations, stage) for stage in stages)
        launch = launch_of(kind, functors[0], stages, used, self.blocks, work, body="megakernel")
        targets = tuple(stage.targets[0] for stage in stages)
        launch = replace(launch, functors=tuple(functors), targets=targets, on_chip=offsets)
        return [replace(launch, fuses_horizontally=False)]

    def shared_memory(
        self, steps: Mapping[Stage, Functor], size: int
    ) -> tuple[dict[Tensor, int], int]:
        """Where each tensor lies, after the first `size` bytes, and the bytes of them all.

        They are those that the steps hand on, and the small ones that come from outside, which a
        block then waits for only once. Whatever does not fit is read from global memory.
        """
        program, layouts = self.context.program, self.context.layouts
        written = {layouts[stage.targets[0]].buffer for stage in self.stages}
        read = {layouts[x].buffer for stage in self.stages for x in stage.sources}

        def belongs(x: Tensor, stage: Stage) -> bool:
            if x in written:
                own = set(program.writers[x]).issubset(self.stages)
                return own and x in read and not isinstance(x, Update)
            fixed = isinstance(x.size, int) and not (isinstance(x, Input) and x.pitch)
            if self.dividers(stage) == 1 and x.steady:  # the block would read it all in any case
                return layouts.bytes(x) <= MOST_SHARED // 2
            return fixed and layouts.bytes(x) <= NEAR_BYTES[self.dividers(stage) > 1]

        used = ((stage, functor.uses(layouts)) for stage, functor in steps.items())
        wanted = (x for s, found in used for x in found if isinstance(x, Tensor) and belongs(x, s))
        offsets = {}
        for buffer in sorted(dict.fromkeys(wanted), key=layouts.bytes):
            end = size + high(ceil_div(layouts.bytes(buffer), 16)) * 16
            if end <= min(self.context.target.shared_bytes, MOST_SHARED):
                offsets[buffer], size = size, end
        return offsets, size


def _awaited(stage: Stage, context: Context) -> set[Stage]:
    return context.program.awaited(stage)


def _loads(stage: Stage, context: Context) -> int:
    """Each load of weights may become a table, and so a parameter."""
    return len({x if x.tensor.steady else x.tensor for x in loads(*stage.bodies)})


def _operations(stage: Stage, context: Context) -> int:
    return 0 if stage.call else operations_of(stage)


def _fits(stage: Stage, context: Context, blocks: int) -> bool:
    if stage.call or context.analysed(_is_data_driven, stage):
        return False
    work = context.analysed(_operations, stage) + 4 * stage.targets[0].capacity  # and the stores
    return work <= MOST_OPERATIONS * blocks


def _is_data_driven(stage: Stage, context: Context) -> bool:
    """Whether the data decides one of its sizes or segments, or it computes such a size."""
    counters = {count.counter for count in context.program.counts}
    counted = context.program.counts_of(stage) or counters.intersection(stage.targets)
    return bool(counted or segments_in(*stage.bodies))


def _best_step(stage: Stage, context: Context, blocks: int) -> tuple[Arrangement, float]:
    """Timed as a launch on a GPU with that many multiprocessors, with no launch to pay for."""
    target = replace(context.target, device=replace(context.target.device, processors=blocks))

    def time(rows: Arrangement) -> float:
        return _usage(rows, context, blocks, target).time(target) - LAUNCH_TIME

    return first(search(context.analysed(space_of, stage), THREADS * blocks, time))


def _usage(rows: Arrangement, context: Context, blocks: int, target: Target) -> Resources:
    """A multiprocessor runs one block, which takes its rows in turns. The last may be short."""
    unit = max(rows.span, WARP)
    share = max(high(ceil_div(rows.threads, blocks * unit)), 1) * unit
    threads = min(share, THREADS)
    used = usage(rows, context.layouts, threads, target, NEAR_BYTES[blocks > 1])
    turns, turn = high(ceil_div(share, threads)), used.counts
    counts = Counts._make(x * share / threads for x in turn)
    counts = counts._replace(registers=turn.registers, dependent_loads=turns * turn.dependent_loads)
    longest = turns * used.block_cycles
    return replace(used, blocks=min(used.blocks, blocks), counts=counts, longest_block=longest)
