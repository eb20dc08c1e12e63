"""Faults are planted in projects that pass, and the run on their PTX must catch each."""

import re
from dataclasses import dataclass

import pytest
from support import needs_nvcc
from support.ptx.driver import run_on_ptx

from benchmarks.gpu_report.checks import Subject
from benchmarks.gpu_report.projects import RECIPES

MISMATCH = "got .*, expected"
RACE = "hazard: .* in shared memory, with no barrier"


@dataclass(frozen=True)
class Fault:
    recipe: str
    arch: str
    file: str
    pattern: str
    replacement: str
    caught_as: str
    slow: bool = False


WRAPPERS, GEMM, KERNELS = (
    "runtime/ptx/instructions.cuh",
    "runtime/kernels/gemm.cuh",
    "src/kernels.cuh",
)
FAULTS = {
    "swapped_asm_operands": Fault(
        "conv_pool", "sm_87", WRAPPERS, r"(cvt.rn.f16x2.f32 %0), %1, %2", r"\1, %2, %1", MISMATCH
    ),
    "cp_async_wait_leaves_one_group_too_many": Fault(
        "narrow_copies",
        "sm_87",
        WRAPPERS,
        r'"n"\(Pending\)',
        '"n"(Pending + 1)',
        f"{RACE}|{MISMATCH}",
    ),
    "no_block_barrier": Fault(
        "narrow_copies",
        "sm_87",
        "runtime/tile/pipeline.cuh",
        r"(copy_wait<Ahead - 1>\(\);\s+)__syncthreads\(\);",
        r"\1",
        RACE,
    ),
    # The wait at the kernel's end stays, so the launch does wait, but too late.
    "late_griddepcontrol_wait": Fault(
        "fp16",
        "sm_110",
        GEMM,
        r"wait_for_previous_kernel\(\);",
        "",
        "hazard: a read before griddepcontrol.wait",
    ),
    "no_last_cluster_barrier": Fault(
        "cluster_of_4", "sm_110", KERNELS, r"cluster_sync\(\);.*\n\}", "}", "hazard: .* has exited"
    ),
    # The kernels do nothing, so that no access can give them away.
    "no_griddepcontrol_wait": Fault(
        "fp16",
        "sm_110",
        KERNELS,
        r"(?m)^net_kernel_\w+\([^{]*\{",
        r"\g<0> if (threadIdx.y == 0) return;",
        "hazard: an overlapped launch ended",
    ),
    "too_many_threads": Fault(
        "masked_rows",
        "sm_87",
        KERNELS,
        r"__launch_bounds__\(\d+",
        "__launch_bounds__(1",
        "threads in a block",
        slow=True,
    ),
    "shared_memory_not_asked_for": Fault(
        "fp16",
        "sm_87",
        "runtime/host/launch.h",
        r"geometry.shared_bytes > 0",
        "false",
        "more shared memory than it has asked for",
        slow=True,
    ),
}


@needs_nvcc
@pytest.mark.parametrize(
    "fault",
    [pytest.param(x, id=name, marks=[pytest.mark.slow] * x.slow) for name, x in FAULTS.items()],
)
def test_a_planted_fault_is_caught(tmp_path, fault):
    project = Subject(RECIPES[fault.recipe], tmp_path, fault.arch).project
    text, count = re.subn(fault.pattern, fault.replacement, (project / fault.file).read_text())
    assert count, "the code to change has moved"
    (project / fault.file).write_text(text)
    done = run_on_ptx(project)
    assert done.returncode != 0 and re.search(fault.caught_as, done.stdout), done.stdout
