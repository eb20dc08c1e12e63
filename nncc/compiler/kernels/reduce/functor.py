"""Turns an arrangement into the functor of the reduce kernel."""

from __future__ import annotations

from collections.abc import Mapping

from nncc.compiler.ir import scalar
from nncc.compiler.ir.algebra import Dim, Symbol
from nncc.compiler.ir.products import volume
from nncc.compiler.ir.program.launch import Function, Functor, Shared
from nncc.compiler.ir.rewrite import rewrite_loops, spread, substitute
from nncc.compiler.ir.scalar import ElementIndex, Reduce, Value
from nncc.compiler.ir.tensor import Tensor
from nncc.compiler.kernels.common.candidate import Context
from nncc.compiler.kernels.common.functors import parameter
from nncc.compiler.kernels.common.pack import pack
from nncc.compiler.kernels.reduce.arrangement import WARP, Arrangement, Space, formula_of, outermost


def row_functor(
    target: Tensor, body: Value, context: Context, threads: int, given: Mapping[Symbol, Dim] = {}
) -> Functor:
    """The functor that keeps about `threads` threads busy. `given` axes are the caller's to set."""
    space = Space(formula_of(target, body, context.layouts, given), context.layouts)
    return functor_of(space.guess(threads, WARP), given)


def functor_of(rows: Arrangement, given: Mapping[Symbol, Dim] = {}) -> Functor:
    axes, group_size = [*rows.outer, *rows.inner], rows.group_size
    counters = [v for x in scalar.walk(rows.body) if isinstance(x, Reduce) for v in x.variables]
    order = [*axes, *counters] if group_size > 1 and rows.interleaved == 1 else [*counters, *axes]
    order = [*dict.fromkeys([*given, *order, rows.element])]
    order.sort(key=lambda variable: isinstance(variable, ElementIndex))

    row, column = parameter("row", rows.count), Shared("j", 0, volume(rows.inner) - 1)
    flat = {**given, **spread(rows.outer, row.dim), **spread(rows.inner, column.dim)}
    body = substitute(pack(rows.body, order, narrowed=rows.narrowed), flat)
    function = Function(
        in_thread_group(body) if group_size > 1 else body,
        rows.element,
        target=substitute(rows.place, flat),
        guard=None if rows.guard is None else substitute(rows.guard, flat),
        loop=column if rows.inner else None,
        by_group=group_size > 1,
    )
    settings = {"group_size": group_size, "interleaved": rows.interleaved, "place": []}
    threads = rows.threads if rows.span <= WARP else None  # a group of warps fixes the block
    sizes = {"rows": row.extent}
    return Functor("reduce", settings, sizes, {"row": function}, threads, generic=True)


def in_thread_group(body: Value) -> Value:
    """Makes each outermost reduction one loop that the thread group divides.

    Those of one length that need the same other totals get one counter, and so run together.
    """
    divided, flat = set(outermost(body)), dict[tuple[Dim, frozenset[Value]], Shared]()

    def rule(loop: Reduce, inside: Value) -> Value:
        variables = loop.variables
        if loop in divided and not any(isinstance(v, ElementIndex) for v in variables):
            fresh = Shared("k", 0, loop.extent - 1, next(scalar.serials))
            needed = frozenset(scalar.walk(loop.body)) & divided
            variables = (flat.setdefault((loop.extent, needed), fresh),)
            inside = substitute(inside, spread(loop.variables, variables[0].dim))
        return scalar.bind(Reduce, loop.operator, variables, inside)

    return rewrite_loops(body, rule)
