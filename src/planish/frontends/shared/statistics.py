"""Means, and the normalisations that are made of them."""

import math

from planish.frontends.shared.basics import Ints, along, expect_floats, expect_rank, widen
from planish.ir import dims
from planish.ir.graph import Value
from planish.ir.types import F64, FLOATS, I64, U64
from planish.ops import Normalize
from planish.ops.build import apply, cast, reduce, reshape, where
from planish.ops.checks import expect, require_broadcastable, require_equal


def real(x: Value) -> Value:
    return widen(x) if x.dtype in FLOATS else cast(x, F64)


def mean(x: Value, axes: Ints) -> Value:
    wide = widen(x) if x.dtype in (*FLOATS, U64) else cast(x, I64)
    return reduce("add", wide, axes) / dims.product(x.shape[axis] for axis in axes)


def log_sum_exp(x: Value, axes: Ints) -> Value:
    peak = reduce("max", real(x), axes)
    shift = where(apply("abs", peak) < math.inf, peak, 0)
    return apply("log", reduce("add", apply("exp", real(x) - shift), axes)) + shift


def log_softmax(x: Value, axis: int) -> Value:
    peak = reduce("max", widen(x), [axis])
    # The difference is spelled in two ways, since computing it twice is quicker than storing it.
    total = reduce("add", apply("exp", -(peak - widen(x))), [axis])
    return cast(widen(x) - peak - apply("log", total), x.dtype)


def per_channel(name: str, vector: Value, x: Value) -> Value:
    expect_rank("the input", x, 2)
    require_equal(vector.type.size, x.shape[1], f"{name} has {{}} elements for {{}} channels")
    return along(vector, 1, x.rank)


def affine(x: Value, gain: Value, bias: Value | None = None) -> Value:
    require_broadcastable(gain.shape, x.shape)
    if bias is None:
        return x * gain
    require_broadcastable(bias.shape, x.shape)
    return x * gain + bias


def moments(x: Value, axes: Ints) -> tuple[Value, Value]:
    expect_floats(x)
    center = mean(x, axes)
    return center, mean((widen(x) - center) * (widen(x) - center), axes)


def normalized_groups(x: Value, groups: int, epsilon: float) -> Value:
    expect_rank("the input", x, 2)
    expect(groups > 0, f"num_groups must be positive, but is {groups}")
    require_equal(x.shape[1] % groups, 0, "{} channels do not divide into {} groups", x.shape[1], groups)
    return Normalize(2, epsilon)(reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])))
