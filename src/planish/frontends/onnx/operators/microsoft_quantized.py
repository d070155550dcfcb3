"""What onnxruntime's quantiser writes between its convolutions. Each is a float operator between two conversions."""

import inspect
from collections.abc import Callable
from functools import partial

from planish.frontends.onnx.operators.activations import leaky_relu
from planish.frontends.onnx.operators.common import MICROSOFT
from planish.frontends.onnx.operators.pooling import average_pool, global_average_pool
from planish.frontends.onnx.operators.quantization import dequantize_linear, mat_mul_integer, quantize_linear
from planish.frontends.onnx.registry import find_converter, onnx_op
from planish.frontends.shared.basics import Ints, expect_rank, scalar
from planish.ir.graph import Value
from planish.ir.types import F32, I8, I32, U8
from planish.ops.build import apply, cast, concat, move_axis, where
from planish.ops.checks import expect, expect_dtype, require_stretchable
from planish.ops.folding import constant


def _real(x: Value, scale: Value, zero: Value | None) -> Value:
    expect_dtype((I8, U8), x.type)
    return dequantize_linear(x, scalar("a scale", scale), None if zero is None else scalar("a zero point", zero))


def _coded(y: Value, scale: Value, zero: Value | None, like: Value) -> Value:
    zero = constant(0, like.dtype) if zero is None else scalar("a zero point", zero)
    return quantize_linear(y, scalar("a scale", scale), zero)


def _register_binary(name: str, function: str) -> None:
    @onnx_op(name, domain=MICROSOFT)
    def convert(
        a: Value,
        a_scale: Value,
        a_zero_point: Value | None = None,
        b: Value | None = None,
        b_scale: Value | None = None,
        b_zero_point: Value | None = None,
        c_scale: Value | None = None,
        c_zero_point: Value | None = None,
    ) -> Value:
        c = apply(function, _real(a, a_scale, a_zero_point), _real(_given(b), _given(b_scale), b_zero_point))
        return _coded(c, _given(c_scale), c_zero_point, a)


def _given(operand: Value | None) -> Value:
    """One that is required, though it follows an optional one."""
    expect(operand is not None, "an operand or its scale is missing")
    assert operand is not None
    return operand


def _register_unary(name: str, function: Callable[..., Value]) -> None:
    """The attributes are the function's own."""

    def convert(
        x: Value,
        x_scale: Value,
        x_zero_point: Value | None = None,
        y_scale: Value | None = None,
        y_zero_point: Value | None = None,
        **attributes: object,
    ) -> Value:
        return _coded(function(_real(x, x_scale, x_zero_point), **attributes), _given(y_scale), y_zero_point, x)

    *operands, _ = inspect.signature(convert).parameters.values()
    _, *own = inspect.signature(function).parameters.values()
    convert.__signature__ = inspect.Signature([*operands, *own])  # type: ignore[attr-defined]
    onnx_op(name, domain=MICROSOFT)(convert)


def _softmax(x: Value, *, opset: int, axis: int | None = None) -> Value:
    softmax = find_converter("", "Softmax", max(opset, 1))
    assert softmax
    (y,) = softmax([x], {} if axis is None else {"axis": axis}, 1)
    assert isinstance(y, Value)
    return y


def _pooled(x: Value, channels_last: int, pool: Callable[[Value], Value]) -> Value:
    expect_rank("the input", x, 3)
    return move_axis(pool(move_axis(x, -1, 1)), 1, -1) if channels_last else pool(x)


def _global_average_pool(x: Value, *, channels_last: int = 0) -> Value:
    return _pooled(x, channels_last, global_average_pool)


def _average_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    pool = partial(
        average_pool, kernel_shape=kernel_shape, auto_pad=auto_pad, ceil_mode=ceil_mode,
        count_include_pad=count_include_pad, pads=pads, strides=strides,
    )  # fmt: skip
    return _pooled(x, channels_last, pool)


_register_binary("QLinearAdd", "add")
_register_binary("QLinearMul", "mul")
_register_unary("QLinearSigmoid", lambda x: apply("sigmoid", x))
_register_unary("QLinearLeakyRelu", leaky_relu)
_register_unary("QLinearSoftmax", _softmax)
_register_unary("QLinearAveragePool", _average_pool)
_register_unary("QLinearGlobalAveragePool", _global_average_pool)


@onnx_op("QLinearConcat", domain=MICROSOFT)
def q_linear_concat(y_scale: Value, y_zero_point: Value, *inputs: Value, axis: int) -> Value:
    expect(bool(inputs) and len(inputs) % 3 == 0, "each piece must come with a scale and a zero point")
    pieces = [_real(*inputs[at : at + 3]) for at in range(0, len(inputs), 3)]
    return concat([_coded(piece, y_scale, y_zero_point, y_zero_point) for piece in pieces], axis)


@onnx_op("QLinearWhere", domain=MICROSOFT)
def q_linear_where(
    condition: Value,
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    y: Value,
    y_scale: Value,
    y_zero_point: Value,
    z_scale: Value,
    z_zero_point: Value,
) -> Value:
    z = where(condition, _real(x, x_scale, x_zero_point), _real(y, y_scale, y_zero_point))
    return _coded(z, z_scale, z_zero_point, x)


@onnx_op("QGemm", domain=MICROSOFT)
def q_gemm(
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero_point: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """The bias counts in the product's own steps. Without a scale of its own, the result is float32."""
    expect(a.rank == b.rank == 2, f"the factors must be matrices, but are {a.type} and {b.type}")
    a, b = (move_axis(x, 0, 1) if turns else x for x, turns in [(a, transA), (b, transB)])
    sums = mat_mul_integer(a, b, scalar("the first zero point", a_zero_point), b_zero_point)
    if c is not None:
        expect_dtype((I32,), c.type)
        require_stretchable(c.shape, sums.shape)
        sums += c
    require_stretchable(b_scale.shape, sums.shape[1:])
    y = cast(sums, F32) * (scalar("the first scale", a_scale) * alpha * b_scale)
    return y if y_scale is None else _coded(y, y_scale, _given(y_zero_point), a)
