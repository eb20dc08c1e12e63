"""Finds the layers that compute the channels which a 1x1 or dense layer reads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from nncc.compiler.ir import algebra, scalar
from nncc.compiler.ir.algebra import Dim, Symbol, high
from nncc.compiler.ir.products import volume
from nncc.compiler.ir.program import Program
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.rewrite import substitute
from nncc.compiler.ir.scalar import Value
from nncc.compiler.ir.tensor import Load, Piece, Tensor, loads
from nncc.compiler.kernels.common.candidate import Context
from nncc.compiler.kernels.common.functors import Place, axes_at
from nncc.compiler.kernels.common.product import Gemm, with_packed_weights

MOST_WEIGHTS = 1 << 17  # of a chained layer, all of which every block reads


@dataclass(frozen=True)
class Part:
    """A stage whose result is all of a layer's A, or is one part of a Concat along its K."""

    stage: Stage
    first: int  # of the layer's K
    load: Load  # of the stage's own target, at the layer's M and a channel of the part
    axis: int  # the channels' place in that index
    is_private: bool  # only the layer reads it

    @property
    def count(self) -> int:
        return high(self.load.tensor.shape[self.axis])

    @property
    def end(self) -> int:
        return self.first + self.count

    def pixels(self, place: Value) -> Place:
        """The layer's M, where the stage writes `place`."""
        return axes_at(self.load, place) or {}


@dataclass(frozen=True)
class Chain:
    """A layer, the part that the launch computes first, and one that a 1x1 layer adds beside it."""

    next: Gemm
    own: Part
    beside: tuple[Part, Gemm] | None = None

    @property
    def parts(self) -> list[Part]:
        return [self.own, *(self.beside[:1] if self.beside else ())]

    @property
    def rest(self) -> tuple[range, range]:
        """The layer's K before those parts and after them."""
        first, end = min(x.first for x in self.parts), max(x.end for x in self.parts)
        return range(first), range(end, high(self.next.form.k[0].extent))

    def reading(self, channels: range) -> tuple[Value, Symbol]:
        """A over a new axis for those of its K. That leaves out the loads of the other parts."""
        axis, form = scalar.variable("channel", max(len(channels), 1)), self.next.form
        a = substitute(form.a, {form.k[0]: axis.dim + channels.start}) if channels else None
        return scalar.literal(0, form.a.dtype) if a is None else a, axis


def chains_ending_with(stage: Stage, context: Context) -> Iterator[Chain]:
    """A part that others read must be the last that the layer waits for, so that it can move up."""
    if not (layer := _pointwise(stage, context)):
        return
    awaited = sorted(context.program.awaited(stage), key=context.program.stages.index)
    parts = [part for x in awaited if (part := _part(layer, x))]
    for own in (x for x in parts[-2:] if x.is_private or x.stage is awaited[-1]):
        yield Chain(layer, own)
        for other in (x for x in parts if own.end == x.first or own.first == x.end):
            if other.is_private and (gemm := _beside(other, context)):
                yield Chain(layer, own, (other, gemm))


def writes_rows(gemm: Gemm, part: Part) -> bool:
    """Whether its N is the part's channels, so that each of its rows is one of the next layer's."""
    form, place = gemm.form, gemm.place
    if not isinstance(place, Load) or form.batch:
        return False
    return [place.index[part.axis]] == [axis.dim for axis in form.n]


def _pointwise(stage: Stage, context: Context) -> Gemm | None:
    """The stage's GEMM, if tensor cores take its operands as they are stored."""
    form = stage.form
    if not form or not form.n or len(form.k) != 1 or form.batch or form.has_gaps:
        return None
    if high(volume((*form.n, *form.k))) > MOST_WEIGHTS or not loads(form.b):
        return None
    gemm = context.analysed(with_packed_weights, stage)
    return gemm if gemm and gemm.mma.kind and not gemm.mma.converts else None


def _beside(part: Part, context: Context) -> Gemm | None:
    gemm = _pointwise(part.stage, context)
    return gemm if gemm and writes_rows(gemm, part) and axes_at(gemm.place, part.load) else None


def _part(layer: Gemm, stage: Stage) -> Part | None:
    """If the layer reads each element of the stage's result once, as it is, in whole vectors."""
    program, form, [k] = layer.context.program, layer.form, layer.form.k
    if stage.call or len(stage.targets) > 1 or program.updated(stage):
        return None
    [target], vector = stage.targets, layer.mma.vector
    corners = dict(_corners(target, program))
    read = [x for x in loads(form.a) if x.tensor in corners]
    if len(read) != 1 or any(x.tensor in corners for x in loads(layer.epilogue)):
        return None
    [load] = read
    index = [i - corner for i, corner in zip(load.index, corners[load.tensor], strict=True)]
    axes = [n for n, i in enumerate(index) if k in algebra.symbols(i)]
    if len(axes) != 1 or program.layouts[target].dtype != layer.mma.a:
        return None
    first, count = k.dim - index[axes[0]], target.shape[axes[0]]
    if not isinstance(first, int) or not isinstance(count, int) or first % vector or count % vector:
        return None
    if not 0 <= first <= high(k.extent) - count or count == 0:
        return None
    channel = scalar.variable("channel", count)
    if substitute(form.a, {k: channel.dim + first}) is not substitute(
        load, {k: channel.dim + first}
    ):
        return None
    index[axes[0]] = channel.dim
    own = Load(load.dtype, tuple(index), target)
    if set(axes_at(own, own) or ()) != {*form.m, channel}:
        return None
    readers = {reader for x in corners for reader in program.readers.get(x, ())}
    is_private = readers == {layer.stage} and program.dense.isdisjoint(corners)
    # Checks see a tensor that was cut into pieces only as a whole, so all of those are stored.
    is_private = is_private and not isinstance(target, Piece)
    return Part(stage, first, own, axes[0], is_private)


def _corners(tensor: Tensor, program: Program) -> Iterator[tuple[Tensor, list[Dim]]]:
    """The tensor and each concatenation that holds it, with where it starts there."""
    corner: list[Dim] = [0] * tensor.rank
    yield tensor, corner
    while tensor in program.placed and program.placed[tensor][0].rank == len(corner):
        tensor, start = program.placed[tensor]
        yield tensor, (corner := [a + b for a, b in zip(corner, start, strict=True)])
