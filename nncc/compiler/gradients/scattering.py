"""Gradients of loads whose index cannot be inverted: a gather, a clamp or an uneven division."""

from __future__ import annotations

import numpy as np

from nncc.base.dtypes import INT32
from nncc.compiler.gradients.contribution import Contribution, moved
from nncc.compiler.gradients.inversion import as_affine, gather
from nncc.compiler.ir import algebra, scalar
from nncc.compiler.ir.algebra import Dim, Shape
from nncc.compiler.ir.functions import full
from nncc.compiler.ir.products import volume
from nncc.compiler.ir.scalar import Value
from nncc.compiler.ir.tensor import Tensor, compute, constant
from nncc.compiler.onnx.operators.scatters import scatter_rows

FEW_WRITERS = 4  # up to this many, each element tests all its possible readers, which fuses
SLACK = 4  # a table of writers may have this many entries for each slot and row


def accumulate(contribution: Contribution, shape: Shape) -> Tensor:
    """The sum of all the terms as a tensor, added in a fixed order and without atomics."""
    not_affine = [
        n for n, index in enumerate(contribution.index) if as_affine(index, contribution) is None
    ]
    while not_affine:
        axes = _coupled_axes(contribution, not_affine)
        not_affine = [n for n in not_affine if n not in axes]
        contribution = _scattered(contribution, axes, shape)
    return gather(contribution, shape)


def _coupled_axes(contribution: Contribution, not_affine: list[int]) -> list[int]:
    """The first of these axes, and the others that share a variable with it."""
    first = contribution.variables_in(contribution.index[not_affine[0]])
    return [
        n
        for n in not_affine
        if n == not_affine[0] or {*contribution.variables_in(contribution.index[n])} & {*first}
    ]


def _scattered(contribution: Contribution, axes: list[int], shape: Shape) -> Contribution:
    """Scatters the terms along these axes, after which their indices are plain variables."""
    index, sizes = [contribution.index[n] for n in axes], [shape[n] for n in axes]
    others = contribution.variables_in(
        *(at for n, at in enumerate(contribution.index) if n not in axes)
    )
    deciding = contribution.variables_in(*index)
    shared, carried = [x for x in others if x in deciding], [x for x in others if x not in deciding]
    if algebra.high(volume(x for x in deciding if x not in shared)) <= FEW_WRITERS:
        return contribution
    outer, widths = [*(x.extent for x in shared), *sizes], [x.extent for x in carried]

    def slot(*i: Dim) -> Value:
        place = moved([*(x.dim for x in shared), *index], dict(zip(deciding, i, strict=True)))
        position = scalar.value(algebra.flatten(place, outer), INT32)
        return scalar.where(scalar.inside(place, outer), position, -1)

    count = volume(deciding)
    slots = compute([x.extent for x in deciding], slot).reshape(count)
    rows = contribution.table([*deciding, *carried]).reshape(count, *widths)
    sums = _add_rows(algebra.product(outer), slots, rows)
    fresh = {n: scalar.variable("k", shape[n]) for n in axes}
    row = algebra.flatten([x.dim for x in (*shared, *fresh.values())], outer)
    return Contribution(
        tuple(x for x in (*others, *fresh.values()) if x.top != 0),
        tuple(fresh[n].dim if n in fresh else at for n, at in enumerate(contribution.index)),
        (sums.at(row, *(x.dim for x in carried)),),
    )


def _add_rows(size: Dim, slots: Tensor, rows: Tensor) -> Tensor:
    """Adds each row to one of `size` slots. A row whose slot is negative is dropped."""
    shape = size, *rows.shape[1:]
    writers = _writers(size, slots) if isinstance(size, int) and slots.known else None
    if writers is None:
        return scatter_rows(full(shape, 0, rows.dtype), slots, rows, "add")

    def element(slot: Dim, *i: Dim) -> Value:
        def term(k: Dim) -> Value:
            row = writers.at(slot, k)
            return scalar.where(row < 0, 0, rows.at(scalar.lookup(row, slots.size), *i))

        return scalar.reduce("add", writers.shape[1:], term)

    return compute(shape, element)


def _writers(size: int, slots: Tensor) -> Tensor | None:
    """A table of the rows of each slot, padded with -1, or None if it would be mostly padding."""
    order = np.argsort(slots.array, kind="stable")
    order = order[slots.array[order] >= 0]
    owners = slots.array[order]
    ranks = np.arange(len(order)) - np.searchsorted(owners, owners)
    width = int(ranks.max(initial=0)) + 1
    if size * width > SLACK * (size + len(order)):
        return None
    table = np.full((size, width), -1, INT32)
    table[owners, ranks] = order
    return constant(table)
