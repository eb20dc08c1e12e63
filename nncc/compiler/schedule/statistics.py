"""A reduction over a layer's pixels or rows moves into the epilogue of that layer's launch.

How many partial results its reader must add depends on the layer's tile. So kernels are selected
twice: the second time for the readers as they have become, and for the small stages around them.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from nncc.compiler.ir.node import Node
from nncc.compiler.ir.program import Program
from nncc.compiler.ir.program.choices import Choice
from nncc.compiler.ir.program.launch import Launch
from nncc.compiler.ir.program.selection import Selection
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.kernels.common.candidate import Context
from nncc.compiler.kernels.common.partials import Partials, partials_of
from nncc.compiler.kernels.common.reducing import reducing
from nncc.compiler.kernels.common.statistic import Statistic, statistic_of
from nncc.compiler.kernels.common.target import Target
from nncc.compiler.kernels.common.tuning import Tuning, bounds, describes, method_choice, tuning_key
from nncc.compiler.kernels.reduce.family import cheapest
from nncc.compiler.kernels.reduce.normalisations import statistics_apart

_REDUCES = re.compile("Norm|Pool|Reduce")

Select = Callable[
    [Program, Sequence[Selection]], Program
]  # all but the selections that it is given


@dataclass(frozen=True)
class Fusion:
    launch: Launch  # in place of the layer's own
    added: Stage  # what that launch now also computes
    reader: Stage | None  # what is left of the statistic's stage
    saving: float


def with_statistics(select: Select, program: Program, target: Target, tuning: Tuning) -> Program:
    """Training steps aside, since it places the sums of its gradients by other rules."""
    found = [] if program.backward else [x for x in program.stages if statistic_of(x, program)]
    split = {x: halves for x in found if (halves := _split(x))}
    first = select(_with_stages(program, split), ())
    if not found:
        return first

    context, changes = Context(first, target, tuning), dict[Stage, Sequence[Stage]]()
    settled = {x.stages[-1]: x for x in first.selections if _has_tiles(x)}
    taken = {stage for x in settled.values() for stage in x.stages}
    choices: dict[Stage, Choice] = {}
    for reader in (split[x][0] if x in split else x for x in found):
        statistic = statistic_of(reader, first)
        if not statistic or reader in taken or not (host := settled.get(statistic.writer)):
            continue
        if statistic.writer in changes or not (fusion := _fusion(statistic, host, context)):
            continue
        fused, apart = ranked = _choices(statistic)
        measured = tuning.configuration(fused.key)
        fuses = describes(measured, fused.configuration) if measured else fusion.saving > 0
        choice, last = fused if fuses else apart, statistic.writer
        rankings = {**host.rankings, choice.key: tuple(x.configuration for x in ranked)}
        host = replace(host, rankings=rankings)
        if fuses:
            launches = *host.launches[:-1], fusion.launch
            host = replace(host, stages=(*host.stages, fusion.added), launches=launches)
            host = replace(host, variants=tuple)  # the reader counts on this tile
            changes |= {last: (last, fusion.added), reader: [*filter(None, [fusion.reader])]}
        settled[last] = _noting(host, choice)
        choices |= dict.fromkeys(changes.get(reader, [reader]), choice)

    for whole, (table, applied) in split.items():  # one launch can do both, if nothing took either
        if table not in changes and applied not in taken:
            changes |= {table: (), applied: (whole,)}
            choices |= {whole: choices[table]} if table in choices else {}
    if changes:
        second = select(_with_stages(first, changes), [*settled.values()])
    else:
        second = first.selecting([settled.get(x.stages[-1], x) for x in first.selections])
    noted = (_noting(x, *(choices[s] for s in x.stages if s in choices)) for x in second.selections)
    return second.selecting([*noted])


def _split(stage: Stage) -> tuple[Stage, Stage] | None:
    """A normalisation as its statistics, and a map that the next layer may take into its load."""
    if not (found := statistics_apart(stage)):
        return None
    table, formula = found
    return replace(table, nodes=_reducing_nodes(stage)), replace(stage, bodies=(formula,))


def _reducing_nodes(stage: Stage) -> tuple[Node, ...]:
    """Its nodes up to the last that reduces."""
    ends = (n + 1 for n, node in enumerate(stage.nodes) if _REDUCES.search(node.operator))
    return stage.nodes[: max(ends, default=None)]


def _with_stages(program: Program, changes: Mapping[Stage, Sequence[Stage]]) -> Program:
    stages = tuple(y for x in program.stages for y in changes.get(x, [x]))
    return replace(program, stages=stages) if changes else program


def _has_tiles(selection: Selection) -> bool:
    return any(x.mma or any(y.output_tile for y in x.functors) for x in selection.launches)


def _fusion(statistic: Statistic, host: Selection, context: Context) -> Fusion | None:
    program, reader, launch = context.program, statistic.reader, host.launches[-1]
    tile = launch.functors[0].output_tile if len(launch.functors) == 1 else None
    if not tile or not _can_run_early(statistic, program):
        return None
    if not (partials := partials_of(statistic, tile)):
        return None
    whole = None if program.updated(reader) else partials.keep_whole()
    is_private = program.private_writer(statistic.source) is not None
    stores = not is_private or _reads_source(partials)
    keep = partials.keep() if whole is None or _reads_source(partials) else whole
    both = reducing(launch, partials, keep, stores, program.layouts)
    if not both or both.shared_bytes > context.target.shared_bytes:
        return None
    saving = (
        cheapest(reader, context).cost + launch.time(context.target) - both.time(context.target)
    )
    # From the nodes, checks know that the statistic is of the launch's own values, and not theirs.
    nodes = reader.nodes if keep is whole else _reducing_nodes(reader)
    both = replace(both, nodes=tuple(dict.fromkeys(launch.nodes + nodes)))
    if keep is whole:
        return Fusion(both, replace(reader), None, saving)
    saving -= cheapest(partials.reader, context).cost
    return Fusion(both, partials.stage, partials.reader, saving)


def _reads_source(partials: Partials) -> bool:
    """Whether the reader needs the layer's result for more than the statistic."""
    return partials.statistic.source in partials.reader.sources


def _can_run_early(statistic: Statistic, program: Program) -> bool:
    """Whether all else that its formula reads is ready when the layer runs, in the same branch."""
    reader, writer, place = statistic.reader, statistic.writer, program.stages.index
    # Not even the layer's own launch may write it, since other blocks would do so meanwhile.
    earlier = takewhile(lambda x: writer not in x.stages, program.selections)
    done = {stage for x in earlier for stage in x.stages}
    ready = all(
        x in done and place(x) < place(writer) for x in program.producers(reader) - {writer}
    )
    return ready and program.guards.get(reader) == program.guards.get(writer)


def _choices(statistic: Statistic) -> tuple[Choice, Choice]:
    sizes = {"shape": bounds(statistic.source.axes), "over": tuple(sorted(statistic.axes))}
    key = tuning_key(statistic=statistic.operator, numbers=statistic.numbers, **sizes)
    return method_choice(key, "epilogue"), method_choice(key, "apart")


def _noting(selection: Selection, *choices: Choice) -> Selection:
    """Tuning charges a choice with the time of both launches that it concerns."""
    if not choices:
        return selection
    launches = tuple(replace(x, choices=(*x.choices, *choices)) for x in selection.launches)
    return replace(selection, launches=launches)
