"""Offers each stack that is estimated to be quicker than its layers one by one."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from math import ceil, inf

from nncc.compiler.ir.algebra import at_most, ceil_div, high
from nncc.compiler.ir.products import volume
from nncc.compiler.ir.program.launch import Launch
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.rewrite import spread
from nncc.compiler.ir.tensor import loads
from nncc.compiler.kernels.common.candidate import Context, Offers
from nncc.compiler.kernels.common.copy import ADDRESS, GUARD, Copy, copy_of
from nncc.compiler.kernels.common.formulas import arithmetic, rounding_cost
from nncc.compiler.kernels.common.functors import vector_width
from nncc.compiler.kernels.common.launch import launch_of, offers
from nncc.compiler.kernels.common.tuning import method_choice, tuning_key
from nncc.compiler.kernels.stack.functor import Steps, gathers_pixels
from nncc.compiler.kernels.stack.layers import VECTOR, Layer, layer_of, shape_of
from nncc.compiler.kernels.stack.patches import Node, Problem, Work, reaches
from nncc.compiler.kernels.stack.pattern import Stack, stacks
from nncc.compiler.kernels.stack.tiles import REGISTERS, Search, StackTile, search


def candidates(last: Stage, context: Context) -> Offers:
    hopeless = Search().hopeless
    for stack in stacks(last, context):
        problem = _problem(stack)
        if not _covers(stack, problem):
            continue
        found = search(problem, stack.mma, context.target, hopeless)
        if not stack.absorbed:
            hopeless = found.hopeless
            if not found.timed:
                return
        key = tuning_key(
            kernel="stack",
            pixels=(problem.images, *problem.nodes[-1].size),
            channels=tuple(x.channels for x in problem.nodes),
            groups=tuple(x.groups for x in stack.layers),
            windows=tuple(n for x in stack.layers for n in x.window.geometry),
            stored=tuple(n for n, x in enumerate(problem.nodes) if x.piece),
            absorbed=stack.absorbed is not None,
        )
        alone = sum(context.least.get(stage, inf) for stage in stack.stages)
        tiles = [(tile, time) for tile, time in found.timed if time < alone]
        fused, apart = method_choice(key, "stack"), method_choice(key, "apart")
        build = partial(_launches, stack)
        yield from offers("stack", stack.stages, fused, key, tiles, build, apart=apart)


def _problem(stack: Stack) -> Problem:
    first, layouts = stack.layers[0], stack.context.layouts
    window, channels = first.window, high(volume(first.window.channels))
    size = window.y.coordinate.high + 1, window.x.coordinate.high + 1
    if first.source is not None:
        shape = shape_of(first.source.tensor, layouts)
        size = high(shape.y), high(shape.x)
    nodes = [Node(size, ceil(channels / VECTOR), channels=channels)]
    nodes += [_node(stack, layer) for layer in stack.layers]
    source = _copy(stack, channels)
    others = {y.tensor for x in stack.layers for y in x.others}.difference(stack.patches)
    moved = sum(map(layouts.bytes, (*others, *(x.target for x in stack.stored))))
    return Problem(window.bounds[0], tuple(nodes), source, source.dram_bytes + moved)


def _copy(stack: Stack, channels: int) -> Copy:
    """Neighbouring threads gather neighbouring pixels, and test for padding once for each."""
    axes, dtype, layouts = stack.layers[0].window.channels, stack.mma.a, stack.context.layouts
    whole = copy_of(stack.input({}), axes, (), dtype, layouts)
    if whole.asynchronous or not gathers_pixels(stack):
        return whole
    one, used = stack.input(spread(axes, 0)), channels / ceil(channels / VECTOR)
    requests = used / stack.piece * sum(not x.tensor.steady for x in loads(one))
    computing = used * (arithmetic(one, dtype, layouts) + rounding_cost(dtype))
    instructions = ADDRESS + GUARD + 2 * requests + computing
    return replace(whole, instructions=instructions, lines=requests * 3 / 4)


def _node(stack: Stack, layer: Layer) -> Node:
    channels, residual, dtype = layer.n.high + 1, stack.residual(layer), stack.mma.a
    inputs = high(volume(layer.window.channels))
    read, written = ceil(inputs / VECTOR), ceil(channels / VECTOR)
    epilogue = stack.context.analysed(_epilogue, layer.stage)
    has_residual = residual is not None
    finishing = epilogue + rounding_cost(dtype), has_residual, len(layer.others) - has_residual
    y, x = layer.window.axes
    read_by_group, group = inputs // layer.groups, channels // layer.groups
    return Node(
        layer.window.bounds[1:],
        written,
        Work(layer.kind, y, x, read, written, read_by_group, group, *finishing),
        stack.source(layer),
        layer.pads,
        None if residual is None else stack.patches[residual.tensor],
        vector_width(channels, VECTOR) * (layer in stack.stored),
        channels,
    )


def _epilogue(stage: Stage, context: Context) -> float:
    """Its instructions for one element."""
    gemm = (layer := context.analysed(layer_of, stage)) and layer.gemm
    return arithmetic(gemm.epilogue, gemm.mma.a, context.layouts) if gemm else 0


def _covers(stack: Stack, problem: Problem) -> bool:
    """Whether the tiles reach every pixel of each tensor that is stored, at any size."""
    for axis, name in enumerate(("height", "width")):
        if not (found := reaches(problem.nodes, axis, problem.nodes[-1].size[axis])):
            return False
        last = stack.layers[-1].window.sizes[name]
        for layer, reach in zip(stack.layers, found[1:], strict=True):
            if layer in stack.stored and not at_most(layer.window.sizes[name], reach.scale * last):
                return False
    return True


def _launches(stack: Stack, tile: StackTile) -> list[Launch]:
    functor, window = Steps(stack, tile).functor(), stack.layers[-1].window
    height, width = window.sizes.values()
    tiles = ceil_div(height, tile.m // tile.width) * ceil_div(width, tile.width)
    tiles *= tile.slices_of_n
    products = (x.target.capacity * high(volume(x.gemm.form.k)) for x in stack.layers if x.gemm)
    grid = volume(window.images) * tiles, 2 * sum(products)
    targets = tuple(x.target for x in stack.stored)
    launch = launch_of("stack", functor, stack.stages, tile.usage, *grid, tile, targets=targets)
    return [replace(launch, resident_blocks=65536 // REGISTERS // tile.threads)]
