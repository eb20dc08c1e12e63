"""The tape of reverse-mode differentiation.

Its sums and comparisons are shown to a tracer as nodes, so that the tracer rounds them and breaks
their ties as it does for the model's own nodes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import NodeProto

from nncc.base.protos import name_of
from nncc.check.decisions import KINK
from nncc.check.reference import Evaluate, Tracer
from nncc.check.reference.registry import Array

# From the gradients of a step's results to those of its operands. None stands for zeros.
Pull = Callable[[Sequence[Array]], Sequence[Array]]


@dataclass(eq=False)
class Slot:
    """Accumulates the gradient of one value."""

    gradient: Array = None


@dataclass(frozen=True)
class Step:
    operands: Sequence[Slot | None]
    results: Sequence[Slot | None]
    pull: Pull
    origin: NodeProto


@dataclass
class Tape:
    tracer: Tracer
    origin: NodeProto = field(default_factory=NodeProto)  # the model's node that is at work
    steps: list[Step] = field(default_factory=list)
    rough: bool = False  # where an operator has no formula, the size of its gradient is enough

    def record(
        self, operands: Sequence[Slot | None], results: Sequence[Slot | None], pull: Pull
    ) -> None:
        self.steps.append(Step(operands, results, pull, self.origin))

    def sweep(self) -> None:
        """Each step is forgotten once it is done, and with it the values that it kept."""
        while self.steps:
            step = self.steps.pop()
            gradients = [slot and slot.gradient for slot in step.results]
            if all(gradient is None for gradient in gradients):
                continue
            self.origin = step.origin
            for slot, part in zip(step.operands, step.pull(gradients), strict=False):
                if slot and part is not None:
                    slot.gradient = part if slot.gradient is None else self.add(slot.gradient, part)

    def add(self, a: Array, b: Array) -> Array:
        """The sum is rounded, since terms that cancel leave their rounding errors behind."""
        return self.rounded(lambda terms: [np.asarray(terms[0] + terms[1])], [a, b], 1)[0]

    def rounded(self, evaluate: Evaluate, operands: Sequence[Any], results: int) -> Sequence[Any]:
        """Gives a result the rounding error of a long sum."""
        node = NodeProto(op_type="Sum", output=[""] * results)
        return self.tracer.node(node, self.origin, operands, evaluate)

    def decide(self, comparison: str, a: Array, b: Array, *, strict: bool = False) -> Array:
        """A near-tie may fall either way, and unless it is `strict`, so may an exact one."""
        compare = {"Greater": np.greater, "Equal": np.equal}[comparison]
        node = NodeProto(op_type=comparison, domain="" if strict else KINK)
        node.output.append(f"{name_of(self.origin)} choice")
        operands = [np.asarray(x, np.result_type(a, b)) for x in (a, b)]
        return self.tracer.node(node, self.origin, operands, lambda x: [compare(*x)])[0]
