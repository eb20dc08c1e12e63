"""Gradients of functions that are known only by running them, in float64."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from nncc.check.reference.registry import Array

Shape = tuple[int, ...]
Function = Callable[[Array], Array]


def summed_to(shape: Shape, gradient: Array) -> Array:
    """Undoes broadcasting."""
    gradient = np.asarray(gradient)
    if gradient.shape == shape:
        return gradient
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return np.asarray(gradient.sum(axes, np.float64), gradient.dtype).reshape(shape)


def by_positions(
    move: Callable[[Sequence[Array]], Sequence[Array]],
    shapes: Sequence[Shape],
    gradients: Sequence[Array],
) -> list[Array]:
    """Runs `move` on the numbers of its operands' elements, to see where each one goes."""
    ends = [*itertools.accumulate(map(math.prod, shapes), initial=1)]
    spans = [*zip(itertools.pairwise(ends), shapes, strict=True)]
    numbered = move([np.arange(*span, dtype=float).reshape(shape) for span, shape in spans])
    constants, total = move([np.zeros(shape) for shape in shapes]), np.zeros(ends[-1])
    for numbers, constant, gradient in zip(numbered, constants, gradients, strict=False):
        if gradient is not None:
            places = np.where(constant == 0, numbers, 0).astype(np.int64)
            total += np.bincount(places.ravel(), np.ravel(gradient), len(total))
    dtype = next(gradient.dtype for gradient in gradients if gradient is not None)
    return [total[slice(*span)].astype(dtype).reshape(shape) for span, shape in spans]


def slope(function: Function, x: Array) -> Array:
    """The derivative of a smooth elementwise function, by finite differences."""
    at = np.asarray(x, np.float64)
    step = 1e-6 * (np.abs(at) + 1e-3)
    rise = function(np.asarray(at + step)) - function(np.asarray(at - step))
    return np.where(np.isinf(at), 0, rise / (2 * step)).astype(x.dtype)


def probed(function: Function, x: Array, gradient: Array) -> Array:
    """For any function with a flat result. Elements that no result reads together move at once.

    So it runs twice for each element that one result reads, and a few times more to find those.
    """
    at, total = np.asarray(x, np.float64), np.zeros(x.size)
    y = function(at)
    # Unequal steps cannot cancel. A function that rounds to float32 needs long ones.
    unequal = np.random.RandomState(0).uniform(0.5, 1, x.shape)
    fine = np.any(y != y.astype(np.float32)) or np.any(function(at + 1e-9 * unequal) != y)
    step = np.where(np.isfinite(at), (1e-6 if fine else 4e-3) * unequal * (np.abs(at) + 0.1), 0)

    def changed(where: Array) -> Array:
        return (function(at + step * where) != y) & ~np.isnan(y)

    axes = [_combs(changed, line) for line in np.indices(x.shape, sparse=True)]
    for combs in itertools.product(*axes):
        own = step * math.prod(teeth for teeth, _ in combs)
        rise = function(np.asarray(at + own)) - function(np.asarray(at - own))
        place = sum(read * math.prod(x.shape[n + 1 :]) for n, (_, read) in enumerate(combs))
        felt = np.flatnonzero((rise != 0) & np.isfinite(rise) & (place >= 0))
        np.add.at(total, np.broadcast_to(place, y.shape)[felt], rise[felt] * gradient[felt])
    return np.where(step > 0, total.reshape(x.shape) / (2 * step), 0).astype(x.dtype)


def of_equal_size(function: Function, x: Array, gradient: Array) -> Array:
    """Random signs with the rms of what `probed` gives, from two runs at any size."""
    at = np.asarray(x, np.float64)
    finite, signs = np.isfinite(at), np.random.RandomState(0).choice([-1.0, 1.0], x.shape)
    step = 4e-3 * (np.median(np.abs(at[finite])) + 1e-3) if finite.any() else 1
    rise = function(np.asarray(at + step * signs)) - function(np.asarray(at - step * signs))
    terms = np.nan_to_num(rise * gradient / (2 * step), posinf=0, neginf=0)
    return np.asarray(signs * np.sqrt(np.square(terms).sum() / max(x.size, 1)), x.dtype)


def _combs(changed: Function, line: Array) -> list[tuple[Array, Array]]:
    """Splits an axis into every n-th index, such that no result reads two indices of one part.

    Each part comes with the index that each result reads in it, which is negative for none.
    """
    for period in (1 << power for power in range(max(line.size - 1, 0).bit_length())):
        combs = []
        for first in range(period):
            if (read := _read(changed, line, first, period)) is None:
                break
            combs.append((line % period == first, read))
        else:
            return combs
    return [(line == index, np.array(index)) for index in range(line.size)]


def _read(changed: Function, line: Array, first: int, period: int) -> Array:
    """Finds the index one bit at a time. Returns None if some result reads two indices."""
    teeth, read = line % period == first, np.array(first)
    for bit in (1 << n for n in range(period.bit_length() - 1, (line.size - 1).bit_length())):
        high, low = (changed(teeth & (line & bit == value)) for value in (bit, 0))
        if np.any(high & low):
            return None
        read = np.where(high | low, read + bit * high, -(1 << 31))
    return read
