"""The experimental operators of the first opsets. ONNX has dropped them, but onnxruntime still runs them."""

from collections.abc import Callable, Sequence

from planish.frontends.onnx.operators.activations import softplus
from planish.frontends.onnx.operators.slicing import slice_10
from planish.frontends.onnx.registry import onnx_op
from planish.frontends.shared.basics import Ints, expect_floats, widen
from planish.frontends.shared.statistics import per_channel
from planish.ir.dims import Dim
from planish.ir.graph import Value
from planish.ops.build import apply, cast, sliced
from planish.ops.checks import expect, require
from planish.ops.folding import constant


def _widely(function: Callable[[Value], Value], x: Value) -> Value:
    expect_floats(x)
    return cast(function(widen(x)), x.dtype)


@onnx_op("Affine")
def affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return _widely(lambda x: x * alpha + beta, x)


@onnx_op("Scale")
def scale_(x: Value, *, scale: float = 1.0) -> Value:
    return _widely(lambda x: x * scale, x)


@onnx_op("ScaledTanh")
def scaled_tanh(x: Value, *, alpha: float, beta: float) -> Value:
    return _widely(lambda x: apply("tanh", x * beta) * alpha, x)


@onnx_op("ParametricSoftplus")
def parametric_softplus(x: Value, *, alpha: float, beta: float) -> Value:
    return _widely(lambda x: softplus(x * beta) * alpha, x)


@onnx_op("ImageScaler")
def image_scaler(x: Value, *, bias: Sequence[float], scale: float = 1.0) -> Value:
    return _widely(lambda x: x * scale + per_channel("the bias", constant(bias, x.dtype), x), x)


@onnx_op("Crop")
def crop(x: Value, *, border: Ints, scale: Ints = ()) -> Value:
    """Cut off the left, top, right and bottom border. A `scale` is the height and width to keep instead."""
    expect(x.rank == 4, f"the input must have 4 axes, but is {x.type}")
    expect(len(border) == 4 and len(scale) in (0, 2), "border must have 4 entries, and scale 2")
    expect(min(*border, *scale) >= 0, "border and scale must not be negative")
    left, top, right, bottom = border
    kept: Sequence[Dim] = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    for size in kept:
        require(size, "the shape {} is too small for a border of {}", x.shape, tuple(border))
    return sliced(sliced(x, 2, top, kept[0]), 3, left, kept[1])


@onnx_op("DynamicSlice")
def dynamic_slice(x: Value, starts: Value, ends: Value, axes: Value | None = None) -> Value:
    return slice_10(x, starts, ends, axes)
