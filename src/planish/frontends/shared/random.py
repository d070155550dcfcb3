"""Random numbers. Each element is a hash of its index and a drawn key, so they fuse and run in any order."""

import math

import numpy as np

from planish.ir import dims
from planish.ir.dims import Shape
from planish.ir.graph import Value, builder
from planish.ir.types import F32, F64, FLOATS, I32, I64, U64, DType
from planish.ops import Seed
from planish.ops.build import apply, cast, iota, reshape
from planish.ops.checks import expect
from planish.ops.folding import constant, sizes
from planish.ops.sources import SEED_LIMIT


def _mixed(bits: Value) -> Value:
    """The output function of SplitMix64 (Steele, Lea and Flood, 2014)."""
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


def _random_bits(shape: Shape, seed: float | None) -> Value:
    symbol = builder().fresh_symbol(0, SEED_LIMIT)
    builder().add(Seed(symbol, repeatable=seed is not None), ())
    salt = _mixed(constant(np.float64(seed or 0).view(U64)))
    key = _mixed(cast(sizes(symbol.dim), U64) ^ salt)
    index = reshape(cast(iota(dims.product(shape)), U64), shape)
    return _mixed(key + index * 0x9E3779B97F4A7C15)


def uniform(shape: Shape, dtype: DType, seed: float | None) -> Value:
    """In [0, 1), with as many bits as are exact in float64 for that type, and in float32 for the others."""
    bits = _random_bits(shape, seed)
    if dtype == F64:
        return cast(cast(bits >> 11, I64), F64) * 2.0**-53
    return cast(cast(bits >> 40, I32), F32) * 2.0**-24


def float_type(dtype: DType) -> DType:
    expect(dtype in FLOATS, f"the result must be of a floating-point type, not {dtype}")
    return dtype


def between(shape: Shape, dtype: DType, low: float, high: float, seed: float | None) -> Value:
    expect(low <= high, f"low={low} must not be above high={high}")
    share = uniform(shape, float_type(dtype), seed)
    drawn = cast(share * high + (1 - share) * low, dtype)  # high - low might overflow
    first, end = np.array([low, high]).astype(dtype)
    # Rounding must not leave the half-open range.
    return apply("min", apply("max", drawn, constant(first)), constant(np.nextafter(end, first), dtype))


def normal(shape: Shape, dtype: DType, mean: float, scale: float, seed: float | None) -> Value:
    """The Box-Muller transform. The logarithm's operand lies in (0, 1], so every result is finite."""
    radius = apply("sqrt", -2 * apply("log", 1 - uniform(shape, float_type(dtype), seed)))
    direction = apply("sin", (uniform(shape, dtype, seed) - 0.5) * math.tau)
    return cast(radius * direction * scale + mean, dtype)
