"""Functions as vector code, for float32 unless they say more. NaN goes through each of them.

The fitted coefficients come from tools/fit_approximations.py, and tests hold every function to its stated error.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from planish.backends.cpu.language import Val, clamp, fma, larger, select, smaller
from planish.backends.cpu.language.special import (
    TABLE_SIZE,
    c_function_unless,
    can_scale,
    has_tables,
    looked_up,
    scaled,
)
from planish.ir.types import F32, F64, I32, I64

# ln 2 in two parts. The first has so few bits that a multiple of it is exact, even without a fused multiply-add.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this rounds to an integer, and leaves that integer in the lowest bits, biased as an exponent is.
_ROUNDER = 1.5 * 2**23 + 127

_EXP = (1, 1, 0.49999997, 0.166665062, 0.0416671373, 0.00836906862, 0.00138888729)
_ERF_TOP = (1.12837911, 0.190405831, 0.0527486354, 0.00376558932, 0.000284882059, 2.0500911e-06)
_ERF_BOTTOM = (1, 0.502075493, 0.114108846, 0.0149691608, 0.00116252876, 3.8091719e-05)
_ERF_SATURATES = 3.92
_TANH_TOP = (1, 0.133803651, 0.00349480333, 2.05961478e-05, 1.33366784e-08)
_TANH_BOTTOM = (1, 0.4671368, 0.0258739982, 0.000328435068, 7.7692124e-07)
_TANH_SATURATES = 9.01
# Where a register holds a table, GELU is in pieces of this length and degree, which takes half the multiplications.
_TAIL_STEP, _TAIL_DEGREE = 0.375, 4
_ATANH = (0.666666865, 0.39988637, 0.295839846)
_ATAN = (
    -0.333333313, 0.199997544, -0.142788932, 0.110363044, -0.0866665468, 0.0627064779,
    -0.0361098424, 0.0136524718, -0.00242275442,
)  # fmt: skip
_ASIN = (0.166666731, 0.0749880746, 0.0450107381, 0.0264949016, 0.0382042453)

# For float64. All parts but the last have at most 33 bits, so their multiples up to 2**20 are exact.
_LN2_PARTS = (0.6931471803691238, 1.9082149292705877e-10)
_QUARTER_TURN_PARTS = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21)
_LARGEST_ANGLE = 1e6


def _polynomial(x: Val, coefficients: Sequence[Val | float]) -> Val:
    result = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = fma(result, x, coefficient)
    return result


def _reduced(x: Val, sign: int = 1, lift: int = 0) -> tuple[Val, Val]:
    """r, and the float whose lowest bits are n + lift + 127, where x = sign n ln 2 + r."""
    rounded = fma(x, sign / math.log(2), _ROUNDER + lift)
    n = rounded - (_ROUNDER + lift)
    return fma(n, -sign * _LN2_LOW, fma(n, -sign * _LN2_HIGH, x)), rounded


def _exp_parts(x: Val, lift: int = 0) -> tuple[Val, Val]:
    r, rounded = _reduced(x, lift=lift)
    return _polynomial(r, _EXP), rounded


def _power_of_two(biased: Val) -> Val:
    return (biased << 23).bits_as(F32)


def exp(x: Val) -> Val:
    """Within 2 units in the last place."""
    fraction, rounded = _exp_parts(clamp(x, -104, 89))
    if can_scale(x):
        return scaled(fraction, rounded - _ROUNDER)
    both = ((rounded.bits_as(I32) << 16) >> 16) + 127
    # Scaling in two steps reaches infinity and the denormals.
    return fraction * _power_of_two(both >> 1) * _power_of_two(both - (both >> 1))


def exp_of_negative(x: Val, lift: int = 0) -> Val:
    """exp(x) * 2**lift for x <= 0, which cannot overflow. It gives 0 below 2**-126, and is else as exact."""
    fraction, rounded = _exp_parts(larger(x, -88 - lift * math.log(2)), lift)
    return fraction * _power_of_two(rounded.bits_as(I32))


def sigmoid(x: Val) -> Val:
    """Within 3 units in the last place, down to 2**-126."""
    # At the ends of this range the power of two is 0 or infinite.
    r, rounded = _reduced(clamp(x, -89, 88), -1)
    # Pade's exp(r) = (even + r odd) / (even - r odd) shares its division with the sigmoid's own.
    even, odd = fma(r * r, 1 / 10, 1), fma(r * r, 1 / 120, 1 / 2)
    top, bottom = fma(r, odd, even), fma(-r, odd, even)
    return top / fma(bottom, _power_of_two(rounded.bits_as(I32)), top)


def _odd_rational(x: Val, saturates: float, top: Sequence[float], bottom: Sequence[float]) -> Val:
    """x P(x^2) / Q(x^2), exactly 1 or -1 from `saturates` on."""
    near = clamp(x, -2 * saturates, 2 * saturates)
    square = smaller(near * near, saturates**2)
    return clamp(near * _polynomial(square, top) / _polynomial(square, bottom), -1, 1)


def erf(x: Val) -> Val:
    """Within 7 units in the last place."""
    return _odd_rational(x, _ERF_SATURATES, _ERF_TOP, _ERF_BOTTOM)


def tanh(x: Val) -> Val:
    """Within 7 units in the last place."""
    return _odd_rational(x, _TANH_SATURATES, _TANH_TOP, _TANH_BOTTOM)


@cache
def _normal_tail() -> list[list[float]]:
    """The chance that a normal number exceeds x, as a polynomial around each multiple of the step. The last is 0."""
    places = np.cos(np.pi * (np.arange(_TAIL_DEGREE + 1) + 0.5) / (_TAIL_DEGREE + 1)) / 2
    chances = np.vectorize(math.erfc)(np.add.outer(places, np.arange(TABLE_SIZE)) * _TAIL_STEP / math.sqrt(2)) / 2
    chances[:, -1] = 0
    return list(np.polynomial.polynomial.polyfit(places, chances, _TAIL_DEGREE).tolist())


def gelu(x: Val) -> Val:
    """Within 3e-7 |x|."""
    if has_tables(x):
        size = smaller(abs(x), _TAIL_STEP * (TABLE_SIZE - 1))
        rounded = fma(size, 1 / _TAIL_STEP, (_ROUNDER - 127))  # whose lowest bits number the piece
        coefficients = [looked_up(table, rounded.bits_as(I32)) for table in _normal_tail()]
        tail = _polynomial(fma(size, 1 / _TAIL_STEP, (_ROUNDER - 127) - rounded), coefficients)
        below: Val = select(x < 0, tail, 1 - tail)
        return x * below
    # erf(x / sqrt 2) / 2, with both factors moved into the coefficients.
    top = [c / math.sqrt(8) / 2**i for i, c in enumerate(_ERF_TOP)]
    bottom = [c / 2**i for i, c in enumerate(_ERF_BOTTOM)]
    square = smaller(x * x, 2 * _ERF_SATURATES**2)
    return x * clamp(fma(x, _polynomial(square, top) / _polynomial(square, bottom), 0.5), 0, 1)


def _split(x: Val) -> tuple[Val, Val]:
    """e and f, where x = 2^e (1 + f), and 1 + f lies between sqrt(1/2) and sqrt(2)."""
    denormal = x < 2.0**-126
    bits = select(denormal, x * 2.0**24, x).bits_as(I32)
    e = (bits - 0x3F3504F3) >> 23
    return select(denormal, e - 24, e).to(F32), (bits - (e << 23)).bits_as(F32) - 1


def log(x: Val) -> Val:
    """Within 2 units in the last place."""
    exponent, f = _split(x)
    # ln(1 + f) = 2 atanh(s)
    s = f / (2 + f)
    log_m = fma(s, fma(s * s, _polynomial(s * s, _ATANH), -f), f)  # 2 s = f - s f
    result = fma(exponent, _LN2_HIGH, fma(exponent, _LN2_LOW, log_m))
    special = select(x.equals(0), -math.inf, select(x < 0, math.nan, x))
    chosen: Val = select((x > 0) & (x < math.inf), result, special)
    return chosen


def log1p(x: Val) -> Val:
    """Within 3 units in the last place."""
    rounded = 1 + x
    lost = select((rounded > 0) & (rounded < math.inf), (x - (rounded - 1)) / rounded, 0)
    chosen: Val = select(rounded.equals(1), x, log(rounded) + lost)
    return chosen


def _remainder(x: Val, parts: Sequence[float]) -> tuple[Val, Val]:
    """r, and an integer whose lowest bits are n, where x = n times the sum of the parts + r."""
    rounder, integer = (1.5 * 2**23, I32) if x.dtype == F32 else (1.5 * 2**52, I64)
    rounded = fma(x, 1 / sum(parts), rounder)
    for part in parts:
        x = fma(rounded - rounder, -part, x)
    return x, rounded.bits_as(integer)


def expm1(x: Val) -> Val:
    """Within 3 units in the last place, also in float64."""
    limits = np.finfo(x.dtype)
    parts, terms = ((_LN2_HIGH, _LN2_LOW), 8) if x.dtype == F32 else (_LN2_PARTS, 13)
    r, n = _remainder(clamp(x, -40, limits.maxexp * math.log(2) + 0.1), parts)
    small = fma(r * r, _polynomial(r, [1 / math.factorial(i) for i in range(2, terms + 1)]), r)
    half = ((n + (limits.maxexp - 2)) << limits.nmant).bits_as(x.dtype)  # of 2**n, which itself may overflow
    chosen: Val = select(abs(x) < 2.0**-60, x, 2 * fma(half, small, half - 0.5))
    return chosen


def wide_tanh(x: Val) -> Val:
    """For float64, within 4 units in the last place."""
    grown = expm1(smaller(2 * abs(x), 80))
    return (grown / (grown + 2)).intrinsic("copysign", x)


def pow(x: Val, y: Val) -> Val:
    """Within 1 unit in the last place, since it works in float64."""
    exponent, f = (part.to(F64) for part in _split(abs(x)))
    s = f / (2 + f)
    logarithm = fma(exponent, math.log(2), s * _polynomial(s * s, [2 / (2 * i + 1) for i in range(8)]))
    r, n = _remainder(clamp(select(x.equals(0), -math.inf, logarithm) * y.to(F64), -200, 200), _LN2_PARTS)
    size = (_polynomial(r, [1 / math.factorial(i) for i in range(12)]) * ((n + 1023) << 52).bits_as(F64)).to(F32)
    is_whole, is_even = y.intrinsic("floor").equals(y), (2 * (y * 0.5).intrinsic("floor")).equals(y)
    is_plain = size.equals(size) & (abs(x) < math.inf) & (is_whole | (x >= 0))
    return c_function_unless(is_plain, select(is_whole & ~is_even, size.intrinsic("copysign", x), size), "pow", x, y)


def circular(name: str, x: Val) -> Val:
    """sin, cos or tan. Within 1 unit in the last place, since they work in float64, and there within 4."""
    r, quarters = _remainder(x.to(F64), _QUARTER_TURN_PARTS)
    square, terms = r * r, 6 if x.dtype == F32 else 9
    odd, even = ([(-1) ** i / math.factorial(2 * i + first) for i in range(terms)] for first in (1, 0))
    sine, cosine = r * _polynomial(square, odd), _polynomial(square, even)
    quarters = quarters + 1 if name == "cos" else quarters
    is_even = (quarters & 1).equals(0)
    y = select(is_even, sine, cosine)
    y = y / select(is_even, cosine, -sine) if name == "tan" else select((quarters & 2).equals(0), y, -y)
    return c_function_unless(abs(x) < _LARGEST_ANGLE, y.to(x.dtype), name, x)


def _odd_series(x: Val, square: Val, coefficients: Sequence[float]) -> Val:
    return fma(x * square, _polynomial(square, coefficients), x)


def atan(x: Val) -> Val:
    """Within 3 units in the last place."""
    is_steep = abs(x) > 1
    slope = select(is_steep, 1 / abs(x), abs(x))
    angle = _odd_series(slope, slope * slope, _ATAN)
    chosen: Val = select(is_steep, math.pi / 2 - angle, angle)
    return chosen.intrinsic("copysign", x)


def _arcsine(x: Val) -> tuple[Val, Val]:
    """Whether |x| is beyond 1/2; and there acos |x| / 2, but elsewhere asin |x|."""
    is_far = abs(x) > 0.5
    square = select(is_far, fma(abs(x), -0.5, 0.5), x * x)
    return is_far, _odd_series(select(is_far, square.intrinsic("sqrt"), abs(x)), square, _ASIN)


def asin(x: Val) -> Val:
    """Within 3 units in the last place."""
    is_far, angle = _arcsine(x)
    chosen: Val = select(is_far, fma(angle, -2, math.pi / 2), angle)
    return chosen.intrinsic("copysign", x)


def acos(x: Val) -> Val:
    """Within 3 units in the last place."""
    is_far, angle = _arcsine(x)
    far = select(x < 0, fma(angle, -2, math.pi), 2 * angle)
    chosen: Val = select(is_far, far, math.pi / 2 - angle.intrinsic("copysign", x))
    return chosen


def rem(a: Val, b: Val) -> Val:
    """Exact. In float64, a quotient below 2**28 cannot round up to a whole number, nor its product with b at all."""
    top, bottom = abs(a).to(F64), abs(b).to(F64)
    quotient = (top / bottom).intrinsic("floor")
    rest = fma(quotient, -bottom, top).to(F32).intrinsic("copysign", a)
    return c_function_unless((quotient < 2.0**28) & (abs(b) < math.inf), rest, "fmod", a, b)
