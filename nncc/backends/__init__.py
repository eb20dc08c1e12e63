"""The back ends. Each runs the files of a project as they lie on disk."""

import logging
from pathlib import Path

from nncc.backends import cpu, cuda, pycuda
from nncc.backends.device import Device
from nncc.errors import NnccError, ToolchainError
from nncc.plan import Plan

_BACKENDS = {"pycuda": pycuda, "cuda": cuda, "cpu": cpu}
log = logging.getLogger(__name__)


def choose(name: str, plan: Plan) -> str:
    """The back end that `name` means here. Only `auto` passes over one that is missing."""
    if name in _BACKENDS:
        _BACKENDS[name].require(plan)
        return name
    if name != "auto":
        raise NnccError(f'there is no back end "{name}"', hint="use auto, pycuda, cuda or cpu")
    reason = ""
    for candidate in ("pycuda", "cuda"):
        try:
            _BACKENDS[candidate].require(plan)
            break
        except ToolchainError as error:
            reason = f": {error.message}"
    else:
        candidate = choose("cpu", plan)
    log.info("using the %s back end%s", candidate, reason)
    return candidate


def open_device(
    backend: str, directory: Path, plan: Plan, weights_file: bytes, runs: int = 1
) -> Device:
    """`runs` is a guess at how many will follow, which says how long compiling may take."""
    if backend == "cpu":
        return cpu.open_device(directory, plan, weights_file, runs)
    device: Device = _BACKENDS[backend].open_device(directory, plan, weights_file)
    return device
