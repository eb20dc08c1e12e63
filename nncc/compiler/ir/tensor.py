"""A tensor is a function from an index to a value. Nothing here says what is stored."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from nncc.base.dtypes import C_TYPES, Array, DType, computed_as, holds_levels, is_float
from nncc.base.limits import MAX_ELEMENTS
from nncc.compiler.ir import algebra, context, scalar
from nncc.compiler.ir.algebra import Dim, Shape, Symbol, intern
from nncc.compiler.ir.arithmetic import Arithmetic
from nncc.compiler.ir.evaluate import tabulate
from nncc.compiler.ir.node import Node
from nncc.compiler.ir.rewrite import rewrite, substitute
from nncc.compiler.ir.scalar import Apply, Element, Literal, Operand, Reduce, Value

TABLE_SIZE = 64  # a tensor up to this size may hold formulas over the dimensions as its data
FOLD_SIZE = 4096  # beyond this, folding may not make a constant larger than its sources
FOLD_WORK = 1 << 24  # reductions that take more than this are left to the device
# Floats have higher limits where folding saves a reduction or one of these functions.
COSTLY = {"sin", "cos", "tan", "exp", "expm1", "log", "log1p", "tanh", "erf", "power"}
COSTLY_FOLD_SIZE, COSTLY_FOLD_WORK = 1 << 20, 1 << 27


@dataclass(frozen=True, eq=False, repr=False)
class Tensor(Arithmetic):
    shape: Shape
    dtype: DType
    # Serials rise from sources to their users, so they are a topological order.
    serial: int = field(default_factory=lambda: next(scalar.serials), kw_only=True)
    origin: Node | None = field(default_factory=lambda: context.current.get().node, kw_only=True)
    rules: list[Rule] = field(default_factory=list, init=False)  # the last, if any, is its gradient

    def __post_init__(self) -> None:
        if self.dtype.name not in C_TYPES:
            raise TypeError(f"tensors of {self.dtype} are not supported")
        if any(algebra.high(extent) < 0 for extent in self.shape):
            raise ValueError(f"the shape {list(self.shape)} has a negative size")
        if math.prod(max(algebra.high(extent), 1) for extent in self.shape) > MAX_ELEMENTS:
            raise ValueError(f"{list(self.shape)} is past the limit of {MAX_ELEMENTS:,} elements")

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> Dim:
        return algebra.product(self.shape)

    @cached_property
    def capacity(self) -> int:
        """The number of elements at the dimensions' upper bounds."""
        return math.prod(map(algebra.high, self.shape))

    @cached_property
    def axes(self) -> tuple[Symbol, ...]:
        return axes(self.shape)

    @property
    def index(self) -> Shape:
        return tuple(axis.dim for axis in self.axes)

    @property
    def known(self) -> bool:
        """Whether `array` can be computed at build time."""
        return False

    @property
    def steady(self) -> bool:
        """Whether it depends only on weights, which may be trained ones."""
        return self.known

    @property
    def array(self) -> Array:
        raise NotImplementedError

    @property
    def unrounded(self) -> Array:
        """`array` as a kernel would compute it, in which 16-bit floats keep float32's digits."""
        return self.array

    @property
    def is_plain(self) -> bool:
        """Whether it is an array that may be folded into others."""
        return isinstance(self, Constant) and self.known

    @property
    def is_at_hand(self) -> bool:
        """Whether `array` takes little time and memory, and widens no quantised weights."""
        return self.is_plain and not holds_levels(self.dtype)

    def at(self, *index: Dim) -> Value:
        if len(index) != self.rank:
            raise ValueError(f"expected a tensor of rank {len(index)}, not {self}")
        if self.size == 0:
            return scalar.literal(0, self.dtype)
        index = tuple(0 if extent == 1 else i for i, extent in zip(index, self.shape, strict=True))
        return intern(Load, self.dtype, index, self)

    def padded(self, index: Sequence[Dim], fill: Operand = 0) -> Value:
        """The element at `index`, or `fill` outside the tensor."""
        return scalar.where(scalar.inside(index, self.shape), self.at(*index), fill)

    def stretched(self, index: Sequence[Dim], shape: Sequence[Dim]) -> Value:
        """The element at `index` of this tensor broadcast to `shape`."""
        if self.rank > len(shape):
            raise ValueError(f"cannot broadcast {list(self.shape)} to {list(shape)}")
        skipped = len(shape) - self.rank
        pairs = zip(index[skipped:], shape[skipped:], self.shape, strict=True)
        return self.at(*(i if own == full else algebra.least(i, own - 1) for i, full, own in pairs))

    def axis(self, axis: int) -> int:
        """An ONNX axis, which may count from the end, as a position."""
        if not -self.rank <= axis < self.rank:
            raise ValueError(f"axis {axis} is out of range for {self}")
        return axis % self.rank

    def operate(self, operator: str, *operands: Any) -> Any:
        return elementwise(lambda *values: scalar.apply(operator, *values), *operands)

    def cast(self, dtype: Any) -> Tensor:
        return self if self.dtype == dtype else elementwise(lambda x: x.cast(dtype), self)

    def reshape(self, *shape: Dim) -> Tensor:
        context.require_equal(self.size, algebra.product(shape), "element counts")
        if shape == self.shape:
            return self
        if self.is_plain and not algebra.symbols(*shape):
            return constant(self.array.reshape([algebra.high(extent) for extent in shape]))
        if self.size == 0:
            return compute(shape, lambda *_: scalar.literal(0, self.dtype))
        position = algebra.flatten
        return compute(
            shape, lambda *i: self.at(*algebra.unflatten(position(i, shape), self.shape))
        )

    def transpose(self, *order: int) -> Tensor:
        if sorted(order) != list(range(self.rank)):
            raise ValueError(f"{list(order)} is not a permutation of the axes of {self}")
        if self.is_plain:
            return constant(self.array.transpose(order))
        shape = [self.shape[axis] for axis in order]
        return compute(shape, lambda *i: self.at(*(i[order.index(n)] for n in range(self.rank))))


