"""Offers a depthwise layer fused with the 1x1 layer before it, after it or both; and alone."""

from __future__ import annotations

from functools import partial

from nncc.compiler.ir.algebra import ceil_div, high, symbols
from nncc.compiler.ir.products import Axes, volume
from nncc.compiler.ir.program.launch import Functor, Launch
from nncc.compiler.ir.program.output_tile import OutputTile
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.program.storage import Layouts, main_load
from nncc.compiler.ir.scalar import Value
from nncc.compiler.ir.tensor import loads
from nncc.compiler.kernels.common.candidate import Context, Offers
from nncc.compiler.kernels.common.copy import contiguous
from nncc.compiler.kernels.common.functors import vector_width
from nncc.compiler.kernels.common.launch import launch_of, offers
from nncc.compiler.kernels.common.tuning import method_choice, tuning_key
from nncc.compiler.kernels.depthwise import strips
from nncc.compiler.kernels.depthwise.chain import Chain, chains
from nncc.compiler.kernels.depthwise.functor import Functions
from nncc.compiler.kernels.depthwise.tiles import Problem, Separable, timed, usage


def candidates(last: Stage, context: Context) -> Offers:
    for chain in chains(last, context):
        stages = sorted(chain.stages, key=context.program.stages.index)
        problem = _problem(chain, context.layouts)
        key = tuning_key(
            **{x: getattr(problem, x) for x in ("pixels", "expand_k", "channels", "project_n")},
            window=chain.window.geometry,
            absorbed=len(chain.absorbed),
            element_bytes=problem.mma.a.itemsize,
        )
        fused, apart = method_choice(key, "separable"), method_choice(key, "apart")
        tiles, build = timed(problem, context.target), partial(_launches, chain, problem)
        yield from offers("separable", stages, fused, key, tiles, build, apart=apart)
    yield from strips.candidates(last, context)


def _problem(chain: Chain, layouts: Layouts) -> Problem:
    window, mma, (pixel, channels) = chain.window, chain.filter.mma, chain.input
    read = [x for x in loads(pixel) if x.symbols and not x.tensor.steady]
    width = min((contiguous(x, channels, layouts, mma.vector) for x in read), default=1)
    formulas = [chain.inlined(x.epilogue) for x in chain.layers]
    widest = min(8, 16 // layouts[chain.layers[-1].target].dtype.itemsize)
    return Problem(
        mma,
        window.bounds,
        *window.axes,
        expand_k=high(volume(channels)) if chain.expand else 0,
        channels=high(volume(window.channels)),
        project_n=high(volume(chain.n)) if chain.project else 0,
        input=chain.filter.copying(pixel, channels),
        input_width=width,
        epilogues=tuple(x.storing(y) for x, y in zip(chain.layers, formulas, strict=True)),
        output_width=_output_width(formulas[-1], chain.n, layouts, widest),
    )


def _output_width(epilogue: Value, n: Axes, layouts: Layouts, widest: int) -> int:
    """No wider than lets a residual with fewer channels come as vectors too."""
    width, residual = vector_width(volume(n), widest), main_load(epilogue)
    if residual is None or not n:
        return width
    rest = layouts.offset(residual) - n[-1].dim
    return width if n[-1] in symbols(rest) else min(width, max(vector_width(rest, width), 2))


def _output_tile(chain: Chain, tile: Separable) -> OutputTile:
    window, span = chain.window, 16 * (tile.project.m16_tiles if tile.project else tile.strip)
    axes = window.images, (window.y.position, window.x.position), chain.n
    sides = tile.m // tile.width, tile.width
    return OutputTile(chain.layers[-1].place, *axes, sides, tile.n, span)


def _launches(chain: Chain, problem: Problem, tile: Separable) -> list[Launch]:
    window, width = chain.window, min(problem.output_width, 2 * tile.n8_tiles)
    functions = Functions(chain, tile, problem.input_width, width).all()
    sizes = window.sizes | {"channels": volume(chain.n)}
    settings, output = {"problem": problem, "width": width}, _output_tile(chain, tile)
    functor = Functor("depthwise_separable", settings, sizes, functions, output_tile=output)
    tiles = ceil_div(sizes["height"], tile.m // tile.width) * ceil_div(sizes["width"], tile.width)
    products = (x.stage.targets[0].capacity * high(volume(x.form.k)) for x in chain.layers)
    grid = volume(window.images) * tiles * tile.n_blocks, 2 * sum(products)
    return [launch_of("separable", functor, chain.stages, usage(problem, tile), *grid, tile)]
