"""Variance, layer norm, RMS norm and GELU, found in their spelled-out forms."""

import math

from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Value
from planish.ir.types import F64, FLOATS
from planish.ops import Cast, Elementwise, Normalize, Reduce, Reshape
from planish.ops.build import apply, reshape
from planish.ops.folding import elements_of
from planish.passes.patterns import Hole, Number, Pattern, call, is_filled_with
from planish.passes.rules import Declined, Outcome, rewrite


@rewrite(lambda second, first: second - first * first)
def variance_from_moments(second: Value, first: Value) -> Outcome:
    """mean(x * x) - mean(x) ** 2 -> mean((x - mean(x)) ** 2)

    Flax's norms have the former. Where x hardly varies, it leaves only the rounding of two sums, and a norm then
    divides by that.
    """
    if first.dtype not in FLOATS or first.shape != second.shape:
        return None
    total, squares = _sum_behind_mean(first), _sum_behind_mean(second)
    if total is None or squares is None or total.op != squares.op:
        return None
    (x,), (square,) = total.operands, squares.operands
    if square.op != Elementwise("mul") or any(factor is not x for factor in square.operands):
        return None
    assert isinstance(total.op, Reduce)
    deviation = x - reshape(first, total.shape)
    return reshape(total.op(deviation * deviation) / _terms(total.op, x), first.shape)


def _sum_behind_mean(mean: Value) -> Value | None:
    """The sum of which this is the mean, in whatever shape."""
    mean = _unshaped(mean)
    if mean.op not in (Elementwise("div"), Elementwise("mul")):
        return None
    divides = mean.op == Elementwise("div")
    for total, factor in [mean.operands] if divides else [mean.operands, mean.operands[::-1]]:
        total = _unshaped(total)
        if isinstance(total.op, Reduce) and total.op.combiner == "add" and factor.type.size == 1:
            size = _terms(total.op, total.operands[0])
            if divides:
                return total if _is_size(factor, size) else None
            if isinstance(size, int) and size and is_filled_with(factor, 1 / size, roundings=1):
                return total
    return None


def _unshaped(x: Value) -> Value:
    return _unshaped(x.operands[0]) if isinstance(x.op, Reshape) else x


def _terms(total: Reduce, x: Value) -> Dim:
    return dims.product(x.shape[axis] for axis in total.axes)


def _over_rms(dividend: Pattern, x: Pattern, total: Hole, count: Pattern, epsilon: Pattern) -> Pattern:
    rms = call("sqrt", total(x * x) / count + epsilon)
    return (dividend / rms) | (dividend * (1 / rms))


@rewrite(lambda x, gain, total, count, epsilon: _over_rms(x | (x * gain), x, total, count, epsilon))
def rms_norm(x: Value, total: Reduce, count: Value, epsilon: float, gain: Value | None = None) -> Outcome:
    """x / sqrt(mean(x * x) + epsilon)"""
    if objection := _not_a_trailing_mean(x, total, count):
        return objection
    if not 0 <= epsilon < math.inf:
        return Declined(f"epsilon is {epsilon}")
    normalized = Normalize(total.axes[0], epsilon, centres=False)(x)
    return normalized if gain is None else normalized * gain


@rewrite(lambda x, total, count, norm: norm(x - total(x) / count))
def layer_norm(x: Value, total: Reduce, count: Value, norm: Normalize) -> Outcome:
    """The RMS norm of x - mean(x)."""
    if objection := _not_a_trailing_mean(x, total, count):
        return objection
    if total.axes[0] != norm.axis:
        return Declined("the mean and the variance are taken over different axes")
    return Normalize(norm.axis, norm.epsilon)(x)


def _over_deviation(
    x: Pattern, total: Hole, count: Pattern, wide: Hole, back: Hole, wide_count: Pattern, epsilon: Pattern
) -> Pattern:
    deviation = wide(x) - total(wide(x)) / wide_count
    root = call("sqrt", back(total(deviation * deviation) / wide_count) + epsilon)
    centered = x - total(x) / count
    return (centered / root) | (centered * (1 / root))


@rewrite(_over_deviation)
def layer_norm_with_wide_variance(
    x: Value, total: Reduce, count: Value, wide: Cast, back: Cast, wide_count: Value, epsilon: float
) -> Outcome:
    """(x - mean(x)) / sqrt(var(x) + epsilon), where the variance is taken in a wider type, as PyTorch does."""
    if objection := _not_a_trailing_mean(x, total, count) or _not_a_trailing_mean(x, total, wide_count):
        return objection
    if wide.dtype != F64 or not 0 <= epsilon < math.inf:
        return Declined(f"the variance is taken in {wide.dtype}, and epsilon is {epsilon}")
    return Normalize(total.axes[0], epsilon)(x)


def _not_a_trailing_mean(x: Value, total: Reduce, count: Value) -> Declined | None:
    if total.combiner != "add" or not total.axes or total.axes != tuple(range(total.axes[0], x.rank)):
        return Declined(f"{total} is not a sum over the last axes")
    size = _terms(total, x)
    return None if _is_size(count, size) else Declined(f"the sum of {size} elements is divided by another number")


def _is_size(count: Value, size: Dim) -> bool:
    if isinstance(size, int):
        return is_filled_with(count, size)
    known = elements_of(count.operands[0]) if isinstance(count.op, Cast) else None
    return known is not None and list(known.flat) == [size]


def _gelu(x: Pattern) -> Pattern:
    # Exporters round the root, or a reciprocal of the rounded root.
    erf = call("erf", (x / Number(math.sqrt(2), roundings=1)) | (x * Number(math.sqrt(0.5), roundings=1)))

    def half(y: Pattern) -> Pattern:
        return (y * 0.5) | (y / 2)

    return half(x * (1 + erf)) | (half(x) * (1 + erf)) | (x * (half(1 + erf) | (0.5 + half(erf))))


@rewrite(_gelu, exclusive=True)
def gelu(x: Value) -> Outcome:
    """x * (1 + erf(x / sqrt(2))) / 2"""
    return apply("gelu", x)
