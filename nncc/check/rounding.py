"""Finds where a plan rounds, and applies the same roundings to the reference's tensors.

Rounding clears the low bits of the mantissa, so equal values stay equal and short ones stay exact,
as on the device. Overflow is not imitated, because the device reports it as a fault.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from onnx import NodeProto

from nncc.base import protos
from nncc.base.dtypes import FLOAT32, Array
from nncc.check.reference.nodes import in_place_of, wide
from nncc.plan import Plan


@dataclass(frozen=True)
class FloatFormat:
    bits: int  # of the mantissa
    least: float = 0  # the smallest subnormal number, if underflow can matter

    def coarser(self, bits: int) -> "FloatFormat":
        return FloatFormat(self.bits - bits, self.least * 2**bits)

    def round(self, values: Array) -> Array:
        values = np.asarray(values)
        if self.least:  # Adding a number whose last bit is `least` rounds to multiples of that.
            large = np.float32(3 * 2**22 * self.least)
            values = np.asarray(values + large - large)
        last = np.uint32(1 << 23 - self.bits)
        bits = values.view(np.uint32) + last // 2
        bits &= ~(last - 1)
        rounded = np.asarray(bits).view(np.float32)
        return (
            rounded
            if np.isfinite(rounded.sum())
            else np.where(np.isfinite(rounded), rounded, values)
        )

    def move(self, values: Array) -> Array:
        """Rounds, and adds an error of one ulp to the numbers that were exact only by chance."""
        rounded, bits = self.round(values), np.asarray(values).view(np.uint32)
        lucky = (rounded == values) & (bits & 0xFFF != 0)
        return np.where(lucky, (bits ^ np.uint32(1 << 23 - self.bits)).view(np.float32), rounded)


@dataclass(frozen=True)
class BlockFormat:
    """Signed bytes, with a scale for each block of the last axis from its largest magnitude."""

    block: int
    fewest_rows: int = 1  # with fewer, another launch runs the node, and does not round so
    largest: int = 127

    def coarser(self, bits: int) -> "BlockFormat":
        return BlockFormat(self.block, self.fewest_rows, self.largest >> bits)

    def round(self, values: Array) -> Array:
        if values.size < self.fewest_rows * values.shape[-1]:
            return values
        blocks = values.reshape(-1, self.block)
        scales = np.abs(blocks).max(1, keepdims=True) / np.float32(self.largest)
        with np.errstate(invalid="ignore"):  # An infinity makes its whole block NaN.
            levels = np.rint(blocks / np.maximum(scales, np.finfo(np.float32).tiny))
            return np.asarray(levels * scales).reshape(values.shape)


FORMATS = {"float16": FloatFormat(10, 2**-24), "bfloat16": FloatFormat(7), "tf32": FloatFormat(10)}
# float32 has 23 bits. A function that is approximated keeps fewer, and a long sum, Winograd's
# transforms or split TF32 fewer still.
FUNCTION, SUM = FloatFormat(21), FloatFormat(17)
SMALL = 64  # a constant of up to this many elements may hold sizes or scales, so it stays exact

_SUMS = re.compile(
    "Conv|Gemm|MatMul|Einsum|Attention|LSTM|GRU|RNN|Norm|LRN|Softmax|Sum|Mean|ReduceL|Prod"
    "|AveragePool|LpPool|DFT|STFT|Det|Loss|Linear(Regressor|Classifier)|TreeEnsemble|Frame"
)
_CORRECTLY_ROUNDED = ("Add", "Sub", "Mul")
_EXACT = re.compile(
    "(Identity|Constant.*|Cast.*|Reshape|Flatten|(Uns|S)queeze|Transpose|Slice|Split.*|Concat.*"
    "|Expand|Tile|Pad|Gather.*|.*ToSpace|SpaceTo.*|Where|Trilu|Dropout|Reverse.*|Sequence.*|Optional.*"
    "|Relu|Clip|Abs|Neg|(Reduce)?(Max|Min)|(Global)?MaxPool|Shape|Size|Is.*|Range|Bit.*)$"
)


def is_real(value: Any) -> bool:
    """Whether it is a tensor that is computed in float32."""
    dtype = getattr(value, "dtype", None)
    return dtype is not None and (dtype == FLOAT32 or dtype.name in FORMATS)


def is_sum(node: NodeProto) -> bool:
    return bool(_SUMS.search(node.op_type))


def multiplied(node: NodeProto, inputs: Sequence[Any]) -> list[int]:
    """The positions of the operands that a GEMM rounds. It adds a bias or a mask in float32."""
    count = 3 if "Attention" in node.op_type else len(inputs) if node.op_type == "Einsum" else 2
    return [n for n, x in enumerate(inputs[:count]) if is_real(x)]


@dataclass(frozen=True)
class Roundings:
    tensors: Mapping[str, FloatFormat]  # that are stored in 16 bits
    nodes: Mapping[str, FloatFormat]  # whose operands or results are rounded
    operands: frozenset[str] = frozenset()  # the nodes whose operands are rounded
    results: frozenset[str] = frozenset()  # the nodes whose results are rounded
    winograd: frozenset[str] = frozenset()  # the nodes whose operands are transformed first
    clamped: frozenset[str] = frozenset()  # the nodes and tensors that may hold a mask's fill
    blocks: Mapping[str, BlockFormat] = field(default_factory=dict)  # of nodes' first operands

    @classmethod
    def of(cls, plan: Plan) -> Self:
        types = {buffer.identifier: buffer.dtype for buffer in plan.buffers}
        views = [view for launch in plan.launches for view in launch.results]
        nodes = [x for launch in plan.launches for x in launch.roundings]
        transforms = (launch for launch in plan.launches if launch.kind.startswith("winograd"))
        winograd = frozenset(x.node for launch in transforms for x in launch.roundings)
        factors = {name: FORMATS[x.to] for x in nodes for name in x.loads}
        return cls(
            factors
            | {x.name: FORMATS[types[x.buffer]] for x in views if types[x.buffer] in FORMATS},
            {x.node: FORMATS[x.to].coarser(x.node in winograd) for x in nodes},
            frozenset(x.node for x in nodes if x.operands),
            frozenset(x.node for x in nodes if x.result),
            winograd,
            frozenset(
                [*(x.node for x in nodes if x.clamped), *(x.name for x in views if x.clamped)]
            ),
            _block_formats(plan),
        )

    def in_blocks(self, node: NodeProto, inputs: Sequence[Any], fewer: int = 0) -> list[Any]:
        """The node's inputs, of which the plan may round the first to bytes."""
        if not self.blocks or not (found := self.blocks.get(protos.describe(node))):
            return list(inputs)
        rounded = found.coarser(fewer).round(np.asarray(wide(inputs[0])))
        return [in_place_of(inputs[0], rounded), *inputs[1:]]

    def of_node(self, node: NodeProto, origin: NodeProto) -> FloatFormat | None:
        """Within an ONNX function, only the matrix products are taken to run in low precision."""
        inherits = node is origin or is_sum(node)
        return self.nodes.get(protos.describe(origin)) if inherits else None


