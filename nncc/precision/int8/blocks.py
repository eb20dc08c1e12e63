"""Which layers with quantised weights should stop rounding their activations to bytes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from onnx import NodeProto

from nncc.base import protos
from nncc.base.options import Raised
from nncc.check.accuracy.evaluations import Simulation
from nncc.check.reference import Evaluate, Tracer
from nncc.check.reference.nodes import wide
from nncc.check.rounding import Roundings
from nncc.plan import Plan
from nncc.precision.data import Data
from nncc.precision.ranking import Candidate, fewest

RANKING_RUNS = 4


def to_raise(plan: Plan, data: Data, aim: float, error: float) -> list[Raised]:
    """The fewest that meet the aim in fp16, or else all. `error` is that of the plan as it is."""
    roundings = Roundings.of(plan)

    def error_with(chosen: list[list[str]]) -> float:
        names = {name for group in chosen for name in group}
        left = {name: x for name, x in roundings.blocks.items() if name not in names}
        simulation = Simulation(
            data.baseline.reference, replace(roundings, blocks=left), plan.carried
        )
        return data.trial(simulation, f"trying {len(names)} layers in fp16", aim)

    if not roundings.blocks:
        return []
    reason = f"int8 would take the outputs beyond --max-error on {data.title}"
    groups = fewest([*_candidates(plan, roundings, data)], error_with, aim, error)
    return [Raised(name, "fp16", reason) for group in groups for name in group]


def _candidates(plan: Plan, roundings: Roundings, data: Data) -> Iterator[Candidate[list[str]]]:
    """Layers with the same input go together, since they share the launch that rounds it."""
    errors, work = _OwnErrors(roundings), defaultdict[str, float](float)
    for exact in data.spread(min(RANKING_RUNS, data.samples), "ranking layers"):
        data.baseline.reference.trace(exact.feeds, errors)
    for launch in plan.launches:
        names = [x.node for x in launch.roundings if x.block]
        for name in names:
            work[name] += launch.operations / len(names)
    groups = defaultdict(list)
    for name in roundings.blocks:
        groups[errors.inputs.get(name, name)].append(name)
    for names in groups.values():
        yield Candidate(names, sum(errors.squares[x] for x in names), sum(work[x] for x in names))


@dataclass(frozen=True)
class _OwnErrors(Tracer):
    """What rounding does to each layer's own result, relative to each row.

    That stands for its effect on the outputs, as a decoder is slow to differentiate.
    """

    roundings: Roundings
    squares: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    inputs: dict[str, str] = field(default_factory=dict)

    def node(
        self, node: NodeProto, origin: NodeProto, inputs: Sequence[Any], evaluate: Evaluate
    ) -> Sequence[Any]:
        results = evaluate(inputs)
        if (name := protos.describe(node)) in self.roundings.blocks:
            want, got = wide(results[0]), wide(evaluate(self.roundings.in_blocks(node, inputs))[0])
            errors, sizes = (np.square(x, dtype=float).sum(-1) for x in (got - want, want))
            self.squares[name] += float(np.fmin(errors[sizes > 0] / sizes[sizes > 0], 1).sum())
            self.inputs[name] = node.input[0]
        return results
