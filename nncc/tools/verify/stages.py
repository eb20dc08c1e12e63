"""Runs cases on a device a launch at a time, and judges what each launch stores."""

import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from nncc.backends.device import (
    Device,
    Dims,
    buffer_of,
    fault_of,
    read_ports,
    read_view,
    with_counts,
    write_caches,
    write_inputs,
)
from nncc.base.dtypes import Array
from nncc.check.compare import Comparison, Expected, saturated
from nncc.errors import MismatchError, NnccError
from nncc.plan import Launch, Plan, Port, View
from nncc.plan.arrays import Bound, is_taken, shape_at
from nncc.plan.sizes import identifiers
from nncc.project.golden.checker import Checker, ExpectedResult
from nncc.project.golden.coverage import Coverage
from nncc.project.golden.forcing import is_writable
from nncc.tools import Progress
from nncc.tools.verify.report import Check


@dataclass(frozen=True)
class Case:
    name: str
    inputs: Bound
    golden: dict[str, Array]  # the outputs that its file holds
    targets: dict[str, Array] = field(default_factory=dict)  # the targets that its file holds
    outputs: dict[str, Expected] = field(default_factory=dict)  # of a whole run, by the reference
    state: dict[str, Array] = field(default_factory=dict)  # at the start of this frame
    forced: dict[str, Expected] = field(default_factory=dict)  # tensors that feed selections
    after_forced: set[str] = field(default_factory=set)  # the outputs that depend on those
    found: dict[str, Array] = field(default_factory=dict)  # what the device gave in a whole run

    @property
    def starts_afresh(self) -> bool:
        return not any(map(np.any, self.state.values()))


def launch_by_launch(
    stage: str,
    device: Device,
    checker: Checker,
    cases: list[Case],
    progress: Progress,
    coverage: Coverage | None = None,
) -> Iterator[Check]:
    """Compare what each launch stores. This also gives the cases their state and outputs."""
    plan, alive = checker.plan, True
    for case in cases:
        arrays, dims, _ = case.inputs
        result = checker.frame(checker.completed(arrays, dims), None, dims)
        case.state.update({name: result.trace.feeds[name] for name in plan.carried})
        case.outputs.update({port.name: result.of_run(port.name) for port in checker.outputs})
        case.forced.update({name: result.of_run(name) for name in result.forced})
        case.after_forced.update(result.after_forced & case.outputs.keys())
        if coverage:
            inner = ((x, result.of_run(x)) for x in result.dataflow.views if x in result.drifts)
            coverage.add(case.outputs, inner)
        if alive:
            alive = yield from launches(stage, case.name, device, result, dims, progress)


def launches(
    stage: str,
    case: str,
    device: Device,
    result: ExpectedResult,
    dims: Dims,
    progress: Progress,
    entry: str = "run",
) -> Generator[Check, None, bool]:
    """Checks one case launch by launch. Returns False if the device has crashed."""
    plan = result.checker.plan
    device.poison()
    write_inputs(device, plan, result.trace.feeds)
    write_caches(device, plan, result.trace.feeds, dims)
    for index, launch in (x for x in enumerate(plan.launches) if is_taken(x[1], dims)):
        progress(f"{case}: {stage}", index, len(plan.launches))
        check = partial(Check, stage, case, launch.name)
        unfinished = _unfinished(device, result, launch, dims) if entry == "run" else {}
        try:
            device.launch(index, dims, entry)
        except MismatchError as error:
            yield check(error=np.inf, problem=error.message)
            return False
        # The backward pass may overflow: the solver then lowers the loss scale.
        if (fault := fault_of(device, plan)) and entry == "run":
            yield check(error=np.inf, problem=fault_text(fault))
        verdicts = _judge_launch(device, result, launch, dims)
        for name, verdict in (*verdicts.items(), *_judge_parts(device, result, unfinished, dims)):
            yield check(name, verdict.error, verdict.problem)
    return True


def fault_text(fault: NnccError) -> str:
    return f"{fault.node}: {fault.message}" + (f" ({fault.hint})" if fault.hint else "")


def _unfinished(
    device: Device, result: ExpectedResult, launch: Launch, dims: Dims
) -> dict[View, Array]:
    """The tensors that it may write a part of and a later launch completes, as they are now."""
    plan, later = result.checker.plan, result.launches[result.launches.index(launch) + 1 :]
    views = [view for x in later for view in x.results]
    views += (
        _view_of(x, dims)
        for x in result.checker.outputs
        if _is_sized(x, dims) and any(x.identifier in y.writes for y in later)
    )
    own = (x for x in views if x.buffer in launch.writes and is_writable(plan, x))
    known = (
        x
        for x in own
        if x.name in result.trace.values
        and identifiers(*x.shape, *x.strides, x.start) <= dims.keys()
    )
    return {view: read_view(device, plan, view, dims)[0] for view in known}


def _is_sized(port: Port, dims: Dims) -> bool:
    return identifiers(*port.shape) <= dims.keys()


def _view_of(port: Port, dims: Dims) -> View:
    shape = shape_at(port.shape, dims)
    strides = tuple(math.prod(shape[n + 1 :]) for n in range(len(shape)))
    return View(port.name, port.identifier, shape, strides)


def _judge_parts(
    device: Device, result: ExpectedResult, unfinished: dict[View, Array], dims: Dims
) -> Iterator[tuple[str, Comparison]]:
    """Reports the elements that a launch has changed, if they are wrong, and corrects them."""
    plan = result.checker.plan
    for view, before in unfinished.items():
        (got, memory), expected = read_view(device, plan, view, dims), result.of_launch(view.name)
        changed = got.view(f"u{got.itemsize}") != before.view(f"u{got.itemsize}")
        if changed.any() and got.shape == expected.want.shape:
            want = saturated(expected.want, got.dtype)
            if (verdict := expected.judge(np.where(changed, got, want))).problem:
                got[changed] = want[changed]
                device.write(buffer_of(plan, view.buffer), memoryview(memory))
                yield view.name, verdict


def _judge_launch(
    device: Device, result: ExpectedResult, launch: Launch, dims: Dims
) -> dict[str, Comparison]:
    """Checks a launch's results and then corrects them, so that an error does not spread."""
    plan, verdicts = result.checker.plan, {}
    # The reference lacks what lies inside a function, or in a branch that it did not take.
    for view in (view for view in launch.results if view.name in result.trace.values):
        expected = result.of_launch(view.name)
        verdicts[view.name] = judge_and_correct(device, plan, view, dims, expected)
    # An output may be written in parts, so it is checked after the last launch that writes it.
    for port in result.checker.outputs:
        writers = (x for x in reversed(result.launches) if port.identifier in x.writes)
        if port.identifier in launch.writes and next(writers) is launch:
            got = read_ports(device, plan, [port], dims)[port.name]
            verdict = result.of_launch(port.name).judge(got)
            verdicts[port.name] = verdict if verdict.problem else verdicts.get(port.name, verdict)
    return verdicts


def judge_and_correct(
    device: Device, plan: Plan, view: View, dims: Dims, expected: Expected
) -> Comparison:
    """Compares a stored tensor, and then overwrites it with the expected one."""
    got, memory = read_view(device, plan, view, with_counts(device, plan, dims))
    verdict = expected.judge(got)
    if got.shape == expected.want.shape and not expected.undecided:
        got[...] = saturated(expected.want, got.dtype)
        device.write(buffer_of(plan, view.buffer), memoryview(memory))
    return verdict
