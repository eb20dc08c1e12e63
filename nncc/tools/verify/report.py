"""What `verify` found, as data, JSON and JUnit XML."""

import re
from dataclasses import asdict, dataclass
from typing import Any
from xml.etree import ElementTree

from nncc.errors import MismatchError
from nncc.plan import Launch, Plan


@dataclass(frozen=True)
class Check:
    """One tensor compared, or one fault."""

    stage: str
    case: str
    launch: str | None = None
    tensor: str | None = None
    error: float = 0.0  # as in Comparison
    problem: str | None = None

    @property
    def severity(self) -> tuple[bool, float]:
        return bool(self.problem), self.error


@dataclass(frozen=True)
class Report:
    plan: Plan
    backend: str
    tolerance: float
    checks: tuple[Check, ...]
    with_drift: bool = False  # the tolerances of whole runs came from measured drift

    @property
    def failures(self) -> list[Check]:
        """Those that name a launch come first, in the order that they were found."""
        return sorted((c for c in self.checks if c.problem), key=lambda c: c.launch is None)

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def first_wrong_launch(self) -> Launch | None:
        name = self.failures[0].launch if self.failures else None
        return next((launch for launch in self.plan.all_launches if launch.name == name), None)

    def suspects(self, launch: Launch) -> list[Launch]:
        """The earlier launches of its run whose errors would first show in this one.

        They leave it results that the model has no name for, such as partial sums.
        """
        launches, found = self.plan.launches, [launch]
        for other in reversed(launches[: launches.index(launch)] if launch in launches else ()):
            unchecked = set(other.writes).difference(view.buffer for view in other.results)
            found += [other] * any(not unchecked.isdisjoint(x.arguments) for x in found)
        return found[:0:-1]

    def worst(self) -> dict[str, Check]:
        """The worst check of each launch that has one, by name."""
        ranked = sorted(self.checks, key=lambda check: check.severity)
        return {check.launch: check for check in ranked if check.launch}

    def raise_for_failure(self) -> None:
        if self.failures:
            check, launch = self.failures[0], self.first_wrong_launch
            lines = [f'the first wrong launch is "{launch.name}"'] if launch else []
            lines += [_describe(c) for c in self.failures if c is check or c.stage == "weights"]
            lines += [
                f'or the cause is in "{x.name}", whose results only it shows: {", ".join(x.nodes)}'
                for x in (self.suspects(launch) if launch else ())
                if launch and not set(x.nodes).issubset(launch.nodes)
            ]
            raise MismatchError(
                "\n  ".join(lines), node=", ".join(launch.nodes) if launch else None
            )

    def to_json(self) -> dict[str, Any]:
        launch, worst = self.first_wrong_launch, self.worst()
        return {
            "name": self.plan.name,
            "layout_hash": self.plan.layout_hash,
            "backend": self.backend,
            "tolerance": self.tolerance,
            "with_drift": self.with_drift,
            "passed": self.passed,
            "first_wrong_launch": launch and {**asdict(self.failures[0]), "nodes": launch.nodes},
            "launches": {k: {"error": c.error, "passed": not c.problem} for k, c in worst.items()},
            "checks": [asdict(check) for check in self.checks],
        }

    def to_junit(self) -> str:
        counts = {"tests": str(len(self.checks)), "failures": str(len(self.failures))}
        suite = ElementTree.Element("testsuite", counts, name=self.plan.name)
        for check in self.checks:
            name = ": ".join(filter(None, (check.case, check.launch, check.tensor)))
            group = f"{self.plan.name}.{check.stage}"
            case = ElementTree.SubElement(suite, "testcase", classname=group, name=name)
            if check.problem:
                ElementTree.SubElement(case, "failure", message=_describe(check))
        ElementTree.indent(suite)
        # XML cannot hold most control characters, even escaped.
        text = ElementTree.tostring(suite, encoding="unicode")
        return re.sub("[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]", "\ufffd", text) + "\n"


def _describe(check: Check) -> str:
    tensor = f', tensor "{check.tensor}"' if check.tensor else ""
    return f"{check.case} ({check.stage}){tensor}: {check.problem}"
