"""Exact products of integers that have zero points, and what matmul and convolution share of scaling them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from planish.ir import dims
from planish.ir.graph import Value
from planish.ir.types import F32, F64, I8, I16, I32, I64, U8, Array, DType
from planish.ops import Bitcast, Contraction, Conv, MatMul
from planish.ops.build import broadcast, cast, concat, gather, reduce, reshape
from planish.ops.folding import constant
from planish.ops.rounding import LEAST_STEP, ROW_LENGTH
from planish.passes.patterns import is_filled_with

# Builds a product with some weights from its input.
Multiply: TypeAlias = Callable[[Contraction, Value], Value]


# Means of fewer rows than this describe the samples, and not the layer.
_FEWEST_ROWS = 64


@dataclass(frozen=True, eq=False)
class Seen:
    """Some of the rows or pixels that a layer got. They are `checked` if other samples will judge what is fitted."""

    rows: Array
    checked: bool = False

    @property
    def are_many(self) -> bool:
        return len(self.rows) >= _FEWEST_ROWS

    @property
    def means(self) -> Array:
        return np.asarray(self.rows.mean(0, F64) * self.are_many, F32)


def scales_for(op: Contraction, weights: Array, dtype: DType) -> Array:
    """Find the step of each output's weights, for rows of that type.

    With int16, rows and columns have lengths whose product bounds each sum (Cauchy and Schwarz).
    """
    if dtype != I16:
        return np.asarray(np.maximum(peaks_of(op, weights) / 127, LEAST_STEP), F32)
    axes = op.summed_axes(weights.ndim)
    rounding = math.sqrt(math.prod(weights.shape[axis] for axis in axes)) / 2 + 8  # more than it adds to a length
    column_length = (2**31 - 1) / (ROW_LENGTH + rounding) - rounding
    lengths = np.sqrt(np.square(weights, dtype=F64).sum(axes, keepdims=True))
    return np.asarray(np.maximum(np.maximum(lengths / column_length, peaks_of(op, weights) / 32767), LEAST_STEP), F32)


def scaled_product(op: Contraction, codes: Array, scales: Array) -> Callable[[Contraction, Value, int], Value]:
    """Prepare the float32 product of integers that have a zero point with the weights `codes * scales`."""
    weights = ByteWeights.of(op, codes, np.zeros((), I8)) if codes.dtype == I8 else None

    def multiply(op: Contraction, x: Value, zero: int) -> Value:
        if weights is None:
            return cast(op.summing_in(I32)(x, constant(codes)), F32) * per_output(op, scales)
        return cast(integer_product(op, x, constant(zero, I32), weights, x.dtype), F32) * per_output(op, scales)

    return multiply


def peaks_of(op: Contraction, weights: Array) -> Array:
    return np.asarray(np.abs(weights).max(op.summed_axes(weights.ndim), keepdims=True))


def per_output(op: Contraction, figures: Array) -> Value:
    """Figures in the shape of the weights, with 1 for the summed axes, as a constant that fits the result."""
    if isinstance(op, Conv):
        return constant(figures.reshape(-1, *[1] * len(op.window)))
    return constant(figures[0] if figures.ndim == 2 else figures)


@dataclass(frozen=True, eq=False)
class ByteWeights:
    """Weights that stand for `codes - zeros`. The zeros and the totals of that are int32, one for each output."""

    codes: Array
    zeros: Array
    totals: Array
    is_offset: bool  # whether a product subtracts the zeros

    @staticmethod
    def of(op: Contraction, codes: Array, zeros: Array) -> "ByteWeights":
        """Convert the codes to int8, without their zero points where they fit."""
        zeros = zeros.astype(I32)
        centered = codes - zeros
        totals = centered.sum(op.summed_axes(codes.ndim), I64, keepdims=True).astype(I32)
        if centered.min() >= -128 and centered.max() <= 127:
            # Among sibling matrices of uint8 it is chance which ones fit, and they merge only if all are treated alike.
            is_offset = isinstance(op, MatMul) and codes.dtype == U8
            return ByteWeights(centered.astype(I8, order="C"), np.zeros_like(totals), totals, is_offset)
        zeros = np.broadcast_to(zeros - (128 if codes.dtype == U8 else 0), totals.shape).copy()
        return ByteWeights((centered + zeros).astype(I8, order="C"), zeros, totals, is_offset=True)


def integer_product(op: Contraction, codes: Value, zero: Value, weights: ByteWeights, byte_rows: DType) -> Value:
    """The int32 product of `codes - zero` with the weights. The zero point is int32, and the same along each sum.

    (x - a) . (w - b) = x . w - a * sum(w - b) - b * sum(x), and that holds when sums wrap around too.
    """
    if codes.dtype != byte_rows:
        codes, zero = Bitcast(byte_rows)(Bitcast(U8)(codes) ^ 128), zero + (128 if byte_rows == U8 else -128)
    is_shifted = not is_filled_with(zero, 0)
    if is_shifted and isinstance(op, Conv):
        op, codes = _padded(op, codes, cast(reshape(zero, ()), byte_rows))
    op = op.summing_in(I32)
    sums = op(codes, constant(weights.codes))
    if is_shifted:
        sums -= zero * per_output(op, weights.totals)
    if weights.is_offset:
        sums -= _row_totals(op, codes, weights.codes.shape) * per_output(op, weights.zeros)
    return sums


def _padded(op: Conv, x: Value, filler: Value) -> tuple[Conv, Value]:
    """Spell out a window's border, since a kernel pads with the code 0. The producer of x writes straight into it."""
    window = []
    for axis, placed in enumerate(op.window, 2):
        before, after = dims.maximum(placed.before, 0), dims.maximum(placed.last_tap + 1 - x.shape[axis], 0)
        first, last = (broadcast(filler, dims.shape_with(x.shape, axis, size)) for size in (before, after))
        x = concat([*([first] if before != 0 else []), x, *([last] if after != 0 else [])], axis)
        window.append(replace(placed, before=placed.before - before))
    return replace(op, window=tuple(window)), x


def _row_totals(op: Contraction, codes: Value, weights_shape: tuple[int, ...]) -> Value:
    """The sum of the codes that each result reads."""
    if not isinstance(op, Conv):
        return reduce("add", cast(codes, I32), [-1])
    outputs, *rest = weights_shape
    totals = op(codes, constant(np.ones((op.groups, *rest), I8)))
    if op.groups in (1, outputs):
        return totals
    return gather(totals, 1, constant(np.arange(outputs) // (outputs // op.groups)), clamps=True)
