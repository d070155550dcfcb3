"""Normalisations. Their gains and biases are ordinary arithmetic.

Statistics are kept in float32 or the input's wider type, whatever `stash_type` says.
"""

from onnx import TensorProto

from planish.errors import UnsupportedError
from planish.frontends.onnx.operators.common import distinct_axes
from planish.frontends.onnx.reading import dtype_of
from planish.frontends.onnx.registry import onnx_op
from planish.frontends.shared.basics import Ints, expect_floats, expect_rank, widen
from planish.frontends.shared.statistics import affine, moments, normalized_groups, per_channel
from planish.ir import dims
from planish.ir.graph import Value
from planish.ops import Normalize, Pool, WindowAxis
from planish.ops.build import apply, axis_of, cast, move_axis, reduce, reshape, where
from planish.ops.checks import expect


@onnx_op("LayerNormalization")
def layer_normalization(
    x: Value,
    scale: Value,
    b: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = TensorProto.FLOAT,
    outputs: int,
) -> tuple[Value, ...]:
    axis = axis_of(axis, x.rank)
    y = affine(Normalize(axis, epsilon)(x), scale, b)
    if outputs == 1:
        return (y,)
    center, variance = moments(x, range(axis, x.rank))
    return y, cast(center, dtype_of(stash_type)), cast(1 / apply("sqrt", variance + epsilon), dtype_of(stash_type))


@onnx_op("RMSNormalization")
def rms_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = TensorProto.FLOAT
) -> Value:
    return affine(cast(Normalize(axis_of(axis, x.rank), epsilon, centres=False)(x), scale.dtype), scale)


@onnx_op("InstanceNormalization")
def instance_normalization(x: Value, scale: Value, b: Value, *, epsilon: float = 1e-5) -> Value:
    return affine(Normalize(2, epsilon)(x), per_channel("the scale", scale, x), per_channel("the bias", b, x))


@onnx_op("GroupNormalization", since=18)
def group_normalization_18(x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5) -> Value:
    """Convert the first GroupNormalization, whose scale and bias have one element for each group."""
    y = normalized_groups(x, num_groups, epsilon)
    return reshape(affine(y, per_channel("the scale", scale, y), per_channel("the bias", bias, y)), x.shape)


@onnx_op("GroupNormalization", since=21)
def group_normalization_21(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = TensorProto.FLOAT
) -> Value:
    y = reshape(normalized_groups(x, num_groups, epsilon), x.shape)
    return affine(y, per_channel("the scale", scale, x), per_channel("the bias", bias, x))


@onnx_op("BatchNormalization", since=7)
def batch_normalization(
    x: Value,
    scale: Value,
    b: Value,
    input_mean: Value,
    input_var: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    outputs: int,
) -> tuple[Value, ...]:
    expect_floats(x)
    if outputs > 1 and not training_mode:
        raise UnsupportedError("statistics are computed only with training_mode=1", "Export in evaluation mode.")
    wide = widen(reshape(x, (*x.shape, 1)) if x.rank == 1 else x)
    named = {"the scale": scale, "the bias": b, "the mean": input_mean, "the variance": input_var}
    gain, bias, center, variance = (
        cast(per_channel(name, value, wide) if spatial else value, wide.dtype) for name, value in named.items()
    )
    running = []
    if training_mode:
        observed = moments(wide, [0, *range(2, wide.rank)])
        for old, new, like in zip((center, variance), observed, (input_mean, input_var)):
            running.append(reshape(cast(old * momentum + new * (1 - momentum), like.dtype), like.shape))
        center, variance = observed
    gain = gain / apply("sqrt", variance + epsilon)
    return reshape(cast(affine(wide, gain, bias - center * gain), x.dtype), x.shape), *running


@onnx_op("MeanVarianceNormalization")
def mean_variance_normalization(x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    center, variance = moments(x, distinct_axes(axes or None, x.rank))
    return cast((widen(x) - center) / (apply("sqrt", variance) + epsilon), x.dtype)


@onnx_op("LpNormalization")
def lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    expect_floats(x)
    expect(p in (1, 2), f"p must be 1 or 2, but is {p}")
    wide = widen(x)
    norm = reduce("add", apply("abs", wide), [axis]) if p == 1 else apply("sqrt", reduce("add", wide * wide, [axis]))
    return cast(where(apply("eq", norm, 0), 0, wide / norm), x.dtype)


@onnx_op("LRN")
def local_response_normalization(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    expect_rank("the input", x, 2)
    expect_floats(x)
    wide, channels, area = widen(x), x.shape[1], dims.product(x.shape[2:])
    # The pixels stand for a pool's channels, along which its vectors lie.
    squares = move_axis(reshape(wide * wide, (x.shape[0], channels, area)), 1, 2)
    sums = reshape(move_axis(Pool("add", (WindowAxis(size, 1, 1, (size - 1) // 2, channels),))(squares), 1, 2), x.shape)
    return cast(wide * apply("pow", bias + sums * (alpha / size), -beta), x.dtype)
