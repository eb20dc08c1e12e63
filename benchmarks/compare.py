"""Times nncc against PyTorch, torch.compile and TensorRT, and prints a Markdown table.

Needs torch, and by the row onnxscript, torchvision, transformers or onnxruntime. Downloads nothing.
Without a GPU it exports and builds each network, and then exits with status 3.
"""

import argparse
import ctypes
import platform
import statistics
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import decoder
import numpy as np
import torch
from incremental import code_digest, once
from networks import network
from peers import SOLVER, Run, decoding_peers, export, peers, tensorrt, training_peers
from rows import PEERS, ROWS, Row, table
from workloads import vision_language
from workloads.models import expected_output, save_workload

import nncc
from nncc.backends.session import Session
from nncc.backends.toolchain import find_nvcc, gpu_capability
from nncc.base.options import ARCHS, parse_options
from nncc.check.compare import TOLERANCES, Comparison, within
from nncc.errors import MismatchError, NnccError, ToolchainError
from nncc.plan import Port
from nncc.plan.arrays import read_npz, write_npz
from nncc.plan.manifest import read_manifest
from nncc.tools.results import write_json
from nncc.tools.tune import tune
from nncc.tools.verify import verify

DISTANCES = TOLERANCES | {"int8": 0.2}  # from the float model, as PyTorch runs it
SOURCES = "networks.py", "decoder.py", "peers.py", "workloads/*.py"  # of the exported models
REPEATS = 1000
ROUND_US = 20_000  # how long one round of replays should last


def network_of(row: Row) -> tuple[torch.nn.Module, torch.Tensor]:
    """With an input. One that is trained ends at its logits."""
    net, x = network(row.network, row.batch)
    if row.trains and isinstance([*net.modules()][-1], torch.nn.Softmax):
        net = net[:-1]
    return net, x


def options_of(row: Row, golden: Path) -> dict[str, object]:
    options: dict[str, object] = {"precision": row.precision}
    if row.precision == "int8" and not row.has_four_bits:
        options["calibrate"] = golden
    if row.decodes:
        room = (vision_language if row.is_workload else decoder).SIZES.room
        dims = {"past": (0, room - 1), **({"seq": 1} if row.is_workload else {})}
        options |= {"dims": dims, "states": {"present.*": "past.*"}}
    if row.trains:
        options |= {"train": ["*"], "criteria": {"output": "cross-entropy"}}
    return options


def save(row: Row, model: Path, golden: Path) -> None:
    """The model, and its inputs with the output that PyTorch or onnxruntime gives for them."""
    if row.is_workload:
        inputs = save_workload(row.network, np.float16 if row.decodes else np.float32, model)
        given = {name: x for name, x in inputs.items() if not name.startswith("past.")}
        write_npz(golden, given | {"output": expected_output(model, inputs)})
        return
    net, x = network_of(row)
    write_npz(golden, {"input": x.numpy(), "output": net(x).numpy()})
    net.export(model) if row.decodes else export(net, x, model)


def build(row: Row, folder: Path, arch: str, tuned: bool) -> Path:
    """The row's project, with its model and expected results beside it. Reuses what is there."""
    project = folder / row.name
    model, golden = project.with_suffix(".onnx"), project.with_suffix(".npz")
    options, tuning = options_of(row, golden), None
    # The build can check the results only if they are all the outputs of one run of its own model.
    exact = () if row.precision == "int8" or row.decodes or row.is_workload else golden
    if missing := [name for name in row.needs if not find_spec(name)]:
        raise ToolchainError(f"{row.name} needs {' and '.join(missing)}")
    paths = sorted(path for pattern in SOURCES for path in Path(__file__).parent.glob(pattern))
    origin = str(torch.__version__), platform.machine(), [path.read_bytes() for path in paths]
    once(model, partial(save, row, model, golden), origin)
    if tuned:
        tuning = project.with_suffix(".json")
        tune(model, tuning, parse_options(model, archs=[arch], **options))
    return once(
        project,
        lambda: nncc.build(model, project, arch=[arch], golden=exact, tuning=tuning, **options),
        *(origin, code_digest(), arch, tuning and tuning.read_bytes()),
    )


def shared_library(project: Path, arch: str) -> Path:
    nvcc, path = find_nvcc(), project.absolute() / "build" / f"lib{project.name}.so"
    command = [nvcc, "-shared", "-O2", "-Xcompiler=-fPIC", f"-L{nvcc.parents[1] / 'lib'}"]
    command += [f"-gencode=arch={arch.replace('sm', 'compute')},code={arch}"]

    def link() -> None:
        sources = ["src/model.cu", "src/weights.c"]
        if subprocess.run([*command, *sources, "-o", path], cwd=project).returncode:
            raise NnccError(f"nvcc cannot compile {project}")

    compiler = subprocess.check_output([nvcc, "--version"]), platform.machine()
    return once(path, link, (project / "generated.sha256").read_bytes(), compiler)


