"""The steps of a stack's kernel, and their functions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import ceil
from typing import NamedTuple

from nncc.base.dtypes import BOOL, FLOAT32
from nncc.compiler.ir import algebra, scalar
from nncc.compiler.ir.algebra import Dim, Symbol, high
from nncc.compiler.ir.products import volume
from nncc.compiler.ir.program.launch import Function, Functor
from nncc.compiler.ir.program.output_tile import OutputTile
from nncc.compiler.ir.rewrite import expand, spread, substitute
from nncc.compiler.ir.scalar import Value
from nncc.compiler.kernels.common.functors import (
    Place,
    elements,
    flat,
    given,
    in_vectors,
    padded,
    parameter,
)
from nncc.compiler.kernels.common.pack import pack, table
from nncc.compiler.kernels.common.product import Gemm
from nncc.compiler.kernels.common.window import WindowAxis
from nncc.compiler.kernels.stack.layers import VECTOR, Layer
from nncc.compiler.kernels.stack.pattern import Stack
from nncc.compiler.kernels.stack.tiles import StackTile

MOST_GATHERED = 32  # channels
MOST_SLOTS = 32  # in which a block's threads meet for a statistic


def gathers_pixels(stack: Stack) -> bool:
    """Whether one thread loads all the channels of an input's pixel, which lie apart in memory."""
    return stack.piece < VECTOR and high(volume(stack.layers[0].window.channels)) <= MOST_GATHERED


class View(NamedTuple):
    patch: int
    top: int
    left: int


@dataclass(frozen=True)
class Step:
    """One of the structs that stack.cuh describes."""

    kind: str
    views: Mapping[str, View | None]
    constants: Mapping[str, int]
    functions: Mapping[str, Function] = field(compare=False)
    windows: tuple[WindowAxis, ...] = ()
    holes: int = 0