SourceGradients = Iterable[tuple[Tensor, Tensor]]  # tensors, each with a term of its gradient


@dataclass(frozen=True)
class Rule:
    """How gradients pass from some tensors to their sources, whatever lies between."""

    results: tuple[Tensor, ...]
    sources: tuple[Tensor, ...]
    backward: Callable[..., SourceGradients]  # from a gradient for each result


@dataclass(frozen=True, eq=False)
class Load(Element):
    """An element of a tensor. Outside the tensor it is meaningless, but never faults."""

    tensor: Tensor

    @cached_property
    def inside(self) -> Value:
        """Whether the index lies within the tensor."""
        return scalar.inside(self.index, self.tensor.shape)

    def moved(self, index: Shape) -> Value:
        if index != self.index and self.dtype == self.tensor.dtype:
            return self.tensor.at(*index)
        return intern(Load, self.dtype, index, self.tensor)  # a table may hold another type

    def array(self, unrounded: bool) -> Array:
        return self.tensor.unrounded if unrounded else self.tensor.array


def loads(*roots: Value) -> list[Load]:
    return [node for node in scalar.walk(*roots) if isinstance(node, Load)]


@dataclass(frozen=True, eq=False, repr=False)
class Input(Tensor):
    name: str
    pitch: Dim | None = None  # of an image's rows


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Tensor):
    data: Array
    digits: Array | None = field(default=None, kw_only=True)  # from which `data` was rounded

    @property
    def known(self) -> bool:
        return True

    @property
    def array(self) -> Array:
        return self.data

    @property
    def unrounded(self) -> Array:
        return self.data if self.digits is None else self.digits

    def at(self, *index: Dim) -> Value:
        # Floats in arrays stay in weights.bin, where retraining can change them.
        load = super().at(*index)
        return _literal(load) if self.rank == 0 or not is_float(self.dtype) else load


@dataclass(frozen=True, eq=False, repr=False)
class Pinned(Constant):
    """Weights that lie in memory once. Kernels read them there, and pack no copies of their own."""

    names: frozenset[str] = field(default=frozenset(), kw_only=True)  # of the tensors that it holds

    @property
    def is_plain(self) -> bool:
        return False

    def at(self, *index: Dim) -> Value:
        return Tensor.at(self, *index)


