"""Random operators. Each element is a hash of its index and a drawn key, so they fuse and run in any order."""

from __future__ import annotations

import math

import numpy as np

from planish.frontends.onnx.operators.common import Ints, expect_floats, integer, pick, scalar, widen
from planish.frontends.onnx.reading import dtype_of
from planish.frontends.onnx.registry import onnx_op
from planish.ir import dims
from planish.ir.dims import Shape
from planish.ir.graph import Value, builder
from planish.ir.types import BOOL, F32, F64, FLOATS, I32, I64, U64, DType
from planish.ops import Draw, Scan
from planish.ops.build import apply, broadcast, cast, iota, known_dims, reduce, reshape, where
from planish.ops.checks import expect, require
from planish.ops.folding import constant, sizes
from planish.ops.sources import DRAW_LIMIT

_FLOAT, _INT32 = 1, 6  # ONNX's numbers for the element types


def _mixed(bits: Value) -> Value:
    """The output function of SplitMix64 (Steele, Lea and Flood, 2014)."""
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


def _random_bits(shape: Shape, seed: float | None) -> Value:
    symbol = builder().fresh_symbol(0, DRAW_LIMIT)
    builder().add(Draw(symbol, repeatable=seed is not None), ())
    salt = _mixed(constant(np.float64(seed or 0).view(U64)))
    key = _mixed(cast(sizes(symbol.dim), U64) ^ salt)
    index = reshape(cast(iota(dims.product(shape)), U64), shape)
    return _mixed(key + index * 0x9E3779B97F4A7C15)


def _uniform(shape: Shape, dtype: DType, seed: float | None) -> Value:
    """In [0, 1), with as many bits as are exact in float64 for that type, and in float32 for the others."""
    bits = _random_bits(shape, seed)
    if dtype == F64:
        return cast(cast(bits >> 11, I64), F64) * 2.0**-53
    return cast(cast(bits >> 40, I32), F32) * 2.0**-24


def _float_type(dtype: DType) -> DType:
    expect(dtype in FLOATS, f"the result must be of a floating-point type, not {dtype}")
    return dtype


def _between(shape: Shape, dtype: DType, low: float, high: float, seed: float | None) -> Value:
    expect(low <= high, f"low={low} must not be above high={high}")
    share = _uniform(shape, _float_type(dtype), seed)
    drawn = cast(share * high + (1 - share) * low, dtype)  # high - low might overflow
    first, end = np.array([low, high]).astype(dtype)
    # Rounding must not leave the half-open range.
    return apply("min", apply("max", drawn, constant(first)), constant(np.nextafter(end, first), dtype))


def _normal(shape: Shape, dtype: DType, mean: float, scale: float, seed: float | None) -> Value:
    """The Box-Muller transform. The logarithm's operand lies in (0, 1], so every result is finite."""
    radius = apply("sqrt", -2 * apply("log", 1 - _uniform(shape, _float_type(dtype), seed)))
    direction = apply("sin", (_uniform(shape, dtype, seed) - 0.5) * math.tau)
    return cast(radius * direction * scale + mean, dtype)


def _listed(shape: Ints) -> Shape:
    expect(min(shape, default=0) >= 0, f"the shape {list(shape)} has a negative size")
    return tuple(shape)


def _like(x: Value, dtype: int | None) -> DType:
    return x.dtype if dtype is None else dtype_of(dtype)


@onnx_op("RandomUniform")
def random_uniform(
    *, shape: Ints, dtype: int = _FLOAT, high: float = 1.0, low: float = 0.0, seed: float | None = None
) -> Value:
    return _between(_listed(shape), dtype_of(dtype), low, high, seed)


@onnx_op("RandomUniformLike")
def random_uniform_like(
    x: Value, *, dtype: int | None = None, high: float = 1.0, low: float = 0.0, seed: float | None = None
) -> Value:
    return _between(x.shape, _like(x, dtype), low, high, seed)


@onnx_op("RandomNormal")
def random_normal(
    *, shape: Ints, dtype: int = _FLOAT, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Value:
    return _normal(_listed(shape), dtype_of(dtype), mean, scale, seed)


@onnx_op("RandomNormalLike")
def random_normal_like(
    x: Value, *, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Value:
    return _normal(x.shape, _like(x, dtype), mean, scale, seed)


@onnx_op("Bernoulli")
def bernoulli(x: Value, *, dtype: int | None = None, seed: float | None = None) -> Value:
    expect_floats(x)
    return cast(_uniform(x.shape, x.dtype, seed) < widen(x), _like(x, dtype))


@onnx_op("Multinomial")
def multinomial(x: Value, *, dtype: int = _INT32, sample_size: int = 1, seed: float | None = None) -> Value:
    expect_floats(x)
    expect(x.rank == 2, f"the logits must be [batch, classes], but are {x.type}")
    expect(dtype_of(dtype) in (I32, I64), f"the result must be int32 or int64, not {dtype_of(dtype)}")
    batch, classes = x.shape
    require(classes - 1, "there is no class to draw in logits of shape {}", x.shape)
    logits = reshape(cast(x, F64), (batch, 1, classes))
    cumulative = Scan("add", 2)(apply("exp", logits - reduce("max", logits, [2])))
    total = reshape(pick(cumulative, 2, classes - 1), (batch, 1, 1))
    marks = _uniform((batch, *_listed([sample_size]), 1), F64, seed) * total
    return reduce("add", cast(cumulative <= marks, dtype_of(dtype)), [2], keep_axes=False)


@onnx_op("Dropout", since=7)
def dropout_7(x: Value, *, ratio: float = 0.5) -> tuple[Value, Value]:
    return x, broadcast(constant(1, x.dtype), x.shape)


@onnx_op("Dropout", since=10)
def dropout_10(x: Value, *, ratio: float = 0.5) -> tuple[Value, Value]:
    return x, broadcast(constant(True, BOOL), x.shape)


@onnx_op("Dropout", since=12)
def dropout_12(
    x: Value, ratio: Value | None = None, training_mode: Value | None = None, *, seed: int | None = None
) -> tuple[Value, Value]:
    if training_mode is None or known_dims(training := cast(scalar("training_mode", training_mode), BOOL)) == [0]:
        return dropout_10(x)
    expect_floats(x)
    wide = widen(x)
    share = where(training, constant(0.5, wide.dtype) if ratio is None else cast(scalar("ratio", ratio), wide.dtype), 0)
    require(integer("ratio", cast((share >= 0) & (share < 1), I64)) - 1, "ratio must be at least 0 and under 1")
    kept = _uniform(x.shape, x.dtype, seed) >= share
    return cast(wide * cast(kept, wide.dtype) / (1 - share), x.dtype), kept
