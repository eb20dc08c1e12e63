"""The records that a plan is made of. They are plain data, and manifest.json is their JSON form."""

from dataclasses import dataclass, replace
from typing import Literal

from nncc.base.options import Precision, Raised
from nncc.base.version import VERSION

FORMAT_VERSION = 1

# The host code's own variables. No identifier in a plan may have one of these names.
HOST_NAMES = (
    "model stream status run launch arena weights workspace options tensors dims only graph "
    "shapes index call"
)

# An integer, or a formula over dimensions' identifiers in Python's syntax: + - * // % min max.
Size = int | str
Format = Literal["float16", "bfloat16", "tf32"]
# The types of tensor cores, fastest first.
Mma = Literal["int8", "fp8", "fp16", "bf16", "tf32", "split_tf32"]
Space = Literal["input", "output", "arena", "weights", "persistent", "training"]
Scores = Literal["logits", "probabilities", "log-probabilities"]

RANDOM = "random state"  # the input that holds the seed and the number of runs since seeding
LOSS = "loss"  # the output of the entry point `backward`
NO_LABEL = -100  # as in PyTorch, cross-entropy leaves such a token or pixel out of its mean
PRIVATE_ENTRIES = ("repack",)  # entry points without a C function


def gradient_name(tensor: str) -> str:
    return f"{tensor}.grad"


@dataclass(frozen=True)
class Port:
    """An input or output: row-major, in the model's own type, and aligned to 16 bytes."""

    name: str
    identifier: str  # in C; its buffer has the same one
    dtype: str  # NumPy's name
    shape: tuple[Size, ...]
    pitch: str | None = None  # for an image, the dimension that holds the bytes between its rows
    loss: bool = False  # the output of a loss operator, which `nncc eval` weighs 1 by default
    max_shape: tuple[Size, ...] = ()  # only if the data decides its shape
    usual: Size | None = None  # for an input that is a length, a value that suits the dimensions


@dataclass(frozen=True)
class Dimension:
    """A size that is known only at run time: a multiple of `step` in low..high."""

    name: str  # as the model or the user wrote it
    identifier: str  # in C and in formulas
    low: int
    high: int
    step: int = 1
    counter: str | None = None  # the int32 buffer that holds it, when the data decides it
    input: Port | None = None  # the model's scalar input that gives its value
    kept: str | None = None  # the int32 buffer that holds it, when it is a KV cache's length
    after: Size = 0  # a KV cache's length after a run

    @property
    def is_given(self) -> bool:
        """Whether the caller passes it."""
        return not self.counter and not self.kept


@dataclass(frozen=True)
class Constraint:
    """A condition on the dimensions that the compiler could not prove, so each run checks it."""

    condition: str  # comparisons of formulas (==, >=), joined by `or`
    node: str


@dataclass(frozen=True)
class Fault:
    """An error that depends on the data, so the device checks for it during a run."""

    message: str
    node: str
    overflow: bool = False  # a size exceeds its capacity, as opposed to mismatching another
    cause: Literal["size", "fp16", "index", "cache"] = "size"
    tensor: str | None = None  # the result that is too large, or the indices


@dataclass(frozen=True)
class Camera:
    """A camera input. Its point (x, y) is at (x, y) * scale + offset in the model's image."""

    input: str
    chroma: str | None  # the input that is its second plane
    scale: tuple[float, ...]
    offset: tuple[int, ...]


@dataclass(frozen=True)
class State:
    """An output that becomes an input of the next run. Both are ports, given by name."""

    output: str
    input: str
    buffer: str | None = None  # the persistent buffer of both, or None if the host code copies


@dataclass(frozen=True)
class Buffer:
    """Memory that launches point to, sized for the dimensions' upper bounds."""

    identifier: str
    space: Space
    dtype: str
    bytes: int
    offset: int = 0  # in bytes, from the start of its space; for weights, after their header
    layout: str = ""  # for people: its shape as it lies in memory
    within: str | None = None  # the buffer that it is a part of


