"""Casts from and to the types of eight bits and fewer, which graphs can only move or read as bytes."""

import ml_dtypes
import numpy as np

from planish.frontends.shared.basics import expect_choice, is_nan
from planish.ir.graph import Value
from planish.ir.types import (
    F32,
    F64,
    HALVES,
    I8,
    I32,
    I64,
    INTEGERS,
    NARROW_FLOATS,
    NARROW_INTEGERS,
    STRING,
    U8,
    U64,
    DType,
)
from planish.ops import Bitcast, Cast, strings
from planish.ops.build import apply, cast, gather, where
from planish.ops.folding import constant

_POWER_OF_TWO = np.dtype(ml_dtypes.float8_e8m0fnu)


def convert(x: Value, dtype: DType, saturate: bool = True, round_mode: str = "up") -> Value:
    """`cast` for every element type. `saturate` bears on 8-bit floats, and `round_mode` on the powers of two."""
    if x.dtype == dtype:
        return x
    x = strings.ParseNumbers(_written_as(dtype))(x) if x.dtype == STRING else decoded(x)
    if dtype == STRING:
        return strings.FormatNumbers()(cast(x, _written_as(x.dtype)))
    if dtype in NARROW_INTEGERS:
        codes = _integer_codes(x, dtype)
    elif dtype == _POWER_OF_TWO:
        codes = _power_codes(cast(x, F64), saturate, round_mode)
    elif dtype in NARROW_FLOATS:
        # Doubles stay as they are, so that they round once. An integer too long for float32 overflows either way.
        codes = _float_codes(x if x.dtype == F64 else cast(x, F32), dtype, saturate)
    else:
        return Cast(dtype, is_explicit=dtype in HALVES)(x)
    return Bitcast(dtype)(cast(codes, U8))


def _written_as(dtype: DType) -> DType:
    """The type through which numbers of a type go to and from strings."""
    return U64 if dtype == U64 else I64 if dtype in INTEGERS else F64


def decoded(x: Value) -> Value:
    """The same numbers in a type that has arithmetic."""
    if x.dtype in NARROW_FLOATS:
        meanings = np.arange(256, dtype=U8).view(x.dtype).astype(F32)
        return gather(constant(meanings), 0, cast(Bitcast(U8)(x), I32), clamps=True)
    if x.dtype in NARROW_INTEGERS:
        limits = ml_dtypes.iinfo(x.dtype)
        codes = cast(Bitcast(U8)(x) & (2**limits.bits - 1), I8)
        return (codes ^ -limits.min) + limits.min if limits.min else codes
    return x


def _integer_codes(x: Value, dtype: DType) -> Value:
    """Encode narrow integers. Those out of range wrap, as in ONNX's tests; the specification is silent for floats."""
    return cast(cast(x, I64), U8) & int(2 ** ml_dtypes.iinfo(dtype).bits - 1)


def _code(number: float, dtype: DType) -> int:
    return int(np.array(number, F32).astype(dtype).view(U8))


def _float_codes(x: Value, dtype: DType, saturate: bool) -> Value:
    """Encode narrow floats, rounding to nearest with ties to even."""
    wide, narrow = np.finfo(x.dtype), ml_dtypes.finfo(dtype)
    as_bits = Bitcast(I64 if x.dtype == F64 else I32)
    magnitude = apply("min", apply("abs", x), 2 * float(narrow.max))
    lowest = narrow.minexp + wide.maxexp - 1  # the exponent field of the least normal number, which subnormals share
    exponent = apply("max", as_bits(magnitude) >> wide.nmant, lowest)
    # Adding a number whose last place is the narrow type's spacing rounds, and leaves the count of steps in the bits.
    anchor = (exponent + (wide.nmant - narrow.nmant)) << wide.nmant
    steps = as_bits(magnitude + Bitcast(x.dtype)(anchor)) - anchor
    codes = ((exponent - lowest) << narrow.nmant) + steps
    # In a type of eight bits the code after the greatest number's is what an overflow gives: infinity or NaN.
    codes = apply("min", codes, _code(float(narrow.max), dtype) + (narrow.bits == 8 and not saturate))
    codes = where(is_nan(x), _code(np.nan, dtype), codes)
    negative = as_bits(x) < 0
    if _code(-0.0, dtype) == 0:
        negative = negative & (codes > 0)
    return where(negative, codes | 1 << (narrow.bits - 1), codes)


def _power_codes(x: Value, saturate: bool, round_mode: str) -> Value:
    """Encode powers of two: c means 2 ** (c - 127), and 255 means NaN. The sign is dropped."""
    double, limits = np.finfo(F64), ml_dtypes.finfo(_POWER_OF_TWO)
    carries = {"up": 2**double.nmant - 1, "nearest": 2 ** (double.nmant - 1), "down": 0}
    expect_choice("round_mode", round_mode, carries)
    magnitude = apply("abs", x)
    inside = apply("min", apply("max", magnitude, float(limits.tiny)), float(limits.max))
    codes = ((Bitcast(I64)(inside) + carries[round_mode]) >> double.nmant) - (double.maxexp - limits.maxexp)
    return where(~is_nan(x) if saturate else apply("eq", inside, magnitude), codes, 255)
