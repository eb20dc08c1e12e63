"""Reads a stored concatenation by its parts, so that a kernel can compute one of them itself."""

from nncc.compiler.ir import algebra, scalar
from nncc.compiler.ir.algebra import Shape
from nncc.compiler.ir.program import Program
from nncc.compiler.ir.scalar import Value
from nncc.compiler.ir.tensor import Load, Map, Tensor


def parts_of(whole: Tensor, program: Program) -> dict[Tensor, Shape]:
    """Those that are stored in it, in order, with their corners, if no size decides those."""
    if type(whole) is not Map or any(whole in x.targets for x in program.writers.get(whole, ())):
        return {}
    found = {part: corner for part, (x, corner) in program.placed.items() if x is whole}
    if any(algebra.symbols(*corner) for corner in found.values()):
        return {}
    return dict(sorted(found.items(), key=lambda part: algebra.high(algebra.total(part[1]))))


def from_parts(load: Load, program: Program) -> Value:
    """The same element, from the last part that begins at or before it."""
    result: Value = load
    for part, corner in parts_of(load.tensor, program).items():
        index = [i - start for i, start in zip(load.index, corner, strict=True)]
        begun = scalar.holds(*(i for i, start in zip(index, corner, strict=True) if start != 0))
        result = scalar.where(begun, part.at(*index), result)
    return result
