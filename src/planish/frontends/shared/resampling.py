"""Resizing, one axis at a time: a table of positions, then a gather and a weight for each tap of the filter."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

from planish.frontends.shared.basics import along, clip, expect_choice, widen
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Value
from planish.ir.types import F32, F64, FLOATS, I64, NUMBERS
from planish.ops.build import apply, as_value, cast, dims_of, gather, iota, reduce, reshape, where
from planish.ops.checks import expect_dtype, require
from planish.ops.folding import array_of, constant

_COORDINATES = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)  # fmt: skip
# The axes are resized in turn, and the first may well fit into memory and take seconds, when the last never could.
_MOST_BYTES = 1 << 40


@dataclass(frozen=True)
class AxisResize:
    """An axis that goes from `length` to `size`. Its scale is numerator / denominator, not always size / length."""

    axis: int
    length: Dim
    size: Dim
    numerator: Value
    denominator: Value
    crop: tuple[Value, Value] | None = None  # as fractions of the axis

    def cropped(self, start: Value, end: Value) -> AxisResize:
        whole = _number(start) == 0 and _number(end) == 1
        return self if whole else replace(self, crop=(cast(start, F32), cast(end, F32)))

    @property
    def fixed_scale(self) -> float | None:
        return _number(self.numerator / self.denominator)

    def unscaled(self, x: Value) -> Value:
        return (x if _number(self.denominator) == 1 else x * self.denominator) / self.numerator


def _number(x: Value) -> float | None:
    array = array_of(x)
    return None if array is None else float(array)


@dataclass(frozen=True)
class Resampler:
    mode: str
    coordinates: str
    rounding: str
    cubic_coefficient: float = -0.75
    antialias: bool = False
    excludes_outside: bool = False
    extrapolation: float = 0.0

    def __call__(self, x: Value, resizes: Sequence[AxisResize]) -> Value:
        expect_choice("mode", self.mode, ("nearest", "linear", "cubic"))
        expect_choice("coordinate_transformation_mode", self.coordinates, _COORDINATES)
        changing = [s for s in resizes if s.crop or s.size != s.length or s.fixed_scale != 1]
        new_sizes = {resize.axis: resize.size for resize in changing}
        shape = tuple(new_sizes.get(axis, length) for axis, length in enumerate(x.shape))
        if changing:
            room = _MOST_BYTES // x.dtype.itemsize - dims.product(shape)
            require(room, "resizing {} to {} would take more than a terabyte", x.shape, shape)
        y = x
        if changing and self.mode != "nearest":
            expect_dtype(NUMBERS, x.type)
            y = widen(x) if x.dtype in FLOATS else cast(x, F32 if x.dtype.itemsize <= 2 else F64)
        for resize in sorted(changing, key=lambda resize: -resize.axis):
            at = self._positions(resize)
            y = self._nearest(y, resize, at) if self.mode == "nearest" else self._filtered(y, resize, at)
        for resize in changing:
            if resize.crop:
                at = along(self._positions(resize), resize.axis, x.rank)
                y = where((at < 0) | (at > resize.length - 1), cast(constant(self.extrapolation, F32), y.dtype), y)
        return cast(apply("round", y) if y.dtype != x.dtype and x.dtype not in FLOATS else y, x.dtype)

    def _positions(self, resize: AxisResize) -> Value:
        """Where in the input each output lies."""
        dtype = F32 if resize.crop else resize.numerator.dtype
        index = cast(iota(resize.size), dtype)
        length, size = as_value(resize.length, dtype), as_value(resize.size, dtype)
        match self.coordinates:
            case "asymmetric":
                return resize.unscaled(index)
            case "align_corners":
                return index * (length - 1) / apply("max", size - 1, 1)
            case "tf_crop_and_resize":
                start, end = resize.crop or (constant(0, dtype), constant(1, dtype))
                spread = start * (length - 1) + index * (end - start) * (length - 1) / (size - 1)
                return where(size > 1, spread, 0.5 * (start + end) * (length - 1))
            case "tf_half_pixel_for_nn":
                return resize.unscaled(index + 0.5)
            case "half_pixel_symmetric":
                return resize.unscaled(index - (size - 1) / 2) + (length - 1) / 2
        centers = resize.unscaled(index + 0.5) - 0.5
        return where(size > 1, centers, 0) if self.coordinates == "pytorch_half_pixel" else centers

    def _nearest(self, x: Value, resize: AxisResize, at: Value) -> Value:
        match self.rounding:
            case "round_prefer_floor":
                at = apply("ceil", at - 0.5)
            case "round_prefer_ceil":
                at = apply("floor", at + 0.5)
            case "by_direction":  # before opset 11
                at = where(resize.numerator < resize.denominator, apply("ceil", at), apply("floor", at))
            case _:
                at = apply(self.rounding, at)
        return gather(x, resize.axis, cast(at, I64), clamps=True)

    def _filtered(self, x: Value, resize: AxisResize, at: Value) -> Value:
        radius = 1 if self.mode == "linear" else 2
        floor = apply("floor", at)
        base, fraction = cast(floor, I64), cast(at - floor, x.dtype)
        widens = self.antialias and (resize.fixed_scale or 0) < 1
        y = (self._antialiased if widens else self._unrolled)(x, resize, base, fraction, radius)
        if resize.crop or resize.fixed_scale is not None:
            return y
        # An axis may turn out not to change. Weights of 0 would still carry a NaN into the next channel or picture.
        return where(apply("eq", resize.numerator, resize.denominator), gather(x, resize.axis, base, clamps=True), y)

    def _unrolled(self, x: Value, resize: AxisResize, base: Value, fraction: Value, radius: int) -> Value:
        offsets = range(1 - radius, 1 + radius)
        indices = [base + offset if offset else base for offset in offsets]
        if self.mode == "linear":
            weights = [1 - fraction, fraction]
        else:
            weights = [self._far(1 + fraction), self._near(fraction), self._near(1 - fraction), self._far(2 - fraction)]
        if self.excludes_outside:
            weights = [where((i < 0) | (i >= resize.length), 0, weight) for i, weight in zip(indices, weights)]
            weights = [weight / functools.reduce(operator.add, weights) for weight in weights]
        taps = [
            gather(x, resize.axis, index, clamps=True) * along(weight, resize.axis, x.rank)
            for index, weight in zip(indices, weights)
        ]
        return functools.reduce(operator.add, taps)

    def _antialiased(self, x: Value, resize: AxisResize, base: Value, fraction: Value, radius: int) -> Value:
        """Filter with taps on an axis of their own, since the filter widens as the axis shrinks."""
        scale = apply("min", resize.numerator / resize.denominator, 1)
        (reach,) = dims_of(cast(where(scale > 0, apply("ceil", radius / scale), 1), I64), low=1)
        offsets = iota(2 * reach) + (1 - reach)
        indices = along(base, 0, 2) + offsets
        distance = apply("abs", cast(offsets, x.dtype) - along(fraction, 0, 2)) * cast(scale, x.dtype)
        if self.mode == "linear":
            weights = clip(1 - distance, 0, None)
        else:
            weights = where(distance <= 1, self._near(distance), where(distance < 2, self._far(distance), 0))
        if self.excludes_outside:
            weights = where((indices < 0) | (indices >= resize.length), 0, weights)
        weights = reshape(weights / reduce("add", weights, [1]), (*weights.shape, *[1] * (x.rank - 1 - resize.axis)))
        # Every output has as many taps as the widest window. Those beyond its own must not bring a NaN in.
        taps = where(apply("eq", weights, 0), 0, gather(x, resize.axis, indices, clamps=True) * weights)
        return reduce("add", taps, [resize.axis + 1], keep_axes=False)

    # The two pieces of Keys's cubic kernel: for distances up to 1, and from 1 to 2.

    def _near(self, distance: Value) -> Value:
        a = self.cubic_coefficient
        return ((a + 2) * distance - (a + 3)) * distance * distance + 1

    def _far(self, distance: Value) -> Value:
        return (((distance - 5) * distance + 8) * distance - 4) * self.cubic_coefficient
