"""Starts from what --precision asks for, and raises layers until the error is within its bound.

First int8 layers go to fp16, judged by the quantised model alone. Then the model is compiled, and
what its plan rounds goes to fp32: for its range, and then for accuracy.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from onnx import ModelProto

from nncc.base.options import Options, Raised
from nncc.base.progress import Progress, silent
from nncc.check.accuracy.bounds import default_bound
from nncc.check.accuracy.evaluations import Baseline, Simulation
from nncc.check.accuracy.measure import SHARE, percent
from nncc.check.compare import FLOAT16_MAX
from nncc.check.peaks import Peaks
from nncc.check.reference import Reference
from nncc.check.rounding import FORMATS, Roundings
from nncc.check.trace import Arrays
from nncc.compiler.link import Compiled
from nncc.compiler.onnx.loader import to_model
from nncc.compiler.onnx.registry import load_plugins
from nncc.compiler.pipeline import Watcher, compile_model
from nncc.data.cases import Cases
from nncc.errors import NnccError
from nncc.plan import Plan
from nncc.precision import floats
from nncc.precision.data import Data, calibration_data, golden_data
from nncc.precision.int8 import blocks
from nncc.precision.int8.choice import needs_calibration, quantise, quantises_activations, surveyed
from nncc.precision.ranking import fewest

# The search aims at this share of the bound, since a device rounds a little otherwise than the
# simulation, and other data errs a little otherwise than the user's.
AIM = 0.95
_INT8_AIMS = AIM, AIM / 2, AIM / 8
_NOISE = "seeded noise"
_REBUILD = "run `nncc build` with these weights, and ship the code too"


class _BeyondBound(NnccError):
    """No layer is left to raise to fp32."""


@dataclass(frozen=True)
class Planned:
    model: ModelProto  # what the project computes: the model as given, or its QDQ model
    options: Options  # with what was raised
    compiled: Compiled
    notes: tuple[str, ...]
    measured: tuple[str, ...] = ()  # its error on each set of data, in words

    @property
    def plan(self) -> Plan:
        return self.compiled.plan


@dataclass(frozen=True)
class _Verdict:
    data: Data
    output: str  # the worst
    error: float

    def __str__(self) -> str:
        share = f" in {SHARE:.0%} of {self.data.samples} samples" * (self.data.samples > 1)
        return f'on {self.data.title}, "{self.output}" is off by up to {percent(self.error)}{share}'


def compile_as_recorded(
    model: ModelProto, options: Options, watch: Watcher | None = None
) -> Planned:
    """With no search. A plan that is float32 throughout needs no bound, unless it is given one."""
    graph = to_model(model, options)
    compiled = compile_model(graph, options, watch=watch)
    plan = compiled.plan
    bound = options.max_error or (None if plan.precision == "fp32" else default_bound(plan, model))
    compiled = replace(compiled, plan=replace(plan, max_error=bound))
    return Planned(model, options, compiled, (*graph.notes, *compiled.program.notes))


@dataclass
class Search:
    """For shipped code, `options` has what was raised, and nothing more may be."""

    given: ModelProto
    options: Options
    golden: Cases
    progress: Progress = silent
    watch: Watcher | None = None
    shipped: bool = False
    _data: list[Data] = field(default_factory=list)

    def planned(self) -> Planned:
        """If a plan misses the bound that its int8 layers met in their trials, they aim lower."""
        retries = needs_calibration(self.given, self.options) and not self.shipped
        *higher, lowest = _INT8_AIMS if retries else (AIM,)
        for share in higher:
            with suppress(_BeyondBound):
                return self.within_bound(self.compiled(share))
        return self.within_bound(self.compiled(lowest))

    def compiled(self, share: float = AIM) -> Planned:
        """With its int8 layers chosen for this share of the bound."""
        model, options = self.given, self.options
        if needs_calibration(model, options):
            plan, reducible = surveyed(model, options)
            self._data.clear()  # calibration must see every run evaluated
            self._read(plan)
            bound = options.max_error or default_bound(plan, model)
            aim = None if self.shipped else share * bound
            model, options = quantise(self._data, options, reducible, aim)
        self.progress("compiling", 0, 0)
        planned = compile_as_recorded(model, options, self.watch)
        if self._is_settled(planned.plan) and (options.calibrate or options.keep_fp16):
            note = "the model is quantised already, so --calibrate and --keep-fp16 have no effect"
            planned = replace(planned, notes=(*planned.notes, note))
        return planned

    def within_bound(self, planned: Planned) -> Planned:
        bound = planned.plan.max_error
        if bound and not self._data:
            self._read(planned.plan)
        while bound and self._data:
            verdicts, more = self._measure(planned)
            worst = max(verdicts, key=lambda verdict: verdict.error)
            # In int8, the margin below the bound is there for what fp16 adds.
            aim = bound if planned.model is not self.given else AIM * bound
            if not more and not self.shipped and worst.error > aim:
                more = blocks.to_raise(planned.plan, worst.data, aim, worst.error)
                more = more or self._for_accuracy(planned, worst, bound)
            if not more and worst.error > bound:
                raise self._beyond(planned, worst, bound)
            if not more:
                return replace(planned, measured=tuple(map(str, verdicts)))
            planned = self._raising(planned, more)
        return planned

    def within_range(
        self, planned: Planned, noise: Sequence[Arrays], peaks: Mapping[str, float]
    ) -> Planned:
        """Noise cannot prove accuracy. So it raises only what it shows to fail.

        That is what leaves fp16's range, and the bytes that no data has vouched for.
        """

        def verdict_on(simulation: Simulation, task: str) -> _Verdict:
            baseline = Baseline(self.reference, plan)
            data = golden_data(plan, baseline, Cases.holding(noise), self.progress)
            return _Verdict(
                data := replace(data, title=_NOISE), *data.measure(simulation, task).worst()
            )

        plan, bound = planned.plan, planned.plan.max_error or 0
        more = self._too_large(planned, peaks, _NOISE)
        if (tiny := floats.too_small(peaks)) and not self._data and not more:
            roundings = Roundings(dict.fromkeys(tiny, FORMATS["float16"]), {})
            simulation = Simulation(self.reference, roundings, plan.carried)
            if verdict_on(simulation, "checking ranges").error > bound:
                reason = f"values fall below fp16's range on {_NOISE}"
                more = self._fresh(planned, (Raised(name, "fp32", reason) for name in tiny))
        if not (more or self._data or self.shipped) and Roundings.of(plan).blocks:
            verdict = verdict_on(self._simulation(planned), "measuring the error")
            if verdict.error > AIM * bound:
                more = blocks.to_raise(plan, verdict.data, AIM * bound, verdict.error)
        return self._raising(planned, more) if more else planned

    @cached_property
    def reference(self) -> Reference:
        return Reference(self.given, load_plugins(self.options.plugins).references)

    def _is_settled(self, plan: Plan) -> bool:
        """Whether the model itself has chosen all the activations that are bytes."""
        return quantises_activations(self.given) and not Roundings.of(plan).blocks

    def _read(self, plan: Plan) -> None:
        baseline, path = Baseline(self.reference, plan), self.options.calibrate
        if path and not self._is_settled(plan):
            images = self.options.images
            self._data.append(calibration_data(plan, baseline, path, images, self.progress))
        if self.golden:
            self._data.append(golden_data(plan, baseline, self.golden, self.progress))

    def _measure(self, planned: Planned) -> tuple[list[_Verdict], list[Raised]]:
        """With what must be raised for its range."""
        verdicts, more = [], []
        for data in self._data:
            peaks = Peaks(Roundings.of(planned.plan))
            simulation = replace(self._simulation(planned), peaks=peaks)
            errors = data.measure(simulation, "measuring the error")
            verdicts.append(_Verdict(data, *errors.worst()))
            more += self._too_large(planned, peaks.found, data.title)
        return verdicts, more

    def _simulation(self, planned: Planned) -> Simulation:
        reference = Reference(planned.model, self.reference.extra_ops)
        return Simulation(reference, Roundings.of(planned.plan), planned.plan.carried)

    def _for_accuracy(self, planned: Planned, worst: _Verdict, bound: float) -> list[Raised]:
        reason = f'rounding would take "{worst.output}" beyond --max-error'
        raised = partial(Raised, to="fp32", reason=reason)
        done = {x.name for x in planned.options.raised if x.to == "fp32"}
        candidates = [x for x in floats.candidates(planned.plan, worst.data) if x.item not in done]

        def error_with(names: list[str]) -> float:
            simulation = self._simulation(self._raising(planned, map(raised, names)))
            return worst.data.trial(simulation, f"trying {len(names)} layers in fp32", AIM * bound)

        return [*map(raised, fewest(candidates, error_with, AIM * bound, worst.error))]

    def _too_large(self, planned: Planned, peaks: Mapping[str, float], title: str) -> list[Raised]:
        """An output keeps the model's own type, and overflows as the model says."""
        ports = {port.name for port in planned.plan.outputs if port.dtype != "float32"}
        peaks = {name: peak for name, peak in peaks.items() if name not in ports}
        more = self._fresh(planned, floats.too_large(peaks, title))
        for name, peak in peaks.items():
            if peak > FLOAT16_MAX and all(x.name != name for x in more):
                raise NnccError(
                    f'on {title}, "{name}" reaches {peak:.3g}, which is past fp16\'s range',
                    node=_node_at(planned.plan, name),
                    hint=_REBUILD if self.shipped else "build with --precision fp32",
                )
        return more

    def _fresh(self, planned: Planned, wanted: Iterable[Raised]) -> list[Raised]:
        done = {x.name for x in planned.options.raised if x.to == "fp32"}
        return [] if self.shipped else [x for x in wanted if x.name not in done]

    def _raising(self, planned: Planned, more: Iterable[Raised]) -> Planned:
        options = replace(planned.options, raised=(*planned.options.raised, *more))
        self.progress("compiling", 0, 0)
        again = compile_as_recorded(planned.model, options, self.watch)
        return replace(again, measured=planned.measured)

    def _beyond(self, planned: Planned, worst: _Verdict, bound: float) -> NnccError:
        problem = f"{worst}, and --max-error is {bound:g}"
        if self.shipped:
            problem = f"with the precisions of the shipped code, {problem}"
            return NnccError(problem, hint=_REBUILD)
        return _BeyondBound(
            f"even with every layer in fp32, {problem}",
            node=floats.most_sensitive(worst.data),
            hint="that node's rounding matters most. Allow a larger --max-error",
        )


def _node_at(plan: Plan, name: str) -> str | None:
    """The last node of the launch that stores the tensor, or the node itself."""
    for launch in plan.launches:
        if name in launch.nodes or any(view.name == name for view in launch.results):
            return name if name in launch.nodes else launch.nodes[-1]
    return None
