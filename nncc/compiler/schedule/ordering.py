"""Puts the selected launches in an order in which each finds what it reads."""

from __future__ import annotations

from collections.abc import Sequence

from nncc.compiler.ir.program import Program
from nncc.compiler.ir.program.selection import Selection


def in_running_order(selections: Sequence[Selection], program: Program) -> list[Selection]:
    """Each runs where its last stage did, or earlier if another needs one of its other stages."""
    owners = {stage: x for x in selections for stage in x.stages}
    place = {stage: n for n, stage in enumerate(program.stages)}
    seen, ordered = set[Selection](), []

    def add(selection: Selection) -> None:
        if selection not in seen:
            seen.add(selection)
            awaited = {
                x for y in selection.stages for x in program.awaited(y) if place[x] < place[y]
            }
            for stage in sorted(awaited, key=place.__getitem__):
                add(owners[stage])
            ordered.append(selection)

    for selection in selections:
        add(selection)
    return ordered
