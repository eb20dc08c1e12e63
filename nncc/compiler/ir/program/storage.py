"""How a stored tensor lies in memory: row-major, but with any one axis moved last."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from nncc.base.dtypes import Array, DType
from nncc.compiler.ir import algebra
from nncc.compiler.ir.algebra import Dim, Shape, Symbol
from nncc.compiler.ir.scalar import Value
from nncc.compiler.ir.tensor import Constant, Input, Load, Tensor, loads


@dataclass(frozen=True)
class Storage:
    buffer: Tensor  # itself, or the concatenation that it is a part of
    dtype: DType
    order: tuple[int, ...]  # its axes, outermost first
    strides: Shape
    start: Dim = 0

    def holding(self, array: Array) -> Array:
        """The elements as they lie in memory."""
        return array.transpose(self.order).astype(self.dtype, copy=False)

    def __str__(self) -> str:
        """The shape of its buffer, as that lies in memory."""
        shape = self.buffer.shape
        text, last = str([shape[axis] for axis in self.order]), self.order[-1:]
        if not last or algebra.product(shape[last[0] + 1 :]) == 1 or shape[last[0]] == 1:
            return str(list(shape))
        return f"{text}, " + (
            "channels last" if last == (1,) and len(shape) > 3 else f"axis {last[0]} last"
        )


@dataclass(frozen=True, eq=False)
class Layouts:
    """A tensor that is not among the `chosen` is row-major, in its own type."""

    chosen: MutableMapping[Tensor, Storage] = field(default_factory=dict)

    def __getitem__(self, tensor: Tensor) -> Storage:
        dtype = tensor.data.dtype if isinstance(tensor, Constant) else tensor.dtype
        return self.chosen.get(tensor) or store(tensor, dtype)

    def adding(self, more: Mapping[Tensor, Storage]) -> Layouts:
        return Layouts(ChainMap(dict(more), self.chosen))

    def bytes(self, tensor: Tensor) -> int:
        if isinstance(tensor, Input) and tensor.pitch:
            return algebra.high(tensor.shape[0] * tensor.shape[1] * tensor.pitch)
        return tensor.capacity * self[tensor].dtype.itemsize

    def offset(self, load: Load) -> Dim:
        storage = self[load.tensor]
        return _offset(load.index, storage.strides, storage.start)

    def last_axis(self, tensor: Tensor) -> int | None:
        """The one that moves fastest in memory, of those with more than one element."""
        return next((n for n in reversed(self[tensor].order) if tensor.shape[n] != 1), None)

    def innermost(self, load: Load) -> Dim:
        """The part of the index that moves fastest in memory."""
        return 0 if (axis := self.last_axis(load.tensor)) is None else load.index[axis]

    def sorted(self, axes: Sequence[Symbol], load: Load | None) -> tuple[Symbol, ...]:
        """The axes from the outermost to the innermost, as the load's tensor lies in memory."""
        if load is None:
            return tuple(axes)
        index = [algebra.symbols(load.index[axis]) for axis in self[load.tensor].order]

        def position(axis: Symbol) -> int:
            return max((n for n, used in enumerate(index) if axis in used), default=-1)

        return tuple(sorted(axes, key=position))


def store(tensor: Tensor, dtype: DType, last: int | None = None) -> Storage:
    order = tuple(sorted(range(tensor.rank), key=lambda axis: axis == last))
    strides: list[Dim] = [0] * tensor.rank
    stride: Dim = 1
    for axis in reversed(order):
        if isinstance(tensor, Input) and tensor.pitch and axis == 1:
            stride = tensor.pitch
        strides[axis], stride = stride, stride * tensor.shape[axis]
    return Storage(tensor, dtype, order, tuple(strides))


@lru_cache(maxsize=1 << 12)
def _offset(index: Shape, strides: Shape, start: Dim) -> Dim:
    return algebra.total([start, *(i * stride for i, stride in zip(index, strides, strict=True))])


def main_load(*values: Value) -> Load | None:
    """The load of the largest activation."""
    moving = [load for load in loads(*values) if not load.tensor.steady]
    return max(moving, key=lambda load: load.tensor.capacity, default=None)
