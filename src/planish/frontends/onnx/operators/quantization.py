"""Linear quantisation, and products of quantised tensors. These are exact: they are taken in int32."""

import ml_dtypes
import numpy as np

from planish.errors import UnsupportedError
from planish.frontends.onnx.operators.common import MICROSOFT
from planish.frontends.onnx.operators.narrow_types import convert, decoded
from planish.frontends.onnx.reading import dtype_of
from planish.frontends.onnx.registry import onnx_op
from planish.frontends.shared.basics import Ints, along, clip, expect_rank, mat_mul, scalar, widen
from planish.frontends.shared.convolution import conv
from planish.ir import dims
from planish.ir.graph import Value
from planish.ir.types import F32, F64, FLOATS, I8, I16, I32, NARROW_FLOATS, NARROW_INTEGERS, U8, U16, DType
from planish.ops.build import apply, axis_of, broadcast, cast, gather, iota, narrow, reduce, reshape, transpose, where
from planish.ops.checks import expect, expect_dtype, require_equal, require_stretchable
from planish.ops.folding import constant
from planish.ops.reductions import Combiner

_QUANTIZED = (I8, U8, I16, U16, I32, *NARROW_INTEGERS, *NARROW_FLOATS)


def _quantized(steps: Value, zero: Value | None, dtype: DType, saturate: bool = True) -> Value:
    """`steps` is the real number over the scale."""
    expect(dtype in _QUANTIZED, f"cannot quantise to {dtype}")
    if dtype not in NARROW_FLOATS:
        steps = apply("round", steps)
    if zero is not None:
        steps = steps + convert(zero, steps.dtype)
    if dtype in NARROW_INTEGERS:  # the cast to any other integer saturates
        steps = clip(steps, ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max)
    return convert(steps, dtype, saturate)


def _centred(x: Value, zero: Value | None) -> Value:
    """Without its zero point, in int32 or float32."""
    expect_dtype(_QUANTIZED, x.type, *([] if zero is None else [zero.type]))
    dtype = F32 if x.dtype in NARROW_FLOATS else I32
    if zero is None:
        return convert(x, dtype)
    require_stretchable(zero.shape, x.shape)
    return convert(x, dtype) - convert(zero, dtype)


def _per_axis(parameter: Value, x: Value, axis: int) -> Value:
    """One number, or one for each position of an axis, shaped to broadcast against x."""
    if parameter.type.size == 1:
        return reshape(parameter, ())
    expect(parameter.rank == 1, f"a scale or zero point must be one number or a vector, but is {parameter.type}")
    axis = axis_of(axis, x.rank)
    require_stretchable(parameter.shape, (x.shape[axis],))
    return along(parameter, axis, x.rank)


def _aligned(x: Value, scale: Value, zero: Value | None, axis: int, block: int) -> tuple[Value, Value, Value | None]:
    """The three in shapes that broadcast. Where blocks divide their axis evenly, it is split in two."""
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
    steps = widen(cast(blocks, working) / cast(scale, working))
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
    return reshape(cast(cast(_centred(blocks, zero), working) * convert(scale, working), dtype), x.shape)


def _extreme(combiner: Combiner, x: Value) -> Value:
    """Of all elements and 0. Rows go first, since one reduction is one thread's work."""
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
    a = _centred(a, None if a_zero_point is None else _per_line(a_zero_point, a, -2))
    b = _centred(b, None if b_zero_point is None else _per_line(b_zero_point, b, -1))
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


@onnx_op("MatMulIntegerToFloat", domain=MICROSOFT)
def mat_mul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero_point: Value | None = None,
    b_zero_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sums = cast(mat_mul_integer(a, b, a_zero_point, b_zero_point), F32)
    # The two scales only multiply the result, and graph optimisers put either in either place.
    y = sums * (cast(a_scale, F32) * cast(b_scale, F32))
    return cast(reshape(y if bias is None else y + widen(bias), sums.shape), a_scale.dtype)


@onnx_op("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_mat_mul(
    a: Value, b: Value, b_scale: Value, b_zero_point: Value | None = None, bias: Value | None = None
) -> Value:
    a, a_scale, a_zero_point = dynamic_quantize_linear(a)
    return mat_mul_integer_to_float(a, b, a_scale, b_scale, a_zero_point, b_zero_point, bias)


@onnx_op("ConvInteger")
def conv_integer(
    x: Value,
    w: Value,
    x_zero_point: Value | None = None,
    w_zero_point: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    """Padding stands for the zero point, so that goes first."""
    x = _centred(x, None if x_zero_point is None else scalar("the input's zero point", x_zero_point))
    w = _centred(w, None if w_zero_point is None else _per_axis(w_zero_point, w, 0))
    return conv(
        x, w, auto_pad=auto_pad, dilations=dilations, group=group, kernel_shape=kernel_shape, pads=pads, strides=strides
    )


@onnx_op("QLinearConv")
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
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    sums = conv_integer(
        x, w, x_zero_point, w_zero_point,
        auto_pad=auto_pad, dilations=dilations, group=group, kernel_shape=kernel_shape, pads=pads, strides=strides,
    )  # fmt: skip
    sums = sums if b is None else sums + _per_axis(b, sums, 1)
    factor = scalar("the input's scale", x_scale) * _per_axis(w_scale, sums, 1) / scalar("the result's scale", y_scale)
    return _quantized(cast(sums, F32) * factor, scalar("the result's zero point", y_zero_point), y_zero_point.dtype)


def _unpacked(x: Value, rows: int, count: int, bits: int) -> Value:
    """[rows, count] codes out of bytes that are filled from their low end. Each row begins a byte."""
    expect_dtype((U8,), x.type)
    width = dims.ceildiv(count * bits, 8)
    codes = (reshape(x, (rows, width, 1)) >> constant(np.arange(0, 8, bits), U8)) & (2**bits - 1)
    return narrow(reshape(codes, (rows, width * 8 // bits)), 1, 0, count)


@onnx_op("MatMulNBits", domain=MICROSOFT)
def mat_mul_n_bits(
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # the least precision allowed, which the input's own always meets
) -> Value:
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"weights of {bits} bits are not supported, only those of 2, 4 and 8")
    expect(block_size > 0, f"block_size must be positive, but is {block_size}")
    expect_rank("the input", a, 1)
    count = -(-K // block_size)
    if zero_points is None:
        zeros = broadcast(constant(2 ** (bits - 1), U8), (N, count))
    else:
        zeros = _unpacked(zero_points, N, count, bits) if zero_points.dtype == U8 else zero_points
    codes = _unpacked(b, N, count * block_size, bits)
    zeros, scales = (cast(reshape(x, (N, count, 1)), F32) for x in (zeros, scales))
    if g_idx is None:
        codes = reshape(codes, (N, count, block_size))
    else:  # each column names its block
        columns = narrow(g_idx, 0, 0, K)
        codes, zeros, scales = (
            reshape(narrow(codes, 1, 0, K), (N, K, 1)),
            *(gather(x, 1, columns) for x in (zeros, scales)),
        )
    weights = cast((cast(codes, F32) - zeros) * scales, a.dtype)
    weights = narrow(reshape(weights, (N, weights.shape[1] * weights.shape[2])), 1, 0, K)
    y = mat_mul(a, transpose(weights, (1, 0)))
    return y if bias is None else y + reshape(bias, [N])
