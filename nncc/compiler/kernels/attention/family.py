"""Offers the fused attention kernel, and generates its functions and those of its split-K join."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from nncc.base.dtypes import FLOAT32
from nncc.compiler.ir.algebra import Symbol, ceil_div, high
from nncc.compiler.ir.products import volume
from nncc.compiler.ir.program import Program
from nncc.compiler.ir.program.launch import Function, Functor, Launch
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.program.storage import main_load, store
from nncc.compiler.ir.rewrite import expand, substitute, swap
from nncc.compiler.ir.scalar import Value
from nncc.compiler.ir.tensor import Tensor
from nncc.compiler.kernels.attention.pattern import Attention, match
from nncc.compiler.kernels.attention.tiles import Problem, timed, usages
from nncc.compiler.kernels.common.candidate import Context, LayoutPreferences, Offers
from nncc.compiler.kernels.common.epilogue import rare
from nncc.compiler.kernels.common.formulas import arithmetic
from nncc.compiler.kernels.common.functors import (
    elements,
    flat,
    flat_vectors,
    given,
    in_vectors,
    padded,
    parameter,
    vector_width,
)
from nncc.compiler.kernels.common.launch import launch_of, offers
from nncc.compiler.kernels.common.mma import is_narrow
from nncc.compiler.kernels.common.product import Gemm, gemm_of
from nncc.compiler.kernels.common.tile import Tile, round_up
from nncc.compiler.kernels.common.tuning import method_choice, tuning_key

TIE = 0.05  # microseconds: a tie goes to a kernel that keeps the probabilities in float32


def layout_preferences(stage: Stage, program: Program) -> LayoutPreferences | None:
    """Unlike the GEMM kernel, it reads its values by rows, as they lie."""
    return [] if match(stage, program) else None


def candidates(stage: Stage, context: Context) -> Offers:
    if not (found := match(stage, context.program)) or context.program.counts_of_outputs(stage):
        return
    gemm = context.analysed(gemm_of, stage)
    sizes = {"heads": gemm.key.batch, "queries": gemm.key.m, "keys": high(volume(gemm.form.k))}
    sizes["key_width"] = round_up(high(found.product.extent), 16)
    sizes["value_width"] = round_up(gemm.key.n, 16)
    head = context.layouts.sorted(found.product.variables, main_load(found.query))
    operands = (found.query, head), (found.key, head), (gemm.form.b, gemm.form.n)
    copies = tuple(gemm.copying(*operand) for operand in operands)
    score = swap(found.score, found.product, gemm.accumulator)
    costs = copies, arithmetic(score, gemm.mma.a, context.layouts), gemm.storing()
    problem, key = Problem(gemm.mma, *costs, **sizes), tuning_key(**sizes, mma=gemm.mma.name)
    stages, method = [*found.absorbed, stage], method_choice(key, "attention")
    tiles, build = timed(problem, context.target), partial(_launches, found, gemm, problem)
    tiles = ((tile, cost + TIE * is_narrow(tile.mma.a)) for tile, cost in tiles)
    yield from offers("attention", stages, method, key, tiles, build, block=None)


def _launches(found: Attention, gemm: Gemm, problem: Problem, tile: Tile) -> list[Launch]:
    form, vector, stages = gemm.form, elements(tile.mma.vector), [*found.absorbed, gemm.stage]
    heads, m, keys, n = map(volume, (form.batch, form.m, form.k, form.n))
    query = flat(head=form.batch, row=form.m)
    place = query | flat(key=form.k)

    def operand(x: Value, axes: Sequence[Symbol], width: int) -> Function:
        x = padded(substitute(x, place), axes, in_vectors("k", width, vector))
        return Function(x, vector, tile.mma.a, copies=True)

    head = gemm.context.layouts.sorted(found.product.variables, main_load(found.query))
    pair, element = elements(vector_width(keys, 2)), elements(vector_width(n, 2))
    score = expand(found.score, {found.product: given("acc", found.score.dtype, pair)})
    score = substitute(score, query | flat_vectors(form.k, pair))
    outputs = query | flat_vectors(form.n, element)
    epilogue, result = (substitute(x, outputs) for x in (gemm.finished(element), gemm.place))
    exact = {
        "logit": rare(substitute(found.score, place)),
        "element": rare(substitute(form.b, place | flat(column=form.n))),
    }
    functions = {
        "query": operand(found.query, head, problem.key_width),
        "key": operand(found.key, head, problem.key_width),
        "value": operand(form.b, form.n, tile.n),
        "score": Function(score, pair, FLOAT32, rough=is_narrow(tile.mma.a)),
    }
    finish = {"finish": Function(epilogue, element, target=result)}
    settings = {"problem": problem, "hides": found.hides, "slices": tile.split_k}
    settings |= {"score_width": pair.extent, "width": element.extent}
    sizes = {"rows": m, "keys": keys, "columns": n}
    functor = Functor("attention", settings, sizes, exact | functions | finish)
    blocks, used = heads * ceil_div(m, tile.m) * tile.split_k, usages(problem, tile)
    grid = blocks, 2 * high(heads * m * keys * (found.product.extent + n)), tile
    if tile.split_k == 1:
        return [launch_of("attention", functor, stages, used[0], *grid, fuses_horizontally=False)]

    # Each block stores its accumulators and its softmax's state, and the join runs the epilogue.
    sums, states = (Tensor((heads * tile.split_k, m, x), FLOAT32, origin=None) for x in (n, 2))
    line, pair = (parameter("head", sums.shape[0]).dim, parameter("row", m).dim), elements(2)
    stored, state = sums.at(*line, in_vectors("vector", n, element)), states.at(*line, pair.dim)
    functions["finish"] = Function(given("acc", FLOAT32, element), element, target=stored)
    functions["keep"] = Function(given("state", FLOAT32, pair), pair, target=state)
    functor = replace(functor, functions=functions)
    first = launch_of("attention_parts", functor, stages, used[0], *grid)
    scratch = {x: store(x, FLOAT32) for x in (sums, states)}
    loaders = {"state": Function(state, pair, FLOAT32), "sums": Function(stored, element, FLOAT32)}
    sizes = {"heads": heads, "rows": m, "keys": keys, "vectors": n // element.extent}
    join = Functor("attention_join", settings, sizes, loaders | exact | finish)
    joining = ceil_div(heads * m * sizes["vectors"], used[1].threads), 2 * sums.capacity
    second = launch_of("attention_join", join, stages, used[1], *joining, heavy=False)
    both = replace(first, targets=(sums, states), scratch=scratch), second
    return [replace(x, fuses_horizontally=False) for x in both]
