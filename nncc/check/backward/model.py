"""A model's loss and its gradients, as one evaluation that a tracer can watch and perturb."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import NodeProto

from nncc.base import protos
from nncc.check.backward.rules import has_slope, is_integer, passes_quantised, retraced
from nncc.check.backward.tape import Tape
from nncc.check.backward.variable import (
    Variable,
    each,
    leaves,
    recorded,
    variables,
)
from nncc.check.reference import Evaluate, Reference, Tracer
from nncc.check.reference.nodes import Operation, stored, unpacked, wide
from nncc.check.reference.registry import Array
from nncc.errors import NnccError
from nncc.plan import gradient_name


@dataclass(frozen=True)
class Backward(Reference):
    """The model's one output is a loss. The gradients of the `trained` are outputs too.

    A tracer sees the gradient of each tensor that lies between them, after the forward pass.
    """

    trained: Collection[str] = ()  # weights or inputs
    loss_scale: float = 1  # by which all gradients are multiplied

    def trace(self, inputs: Mapping[str, Array], tracer: Tracer) -> dict[str, Array]:
        recorder = Recorder(tape := Tape(tracer), self.trained)
        ((name, loss),) = super().trace(inputs, recorder).items()
        if isinstance(loss, Variable):
            loss.slot.gradient = np.full_like(wide(loss.value), self.loss_scale)
        try:
            with np.errstate(all="ignore"):
                tape.sweep()
        except Exception as error:  # NumPy, onnx and plugins each raise their own kinds
            problem = f"the reference cannot differentiate the model: {error}"
            raise NnccError(problem, node=protos.describe(tape.origin)) from error
        outputs = {name: stored(_value(loss))}
        for name, x in recorder.weights.items():
            gradient = np.zeros_like(wide(x.value)) if x.slot.gradient is None else x.slot.gradient
            outputs[gradient_name(name)] = tracer.tensor(gradient_name(name), np.asarray(gradient))
        return outputs


@dataclass(frozen=True)
class Recorder(Tracer):
    """Keeps variables between the nodes, and hands their values on to the tape's tracer."""

    tape: Tape
    trained: Collection[str]
    weights: dict[str, Variable] = field(default_factory=dict)

    def tensor(self, name: str, value: Any) -> Any:
        tracer = self.tape.tracer
        seen = tracer.tensor(name, each(_value, value))
        if name in self.trained:
            return self.weights.setdefault(name, Variable(self.tape, unpacked(seen)))
        if not isinstance(value, Variable):
            return value if variables(value) else seen
        label = gradient_name(name)
        if is_integer(value.value):
            return recorded([value], seen, list, quantised=True)
        return recorded([value], seen, lambda g: [tracer.tensor(label, np.asarray(g[0]))])

    def node(
        self, node: NodeProto, origin: NodeProto, inputs: Sequence[Any], evaluate: Evaluate
    ) -> Sequence[Any]:
        tape, used = self.tape, each(_value, list(inputs))

        def noting(operands: Sequence[Any]) -> Sequence[Any]:
            used[:] = operands  # as the tracer has rounded or replaced them
            return evaluate(operands)

        tape.origin = origin
        results = tape.tracer.node(node, origin, list(used), noting)
        assert isinstance(evaluate, Operation)
        quantised = evaluate.node.op_type == "QuantizeLinear" and is_integer(results[0])
        if any(is_integer(x.value) for x in variables(inputs)):
            if passes_quantised(evaluate, results[0]):
                quantised = is_integer(results[0])
            else:
                inputs = each(lambda x: _value(x) if is_integer(_value(x)) else x, list(inputs))
        if not variables(inputs) or not has_slope(evaluate):
            return results
        wanted = [isinstance(x, Variable) for x in leaves(inputs)]

        def differentiate(gradients: Sequence[Array]) -> list[Array]:
            own, flags = Tape(tape.tracer, origin, rough=tape.rough), iter(wanted)
            operands = each(lambda x: Variable(own, _real(x)) if next(flags) else wide(x), used)
            again = retraced(evaluate, operands, each(wide, results))
            for result, gradient in zip(leaves(again), gradients, strict=False):
                if isinstance(result, Variable) and gradient is not None:
                    own.record([result.slot], [seed := Variable(own, gradient).slot], list)
                    seed.gradient = gradient
            own.sweep()
            return [_gradient(x) for x in leaves(operands)]

        def pull(gradients: Sequence[Array]) -> Sequence[Array]:
            return tape.rounded(differentiate, gradients, len(wanted))

        return [*recorded(inputs, results, pull, quantised)]


def _value(x: Any) -> Any:
    return x.value if isinstance(x, Variable) else x


def _real(x: Any) -> Array:
    return x.astype(np.float32) if is_integer(x) else wide(x)


def _gradient(x: Any) -> Array:
    if not isinstance(x, Variable) or x.slot.gradient is None:
        return None
    return np.asarray(x.slot.gradient, x.dtype)