def _block_formats(plan: Plan) -> dict[str, BlockFormat]:
    """A decoder has a branch for one token, whose GEMVs read floats."""
    pairs = [(x, launch.when) for launch in plan.launches for x in launch.roundings]
    rounding = {(x.node, when) for x, when in pairs if x.block}
    branching = {x.node for x, when in pairs if (x.node, when) not in rounding}
    return {x.node: BlockFormat(x.block, 1 + (x.node in branching)) for x, _ in pairs if x.block}


@dataclass(frozen=True)
class Rounder:
    """Rounds with `fewer` bits than the plan, so that each evaluation has different errors."""

    plan: Roundings
    fewer: int

    def operands(self, node: NodeProto, origin: NodeProto, inputs: Sequence[Any]) -> list[Any]:
        if not (precision := self.plan.of_node(node, origin)) and not is_sum(node):
            return list(inputs)
        return [
            self.apply(x, precision or SUM) if is_real(x) and (n == 0 or x.size > 1) else x
            for n, x in enumerate(self.plan.in_blocks(node, inputs, self.fewer))
        ]

    def results(self, node: NodeProto, origin: NodeProto, results: Sequence[Any]) -> list[Any]:
        exact = _EXACT.match(node.op_type)
        approximate = not (exact or node.op_type in _CORRECTLY_ROUNDED or is_sum(node))

        def result(name: str, x: Any) -> Any:
            precision = self.plan.tensors.get(name) or self.plan.of_node(node, origin)
            if is_real(x) and (not exact or node.op_type.startswith("Cast")):
                precision = precision or FORMATS.get(x.dtype.name) or (None if exact else FUNCTION)
            moved = approximate and precision == FUNCTION
            return self.apply(x, precision, moved) if precision and is_real(x) else x

        return [result(name, x) for name, x in zip(node.output, results, strict=False)]

    def apply(self, value: Any, precision: FloatFormat, moved: bool = False) -> Any:
        values = wide(value)
        if precision in (FUNCTION, SUM) and _counts(values):
            return value
        precision = precision.coarser(self.fewer)
        return in_place_of(value, precision.move(values) if moved else precision.round(values))


def _counts(values: Array) -> bool:
    """Whether the values look like counts or indices, which float32 holds exactly."""
    some = values.flat[:: values.size // 256 | 1]
    return bool(np.all((some == np.rint(some)) & (np.abs(some) < 2**24)) and some.any())
