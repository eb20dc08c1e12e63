"""How an operand gets from global memory to shared memory, read from its formula."""

from __future__ import annotations

from dataclasses import dataclass
from operator import mul

from nncc.base.dtypes import DType, holds_levels
from nncc.compiler.ir import algebra
from nncc.compiler.ir.algebra import high
from nncc.compiler.ir.copies import copied
from nncc.compiler.ir.products import Axes, reads_only_constants, volume
from nncc.compiler.ir.program.storage import Layouts, main_load
from nncc.compiler.ir.rewrite import substitute
from nncc.compiler.ir.scalar import Value
from nncc.compiler.ir.tensor import Load, loads
from nncc.compiler.kernels.common.cost import Counts
from nncc.compiler.kernels.common.formulas import arithmetic, bytes_read, rounding_cost, terms
from nncc.compiler.kernels.common.functors import elements, in_vectors, vector_width
from nncc.compiler.kernels.common.pack import stays_in_place

ADDRESS, GUARD = 4, 6  # the instructions to address and make an access, and to test for padding


@dataclass(frozen=True)
class Copy:
    """After `dram_bytes`, the counts are those for one vector of 16 bytes."""

    dram_bytes: int
    instructions: float = ADDRESS
    lines: float = 1  # of the L1 cache, that eight neighbouring threads touch
    l2_bytes: float = 16
    piece: int = 16  # the bytes that a thread copies at a time
    along_k: bool = True  # else neighbours in memory belong to neighbouring lines of the tile
    asynchronous: bool = True  # else it passes through registers, and a thread waits for it
    choices: int = 0  # the further tensors that it may come from, each with an address of its own

    @property
    def registers(self) -> int:
        """Whole asynchronous copies with no test for padding need none to speak of."""
        return 16 * self.choices if self == Copy(self.dram_bytes, choices=self.choices) else 64

    def counts(self, vectors: float, indexing: float = 0) -> Counts:
        """`indexing` is the kernel's own instructions to find a vector."""
        instructions = vectors * (self.instructions + ADDRESS * self.choices + indexing) / 32
        return Counts(instructions, vectors * self.l2_bytes, vectors * (1 + self.lines) / 8)


def copy_of(x: Value, along: Axes, others: Axes, dtype: DType, layouts: Layouts) -> Copy:
    """The copy of `x` as vectors of `dtype` along some axes. The `others` count the lines."""
    size, vector = dtype.itemsize, 16 // dtype.itemsize
    if reads_only_constants(x) and not stays_in_place(x):
        return Copy(high(volume(x.symbols)) * size)  # packed for the kernel
    read = [load for load in loads(x) if load.symbols or not is_bare(x)] or loads(x)
    moved, runs = bytes_read(x, layouts), [contiguous(y, along, layouts, vector) for y in read]
    accesses = [ADDRESS + GUARD * bool(load.inside.symbols) for load in read]
    stored = x.dtype if holds_levels(x.dtype) else dtype
    is_ready = is_bare(x) and all(layouts[load.tensor].dtype == stored for load in read)
    if is_ready and (run := min(runs)) >= max(4 // size, 2):
        if read[1:]:  # the tests that choose among them are no tests for padding
            accesses = [ADDRESS + GUARD * any(y.guard.symbols for y in copied(x))]
        return Copy(moved, vector // run * accesses[0], piece=run * size, choices=len(read) - 1)
    # A load that is the same for a whole vector, as the scale of a block of weights is, comes once.
    last = [axis for axis in along[-1:] if axis.extent % vector == 0]
    same = (bool(last) and load.symbols.isdisjoint(last) for load in read)
    requests = [1 if n == vector or once else vector for n, once in zip(runs, same, strict=True)]
    instructions: float = ADDRESS + terms(x) * sum(map(mul, requests, accesses))
    instructions += vector * (arithmetic(x, dtype, layouts, last, vector) + rounding_cost(dtype))
    main = main_load(x)
    along_k = main is None or algebra.symbols(layouts.innermost(main)).isdisjoint(others)
    lines = terms(x) * sum(requests) / (1 if along_k else 4)
    each = moved / max(high(volume(x.symbols)), 1)
    each = each if main is None else terms(x) * layouts[main.tensor].dtype.itemsize
    return Copy(moved, instructions, lines, vector * each, along_k=along_k, asynchronous=False)


def contiguous(load: Load, axes: Axes, layouts: Layouts, widest: int) -> int:
    """How many steps along the last of the axes lie side by side in memory, and aligned."""
    if not axes:
        return 1
    axis, rest = axes[-1], layouts.offset(load) - axes[-1].dim
    if axis in algebra.symbols(rest):
        return 1
    element = elements(vector_width(rest, vector_width(axis.extent, widest)))
    inside = substitute(load.inside, {axis: in_vectors("vector", axis.extent, element)})
    return 1 if element in inside.symbols else element.high + 1  # an edge may cut through vectors


def is_bare(x: Value) -> bool:
    """Whether it is one load or a choice among several, with padding where that falls outside."""
    return bool(copied(x))
