"""The GPU report's projects pass their self-tests on their PTX, and they reach every kernel."""

import ast
import re

import pytest
from support import ROOT, needs_nvcc
from support.ptx.driver import assert_passes_on_ptx

from benchmarks.gpu_report.checks import Subject
from benchmarks.gpu_report.projects import FAMILIES, RECIPES
from nncc.plan.manifest import read_manifest

# What runs every time. The tests below hold the first list to every kernel, and the second to every
# template that places its own wait for the launch before it, or uses a cluster.
ON_ORIN = """chain_fire chain_int8
    statistics statistics_of_pools
    pool_chain stack prologue
    fp16 fp32 tf32 conv_fp16 conv_int8 conv_pool_int8 winograd_f2 expand_and_filter
    inverted_residual_int8 depthwise pool attention_fp32 integer_products four_bits_tiled
    gemv_four_bits gemv_eight_bits gemv_integers decoder noise reduce megakernel_block sort scan
    scatter suppression training_fp16 training_adamw hybrid_decoder conv_pool_bf16 float8
    attention_32_rows blockwise"""
ON_THOR = """statistics_of_pools pool_chain blockwise
    cluster_of_4 megakernel_cluster conv_fp16 winograd_f2 inverted_residual_int8 depthwise
    pool rnn decoder stack training_fp16 float8 gemv_float8"""
QUICK = {"sm_87": ON_ORIN.split(), "sm_110": ON_THOR.split()}
TOO_LARGE_A_CLUSTER = {
    "sm_87": {"cluster_split", "cluster_of_4", "megakernel_cluster"},
    "sm_90": set(),
    "sm_110": {"cluster_split"},
}
HEADERS = {p.name: re.sub("//.*", "", p.read_text()) for p in ROOT.glob("nncc/runtime_c/*/*.cuh")}
HINT = "add a Recipe that reaches it to benchmarks/gpu_report/projects.py, and list it above"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Each is built once. It is an error if it lacks the kernel that its recipe is for."""
    folder = tmp_path_factory.mktemp("projects")
    return lambda name, arch: Subject(RECIPES[name], folder / arch, arch).project


@needs_nvcc
@pytest.mark.parametrize(
    ("arch", "name"),
    [
        pytest.param(arch, x.name, marks=[] if x.name in QUICK.get(arch, ()) else pytest.mark.slow)
        for arch, lacking in TOO_LARGE_A_CLUSTER.items()
        for x in FAMILIES
        if x.name not in lacking
    ],
)
def test_a_family_passes(project, arch, name):
    assert_passes_on_ptx(project(name, arch), nvcc_flags="-Xptxas -warn-spills")


def test_blocks_alternate_on_an_orin(project):
    """With a larger L2 cache, that recipe's layers only share a launch."""
    code = (project("alternating_blocks", "sm_87") / "src/kernels.cuh").read_text()
    assert "blocks alternate" in code


def included_headers(projects):
    return {path.name for project in projects for path in project.glob("runtime/*/*.cuh")}


def test_every_template_runs(project):
    """What a header defines and no header uses is there for generated code."""
    projects = [project(name, "sm_87") for name in QUICK["sm_87"]]
    assert set(HEADERS) - included_headers(projects) == set(), HINT
    runtime = "\n".join(HEADERS.values())
    functions = re.findall(r"^(?:NNCC_INLINE|__device__) void (\w+)\(", runtime, re.MULTILINE)
    kernels = {name for name in functions if len(re.findall(rf"\b{name}[<(]", runtime)) == 1}
    assert {"gemm", "suppress"} <= kernels
    atoms = re.findall(r"^struct (\w+) : Atom", HEADERS["atoms.cuh"], re.MULTILINE)
    generated = "".join((project / "src/kernels.cuh").read_text() for project in projects)
    assert {*kernels, *atoms} - set(re.findall(r"\w+", generated)) == set(), HINT


def test_every_kind_of_launch_runs(project):
    trees = (ast.parse(path.read_text()) for path in ROOT.glob("nncc/compiler/**/*.py"))
    calls = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call))
    kinds = {
        node.value
        for call in calls
        if ast.unparse(call.func) in ("Launch", "launch_of")
        for kind in [*call.args[:1], *(k.value for k in call.keywords if k.arg == "kind")]
        for node in ast.walk(kind)
        if isinstance(node, ast.Constant)
    }
    assert "attention" in kinds
    plans = (read_manifest(project(name, "sm_87")) for name in QUICK["sm_87"])
    assert kinds - {launch.kind for plan in plans for launch in plan.all_launches} == set(), HINT


def test_every_template_with_a_wait_or_a_cluster_runs_for_thor(project):
    marks = re.compile(r"\b(wait_for_previous_kernel|cluster_sync|cluster_peer)\(")
    wanted = {name for name, text in HEADERS.items() if marks.search(text)}
    assert {"gemm.cuh", "megakernel.cuh"} <= wanted
    projects = [project(name, "sm_110") for name in QUICK["sm_110"]]
    assert wanted - included_headers(projects) == set(), HINT
