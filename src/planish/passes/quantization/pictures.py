"""Integer layers that are spelled with plain operators: convolutions, whose windows need one step for a whole picture,
and the rare matmul that `rows` does not take."""

import math

import numpy as np

from planish.ir.graph import Value
from planish.ir.types import F32, F64, I8, I16, Array, DType
from planish.ops import Concat, Contraction, Conv, Elementwise, Pool, Reshape, Slice, Transpose
from planish.ops.build import apply, cast, reduce, where
from planish.ops.folding import array_of, constant
from planish.ops.rounding import LEAST_STEP, ROW_LENGTH
from planish.passes.quantization.integers import Multiply, Seen, per_output, scaled_product, scales_for


def in_integers(op: Contraction, weights: Array, dtype: DType, seen: Seen | None) -> Multiply:
    if seen and isinstance(op, Conv) and dtype != I16:
        return _fitted(op, weights, dtype, seen)
    scales = scales_for(op, weights, dtype)
    return _multiplying(op, np.rint(weights / scales).astype(I16 if dtype == I16 else I8), scales, dtype)


def _fitted(op: Conv, weights: Array, dtype: DType, seen: Seen) -> Multiply:
    """Shrink the loud channels, and give back what the rounding of the weights takes from the mean pixel.

    That mean cannot be taken out beforehand, since the padding would not have it.
    """
    grouped = weights.reshape(op.groups, len(weights) // op.groups, weights.shape[1], -1)
    factors = _smoothing(np.abs(seen.rows).max(0), np.abs(grouped).max(axis=(1, 3)).ravel())
    grown = (grouped * factors.reshape(op.groups, 1, -1, 1)).reshape(weights.shape)
    scales = scales_for(op, grown, dtype)
    codes = np.rint(grown / scales).astype(I8)
    lost = (grown - codes * scales).reshape(grouped.shape)
    offsets = np.einsum("goct,gc->go", lost, (seen.means / factors).reshape(op.groups, -1))
    multiply, shrinking = _multiplying(op, codes, scales, dtype), (1 / factors).reshape(-1, *[1] * len(op.window))
    return lambda op, x: multiply(op, x * constant(shrinking)) + per_output(op, offsets)


def _smoothing(reaches: Array, weight_peaks: Array) -> Array:
    """By how much to shrink each channel and grow its weights, so that the two share the burden of an outlier.

    With no rotation it is peaks that count. A channel that was quiet in the samples counts as an ordinary one.
    """

    def excess(figures: Array) -> Array:
        usual = np.median(figures[figures > 0]) if figures.any() else 1
        return np.asarray(np.clip(figures.astype(F64) / usual, 1, 1e8))

    return np.asarray(np.sqrt(excess(reaches) / excess(weight_peaks)), F32)


def _multiplying(op: Contraction, codes: Array, scales: Array, dtype: DType) -> Multiply:
    product = scaled_product(op, codes, scales)

    def multiply(op: Contraction, x: Value) -> Value:
        if dtype == I16:
            wide, zero = cast(x, F64), 0  # where the square of every float32 is in range
            squares, spoilt = _greatest(op, reduce("add", wide * wide, [op.channel_axis]))
            if isinstance(op, Conv):  # no window is longer than one that has a picture's longest pixel at every tap
                squares = squares * math.prod(placed.taps for placed in op.window)
            step = cast(apply("sqrt", squares) / ROW_LENGTH, F32)
        else:
            is_signed = not _is_never_negative(x)
            peak, spoilt = _greatest(op, reduce("max", apply("abs", x), [op.channel_axis]))
            step, zero = peak / (127 if is_signed else 255), int(np.iinfo(dtype).min) + 128 * is_signed
        step = apply("max", step, LEAST_STEP)
        steps = apply("round", x * (1 / step))
        return product(op, cast(steps + zero if zero else steps, dtype), zero) * (step + spoilt)

    return multiply


def _greatest(op: Contraction, sizes: Value) -> tuple[Value, Value]:
    """From the size of each row or pixel, the one that sets its step; and NaN for each result that it spoils, else 0.

    A picture's pixels share a step. One that is not finite has no say in it, and spoils only the windows that hold it.
    """
    spoilt = cast(sizes * 0, F32)
    if not isinstance(op, Conv):
        return sizes, spoilt
    finite = where(sizes < math.inf, sizes, 0)
    return apply("max", reduce("max", finite, range(2, sizes.rank)), 0), Pool("add", op.window)(spoilt)


def _is_never_negative(x: Value, depth: int = 5) -> bool:
    """Whether the graph shows that no element is negative, as after a ReLU. It can then use all of a byte's codes."""
    if (array := array_of(x)) is not None:
        return bool((array >= 0).all())
    operands = (depth > 0 and _is_never_negative(operand, depth - 1) for operand in x.operands)
    match x.op:
        case Elementwise("max"):
            return any(operands)
        case Elementwise("add" | "mul" | "min") | Pool("add") | Concat() | Reshape() | Transpose() | Slice():
            return all(operands)
        case Pool("max"):  # a window of nothing but padding gives minus infinity, which is spoilt anyway
            return all(operands)
    return False
