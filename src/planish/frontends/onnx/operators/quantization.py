"""Linear quantisation, and products of quantised tensors. These are exact: they are taken in int32."""

from typing import Any

import ml_dtypes

from planish.errors import UnsupportedError
from planish.frontends.onnx.operators.common import MICROSOFT
from planish.frontends.onnx.operators.narrow_types import convert, decoded
from planish.frontends.onnx.reading import dtype_of
from planish.frontends.onnx.registry import attributes_of, onnx_op
from planish.frontends.shared.basics import along, clip, mat_mul, scalar
from planish.frontends.shared.convolution import conv
from planish.ir import dims
from planish.ir.graph import Value
from planish.ir.types import F32, F64, FLOATS, I8, I16, I32, NARROW_FLOATS, NARROW_INTEGERS, U8, U16, DType
from planish.ops.build import apply, axis_of, cast, gather, iota, reduce, reshape, where
from planish.ops.checks import expect, expect_dtype, require_broadcastable, require_equal
from planish.ops.reductions import Combiner

_QUANTIZED = (I8, U8, I16, U16, I32, *NARROW_INTEGERS, *NARROW_FLOATS)


def _quantized(steps: Value, zero: Value | None, dtype: DType, saturate: bool = True) -> Value:
    """Round to codes, where `steps` is the real number over the scale."""
    expect(dtype in _QUANTIZED, f"cannot quantise to {dtype}")
    if dtype not in NARROW_FLOATS:
        steps = apply("round", steps)
    if zero is not None:
        steps = steps + convert(zero, steps.dtype)
    if dtype in NARROW_INTEGERS:  # the cast to any other integer saturates
        steps = clip(steps, ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max)
    return convert(steps, dtype, saturate)


def centered(x: Value, zero: Value | None) -> Value:
    """Subtract the zero point, in int32 or float32."""
    expect_dtype(_QUANTIZED, x.type, *([] if zero is None else [zero.type]))
    dtype = F32 if x.dtype in NARROW_FLOATS else I32
    if zero is None:
        return convert(x, dtype)
    require_broadcastable(zero.shape, x.shape)
    return convert(x, dtype) - convert(zero, dtype)


def _per_axis(parameter: Value, x: Value, axis: int) -> Value:
    """One number, or one for each position of an axis, shaped to broadcast against x."""
    if parameter.type.size == 1:
        return reshape(parameter, ())
    expect(parameter.rank == 1, f"a scale or zero point must be one number or a vector, but is {parameter.type}")
    axis = axis_of(axis, x.rank)
    require_broadcastable(parameter.shape, (x.shape[axis],))
    return along(parameter, axis, x.rank)


def _aligned(x: Value, scale: Value, zero: Value | None, axis: int, block: int) -> tuple[Value, Value, Value | None]:
    """Shape a tensor and its parameters to broadcast. Where blocks divide their axis evenly, it is split in two."""
    expect(block >= 0, f"block_size must not be negative, but is {block}")
    if not block or scale.type.size == 1:
        return x, _per_axis(scale, x, axis), None if zero is None else _per_axis(zero, x, axis)
    axis = axis_of(axis, x.rank)
    outer, length, inner = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    count, even = dims.ceildiv(length, block), length % block == 0

    def spread(parameter: Value) -> Value:
        expect(parameter.rank == x.rank, f"blocks of {x.type} cannot have the scales or zero points {parameter.type}")
        for size, wanted in zip(parameter.shape, (*outer, count, *inner)):
            message = "{} in blocks of {} cannot have scales or zero points of the shape {}"
            require_equal(size, wanted, message, x.shape, block, parameter.shape)
        if even:
            return reshape(parameter, (*outer, count, 1, *inner))
        return gather(reshape(parameter, (*outer, count, *inner)), axis, iota(length) / block, clamps=True)

    blocks = reshape(x, (*outer, count, block, *inner)) if even else x
    return blocks, spread(scale), None if zero is None else spread(zero)


