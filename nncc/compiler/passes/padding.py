"""Pads the channels of inner tensors to 16 bytes, so that kernels copy and store whole vectors.

The stage that writes such a tensor computes the further channels and stores zeros in their place,
whatever its inputs were. A layer then sums over them too, against weights of zero, so that no
infinity or NaN ever meets the padding.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from nncc.base.dtypes import is_byte, is_float
from nncc.compiler.ir import algebra, scalar
from nncc.compiler.ir.algebra import Call, Symbol, high
from nncc.compiler.ir.copies import copied
from nncc.compiler.ir.functions import replaced
from nncc.compiler.ir.products import product_in, reads_only_constants, volume
from nncc.compiler.ir.program import Program
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.quantised.blocks import RoundedRows
from nncc.compiler.ir.rewrite import rewrite, substitute, swap
from nncc.compiler.ir.scalar import Apply, Literal, Product, Report, Value
from nncc.compiler.ir.tensor import Constant, Load, Map, Merged, Pinned, Tensor, axes, loads
from nncc.compiler.kernels.common.pack import is_packable
from nncc.compiler.passes.layout import choose_layouts

FEWEST_ROWS = 16  # of a layer whose activations, and not only its weights, are worth the trouble
MOST_GROWTH = 1 / 3  # of a tensor's bytes, and a quarter of that if it has vectors of 8 bytes
THIN = 32  # bytes in a pixel, up to which the direct convolution packs neighbouring pixels

Widths = dict[Tensor, tuple[int, int]]  # the axis that is padded, and its new size


def pad_channels(program: Program) -> Program:
    if program.objective or program.name != "run":  # trained weights have no padding
        return program
    if not (widths := _widths(program)):
        return program
    padder = _Padder(widths, {x: _widened(x, *width) for x, width in widths.items()})
    stages, new = {x: padder.stage(x) for x in program.stages}, padder.tensor
    padded = replace(
        program,
        stages=tuple(stages.values()),
        placed={new(x): (new(whole), at) for x, (whole, at) in program.placed.items()},
        named={name: new(x) if isinstance(x, Tensor) else x for name, x in program.named.items()},
        precisions={stages[x]: precision for x, precision in program.precisions.items()},
        raised={stages[x]: reason for x, reason in program.raised.items()},
        retyped={new(x): dtype for x, dtype in program.retyped.items()},
        unpadded={new(x): x.shape for x in widths},
    )
    return choose_layouts(padded)


def _widths(program: Program) -> Widths:
    """For what layers sum over, and for all that is joined to it channel by channel."""
    summed = (_summed_tensor(stage, program) for stage in program.stages)
    pending = [(x, more) for x in summed if x is not None and (more := _missing(x, program))]
    neighbours, widths, seen = _neighbours(program) if pending else {}, Widths(), set()
    while pending:
        tensor, more = pending.pop()
        if tensor in seen or tensor in program.placed:
            continue
        seen.add(tensor)
        if (axis := program.layouts.last_axis(tensor)) is None:
            continue
        ends = [*_reaching_the_end(tensor, axis, program)]
        if all(_can_grow(x, axis, program) for x in ends):
            widths |= {x: (axis, high(x.shape[axis]) + more) for x in ends}
            pending += [(x, max(more, _missing(x, program))) for x in neighbours.get(tensor, ())]
    return widths


def _summed_tensor(stage: Stage, program: Program) -> Tensor | None:
    if (load := _operand(stage)) is None or (
        axis := program.layouts.last_axis(load.tensor)
    ) is None:
        return None
    # A 1x1 layer after a depthwise one shares its launch, which pads the channels on the chip.
    before = program.private_writer(load.tensor)
    if before and before.form and before.form.batch and stage.form and len(stage.form.k) == 1:
        return None
    return load.tensor if _summed(stage, load, axis) else None


def _missing(tensor: Tensor, program: Program) -> int:
    """The elements that would fill its last vector, unless they would add too many bytes."""
    axis = program.layouts.last_axis(tensor)
    if axis is None or not isinstance(size := tensor.shape[axis], int):
        return 0
    each = program.layouts[tensor].dtype.itemsize
    more, growth = -size % (16 // each), MOST_GROWTH / (1 if size * each % 8 else 4)
    return more if size * each > THIN and more <= growth * size else 0


def _operand(stage: Stage) -> Load | None:
    """What it multiplies by packed weights on tiles, if that is only copied or is integers."""
    form, product = stage.form, None if stage.call else product_in(stage.bodies[0])
    if not form or product is None or not form.n or high(volume(form.m)) < FEWEST_ROWS:
        return None
    if not _has_packed_weights(stage) or not (copied(form.a) or not is_float(form.a.dtype)):
        return None
    read = [x for x in loads(product) if not x.tensor.steady]
    return read[0] if len(read) == 1 else None


def _has_packed_weights(stage: Stage) -> bool:
    assert stage.form is not None
    form = stage.form
    # An integer product widens the bytes of its weights only in its formula.
    weights = form.b if is_float(form.b.dtype) else form.b.cast(np.dtype(np.int8))
    return is_packable(weights, (*form.batch, *form.n, *form.k))


def _summed(stage: Stage, load: Load, axis: int) -> Symbol | None:
    """The variable of the stage's product that walks this whole axis of the load, and no other."""
    product, loop = product_in(stage.bodies[0]), algebra.only_atom(load.index[axis])
    if product is None or not isinstance(loop, Symbol) or loop not in product.variables:
        return None
    alone = loop not in algebra.symbols(*replaced(load.index, axis))
    return (
        loop
        if alone and loop.extent == load.tensor.shape[axis] and _is_plain(loop, product)
        else None
    )


