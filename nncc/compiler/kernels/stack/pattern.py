"""Finds the stacks that end with a stage: layers that all descend from one input."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from nncc.compiler.ir import scalar
from nncc.compiler.ir.program.parts import from_parts, parts_of
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.program.storage import main_load
from nncc.compiler.ir.rewrite import substitute, swap
from nncc.compiler.ir.scalar import Value
from nncc.compiler.ir.tensor import Load, Tensor, loads
from nncc.compiler.kernels.common.candidate import Context
from nncc.compiler.kernels.common.formulas import terms
from nncc.compiler.kernels.common.functors import Place, inlined
from nncc.compiler.kernels.common.mma import Mma
from nncc.compiler.kernels.stack.layers import Layer, layer_of, piece_of

MOST_LAYERS = 12  # each widens the patches before it, so longer stacks repeat too much work


@dataclass(frozen=True, eq=False)
class Stack:
    """Its patches are numbered: the input's is 0, and then come those of the layers' results."""

    layers: tuple[Layer, ...]
    context: Context
    absorbed: Stage | None = None  # an elementwise stage that is computed where the input is loaded

    @property
    def stages(self) -> list[Stage]:
        return [*filter(None, [self.absorbed]), *(x.stage for x in self.layers)]

    @cached_property
    def mma(self) -> Mma:
        return next(x.gemm.mma for x in self.layers if x.gemm)

    @cached_property
    def patches(self) -> dict[Tensor, int]:
        """The tensors that lie in shared memory just as they would in global memory."""
        found, first = {x.target: n for n, x in enumerate(self.layers, 1)}, self.layers[0].source
        if first is not None and self.context.layouts[first.tensor].dtype == self.mma.a:
            found[first.tensor] = 0
        return found

    def source(self, layer: Layer) -> int:
        return self.patches.get(layer.source.tensor, 0) if layer.source is not None else 0

    def residual(self, layer: Layer) -> Load | None:
        """The load in its epilogue that a patch can serve."""
        held = (x for x in layer.others if x.tensor in self.patches and layer.is_residual(x))
        return max(held, key=lambda x: self.patches[x.tensor], default=None)

    def input(self, place: Place) -> Value:
        """What the first patch holds, at a place in terms of the first window's axes."""
        first = self.layers[0]
        if first.source is None:
            return self._inlined(substitute(first.window.pixel, place))
        load = substitute(first.source, place)
        return scalar.where(load.inside, self._inlined(load), 0) if isinstance(load, Load) else load

    @cached_property
    def piece(self) -> int:
        """The channels of the input that one load brings."""
        return piece_of(self.input({}), self.layers[0].window.channels, self.context.layouts)

    def _inlined(self, x: Value) -> Value:
        program = self.context.program
        for load in loads(x):
            if self.absorbed and self.absorbed.targets[0] in parts_of(load.tensor, program):
                x = swap(x, load, from_parts(load, program))
        for load in loads(x):
            if self.absorbed and load.tensor in self.absorbed.targets:
                x = swap(x, load, inlined(self.absorbed.bodies[0], load))
        return x

    def outside_readers(self, tensor: Tensor) -> set[Stage]:
        program = self.context.program
        readers = {x for whole in program.wholes(tensor) for x in program.readers.get(whole, ())}
        return readers.difference(self.stages)

    def is_needed(self, tensor: Tensor) -> bool:
        """Whether anything outside the stack needs it in global memory."""
        program = self.context.program
        return (
            tensor in program.dense
            or tensor in program.placed
            or bool(self.outside_readers(tensor))
        )

    @cached_property
    def stored(self) -> list[Layer]:
        return [x for x in self.layers if x is self.layers[-1] or self.is_needed(x.target)]


def stacks(last: Stage, context: Context) -> Iterator[Stack]:
    """From the shortest to the longest. Each has a depthwise or grouped layer, and another."""
    if not context.target.tensor_cores or not (layer := context.analysed(layer_of, last)):
        return
    layers, place = [layer], context.analysed(_places, context.program.stages[0])
    while len(layers) < MOST_LAYERS and (earlier := [*_producers(layers, context)]):
        layers.insert(0, max(earlier, key=lambda x: place[x.stage]))
        stack = Stack(tuple(layers), context)
        # The stack runs where its last layer did, which is too late for any reader before that.
        if any(place[x] < place[last] for x in stack.outside_readers(layers[0].target)):
            return
        if any(x.groups > 1 for x in layers):
            yield from filter(_is_whole, (stack, *_absorbing(stack)))


def _places(_: Stage, context: Context) -> dict[Stage, int]:
    return {stage: n for n, stage in enumerate(context.program.stages)}


def _writer(tensor: Tensor, context: Context) -> Stage | None:
    writers = context.program.writers.get(tensor, ())
    return writers[0] if len(writers) == 1 and writers[0].targets == (tensor,) else None


def _producers(layers: Sequence[Layer], context: Context) -> Iterator[Layer]:
    """Those of what lies under the windows, and the pools that give residuals."""
    for layer in layers:
        for load in (layer.source, *filter(layer.is_residual, layer.others)):
            if load is None or not (stage := _writer(load.tensor, context)):
                continue
            found = context.analysed(layer_of, stage)
            if found and found not in layers and (load is layer.source or found.kind == "pool"):
                yield found


def _absorbing(stack: Stack) -> Iterator[Stack]:
    """With the map that gives its input, or the largest part of that, as a Resize in a U-Net."""
    load, program = main_load(stack.layers[0].window.pixel), stack.context.program
    if load is None or load.children or stack.is_needed(load.tensor):
        return
    largest = max(parts_of(load.tensor, program), key=lambda x: x.capacity, default=load.tensor)
    stage = _writer(largest, stack.context)
    if stage and not (stage.call or stage.form) and terms(stage.bodies[0]) == 1:
        is_private = largest is load.tensor or largest not in program.readers
        if is_private and not program.counts_of(stage):
            yield replace(stack, absorbed=stage)


def _is_whole(stack: Stack) -> bool:
    """Whether its layers agree in type, and need nothing of each other that no patch can serve."""
    (first, *later), program, layouts = stack.layers, stack.context.program, stack.context.layouts
    if any(x.source is None or x.source.tensor not in stack.patches for x in later):
        return False
    if first.kind == "pool" and 0 not in stack.patches.values():
        return False
    unserved = [y for x in stack.layers for y in x.others if y is not stack.residual(x)]
    own = {whole for x in stack.stages for whole in program.wholes(x.targets[0])}
    return (
        all(x.gemm.mma is stack.mma for x in stack.layers if x.gemm)
        and all(layouts[x.target].dtype == stack.mma.a for x in stack.stored)
        and own.isdisjoint(x.tensor for x in unserved)
    )
