import json

import pytest
import toy
from support import needs_gpu, needs_nvcc

from nncc import console
from nncc.backends import toolchain
from nncc.tools.bench import bench, parse_hardware


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=[needs_gpu, needs_nvcc])])
def test_runs_and_launches_are_timed(tmp_path, backend, capsys):
    result = bench(toy.write(tmp_path), runs=20, backend=backend)
    for timing in (result.replay, result.enqueue):
        assert 0 < timing.median_us <= timing.p99_us
    assert all(timing.median_us > 0 for timing in result.launches.values())
    saved = json.loads((tmp_path / "build" / "bench.json").read_text())
    assert list(saved["launches"]) == [launch.name for launch in toy.PLAN.launches]
    console.show_benchmark(result)
    assert "batch = 8" in capsys.readouterr().out


def test_peaks_match_the_data_sheet_of_an_a100():
    description = "80 108 1410000 1215000 5120 NVIDIA A100"
    for precision, tera_operations in {"fp32": 19.5, "tf32": 156, "fp16": 312}.items():
        hardware = parse_hardware(description, precision)
        assert hardware.operations_per_us == pytest.approx(tera_operations * 1e6, rel=0.01)
    assert hardware.name == "NVIDIA A100"
    assert hardware.roofline(toy.PLAN.launches[0]) == pytest.approx(4096 / 1555e3, rel=0.01)


def test_without_a_gpu_the_status_is_3(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(toolchain, "gpu_capability", lambda: None)
    status, out, err = cli("bench", toy.write(tmp_path))
    assert (status, out) == (3, "") and err.startswith("error: there is no NVIDIA GPU\n  hint: ")
