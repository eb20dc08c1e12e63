"""A plan as its C interface sees it: the tensors and dimensions that a caller passes."""

from dataclasses import dataclass

from nncc.plan import Dimension, Plan, Port
from nncc.sizes import elements

# The values of NAME_status, in order.
STATUSES = {
    "OK": "no error",
    "ERROR_NULL_POINTER": "a pointer is NULL",
    "ERROR_MISALIGNED": "a device pointer is not aligned to 16 bytes",
    "ERROR_SHORT_WORKSPACE": "the caller's device memory is too small",
    "ERROR_UNFIT_DEVICE": "there is no GPU that this build can run on",
    "ERROR_FILE_VERSION": "the file is of another kind or version",
    "ERROR_FILE_LAYOUT": "the file was made for other code",
    "ERROR_FILE_LENGTH": "the file has the wrong length",
    "ERROR_FILE_CHECKSUM": "the file fails its checksum",
    "ERROR_RANGE": "a dimension or an index is out of range",
    "ERROR_CONSTRAINT": "the dimensions do not fit together",
    "ERROR_NO_STAGING": "the handle was created with no_staging",
    "ERROR_OUT_OF_MEMORY": "an allocation failed",
    "ERROR_CUDA": "a CUDA call failed: see cudaGetLastError",
    "ERROR_SELFTEST": "the outputs differ from the golden data",
}

_C_TYPES = {"float32": "float", "float64": "double", "bool": "bool"}


def c_type(dtype: str) -> str:
    """C99 has no 16-bit floats, so they travel as their bits."""
    return "uint16_t" if dtype.endswith("float16") else _C_TYPES.get(dtype, f"{dtype}_t")


@dataclass(frozen=True)
class Tensor:
    port: Port
    is_input: bool
    is_state: bool
    elements: int  # at the upper bounds, like `capacity`
    capacity: int  # in bytes

    @property
    def identifier(self) -> str:
        return self.port.identifier

    @property
    def role(self) -> str:
        return ("state " if self.is_state else "") + ("input" if self.is_input else "output")

    @property
    def parameter(self) -> str:
        return f"{'const ' if self.is_input else ''}{c_type(self.port.dtype)}* {self.identifier}"


def tensors(plan: Plan) -> list[Tensor]:
    """Inputs, then outputs. NAME_run takes those that are not state."""
    largest = {dimension.identifier: dimension.high for dimension in plan.dimensions}
    capacity = {buffer.identifier: buffer.bytes for buffer in plan.buffers}
    return [
        Tensor(p, is_input, p.name in state, elements(p.shape, largest), capacity[p.identifier])
        for ports, is_input, state in (
            (plan.inputs, True, {state.input for state in plan.states}),
            (plan.outputs, False, {state.output for state in plan.states}),
        )
        for p in ports
    ]


def given_dimensions(plan: Plan) -> list[Dimension]:
    """Those that the caller passes, in the order of NAME_run."""
    return [dimension for dimension in plan.dimensions if not dimension.counter]
