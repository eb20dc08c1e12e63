"""What later passes would have saved on a chain's layers, had they stayed apart."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from nncc.compiler.ir.program import Program
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.tensor import Tensor
from nncc.compiler.kernels.chain.pattern import Chain
from nncc.compiler.kernels.common.candidate import Context
from nncc.compiler.kernels.common.cost import LAUNCH_TIME
from nncc.compiler.kernels.common.statistic import statistic_of


def saves_a_read(chain: Chain, context: Context) -> bool:
    """It does not if another 1x1 layer or a statistic reads that input at the same time."""
    own, last = chain.own.load.tensor, chain.next.stage
    peers = context.analysed(_peers, context.program.stages[0])[last] - {last}
    is_shared = any(own in x.sources and x.form and len(x.form.k) == 1 for x in peers)
    return not is_shared and not _has_statistic(own, context.program)


def forgone_time(chain: Chain, stages: Sequence[Stage], context: Context) -> float:
    """By horizontal fusion, and by a statistic in the epilogue, which a chain does not take."""
    program, result = context.program, chain.next.target
    peers = context.analysed(_peers, program.stages[0])
    layers = [x for x in stages if x in peers]
    launches = len(layers) - len({peers[x] for x in layers if peers[x].issubset(layers)})
    if not _has_statistic(result, program):
        return LAUNCH_TIME * launches
    moved = context.layouts.bytes(result) * (2 if program.private_writer(result) else 1)
    return LAUNCH_TIME * (launches + 1) + moved / context.target.device.gigabytes_per_second / 1e3


def _has_statistic(tensor: Tensor, program: Program) -> bool:
    found = (statistic_of(x, program) for x in program.readers.get(tensor, ()))
    return any(x and x.source is tensor for x in found)


def _peers(_: Stage, context: Context) -> dict[Stage, frozenset[Stage]]:
    """For each layer, those that are as many stages from the inputs. None needs another."""
    depths, layers = dict[Stage, int](), defaultdict[int, list[Stage]](list)
    for stage in context.program.stages:
        before = (depths.get(x, 0) for x in context.program.producers(stage))
        depths[stage] = 1 + max(before, default=0)
        layers[depths[stage]] += [stage] * bool(stage.form)
    return {x: level for level in map(frozenset, layers.values()) for x in level}
