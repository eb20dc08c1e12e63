"""Quick versions of the long checks: mutated models, and the growth of build time and memory."""

import subprocess
import sys
import tracemalloc
from pathlib import Path
from runpy import run_path

import onnx
import pytest
from support import compile_to, graph_model

from nncc import api
from nncc.errors import NnccError

ROOT = Path(__file__).parents[2]
KINDS = run_path(str(ROOT / "benchmarks/scaling.py"))["KINDS"]


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_mutated_models_build_or_are_refused():
    command = [sys.executable, "-m", "tests.support.fuzz", "0", "200"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(done.stdout.split()[0]) > 20  # many mutations get through the whole compiler


def test_running_out_of_memory_is_a_refusal(tmp_path, monkeypatch):
    monkeypatch.setattr("nncc.api.building.with_golden_data", lambda *given: bytes(1 << 62))
    with pytest.raises(NnccError, match="not enough memory"):
        api.build(KINDS["elementwise"](3), tmp_path / "net")
    assert not any(tmp_path.iterdir())


def calls_to_build(model, directory):
    """Unlike a time, this count does not depend on what else the machine is doing."""
    calls = 0

    def count(*_):
        nonlocal calls
        calls += 1

    sys.settrace(count)
    try:
        api.build(model, directory)
    finally:
        sys.settrace(None)
    return calls


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        ("elementwise", 192),
        ("convolutions", 104),
        pytest.param("wide", 104, marks=pytest.mark.slow),
    ],
)
def test_work_grows_in_step_with_the_nodes(kind, size, tmp_path):
    """Each size is past what one kernel holds, so that both builds weigh the same families."""
    api.build(KINDS[kind](70), tmp_path / "warm")
    few, many = (calls_to_build(KINDS[kind](n), tmp_path / str(n)) for n in (size, 4 * size))
    assert many < 1.2 * 4 * few


def test_a_build_holds_few_copies_of_the_weights(tmp_path):
    """Protobuf's own copy is not traced, so it counts as the fourth."""
    onnx.save(KINDS["weights"](50), tmp_path / "model.onnx")
    tracemalloc.start()
    try:
        api.build(tmp_path / "model.onnx", tmp_path / "net")
        assert tracemalloc.get_traced_memory()[1] < 3 * 50e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "operator", ["Max", *(pytest.param(x, marks=pytest.mark.slow) for x in ("Mean", "Sum"))]
)
def test_thousands_of_operands_are_split_among_kernels(tmp_path, operator):
    inputs = {f"x{n}": (4,) for n in range(4000)}
    model = graph_model([onnx.helper.make_node(operator, list(inputs), ["y"])], inputs)
    assert max(len(launch.arguments) for launch in compile_to(tmp_path, model).launches) < 256
