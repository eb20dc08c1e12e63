"""Cuts a stage at the seams of the concatenations that it reads, so that pieces can join layers.

A detector concatenates the results of its last layers, splits them again, and applies a sigmoid to
the scores. Each piece of that output reads one layer, and becomes that layer's epilogue. Likewise a
max pool after a Concat becomes a pool of each part, which the convolution's kernel can absorb.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

from nncc.compiler.ir import scalar
from nncc.compiler.ir.algebra import Dim, Shape, Symbol
from nncc.compiler.ir.products import volume
from nncc.compiler.ir.program import Program
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.rewrite import substitute, swap
from nncc.compiler.ir.scalar import Reduce, Report, Value
from nncc.compiler.ir.seams import pieces_along
from nncc.compiler.ir.tensor import Load, Piece, Tensor, axes, loads

MOST_LEFT = 1  # of the pieces that join no layer, since each may take a launch
MOST_SEARCHED = 64  # pieces of one stage


def cut_into_pieces(program: Program) -> Program:
    if program.objective or program.backward:  # gradients need the layers' own results
        return program
    for stage in program.stages:
        if _can_cut(stage, program) and (regions := _Cutter(program, stage).regions()):
            program = _with_pieces(program, stage, regions)
    return program


def _can_cut(stage: Stage, program: Program) -> bool:
    if stage.call or stage.form or not any(pieces_along(stage.bodies[0], x) for x in _axes(stage)):
        return False
    if program.updated(stage) or program.guards.get(stage) or program.counts_of(stage):
        return False
    return not any(isinstance(x, Report) for x in scalar.walk(*stage.bodies))


def _axes(stage: Stage) -> tuple[Symbol, ...]:
    return stage.targets[0].axes


@dataclass(frozen=True, eq=False)
class _Region:
    """A box of the stage's result, with its formula over its own axes."""

    corner: Shape
    shape: Shape
    body: Value

    def narrowed(self, axis: int, start: Dim, length: Dim) -> _Region:
        shape = *self.shape[:axis], length, *self.shape[axis + 1 :]
        moved = {axes(self.shape)[axis]: start + axes(shape)[axis].dim}
        corner = *self.corner[:axis], self.corner[axis] + start, *self.corner[axis + 1 :]
        return _Region(corner, shape, substitute(self.body, moved))

    @cached_property
    def loops(self) -> list[Reduce]:
        return [x for x in scalar.walk(self.body) if isinstance(x, Reduce)]

    def stage(self, whole: Stage, body: Value, first: Stage | None = None) -> Stage:
        [like], nodes = whole.targets, (*(first.nodes if first else ()), *whole.nodes)
        piece = Piece(self.shape, like.dtype, body, origin=like.origin, serial=like.serial)
        return Stage((piece,), (body,), tuple(dict.fromkeys(nodes)))


@dataclass(frozen=True)
class _Planned:
    region: _Region
    stage: Stage
    layer: Stage | None = None  # the one that it joins, and whose result nothing else reads
    absorbs: bool = False  # its formula holds the layer's, and else a kernel may fuse the two


@dataclass
class _Cutter:
    program: Program
    whole: Stage
    searched: int = 0

    def regions(self) -> list[_Planned]:
        """Nothing, unless cutting lets nearly all the pieces join a layer."""
        [target], [body] = self.whole.targets, self.whole.bodies
        found = self._best(_Region((0,) * target.rank, target.shape, body))
        readers = Counter(y for x in found for y in {z.tensor for z in loads(x.region.body)})
        found = [
            self._alone(x.region) if x.layer and readers[x.layer.targets[0]] > 1 else x
            for x in found
        ]
        left = sum(x.layer is None for x in found)
        return found if left <= MOST_LEFT and any(x.layer and x.layer.form for x in found) else []

    def _best(self, region: _Region) -> list[_Planned]:
        self.searched += 1
        if joined := self._joined(region):
            return [joined]
        ways = [[self._alone(region)]]
        for n, axis in enumerate(axes(region.shape) if self.searched < MOST_SEARCHED else ()):
            pieces = (region.narrowed(n, *x) for x in pieces_along(region.body, axis))
            ways += filter(None, [[y for x in pieces for y in self._best(x)]])

        def rank(way: list[_Planned]) -> tuple[int, int]:
            return -len({x.layer for x in way if x.layer}), len(way)

        return min(ways, key=rank)

    def _alone(self, region: _Region) -> _Planned:
        return _Planned(region, region.stage(self.whole, region.body))

    def _joined(self, region: _Region) -> _Planned | None:
        read = [x for x in loads(region.body) if not x.tensor.steady]
        for load in (x for x in read if sum(y.tensor is x.tensor for y in read) == 1):
            layer = self.program.private_writer(load.tensor)
            if not layer or layer.call or load.children or self.program.counts_of(layer):
                continue
            if _pools(region, load) and layer.form and layer.form.n and len(read) == 1:
                return replace(self._alone(region), layer=layer)
            if stage := self._as_epilogue(region, load, layer):
                return _Planned(region, stage, layer, absorbs=True)
        return None

    def _as_epilogue(self, region: _Region, load: Load, layer: Stage) -> Stage | None:
        """If each element reads its own of the layer's, and a GEMM keeps its M and its N."""
        own = axes(region.shape)
        if region.loops or volume(own) != load.tensor.size or not load.symbols >= _moving(own):
            return None
        formula = substitute(layer.bodies[0], dict(zip(load.tensor.axes, load.index, strict=True)))
        stage = region.stage(self.whole, swap(region.body, load, formula), layer)
        if not layer.form:
            return stage if load.index == stage.targets[0].index else None
        old, new = layer.form, stage.form
        alike = new and (volume(new.m), volume(new.n)) == (volume(old.m), volume(old.n))
        return stage if alike else None


def _moving(own: tuple[Symbol, ...]) -> frozenset[Symbol]:
    return frozenset(axis for axis in own if axis.top != 0)


def _pools(region: _Region, load: Load) -> bool:
    """Whether it is a max pool that shrinks the map, for all the channels of the tensor."""
    match region.loops:
        case [Reduce(_, "maximum", (_, _)) as largest] if load in loads(largest):
            tensor = load.tensor
            return (
                region.shape[:2] == tensor.shape[:2] and volume(axes(region.shape)) != tensor.size
            )
    return False


def _with_pieces(program: Program, whole: Stage, pieces: list[_Planned]) -> Program:
    """A piece runs where its layer did, if it needs nothing that the layer did not."""
    [target], stages = whole.targets, [x.stage for x in pieces]
    placed: dict[Tensor, tuple[Tensor, Shape]] = {}
    if len(pieces) == 1:
        stages = [replace(stages[0], targets=whole.targets)]
    else:
        placed = {x.stage.targets[0]: (target, x.region.corner) for x in pieces}
    instead = {x: [x] * (x is not whole) for x in program.stages}
    instead |= {x.layer: [] for x in pieces if x.layer and x.absorbs}
    for stage, layer in zip(stages, (x.layer for x in pieces), strict=True):
        known = (*layer.sources, *layer.targets) if layer else ()
        is_ready = all(x in known or x not in program.writers for x in stage.sources)
        instead[layer if layer and is_ready else whole].append(stage)
    ordered = tuple(stage for found in instead.values() for stage in found)
    return replace(program, stages=ordered, placed={**program.placed, **placed})
