"""Builds an ONNX model with seeded weights, and an example of its inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Graph:
    """`g.Relu(x)` adds a node. An array, a list or a number among its inputs becomes a weight."""

    def __init__(self, dtype: type = np.float32) -> None:
        self.dtype, self.random = dtype, np.random.default_rng(0)
        self.opsets, self.feeds = {"": 20}, dict[str, np.ndarray]()
        self.proto = helper.make_model(onnx.GraphProto(name="workload"), ir_version=9)

    def floats(self, values: object) -> np.ndarray:
        return np.asarray(values, self.dtype)

    def normal(self, *shape: int, scale: float = 1, mean: float = 0) -> np.ndarray:
        values = self.random.standard_normal(shape, np.float32)
        values *= scale
        values += mean
        return self.floats(values)

    def input(self, name: str, example: np.ndarray, shape: Sequence[int | str] = ()) -> str:
        self.feeds[name], kind = example, helper.np_dtype_to_tensor_dtype(example.dtype)
        declared = helper.make_tensor_value_info(name, kind, shape or example.shape)
        self.proto.graph.input.append(declared)
        return name

    def output(self, name: str, source: str) -> None:
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        self.proto.graph.node.append(helper.make_node("Identity", [source], [name]))
        self.proto.graph.output.append(helper.make_tensor_value_info(name, kind, None))

    def name_of(self, given: object) -> str:
        if isinstance(given, str):
            return given
        weights = self.proto.graph.initializer
        array = self.floats(given) if isinstance(given, float) else np.asarray(given)
        weights.append(numpy_helper.from_array(array, f"w{len(weights)}"))
        return weights[-1].name

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        def add(*inputs: object, outputs: int = 1, domain: str = "", **attributes: Any) -> Any:
            nodes, names = self.proto.graph.node, [*map(self.name_of, inputs)]
            results = [f"{operator.lower()}{len(nodes)}_{n}" for n in range(outputs)]
            nodes.append(helper.make_node(operator, names, results, domain=domain, **attributes))
            self.opsets.setdefault(domain, 1)
            return results if outputs > 1 else results[0]

        return add

    def conv(
        self, x: str, channels: int, filters: int, size: int = 3, gain: float = 1, **more: Any
    ) -> str:
        shape = filters, channels // more.get("group", 1), size, size
        weights = self.normal(*shape, scale=(gain / channels / size**2) ** 0.5)
        return self.Conv(x, weights, self.normal(filters, scale=0.1), pads=[size // 2] * 4, **more)

    def silu(self, x: str) -> str:
        return self.Mul(x, self.Sigmoid(x))

    def model(self) -> onnx.ModelProto:
        del self.proto.opset_import[:]
        self.proto.opset_import.extend(helper.make_opsetid(*pair) for pair in self.opsets.items())
        return self.proto
