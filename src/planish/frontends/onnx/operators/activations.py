"""Activations, and Identity. All but ThresholdedRelu let NaN through."""

from planish.frontends.onnx.registry import onnx_op
from planish.frontends.shared.basics import clip, expect_floats, gelu, widen
from planish.ir.graph import Value
from planish.ops.build import apply, cast, where
from planish.ops.checks import require_broadcastable

onnx_op("Identity", tensors_only=False)(lambda x: x)
onnx_op("Gelu")(gelu)


@onnx_op("Relu")
def relu(x: Value) -> Value:
    return apply("max", x, 0)


@onnx_op("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    expect_floats(x)
    return where(x < 0, x * alpha, x)


@onnx_op("PRelu", since=7)
def prelu(x: Value, slope: Value) -> Value:
    require_broadcastable(slope.shape, x.shape)
    return where(x < 0, x * slope, x)


@onnx_op("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    expect_floats(x)
    return where(x > alpha, x, 0)


@onnx_op("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return where(x < 0, apply("expm1", x) * alpha, x)


@onnx_op("Selu", since=6)
def selu(x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return elu(x, alpha=alpha) * gamma


@onnx_op("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    expect_floats(x)
    return where(x < 0, apply("expm1", x / alpha) * alpha, x)


@onnx_op("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    expect_floats(x)
    return cast(clip(widen(x) * alpha + beta, 0, 1), x.dtype)


@onnx_op("HardSwish")
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, alpha=1 / 6)


@onnx_op("Softplus")
def softplus(x: Value) -> Value:
    """log(1 + exp(x)), arranged so that the exponential cannot overflow."""
    return relu(x) + apply("log1p", apply("exp", -apply("abs", x)))


@onnx_op("Softsign")
def softsign(x: Value) -> Value:
    return x / (1 + apply("abs", x))


@onnx_op("Mish")
def mish(x: Value) -> Value:
    return x * apply("tanh", softplus(x))


@onnx_op("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    expect_floats(x)
    return x * apply("sigmoid", x if alpha == 1 else x * alpha)
