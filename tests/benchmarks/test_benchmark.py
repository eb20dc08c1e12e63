import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from support import ROOT, needs_gpu

from benchmarks.rows import PUBLISHED, ROWS, WORKLOADS, Row, table
from benchmarks.workloads.models import save_workload
from nncc.backends.toolchain import gpu_capability

SCRIPT = ROOT / "benchmarks" / "compare.py"


def compare(script, folder, *flags, name="policy"):
    command = [sys.executable, script, name, "--keep", folder, "--json", folder / "rows.json"]
    done = subprocess.run([*command, *flags], capture_output=True, text=True)
    assert (folder / "rows.json").exists(), done.stderr
    [row] = json.loads((folder / "rows.json").read_text())
    return done, row


def test_the_benchmark_goes_up_to_the_device_and_then_on_a_mock(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done, row = compare(SCRIPT, tmp_path, "--check-on-cpu")
    assert done.returncode == 3 and "there is no NVIDIA GPU" in done.stderr
    assert row["launches"] == 1 and row["error"] < 1e-4 and not row["single"]
    assert "| policy | fp32, 1 | 1 |" in done.stdout
    exported = (tmp_path / "policy_fp32_1.onnx").stat().st_mtime_ns

    done, row = compare(ROOT / "tests/support/mock_gpu.py", tmp_path, "--peer", "PyTorch")
    assert done.returncode == 0 and row["repeatable"], done.stderr
    # One run in a graph measures the host, and many measure the device.
    assert row["single"] == pytest.approx({"nncc": 8, "PyTorch": 8})
    assert row["chained"] == pytest.approx({"nncc": 2, "PyTorch": 2})
    assert "| 32 | 2.0 | 2.0 | - | - | 1.00 |" in done.stdout
    assert (tmp_path / "policy_fp32_1.onnx").stat().st_mtime_ns == exported


def test_a_step_of_training_on_a_mock(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert compare(SCRIPT, tmp_path, name="train_lenet5_fp32_8")[0].returncode == 3
    script = ROOT / "tests/support/mock_gpu.py"
    done, row = compare(script, tmp_path, "--peer", "PyTorch", name="train_lenet5_fp32_8")
    assert done.returncode == 0 and row["repeatable"] and "warning" not in done.stderr, done.stderr
    assert row["error"] < 1e-4 and row["single"].keys() == {"nncc", "PyTorch"}


def test_tokens_a_second_on_a_mock(tmp_path):
    script, flags = ROOT / "tests/support/mock_gpu.py", ("--peer", "PyTorch", "--check-on-cpu")
    done, row = compare(script, tmp_path, *flags, name="smollm2")
    assert done.returncode == 0 and row["repeatable"] and "warning" not in done.stderr, done.stderr
    assert row["error"] < 1e-2 and "| tokens a second |" in done.stdout and "125000" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3vl_prefill_fp16", "qwen3vl_decode"])
def test_a_workload_on_a_mock(name, tmp_path):
    done, row = compare(ROOT / "tests/support/mock_gpu.py", tmp_path, name=name)
    assert done.returncode == 0 and row["repeatable"] and "warning" not in done.stderr, done.stderr
    assert 0 < row["error"] < 1e-2 and row["single"].keys() == {"nncc"}


def test_a_published_time_is_shown_for_the_layers_that_a_row_has():
    assert PUBLISHED.keys() <= {Row(*key).name for key in ROWS}
    headings, *_, last = table([Row("qwen3vl_vision", "fp16", 1)]).splitlines()
    cells = dict(zip(headings.split("|"), last.split("|"), strict=True))
    assert cells[" TensorRT "] == " 17333 " and "divided by 12" in cells[" Network "]


@pytest.mark.parametrize("name", [x for x in WORKLOADS if not x.startswith("qwen3vl")])
def test_a_workload_in_fp16_is_a_standard_model_as_tensorrt_needs(name, tmp_path):
    save_workload(name, np.float16, tmp_path / "model.onnx")
    model = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "model.onnx"), True, True)
    [output] = model.graph.output
    assert all(size.dim_value for size in output.type.tensor_type.shape.dim or [None])


@needs_gpu
def test_the_benchmark_on_the_gpu(tmp_path):
    import torch

    if not torch.cuda.is_available():
        pytest.skip(f"this PyTorch cannot use the GPU, an sm_{gpu_capability()}")
    done, row = compare(SCRIPT, tmp_path)
    assert done.returncode == 0 and row["repeatable"], done.stderr
    assert row["single"].keys() == row["chained"].keys() >= {"nncc", "PyTorch"}


def test_torch_compile_is_frozen():
    """Frozen code has folded its weights, and no longer reads the module's."""
    import torch

    from benchmarks.peers import frozen

    class Net(torch.nn.Linear):
        def forward(self, x):
            return x @ (self.weight @ self.weight)

    net, x = Net(4, 4), torch.randn(3, 4)
    want = net(x).detach()
    with torch._inductor.config.patch({"freezing": False, "cpp.vec_isa_ok": False}):
        run = frozen(net, x)
        torch.testing.assert_close(run(), want)
        net.weight.data.zero_()
        torch.testing.assert_close(run(), want)
