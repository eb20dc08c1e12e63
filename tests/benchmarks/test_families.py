"""The report's projects are right, and its checks tell right from wrong."""

import re
import sys

import pytest
from support import ROOT, needs_gpu, needs_nvcc, needs_pycuda

from benchmarks.gpu_report import checks
from benchmarks.gpu_report.checks import Skipped, Subject
from benchmarks.gpu_report.projects import FAMILIES, RECIPES
from nncc.backends.harness import Harness
from nncc.backends.toolchain import gpu_capability
from nncc.errors import MismatchError
from nncc.plan.manifest import read_manifest

# Of the sweep on the cpu back end, these run every time.
SAMPLE = [
    "cluster_of_4",
    "conv_pool",
    "winograd_f4",
    "depthwise",
    "pool",
    "attention_fp16",
    "gemv_four_bits",
    "rnn",
    "megakernel_cluster",
    "reduce_split",
    "training_fp16",
    "stack_grouped",
    "blockwise_eight_bits",
    "chain_mlp",
]


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared")

    def make(name, arch="sm_90", backend="cpu"):
        return Subject(RECIPES[name], folder / arch, arch, backend)

    return make


@pytest.mark.slow
def test_an_orin_lacks_only_clusters(subject):
    lacking = set()
    for family in FAMILIES:
        try:
            assert subject(family.name, "sm_87").project
        except Skipped:
            lacking.add(family.name)
    assert lacking == {"cluster_split", "cluster_of_4", "megakernel_cluster"}


def test_the_sample_has_every_kernel_family(subject):
    folders = {path.parent.name for path in ROOT.glob("nncc/compiler/kernels/*/family.py")}
    plans = (read_manifest(subject(name).project) for name in SAMPLE)
    kinds = {launch.kind.partition("_")[0] for plan in plans for launch in plan.all_launches}
    code = (subject(name).project / "src/kernels.cuh" for name in SAMPLE)
    kinds |= {"chain" for x in code if "struct Next" in x.read_text()}  # of its first layer's kind
    assert "gemm" in folders and folders - kinds == set()


NEEDS = {"cuda": [needs_gpu, needs_nvcc], "pycuda": [needs_gpu, needs_nvcc, needs_pycuda]}


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        pytest.param(x.name, backend, marks=marks)
        for x in FAMILIES
        for backend, marks in {"cpu": [pytest.mark.slow] * (x.name not in SAMPLE), **NEEDS}.items()
    ],
)
def test_a_family_agrees_with_the_reference(subject, name, backend):
    arch = f"sm_{90 if backend == 'cpu' else gpu_capability()}"
    try:
        assert "the largest error" in checks.against_reference(subject(name, arch), backend)
    except Skipped as reason:
        pytest.skip(str(reason))


def test_the_gradients_of_regions_meet_exact_ties(subject):
    assert "the largest error" in checks.against_reference(subject("training_adamw"), "cpu")


def test_one_changed_bit_is_found(subject, monkeypatch):
    assert checks.same_bits(subject("state"), runs=4) == "4 runs gave the same bits"
    read, reads = Harness.read, []

    def flaky(self, buffer, size):
        reads.append(data := read(self, buffer, size))
        data[0] ^= len(reads) == 3
        return data

    monkeypatch.setattr(Harness, "read", flaky)
    with pytest.raises(MismatchError, match='"y" has other bits in run 3'):
        checks.same_bits(subject("state"), runs=4)


def test_times_are_reported_without_pytorch(subject, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert re.match(r"a replay takes [\d.]+ us", checks.time(subject("state"), runs=2))


CLEAN, RUN = "ERROR SUMMARY: 0 errors", 'shift 6; "$@"'
WARNED = "RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)"


@pytest.mark.parametrize(
    ("script", "status", "last_line"),
    [
        (f"{RUN}; echo '========= {CLEAN}'", 0, CLEAN),
        (f"{RUN}; echo '========= {WARNED}'", 1, f"error: {WARNED}"),
        (f"{RUN}; echo 'ERROR SUMMARY: 10 errors'; exit 1", 1, "error: ERROR SUMMARY: 10 errors"),
        (f"echo '{CLEAN}'", 1, "error: the self-test did not pass"),
        (RUN, 1, "error: the self-test did not pass"),
        ("echo 'Error: GPU debugging features are disabled'; exit 1", 0, "skipped: compute-"),
        (None, 0, "skipped: there is no compute-sanitizer"),
    ],
)
def test_the_sanitizer_is_read_strictly(
    subject, tmp_path, monkeypatch, capsys, script, status, last_line
):
    assert subject("masked_rows").selftest.exists()
    if script:
        (tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "compute-sanitizer").chmod(0o755)
    monkeypatch.setattr(checks, "find_nvcc", lambda: tmp_path / "nvcc")
    monkeypatch.setenv("PATH", str(tmp_path))
    folder = str(subject("masked_rows").folder)
    assert checks.main(["racecheck", "masked_rows", folder, "sm_90", "cpu"]) == status
    assert capsys.readouterr().out.splitlines()[-1].startswith(last_line)