@dataclass(frozen=True, eq=False, repr=False)
class Table(Tensor):
    """Shape data: a few formulas over the dimensions. It lives in code, and never in memory."""

    values: tuple[Value, ...]

    def at(self, *index: Dim) -> Value:
        position, result = algebra.flatten(index, self.shape), self.values[0]
        for n, entry in enumerate(self.values[1:], 1):
            result = scalar.where(scalar.holds(position - n), entry, result)
        return result


@dataclass(frozen=True, eq=False, repr=False)
class Map(Tensor):
    body: Value  # over `axes`
    parts: tuple[
        tuple[Tensor, Shape], ...
    ] = ()  # for a concatenation, its pieces and their corners

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = (
            self.known,
            self.steady,
            self.is_at_hand,
        )  # cached now, so that they never recurse deeply

    @cached_property
    def sources(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(load.tensor for load in loads(self.body)))

    @cached_property
    def known(self) -> bool:
        return self.steady and all(source.known for source in self.sources)

    @cached_property
    def steady(self) -> bool:
        fixed = self.body.symbols <= set(self.axes) and not algebra.symbols(*self.shape)
        return fixed and all(source.steady for source in self.sources)

    @cached_property
    def is_at_hand(self) -> bool:
        small = self.known and self.capacity <= COSTLY_FOLD_SIZE and not _reductions(self)
        return small and all(source.is_at_hand for source in self.sources)

    @cached_property
    def array(self) -> Array:
        return tabulate(self.body, self.axes, self.dtype)

    def inlined(self, index: Sequence[Dim]) -> Value:
        return substitute(self.body, dict(zip(self.axes, index, strict=True)))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Guarded(Map):
    """What a branch gives. It is computed only in runs that take the branch."""

    margins: Shape  # none of which is then negative; the host knows them


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Merged(Map):
    """`yes` unless the margin is negative. Its parts are guarded, and each is all of it."""

    margin: Dim
    yes: Tensor
    no: Tensor


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Interpolated(Map):
    """A Resize that is linear, and the same for each channel. A 1x1 layer commutes with it."""

    source: Tensor
    resize: Callable[[Tensor], Tensor]  # does the same to a tensor with other channels


class Piece(Map):
    """A box of a stored tensor, which a stage of its own computes. The model has no name for it."""


def branches(tensor: Tensor, margins: Shape = ()) -> Iterator[tuple[Shape, Tensor]]:
    """What it is in each branch that the host chooses, with that branch's margins."""
    if isinstance(tensor, Merged):
        yield from branches(tensor.yes, (*margins, tensor.margin))
        yield from branches(tensor.no, (*margins, -1 - tensor.margin))
    else:
        yield margins, tensor


def axes(shape: Sequence[Dim]) -> tuple[Symbol, ...]:
    """Tensors of one shape share their axes, so elementwise fusion substitutes nothing."""
    return tuple(intern(Symbol, f"i{n}", 0, extent - 1) for n, extent in enumerate(shape))


def constant(data: Any, dtype: Any = None) -> Constant:
    array = np.asarray(data, dtype)
    return Constant(array.shape, array.dtype, array)


def table(entries: Sequence[Operand], shape: Sequence[Dim] | None = None) -> Tensor:
    """A small tensor of dims or of values made from them: a vector, unless given a shape."""
    values = tuple(scalar.value(entry) for entry in entries)
    extents = (len(values),) if shape is None else tuple(map(algebra.high, shape))
    dtype = values[0].dtype if values else np.dtype(np.int64)
    numbers = [x.number for x in values if isinstance(x, Literal)]
    if len(numbers) == len(values):
        return constant(np.reshape(np.array(numbers, dtype), extents))
    return Table(extents, dtype, values)


