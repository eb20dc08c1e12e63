"""Puts the selected launches in an order in which each finds what it reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

from nncc.compiler.ir.program import Program
from nncc.compiler.ir.program.selection import Selection
from nncc.compiler.ir.program.stage import Stage


def in_running_order(selections: Sequence[Selection], program: Program) -> list[Selection]:
    """Each runs where its last stage did, or earlier if another needs one of its other stages."""
    owners = {stage: x for x in selections for stage in x.stages}
    place = {stage: n for n, stage in enumerate(program.stages)}
    seen, ordered = set[Selection](), []

    def add(selection: Selection) -> None:
        if selection not in seen:
            seen.add(selection)
            for stage in sorted(_awaited(selection.stages, program, place), key=place.__getitem__):
                add(owners[stage])
            ordered.append(selection)

    for selection in selections:
        add(selection)
    return ordered


def cycle_among(groups: Sequence[tuple[Stage, ...]], program: Program) -> list[tuple[Stage, ...]]:
    """Launches that have no order if these groups are fused, since each needs the one before."""
    owners = {x: (x,) for x in program.stages} | {x: group for group in groups for x in group}
    place = {stage: n for n, stage in enumerate(program.stages)}
    sorter = TopologicalSorter[tuple[Stage, ...]]()
    for group in dict.fromkeys(owners.values()):
        awaited = sorted(_awaited(group, program, place).difference(group), key=place.__getitem__)
        sorter.add(group, *(owners[x] for x in awaited))
    try:
        sorter.prepare()
    except CycleError as error:
        return list(error.args[1])
    return []


def _awaited(stages: Sequence[Stage], program: Program, place: Mapping[Stage, int]) -> set[Stage]:
    return {x for stage in stages for x in program.awaited(stage) if place[x] < place[stage]}
