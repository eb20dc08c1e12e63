"""nncc compiles ONNX models into readable, self-contained CUDA C projects."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nncc.api import build
    from nncc.compiler.registry import op
    from nncc.session import load

__all__ = ["build", "load", "op"]
_HOMES = {"build": "nncc.api", "load": "nncc.session", "op": "nncc.compiler.registry"}


def __getattr__(name: str) -> object:
    """Imports on first use, so that `nncc --help` does not wait for NumPy and ONNX."""
    if name not in _HOMES:
        raise AttributeError(f"module 'nncc' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
