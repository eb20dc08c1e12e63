"""The launches that were selected for some stages."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from nncc.compiler.ir.program.choices import Configuration, TuningKey
from nncc.compiler.ir.program.launch import Costed, Launch
from nncc.compiler.ir.program.stage import Stage

Rankings = Mapping[TuningKey, tuple[Configuration, ...]]  # the likeliest to be fastest first


@dataclass(frozen=True, eq=False)
class Selection:
    stages: tuple[Stage, ...]
    launches: tuple[Launch, ...]
    rankings: Rankings  # of the configurations that `nncc tune` could try
    cost: float = 0  # estimated, in microseconds
    variants: Callable[[], Sequence[Variant]] = tuple  # those that could share a launch


@dataclass(frozen=True, eq=False)
class Variant:
    """One launch for the same stages, as with another tile. It is built only if it is selected."""

    usages: tuple[Costed, ...]  # of its functors
    select: Callable[[], Selection]
