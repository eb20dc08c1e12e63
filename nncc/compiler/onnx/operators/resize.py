"""Resizing. Coordinates are exact fractions of indices, so no rounding moves a pixel."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial, reduce

import numpy as np

from nncc.base.dtypes import FLOAT32, INT32, DType, is_float
from nncc.compiler.ir import algebra, scalar
from nncc.compiler.ir.algebra import Dim, Shape
from nncc.compiler.ir.functions import ceil, floor, replaced
from nncc.compiler.ir.scalar import Value
from nncc.compiler.ir.tensor import Interpolated, Map, Table, Tensor, compute, table
from nncc.compiler.onnx.operators.sampling import RADIUS, Tap, blend, filter_weight, real, restore
from nncc.compiler.onnx.registry import NeedsConstant, as_array, as_dims, op
from nncc.compiler.onnx.sizes import as_fraction, extreme_fraction, scaled, simple_fraction

Ratio = tuple[Dim, Dim]


@dataclass(frozen=True)
class Axis:
    size: Dim
    resized: Dim
    scale: Ratio
    transform: str
    crop: tuple[Value, Value] | None

    def exact(self, i: Dim) -> Ratio:
        """Where output `i` falls in the input."""
        up, down = self.scale
        centred = (2 * i + 1) * down - up
        match self.transform:
            case "half_pixel":
                return centred, 2 * up
            case "half_pixel_symmetric":
                return centred + self.size * up - self.resized * down, 2 * up
            case "pytorch_half_pixel":
                return centred * algebra.least(self.resized - 1, 1), 2 * up
            case "tf_half_pixel_for_nn":
                return centred + up, 2 * up
            case "align_corners":
                return i * (self.size - 1), algebra.greatest(self.resized - 1, 1)
            case "asymmetric":
                return i * down, up
        raise ValueError(f"cannot resize with the coordinates {self.transform}")

    def cropped(self, i: Dim) -> Value:
        """Where output `i` falls under tf_crop_and_resize, whose box is data."""
        assert self.crop
        start, end = self.crop
        span = (end - start) * (self.size - 1)
        offset = span * i / algebra.greatest(self.resized - 1, 1)
        offset = scalar.where(scalar.holds(self.resized - 2), offset, span / 2)
        return start * (self.size - 1) + offset

    def nearest(self, i: Dim, rounding: str) -> Dim:
        if rounding == "outward":  # what Upsample and the first Resize do
            top, bottom = self.exact(i)
            shrinks = algebra.clamp(self.scale[1] - self.scale[0], 0, 1)
            return algebra.clamp((top + shrinks * (bottom - 1)) // bottom, 0, self.size - 1)
        halves = {"floor": 0, "ceil": 0, "round_prefer_floor": -1, "round_prefer_ceil": 1}[rounding]
        upward = rounding in ("ceil", "round_prefer_floor")
        if self.crop:
            position = (ceil if upward else floor)(self.cropped(i) + halves / 2)
            return scalar.lookup(position.cast(INT32), self.size)
        top, bottom = self.exact(i)
        index = (2 * top + halves * bottom + upward * (2 * bottom - 1)) // (2 * bottom)
        return algebra.clamp(index, 0, self.size - 1)

    def locate(self, i: Dim, dtype: DType) -> tuple[Dim, Value]:
        """The pixel at or before output `i`, and the distance from it."""
        if self.crop:
            pixel = self.nearest(i, "floor")
            return pixel, (self.cropped(i) - pixel).cast(dtype)
        top, bottom = self.exact(i)
        return top // bottom, scalar.value(top % bottom, dtype) / bottom


@dataclass(frozen=True)
class Filter:
    radius: int
    weight: Callable[[Value], Value]
    exclude_outside: int

    def tap(self, axis: Axis, pixel: Dim, distance: Value) -> Tap:
        weight = self.weight(distance)
        if self.exclude_outside:
            weight = scalar.where(scalar.inside([pixel], [axis.size]), weight, 0)
        return algebra.clamp(pixel, 0, axis.size - 1), weight

    def interpolate(self, x: Tensor, axes: Mapping[int, Axis]) -> Tensor:
        def taps(axis: Axis, i: Dim) -> list[Tap]:
            pixel, fraction = axis.locate(i, x.dtype)
            steps = range(1 - self.radius, 1 + self.radius)
            if self.radius == 1 and not (axis.crop or self.exclude_outside):  # 0 <= fraction < 1
                near, far = (algebra.clamp(pixel + step, 0, axis.size - 1) for step in steps)
                return [(near, 1 - fraction), (far, fraction)]
            found = [self.tap(axis, pixel + step, fraction - step) for step in steps]
            total = sum(weight for _, weight in found) if self.exclude_outside else 1
            return [(index, weight / total) for index, weight in found]

        def element(*i: Dim) -> Value:
            return blend(x, [taps(axes[n], at) if n in axes else at for n, at in enumerate(i)])

        return compute(_resized(x, axes), element)

    def shrink(self, x: Tensor, n: int, axis: Axis) -> Tensor:
        """Antialiasing: along axis `n`, the filter widens as the image shrinks."""
        up, down = axis.scale[0], algebra.greatest(*axis.scale)
        reach = algebra.ceil_div(self.radius * down, up)

        def element(*i: Dim) -> Value:
            pixel, fraction = axis.locate(i[n], x.dtype)

            def tap(k: Dim) -> Tap:
                step = k + 1 - reach
                return self.tap(axis, pixel + step, (fraction - step) * up / down)

            def term(k: Dim) -> Value:
                return blend(x, [[tap(k)] if m == n else at for m, at in enumerate(i)])

            total = scalar.reduce("add", [2 * reach], lambda k: tap(k)[1])
            return scalar.reduce("add", [2 * reach], term) / total

        return compute(replaced(x.shape, n, axis.resized), element)


@op(since=11)
def Resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Shape | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    chosen = [x.axis(axis) for axis in axes or range(x.rank)]
    targets = _targets(x, chosen, scales, sizes, keep_aspect_ratio_policy)
    box = real(roi) if roi is not None and "crop" in coordinate_transformation_mode else None
    moved = {}
    for k, (n, (size, scale)) in enumerate(zip(chosen, targets, strict=True)):
        crop = None if box is None else (box.at(k), box.at(k + len(chosen)))
        if crop or scale != (1, 1) or size != x.shape[n]:
            moved[n] = Axis(x.shape[n], size, scale, coordinate_transformation_mode, crop)
    if not moved:
        return x

    def pick(*i: Dim) -> Value:
        index = (moved[n].nearest(k, nearest_mode) if n in moved else k for n, k in enumerate(i))
        return x.at(*index)

    if mode == "nearest":
        y = compute(_resized(x, moved), pick)
    else:
        radius = RADIUS[mode]
        smooth = Filter(radius, partial(filter_weight, radius, cubic_coeff_a), exclude_outside)

        def resize(source: Tensor) -> Tensor:
            z = real(source)
            for n, axis in moved.items() if antialias else ():
                z = smooth.shrink(z, n, axis)
            return restore(z if antialias else smooth.interpolate(z, moved), source.dtype)

        y = resize(x)
        if type(y) is Map and is_float(x.dtype) and min(moved) > 1 and not antialias:
            y = Interpolated(y.shape, y.dtype, y.body, source=x, resize=resize)

    def extrapolate(*i: Dim) -> Value:
        result = y.at(*i)
        for n, axis in moved.items():
            outside = (axis.cropped(i[n]) < 0) | (axis.cropped(i[n]) > axis.size - 1)
            result = scalar.where(outside, extrapolation_value, result)
        return result

    return y if box is None else compute(y.shape, extrapolate)


@op("Resize", until=10)
@op
def Upsample(x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    old_ways = partial(Resize, coordinate_transformation_mode="asymmetric", nearest_mode="outward")
    return old_ways(x, scales=scales, mode=mode)


def _resized(x: Tensor, axes: Mapping[int, Axis]) -> Shape:
    return tuple(axes[n].resized if n in axes else size for n, size in enumerate(x.shape))


def _targets(
    x: Tensor, axes: Sequence[int], scales: Tensor | None, sizes: Shape | None, policy: str
) -> list[tuple[Dim, Ratio]]:
    """Each axis's new size, and its scale."""
    old = [x.shape[axis] for axis in axes]
    if (len(sizes or ()) or (0 if scales is None else scales.size)) != len(old):
        raise ValueError(f"resizing {x} needs {len(old)} scales or sizes")
    if scales is not None and not sizes:
        return [_scaled_by(size, scales, n) for n, size in enumerate(old)]
    pairs = list(zip(sizes or (), old, strict=True))
    if policy == "stretch":
        return [(new, _lowest_terms(new, size)) for new, size in pairs]
    ratios = [scalar.value(new, FLOAT32) / scalar.value(size, FLOAT32) for new, size in pairs]
    scale = reduce({"not_larger": scalar.minimum, "not_smaller": scalar.maximum}[policy], ratios)
    reals = table([floor(scale * scalar.value(size, FLOAT32) + 0.5) for size in old])
    exact = reduce(partial(extreme_fraction, policy == "not_larger"), pairs)
    return [(size, _lowest_terms(*exact)) for size in as_dims(reals, "the resized shape")]