def _is_plain(axis: Symbol, x: Value) -> bool:
    """Whether no index in `x` divides it into digits, as groups and heads do."""
    atoms = (atom for y in scalar.walk(x) for dim in y.dims for atom in algebra.atoms(dim))
    return not any(isinstance(a, Call) and axis in algebra.symbols(a.left, a.right) for a in atoms)


def _neighbours(program: Program) -> Mapping[Tensor, list[Tensor]]:
    """The pairs of which one is computed from the same channel of the other."""
    found = defaultdict(list)
    for stage in (x for x in program.stages if not x.call):
        if (axis := program.layouts.last_axis(target := stage.targets[0])) is None:
            continue
        for load in loads(*stage.bodies):
            if (own := program.layouts.last_axis(source := load.tensor)) is None:
                continue
            if (load.index[own], source.shape[own]) == (target.index[axis], target.shape[axis]):
                found[source].append(target)
                found[target].append(source)
    return found


def _reaching_the_end(tensor: Tensor, axis: int, program: Program) -> Iterator[Tensor]:
    """The tensor, and those of its parts that the padding would follow."""
    yield tensor
    for part, (whole, corner) in program.placed.items():
        if whole is tensor and corner[axis] + part.shape[axis] == tensor.shape[axis]:
            yield from _reaching_the_end(part, axis, program)


def _can_grow(tensor: Tensor, axis: int, program: Program) -> bool:
    """Whether only formulas use it, and its own could go on for a few more channels."""
    if not isinstance(tensor, Map) or isinstance(tensor, Merged) or tensor in program.dense:
        return False
    writers, readers = program.writers.get(tensor, []), program.readers.get(tensor, [])
    if tensor in program.branch_names or not isinstance(tensor.shape[axis], int) or not writers:
        return False
    if any(x.call or program.counts_of(x) or program.guards.get(x) for x in (*writers, *readers)):
        return False
    if any(isinstance(x.targets[0], RoundedRows) for x in readers):  # which names its sources
        return False
    if any(y.children for x in readers for y in loads(*x.bodies) if y.tensor is tensor):
        return False
    return all(_can_go_on(x, tensor.axes[axis]) for x in writers if x.targets[0] is tensor)


