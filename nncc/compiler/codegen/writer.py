"""Writes one generated function as CUDA.

A function computes a vector. Whatever is the same for all its elements, and whatever can be loaded
as a vector, is written first; the rest is scalar code in a loop over the elements.
"""

from __future__ import annotations

import re
from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from nncc.base.dtypes import (
    BFLOAT16,
    C_TYPES,
    FLOAT16,
    FLOAT32,
    INT32,
    DType,
    computed_as,
    is_float,
)
from nncc.compiler.codegen.halves import approximations, clipped
from nncc.compiler.codegen.naming import coordinates, stem_of
from nncc.compiler.codegen.syntax import (
    CNotation,
    c_type,
    convert,
    literal,
    operation,
    rounded_product,
)
from nncc.compiler.ir import algebra, scalar
from nncc.compiler.ir.algebra import Atom, Call, Dim, Symbol
from nncc.compiler.ir.copies import Source, copied
from nncc.compiler.ir.numerics import identity
from nncc.compiler.ir.program.launch import Function, Shared
from nncc.compiler.ir.program.storage import Layouts
from nncc.compiler.ir.quantised.levels import fill_of, unclamped
from nncc.compiler.ir.scalar import (
    Apply,
    ElementIndex,
    Index,
    Literal,
    Lookup,
    Reduce,
    Report,
    Test,
    Value,
    Variable,
)
from nncc.compiler.ir.segments import Segment, segment_of
from nncc.compiler.ir.tensor import Load, Tensor
from nncc.plan import Fault

LONG_EXPRESSION, LONG_INDEX = 56, 24  # a longer text gets a name
UNROLLED = 7  # the longest loop that is unrolled


@dataclass(frozen=True)
class Signature:
    """How a launch's code refers to its buffers and dimensions."""

    layouts: Layouts
    names: Mapping[Tensor | Symbol, str]

    def pointer(self, tensor: Tensor) -> str:
        return self.names[self.layouts[tensor].buffer]

    def dimension(self, atom: Atom) -> str | None:
        return self.names.get(atom) if isinstance(atom, Symbol) else None

    def size(self, dim: Dim) -> str:
        return CNotation(self.dimension).sum(dim)


def write(function: Function, signature: Signature, faults: Sequence[Fault] = ()) -> str:
    """`faults` are those of the function's functor, in the order of their flags."""
    writer = _Writer(function, signature, faults)
    for part in (function, *function.epilogues):
        writer.begin(part)
        if isinstance(part.target, Load):
            writer.store(part.target)
        else:
            writer.give()
    return "\n".join(_without_unused(writer.lines))


