"""The layers that can run in int8, with their weights."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnx import NodeProto

from nncc.base.dtypes import FLOAT16, FLOAT32, Array
from nncc.base.protos import describe, reads, weight_names
from nncc.check.decisions import attribute
from nncc.check.reference import Reference
from nncc.check.trace import Arrays, fixed_names

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
SHALLOW = 8  # A product this deep has nothing to gain.


@dataclass(frozen=True, eq=False)
class Layer:
    node: NodeProto
    weights: Array  # in float32, as the node reads them
    stored: str  # their tensor in the model
    order: tuple[int, ...] | None  # the Transpose that lies between the two
    shared: bool  # other nodes read that tensor too

    @property
    def input(self) -> str:
        return str(self.node.input[0])

    @property
    def output(self) -> str:
        return str(self.node.output[0])

    @property
    def convolves(self) -> bool:
        return "Conv" in self.node.op_type

    @property
    def pads(self) -> bool:
        """Whether some of its outputs meet fewer inputs than others."""
        same = attribute(self.node, "auto_pad", b"").startswith(b"SAME")
        windows = math.prod(self.weights.shape[2:]) > 1
        padded = any(attribute(self.node, "pads", [])) or (same and windows)
        return padded or self.node.op_type == "ConvTranspose"

    @property
    def input_axis(self) -> int:
        """That of the channels."""
        return 1 if self.convolves else -2 if attribute(self.node, "transA", 0) else -1

    @property
    def output_axis(self) -> int:
        return 1 if self.convolves else -1

    @cached_property
    def filter_axis(self) -> int:
        """The axis of the weights along which they have a scale each."""
        if self.node.op_type == "Conv" or attribute(self.node, "transB", 0):
            return 0
        return 1 if self.convolves else self.weights.ndim - 1

    @property
    def groups(self) -> int:
        return int(attribute(self.node, "group", 1))

    @cached_property
    def blocks(self) -> Array:
        """The largest weight by group, filter and input channel."""
        return np.asarray(np.abs(self.by_channel(self.weights)).max(3))

    @property
    def taps(self) -> float:
        """How many values of each input channel go into one output."""
        if self.node.op_type == "ConvTranspose":
            return math.prod(self.weights.shape[2:]) / math.prod(
                attribute(self.node, "strides", [])
            )
        return math.prod(self.weights.shape[2:]) if self.convolves else 1

    def along_channels(self, factors: Array) -> Array:
        """A factor for each input channel, in a shape that broadcasts to the weights."""
        shape = self.weights.shape
        if self.node.op_type == "Conv":
            rows = factors.reshape(self.groups, -1).repeat(shape[0] // self.groups, 0)
            return rows.reshape(*rows.shape, *[1] * (len(shape) - 2))
        later = len(shape) - 1 if self.convolves else int(self.filter_axis > 0)
        return factors.reshape(-1, *[1] * later)

    def response(self, weights: Array, channels: Array) -> Array:
        """What these weights give, away from the edges, for an input of one value a channel."""
        if self.convolves:
            products = self.by_channel(weights).mean(3) * channels.reshape(self.groups, 1, -1)
            return np.asarray(self.taps * products.sum(2)).reshape(-1, *[1] * (weights.ndim - 2))
        matrices = weights if self.filter_axis else weights.T
        sums = attribute(self.node, "alpha", 1) * (channels[None] @ matrices)
        return np.asarray(sums[0] if weights.ndim == 2 else sums)

    def by_channel(self, weights: Array) -> Array:
        """By group, filter, input channel and tap."""
        if not self.convolves:
            matrices = weights if self.filter_axis else weights.T
            return matrices.reshape(1, -1, *matrices.shape[-2:]).transpose(0, 3, 2, 1)
        blocks = weights.reshape(self.groups, len(weights) // self.groups, weights.shape[1], -1)
        return blocks if self.node.op_type == "Conv" else blocks.swapaxes(1, 2)


def weighted_products(reference: Reference) -> list[NodeProto]:
    """Those that multiply an activation by weights."""
    fixed = fixed_names(reference.model)
    products = (node for node in reference.model.graph.node if node.op_type in PRODUCTS)
    weights = set(weight_names(reference.model.graph))
    for node in reference.model.graph.node:  # What follows from a shape may change with it.
        weights.update(node.output if weights.issuperset(reads(node)) else ())
    return [x for x in products if x.input[1] in weights and x.input[0] not in fixed]


def layers_of(reference: Reference, reducible: Collection[str], feeds: Arrays) -> Iterator[Layer]:
    """Of the `reducible` nodes, those that are deep enough. `feeds` are any valid inputs."""
    graph = reference.model.graph
    products = [node for node in weighted_products(reference) if describe(node) in reducible]
    values = reference.run(feeds, keep=[node.input[1] for node in products])
    producers = {name: node for node in graph.node for name in node.output}
    readers = Counter(name for node in graph.node for name in reads(node))
    for node in products:
        weights, stored, order = values[node.input[1]], node.input[1], None
        if weights.ndim < 2 or weights.dtype not in (FLOAT16, FLOAT32):
            continue
        if weights.size == max(weights.shape) and _is_softmax(node.input[0], producers):
            continue  # An expectation fuses with its softmax, where rounding would only add work.
        if (source := producers.get(stored)) and source.op_type == "Transpose":
            order = tuple(attribute(source, "perm", range(weights.ndim)[::-1]))
            stored = source.input[0]  # so that a tied embedding stays one tensor
        shared = readers[stored] > 1 or readers[node.input[1]] > 1
        layer = Layer(node, weights.astype(FLOAT32, copy=False), stored, order, shared)
        if weights.size > SHALLOW * weights.shape[layer.filter_axis] and np.isfinite(weights).all():
            yield layer


def _is_softmax(name: str, producers: Mapping[str, NodeProto]) -> bool:
    node = producers.get(name)
    if node and node.op_type in ("Transpose", "Reshape"):
        return _is_softmax(node.input[0], producers)
    return node is not None and node.op_type == "Softmax"