def _can_go_on(stage: Stage, channel: Symbol) -> bool:
    [body] = stage.bodies
    picks = any(x.children for x in loads(body))
    if picks or any(isinstance(x, Report) for x in scalar.walk(body)):
        return False
    return _is_plain(channel, body) and (not stage.form or _has_packed_weights(stage))


def _widened(tensor: Tensor, axis: int, size: int) -> Map:
    shape = replaced(tensor.shape, axis, size)
    body = tensor.padded([x.dim for x in axes(shape)])
    return Map(shape, tensor.dtype, body, origin=tensor.origin, serial=tensor.serial)


@dataclass(frozen=True)
class _Padder:
    widths: Widths
    wider: Mapping[Tensor, Tensor]
    constants: dict[tuple[Tensor, int, int], Constant] = field(default_factory=dict)

    def tensor(self, x: Tensor) -> Tensor:
        return self.wider.get(x, x)

    def stage(self, stage: Stage) -> Stage:
        if self.widths.keys().isdisjoint((*stage.targets, *stage.sources)):
            return stage
        [target], body = stage.targets, self.summing_on(stage)
        if target in self.widths:
            axis, _ = self.widths[target]
            old, new = target.axes[axis], self.wider[target].axes[axis]
            body = rewrite(substitute(body, {old: new.dim}), lambda x: self.extended(x, old, new))
            if not is_byte(target.dtype):  # any byte is harmless beside a weight of zero
                body = _zero_unless(scalar.holds(old.top - new.dim), body)
        return replace(stage, targets=(self.tensor(target),), bodies=(rewrite(body, self.moved),))

    def summing_on(self, stage: Stage) -> Value:
        """Its formula, with a product that also sums over the padding of its operand."""
        [body], load = stage.bodies, _operand(stage)
        if load is None or load.tensor not in self.widths:
            return body
        (axis, size), product = self.widths[load.tensor], product_in(body)
        if product is None or not (old := _summed(stage, load, axis)):
            return body
        new = scalar.variable(old.name, size)
        factors = (substitute(x, {old: new.dim}) for x in product.factors)
        a, b = sorted(factors, key=reads_only_constants)
        term = a * scalar.where(scalar.holds(old.top - new.dim), b, 0)
        term = scalar.where(substitute(product.present, {old: new.dim}), term, 0)
        loops = (new if x is old else x for x in product.variables)
        return swap(body, product, scalar.bind(Product, "add", loops, term))

    def moved(self, x: Value) -> Value | None:
        if isinstance(x, Load) and x.tensor in self.wider:
            return self.wider[x.tensor].at(*x.index)
        return None

    def extended(self, x: Value, old: Symbol, new: Symbol) -> Value | None:
        """A load of weights for each channel, from an array that repeats the last channel's."""
        if not isinstance(x, Load) or not isinstance(weights := x.tensor, Constant):
            return None
        if isinstance(weights, Pinned) or new.dim not in x.index:
            return None
        if weights.shape[axis := x.index.index(new.dim)] != old.extent:
            return None
        if (key := (weights, axis, new.high + 1)) not in self.constants:
            pads = [(0, (new.high - old.high) * (n == axis)) for n in range(weights.rank)]
            data = np.pad(weights.data, pads, "edge")
            self.constants[key] = replace(weights, shape=data.shape, data=data, digits=None)
        return self.constants[key].at(*x.index)


def _zero_unless(test: Value, x: Value) -> Value:
    """A last ReLU or clip stays last, where the instruction that rounds can apply it."""
    match x:
        case Apply(_, "minimum" | "maximum" as operator, (inner, Literal() as bound)):
            if scalar.is_number(scalar.apply(operator, 0, bound), 0):
                return scalar.apply(operator, _zero_unless(test, inner), bound)
    return scalar.where(test, x, 0)
