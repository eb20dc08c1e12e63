"""The seams of a formula: the places along an axis where it changes, as a Concat's does."""

from nncc.compiler.ir import algebra, scalar
from nncc.compiler.ir.algebra import Dim, Symbol, at_most, high
from nncc.compiler.ir.scalar import Test, Value

MOST_PIECES = 8


def pieces_along(body: Value, axis: Symbol) -> list[tuple[Dim, Dim]]:
    """The start and the length of each, or nothing if there is no seam. None is ever empty."""
    tests = (x for x in scalar.walk(body) if isinstance(x, Test) and axis in x.symbols)
    # An axis may be the leading digit of what is tested: 80 a + b >= 6400 is a >= 80, for b < 80.
    steps = ((m, dict(algebra.terms(m)).get((axis,), 1)) for x in tests for m in x.margins)
    margins = (m // abs(step) for m, step in steps)
    places = (y for m in margins for y in (axis.dim - m, axis.dim + m + 1))
    seams = dict.fromkeys(x for x in places if algebra.symbols(x) <= algebra.symbols(axis.top))
    starts: list[Dim] = [0]
    for seam in sorted(seams, key=high):
        if at_most(starts[-1] + 1, seam) and at_most(seam, axis.top):
            starts.append(seam)
    pieces = [(a, b - a) for a, b in zip(starts, (*starts[1:], axis.extent), strict=True)]
    return pieces if 1 < len(pieces) <= MOST_PIECES else []
