"""Adds the functions of the chained layers to the functor of the first layer."""

from __future__ import annotations

from dataclasses import replace

from nncc.compiler.ir import algebra
from nncc.compiler.ir.algebra import Symbol
from nncc.compiler.ir.program.launch import Function, Functor
from nncc.compiler.ir.program.output_tile import OutputTile
from nncc.compiler.ir.quantised.levels import fill_of
from nncc.compiler.ir.rewrite import substitute
from nncc.compiler.ir.scalar import Value
from nncc.compiler.kernels.chain.pattern import Chain
from nncc.compiler.kernels.chain.tiles import ChainTile, Shares
from nncc.compiler.kernels.common.functors import (
    Place,
    axes_at,
    elements,
    flat_vectors,
    given,
    in_fragments,
    in_vectors,
    padded,
    parameter,
)
from nncc.compiler.kernels.common.mma import Mma
from nncc.compiler.kernels.common.pack import table
from nncc.compiler.kernels.common.product import Gemm


def chained(functor: Functor, name: str, chain: Chain, tile: ChainTile) -> Functor:
    """The function of that name, which stored the first layer's result, now returns it."""
    finish, mma, problem = functor.functions[name], chain.next.mma, tile.problem
    assert finish.target is not None
    pixels = chain.own.pixels(finish.target)
    functions = {**functor.functions, name: Function(finish.value, finish.element, mma.a)}
    if not chain.own.is_private:
        functions["store_result"] = replace(finish, value=given("kept", mma.a, finish.element))
    sides = zip(("before", "after"), chain.rest, (problem.before, problem.after), strict=True)
    for side, channels, vectors in sides:
        if vectors:
            functions[side] = _loader(*chain.reading(channels), pixels, vectors, mma)
    if chain.beside and tile.beside:
        part, gemm = chain.beside
        axes = axes_at(gemm.place, part.load) or {}
        own = {axis: algebra.substitute(axes[axis], pixels) for axis in gemm.form.m}
        found = _layer(gemm, tile.beside, own)
        found["finish"] = Function(found["finish"].value, found["finish"].element, mma.a)
        vectors = tile.beside.layer.vectors
        found["input"] = _loader(gemm.form.a, gemm.form.k[0], own, vectors, gemm.mma)
        functions |= {f"beside_{key}": function for key, function in found.items()}
    found = _layer(chain.next, tile.next, pixels)
    functions |= {f"next_{key}": function for key, function in found.items()}
    settings = {**functor.settings, "chain": tile}
    output = functor.output_tile and _output_tile(functor.output_tile, chain, tile.next)
    return replace(functor, functions=functions, settings=settings, output_tile=output)


def _output_tile(first: OutputTile, chain: Chain, shares: Shares) -> OutputTile:
    """The block's rows are the first layer's, and its columns are all those of the next."""
    place = substitute(chain.next.place, chain.own.pixels(first.place))
    shape = first.sides, shares.strips * shares.warp_n, shares.warp_m
    axes = first.images, first.rows, chain.next.form.n
    return OutputTile(place, *axes, *shape, finish="next_finish")


def _layer(gemm: Gemm, shares: Shares, pixels: Place) -> dict[str, Function]:
    element = elements(shares.width)
    outputs = {axis: pixels[axis] for axis in gemm.form.m} | flat_vectors(gemm.form.n, element)
    return {"weights": _weights(gemm, shares), **gemm.functions(outputs, element)}


def _loader(a: Value, axis: Symbol, pixels: Place, vectors: int, mma: Mma) -> Function:
    """Padding fills the vectors past the end of the axis."""
    element = elements(mma.vector)
    place = in_vectors("k", vectors * mma.vector, element)
    value = substitute(padded(a, [axis], place, fill_of(a)), pixels)
    return Function(value, element, mma.a, copies=True)


def _weights(gemm: Gemm, shares: Shares) -> Function:
    """In the order of the mma's fragments, so that a warp's load is 512 bytes in a row."""
    mma, form, element = gemm.mma, gemm.form, elements(gemm.mma.vector)
    strip, step = parameter("strip", shares.strips), parameter("step", shares.layer.steps)
    k = parameter("k", 2 * shares.warp_n)
    column, second, channel = in_fragments(k.dim, element, shares.warp_n, shares.width)
    weight = padded(form.b, form.k, (2 * step.dim + second) * mma.vector + channel)
    weight = padded(weight, form.n, strip.dim * shares.warp_n + column)
    return Function(table(weight, (strip, step, k, element), mma.b), element, mma.b, copies=True)
