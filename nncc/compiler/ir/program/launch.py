"""A launch, its functors, and the functions that are generated for each functor."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from nncc.base.dtypes import DType
from nncc.compiler.ir import algebra
from nncc.compiler.ir.algebra import Dim, Symbol
from nncc.compiler.ir.calls import Kernel
from nncc.compiler.ir.node import Node
from nncc.compiler.ir.program.choices import Choice
from nncc.compiler.ir.program.output_tile import OutputTile
from nncc.compiler.ir.program.storage import Layouts, Storage
from nncc.compiler.ir.scalar import ElementIndex, Lookup, Value
from nncc.compiler.ir.tensor import Tensor, loads
from nncc.plan import Fault, Mma


class Shared(Symbol):
    """A loop variable whose values are divided among the threads of a group."""


@dataclass(frozen=True)
class Function:
    """Computes one vector, and returns it or stores it. Its free symbols are its parameters."""

    value: Value
    element: ElementIndex
    dtype: DType | None = None  # of what it returns
    copies: bool = False  # it may return where the vector lies, for an asynchronous copy
    rough: bool = False  # it may use the approximations meant for fp16, whatever its type
    watched: bool = False  # it rounds to fp16, and a value that overflows there is a fault
    target: Value | None = None  # the element that it stores
    gives: Tensor | None = None  # whose elements it returns, for another function to store
    guard: Value | None = None  # of the store
    loop: Shared | None = None  # around the store
    by_group: bool = False  # a group of threads runs it together
    rare: bool = False  # it runs only to recompute a result that is not finite
    epilogues: tuple[Function, ...] = ()  # further stores, which know its vector as `stored`

    @property
    def roots(self) -> list[Value]:
        parts = ((f.value, f.target, f.guard) for f in (self, *self.epilogues))
        return [x for part in parts for x in part if x is not None]


class Costed(Protocol):
    """What a functor asks of a target GPU. The kernels' cost model supplies it."""

    def cycles(self, target: Any) -> tuple[float, ...]: ...

    def time(self, target: Any) -> float: ...


@dataclass(frozen=True)
class Prologue:
    """Where a functor can also compute the small stage that it reads."""

    loader: str  # the function
    # What a block loads through it, unless the time for that is hidden, as in a GEMV.
    rows: int = 0
    vectors: int = 0
    waits: float = 0  # the dependent loads that computing them adds


@dataclass(frozen=True)
class Functor:
    """One generated struct. `template` names both its Jinja file and its header."""

    template: str
    settings: Mapping[str, Any]
    sizes: Mapping[str, Dim]
    functions: Mapping[str, Function]
    threads: Dim | None = None  # how many it needs in all, if blocks of any size will do
    generic: bool = False  # it evaluates its stage's formula as it is, in blocks of any size
    prologue: Prologue | None = None
    output_tile: OutputTile | None = None  # if it can also reduce its result over the rows
    usage: Costed | None = field(default=None, compare=False)  # for reports
    members: frozenset[Tensor | Symbol] = frozenset()  # what it uses, once arguments are bound
    faults: tuple[Fault, ...] = ()  # that it can report

    def uses(self, layouts: Layouts) -> list[Tensor | Symbol]:
        """The buffers that its functions touch, and the symbols that they and its sizes use."""
        functions = self.functions.values()
        roots = [x for f in functions for x in f.roots]
        read = loads(*roots)
        sizes = [*self.sizes.values(), *(f.loop.top for f in functions if f.loop)]
        sizes += [layouts.offset(load) for load in read]
        sizes += [x.top for x in algebra.symbols(*sizes) if isinstance(x, Lookup)]
        used = algebra.symbols(*sizes).union(
            *(x.symbols for x in (*roots, *(x.inside for x in read)))
        )
        return [*dict.fromkeys(layouts[load.tensor].buffer for load in read), *used]


@dataclass(frozen=True, eq=False)
class Launch:
    """One launch, before it has names and addresses."""

    kind: str  # for people: its kernel family, and which of the family's kernels it is
    functors: tuple[Functor, ...]
    targets: tuple[Tensor, ...]  # the tensors that it stores
    nodes: tuple[Node, ...]
    blocks: Dim
    threads: int
    operations: int
    shared_bytes: int = 0
    cluster: int = 1
    heavy: bool = False  # it needs many registers, so __launch_bounds__ also gives the next field
    resident_blocks: int = 1  # the blocks that must fit on a multiprocessor at once
    body: str = "templates"  # the file in templates/kernels/bodies that runs its functors
    fuses_horizontally: bool = False  # other layers may take further blocks of its grid
    shares: tuple[Dim, ...] = ()  # the blocks of each functor, if they divide the grid
    turns: tuple[int, ...] = ()  # if the functors' blocks alternate, those of each in one round
    on_chip: Mapping[Tensor, int] = field(default_factory=dict)  # held in shared memory, and where
    scratch: Mapping[Tensor, Storage] = field(default_factory=dict)  # tensors that no stage has
    call: Kernel | None = None  # a hand-written kernel, in place of functors
    when: tuple[Dim, ...] = ()  # it runs unless one of these is negative
    mma: Mma | None = None  # the type in which it multiplies on tensor cores
    tile: str = ""  # for people
    reason: str = ""  # for people: why this method was chosen
    choices: tuple[Choice, ...] = ()
    arguments: tuple[Tensor | Symbol, ...] = ()  # its kernel's buffers and dimensions, once bound
    counts: frozenset[Symbol] = frozenset()  # the sizes that the kernel then reads from buffers

    @property
    def calls_templates(self) -> bool:
        """Whether each block only hands one functor to its template."""
        return self.body == "templates"

    @property
    def is_generic(self) -> bool:
        """Whether it only evaluates its stages' formulas, which other launches could do too."""
        return self.calls_templates and all(functor.generic for functor in self.functors)

    def time(self, target: Any) -> float:
        """Its functors' estimated microseconds, added up."""
        return sum(x.usage.time(target) for x in self.functors if x.usage)

    def uses(self, layouts: Layouts) -> list[Tensor | Symbol]:
        """The tensors and the symbols that its kernel needs."""
        used = [x for functor in self.functors for x in functor.uses(layouts)]
        if call := self.call:
            return [*used, *call.inputs, *call.results, *algebra.symbols(*call.sizes)]
        return [*used, *algebra.symbols(*self.shares)]

    @property
    def buffers(self) -> list[Tensor]:
        return [x for x in self.arguments if isinstance(x, Tensor)]

    @property
    def faults(self) -> tuple[Fault, ...]:
        """If there are any, its last argument points to their flags."""
        if self.call:
            return self.call.faults
        return tuple(fault for functor in self.functors for fault in functor.faults)
