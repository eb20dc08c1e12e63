"""From a file to the compiler's graph: read_model, then prepare, then to_model."""

from nncc.loader.convert import to_model
from nncc.loader.functions import function_body, has_function
from nncc.loader.prepare import prepare
from nncc.loader.read import read_model
from nncc.loader.tensors import dtype_of

__all__ = ["dtype_of", "function_body", "has_function", "prepare", "read_model", "to_model"]