@dataclass(frozen=True)
class View:
    """Where a tensor with an ONNX name lies after its launch. Strides and start count elements."""

    name: str
    buffer: str
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    start: Size = 0
    clamped: bool = False  # it holds a mask's fill, so fp16 clamps it to ±65504 and never overflows


@dataclass(frozen=True)
class Cache:
    """A KV cache. It is allocated at its maximum length, in a type that the compiler chooses."""

    output: str
    input: View  # its contents at the start of a run
    dtype: str  # in the model
    ring: str | None = None  # of a sliding window, the int32 buffer with the row at which it begins

    @property
    def port(self) -> Port:
        """As the model takes it."""
        return Port(self.input.name, self.input.buffer, self.dtype, self.input.shape)


@dataclass(frozen=True)
class Rounding:
    """A node whose operands or results a launch rounds, beyond what the types of views show."""

    node: str
    to: Format
    clamped: bool = False  # as for a view
    operands: bool = True
    result: bool = True
    loads: tuple[str, ...] = ()  # operands that it rounds before it applies the model's scale
    block: int = 0  # if any, each so many of its first operand's last axis become scaled bytes


@dataclass(frozen=True)
class Estimate:
    """What the compiler's cost model makes of a launch, at the upper bounds. For reports only."""

    cost: float  # it ranks launches, and is no measured time
    bound: str  # the resource that takes longest, such as "DRAM" or "launch overhead"
    precisions: tuple[str, ...] = ()  # of its matrix products
    missed: tuple[str, ...] = ()  # in words, each fast kernel that it missed, and why


@dataclass(frozen=True)
class Launch:
    """One kernel launch. It is skipped when its grid is empty."""

    name: str  # unique, and derived from the layer's name
    kernel: str  # the extern "C" symbol, which launches with the same code share
    kind: str
    nodes: tuple[str, ...]  # the ONNX nodes it covers, such as 'Conv "/conv1/Conv"'
    grid: tuple[Size, Size, Size]
    threads: int
    shared_bytes: int
    cluster: tuple[int, int, int]
    arguments: tuple[str, ...]  # identifiers of buffers (pointers) and of dimensions (int32)
    writes: tuple[str, ...]  # the buffers among them that it changes, not counting fault flags
    results: tuple[View, ...]  # in the order that it computes them
    operations: int  # arithmetic at the upper bounds, a multiply-add counting two
    bytes: int  # the least memory traffic at the upper bounds
    tile: str = ""  # for people
    reason: str = ""  # for a convolution, why it does or does not use Winograd
    roundings: tuple[Rounding, ...] = ()
    when: str = ""  # for people: the condition of its branch, without which its grid is empty
    mma: Mma | None = None  # the fastest type in which it multiplies on tensor cores
    estimate: Estimate | None = None  # Releases before 0.3.0 recorded none.


