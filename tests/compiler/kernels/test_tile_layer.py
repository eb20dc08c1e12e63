"""The tile layer ties each kernel to its planner, and keeps types in its table of atoms."""

import re
import subprocess

import pytest
from support import ROOT, compile_to

from benchmarks.gpu_report.projects import RECIPES
from nncc.backends.toolchain import find_cxx

RUNTIME = ROOT / "nncc/runtime_c"
KERNELS = {
    "gemm": "large_tile",
    "conv": "conv_fp16",
    "conv_pool": "conv_pool",
    "wgrad": "training_fp16",
    "attention": "attention_fp16",
    "depthwise_separable": "inverted_residual_int8",
    "stack": "stack",
}


@pytest.mark.parametrize(("kernel", "recipe"), KERNELS.items())
def test_a_wrong_size_of_shared_memory_does_not_compile(tmp_path, kernel, recipe):
    compile_to(tmp_path, RECIPES[recipe].model(), arch=["sm_87"], **RECIPES[recipe].options)
    source = tmp_path / "src/kernels.cuh"
    source.write_text(source.read_text().replace("SharedBytes = ", "SharedBytes = 16 + "))
    flags = ["-std=c++14", "-fsyntax-only", "-DNNCC_CPU", "-Iruntime/cpu", "-xc++", "src/model.cu"]
    done = subprocess.run([*find_cxx(), *flags], cwd=tmp_path, capture_output=True, text=True)
    assert re.search(rf"/{kernel}\.cuh:.*the planned shared memory", done.stderr)


def test_only_the_atoms_name_a_type_of_operand():
    headers = [*RUNTIME.glob("tile/*.cuh"), *(RUNTIME / f"kernels/{x}.cuh" for x in KERNELS)]
    types = re.compile(r"\b(half|bfloat16|(un)?signed char|\w*(?i:f16|tf32|int8|halves)\w*)\b")
    naming = [x.name for x in headers if types.search(re.sub("//.*", "", x.read_text()))]
    assert naming == ["atoms.cuh"]
