"""Operators that slide a window over [batch, channels, *spatial axes]."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from planish.ir import records
from planish.ir.axes import AxisMap, Summed
from planish.ir.dims import Dim, Shape
from planish.ir.graph import Arithmetic, Node, Op
from planish.ir.types import NUMBERS, Array, DType, TensorType
from planish.ops.checks import expect, expect_dtype, require, require_equal
from planish.ops.elementwise import FUNCTIONS, arithmetic_of, widened
from planish.ops.products import Contraction
from planish.ops.reductions import identity
from planish.ops.views import fixed


@records.stored_as("Slide")
class WindowAxis:
    """One axis of a window: output i reads the inputs i * stride - before + t * dilation, for each tap t.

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


class Windowed(Op):
    """An operator that slides a window over its first operand. Its kernels take and give the channels last."""

    window: tuple[WindowAxis, ...]

    def _output_sizes(self, x: TensorType) -> Shape:
        expect(x.rank == len(self.window) + 2, f"a window over {len(self.window)} axes does not fit {x}")
        taps = tuple(axis.taps for axis in self.window)
        for axis in self.window:
            is_positive = min(axis.taps, axis.stride, axis.dilation) > 0
            expect(is_positive, "window sizes, strides and dilations must be positive")
            require(axis.outputs, "the shape {} is too small for a window of {}", x.shape, taps)
        return tuple(axis.outputs for axis in self.window)

    def _taps(self, x: Array, padding: float) -> Iterator[tuple[tuple[int, ...], Array]]:
        """Yield each tap, with what it sees from every output position."""
        padded = np.pad(x, [(0, 0), (0, 0), *[(0, 1)] * len(self.window)], constant_values=np.array(padding, x.dtype))
        for tap in itertools.product(*(range(axis.taps) for axis in self.window)):
            seen = padded
            for place, (axis, t) in enumerate(zip(self.window, tap), 2):
                before, outputs = fixed((axis.before, axis.outputs))
                at = np.arange(outputs) * axis.stride - before + t * axis.dilation
                seen = np.take(seen, np.where((at >= 0) & (at < x.shape[place]), at, -1), place)
            yield tap, seen


@dataclass(frozen=True)
class Conv(Contraction, Windowed):
    """Convolve with weights of [outputs, channels / groups, *taps]. The padding is zero."""

    window: tuple[WindowAxis, ...]
    groups: int = 1
    sums: DType | None = None

    channel_axis = 1

    def summed_axes(self, rank: int) -> tuple[int, ...]:
        return tuple(range(1, rank))

    def axis_map(self, node: Node) -> AxisMap:
        """Link the batch. A channel's position decides its group, so channels are mixed like the spatial axes."""
        spatial, channels = range(2, node.output.rank), Summed(node.inputs[1].shape[1] * self.groups)
        return AxisMap([(0, channels, *spatial), (1, None, *[None] * len(spatial))], mixed=(1, *spatial))

    def infer(self, x: TensorType, weights: TensorType) -> TensorType:
        dtype = self._result_dtype(x, weights)
        sizes = self._output_sizes(x)
        fits = weights.rank == x.rank and weights.shape[2:] == tuple(axis.taps for axis in self.window)
        expect(fits and self.groups > 0, f"the weights {weights} do not fit the window or the groups")
        message = "the input {} does not fit the weights {} in {} group(s)"
        for a, b in [(x.shape[1], weights.shape[1] * self.groups), (weights.shape[0] % self.groups, 0)]:
            require_equal(a, b, message, x.shape, weights.shape, self.groups)
        return TensorType(dtype, (x.shape[0], weights.shape[0], *sizes))

    def reference(self, x: Array, weights: Array) -> Array:
        batch, (outputs, depth), sizes = len(x), weights.shape[:2], fixed(tuple(s.outputs for s in self.window))
        grouped: Any = self._widened(weights).reshape(self.groups, outputs // self.groups, *weights.shape[1:])
        result: Any = sum(
            grouped[(..., *tap)].copy() @ seen.reshape(batch, self.groups, depth, int(np.prod(sizes)))
            for tap, seen in self._taps(self._widened(x), 0)
        )
        return self._rounded(result, x).reshape(batch, outputs, *sizes)


@dataclass(frozen=True)
class Pool(Windowed):
    """The sum or the maximum of each window, without its padding. An average divides afterwards."""

    combiner: Literal["add", "max"]
    window: tuple[WindowAxis, ...]

    @property
    def arithmetic(self) -> Arithmetic:
        return arithmetic_of(self.combiner)

    def axis_map(self, node: Node) -> AxisMap:
        return AxisMap.aligned(node, mixed=range(2, node.output.rank))

    def infer(self, x: TensorType) -> TensorType:
        expect_dtype(NUMBERS, x)
        return x.with_shape(*x.shape[:2], *self._output_sizes(x))

    def reference(self, x: Array) -> Array:
        ufunc: Any = FUNCTIONS[self.combiner].meaning
        seen = [seen for _, seen in self._taps(widened(x), identity(self.combiner, x.dtype))]
        return np.asarray(ufunc.reduce(seen)).astype(x.dtype)
