"""Evaluates the model as given and as planned, run after run, and compares them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import NodeProto

from nncc.base import protos
from nncc.base.dtypes import Array, is_float
from nncc.check.accuracy.judged import Judged
from nncc.check.accuracy.measure import Target
from nncc.check.accuracy.parts import Origins
from nncc.check.drift import next_state
from nncc.check.peaks import Peaks
from nncc.check.reference import Evaluate, Reference, Tracer
from nncc.check.reference.nodes import in_place_of, stored, unpacked, wide
from nncc.check.rounding import FUNCTION, FloatFormat, Roundings, is_real, is_sum, multiplied
from nncc.check.trace import Arrays
from nncc.plan import Plan
from nncc.plan.runs import Run


@dataclass(frozen=True)
class Exact:
    """What the model as given computes in one run."""

    run: Run
    feeds: Arrays  # with the state that the run starts from
    outputs: Arrays
    judged: Judged
    targets: Mapping[str, Target]
    held: Mapping[str, Any]

    def errors(self, values: Arrays) -> dict[str, Array]:
        """Of each sample, by output. `values` has the judged tensors of another evaluation."""
        own = {
            name: target.errors(values[name]) if name in values else np.full(target.rows, np.inf)
            for name, target in self.targets.items()
        }
        none = np.zeros(self.run.rows)
        return {
            output: np.max([none, *(own[x] for x in names if x in own)], 0)[: self.run.samples]
            for output, names in self.judged.tensors.items()
        }


class Baseline:
    """The model as given. State passes from each run to the next, unless that one sets it."""

    def __init__(self, reference: Reference, plan: Plan) -> None:
        self.reference, self.states = reference, plan.carried
        names = protos.output_names(reference.model.graph)
        self.outputs = tuple([x for x in names if x not in plan.carried.values()] or names)
        self._judged: Judged | None = None

    def evaluate(self, run: Run, before: Exact | None, observer: Tracer | None = None) -> Exact:
        state = next_state(self.states, before.feeds, before.outputs) if before else {}
        feeds = {**state, **run.inputs}
        self._judged = judged = self._judged or self._judging(feeds)
        origins = Origins.for_tensors(self.reference.model.graph, judged.names)
        recorder = _Recorder(judged.names | judged.held, origins, observer or Tracer())
        outputs = self.reference.trace(feeds, recorder)
        targets = {
            name: Target(_real(value), run.rows, origins.numbers.get(name))
            for name, value in recorder.values.items()
            if name in judged.names
        }
        held = {name: value for name, value in recorder.values.items() if name in judged.held}
        return Exact(run, feeds, outputs, judged, targets, held)

    def _judging(self, feeds: Arrays) -> Judged:
        """Models need not declare their types, so an evaluation shows them."""
        self.reference.trace(feeds, types := _Types())
        return Judged(self.reference.model, self.outputs, frozenset(types.floats))


@dataclass
class Simulation:
    """The planned model, rounded wherever its plan rounds. It carries a state of its own."""

    reference: Reference
    roundings: Roundings
    states: Mapping[str, str]
    peaks: Peaks | None = None  # collects the magnitudes that fp16 must hold
    _state: Arrays = field(default_factory=dict)

    def evaluate(self, exact: Exact) -> dict[str, Array]:
        """The judged tensors."""
        feeds = {**self._state, **exact.run.inputs}
        rounder = _Rounder(self.roundings, self.peaks, exact)
        self._state = next_state(self.states, feeds, self.reference.trace(feeds, rounder))
        return rounder.values


@dataclass(frozen=True)
class _Types(Tracer):
    floats: set[str] = field(default_factory=set)

    def tensor(self, name: str, value: Any) -> Any:
        self.floats.update([name] if hasattr(value, "dtype") and is_float(value.dtype) else [])
        return value


@dataclass(frozen=True)
class _Recorder(Tracer):
    names: Collection[str]
    origins: Origins
    observer: Tracer
    values: dict[str, Any] = field(default_factory=dict)

    def node(
        self, node: NodeProto, origin: NodeProto, inputs: Sequence[Any], evaluate: Evaluate
    ) -> Sequence[Any]:
        results = evaluate(inputs)
        if node is origin:
            self.origins.follow(node, inputs, results, evaluate)
        return results

    def tensor(self, name: str, value: Any) -> Any:
        if name in self.names:
            self.values[name] = unpacked(value)
        return self.observer.tensor(name, value)


@dataclass(frozen=True)
class _Rounder(Tracer):
    """It does not imitate an overflow, which would hide the peaks of the later tensors."""

    plan: Roundings
    peaks: Peaks | None
    exact: Exact
    values: dict[str, Array] = field(default_factory=dict)

    def node(
        self, node: NodeProto, origin: NodeProto, inputs: Sequence[Any], evaluate: Evaluate
    ) -> Sequence[Any]:
        digits, call = self.plan.of_node(node, origin), protos.describe(origin)
        operands = self.plan.in_blocks(node, inputs)
        for n in multiplied(node, inputs) if digits and call in self.plan.operands else ():
            operands[n] = _rounded(operands[n], digits)
        results = evaluate(operands)
        if self.peaks:
            self.peaks.node(node, origin, inputs, results)
        if digits and call in self.plan.results and node is origin:
            return [_rounded(x, digits) for x in results]
        if not digits and is_sum(node):  # float32 itself errs
            return [_rounded(x, FUNCTION) for x in results]
        return results

    def tensor(self, name: str, value: Any) -> Any:
        if self.peaks:
            self.peaks.tensor(name, value)
        if digits := self.plan.tensors.get(name):
            value = _rounded(unpacked(value), digits)
        if name in self.exact.targets:
            self.values[name] = _real(value)
        return self.exact.held.get(name, value)


def _rounded(value: Any, digits: FloatFormat | None) -> Any:
    return in_place_of(value, digits.round(wide(value))) if digits and is_real(value) else value


def _real(value: Any) -> Array:
    """In the type that the model gives it, and then widened."""
    return np.asarray(wide(stored(value)))
