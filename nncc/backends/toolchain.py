"""Finds the compilers and the GPU, or says how to get them."""

import ctypes
import os
import shlex
import shutil
import sys
from functools import cache
from pathlib import Path

from nncc.errors import ToolchainError
from nncc.plan import Plan

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute
_WITHOUT_GPU = "`--backend cpu` checks the same sources without one"


def find_cxx() -> list[str]:
    """The C++ compiler's command. CXX may carry flags, such as a sanitizer's."""
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise ToolchainError(
        f"CXX names {named[0]}, which is not there" if named else "there is no C++ compiler",
        hint="install g++ or clang++ (`apt install g++`), or set CXX",
    )


def find_nvcc() -> Path:
    named = os.environ.get("NVCC")
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    wheels = (str(path) for site in sys.path for path in Path(site).glob("nvidia/cu*/bin/nvcc"))
    for candidate in [named] if named else ["nvcc", f"{home}/bin/nvcc", *wheels]:
        if path := shutil.which(candidate):
            return Path(path).absolute()
    raise ToolchainError(
        f"NVCC names {named}, which is not there" if named else "there is no nvcc",
        hint="install the CUDA toolkit, or `pip install 'cuda-toolkit[nvcc,cudart,cccl]'`; "
        "NVCC or CUDA_HOME says where it is",
    )


@cache
def gpu_capability() -> int | None:
    """That of the first GPU, such as 87, asked of the driver itself."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0):
        return None
    driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
    return 10 * major.value + minor.value


def require_gpu(plan: Plan) -> int:
    capability = gpu_capability()
    if capability is None:
        raise ToolchainError(
            "there is no NVIDIA GPU", hint=f"`nvidia-smi` should list one; {_WITHOUT_GPU}"
        )
    if capability < plan.capability:
        raise ToolchainError(
            f"the GPU is sm_{capability}, and the project needs sm_{plan.capability}",
            hint=f"build again with --arch sm_{capability}",
        )
    return capability
