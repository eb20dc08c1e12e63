"""Offers the direct convolution, alone or with its neighbours, and generates its functions."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from math import ceil

from nncc.base.dtypes import FLOAT32, is_byte
from nncc.compiler.ir import algebra, scalar
from nncc.compiler.ir.algebra import Symbol, ceil_div, high
from nncc.compiler.ir.products import volume
from nncc.compiler.ir.program.launch import Function, Functor, Launch
from nncc.compiler.ir.program.output_tile import OutputTile
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.quantised.levels import as_float, quantise
from nncc.compiler.ir.rewrite import expand, substitute
from nncc.compiler.ir.scalar import ElementIndex
from nncc.compiler.kernels.common.candidate import Context, Offers
from nncc.compiler.kernels.common.epilogue import recomputed
from nncc.compiler.kernels.common.functors import elements, flat, flat_vectors, given, parameter
from nncc.compiler.kernels.common.launch import launch_of, offers
from nncc.compiler.kernels.common.pack import pack
from nncc.compiler.kernels.common.tile import Tile
from nncc.compiler.kernels.common.tuning import method_choice, tuning_key
from nncc.compiler.kernels.conv.convolution import Convolution, arrangements
from nncc.compiler.kernels.conv.filter import Filter
from nncc.compiler.kernels.conv.layers import Pool, layers_ending_with
from nncc.compiler.kernels.conv.stored_input import storing
from nncc.compiler.kernels.conv.tiles import Problem, problem_of, stored, timed, usage
from nncc.compiler.kernels.conv.weights import Weights


def candidates(stage: Stage, context: Context) -> Offers:
    for layers in layers_ending_with(stage, context):
        window, stages, first = layers.window, layers.stages, layers.statistics
        key = tuning_key(
            **dict(zip(("images", "height", "width"), window.bounds, strict=True)),
            filters=high(volume(window.n)),
            channels=high(volume(window.channels)),
            window=window.geometry,
            pool=layers.pool.window.geometry if layers.pool else (),
            computes_input=layers.before is not None,
            mma=layers.gemm.mma.name,
        )
        # A convolution alone competes with the GEMM, and fused layers with their own launches.
        method = method_choice(key if stages[1:] else layers.gemm.key, "conv")
        apart = method_choice(key, "apart") if stages[1:] else None
        for found in arrangements(layers):
            tiles = timed(problem := problem_of(found), context.target)
            tiles = [(tile, cost + first.cost) for tile, cost in tiles] if first else tiles
            build, more = partial(convolving, found, problem), {"block": None} if first else {}
            yield from offers("conv", stages, method, key, tiles, build, apart=apart, **more)


def convolving(convolution: Convolution, problem: Problem, tile: Tile) -> list[Launch]:
    layers, window = convolution.layers, convolution.window
    gemm, pool, row = layers.gemm, layers.pool, layers.gemm.form.m[-1]
    element = elements(min(convolution.output_width, tile.warp_n // 4))
    outputs = window.outputs() | flat_vectors(window.n, element)
    outputs |= {axis: algebra.substitute(dim, outputs) for axis, dim in window.replaced.items()}

    weights = Weights(window, problem, tile, element.high + 1)
    functions = {"pixel": _pixel(convolution, tile), "weights": weights.loader()}
    functions |= gemm.functions(outputs, element)
    functions["finish"] = replace(functions["finish"], guard=scalar.holds(row.top - outputs[row]))
    if layers.stored is not None:
        functions["store_pixel"] = storing(layers.stored, window, tile.mma)
    sizes = window.sizes | {"terms": volume((*window.taps, *window.channels))}
    # An odd run of vectors repeats its last, against weights of zero.
    pads = not scalar.is_number(window.present, 1) or problem.x.taps * problem.chunk % 2 == 1
    if gemm.must_recompute(tile.mma, pads):
        functions["term"] = _term(weights)
    if pool:
        result = functions["finish"].value
        result = as_float(result) if is_byte(result.dtype) else result
        functions["finish"] = Function(result, element, pool.dtype)
        functions["finish_pool"] = _pooled(pool, window, element)
        sizes |= {f"pool_{name}": size for name, size in pool.window.sizes.items()}

    settings = {"problem": problem, "pool": pool, "width": element.extent}
    settings |= {"piece": convolution.piece.extent, "group_size": problem.group_size}
    functor = Functor("conv_pool" if pool else "conv", settings, sizes, functions)
    if not pool and row.extent % convolution.fold == 0:
        axes = window.images, (window.y.position, window.x.position), window.n
        shape = (tile.m // tile.width, tile.width), tile.n, tile.warp_m
        output = OutputTile(convolution.place, *axes, *shape, reuses_memory=True)
        functor = replace(functor, output_tile=output)
    last = pool.window if pool else window
    sides = zip(last.sizes.values(), stored(problem, tile.m // tile.width, tile.width), strict=True)
    places = volume(window.images) * algebra.product(ceil_div(*side) for side in sides)
    grid = places * ceil(problem.n / tile.n), 2 * min(map(_products, (layers.window, window)))
    used = usage(problem, tile, gemm.context.target)
    first = layers.statistics.build() if layers.statistics else []
    held = used.resident_blocks(gemm.context.target)
    launch = launch_of("conv", functor, layers.stages, used, *grid, tile, resident_blocks=held)
    if layers.before and layers.stored is not None:
        launch = replace(launch, targets=(*layers.before.targets, *launch.targets))
    return [*first, launch]


def _products(window: Filter) -> int:
    sliding = (x for axis in window.axes for x in (axis.position, axis.tap))
    return high(volume((*window.images, *sliding, *window.channels, *window.n)))


def _pixel(convolution: Convolution, tile: Tile) -> Function:
    """Tiles reach past the image. The ranges of y and x say how far, so that loads are guarded."""
    window, pool, piece = convolution.window, convolution.layers.pool, convolution.piece
    place, sides = flat(image=window.images), (tile.m // tile.width, tile.width)
    for n, (name, axis) in enumerate(zip("yx", window.axes, strict=True)):
        last, padding = (pool.window.axes[n], pool.padding[n]) if pool else (axis, 0)
        start = last.position.high * (last.stride if pool else 1) - padding
        reach = -padding * axis.stride, axis.span(start + sides[n]) - 1
        place[axis.coordinate] = Symbol(name, *reach).dim
    offline = replace(window, pixel=pack(window.pixel, window.channels))
    value = substitute(replace(convolution, window=offline).pixel(piece), place)
    return Function(value, piece, tile.mma.a, copies=piece.extent == tile.mma.vector)


def _pooled(pool: Pool, window: Filter, element: ElementIndex) -> Function:
    [target], [body], dtype = pool.stage.targets, pool.stage.bodies, pool.largest.dtype
    largest = given("largest", FLOAT32 if is_byte(dtype) else dtype, element, convert=True)
    largest = quantise(largest, scalar.literal(0, dtype)) if is_byte(dtype) else largest
    value = pack(substitute(expand(body, {pool.largest: largest}), pool.others), window.n)
    outputs = replace(pool.window, images=window.images).outputs() | flat_vectors(window.n, element)
    place = substitute(substitute(target.at(*target.index), pool.others), outputs)
    return Function(substitute(value, outputs), element, target=place)


def _term(weights: Weights) -> Function:
    window = weights.window
    place = window.outputs() | flat(k=(*window.taps, *window.channels), column=window.n)
    channel = algebra.flatten([x.dim for x in window.channels], [x.extent for x in window.channels])
    weight = weights.at(parameter("column", volume(window.n)).dim, channel)
    pixel = window.at_taps(pack(window.pixel, window.channels))
    return recomputed(pixel, weight, window.present, place)