@onnx_op("QuantizeLinear", domain=MICROSOFT)
@onnx_op("QuantizeLinear")
def quantize_linear(
    x: Value,
    y_scale: Value,
    y_zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    implied = U8 if y_zero_point is None else y_zero_point.dtype
    dtype = dtype_of(output_dtype) if output_dtype else implied
    expect(y_zero_point is None or dtype == implied, f"output_dtype is {dtype}, but the zero point is {implied}")
    blocks, scale, zero = _aligned(x, decoded(y_scale), y_zero_point, axis, block_size)
    working = dtype_of(precision) if precision else scale.dtype
    working = working if working in FLOATS else F64

    def rounded(y: Value) -> Value:
        return cast(convert(y, working), F64 if working == F64 else F32)

    steps = rounded(rounded(blocks) / rounded(scale))
    return reshape(_quantized(steps, zero, dtype, bool(saturate)), x.shape)


@onnx_op("DequantizeLinear", domain=MICROSOFT)
@onnx_op("DequantizeLinear")
def dequantize_linear(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = dtype_of(output_dtype) if output_dtype else x_scale.dtype
    expect(dtype in FLOATS, f"cannot dequantise to {dtype}")
    blocks, scale, zero = _aligned(x, x_scale, x_zero_point, axis, block_size)
    working = F64 if dtype == F64 else F32
    return reshape(cast(cast(centered(blocks, zero), working) * convert(scale, working), dtype), x.shape)


def _extreme(combiner: Combiner, x: Value) -> Value:
    """The least or greatest of all elements and 0. Rows go first, since one reduction is one thread's work."""
    rows = reduce(combiner, x, [-1]) if x.rank > 1 else x
    return apply(combiner, reduce(combiner, rows, range(x.rank), keep_axes=False), 0)


@onnx_op("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Value) -> tuple[Value, Value, Value]:
    expect_dtype((F32,), x.type)
    low, high = _extreme("min", x), _extreme("max", x)
    scale = where(apply("eq", low, high), 1, (high - low) / 255)
    zero = _quantized(-low / scale, None, U8)
    return _quantized(x / scale, zero, U8), scale, zero


def _per_line(parameter: Value, factor: Value, axis: int) -> Value:
    """A parameter for each row (axis -2) or each column (axis -1) of a factor."""
    if parameter.rank < 2 or parameter.type.size == 1:
        return _per_axis(parameter, factor, axis)
    require_equal(parameter.shape[-3 - axis], 1, "the scale or zero point {} varies along the sum", parameter.shape)
    return parameter


@onnx_op("MatMulInteger")
def mat_mul_integer(a: Value, b: Value, a_zero_point: Value | None = None, b_zero_point: Value | None = None) -> Value:
    a = centered(a, None if a_zero_point is None else _per_line(a_zero_point, a, -2))
    b = centered(b, None if b_zero_point is None else _per_line(b_zero_point, b, -1))
    return mat_mul(a, b) if a.dtype == b.dtype else mat_mul(cast(a, F32), cast(b, F32))


def _product_scale(a: Value, a_scale: Value, b: Value, b_scale: Value) -> Value:
    if min(a.rank, b.rank) == 1 and {a_scale.type.size, b_scale.type.size} != {1}:
        raise UnsupportedError("a product with a vector can have only one scale for each factor")
    return cast(_per_line(a_scale, a, -2), F32) * cast(_per_line(b_scale, b, -1), F32)


@onnx_op("QLinearMatMul")
def q_linear_mat_mul(
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
) -> Value:
    sums = cast(mat_mul_integer(a, b, a_zero_point, b_zero_point), F32)
    factor = _product_scale(a, a_scale, b, b_scale) / cast(_per_line(y_scale, sums, -2), F32)
    return _quantized(sums * factor, _per_line(y_zero_point, sums, -2), y_zero_point.dtype)


@onnx_op("ConvInteger")
@attributes_of(conv)
def conv_integer(
    x: Value, w: Value, x_zero_point: Value | None = None, w_zero_point: Value | None = None, **attributes: Any
) -> Value:
    """Convolve codes. Padding stands for the zero point, so that is subtracted first."""
    x = centered(x, None if x_zero_point is None else scalar("the input's zero point", x_zero_point))
    w = centered(w, None if w_zero_point is None else _per_axis(w_zero_point, w, 0))
    return conv(x, w, **attributes)


@onnx_op("QLinearConv")
@attributes_of(conv)
def q_linear_conv(
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    w: Value,
    w_scale: Value,
    w_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    b: Value | None = None,
    **attributes: Any,
) -> Value:
    sums = conv_integer(x, w, x_zero_point, w_zero_point, **attributes)
    sums = sums if b is None else sums + _per_axis(b, sums, 1)
    factor = scalar("the input's scale", x_scale) * _per_axis(w_scale, sums, 1) / scalar("the result's scale", y_scale)
    return _quantized(cast(sums, F32) * factor, scalar("the result's zero point", y_zero_point), y_zero_point.dtype)
