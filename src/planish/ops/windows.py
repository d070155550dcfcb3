"""Operators that slide a window over [batch, channels, *spatial axes]."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from planish.ir import records
from planish.ir.dims import Dim, Shape
from planish.ir.graph import Op
from planish.ir.types import NUMBERS, Array, DType, TensorType
from planish.ops.checks import expect, expect_dtype, require, require_equal
from planish.ops.elementwise import FUNCTIONS, widened
from planish.ops.products import as_summed, rounded, sum_dtype
from planish.ops.reductions import identity
from planish.ops.views import fixed


@records.stored_as("Slide")
@dataclass(frozen=True)
class WindowAxis:
    """On one axis, output i reads the inputs i * stride - before + t * dilation, for each tap t.

    Whatever lies outside the input is padding. Saying how many outputs there are settles the padding at the far end,
    and every rounding rule with it.
    """

    taps: int
    stride: int
    dilation: int
    before: Dim
    outputs: Dim

    @property
    def last_tap(self) -> Dim:
        """The furthest input that any output reads."""
        return (self.outputs - 1) * self.stride - self.before + (self.taps - 1) * self.dilation


def _output_sizes(window: tuple[WindowAxis, ...], x: TensorType) -> Shape:
    expect(x.rank == len(window) + 2, f"a window over {len(window)} axes does not fit {x}")
    for slide in window:
        expect(
            min(slide.taps, slide.stride, slide.dilation) > 0, "window sizes, strides and dilations must be positive"
        )
        require(slide.outputs, "the shape {} is too small for a window of {}", x.shape, tuple(s.taps for s in window))
    return tuple(slide.outputs for slide in window)


def _taps(window: tuple[WindowAxis, ...], x: Array, padding: float) -> Iterator[tuple[tuple[int, ...], Array]]:
    """Each tap, with what it sees from every output position."""
    padded = np.pad(x, [(0, 0), (0, 0), *[(0, 1)] * len(window)], constant_values=np.array(padding, x.dtype))
    for tap in itertools.product(*(range(slide.taps) for slide in window)):
        seen = padded
        for axis, (slide, t) in enumerate(zip(window, tap), 2):
            before, outputs = fixed((slide.before, slide.outputs))
            at = np.arange(outputs) * slide.stride - before + t * slide.dilation
            seen = np.take(seen, np.where((at >= 0) & (at < x.shape[axis]), at, -1), axis)
        yield tap, seen


@dataclass(frozen=True)
class Conv(Op):
    """Weights are [outputs, channels / groups, *taps], and padding is zero."""

    window: tuple[WindowAxis, ...]
    groups: int = 1
    sums: DType | None = None  # as in MatMul

    def infer(self, x: TensorType, weights: TensorType) -> TensorType:
        dtype = sum_dtype(self.sums, x, weights)
        sizes = _output_sizes(self.window, x)
        fits = weights.rank == x.rank and weights.shape[2:] == tuple(slide.taps for slide in self.window)
        expect(fits and self.groups > 0, f"the weights {weights} do not fit the window or the groups")
        message = "the input {} does not fit the weights {} in {} group(s)"
        for a, b in [(x.shape[1], weights.shape[1] * self.groups), (weights.shape[0] % self.groups, 0)]:
            require_equal(a, b, message, x.shape, weights.shape, self.groups)
        return TensorType(dtype, (x.shape[0], weights.shape[0], *sizes))

    def reference(self, x: Array, weights: Array) -> Array:
        batch, (outputs, depth), sizes = len(x), weights.shape[:2], fixed(tuple(s.outputs for s in self.window))
        grouped: Any = as_summed(weights, self.sums).reshape(self.groups, outputs // self.groups, *weights.shape[1:])
        result: Any = sum(
            grouped[(..., *tap)].copy() @ seen.reshape(batch, self.groups, depth, int(np.prod(sizes)))
            for tap, seen in _taps(self.window, as_summed(x, self.sums), 0)
        )
        return rounded(result, self.sums or x.dtype).reshape(batch, outputs, *sizes)


@dataclass(frozen=True)
class Pool(Op):
    """The sum or the maximum of each window, without its padding. An average divides afterwards."""

    combiner: Literal["add", "max"]
    window: tuple[WindowAxis, ...]

    def infer(self, x: TensorType) -> TensorType:
        expect_dtype(NUMBERS, x)
        return x.with_shape(*x.shape[:2], *_output_sizes(self.window, x))

    def reference(self, x: Array) -> Array:
        ufunc: Any = FUNCTIONS[self.combiner].meaning
        seen = [seen for _, seen in _taps(self.window, widened(x), identity(self.combiner, x.dtype))]
        return np.asarray(ufunc.reduce(seen)).astype(x.dtype)
