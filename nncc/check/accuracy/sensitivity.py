"""How much an error in each tensor matters to the outputs, from one backward sweep for them all.

The sweep starts from random signs, weighted as the error weighs each judged element. The mean
square of an element's gradient, times that of an independent error in it, is then the amount by
which this error raises the squared errors of the outputs.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from onnx import NodeProto

from nncc.base.dtypes import Array
from nncc.check.accuracy.evaluations import Exact
from nncc.check.backward.model import Recorder
from nncc.check.backward.tape import Tape
from nncc.check.backward.variable import Variable, has_gradient, recorded
from nncc.check.reference import Evaluate, Reference, Tracer
from nncc.check.reference.nodes import unpacked, wide


class Operand(NamedTuple):
    """A tensor as one node reads it. The node is known by its first output."""

    result: str
    position: int

    @classmethod
    def of(cls, node: NodeProto, name: str) -> Self:
        return cls(node.output[0], [*node.input].index(name))


Place = str | Operand  # A tensor's name stands for all its readers.
Observer = Callable[[Place, Array, Array], None]  # of the values there, and their squared gradients


def sweep(
    reference: Reference, exact: Exact, places: Collection[Place], seed: int, observe: Observer
) -> None:
    """Where no gradient can be had, a tensor's own relative error stands for its effect."""
    random, tape = np.random.RandomState(seed), Tape(Tracer(), rough=True)
    recorder = _Watcher(tape, (), places=places, judged=exact.targets.keys())
    reference.trace(exact.feeds, recorder)
    for name, target in exact.targets.items():
        if (x := recorder.variables.get(name)) is not None:
            signs = 2 * random.randint(2, size=x.shape) - 1
            x.slot.gradient = np.asarray(target.weights() * signs, wide(x.value).dtype)
    with suppress(Exception), np.errstate(all="ignore"):  # NumPy, onnx and plugins raise their own
        tape.sweep()
    for place, x in recorder.variables.items():
        if place in places:
            values = np.nan_to_num(wide(x.value), posinf=0, neginf=0)
            if x.slot.gradient is None or not np.isfinite(x.slot.gradient).all():
                total = float(np.square(values, dtype=np.float64).sum())
                squares = np.broadcast_to(exact.run.rows / total if total else 0.0, values.shape)
            else:
                squares = np.square(x.slot.gradient, dtype=np.float64)
            observe(place, values, squares)


@dataclass(frozen=True, kw_only=True)
class _Watcher(Recorder):
    places: Collection[Place]
    judged: Collection[str]
    variables: dict[Place, Variable] = field(default_factory=dict)

    def tensor(self, name: str, value: Any) -> Any:
        watched = name in self.places or (name in self.judged and isinstance(value, Variable))
        return self._watch(name, unpacked(value)) if watched else value

    def node(
        self, node: NodeProto, origin: NodeProto, inputs: Sequence[Any], evaluate: Evaluate
    ) -> Sequence[Any]:
        operands = list(inputs)
        for place in (Operand(node.output[0], n) for n in range(len(inputs)) if node is origin):
            if place in self.places:
                operands[place.position] = self._watch(place, inputs[place.position])
        return super().node(node, origin, operands, evaluate)

    def _watch(self, place: Place, value: Any) -> Any:
        if isinstance(value, Variable):
            self.variables[place] = recorded([value], value.value, list)
        elif has_gradient(value):
            self.variables[place] = Variable(self.tape, value)
        return self.variables.get(place, value)
