"""Recognises a formula that only copies: one load, or a choice among loads, with its padding."""

from __future__ import annotations

from dataclasses import dataclass

from nncc.compiler.ir import algebra, scalar
from nncc.compiler.ir.algebra import Shape
from nncc.compiler.ir.quantised.levels import fill_of
from nncc.compiler.ir.scalar import Apply, Test, Value
from nncc.compiler.ir.tensor import Load


@dataclass(frozen=True)
class Source:
    """A load that gives the result if its test is the first to hold, as a part of a Concat does."""

    load: Load
    test: Value
    guard: Value  # where it is chosen and this fails, the result is padding


def copied(x: Value) -> list[Source]:
    """The sources of `x`, of which the last has no test. There are none if `x` computes."""
    match x:
        case Apply(_, "where", (Test() as inside, shown, fill)) if fill is fill_of(x):
            return _chosen(shown, inside, (), ())
    return _chosen(x, scalar.holds(), (), ())


def _chosen(x: Value, inside: Value, held: Shape, failed: Shape) -> list[Source]:
    """The margins in `held` are not negative here, and those in `failed` are."""
    match x:
        case Load():
            known = *held, *(-1 - margin for margin in failed)
            guard = inside & x.inside
            if isinstance(guard, Test):
                open_ = (m for m in guard.margins if not any(algebra.at_most(k, m) for k in known))
                guard = scalar.holds(*open_)
            return [Source(x, scalar.holds(*held), guard)]
        case Apply(_, "where", (Test(margins=(margin,)), yes, no)):
            first = _chosen(yes, inside, (*held, margin), failed)
            second = _chosen(no, inside, held, (*failed, margin))
            return first + second if first and second else []
    return []
