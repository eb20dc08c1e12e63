"""Selects a candidate for each stage, or one for several stages where fusing them saves time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from math import fsum

from nncc.compiler.ir.program import Program
from nncc.compiler.ir.program.selection import Selection
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.kernels.common.candidate import Context
from nncc.compiler.kernels.common.cost import LAUNCH_TIME
from nncc.compiler.kernels.common.target import Target
from nncc.compiler.kernels.common.tuning import Tuning
from nncc.compiler.schedule.candidates import Candidates, collect_candidates
from nncc.compiler.schedule.ordering import cycle_among, in_running_order
from nncc.compiler.schedule.prologues import could_be_prologue
from nncc.compiler.schedule.statistics import with_statistics

BEAM_WIDTH = 64  # the sets of fused groups that the search keeps at each step
MEASURED_SAVING = 1e6  # of a group that the tuning file fuses: more than any estimate


def select_kernels(program: Program, target: Target, tuning: Tuning) -> Program:
    return with_statistics(partial(_select, target, tuning), program, target, tuning)


def _select(
    target: Target, tuning: Tuning, program: Program, settled: Sequence[Selection]
) -> Program:
    """The stages of the `settled` selections keep those."""
    taken = {stage: x for x in settled for stage in x.stages}
    found = collect_candidates(Context(program, target, tuning), taken.keys())
    alone = {x.stages[0]: x for x in found if len(x.stages) == 1}
    place = {stage: n for n, stage in enumerate(program.stages)}
    groups = [x for x in found if len(x.stages) > 1 and _can_fuse(x, program, place)]
    savings = _savings(groups, alone, program)
    groups = sorted((x for x in groups if savings[x] > 0), key=lambda x: place[x.stages[0]])
    fused, kept = _best_disjoint(groups, savings), [x.stages for x in settled]
    # Two groups may each need a result of the other. The one that saves less then gives way.
    while cycle := cycle_among([*kept, *(x.stages for x in fused)], program):
        groups.remove(min((x for x in fused if x.stages in cycle), key=savings.__getitem__))
        fused = _best_disjoint(groups, savings)
    chosen = alone | {stage: x for x in fused for stage in x.stages}
    ends = (x for x in program.stages if x is (taken.get(x) or chosen[x]).stages[-1])
    selections = [taken.get(x) or chosen[x].select() for x in ends]
    return program.selecting(in_running_order(selections, program))


def _can_fuse(group: Candidates, program: Program, place: Mapping[Stage, int]) -> bool:
    """A group runs where its last stage did, so nothing before that may overwrite what it reads."""
    if len({program.guards.get(stage) for stage in group.stages}) > 1:
        return False
    span = program.stages[place[group.stages[0]] : place[group.stages[-1]] + 1]
    others = set(span) - set(group.stages if group.best().in_order else ())
    return all(program.overwritten(stage).isdisjoint(group.stages) for stage in others)


def _savings(
    groups: Sequence[Candidates], alone: Mapping[Stage, Candidates], program: Program
) -> dict[Candidates, float]:
    """The time that each group saves, against what its stages would take after the later passes."""
    demanded = {stage for stage, x in alone.items() if x.best().demanded_by}
    # A measured candidate may have a high estimate, but is no slower than the one that it beat.
    least = {stage: min(x.cost for x in found.offered) for stage, found in alone.items()}
    prologues = _prologues(alone, program)
    free = set[Stage]().union(*prologues.values())

    def saving(group: Candidates) -> float:
        best, stages = group.best(), group.stages
        # Steps in order can take in any stages, so they give way to one that was measured alone.
        unmeasured = best.in_order and not group.measured
        tuned_apart = unmeasured and any(alone[stage].measured for stage in stages)
        if tuned_apart or not demanded.isdisjoint(stages):
            return 0
        saved = sum(least[stage] for stage in stages if stage not in free) - best.cost
        if not best.takes_prologue:  # so its stages' prologues need launches of their own
            left_out = {x for stage in stages for x in prologues[stage]}.difference(stages)
            saved -= fsum(least[stage] for stage in left_out)
        if (deferred := len(program.deferred.intersection(stages))) < len(program.deferred):
            saved -= LAUNCH_TIME * deferred  # they would have shared a launch with the others
        return saved + MEASURED_SAVING * bool(group.measured)

    return {group: saving(group) for group in groups}


def _prologues(alone: Mapping[Stage, Candidates], program: Program) -> dict[Stage, set[Stage]]:
    """For each stage, the small ones that prologue fusion is likely to move into it."""
    found: dict[Stage, set[Stage]] = defaultdict(set)
    for stage in (x for x in alone if could_be_prologue(x, program)):
        readers = program.readers.get(stage.targets[0], ())
        if all(x in alone and alone[x].best().takes_prologue for x in readers):
            for reader in readers:
                found[reader].add(stage)
    return found


def _best_disjoint(
    groups: Sequence[Candidates], savings: Mapping[Candidates, float]
) -> tuple[Candidates, ...]:
    """The groups with no stage in common that save the most, by a beam search.

    Of two sets that take the same stages away from the groups to come, it keeps only the better.
    """
    last_use = {stage: n for n, group in enumerate(groups) for stage in group.stages}
    beam: dict[frozenset[Stage], tuple[float, tuple[Candidates, ...]]] = {frozenset(): (0, ())}
    for n, group in enumerate(groups):
        options = [*beam.items()]
        options += [
            (taken.union(group.stages), (total + savings[group], (*chosen, group)))
            for taken, (total, chosen) in options
            if taken.isdisjoint(group.stages)
        ]
        beam = {}
        for taken, found in sorted(options, key=lambda option: -option[1][0])[:BEAM_WIDTH]:
            beam.setdefault(frozenset(x for x in taken if last_use[x] > n), found)
    return beam[frozenset()][1]