def compute(shape: Sequence[Dim], element: Callable[..., Value]) -> Tensor:
    """The tensor whose value at each index is `element(*index)`, folded now if it can be."""
    shape = tuple(extent if isinstance(extent, Dim) else int(extent) for extent in shape)
    for extent in shape:
        context.require_at_least(extent, 0, "size of an axis")
    body = element(*(axis.dim if axis.high >= 0 else 0 for axis in axes(shape)))
    tensor = Map(shape, body.dtype, body)
    if algebra.symbols(*shape):
        return tensor
    extents = [algebra.high(extent) for extent in shape]
    if tensor.size == 0:
        return constant(np.zeros(extents, body.dtype))
    if tensor.known and _saves_work(tensor):
        return _folded(tensor)
    if not all(source.is_plain for source in tensor.sources):
        return tensor
    if tensor.known:
        return _folded(tensor) if _worth_folding(tensor) else tensor
    if tensor.capacity <= TABLE_SIZE:
        entries = [rewrite(tensor.inlined(index), _resolve) for index in np.ndindex(*extents)]
        if not any(isinstance(x, Load | Reduce) for x in scalar.walk(*entries)):
            return table(entries, extents)
    return tensor


def elementwise(function: Callable[..., Value], *operands: Any) -> Tensor:
    """`function` of the broadcast tensors' elements. Other operands are passed as they are."""
    shape = context.broadcast(*(x.shape for x in operands if isinstance(x, Tensor)))
    return compute(
        shape,
        lambda *i: function(
            *(x.stretched(i, shape) if isinstance(x, Tensor) else x for x in operands)
        ),
    )


def copy(tensor: Tensor) -> Map:
    """A tensor of its own with the same values, which can be stored apart."""
    body = tensor.at(*tensor.index)
    return Map(tensor.shape, tensor.dtype, body, origin=tensor.origin)


def _folded(tensor: Map) -> Constant:
    """Shape data in 16-bit floats must come out the same whether its sizes are fixed or not."""
    result, wide = constant(tensor.array), computed_as(tensor.dtype)
    if wide == tensor.dtype or tensor.capacity > TABLE_SIZE:
        return result
    return replace(result, digits=tabulate(tensor.body, tensor.axes, wide, rounds=True))


def _worth_folding(tensor: Map) -> bool:
    if any(holds_levels(s.dtype) and s.capacity >= tensor.capacity > 1 for s in tensor.sources):
        return tensor.dtype.itemsize == 1  # quantised weights stay 8-bit
    small = tensor.capacity <= max(FOLD_SIZE, sum(source.capacity for source in tensor.sources))
    return small and _is_quick(tensor, FOLD_WORK)


def _saves_work(tensor: Map) -> bool:
    """Whether a table beats its formula though it is larger, as with a position embedding."""
    applied = {x.operator for x in scalar.walk(tensor.body) if isinstance(x, Apply)}
    if not is_float(tensor.dtype) or not (applied & COSTLY or _reductions(tensor)):
        return False
    # A single number may become a literal in the code, which new weights could not then change.
    fits = 1 < tensor.capacity <= COSTLY_FOLD_SIZE and _is_quick(tensor, COSTLY_FOLD_WORK)
    return fits and all(source.is_at_hand for source in tensor.sources)


def _reductions(tensor: Map) -> list[Reduce]:
    return [x for x in scalar.walk(tensor.body) if isinstance(x, Reduce)]


def _is_quick(tensor: Map, work: int) -> bool:
    steps = [algebra.high(x.extent) for x in _reductions(tensor)]
    return not steps or math.prod(steps) * max(tensor.capacity, FOLD_SIZE) <= work


def _literal(x: Value) -> Value:
    if isinstance(x, Load) and not algebra.symbols(*x.index):
        pairs = zip(x.index, x.tensor.shape, strict=True)
        index = tuple(algebra.high(algebra.clamp(i, 0, extent - 1)) for i, extent in pairs)
        return scalar.literal(x.tensor.unrounded[index], x.dtype)
    return x


def _resolve(x: Value) -> Value | None:
    """Reads constants and unrolls short reductions, as in the product of a shape."""
    if isinstance(x, Reduce) and isinstance(x.extent, int) and x.extent <= TABLE_SIZE:
        indices = np.ndindex(*(variable.high + 1 for variable in x.variables))
        terms = [substitute(x.body, dict(zip(x.variables, i, strict=True))) for i in indices]
        result = terms[0]
        for term in terms[1:]:
            result = scalar.apply(x.operator, result, term)
        return rewrite(result, _resolve)
    return _literal(x) if isinstance(x, Load) else None
