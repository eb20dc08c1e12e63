"""The steps of the report, in order of value."""

import math
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu_report.machine import version
from benchmarks.gpu_report.projects import FAMILIES, NETWORKS, Recipe
from benchmarks.gpu_report.runner import ALONE, Step
from benchmarks.incremental import ROOT
from benchmarks.rows import PEERS, ROWS, Row

# In seconds, with room for a Jetson that has nothing prepared.
SHORT, LONG = 120, 240
LARGE = 4  # the weight of a step that may hold a large network: a job is good for a gigabyte
_SLOW_TO_BUILD = "qwen3vl_vision_int8_1", "qwen3vl_decode_fp16_1"  # longer than a step may take
_ROWS = [row for key in ROWS if (row := Row(*key)).name not in _SLOW_TO_BUILD]
_NO_PEER = r"\w+: (this PyTorch cannot use the GPU|.* could not be timed)"
_NOTHING_RAN = r"((?:\d+ (?:skipped|deselected|warnings?),? )+)in .*"


@dataclass(frozen=True)
class Steps:
    prepared: Path  # has `families`, which is small enough to carry, and `networks`
    report: Path
    arch: str
    backend: str = "cuda"

    def compiling(self) -> list[Step]:
        return list(self._checks("prepare", FAMILIES))

    def without_gpu(self) -> list[Step]:
        exports = self._exports(_ROWS)
        steps = [*self.compiling(), *self._checks("prepare", NETWORKS), *exports]
        return [replace(step, limit=math.inf) for step in steps]

    def on_gpu(self) -> list[Step]:
        return [
            *self._checks("cuda", FAMILIES + NETWORKS),
            *self._checks("pycuda", FAMILIES, missing=_missing("pycuda")),
            *self._tests(),
            *self._checks("selftest", FAMILIES),
            # compute-sanitizer is hungry, and has ten ports for all its runs at one time.
            *self._checks("memcheck", FAMILIES, weight=2),
            *self._checks("racecheck", FAMILIES, weight=2),
            *self._checks("bits", FAMILIES + NETWORKS),
            *self._checks("bench", NETWORKS, weight=ALONE),
            *self._peers([row for row in _ROWS if row.batch < 32 and not row.is_workload]),
            *self._peers([row for row in _ROWS if row.is_workload]),
            *self._peers([row for row in _ROWS if row.batch >= 32]),
        ]

    def _checks(self, check: str, recipes: list[Recipe], **settings: object) -> Iterator[Step]:
        for recipe in recipes:
            small = recipe in FAMILIES
            folder = self.prepared / ("families" if small else "networks")
            command = [sys.executable, "-m", "benchmarks.gpu_report.checks", check, recipe.name]
            command += [folder, self.arch, self.backend]
            yield Step(check, recipe.name, command, SHORT if small else LONG, **settings)

    def _tests(self) -> Iterator[Step]:
        """Those in tests/benchmarks are left out, since they do what the other steps do."""
        for path in sorted(ROOT.glob("tests/**/test_*.py")):
            if "needs_gpu" in path.read_text() and path.parent.name != "benchmarks":
                command = [sys.executable, "-m", "pytest", "-q", "--color=no", "-m", "gpu", path]
                yield Step("tests", path.stem, command, LONG, skipped=_NOTHING_RAN)

    def _compare(self, row: Row, *flags: str | Path) -> list[str | Path]:
        script, folder = ROOT / "benchmarks/compare.py", self.prepared / "networks"
        return [sys.executable, script, row.name, "--keep", folder, *flags]

    def _exports(self, rows: Iterable[Row]) -> Iterator[Step]:
        for row in rows:
            command = self._compare(row, "--prepare", self.arch)
            yield Step("export", row.name, command, LONG, LARGE, _missing(*row.needs))

    def _peers(self, rows: list[Row]) -> Iterator[Step]:
        """A step for each peer, so that the slow builds of one keep no other from being timed."""
        useless = "this PyTorch has no CUDA" * version("torch").endswith("+cpu")
        yield from (replace(x, missing=x.missing or useless) for x in self._exports(rows))
        for peer in PEERS:
            for row in rows:
                if row.trains if peer == "TensorRT" else row.is_workload:
                    continue
                # A workload has this one step, so it times nncc even without TensorRT.
                needs = ["tensorrt"] * (peer == "TensorRT" and not row.is_workload)
                missing = _missing(*row.needs, *needs) or useless
                step = Step(peer, row.name, [], LONG, ALONE, missing, _NO_PEER)
                flags = [] if row.is_workload else ["--peer", peer]
                figures = step.log(self.report).with_suffix(".json")
                yield replace(step, command=self._compare(row, *flags, "--json", figures))


def _missing(*modules: str) -> str:
    return next((f"{name} is not installed" for name in modules if not find_spec(name)), "")