def measure(row: Row, folder: Path, arguments: argparse.Namespace) -> None:
    """Fills in as much of the row as this machine allows."""
    gpu = None if arguments.prepare else gpu_capability()
    arch = arguments.prepare or f"sm_{gpu or 90}"
    project = build(row, folder, arch, tuned=bool(gpu and arguments.tune))
    plan = read_manifest(project)
    # A step is the backward pass, the solver's two launches, and those that repack.
    row.launches = (
        len(plan.all_launches) - len(plan.launches) + 2 if row.trains else len(plan.launches)
    )
    golden = read_npz(project.with_suffix(".npz"))
    want = golden.pop("output")
    given = {name: torch.tensor(x) for name, x in golden.items()}
    x, labels = next(iter(given.values())), torch.arange(row.batch) % want.shape[-1]
    if row.trains:
        want = torch.nn.functional.cross_entropy(torch.tensor(want), labels).numpy()

    def check(got: torch.Tensor) -> None:
        comparison = compared(row, got, want, DISTANCES[row.precision])
        row.error = comparison.error
        if comparison.problem:
            raise MismatchError(f"nncc differs from the model: {comparison.problem}")

    if arguments.check_on_cpu and row.trains:
        verify(project, "cpu").raise_for_failure()
    elif arguments.check_on_cpu:
        with Session(project, "cpu", runs=1) as session:
            steps = [{"input": y.numpy()} for y in x.split(1, 1)] if row.decodes else [golden]
            outputs = [session.run(step)["output"] for step in steps]
            check(torch.from_numpy(outputs[-1]))
    if arguments.prepare:
        shared_library(project, arch)
    if not gpu:
        return
    if row.trains:
        inputs, results = [x.cuda(), labels.cuda()], [torch.empty(want.shape, device="cuda")]
    else:
        inputs, results = [given[y.name].cuda() for y in plan.inputs], map(allocated, plan.outputs)
    with loaded(project, arch, inputs, [*results]) as run:
        (graph, got), (chain, _) = capture(run), capture(run, row.chain)
        check(got)
        row.repeatable = is_repeatable(graph, got)
        if not row.repeatable:
            raise MismatchError(f"the outputs changed within {REPEATS} runs")
        row.note("nncc", timed(graph), timed(chain) / row.chain)
    for name, prepare in rivals(row, x, labels, folder):
        if name not in (arguments.peer or PEERS):
            continue
        try:
            run = prepare()
            (graph, got), (chain, _) = capture(run), capture(run, row.chain)
        except Exception as error:  # Whatever stops one peer, the others can still be timed.
            print(f"warning: {name} cannot run {row.name}: {error}", file=sys.stderr)
            continue
        if problem := compared(row, got, want, 0.1).problem:
            print(f"warning: {name} is far off on {row.name}: {problem}", file=sys.stderr)
        row.note(name, timed(graph), timed(chain) / row.chain)


def compared(row: Row, got: torch.Tensor, want: np.ndarray, distance: float) -> Comparison:
    """A workload is deep, and has a few values that random weights make sensitive. So it is judged
    by its relative rms error, and any other row value by value."""
    values, want = got.float().cpu().numpy(), want.astype(np.float32)
    if not row.is_workload:
        return within(want, distance).judge(values)
    error = float(np.linalg.norm(values - want) / np.linalg.norm(want))
    return Comparison(error) if error <= distance else Comparison(error, f"by {error:.1%}")


def rivals(
    row: Row, x: torch.Tensor, labels: torch.Tensor, folder: Path
) -> Iterable[tuple[str, Callable[[], Run]]]:
    def workload_in_fp16() -> Run:
        inputs = save_workload(row.network, np.float16, path := folder / "tensorrt.onnx")
        return tensorrt(path, {name: torch.tensor(x) for name, x in inputs.items()}, torch.float16)

    if row.is_workload:
        readable = find_spec("tensorrt") and not row.has_four_bits
        return [("TensorRT", workload_in_fp16)] if readable else []
    net = network_of(row)[0]
    if row.trains:
        return training_peers(net, x, labels, row.precision)
    return decoding_peers(net, x) if row.decodes else peers(net, x, row.precision, folder)


def allocated(port: Port) -> torch.Tensor:
    return torch.empty(port.shape, dtype=getattr(torch, port.dtype), device="cuda")