@dataclass(frozen=True)
class Steps:
    stack: Stack
    tile: StackTile

    def functor(self) -> Functor:
        steps = [*self.all()]
        functions = {
            f"{n}_{k}": x for n, step in enumerate(steps) for k, x in step.functions.items()
        }
        functions["finish"] = functions.pop(f"{len(steps) - 1}_finish")
        settings, last = {"steps": steps, "patches": self.tile.patches}, self.stack.layers[-1]
        sizes = last.window.sizes | {"channels": last.n.extent}
        return Functor("stack", settings, sizes, functions, output_tile=self.output_tile())

    def output_tile(self) -> OutputTile:
        """Each thread that stores keeps to some channels, and reduces a span of the pixels."""
        tile, last, piece = self.tile, self.stack.layers[-1], self.tile.nodes[-1].piece
        axes = last.window.images, (last.window.y.position, last.window.x.position), (last.n,)
        channels = self.channels(len(tile.nodes) - 1)
        span = ceil(tile.m / min(max(tile.threads * piece // channels, 1), MOST_SLOTS))
        sides = tile.m // tile.width, tile.width
        return OutputTile(last.place, *axes, sides, channels, span, shuffles=False)

    def all(self) -> Iterator[Step]:
        yield self.input()
        for n, layer in enumerate(self.stack.layers, 1):
            yield self.product(n, layer, layer.gemm) if layer.gemm else self.pool(n, layer)
            if layer in self.stack.stored:
                yield self.store(n, layer)

    # Pixels. A step covers `rows` and `columns` of the n-th tensor.

    def computed(self, n: int) -> tuple[range, range]:
        return self.tile.rows[n].computed, self.tile.columns[n].computed

    def view(self, n: int, top: int, left: int) -> View:
        return View(n, top - self.tile.rows[n].held.start, left - self.tile.columns[n].held.start)

    def extents(self, n: int, rows: range, columns: range) -> dict[str, int]:
        scales = {"ScaleY": self.tile.rows[n].scale, "ScaleX": self.tile.columns[n].scale}
        return {"Height": len(rows), "Width": len(columns)} | scales

    def pixel(self, n: int, rows: range, columns: range) -> tuple[Dim, Dim]:
        """In terms of the parameters `y` and `x`, whose bounds are those of the last block."""
        tile, found = self.tile, []
        sides = zip("yx", (tile.m // tile.width, tile.width), self.tile.nodes[-1].size, strict=True)
        for (name, side, size), reach, span in zip(
            sides, (tile.rows[n], tile.columns[n]), (rows, columns), strict=True
        ):
            last = (ceil(size / side) - 1) * side * reach.scale
            found.append(parameter(name, last + len(span)).dim + span.start)
        return found[0], found[1]

    def outputs(self, n: int, layer: Layer, rows: range, columns: range) -> tuple[Place, Value]:
        """The layer's axes at such a pixel, and whether that lies in the image."""
        (y, x), window = self.pixel(n, rows, columns), layer.window
        place = flat(image=window.images) | {window.y.position: y, window.x.position: x}
        return place, scalar.inside((y, x), [*window.sizes.values()])

    # Channels

    def channels(self, n: int) -> int:
        """Those of the n-th tensor that a block has."""
        node = self.tile.nodes[n]
        return VECTOR * node.vectors if node.is_sliced else node.channels

    def slice(self, n: int) -> Symbol:
        return parameter("slice", self.tile.slices_of_n if self.tile.nodes[n].is_sliced else 1)

    def first_channel(self, n: int) -> Dim:
        return self.slice(n).dim * self.channels(n) if self.tile.nodes[n].is_sliced else 0

    # Steps

    def input(self) -> Step:
        (rows, columns), first = self.computed(0), self.stack.layers[0]
        (y, x), window = self.pixel(0, rows, columns), first.window
        place = flat(image=window.images)
        place |= {window.y.coordinate: y + first.pads[0], window.x.coordinate: x + first.pads[1]}
        element = elements(self.stack.piece)
        channel = in_vectors("piece", VECTOR * self.tile.nodes[0].vectors, element)
        pixel = padded(self.stack.input(place), window.channels, channel)
        function = Function(pixel, element, self.stack.mma.a, copies=element.top != 0)
        together = self.tile.nodes[0].vectors if gathers_pixels(self.stack) else 1
        constants = self.extents(0, rows, columns) | {
            "Piece": self.stack.piece,
            "Together": together,
        }
        views = {"To": self.view(0, rows.start, columns.start)}
        return Step("InputStep", views, constants, {"input": function})

    def store(self, n: int, layer: Layer) -> Step:
        spans, node = (self.tile.rows[n].stored, self.tile.columns[n].stored), self.tile.nodes[n]
        (place, inside), element = self.outputs(n, layer, *spans), elements(node.piece)
        place[layer.n] = self.first_channel(n) + in_vectors("piece", self.channels(n), element)
        inside &= scalar.holds(node.channels - 1 - place[layer.n])
        if not node.is_sliced:  # so every slice has it, and the first stores it
            inside &= scalar.holds(-parameter("slice", self.tile.slices_of_n).dim)
        values, target = given("values", self.stack.mma.a, element), substitute(layer.place, place)
        function = Function(values, element, target=target, guard=inside)
        pieces = {"Piece": node.piece, "Pieces": self.channels(n) // node.piece}
        views = {"From": self.view(n, 0, 0)}
        return Step("StoreStep", views, self.extents(n, *spans) | pieces, {"finish": function})

    def pool(self, n: int, layer: Layer) -> Step:
        extents, functions = self.extents(n, *self.computed(n)), {"inside": self.inside(n, layer)}
        return Step("MaxPoolStep", self.views(n, layer), extents, functions, layer.window.axes)

    def product(self, n: int, layer: Layer, gemm: Gemm) -> Step:
        (rows, columns), node, share = self.computed(n), self.tile.nodes[n], self.tile.shares[n]
        held = (
            None if node.residual is None else self.view(node.residual, rows.start, columns.start)
        )
        inputs, outputs = (
            high(volume(layer.window.channels)) // layer.groups,
            node.channels // layer.groups,
        )
        constants = self.extents(n, rows, columns) | {
            "Strip": share.strip,
            "WarpN": (warp_n := VECTOR * share.n8_tiles),
            "Inputs": inputs,
            "Outputs": outputs,
            "MixesGroups": int(layer.groups > 1 and outputs % warp_n != 0),
            "Read": share.read,
            "LoadsEarly": int(self.tile.shares[n - 1].leaves_registers_for(share)),
        }
        part = parameter("part", ceil(node.vectors / share.n8_tiles))
        slots, pair = high(part.extent) * warp_n, elements(2)
        slot, own = scalar.variable("n", slots), in_vectors("pair", slots, pair)
        bias = padded(gemm.bias, [layer.n], self.first_channel(n) + slot.dim)
        bias = table(bias, [self.slice(n), slot], FLOAT32)
        functions = {
            "inside": self.inside(n, layer),
            "weights": self.weights(n, layer, gemm, part),
            "bias": Function(substitute(bias, {slot: own}), pair, FLOAT32),
            "keep": self.keep(n, layer, gemm, own),
        }
        views = self.views(n, layer) | {"Residual": held}
        return Step("LayerStep", views, constants, functions, layer.window.axes, layer.holes)

    def views(self, n: int, layer: Layer) -> dict[str, View | None]:
        (rows, columns), (y, x) = self.computed(n), layer.window.axes
        corner = rows.start * y.stride - layer.pads[0], columns.start * x.stride - layer.pads[1]
        source = self.view(self.tile.nodes[n].source, *corner)
        return {"From": source, "To": self.view(n, rows.start, columns.start)}

    # Functions

    def inside(self, n: int, layer: Layer) -> Function:
        """What no window reads outside the image may be anything there."""
        is_padded = any(x.reads_padding and self.stack.source(x) == n for x in self.stack.layers)
        _, inside = self.outputs(n, layer, *self.computed(n))
        return Function(inside if is_padded else scalar.holds(), elements(1), BOOL)

    def weights(self, n: int, layer: Layer, gemm: Gemm, part: Symbol) -> Function:
        """Each lane's words of B, in the order of n8 tiles, taps and the input's vectors."""
        window, is_dense, share = layer.window, layer.kind != "depthwise", self.tile.shares[n]
        n8_tiles, vectors = share.n8_tiles, share.read if is_dense else 1
        shape = n8_tiles, window.y.taps, window.x.taps, vectors
        words = algebra.product(shape)
        load = parameter("n", algebra.ceil_div(words, 4))
        lane, element = parameter("lane", 32 if is_dense else 4), elements(VECTOR)
        place = scalar.variable("k", VECTOR)
        word, odd = 4 * load.dim + place.dim // 2, place.dim % 2
        n8_tile, y, x, vector = algebra.unflatten(word % words, shape)
        weight = substitute(gemm.form.b, {window.y.tap: y, window.x.tap: x})
        column, k = lane.dim // 4, lane.dim % 4 * 2 + odd
        if is_dense:
            inputs = high(volume(window.channels))
            start: Dim = 0
            if vectors * VECTOR < inputs:
                group = part.dim * n8_tiles * VECTOR // (layer.n.extent // layer.groups)
                start = group * (inputs // layer.groups)
            weight = padded(weight, window.channels, start + VECTOR * vector + k)
        first = self.first_channel(n) + (part.dim * n8_tiles + n8_tile) * VECTOR
        weight = padded(weight, [layer.n], first + (column if is_dense else k))
        found = table(weight, (self.slice(n), part, load, lane, place), gemm.mma.b)
        return Function(substitute(found, {place: element.dim}), element, gemm.mma.b)

    def keep(self, n: int, layer: Layer, gemm: Gemm, own: Dim) -> Function:
        """The padding of channels is zero, since the next layer multiplies it too."""
        pair, node = elements(2), self.tile.nodes[n]
        handed: dict[Value, Value] = {gemm.accumulator: given("acc", gemm.accumulator.dtype, pair)}
        if (residual := self.stack.residual(layer)) is not None:
            handed[residual] = given("residual", residual.dtype, pair, convert=True)
        place, inside = self.outputs(n, layer, *self.computed(n))
        x = substitute(expand(pack(gemm.epilogue, [layer.n]), handed), place)
        channel = self.first_channel(n) + own
        inside &= scalar.holds(VECTOR * node.vectors - 1 - own)
        if node.channels % VECTOR:
            x = padded(x, [layer.n], channel)
        else:
            x = substitute(x, spread([layer.n], channel))
            inside &= scalar.holds(node.channels - 1 - channel)
        return Function(x, pair, self.stack.mma.a, gives=layer.target, guard=inside)
