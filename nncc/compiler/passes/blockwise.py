"""In int8, rounds to bytes the activations that meet quantised weights, with no calibration.

Each row gets a scale for each block of K, computed as the model runs. So an outlying channel costs
digits only to the others in its block. A few rows are bound by their weights, and stay floats.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from nncc.base.dtypes import FLOAT32, SIXTEEN_BITS, is_float
from nncc.base.options import Options
from nncc.compiler.arithmetic import product_origins
from nncc.compiler.ir import algebra, scalar
from nncc.compiler.ir.algebra import Dim, Shape, Symbol, high
from nncc.compiler.ir.calls import Count
from nncc.compiler.ir.node import Node
from nncc.compiler.ir.products import Axes, Form, product_in, reads_only_constants, volume
from nncc.compiler.ir.program import Program
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.program.storage import Layouts, main_load
from nncc.compiler.ir.quantised.blocks import BLOCKS, RoundedRows, WeightBlock, weight_block
from nncc.compiler.ir.quantised.levels import dequantised
from nncc.compiler.ir.rewrite import spread, substitute, swap
from nncc.compiler.ir.scalar import Product, Value
from nncc.compiler.ir.tensor import axes, loads
from nncc.compiler.kernels.common.target import Target
from nncc.compiler.passes.precision import matched, named_stages

FEWEST_ROWS, FEWEST_COLUMNS = 48, 32  # With fewer rows, an Orin waits for the weights.
# In the time of one multiply-add in fp16: the least saving that is worth a loss of digits, and what
# it takes to round one activation in a launch of its own.
LEAST_SAVING, ROUNDING = 1 << 22, 128


@dataclass(frozen=True)
class _Layer:
    stage: Stage
    node: Node
    product: Product
    row: Dim  # of its activations, over the stage's axes
    activations: tuple[Value, Shape, int]  # as a matrix: its formula, its shape and its block
    saving: float  # in the time of one multiply-add in fp16


def round_activations(program: Program, options: Options, target: Target) -> Program:
    """Layers that read the same activations share their bytes."""
    if options.precision != "int8" or not target.tensor_cores:
        return program
    nodes, raised = product_origins(program), {x.name for x in options.raised}
    halved = (x for x, precision in program.precisions.items() if precision in SIXTEEN_BITS)
    layers = [x for stage in halved if (x := _layer(stage, nodes)) and str(x.node) not in raised]
    patterns = options.keep_fp16 if layers else ()
    kept = named_stages(program, dict.fromkeys(matched(program, "--keep-fp16", patterns), ""))
    sharing = defaultdict(list)
    for layer in (x for x in layers if x.stage not in kept):
        sharing[layer.activations, program.guards.get(layer.stage)].append(layer)

    replaced: dict[Stage, list[Stage]] = {}
    for (activations, _), readers in sharing.items():
        if sum(x.saving for x in readers) >= _price(*activations[:2], program):
            first, levels = readers[0], RoundedRows.of(*activations, readers[0].node)
            replaced |= {x.stage: [_reading(x, levels)] for x in readers}
            rounding = [Stage((x,), (x.body,), (first.node,)) for x in (levels.scales, levels)]
            replaced[first.stage][:0] = rounding
    stages = tuple(x for stage in program.stages for x in replaced.get(stage, [stage]))
    precisions = {replaced.get(x, [x])[-1]: own for x, own in program.precisions.items()}
    return replace(program, stages=stages, precisions=precisions)


def _layer(stage: Stage, nodes: Mapping[Axes, Node]) -> _Layer | None:
    """The checks know such a layer as a node whose first input is rounded along its last axis."""
    form, product = stage.form, product_in(stage.bodies[0])
    if not form or product is None or product.variables not in nodes or form.batch or form.has_gaps:
        return None
    node, (a, b) = nodes[product.variables], product.factors
    m, n, k = map(volume, (form.m, form.n, form.k))
    if node.operator not in ("MatMul", "MatMulNBits", "Gemm") or node.attributes.get("transA"):
        return None
    if reads_only_constants(a) or not reads_only_constants(b) or not is_float(product.dtype):
        return None
    if dequantised(a) or any(isinstance(x, Count) for x in algebra.symbols(m) | a.symbols):
        return None
    if algebra.symbols(n, k) or high(m) < FEWEST_ROWS or high(n) < FEWEST_COLUMNS:
        return None
    if not (found := _block(form)) or (share := _time_in_int8(*found)) >= 1:
        return None
    rows = Layouts().sorted(form.m, main_load(form.a))
    row, column = axes((m, k))
    floats = substitute(form.a, spread(rows, row.dim) | spread(form.k, column.dim)).cast(FLOAT32)
    place = algebra.flatten([_in_axes(x, form) for x in rows], [x.extent for x in rows])
    return _Layer(
        stage, node, product, place, (floats, (m, k), found[0]), (1 - share) * high(m * n * k)
    )


def _block(form: Form) -> tuple[int, WeightBlock] | None:
    """The longest in which the weights have one scale."""
    k = high(volume(form.k))
    for block in (x for x in BLOCKS if k % x == 0):
        number = scalar.variable("block", k // block).dim
        if found := weight_block(lambda at: substitute(form.b, spread(form.k, at)), number, block):
            return block, found
    return None


def _time_in_int8(block: int, weights: WeightBlock) -> float:
    """As a share of that in fp16, where 32 terms keep a tensor core busy for 16 cycles.

    In int8 that is 8, unless it takes longer to issue the loads and the scaling of the four sums.
    """
    return max(9, 4.5 + 4.5 * (2 + weights.has_zeros) * 32 / block) / 16


def _price(floats: Value, shape: Shape, program: Program) -> float:
    """A launch that is no product can round its own results."""
    sources = [x for load in loads(floats) for x in program.writers.get(load.tensor, ())]
    is_apart = not sources or any(x.form for x in sources)
    return LEAST_SAVING + is_apart * ROUNDING * high(algebra.product(shape))


def _in_axes(digit: Symbol, form: Form) -> Dim:
    """One of the form's axes, in terms of the stage's axis from which it was split."""
    [(axis, whole)] = (x for x in form.splits.items() if digit in algebra.symbols(x[1]))
    stride = algebra.substitute(whole, {digit: digit.dim + 1}) - whole
    return axis.dim // stride % digit.extent


def _reading(layer: _Layer, levels: RoundedRows) -> Stage:
    product, [body] = layer.product, layer.stage.bodies
    [k] = product.variables
    a = scalar.retype(levels.restored(layer.row, k.dim), product.dtype)
    rounded = scalar.bind(Product, "add", [k], a * product.factors[1])
    return replace(layer.stage, bodies=(swap(body, product, rounded),))