@contextmanager
def loaded(
    project: Path, arch: str, inputs: list[torch.Tensor], outputs: list[torch.Tensor]
) -> Iterator[Run]:
    """The project's C interface in this process, so that one timer serves nncc and its peers."""
    library, handle = ctypes.CDLL(str(shared_library(project, arch))), ctypes.c_void_p()
    plan, solver = read_manifest(project), (ctypes.c_float * 6)(*SOLVER.values())
    *context, last = (
        [token.clone() for token in inputs[0].split(1, 1)] if plan.caches else inputs[:1]
    )
    trains, inputs = plan.training, [last, *inputs[1:]]
    pointers, y = [tensor.data_ptr() for tensor in (*inputs, *outputs)], outputs[-1]

    def call(function: str, *addresses: int) -> None:
        if status := library[f"{project.name}_{function}"](*map(ctypes.c_void_p, addresses)):
            raise MismatchError(f"{project.name}_{function} gave status {status}")

    def run() -> torch.Tensor:
        stream = torch.cuda.current_stream().cuda_stream
        if plan.caches:  # so that each run is the same token again
            call("truncate", handle.value, 0, len(context), stream)
        call("backward" if trains else "run", handle.value, *pointers, stream)
        if trains:
            call("update", handle.value, ctypes.addressof(solver), stream)
        return y

    call("create", ctypes.addressof(handle), 0)
    try:
        for token in context:
            call(
                "run",
                handle.value,
                token.data_ptr(),
                y.data_ptr(),
                torch.cuda.current_stream().cuda_stream,
            )
        yield run
    finally:
        torch.cuda.synchronize()
        call("destroy", handle.value)


def capture(run: Run, runs: int = 1) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
    """Runs as one graph, and the tensor that the last writes. The graph needs `run` kept alive."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(4):
            run()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(runs):
            output = run()
    output.fill_(torch.nan)
    graph.replay()
    return graph, output


def is_repeatable(graph: torch.cuda.CUDAGraph, output: torch.Tensor) -> bool:
    first = output.view(torch.int32).clone()
    for _ in range(REPEATS):
        output.fill_(torch.nan)
        graph.replay()
        if not torch.equal(output.view(torch.int32), first):
            return False
    return True


def timed(graph: torch.cuda.CUDAGraph) -> float:
    """Microseconds for a replay: the median of 7 rounds, after 3 that warm up and size them."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times, replays = [], 1
    for _ in range(3 + 7):
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000 / replays)
        replays = max(round(ROUND_US / times[-1]), 2)
    return statistics.median(times[3:])


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", help="beginnings of names such as resnet50_fp16_1")
    add("--peer", action="append", choices=PEERS, help="time this peer, and not all; repeatable")
    add("--tune", action="store_true", help="run nncc tune on each row first")
    add("--check-on-cpu", action="store_true", help="check on the cpu back end")
    add("--keep", type=Path, metavar="DIR", help="keep models and projects here, and reuse them")
    add("--prepare", choices=ARCHS, metavar="ARCH", help="only export, build and compile")
    add("--json", type=Path, metavar="FILE", help="write the rows as JSON")
    arguments = parser.parse_args(argv)
    rows = [Row(*key) for key in ROWS]
    rows = [row for row in rows if row.name.startswith(tuple(arguments.rows) or "")]
    if not rows:
        parser.error(f"the rows are {', '.join(Row(*key).name for key in ROWS)}")
    if gpu_capability() and not arguments.prepare and not torch.cuda.is_available():
        print("error: this PyTorch cannot use the GPU", file=sys.stderr)
        return ToolchainError.exit_status

    status = 0
    for row in rows:
        print(row.name, file=sys.stderr)
        with (
            TemporaryDirectory() as scratch,
            torch.no_grad(),
            warnings.catch_warnings(action="ignore"),
        ):
            try:
                measure(row, arguments.keep or Path(scratch), arguments)
            except NnccError as error:
                print(f"error: {error}", file=sys.stderr)
                row.failed, status = True, status or error.exit_status
    if arguments.json:
        write_json(arguments.json, [asdict(row) for row in rows])

    print(table(rows), end="\n\n")
    if arguments.prepare:
        print(f"Compiled for {arguments.prepare}.")
    elif gpu_capability():
        print(
            f"Microseconds for a run on {torch.cuda.get_device_name()}, with PyTorch "
            f"{torch.__version__} and cuDNN {torch.backends.cudnn.version()}; "
            f"nncc is {'' if arguments.tune else 'un'}tuned."
        )
        for name in arguments.peer or ():
            if not status and not any(name in row.single for row in rows):
                print(f"warning: {name} could not be timed", file=sys.stderr)
    else:
        print("error: there is no NVIDIA GPU: built for sm_90, and timed nothing", file=sys.stderr)
        return status or ToolchainError.exit_status
    return status


if __name__ == "__main__":
    sys.exit(main())