class _Writer:
    def __init__(self, function: Function, signature: Signature, faults: Sequence[Fault]) -> None:
        self.signature, self.layouts, self.faults = signature, signature.layouts, faults
        self.lines: list[str] = []
        self.known: ChainMap[Value | Atom, str] = ChainMap()
        self.counts: Counter[str] = Counter()
        self.coordinates = coordinates(function, self.layouts)
        self.notation = CNotation(self.atom)

    def begin(self, function: Function) -> None:
        self.function = function
        self.users = Counter(child for x in scalar.walk(function.value) for child in x.children)
        self.loops = [x for x in scalar.walk(function.value) if isinstance(x, Reduce)]
        self.rounded = _rounded_products(function)
        target = function.target
        dtype = self.layouts[target.tensor].dtype if isinstance(target, Load) else function.dtype
        self.approximations = (
            approximations(function.value) if function.rough or dtype in (FLOAT16, BFLOAT16) else {}
        )
        if (level := _requantised(function.value)) is not None:
            self.approximations, self.rounded = approximations(level), set()

    # Statements

    def line(self, text: str) -> None:
        self.lines.append("  " * (len(self.known.maps) - 1) + text)

    def fresh(self, stem: str) -> str:
        self.counts[stem] += 1
        return stem if self.counts[stem] == 1 else f"{stem}_{self.counts[stem]}"

    def counter(self, letter: str) -> str:
        self.counts[letter] += 1
        return f"{letter}{self.counts[letter] - 1}"

    def stem(self, x: Value) -> str:
        load, _ = _guarded(x)
        return stem_of(x) if load is None else f"{self.signature.pointer(load.tensor)}_value"

    def declare(self, kind: str, text: str, stem: str) -> str:
        self.line(f"const {kind} {(name := self.fresh(stem))} = {text};")
        return name

    @contextmanager
    def block(self, opening: str, closing: str = "}") -> Iterator[None]:
        self.line(opening)
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents
        self.line(closing)

    @contextmanager
    def loop(self, variable: Symbol, segment: Segment | None = None) -> Iterator[None]:
        if variable.top == 0:
            yield
            return
        count, closing = self.dim(variable.extent), "}"
        name = "e" if isinstance(variable, ElementIndex) else self.counter(variable.name[0])
        if isinstance(variable, ElementIndex):
            opening = f"NNCC_ELEMENTS({count}) {{"
        elif isinstance(variable, Shared):
            opening, closing = f"group.for_each({count}, [&](int {name}) {{", "});"
        elif segment:
            first, end = (self.dim(x.dim) for x in segment)
            opening = f"NNCC_UNROLL_BY(4) for (int {name} = {first}; {name} < {end}; ++{name}) {{"
        else:
            unrolled = "NNCC_UNROLL " * (isinstance(variable.top, int) and variable.top < UNROLLED)
            opening = f"{unrolled}for (int {name} = 0; {name} < {count}; ++{name}) {{"
        with self.block(opening, closing):
            self.known[variable] = name
            yield

    # Whole functions

    def give(self) -> None:
        x, element, dtype = self.function.value, self.function.element, self.function.dtype
        assert dtype is not None
        fill, sources = fill_of(x), copied(x)
        is_ready = all(
            self.layouts[y.load.tensor].dtype == dtype
            and self.is_vector(y.load, element)
            and element not in y.guard.symbols | y.test.symbols
            for y in sources
        )
        if not sources or not is_ready or not (self.function.copies or scalar.is_number(fill, 0)):
            self.line(f"return {self.vector(x, element, dtype)};")
            return
        results = [(self.value(y.test), self.copy(y, element, fill)) for y in sources]
        for test, result in results:
            self.line(f"{f'if ({_bare(test)}) ' * (test != 'true')}return {result};")

    def copy(self, source: Source, element: ElementIndex, fill: Value) -> str:
        load, guard = source.load, source.guard
        if not self.function.copies:
            return self.vector_load(load, element, guard)
        inside, offset = self.value(guard, named=True), self.dim(self.start(load, element))
        offset = offset if inside == "true" else f"({inside} ? {offset} : 0)"
        text = f"Source{{{self.signature.pointer(load.tensor)} + {offset}, {inside}}}"
        return text if scalar.is_number(fill, 0) else f"Padded{{{text}, {self.value(fill)}}}"

    def store(self, target: Load) -> None:
        x, element, loop = self.function.value, self.function.element, self.function.loop
        if loop is None:
            self.store_vector(target, "group.leads()" * self.function.by_group)
            return
        self.hoist(x, {loop}, element)
        with self.loop(loop):
            self.store_vector(target, "group.leads()" * (loop.top == 0 and self.function.by_group))

    def store_vector(self, target: Load, condition: str) -> None:
        x, element = self.function.value, self.function.element
        result = self.vector(x, element, self.layouts[target.tensor].dtype)
        if self.function.epilogues:
            result = self.declare("auto", result, "stored")
        prefix, pointer = self.guarded(condition), self.signature.pointer(target.tensor)
        if self.is_contiguous(target, element):
            self.line(f"{prefix}store({self.address(target, element)}, {result});")
            return
        result = result if result.isidentifier() else self.declare("auto", result, "halves")
        with self.loop(element):
            offset = self.term(self.layouts.offset(target))
            self.line(f"{prefix}store({pointer} + {offset}, repeat<1>({result}[e]));")

    # Vectors

    def vector(self, x: Value, element: ElementIndex, dtype: DType) -> str:
        if x.dtype == dtype and (level := unclamped(x)) is not None:
            return f"to_bytes<{C_TYPES[dtype.name]}>({self.elements(level, element, FLOAT32)})"
        is_rounded = isinstance(x, Variable) and x.dtype == dtype  # by the template that gives it
        if is_rounded or dtype not in (FLOAT16, BFLOAT16) or computed_as(x.dtype) != FLOAT32:
            return self.elements(x, element, dtype)
        if dtype == BFLOAT16:
            return f"to_bfloats({self.elements(x, element, FLOAT32)})"
        x, bounds = clipped(x)
        floats = self.elements(x, element, FLOAT32)
        if self.function.watched:  # but not where its guard fails, as the values there mean nothing
            self.line(f"{self.guarded()}overflow.see{'_positive' * bool(bounds)}({floats});")
        return f"to_halves({', '.join([floats, *(_bare(literal(b, FLOAT32)) for b in bounds)])})"

    def guarded(self, condition: str = "") -> str:
        """What goes before a statement that only runs if the function's guard holds."""
        guard = scalar.holds() if self.function.guard is None else self.function.guard
        tests = [text for text in (condition, self.value(guard)) if text not in ("", "true")]
        return f"if ({_bare(' && '.join(tests))}) " if tests else ""

    def elements(self, x: Value, element: ElementIndex, dtype: DType, stem: str = "result") -> str:
        self.prepare(x, element)
        name = self.fresh(stem)
        self.line(f"Vector<{C_TYPES[dtype.name]}, {element.extent}> {name};")
        with self.loop(element):
            self.line(f"{name}[{'e' if element.top else 0}] = {_bare(self.value(x))};")
        return name

    def prepare(self, x: Value, element: ElementIndex) -> None:
        """Writes all of `x` that belongs before the loop over its elements."""
        stack, seen = [x], set()
        while stack and element.top != 0:
            if (x := stack.pop()) in seen or x in self.known:
                continue
            seen.add(x)
            load, guard = _guarded(x)
            if element not in x.symbols:
                self.value(x, named=True)
            elif (
                load is not None and self.is_vector(load, element) and element not in guard.symbols
            ):
                name = self.declare("auto", self.vector_load(load, element, guard), self.stem(x))
                self.known[x] = self.widened(load, f"{name}[e]")
            elif isinstance(x, Reduce):
                self.known[x] = self.reduce(x, element)
            else:
                stack += reversed(x.children)

    def hoist(self, x: Value, bound: set[Symbol], element: ElementIndex | None) -> None:
        """Writes the parts of `x` that do not change with the `bound` variables."""
        stack, seen = [(x, bound)], set()
        while stack:
            x, bound = stack.pop()
            if x in seen:
                continue
            seen.add(x)
            if not x.symbols.isdisjoint(bound):
                inner = bound.union(x.variables) if isinstance(x, Reduce) else bound
                stack += [(child, inner) for child in reversed(x.children)]
            elif element is not None and element in x.symbols:
                self.prepare(x, element)
                if isinstance(x, Apply) and x not in self.known:
                    kept = self.elements(x, element, computed_as(x.dtype), self.stem(x))
                    self.known[x] = f"{kept}[e]"
            else:
                self.value(x, named=True)

    def reduce(self, x: Reduce, element: ElementIndex | None) -> str:
        """Also writes the other reductions over the same variables, in the same loop."""
        alike = (y for y in self.loops if (y.variables, y.symbols) == (x.variables, x.symbols))
        loops = [x, *(y for y in alike if y is not x and y not in self.known)]
        loops = [x] if any(set(scalar.walk(y.body)).intersection(loops) for y in loops) else loops
        for loop in loops:
            self.hoist(loop.body, set(x.variables), element)
        names = {loop: self.fresh(self.stem(loop)) for loop in loops}
        for loop, name in names.items():
            start = literal(identity(loop.operator, loop.dtype), loop.dtype)
            if element is None:
                self.line(f"{c_type(loop.dtype)} {name} = {start};")
            else:
                self.line(f"auto {name} = repeat<{element.extent}>({start});")
        totals = {loop: name if element is None else f"{name}[e]" for loop, name in names.items()}
        self.accumulate(totals, x.variables if element is None else (*x.variables, element))
        for loop, name in names.items():
            self.known[loop] = totals[loop]
            if any(isinstance(variable, Shared) for variable in x.variables):
                self.line(f"group.all_reduce({loop.operator.title()}{{}}, {name});")
        return totals[x]

    def accumulate(self, totals: Mapping[Reduce, str], variables: tuple[Symbol, ...]) -> None:
        if not variables:
            for x, total in totals.items():
                combined = operation(x.operator, x.dtype, [total, self.value(x.body)])
                self.line(f"{total} = {_bare(combined)};")
            return
        if isinstance(variable := variables[0], ElementIndex):
            for x in totals:
                self.prepare(x.body, variable)
        segments = {segment_of(x) if x.variables == (variable,) else None for x in totals}
        with self.loop(variable, segments.pop() if len(segments) == 1 else None):
            self.accumulate(totals, variables[1:])

    def start(self, load: Load, element: ElementIndex) -> Dim:
        return self.layouts.offset(load) - element.dim

    def is_contiguous(self, load: Load, element: ElementIndex) -> bool:
        start, size = self.start(load, element), self.layouts[load.tensor].dtype.itemsize
        aligned = start % min(element.high + 1, 16 // size) == 0
        return aligned and element not in scalar.value(start).symbols

    def is_vector(self, load: Load, element: ElementIndex) -> bool:
        return self.is_contiguous(load, element) and element not in load.inside.symbols

    def vector_load(self, load: Load, element: ElementIndex, guard: Value) -> str:
        inside = (
            ""
            if isinstance(guard, Literal) and guard.number
            else f", {self.value(guard, named=True)}"
        )
        return f"load<{element.extent}>({self.address(load, element)}{inside})"

    def address(self, load: Load, element: ElementIndex) -> str:
        pointer, offset = self.signature.pointer(load.tensor), self.term(self.start(load, element))
        return f"{pointer} + {offset}".removesuffix(" + 0")

    # Scalars

    def value(self, x: Value, named: bool = False) -> str:
        if x in self.known:
            return self.known[x]
        text = self.expression(x)
        simple = isinstance(x, Literal | Variable) or text.isidentifier()
        if not simple and (named or self.users[x] > 1 or len(text) > LONG_EXPRESSION):
            text = self.declare(c_type(x.dtype), _bare(text), self.stem(x))
        self.known[x] = text
        return text

    def expression(self, x: Value) -> str:
        load, guard = _guarded(x)
        if load is not None:
            offset = self.dim(self.layouts.offset(load))
            text = self.widened(load, f"{self.signature.pointer(load.tensor)}[{offset}]")
            inside = self.value(guard, named=True)
            return text if inside == "true" else f"({inside} ? {text} : {literal(0, x.dtype)})"
        match x:
            case Literal():
                return literal(x.number, x.dtype)
            case Variable():
                return x.text
            case Index():
                text = self.dim(x.dim)
                return convert(f"({text})" if " " in text else text, INT32, x.dtype)
            case Test():
                return f"({' && '.join(self.notation.comparisons(x.margins))})"
            case Reduce():
                return self.reduce(x, None)
            case Report(arguments=(failed,)):
                flag = f"faults + {self.faults.index(x.fault)}".removesuffix(" + 0")
                return f"report({flag}, {_bare(self.value(scalar.holds(*x.margins) & failed))})"
            case Apply() if x in self.approximations:
                text, operands = self.approximations[x]
                return text.format(*map(self.value, operands))
            case Apply() if x in self.rounded:
                return rounded_product(x.dtype, *(_bare(self.value(a)) for a in x.arguments))
            case Apply():
                arguments = [self.value(argument) for argument in x.arguments]
                return operation(x.operator, x.dtype, arguments, x.arguments[-1].dtype)
        raise AssertionError(x)

    def widened(self, load: Load, text: str) -> str:
        stored = self.layouts[load.tensor].dtype
        return text if stored == computed_as(load.dtype) else f"{c_type(load.dtype)}({text})"

    def dim(self, dim: Dim) -> str:
        return self.notation.sum(dim)

    def term(self, dim: Dim) -> str:
        text = self.dim(dim)
        return f"({text})" if len(algebra.terms(dim)) > 1 else text

    def atom(self, atom: Atom) -> str | None:
        if atom not in self.known and isinstance(atom, Lookup):
            text = f"clamp_index({_bare(self.value(atom.value))}, {self.dim(atom.top)})"
            self.known[atom] = self.declare("int", text, self.coordinates.get(atom, "picked"))
        elif atom not in self.known and isinstance(atom, Call):
            text = self.notation.call(atom)
            if atom in self.coordinates or len(text) > LONG_INDEX:
                self.known[atom] = self.declare("int", text, self.coordinates.get(atom, "position"))
        return self.known.get(atom) or self.signature.dimension(atom)


def _rounded_products(function: Function) -> set[Value]:
    """The products that could reach an addition, other than as the terms of a sum.

    nvcc would fuse them with it, and skip their rounding. The same product would then have other
    bits where it is used or computed again: x * c - max(x * c) would not be zero at the maximum.
    """
    exposed = {function.value} if function.target is None else set()  # a template goes on with it
    for x in scalar.walk(function.value):
        match x:
            case Reduce(operator="add") | Apply(operator="multiply" | "less" | "less_equal"):
                continue
        exposed.update(x.children)
    products = (x for x in exposed if isinstance(x, Apply) and x.operator == "multiply")
    return {x for x in products if is_float(x.dtype)}


def _requantised(x: Value) -> Value | None:
    """The float behind the byte that an epilogue makes of its sum, which nothing computes again."""
    level = unclamped(x)
    handed = level is not None and any(isinstance(y, Variable) for y in scalar.walk(level))
    return level if handed else None


def _guarded(x: Value) -> tuple[Load | None, Value]:
    """`x` as a load that gives zero unless a test holds, if it is one."""
    match x:
        case Load():
            return x, x.inside
        case Apply(_, "where", (Test() as test, Load() as load, other)):
            if other is scalar.literal(0, x.dtype):
                return load, test & load.inside
    return None, x


def _without_unused(lines: list[str]) -> list[str]:
    """A guard can be written ahead of a loop and then merge into another; nvcc would warn."""
    kept, used = [], set[str]()
    for line in reversed(lines):
        if not (declared := re.match(r" *const [\w ]*?(\w+) = ", line)) or declared[1] in used:
            kept.append(line)
            used.update(re.findall(r"\w+", line))
    return kept[::-1]


def _bare(text: str) -> str:
    """Without the parentheses around the whole of it."""
    depths = np.cumsum([(letter == "(") - (letter == ")") for letter in text])
    return text[1:-1] if text.startswith("(") and depths[:-1].all() else text
