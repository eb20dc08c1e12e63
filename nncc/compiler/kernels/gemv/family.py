"""The GEMV kernel, for a few rows times weights: a thread group reads the weights of one output."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from math import ceil

from nncc.base.dtypes import computed_as
from nncc.compiler.ir.algebra import Dim, ceil_div, high, symbols
from nncc.compiler.ir.persistent import Changing
from nncc.compiler.ir.products import is_routed, volume
from nncc.compiler.ir.program.choices import Configuration
from nncc.compiler.ir.program.launch import Function, Functor, Launch, Prologue
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.program.storage import main_load
from nncc.compiler.ir.quantised.nibbles import unpacking
from nncc.compiler.ir.rewrite import substitute
from nncc.compiler.ir.tensor import loads
from nncc.compiler.kernels.common.candidate import Context, Offers
from nncc.compiler.kernels.common.cost import Counts, Resources
from nncc.compiler.kernels.common.formulas import arithmetic, bytes_read
from nncc.compiler.kernels.common.functors import (
    Place,
    elements,
    flat,
    in_vectors,
    padded,
    parameter,
)
from nncc.compiler.kernels.common.launch import launch_of, offers
from nncc.compiler.kernels.common.pack import pack, stays_in_place
from nncc.compiler.kernels.common.product import Gemm, gemm_of, only_source
from nncc.compiler.kernels.common.tuning import method_choice, tuning_key
from nncc.compiler.kernels.gemv.formats import ONE, Column, Weights, weights_of

MOST_ROWS = 8  # beyond which the GEMM kernel is sure to win, unless it must unpack its weights
THREADS, HELD_REGISTERS = 128, 48  # the latter for weights that are on their way
GROUP_SIZES = (2, 4, 8, 16, 32)  # two threads read a whole sector
SPARE_BYTES = 128  # of shared memory: for a normalisation's statistics, and a table of codes
START, STAGING = 70, 4  # instructions: of a warp around its loop, and for a value of the row


@dataclass(frozen=True)
class Gemv:
    gemm: Gemm
    m: Dim
    n: int
    chunks: int  # of weights along K; a thread loads a chunk at a time
    a: Function
    weights: Weights
    outputs: Place
    is_routed: bool  # the data picks its weights, so each row has columns of its own
    gate: Gemv | None = None

    @property
    def stages(self) -> list[Stage]:
        return [x.gemm.stage for x in (self.gate, self) if x]

    def functions(self) -> dict[str, Function]:
        found = {"load_a": self.a, **self.weights.functions()}
        found |= self.gemm.functions(self.outputs, ONE)
        if gate := self.gate:  # whose result takes the place of the residual
            del found["residual"]
            found |= {f"gate_{k}": x for k, x in gate.weights.functions().items() if k != "code"}
            result = substitute(pack(gate.gemm.finished(ONE), [*gate.outputs]), gate.outputs)
            found["gate"] = Function(result, ONE, computed_as(result.dtype))
        return found


def gemv_of(stage: Stage, context: Context) -> Gemv | None:
    if not (given := stage.form) or context.program.counts_of_outputs(stage):
        return None
    routed, weights = is_routed(given.b), loads(given.b)
    if not routed and (given.batch or not weights or not all(x.tensor.known for x in weights)):
        return None
    if routed and any(isinstance(x.tensor, Changing) for x in weights):
        return None
    m, n, k = map(volume, (given.batch + given.m, given.n, given.k))
    shares_weights = high(volume(given.m)) > MOST_ROWS and not unpacking(given.b)
    if given.has_gaps or not high(m) or shares_weights or symbols(n, k):
        return None

    gemm = context.analysed(gemm_of, stage)
    form, outputs = gemm.form, flat(row=gemm.form.batch + gemm.form.m, column=gemm.form.n)
    axes = given.k if stays_in_place(form.b) or unpacking(form.b) else form.k
    b, number = substitute(form.b, outputs), parameter("column", high(m) * n if routed else n)
    if routed:
        b = substitute(
            b, {parameter("row", m): number.dim // n, parameter("column", n): number.dim % n}
        )
    column = Column(b, number, axes, high(k))
    if not (found := weights_of(column, gemm.mma, context.layouts)):
        return None

    kind, chunks = found.format, high(column.chunk(found.format.span).extent)
    element = elements(kind.piece)
    row = padded(substitute(form.a, outputs), axes, in_vectors("k", chunks * kind.span, element))
    return Gemv(gemm, m, high(n), chunks, Function(row, element, kind.row), found, outputs, routed)


def gated(own: Gemv, context: Context) -> Gemv | None:
    """With the GEMV of the same row that only its epilogue reads, as in SwiGLU."""
    read = main_load(own.gemm.epilogue)
    if read is None or not (stage := only_source(read, own.gemm.stage.bodies, context)):
        return None
    if not (gate := context.analysed(gemv_of, stage)) or gate.weights.format != own.weights.format:
        return None
    alike = (
        (gate.a, own.a),
        (gate.is_routed, own.is_routed),
        (substitute(gate.gemm.place, gate.outputs), substitute(read, own.outputs)),
        (gate.weights.ready.get("code"), own.weights.ready.get("code")),
    )
    return replace(own, gate=gate) if all(a is b or a == b for a, b in alike) else None


def candidates(stage: Stage, context: Context) -> Offers:
    alone = context.analysed(gemv_of, stage)
    for found in filter(None, (alone, gated(alone, context)) if alone else ()):
        sizes = {"m": high(found.m), "n": found.n, "chunks": found.chunks}
        key = tuning_key(**sizes, format=found.weights.format.name, gated=bool(found.gate))
        method = None if found.gate else method_choice(found.gemm.key, "gemv")
        used = {Configuration(group_size=size): _usage(found, size) for size in GROUP_SIZES}
        fitting = (x for x in used if used[x].shared_bytes <= context.target.shared_bytes)
        timed = ((tile, used[tile].time(context.target)) for tile in fitting)
        build, more = partial(_launches, found), {"block": (THREADS, 1), "takes_prologue": True}
        yield from offers("gemv", found.stages, method, key, timed, build, **more)


def _batches(found: Gemv, group_size: int) -> tuple[int, int]:
    """How many times a thread loads chunks of weights before it multiplies, and how many chunks."""
    steps = ceil(found.chunks / group_size)
    count = ceil(steps / (HELD_REGISTERS // found.weights.format.registers // len(found.stages)))
    return count, ceil(steps / count)


def _usage(found: Gemv, group_size: int) -> Resources:
    form, kind, matrices = found.gemm.form, found.weights.format, len(found.stages)
    layouts, epilogue = found.gemm.context.layouts, found.gemm.storing()
    (batches, held), columns = _batches(found, group_size), THREADS // group_size
    steps, pieces = THREADS // 32 * batches * held, found.chunks * kind.span // kind.piece
    is_whole = found.weights.ready and not found.is_routed
    weights = bytes_read(form.b, layouts) if is_whole else 16 * found.chunks * found.n
    rows = bytes_read(form.a, layouts)
    staging = ceil(pieces / 32) * kind.piece * (STAGING + arithmetic(form.a, kind.row, layouts))
    # A warp's groups read the same values of the row, but different lines of the weights.
    lines = kind.wavefronts + 32 // min(group_size, 8) * (1 + (kind.registers > 4))
    own = staging + THREADS / 32 * (START + epilogue.instructions)
    counts = Counts(
        own + steps * kind.instructions * matrices,
        matrices * weights * min(columns / found.n, 1) + rows / high(found.m),
        steps * (kind.shared_bytes // 16 * max(2, group_size // 8) + lines * matrices),
        dependent_loads=batches + ceil(pieces / THREADS),
    )
    blocks = high(found.m) * ceil(found.n / columns)
    moved = high(volume(form.batch)) * matrices * weights + rows + epilogue.dram_bytes
    return Resources(blocks, THREADS, moved, counts, found.chunks * kind.shared_bytes + SPARE_BYTES)


def _launches(found: Gemv, tile: Configuration) -> list[Launch]:
    batch, sizes = _batches(found, tile.group_size)[1], {"M": found.m, "N": found.n}
    settings = {"chunks": found.chunks, "batch": batch, "format": found.weights.format.name}
    settings["routed"] = found.is_routed
    functor = Functor("gemv", settings, sizes, found.functions(), prologue=Prologue("load_a"))
    blocks = found.m * ceil_div(found.n, THREADS // tile.group_size)
    used = _usage(found, tile.group_size)
    grid = blocks, len(found.stages) * found.gemm.operations
    return [launch_of("gemv", functor, found.stages, used, *grid, tile, resident_blocks=4)]
