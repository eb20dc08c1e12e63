"""Offers the blockwise GEMM for a product of rounded rows, and the launch that rounds those."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from nncc.base.dtypes import FLOAT32
from nncc.compiler.ir import algebra
from nncc.compiler.ir.algebra import Dim, high
from nncc.compiler.ir.products import volume
from nncc.compiler.ir.program import Program
from nncc.compiler.ir.program.launch import Function, Functor, Launch
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.quantised.blocks import (
    INT8,
    RoundedRows,
    WeightBlock,
    rounded_rows_in,
    weight_block,
)
from nncc.compiler.ir.quantised.levels import dequantised
from nncc.compiler.ir.quantised.nibbles import WORD, unpacking
from nncc.compiler.ir.rewrite import spread, substitute
from nncc.compiler.ir.scalar import Value
from nncc.compiler.ir.tensor import loads
from nncc.compiler.kernels.blockwise import rounding
from nncc.compiler.kernels.blockwise.tiles import Problem, store_width, timed, usage
from nncc.compiler.kernels.common.candidate import Context, LayoutPreferences, Offers
from nncc.compiler.kernels.common.formulas import bytes_read
from nncc.compiler.kernels.common.functors import (
    elements,
    flat,
    flat_vectors,
    in_vectors,
    parameter,
)
from nncc.compiler.kernels.common.launch import launch_of, offers
from nncc.compiler.kernels.common.pack import is_packable, table
from nncc.compiler.kernels.common.product import Gemm, gemm_of
from nncc.compiler.kernels.common.tile import Tile
from nncc.compiler.kernels.common.tuning import tuning_key
from nncc.compiler.kernels.gemm import family as gemm_family

ONE = elements(1)


def layout_preferences(stage: Stage, program: Program) -> LayoutPreferences | None:
    """K lies last, but in the rows' scales, of which a step reads one for each row."""
    if isinstance(levels := stage.targets[0], RoundedRows):
        read = loads(levels.floats)
        along = (
            [n for n, i in enumerate(x.index) if levels.axes[1] in algebra.symbols(i)] for x in read
        )
        return [
            (x.tensor, found[0]) for x, found in zip(read, along, strict=True) if len(found) == 1
        ]
    if not stage.form or (rows := rounded_rows_in(stage.form.a)) is None:
        return None
    usual = gemm_family.layout_preferences(stage, program) or []
    return [(x, 1 if x is rows.scales else axis) for x, axis in usual]


def candidates(stage: Stage, context: Context) -> Offers:
    if isinstance(stage.targets[0], RoundedRows):
        yield from rounding.candidates(stage, stage.targets[0], context)
    if not stage.form or (rows := rounded_rows_in(stage.form.a)) is None:
        return
    gemm = context.analysed(gemm_of, stage)
    k = high(rows.shape[1])
    weights = weight_block(_column(gemm), parameter("block", k // rows.block).dim, rows.block)
    assert weights
    sizes = {"m": gemm.key.m, "n": gemm.key.n, "k": k, "block": rows.block, "bits": weights.bits}
    zeros, moved = weights.has_zeros, bytes_read(gemm.form.b, context.layouts)
    problem = Problem(**sizes, has_zeros=zeros, weight_bytes=moved, epilogue=gemm.storing())
    key, build = tuning_key(**sizes, zeros=zeros), partial(_launches, gemm, rows, weights, problem)
    tiles = timed(problem, context.target)
    yield from offers("blockwise", [stage], None, key, tiles, build, demanded_by="--precision int8")


def _column(gemm: Gemm) -> Callable[[Dim], Value]:
    b = substitute(gemm.form.b, flat(column=gemm.form.n))
    return lambda k: substitute(b, spread(gemm.form.k, k))


def _words(gemm: Gemm, bits: int) -> Function:
    """The weights as they lie, or in the table that a GEMV of them would read too."""
    deep, column = parameter("deep", volume(gemm.form.k)), _column(gemm)
    if bits == 4:
        four = elements(4)
        nibbles = unpacking(column(8 * in_vectors("k", deep.extent // 8, four)))
        assert nibbles
        return Function(nibbles.word, four, WORD, copies=True)
    found = dequantised(
        column(deep.dim // 32 * 32 + (within := parameter("within", 32)).dim), [within]
    )
    assert found
    x, order = (
        substitute(found.levels, {within: deep.dim % 32}),
        (parameter("column", volume(gemm.form.n)), deep),
    )
    x, piece = table(x, order, x.dtype) if is_packable(x, order) else x, elements(16)
    x = substitute(x, {deep: in_vectors("k", deep.extent, piece)})
    return Function(x, piece, found.levels.dtype, copies=True)


def _launches(
    gemm: Gemm, rows: RoundedRows, weights: WeightBlock, problem: Problem, tile: Tile
) -> list[Launch]:
    form, piece, element = gemm.form, elements(16), elements(store_width(problem))
    m, n, place = volume(form.m), volume(form.n), flat(row=form.m)
    [line] = (x.index[0] for x in loads(substitute(form.a, place)) if x.tensor is rows)
    levels = rows.at(line, in_vectors("k", problem.k, piece))
    row_scale = rows.scales.at(parameter("block", problem.k // problem.block).dim, line)
    gain = 2 ** (
        8 - weights.bits
    )  # The kernel makes signed bytes, with four bits in the high half.
    zero = weights.zero * gain - 128 * weights.is_unsigned
    functions = {
        "load_a": Function(levels, piece, INT8, copies=True),
        "row_scale": Function(row_scale, ONE, FLOAT32),
        "words": _words(gemm, problem.bits),
        "scale": Function(weights.scale / gain, ONE, FLOAT32),
    }
    functions |= {"zero": Function(zero, ONE, FLOAT32)} if problem.has_zeros else {}
    functions |= gemm.functions(place | flat_vectors(form.n, element), element)
    eight = f"EightBitWeights</*IsUnsigned=*/{str(weights.is_unsigned).lower()}>"
    settings: dict[str, object] = {
        "problem": problem,
        "width": element.extent,
        "steps": problem.k // tile.k,
    }
    settings |= {"format": "FourBitWeights" if problem.bits == 4 else eight}
    functor, target = (
        Functor("blockwise", settings, {"M": m, "N": n}, functions),
        gemm.context.target,
    )
    used, grid = usage(problem, tile, target), (tile.blocks(m, n), gemm.operations)
    held = target.resident_blocks(tile.threads, used.shared_bytes, max(used.counts.registers, 128))
    return [launch_of("blockwise", functor, [gemm.stage], used, *grid, tile, resident_blocks=held)]
