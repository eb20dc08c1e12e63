"""Offers the GEMM kernel for a matrix product or a convolution, and generates its functions."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from nncc.base.dtypes import DType
from nncc.compiler.ir import algebra, scalar
from nncc.compiler.ir.algebra import ceil_div
from nncc.compiler.ir.products import Form, volume
from nncc.compiler.ir.program import Program
from nncc.compiler.ir.program.launch import Function, Functor, Launch, Prologue
from nncc.compiler.ir.program.output_tile import OutputTile
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.quantised.levels import masked
from nncc.compiler.ir.rewrite import spread, substitute
from nncc.compiler.ir.scalar import Value
from nncc.compiler.ir.tensor import Constant, Load, loads
from nncc.compiler.kernels.common.candidate import Context, Declined, LayoutPreferences, Offers
from nncc.compiler.kernels.common.copy import Copy
from nncc.compiler.kernels.common.cost import stays_in_cache
from nncc.compiler.kernels.common.epilogue import recomputed
from nncc.compiler.kernels.common.functors import (
    elements,
    flat,
    flat_vectors,
    in_vectors,
    parameter,
    vector_width,
)
from nncc.compiler.kernels.common.launch import launch_of, offers
from nncc.compiler.kernels.common.mma import is_narrow
from nncc.compiler.kernels.common.pack import is_packable, pack, stays_in_place, table
from nncc.compiler.kernels.common.product import Gemm, gemm_of
from nncc.compiler.kernels.common.tile import Tile
from nncc.compiler.kernels.common.tuning import method_choice
from nncc.compiler.kernels.gemm.tiles import Problem, problem_of, store_width, timed, usage


def layout_preferences(stage: Stage, program: Program) -> LayoutPreferences | None:
    """Operands are copied along K, so that axis should lie last."""
    if not (form := stage.form) or not form.n:
        return None
    return [(load.tensor, axis) for load in loads(form.a, form.b) for axis in _k_axis(load, form)]


def candidates(stage: Stage, context: Context) -> Offers:
    if not stage.form:
        return
    if not suits_tiles(gemm := context.analysed(gemm_of, stage)):
        yield from [Declined("too few filters in a group, or outputs, to tile")] * stage.convolves
        return
    problem, method = problem_of(gemm), method_choice(gemm.key, "gemm")
    tiles = timed(problem, context.target)
    yield from offers("gemm", [stage], method, gemm.key, tiles, partial(tiled, gemm, problem))


def suits_tiles(gemm: Gemm) -> bool:
    """If not, it is a reduction: a depthwise convolution, or a vector that tiles would only pad."""
    size = gemm.mma.a.itemsize
    reduced = size < gemm.accumulator.dtype.itemsize or is_narrow(gemm.mma.a)
    return bool(gemm.key.n >= 4 and (reduced or (size >= 4 and gemm.key.m > 2)))


def _k_axis(load: Load, form: Form) -> list[int]:
    used, moving = [algebra.symbols(i) for i in load.index], {*form.m, *form.n}
    axes = [n for n, s in enumerate(used) if not s.isdisjoint(form.k) and s.isdisjoint(moving)]
    return axes if len(axes) == 1 else []


def _output_tile(gemm: Gemm, tile: Tile) -> OutputTile | None:
    """Split-K slices share the epilogue by fragments, and in a cluster no block has all of them."""
    if tile.split_k > 1 or tile.mma.accumulator_bytes != 4:
        return None
    form, span = gemm.form, tile.warp_m if tile.slices == 1 else 16
    return OutputTile(
        gemm.place, form.batch, form.m, form.n, (tile.m,), tile.n, span, reuses_memory=True
    )


def tiled(gemm: Gemm, problem: Problem, tile: Tile, exact: bool = True) -> list[Launch]:
    """Unless it is `exact`, a later launch recomputes the results that are not finite."""
    form, mma, steps, target = gemm.form, tile.mma, tile.steps(problem.k), gemm.context.target
    batch, m, n, k = map(volume, (form.batch, form.m, form.n, form.k))
    term = parameter("k", steps * tile.split_k * tile.k)
    order = parameter("matrix", batch), parameter("column", n), term

    def packed(x: Value, growth: int, dtype: DType) -> Value:
        if loads(x) and is_packable(x, order):
            return table(x, order, dtype)
        # A scale for each block of weights must not become one for each weight.
        return pack(x, order, min(growth, 2) if stays_in_place(x) else growth)

    def loader(x: Value, copy: Copy, dtype: DType) -> Function:
        piece = elements(copy.piece // dtype.itemsize)
        x = substitute(x, {term: in_vectors("k", term.extent, piece)})
        return Function(x, piece, dtype, copies=True)

    rows, exists = flat(matrix=form.batch, row=form.m), scalar.holds(k - 1 - term.dim)
    place = rows | flat(column=form.n) | spread(form.k, term.dim)
    a = packed(masked(exists, substitute(form.a, place)), 1, mma.a)
    b = packed(scalar.where(exists, substitute(form.b, place), 0), term.high, mma.b)
    functions = {"load_a": loader(a, problem.a, mma.a), "load_b": loader(b, problem.b, mma.b)}
    if exact and gemm.must_recompute(mma, form.has_gaps):
        functions["term"] = recomputed(a, b, exists & substitute(form.present, place), {})
    element = elements(vector_width(n, min(mma.vector, store_width(problem, tile))))
    functions |= gemm.functions(rows | flat_vectors(form.n, element), element)

    settings = {"problem": problem, "width": element.extent, "most_steps": steps}
    settings["b_is_weights"] = all(isinstance(x.tensor, Constant) for x in loads(form.b))
    b_bytes = problem.batch * problem.n * problem.k * mma.b.itemsize
    settings["prefetches"] = stays_in_cache(b_bytes, target)
    sizes = {"batches": batch, "M": m, "N": n, "steps": ceil_div(k, tile.k * tile.split_k)}
    functor = Functor("gemm", settings, sizes, functions, output_tile=_output_tile(gemm, tile))
    if problem.a.piece == 16 and problem.a.asynchronous:
        # A prologue's loads hit a cache, and wait beside those of B.
        loaded = tile.m, tile.m * steps * tile.k_vectors, steps / 4 * (steps > tile.stages)
        functor = replace(functor, prologue=Prologue("load_a", *loaded))
    used = usage(problem, tile, target)
    held = target.resident_blocks(tile.threads, used.shared_bytes, max(used.counts.registers, 128))
    grid = batch * tile.blocks(m, n), gemm.operations
    return [launch_of("gemm", functor, [gemm.stage], used, *grid, tile, resident_blocks=held)]
