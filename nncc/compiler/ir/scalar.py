"""Scalar values: an immutable, shared expression graph that says how one element is computed.

The constructors simplify as they go, and equal values are one object.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from nncc.base.dtypes import BOOL, INT32, INT64, Array, DType, computed_as, is_float, is_float8
from nncc.compiler.ir import algebra
from nncc.compiler.ir.algebra import Dim, Expr, Shape, Symbol, at_most, intern
from nncc.compiler.ir.arithmetic import Arithmetic
from nncc.compiler.ir.numerics import calculate, identity, rounded
from nncc.plan import Fault

serials = itertools.count(1)


@dataclass(frozen=True, eq=False)
class Value(Arithmetic):
    """One element. 16-bit floats are computed in float32, and rounded when cast or stored."""

    dtype: DType

    def operate(self, operator: str, *operands: Any) -> Any:
        return apply(operator, *operands)

    def cast(self, dtype: Any) -> Value:
        return cast(self, np.dtype(dtype))

    def __post_init__(self) -> None:
        _ = self.symbols  # cached now, so that it never recurses deeply

    @property
    def dims(self) -> Shape:
        return ()

    @property
    def operands(self) -> tuple[Value, ...]:
        return ()

    @cached_property
    def children(self) -> tuple[Value, ...]:
        found = [symbol for symbol in algebra.symbols(*self.dims) if isinstance(symbol, Lookup)]
        return *self.operands, *(s.value for s in sorted(found, key=lambda s: s.key))

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        """The free symbols, seen through lookups."""
        own = (s for s in algebra.symbols(*self.dims) if not isinstance(s, Lookup))
        return frozenset(own).union(*(child.symbols for child in self.children))


Operand = Value | Dim | float


@dataclass(frozen=True, eq=False)
class Literal(Value):
    text: str  # as text, so that NaN is itself and -0.0 is not 0.0

    @property
    def number(self) -> Any:
        return _number(self.text, self.dtype)


@dataclass(frozen=True, eq=False)
class Index(Value):
    """A dim used as a number."""

    dim: Dim

    @property
    def dims(self) -> Shape:
        return (self.dim,)


@dataclass(frozen=True, eq=False)
class Test(Value):
    """Whether none of the `margins` is negative. The margin of a >= b is a - b."""

    margins: Shape

    @property
    def dims(self) -> Shape:
        return self.margins


@dataclass(frozen=True, eq=False)
class Element(Value):
    """The element of some array at `index`. It is all that scalars need to know of a `Load`."""

    index: Shape

    @property
    def dims(self) -> Shape:
        return self.index

    def moved(self, index: Shape) -> Value:
        """What lies at another index of the same array."""
        raise NotImplementedError

    def array(self, unrounded: bool) -> Array:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Apply(Value):
    operator: str
    arguments: tuple[Value, ...]

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.arguments


@dataclass(frozen=True, eq=False)
class Report(Apply):
    """Its argument, a bool. A kernel that finds it true also reports the `fault`.

    Kernels compute meaningless elements too, as under padding. There one of the `margins` is
    negative, and nothing is reported.
    """

    fault: Fault
    margins: Shape

    @property
    def dims(self) -> Shape:
        return self.margins


@dataclass(frozen=True, eq=False)
class Reduce(Value):
    """`body` combined by add, multiply, minimum or maximum over all values of the `variables`."""

    operator: str
    variables: tuple[Symbol, ...]
    body: Value

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.body,)

    @property
    def extent(self) -> Dim:
        return algebra.product(variable.extent for variable in self.variables)

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return self.body.symbols.difference(self.variables) | algebra.symbols(self.extent)


@dataclass(frozen=True, eq=False)
class Product(Reduce):
    """A sum of products that may run as a GEMM.

    It may have gaps, where a test says that there is no term, as a transposed convolution does.
    """

    @property
    def present(self) -> Value:
        """Whether there is a term."""
        return _as_term(self.body)[0]

    @property
    def factors(self) -> tuple[Value, ...]:
        """In a gap the second is zero, so the term is too unless the first is not finite."""
        present, term = _as_term(self.body)
        return term.operands[0], where(present, term.operands[1], 0)


@dataclass(frozen=True, eq=False)
class Variable(Value):
    """A value that a kernel template hands to generated code, under this C expression."""

    text: str
    depends: Shape

    @property
    def dims(self) -> Shape:
        return self.depends


@dataclass(frozen=True, eq=False, kw_only=True)
class Lookup(Symbol):
    """An index that the data decides. It is clamped, so a load never leaves its tensor."""

    value: Value


class ElementIndex(Symbol):
    """The position within a vector."""


def _number(x: Any, dtype: DType) -> float:
    return float(x) if is_float(dtype) or is_float8(dtype) else int(x)


def literal(number: Any, dtype: Any) -> Literal:
    dtype = np.dtype(dtype)
    return intern(Literal, dtype, repr(_number(number, dtype)))


def value(operand: Operand, dtype: Any = None) -> Value:
    """A number or a dim as a value of `dtype`: by default int64, float32 or bool."""
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, Expr):
        return cast(intern(Index, INT64, operand), INT64 if dtype is None else np.dtype(dtype))
    natural = np.float32 if type(operand) is float else np.asarray(operand).dtype
    return literal(operand, natural if dtype is None else dtype)


def index(dim: Dim, dtype: DType) -> Value:
    return literal(dim, dtype) if isinstance(dim, int) else intern(Index, dtype, dim)


def as_dim(x: Value) -> Dim | None:
    """The dim that an integer value is, if it does not depend on the data."""
    if isinstance(x, Literal) and x.dtype.kind in "iu":
        return int(x.text)
    return x.dim if isinstance(x, Index) else None


def holds(*margins: Dim) -> Value:
    """Whether none of the margins is negative."""
    unproved: list[Dim] = []
    for margin in margins:
        for element in (s for s in algebra.symbols(margin) if isinstance(s, ElementIndex)):
            if element not in algebra.symbols(coarse := margin // element.extent):
                margin = coarse  # the test is the same for all elements of the vector
        if at_most(margin, -1):
            return literal(False, BOOL)
        if not at_most(0, margin) and margin not in unproved:
            unproved.append(margin)
    return intern(Test, BOOL, tuple(unproved)) if unproved else literal(True, BOOL)


def inside(index: Sequence[Dim], shape: Sequence[Dim]) -> Value:
    return holds(*(m for i, n in zip(index, shape, strict=True) for m in (i, n - 1 - i)))


def report(failed: Value, fault: Fault, margins: Sequence[Dim] = ()) -> Value:
    """The margins are kept as they are, since a kernel may go past the bounds that prove them."""
    if is_number(failed, 0):
        return failed
    deciding = (x for x in margins if not algebra.symbols(x).isdisjoint(failed.symbols))
    if any(isinstance(x, int) and x < 0 for x in margins):
        return literal(False, BOOL)
    return intern(Report, BOOL, "report", (failed,), fault, tuple(deciding))


def lookup(position: Value, extent: Dim, serial: int = 0) -> Dim:
    """An integer value as an index in 0..extent-1."""
    if (known := as_dim(position)) is not None or algebra.high(extent) <= 1:
        return algebra.greatest(algebra.least(known or 0, extent - 1), 0)
    return intern(_lookup, position, extent - 1, serial or next(serials)).dim


def _lookup(position: Value, top: Dim, serial: int) -> Lookup:
    return Lookup("at", 0, top, serial, value=position)


def apply(operator: str, *operands: Operand) -> Value:
    """One of numerics.FUNCTIONS. Numbers and dims take the type of the values beside them."""
    arguments = _alike(operands)
    dtype = BOOL if operator in ("less", "less_equal", "equal") else arguments[0].dtype
    if all(isinstance(a, Literal) for a in arguments):
        numbers = [a.number for a in arguments if isinstance(a, Literal)]
        result = calculate(operator, arguments[0].dtype, dtype, *numbers)
        return literal(rounded(result, dtype), dtype)
    simpler = _simplify(operator, *arguments) if len(arguments) == 2 else None
    return intern(Apply, dtype, operator, arguments) if simpler is None else simpler


def where(condition: Value, yes: Operand, no: Operand) -> Value:
    a, b = _alike((yes, no))
    if condition.dtype != BOOL:
        raise TypeError(f"a condition must be bool, not {condition.dtype}")
    if isinstance(condition, Literal) or a is b:
        return b if is_number(condition, 0) else a
    match a:
        case Apply(_, "where", (Test() as inner, x, y)) if y is b and isinstance(condition, Test):
            return where(condition & inner, x, b)
    return intern(Apply, a.dtype, "where", (condition, a, b))


def cast(x: Value, dtype: DType) -> Value:
    if x.dtype == dtype:
        return x
    if isinstance(x, Literal):
        return literal(calculate("cast", x.dtype, dtype, x.number), dtype)
    if isinstance(x, Index) and dtype in (INT32, INT64):
        return index(x.dim, dtype)
    return intern(Apply, dtype, "cast", (x,))


def retype(x: Value, dtype: DType) -> Value:
    """A cast, except that it rounds to a 16-bit float only when the result is stored."""
    if x.dtype == computed_as(dtype) != dtype and not isinstance(x, Literal):
        return intern(Apply, dtype, "retype", (x,))
    return cast(x, dtype)


def bitcast(x: Value, dtype: Any) -> Value:
    return x if x.dtype == dtype else intern(Apply, np.dtype(dtype), "bitcast", (x,))


def equal(a: Operand, b: Operand) -> Value:
    return apply("equal", a, b)


def minimum(a: Operand, b: Operand) -> Value:
    return apply("minimum", a, b)


def maximum(a: Operand, b: Operand) -> Value:
    return apply("maximum", a, b)


def variable(name: str, extent: Dim) -> Symbol:
    return Symbol(name, 0, extent - 1, next(serials))


def reduce(operator: str, extents: Sequence[Dim], body: Callable[..., Value]) -> Value:
    """`body(*index)` combined by add, multiply, minimum or maximum over all indices."""
    variables = [variable("k", extent) for extent in extents]
    return bind(
        Reduce, operator, variables, body(*(v.dim if v.high >= 0 else 0 for v in variables))
    )


def dot(extents: Sequence[Dim], factors: Callable[..., tuple[Value, ...]]) -> Value:
    """A matrix product: the sum, over all indices, of the product of the two `factors(*index)`.

    A third value may follow them: a test of the index, which fails where there is no term.
    """
    variables = [variable("k", extent) for extent in extents]
    left, right, *present = factors(*(v.dim if v.high >= 0 else 0 for v in variables))
    term = where(present[0], left * right, 0) if present else left * right
    return bind(Product, "add", variables, term)


def bind(kind: type[Reduce], operator: str, variables: Iterable[Symbol], body: Value) -> Value:
    kept = tuple(v for v in variables if v.top != 0)
    if any(v.high < 0 for v in kept):
        return literal(identity(operator, body.dtype), body.dtype)
    present, term = _as_term(body)
    if kind is Product and not (isinstance(term, Apply) and term.operator == "multiply"):
        kind = Reduce
    for position, factor in enumerate(term.operands if kind is Product else ()):
        if scaled := as_scaled(factor):  # moved out of the sum, so the load stays a plain copy
            factors = [scaled[0] if n == position else x for n, x in enumerate(term.operands)]
            total = bind(kind, operator, kept, where(present, factors[0] * factors[1], 0))
            return apply(scaled[1], total, scaled[2])
    return intern(kind, body.dtype, operator, kept, body) if kept or kind is Product else body


def _as_term(body: Value) -> tuple[Value, Value]:
    """The body of a sum as a test, and what is added where that holds."""
    match body:
        case Apply(_, "where", (Test() as test, term, other)) if is_number(other, 0):
            return test, term
    return holds(), body


def as_scaled(x: Value) -> tuple[Value, str, Value] | None:
    """`x` as a load that is multiplied or divided by one float for all its elements."""
    if not (isinstance(x, Apply) and x.operator in ("multiply", "divide") and is_float(x.dtype)):
        return None
    load, scale = x.arguments
    if x.operator == "multiply" and not load.symbols:
        load, scale = scale, load
    varies = isinstance(load, Element) and load.symbols
    return (load, x.operator, scale) if varies and not scale.symbols else None


def is_number(x: Value, number: float) -> bool:
    return isinstance(x, Literal) and x.number == number


def walk(*roots: Value) -> Iterator[Value]:
    """Every value under the roots, once, parents first."""
    seen, stack = set(), list(reversed(roots))
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            yield node
            stack += reversed(node.children)


def _alike(operands: Sequence[Operand]) -> tuple[Value, ...]:
    typed = [operand for operand in operands if isinstance(operand, Value)]
    dtype = (typed[0] if typed else value(max(operands, key=lambda o: type(o) is float))).dtype
    if any(operand.dtype != dtype for operand in typed):
        raise TypeError(f"cannot combine {' with '.join(str(x.dtype) for x in typed)}")
    return tuple(value(operand, dtype) for operand in operands)


def _simplify(operator: str, a: Value, b: Value) -> Value | None:
    x, y = as_dim(a), as_dim(b)
    if x is not None and y is not None and (exact := _on_dims(operator, x, y)) is not None:
        if isinstance(exact, Value):
            return exact
        if max(algebra.high(exact), -algebra.low(exact)) < 2**31:  # kernels hold dims in int32
            return index(exact, a.dtype)
    if operator == "and" and isinstance(a, Test) and isinstance(b, Test):
        return holds(*a.margins, *b.margins)
    for this, other in ((a, b), (b, a)):
        if operator in ("and", "or") and a.dtype == BOOL and isinstance(this, Literal):
            return other if this.number == (operator == "and") else this
        if is_number(this, {"add": 0, "multiply": 1}.get(operator, math.nan)):
            return other
    if is_number(b, {"subtract": 0, "divide": 1, "power": 1}.get(operator, math.nan)):
        return a
    if operator == "power" and (is_number(b, 2) or is_number(b, 3)):
        return apply("multiply", a, a if is_number(b, 2) else a * a)
    return None


def _on_dims(operator: str, x: Dim, y: Dim) -> Dim | Value | None:
    match operator:
        case "add" | "subtract" | "multiply":
            return x * y if operator == "multiply" else x + y if operator == "add" else x - y
        case "minimum" | "maximum":
            return algebra.OPERATORS[operator[:3]](x, y)
        case "divide" | "remainder" if at_most(0, x) and at_most(1, y):
            return x // y if operator == "divide" else x % y
        case "less" | "less_equal" | "equal" if algebra.high(y - x) - algebra.low(y - x) < 2**31:
            return (
                holds(y - x, x - y) if operator == "equal" else holds(y - x - (operator == "less"))
            )
    return None


def reduces(*roots: Value) -> bool:
    return any(isinstance(x, Reduce) for x in walk(*roots))
