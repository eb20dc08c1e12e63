"""An ONNX graph as plain Python values, so that protobuf stays in the loader."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nncc.base.dtypes import Array
from nncc.compiler.ir.node import Node
from nncc.plan import Dimension, LossTerm


@dataclass(frozen=True)
class Reference:
    """In a function's body, an attribute that takes its value from the call."""

    name: str


@dataclass(frozen=True, eq=False)
class Graph:
    """A model's graph, a branch or loop body, or a function. Its nodes are in running order."""

    inputs: tuple[str, ...]  # without the weights
    outputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    constants: Mapping[str, Array] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of a function's attributes


@dataclass(frozen=True)
class Formula:
    """A size that follows from others."""

    operator: str  # + - * or //
    left: Size
    right: Size


Size = int | Dimension | Formula


def replaced(size: Size, others: Mapping[Size, Size]) -> Size:
    if isinstance(size, Formula):
        return Formula(size.operator, replaced(size.left, others), replaced(size.right, others))
    return others.get(size, size)


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[Size, ...]
    pitched: bool = False  # an image [batch, height, width, channels] whose rows may be padded
    value: Dimension | None = None  # set if the input is one integer that the host passes by value


@dataclass(frozen=True)
class Training:
    weights: Mapping[str, tuple[str, ...]]  # constants' names, each with the nodes that read it
    terms: tuple[LossTerm, ...]  # as the user asked for them
    # Builds the loss's graph, whose inputs are the targets, once lowering has resolved the terms.
    loss: Callable[[Sequence[LossTerm]], Graph]


@dataclass(frozen=True)
class Model:
    graph: Graph
    inputs: tuple[Input, ...]
    functions: Mapping[tuple[str, str], Graph]  # the model's own, by domain and operator
    notes: tuple[str, ...] = ()  # for the user, on how the model was read
    states: Mapping[str, str] = field(default_factory=dict)  # each output, and the input it feeds
    training: Training | None = None
    capacities: Mapping[str, int] = field(default_factory=dict)  # by the names of tensors
    kept: tuple[str, ...] = ()  # the patterns of --keep-fp32

    def resized(self, others: Mapping[Size, Size]) -> Model:
        inputs = (
            replace(x, shape=tuple(replaced(n, others) for n in x.shape)) for x in self.inputs
        )
        return replace(self, inputs=tuple(inputs))