@dataclass(frozen=True)
class Entry:
    """An entry point, NAME_<name> in C. Its fields mean the same as a Plan's do for `run`."""

    name: str
    dimensions: tuple[Dimension, ...]
    constraints: tuple[Constraint, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    launches: tuple[Launch, ...]
    states: tuple[State, ...] = ()


@dataclass(frozen=True)
class Weight:
    """A trained weight."""

    name: str
    dtype: str  # in the model; its master is float32
    shape: tuple[int, ...]
    start: int  # in elements of the masters, the gradients and each array of moments
    readers: tuple[str, ...] = ()  # the nodes that apply it to the data


@dataclass(frozen=True)
class Classes:
    """An input of the loss that holds class labels."""

    input: str
    count: int
    ignored: int | None = None  # the label that is left out of the loss
    output: str | None = None  # the scores, with the classes along `axis`
    axis: int = 1


@dataclass(frozen=True)
class LossTerm:
    """One output's term of the loss: its sum, or a criterion on it and a target."""

    output: str
    weight: float
    criterion: str | None
    source: str  # the tensor that the loss reads: the output, or the logits before it
    axis: int | None = None  # of the classes
    scores: Scores = "logits"  # what the source holds, for cross-entropy and bce
    moves: tuple[str, ...] = ()  # results of the nodes that rearrange the source into the output

    @property
    def target(self) -> str:
        return f"{self.output}.target"


@dataclass(frozen=True)
class Training:
    """The entry point `backward` accumulates gradients, and `repack` runs after the solver."""

    optimizer: Literal["sgd", "adamw"]
    weights: tuple[Weight, ...]
    elements: int  # of all the weights, with the padding between them
    loss_scale: float  # the initial one; a scale of 1 never changes
    signature: str  # in hexadecimal: identifies the model and the weights that a snapshot is of
    masters: str  # this and the next three are identifiers of buffers
    progress: str  # as in runtime_c/ops/solver.cuh
    moments: str
    gradients: str
    bytes: int  # of the space "training"
    snapshot_bytes: int  # without the file's header
    classes: tuple[Classes, ...] = ()
    terms: tuple[LossTerm, ...] = ()


@dataclass(frozen=True)
class Arithmetic:
    """The products of one type in a run, at the upper bounds, a multiply-add counting two."""

    precision: Precision
    operations: int


@dataclass(frozen=True)
class Plan:
    name: str
    precision: str  # the loosest arithmetic in it: fp32, tf32, fp16, bf16 or int8
    archs: tuple[str, ...]  # empty for the default, sm_80 and later
    capability: int  # the least that a GPU must have, such as 80
    dimensions: tuple[Dimension, ...]
    constraints: tuple[Constraint, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    buffers: tuple[Buffer, ...]
    launches: tuple[Launch, ...]
    weights_bytes: int  # on the device, so without the file's header
    workspace_bytes: int
    format_version: int = FORMAT_VERSION
    states: tuple[State, ...] = ()
    layout_hash: str = "0"  # in hexadecimal: identifies the code that the weights are packed for
    release: str = VERSION  # of the nncc that compiled it
    persistent_bytes: int = 0  # of the buffers in the handle that outlive a run
    entries: tuple[Entry, ...] = ()  # besides `run`, over the same weights, arena and handle
    tolerance: float | None = None  # the build's --tolerance
    training: Training | None = None
    cameras: tuple[Camera, ...] = ()
    caches: tuple[Cache, ...] = ()
    faults: tuple[Fault, ...] = ()
    fault_buffer: str | None = None  # an int32 for each fault, as runtime_c/host/state.h describes
    max_error: float | None = None  # the bound on each output's error, if the build measures that
    arithmetic: tuple[Arithmetic, ...] = ()
    raised: tuple[Raised, ...] = ()  # the layers that have more precision than was asked for
    estimated_for: str = ""  # in words, the GPU that the cost model assumed

    @property
    def shares(self) -> str:
        """Each precision's share of the arithmetic, as text."""
        total = sum(x.operations for x in self.arithmetic)
        shares = (f"{100 * x.operations / total:.3g}% {x.precision}" for x in self.arithmetic)
        return ", ".join(shares)

    @property
    def arguments(self) -> tuple[Port, ...]:
        """The model's inputs that are dimensions here."""
        return tuple(x.input for x in self.dimensions if x.input)

    @property
    def lengths(self) -> tuple[Dimension, ...]:
        """The dimensions that are lengths of KV caches."""
        return tuple(x for x in self.dimensions if x.kept)

    @property
    def feeds(self) -> tuple[Port, ...]:
        """All the model's inputs."""
        return *self.inputs, *self.arguments, *(x.port for x in self.caches)

    @property
    def carried(self) -> dict[str, str]:
        """Each input that is state, with the output that feeds it."""
        cached = {x.input.name: x.output for x in self.caches}
        return {x.input: x.output for x in self.states} | cached

    @property
    def all_launches(self) -> tuple[Launch, ...]:
        return self.launches + tuple(x for entry in self.entries for x in entry.launches)

    @property
    def entry_points(self) -> dict[str, "Plan"]:
        """Each entry point by name, as a plan that has it in the place of `run`."""
        views = {x.name: replace(self, **vars(x)) for x in self.entries}
        return {"run": self} | {key: replace(x, name=self.name) for key, x in views.items()}
