"""The NumPy reference of a project, and how far quantisation lets results stray from it."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import onnx

from nncc.arrays import Array, is_float, numpy_type, shape_at
from nncc.compiler.registry import load_plugins
from nncc.loader import read_model
from nncc.plan import Plan
from nncc.project.record import MODEL, PLUGINS
from nncc.reference import Reference
from nncc.tools.compare import TOLERANCES, Comparison, compare

_ROUNDING = ("QuantizeLinear", "DynamicQuantize", "QLinear", "QGemm")


def after_rounding(graph: onnx.GraphProto) -> set[str]:
    """The tensors that depend on a rounding to 8 bits, which may fall either way near a tie."""
    rounded: set[str] = set()
    for node in graph.node:
        if node.op_type.startswith(_ROUNDING) or rounded.intersection(node.input):
            rounded.update(filter(None, node.output))
    return rounded


def scale_names(graph: onnx.GraphProto, rounded: Collection[str]) -> set[str]:
    """The scales that dequantise any of the `rounded` tensors."""
    nodes = (node for node in graph.node if node.op_type == "DequantizeLinear")
    return {node.input[1] for node in nodes if node.input[0] in rounded}


def scales_in(values: Mapping[str, Array], names: Collection[str]) -> set[float]:
    return {abs(float(scale)) for name in names for scale in values[name].flat} - {0}


def quantisation_step(want: Array, scales: Collection[float]) -> float:
    """What one flipped rounding may do to a tensor that depends on it.

    An 8-bit value moves by one, and a dequantised one by its scale. Any other float gets the step
    that it would have if it were itself quantised.
    """
    if not is_float(want.dtype):
        return int(want.dtype.itemsize == 1 and want.dtype != bool)
    values = want[np.isfinite(want)].astype(np.float64)
    grids = [s for s in scales if np.allclose(values / s, np.rint(values / s), rtol=0, atol=1e-3)]
    return max([float(values.max(initial=0) - values.min(initial=0)) / 255, *grids])


class Referee:
    """Computes what a project should give, from its reference/ folder, and judges what it gave."""

    def __init__(self, directory: Path, plan: Plan, tolerance: float | None = None) -> None:
        model, _ = read_model(directory / MODEL)
        plugins = load_plugins(sorted((directory / PLUGINS).glob("*.py")))
        self.plan, self.reference = plan, Reference(model, plugins.references)
        self.tolerance = TOLERANCES[plan.precision] if tolerance is None else tolerance
        self.rounded = after_rounding(model.graph)
        self.scale_names = scale_names(model.graph, self.rounded)
        self.scales: set[float] = set()
        self.state: dict[str, Array] = {}

    def run(
        self, inputs: Mapping[str, Array], dims: Mapping[str, int], keep: Collection[str] = ()
    ) -> dict[str, Array]:
        """The next frame: its inputs with their state, its outputs, and the tensors in `keep`."""
        feeds = dict(inputs)
        for port in self.plan.inputs:
            if port.name not in feeds:
                zeros = np.zeros(shape_at(port.shape, dims), numpy_type(port.dtype))
                state = self.state.get(port.name, zeros)
                feeds[port.name] = state if state.shape == zeros.shape else zeros
        values = feeds | self.reference.run(feeds, {*keep, *self.scale_names})
        self.state = {state.input: values[state.output] for state in self.plan.states}
        self.scales = scales_in(values, self.scale_names)
        return values

    def judge(self, name: str, got: Array, want: Array) -> Comparison:
        step = quantisation_step(want, self.scales) if name in self.rounded else 0
        return compare(got, want, self.tolerance, step)