def _scaled_by(size: Dim, scales: Tensor, n: int) -> tuple[Dim, Ratio]:
    if not isinstance(scales, Table):
        return _scaled(size, np.float32(as_array(scales, 'the input "scales"').flat[n]))
    if isinstance(scale := scales.values[n], scalar.Literal):
        return _scaled(size, np.float32(scale.number))
    if not (fraction := as_fraction(scale)):
        raise NeedsConstant('the input "scales"', scales)
    if (resized := scaled(size, scale)) is None:
        [resized] = as_dims(table([scalar.value(size, scale.dtype) * scale]), 'the input "scales"')
    return resized, _lowest_terms(*fraction)


def _scaled(size: Dim, scale: np.float32) -> tuple[Dim, Ratio]:
    """The size is float32's product. Coordinates use the fraction that the scale stands for."""
    if not 0 < scale < np.inf:
        raise ValueError(f"cannot resize by {scale}")
    product = table([scalar.value(size, FLOAT32) * float(scale)])
    [resized] = [size] if scale == 1 else as_dims(product, f"the size {size} scaled by {scale!s}")
    return resized, simple_fraction(float(scale), FLOAT32).as_integer_ratio()


def _lowest_terms(up: Dim, down: Dim) -> Ratio:
    guess = Fraction(algebra.high(up), max(algebra.high(down), 1))
    exact = up * guess.denominator == down * guess.numerator
    return guess.as_integer_ratio() if exact else (up, down)
