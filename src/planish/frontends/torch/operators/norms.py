"""Normalisations. Their gains and biases are ordinary arithmetic."""

import ml_dtypes

from planish.frontends.shared.basics import widen
from planish.frontends.shared.statistics import moments, normalized_groups, per_channel
from planish.frontends.torch.operators.common import Dims, filled
from planish.frontends.torch.registry import aten
from planish.frontends.torch.tensors import converted
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Value
from planish.ir.types import working_dtype
from planish.ops import Normalize
from planish.ops.build import apply, cast, reshape
from planish.ops.checks import require, require_equal


def _affine(x: Value, gain: Value | None, bias: Value | None) -> Value:
    x = x if gain is None else x * cast(gain, x.dtype)
    return x if bias is None else x + cast(bias, x.dtype)


def _channels(x: Value, *vectors: Value | None) -> list[Value | None]:
    return [None if vector is None else per_channel("a parameter", vector, x) for vector in vectors]


def _first_axis(x: Value, shape: Dims) -> int:
    for size, wanted in zip(reversed(x.shape), reversed(shape)):
        require_equal(size, wanted, "the shape {} does not end in the normalised shape {}", x.shape, tuple(shape))
    return x.rank - len(shape)


def _inverse_deviation(variance: Value, epsilon: float) -> Value:
    return 1 / apply("sqrt", variance + epsilon)


@aten("native_layer_norm")
def layer_norm(x: Value, shape: Dims, gain: Value | None, bias: Value | None, epsilon: float) -> tuple[Value, ...]:
    axis = _first_axis(x, shape)
    center, variance = moments(x, range(axis, x.rank))
    center = filled(center.shape, 0, x.dtype) if 0 in shape else center
    return _affine(Normalize(axis, epsilon)(widen(x)), gain, bias), center, _inverse_deviation(variance, epsilon)


@aten("rms_norm")
def rms_norm(x: Value, shape: Dims, gain: Value | None, epsilon: float | None) -> Value:
    epsilon = float(ml_dtypes.finfo(working_dtype(x.dtype)).eps) if epsilon is None else epsilon
    return _affine(Normalize(_first_axis(x, shape), epsilon, centres=False)(widen(x)), gain, None)


@aten("native_group_norm")
def group_norm(
    x: Value, gain: Value | None, bias: Value | None, batch: Dim, _: Dim, __: Dim, groups: int, epsilon: float
) -> tuple[Value, ...]:
    y = normalized_groups(widen(x), groups, epsilon)
    center, variance = (reshape(m, (x.shape[0], groups)) for m in moments(reshape(x, y.shape), range(2, y.rank)))
    return _affine(reshape(y, x.shape), *_channels(x, gain, bias)), center, _inverse_deviation(variance, epsilon)


def _standardized(
    x: Value, gain: Value | None, bias: Value | None, center: Value, variance: Value, epsilon: float
) -> Value:
    """With the statistics worked into one gain and one bias, which fold into the weights of a product."""
    dtype = working_dtype(x.dtype)
    gain = converted(1 if gain is None else gain, dtype) / apply("sqrt", cast(variance, dtype) + epsilon)
    bias = converted(0 if bias is None else bias, dtype) - cast(center, dtype) * gain
    return _affine(widen(x), *_channels(x, gain, bias))


@aten("_native_batch_norm_legit_no_training")
def batch_norm(
    x: Value, gain: Value | None, bias: Value | None, center: Value, variance: Value, _: float, epsilon: float
) -> tuple[Value, ...]:
    return _standardized(x, gain, bias, center, variance, epsilon), *[filled([0], 0, x.dtype)] * 2


def _observed(x: Value) -> tuple[Value, Value, Dim]:
    """Each channel's mean and variance, and of how many elements they are."""
    center, variance = (reshape(m, [x.shape[1]]) for m in moments(x, [0, *range(2, x.rank)]))
    return center, variance, dims.product([x.shape[0], *x.shape[2:]])


@aten("_native_batch_norm_legit.no_stats")
def batch_norm_without_history(
    x: Value, gain: Value | None, bias: Value | None, _: bool, __: float, epsilon: float
) -> tuple[Value, ...]:
    """Instance norm arrives as this, on a batch of one."""
    center, variance, _count = _observed(x)
    inverse = _inverse_deviation(variance, epsilon)
    if x.shape[0] == 1 and x.rank > 2:
        y = Normalize(2, epsilon)(widen(x))
    else:
        y = (widen(x) - per_channel("the mean", center, x)) * per_channel("the variance", inverse, x)
    return _affine(y, *_channels(x, gain, bias)), center, inverse


@aten("_batch_norm_with_update_functional")
def batch_norm_with_update(
    x: Value, gain: Value | None, bias: Value | None, centers: Value, variances: Value, momentum: float, epsilon: float
) -> tuple[Value, ...]:
    """Its fourth result is a scratch space, which is empty on a CPU."""
    results = batch_norm_with_history(x, gain, bias, centers, variances, True, momentum, epsilon)
    return *results[:3], filled([0], 0, x.dtype), *results[3:]


@aten("_native_batch_norm_legit_functional")
def batch_norm_with_history(
    x: Value,
    gain: Value | None,
    bias: Value | None,
    centers: Value,
    variances: Value,
    training: bool,
    momentum: float,
    epsilon: float,
) -> tuple[Value, ...]:
    if not training:
        return *batch_norm(x, gain, bias, centers, variances, momentum, epsilon), centers, variances
    center, variance, count = _observed(x)
    require(count - 2, "batch norm needs more than one value for each channel when training, not {}", x.shape)
    observed = center, variance * count / (count - 1)
    history = [
        cast(old, new.dtype) * (1 - momentum) + new * momentum for old, new in zip((centers, variances), observed)
    ]
    return *batch_norm_without_history(x, gain, bias, training, momentum, epsilon), *history
