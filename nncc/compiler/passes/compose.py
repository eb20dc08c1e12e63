"""Makes one layer of two that have no activation between them, where that needs less arithmetic.

The second must sum over the channels alone, as a 1x1 or a dense layer does. Their weights are
multiplied offline, in float64.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nncc.base.dtypes import FLOAT64, Array, is_float
from nncc.compiler.ir import algebra, scalar
from nncc.compiler.ir.algebra import Symbol, high
from nncc.compiler.ir.evaluate import tabulate
from nncc.compiler.ir.products import Form, product_in, reads_only_constants, volume
from nncc.compiler.ir.program import Program
from nncc.compiler.ir.program.stage import Stage
from nncc.compiler.ir.rewrite import substitute, swap
from nncc.compiler.ir.scalar import Product, Value, Variable
from nncc.compiler.ir.tensor import Constant, Load, loads
from nncc.compiler.kernels.common.folding import fold_constants
from nncc.compiler.kernels.common.pack import is_packable

PEAKS = 2.0**-10, 2.0**12  # between which the largest weight must lie, for fp16 to hold them all
LEAST_NORMAL, MOST_SHRINKING = 2.0**-14, 16  # in fp16, and of weights that are smaller than that


def compose_layers(program: Program) -> Program:
    if program.objective or program.name != "run":  # each layer's own weights are trained
        return program
    stages = {x: x for x in program.stages}
    for stage in program.stages:
        if (load := _channel_sum(stage)) is None or not (
            first := program.private_writer(load.tensor)
        ):
            continue
        is_apart = program.guards.get(first) != program.guards.get(stage)
        if is_apart or program.counts_of(first) or program.counts_of(stage):
            continue
        if both := _composed(stages[first], stage, load):
            stages[stage] = both
            del stages[first]
    return replace(program, stages=tuple(stages.values()))


def _channel_sum(stage: Stage) -> Load | None:
    """What it multiplies by weights, if it sums along one axis of that and reads no more of it."""
    form, product = stage.form, None if stage.call else product_in(stage.bodies[0])
    if not form or product is None or not _has_plain_weights(form) or len(product.variables) != 1:
        return None
    load = min(product.factors, key=reads_only_constants)
    if not isinstance(load, Load) or load.children or not scalar.is_number(load.inside, 1):
        return None
    rest = swap(stage.bodies[0], product, scalar.literal(1, product.dtype))
    return None if any(x.tensor is load.tensor for x in loads(rest)) else load


def _has_plain_weights(form: Form) -> bool:
    axes = *form.n, *form.k
    is_dense = bool(form.n) and not form.batch and not form.has_gaps and is_float(form.b.dtype)
    return is_dense and is_packable(form.b, axes) and not algebra.symbols(volume(axes))


def _affine(stage: Stage) -> tuple[Form, Value] | None:
    """Its GEMM and its bias, if that is all it computes, and N is one axis of its result."""
    if not (form := stage.form) or not _has_plain_weights(form) or len(form.n) != 1:
        return None
    if any(axis.dim != digits for axis, digits in form.splits.items()):
        return None
    [body], total = stage.bodies, Variable(form.a.dtype, "sum", (scalar.variable("sum", 2).dim,))
    form, bias, rest = fold_constants(form, total, swap(body, product_in(body), total), FLOAT64)
    return (form, bias) if rest is total else None


def _composed(first: Stage, second: Stage, load: Load) -> Stage | None:
    [target], [body] = second.targets, second.bodies
    if not (found := _affine(first)) or (product := product_in(body)) is None:
        return None
    (form, bias), [channel] = found, product.variables
    place = dict(zip(load.tensor.axes, load.index, strict=True))
    pixels = (i for axis, i in place.items() if axis not in form.n)
    if place[form.n[0]] != channel.dim or channel in algebra.symbols(*pixels):
        return None
    weights = max(product.factors, key=reads_only_constants)
    n = [axis for axis in target.axes if axis in weights.symbols]
    if channel.extent != form.n[0].extent or algebra.symbols(volume(n)) or load.symbols & {*n}:
        return None
    k, middle, filters = (high(volume(x)) for x in (form.k, form.n, n))
    rows, later_rows = load.tensor.capacity // middle, target.capacity // filters
    work = rows * k * middle + later_rows * middle * filters
    if later_rows * k * filters >= work or k * filters > middle * (k + filters):
        return None
    mixing = tabulate(weights, (*n, channel), FLOAT64)
    earlier = tabulate(form.b, (*form.n, *form.k), FLOAT64)
    joint = np.tensordot(mixing, earlier, 1)
    if not _keeps_digits(joint.reshape(filters, k), mixing, earlier):
        return None

    def table(data: Array, axes: Sequence[Symbol]) -> Value:
        found = Constant(
            data.shape, product.dtype, data.astype(product.dtype), origin=target.origin
        )
        return found.at(*(axis.dim for axis in axes))

    term = substitute(form.a, place) * table(joint, (*n, *form.k))
    total = scalar.bind(Product, "add", form.k, term)
    if not scalar.is_number(bias, 0):
        total += table(mixing @ tabulate(bias, form.n, FLOAT64), n)
    nodes = tuple(dict.fromkeys(first.nodes + second.nodes))
    return replace(second, bodies=(swap(body, product, total),), nodes=nodes)


def _keeps_digits(joint: Array, mixing: Array, earlier: Array) -> bool:
    """Whether fp16 holds the weights of each filter and of each input about as well as before."""
    (filters, k), sizes = joint.shape, np.abs(joint)
    now = np.concatenate([sizes.max(1), sizes.max(0)])
    lines = mixing.reshape(filters, -1), earlier.reshape(-1, k).T
    before = np.concatenate([np.abs(x).max(1) for x in lines])
    shrinks = now < np.minimum(before / MOST_SHRINKING, LEAST_NORMAL)
    return bool(PEAKS[0] <= now.max() <= PEAKS[1] and not shrinks.any())
