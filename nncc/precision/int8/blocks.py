"""Which layers with quantised weights should stop rounding their activations to bytes."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from nncc.base import protos
from nncc.base.options import Raised
from nncc.check.accuracy.evaluations import Simulation
from nncc.check.accuracy.sensitivity import Operand
from nncc.check.rounding import Roundings
from nncc.plan import Plan
from nncc.precision.data import Data
from nncc.precision.floats import rounding_noise
from nncc.precision.ranking import Candidate, fewest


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
    reference, groups = data.baseline.reference, defaultdict(list)
    nodes = {
        protos.describe(x): x for body in protos.nested(reference.model.graph) for x in body.node
    }
    places = {Operand(nodes[x].output[0], 0): (x, own) for x, own in roundings.blocks.items()}
    noise, work = rounding_noise(reference, data, places), defaultdict[str, float](float)
    for launch in plan.launches:
        names = [x.node for x in launch.roundings if x.block]
        for name in names:
            work[name] += launch.operations / len(names)
    for name in roundings.blocks:
        groups[nodes[name].input[0]].append(name)
    for names in groups.values():
        yield Candidate(names, sum(noise.get(x, 0) for x in names), sum(work[x] for x in names))
