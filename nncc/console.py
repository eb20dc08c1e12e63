"""How the command line shows results: tables on stdout, and progress on stderr."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import rich.markup
import rich.progress
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from nncc.plan import Plan
from nncc.tools import Progress, silent

if TYPE_CHECKING:
    from nncc.tools.bench import Benchmark
    from nncc.tools.evaluate import Evaluation
    from nncc.tools.inspect import ModelSummary, ProjectSummary
    from nncc.tools.verify import Check, Report

_COLOURS = {"ok": "green", "WRONG": "bold red", "UNSUPPORTED": "bold red"}
_MAX_ITERATIONS = 20


def printable(text: str) -> str:
    """Names come from the model, which must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with > is aligned to the right."""
    columns = [
        Column(h.lstrip(">"), justify="right" if h.startswith(">") else "left", overflow="fold")
        for h in headings
    ]
    grid = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*(Text(printable(str(cell)), _COLOURS.get(str(cell), "")) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(grid)


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """Shown only on a terminal, and gone when the work is done."""
    if not sys.stderr.isatty():
        yield silent
        return
    with rich.progress.Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("compiling", total=None)
        yield lambda doing, done, total: bar.update(
            task, description=rich.markup.escape(doing), completed=done, total=total
        )


def show_verification(report: "Report") -> None:
    def verdict(check: "Check | None") -> tuple[str, str]:
        return (f"{check.error:.1e}", "WRONG" if check.problem else "ok") if check else ("", "-")

    worst = report.worst()
    rows = [(x.name, x.kind, *verdict(worst.get(x.name))) for x in report.plan.launches]
    whole = [check for check in report.checks if not check.launch]
    for stage in dict.fromkeys(check.stage for check in whole):
        checks = (check for check in whole if check.stage == stage)
        rows.append((f"({stage})", "", *verdict(max(checks, key=lambda check: check.severity))))
    table(("launch", "kind", ">error", ""), rows)
    outcome = "passed" if report.passed else f"failed {len(report.failures)} of"
    print(
        f"\n{report.plan.name} {outcome} {len(report.checks)} checks on the {report.backend} "
        f"back end, with tolerance {report.tolerance:g}"
    )


def show_benchmark(result: "Benchmark") -> None:
    rows = [
        (name, f"{t.median_us:.2f}", f"{t.roofline_us:.2f}", f"{t.roofline_us / t.median_us:.0%}")
        if t.roofline_us and t.median_us
        else (name, f"{t.median_us:.2f}", "", "")
        for name, t in result.launches.items()
    ]
    table(("launch", ">median us", ">roofline us", ">of peak"), rows)
    sizes = "".join(f", {name} = {size}" for name, size in result.dims.items())
    print(f"\n{result.name} on {result.hardware.name}{sizes}, {result.replay.runs} runs")
    timings = {"graph replay": result.replay, "plain enqueue": result.enqueue}
    runs = [(name, f"{t.median_us:.1f}", f"{t.p99_us:.1f}") for name, t in timings.items()]
    table(("", ">median us", ">p99 us"), runs)


def show_evaluation(result: "Evaluation") -> None:
    weighted = any(output.loss_weight for output in result.outputs.values())
    if weighted:
        numbered = list(enumerate(result.iterations, 1))
        sample = numbered[:: -(len(numbered) // _MAX_ITERATIONS + 1)][::-1]
        losses = [(number, f"{i.loss:.6g}", f"{i.smoothed:.6g}") for number, i in sample]
        table((">iteration", ">loss", ">smoothed"), losses)
        print()
    rows = [
        (name, f"{o.mean:.6g}", f"{o.loss_weight:g}", f"{o.error:.1e}", f"{o.agreement:.2%}")
        for name, o in result.outputs.items()
    ]
    table(("output", ">mean", ">loss weight", ">error", ">agreement"), rows)
    print(
        f"\n{result.samples} samples in {result.batches} batches on the {result.backend} back end"
    )
    for name, share in {"top-1": result.top1, "top-5": result.top5}.items():
        if share is not None:
            print(f"{name} accuracy {share:.2%}")
    if weighted:
        print(f"loss {result.loss:.6g}")


def show_model(model: "ModelSummary") -> None:
    renamed = [f'{x} is "{name}"' for x, name in model.dimensions.items() if x != name]
    _show_interface(model, renamed)
    rows = [(x.operator, x.count, "" if x.supported else "UNSUPPORTED") for x in model.operators]
    table(("operator", ">nodes", ""), rows)
    lines = [f"note: {note}" for note in model.notes]
    if model.problem:
        lines.append(f"It does not compile as it is, so shapes are as declared: {model.problem}")
    print(printable("\n".join(["", *lines, model.command])))


def show_project(project: "ProjectSummary") -> None:
    plan = project.plan
    ranges = [
        f"{d.identifier} is {d.low}..{d.high}{f'/{d.step}' * (d.step > 1)}" for d in plan.dimensions
    ]
    _show_interface(plan, ranges)
    rows = []
    for x in plan.launches:
        kernel = "\n".join(filter(None, (f"{x.kind} {x.tile}", x.reason)))
        rows.append((x.name, "\n".join(x.nodes), kernel, f"{x.operations:,}", f"{x.bytes:,}"))
    table(("launch", "nodes", "kernel", ">operations", ">bytes"), rows)
    print(f"\n{plan.weights_bytes:,} bytes of weights, {plan.workspace_bytes:,} of workspace")


def _show_interface(model: "ModelSummary | Plan", dimensions: Sequence[str]) -> None:
    from nncc.arrays import shown  # here, so that an error need not wait for NumPy

    rows = [
        (role, x.name, x.dtype, "?" if x.shape is None else shown(x.shape))
        for role, ports in (("input", model.inputs), ("output", model.outputs))
        for x in ports
    ]
    table(("", "name", "type", "shape"), rows)
    needs = [f"{x.node} needs {x.condition}" for x in model.constraints]
    print(printable("\n".join([*dimensions, *needs, ""])))
