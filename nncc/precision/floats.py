"""Which of a plan's 16-bit and TF32 values to raise to fp32: for their range, or for accuracy."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
from onnx import GraphProto

from nncc.base import protos
from nncc.base.dtypes import Array
from nncc.base.options import Raised
from nncc.check.accuracy.sensitivity import Operand, Place, sweep
from nncc.check.compare import FLOAT16_MAX
from nncc.check.reference import Reference
from nncc.check.rounding import FUNCTION, FloatFormat, Roundings, is_sum
from nncc.plan import Plan
from nncc.precision.data import Data
from nncc.precision.ranking import BYTE, Candidate

HEADROOM = 2  # Other data may go further than what the build has seen.
FLOAT16_TINY = 2.0**-14  # below which fp16 loses a bit with every halving
SWEEPS = 4


def too_large(peaks: Mapping[str, float], title: str) -> Iterator[Raised]:
    for name, peak in peaks.items():
        if peak * HEADROOM > FLOAT16_MAX:
            yield Raised(name, "fp32", f"values come near or past fp16's limit on {title}")


def too_small(peaks: Mapping[str, float]) -> list[str]:
    return [name for name, peak in peaks.items() if 0 < peak < FLOAT16_TINY]


def candidates(plan: Plan, data: Data) -> list[Candidate[str]]:
    """The tensors and the nodes that the plan rounds."""
    roundings, reference = Roundings.of(plan), data.baseline.reference
    costs = _costs(plan, reference.model.graph)
    places: dict[Place, tuple[str, FloatFormat]] = {x: (x, d) for x, d in roundings.tensors.items()}
    for node in (x for body in protos.nested(reference.model.graph) for x in body.node):
        if digits := roundings.nodes.get(name := protos.describe(node)):
            if name in roundings.operands:
                places |= {Operand(node.output[0], n): (name, digits) for n in range(3)}
            if name in roundings.results:
                places.setdefault(node.output[0], (name, digits))
    noise = _noise(reference, data, places)
    ports = {port.name for port in plan.outputs}  # which keep the model's own types
    sites = (name for name in (*roundings.tensors, *roundings.nodes) if name not in ports)
    return [Candidate(name, noise.get(name, 0), costs.get(name, 0)) for name in sites]


def _costs(plan: Plan, graph: GraphProto) -> dict[str, float]:
    """Raising a node or a tensor raises every launch that it touches, with their weights."""
    sizes = {x.name: math.prod(x.dims) for x in graph.initializer}
    nodes = {protos.describe(x): x for body in protos.nested(graph) for x in body.node}
    time = sum(x.operations + BYTE * x.bytes for x in plan.launches) or 1
    costs, weights = defaultdict[str, float](float), sum(sizes.values()) or 1
    for launch in plan.launches:
        read = {name for x in launch.nodes if x in nodes for name in nodes[x].input}
        cost = (launch.operations + BYTE * launch.bytes) / time
        cost += sum(sizes.get(name, 0) for name in read) / weights
        for name in {*launch.nodes, *read, *(x.name for x in launch.results)}:
            costs[name] += cost
    return costs


def most_sensitive(data: Data) -> str | None:
    """The node whose own rounding in float32 matters most."""
    reference = data.baseline.reference
    nodes = [*reference.model.graph.node]
    nodes = [node for node in nodes if is_sum(node)] or nodes
    noise = _noise(reference, data, {x.output[0]: (protos.describe(x), FUNCTION) for x in nodes})
    return max(noise, key=noise.__getitem__, default=None)


def _noise(
    reference: Reference, data: Data, places: Mapping[Place, tuple[str, FloatFormat]]
) -> dict[str, float]:
    """`places` has the name under which each counts, and how it is rounded."""
    noise: dict[str, float] = defaultdict(float)

    def observe(place: Place, values: Array, squares: Array) -> None:
        (name, digits), values = places[place], np.asarray(values, np.float32)
        noise[name] += float(
            (squares * np.square(digits.round(values) - values, dtype=float)).sum()
        )

    for seed, exact in enumerate(data.spread(SWEEPS, "ranking layers")):
        sweep(reference, exact, places, seed, observe)
    return noise
