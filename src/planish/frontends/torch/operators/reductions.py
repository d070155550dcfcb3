"""Reductions, scans, rankings and softmax."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from planish.errors import UnsupportedError
from planish.frontends.shared.basics import is_nan, positions, widen, with_axis, without_axes
from planish.frontends.shared.picking import bit_length, gather_elements, matches, position_of, top, true_positions
from planish.frontends.shared.statistics import log_softmax, log_sum_exp, mean
from planish.frontends.torch.operators.common import axes_in, lifted, require_shares
from planish.frontends.torch.registry import aten
from planish.frontends.torch.scalars import Scalar
from planish.frontends.torch.tensors import converted
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Value
from planish.ir.types import BOOL, F16, F32, F64, FLOATS, I64, DType
from planish.ops import ArgSort, Scan, Scatter, Softmax
from planish.ops.build import apply, axis_of, cast, gather, iota, reduce, reshape, sliced, where
from planish.ops.checks import require
from planish.ops.reductions import Combiner
from planish.ops.regions import for_each

Axes: TypeAlias = int | Sequence[int] | None


def _kept(y: Value, axes: Sequence[int], keep: bool) -> Value:
    return y if keep else without_axes(y, axes)


def _summed_as(x: Value, dtype: DType) -> Value:
    return cast(cast(x, dtype), I64) if dtype == BOOL else widen(cast(x, dtype))


def total(combiner: Combiner, x: Value, axes: Axes = None, keep: bool = False, *, result: DType) -> Value:
    return reduce(combiner, _summed_as(x, result), axes_in(x, axes), keep)


def _require_elements(x: Value, axes: Sequence[int]) -> None:
    require(dims.product(x.shape[axis] for axis in axes) - 1, "the axes {} of {} have no element", tuple(axes), x.shape)


def extreme(combiner: Combiner, x: Value, axes: Axes = None, keep: bool = False) -> Value:
    _require_elements(x, axes_in(x, axes))
    return reduce(combiner, x, axes_in(x, axes), keep)


def logical(combiner: Combiner, x: Value, axes: Axes = None, keep: bool = False) -> Value:
    return reduce(combiner, cast(x, BOOL), [] if axes == [] else axes_in(x, axes), keep)


def position(combiner: Combiner, x: Value, axis: int | None, keep: bool) -> Value:
    if axis is None or not x.rank:
        return reshape(position(combiner, reshape(x, [x.type.size]), 0, False), [1] * x.rank * keep)
    _require_elements(x, [axis])
    return _kept(position_of(combiner, x, axis_of(axis, x.rank)), [axis], keep)


def with_position(combiner: Combiner, x: Value, axis: int, keep: bool) -> tuple[Value, Value]:
    return extreme(combiner, x, axis, keep), position(combiner, x, axis, keep)


def scan(combiner: Combiner, x: Value, axis: int, *, result: DType) -> Value:
    x = _summed_as(lifted(x), result)
    if combiner == "mul" and result == F32:  # eager's running product may leave the range of float32 and come back
        x = cast(x, F64)
    return Scan(combiner, axis_of(axis, x.rank))(x)


def running(combiner: Combiner, x: Value, axis: int) -> tuple[Value, Value]:
    """Of equal elements, the last one counts."""
    x = lifted(x)
    best = Scan(combiner, axis := axis_of(axis, x.rank))(x)
    return best, Scan("max", axis)(where(matches(x, best), positions(x, axis), 0))


aten("sum sum.dim_IntList", "add")(total)
aten("prod prod.dim_int", "mul")(total)
aten("cumsum", "add")(scan)
aten("cumprod", "mul")(scan)
aten("any any.dim any.dims", "max")(logical)
aten("all all.dim all.dims", "min")(logical)
for _combiner in ("min", "max"):
    aten(f"a{_combiner} {_combiner}", _combiner)(extreme)
    aten(f"arg{_combiner}", _combiner)(position)
    aten(f"{_combiner}.dim", _combiner)(with_position)
    aten(f"cum{_combiner}", _combiner)(running)


@aten("mean mean.dim")
def mean_(x: Value, axes: Axes = None, keep: bool = False, *, result: DType) -> Value:
    return _kept(mean(cast(x, result), axes_in(x, axes)), axes_in(x, axes), keep)


@aten("var.correction var_mean.correction")
def var_mean(x: Value, axes: Axes, *, correction: Scalar | None, keepdim: bool) -> tuple[Value, Value]:
    """Works in a wider type, as eager does: the squares may overflow where the variance or its root does not."""
    x, axes = cast(x, F32 if x.dtype == F16 else F64), axes_in(x, axes)
    center, count = mean(x, axes), dims.product(x.shape[axis] for axis in axes)
    deviation = x - center
    freedom = converted(count, center.dtype)
    if correction != 0:
        freedom = apply("max", freedom - converted(1 if correction is None else correction, center.dtype), 0)
    return _kept(reduce("add", deviation * deviation, axes) / freedom, axes, keepdim), _kept(center, axes, keepdim)


@aten("std.correction std_mean.correction")
def std_mean(x: Value, axes: Axes, *, correction: Scalar | None, keepdim: bool) -> tuple[Value, Value]:
    variance, center = var_mean(x, axes, correction=correction, keepdim=keepdim)
    return apply("sqrt", variance), center


@aten("logsumexp")
def logsumexp(x: Value, axes: Axes, keep: bool) -> Value:
    return _kept(log_sum_exp(x, axes_in(x, axes)), axes_in(x, axes), keep)


@aten("logcumsumexp")
def running_logsumexp(x: Value, axis: int) -> Value:
    """Each round doubles the span that an element stands for. One shift for all would underflow the early ones."""
    x = widen(lifted(x))
    axis = axis_of(axis, x.rank)

    def double(turn: Dim, y: Value) -> list[Value]:
        reach = converted(1, I64) << converted(turn, I64)
        earlier = gather(y, axis, iota(x.shape[axis]) - reach, clamps=True)
        gap = where(apply("eq", y, earlier), 0, -apply("abs", y - earlier))  # equal infinities have none
        return [where(positions(x, axis) < reach, y, apply("max", y, earlier) + apply("log1p", apply("exp", gap)))]

    return for_each(bit_length(x.shape[axis]), [x], double)[0]


def norm(x: Value, order: Scalar, axes: Sequence[int]) -> Value:
    if not isinstance(order, int | float):
        raise UnsupportedError("the order of a norm must be known when building")
    if order != 0 and all(x.shape[axis] == 1 for axis in axes):  # eager takes no power here, so none overflows
        return apply("abs", x)
    if order == 2:
        return apply("sqrt", reduce("add", x * x, axes))
    if order == 0:
        return reduce("add", cast(cast(x, BOOL), x.dtype), axes)
    if math.isinf(order):
        return reduce("max" if order > 0 else "min", apply("abs", x), axes)
    return apply("pow", reduce("add", apply("pow", apply("abs", x), order), axes), 1 / order)


@aten("linalg_vector_norm")
def vector_norm(x: Value, order: Scalar, axes: Axes, keep: bool, *, result: DType) -> Value:
    return _kept(norm(widen(cast(x, result)), order, axes_in(x, axes)), axes_in(x, axes), keep)


@aten("_weight_norm_interface")
def weight_norm(direction: Value, length: Value, axis: int) -> tuple[Value, Value]:
    others = [other for other in range(direction.rank) if other != axis_of(axis, direction.rank)]
    present = norm(widen(direction), 2, others)
    return widen(direction) * (cast(length, present.dtype) / present), present


@aten("embedding_renorm")
def embedding_renorm(table: Value, indices: Value, most: float, order: float) -> Value:
    rows = gather(table, 0, indices)
    length = norm(widen(rows), order, [-1])
    return Scatter(0)(table, rows * cast(where(length > most, most / (length + 1e-7), 1), table.dtype), indices)


@aten("_cdist_forward")
def distances(a: Value, b: Value, order: Scalar, _: int | None = None) -> Value:
    differences = with_axis(widen(a), -2) - with_axis(widen(b), -3)
    return apply("max", without_axes(norm(differences, order, [-1]), [-1]), 0)  # the greatest of no differences is 0


@aten("_pdist_forward")
def pairwise_distances(x: Value, order: Scalar) -> Value:
    count = x.shape[0]
    above = true_positions(reshape(iota(count, 1) < iota(count), [count * count]))
    above = sliced(above, 0, 0, count * (count - 1) // 2)
    return gather(reshape(distances(x, x, order), [count * count]), 0, above, clamps=True)


@aten("binary_cross_entropy")
def binary_cross_entropy(x: Value, target: Value, weights: Value | None, reduction: int) -> Value:
    """The reductions are none, mean and sum. PyTorch's own decomposition leaves out the checks."""
    x, target = widen(x), widen(target)
    require_shares(x, "every element of the input")
    require_shares(target, "every element of the target")
    loss = (target - 1) * apply("max", apply("log1p", -x), -100) - target * apply("max", apply("log", x), -100)
    loss = loss if weights is None else loss * cast(weights, loss.dtype)
    axes = range(loss.rank)
    return mean(loss, axes) if reduction == 1 else reduce("add", loss, axes) if reduction else loss


@aten("_softmax")
def softmax(x: Value, axis: int, _: bool, *, result: DType) -> Value:
    return Softmax(axis_of(axis, lifted(x).rank))(cast(lifted(x), result))


@aten("_log_softmax")
def log_softmax_(x: Value, axis: int, _: bool, *, result: DType) -> Value:
    return log_softmax(cast(lifted(x), result), axis)


@aten("sort sort.stable")
def sort(
    x: Value,
    axis: int = -1,
    reverse: bool = False,
    *,
    stable: bool = True,
    dim: int | None = None,
    descending: bool = False,
) -> tuple[Value, Value]:
    """One overload takes the axis and the direction by position, and the other by name."""
    axis = axis_of(axis if dim is None else dim, lifted(x).rank)
    return top(lifted(x), lifted(x).shape[axis], axis, reverse or descending)


@aten("topk")
def topk(x: Value, count: Dim, axis: int, largest: bool, _: bool) -> tuple[Value, Value]:
    return top(lifted(x), count, axis_of(axis, lifted(x).rank), largest)


@aten("kthvalue")
def kthvalue(x: Value, rank: Dim, axis: int, keep: bool) -> list[Value]:
    return [_kept(sliced(y, axis, rank - 1, 1), [axis], keep) for y in sort(x, axis)]


@aten("median.dim")
def median(x: Value, axis: int, keep: bool) -> list[Value]:
    """The lower of two middle elements, or the first NaN."""
    x = lifted(x)
    _require_elements(x, [axis])
    at = sliced(ArgSort(axis := axis_of(axis, x.rank))(x), axis, (x.shape[axis] - 1) // 2, 1)
    if x.dtype in FLOATS:
        at = where(reduce("max", is_nan(x), [axis]), position_of("max", x, axis), at)
    return [_kept(y, [axis], keep) for y in (gather_elements(x, at, axis=axis), at)]


@aten("nanmedian.dim")
def nanmedian(x: Value, axis: int, keep: bool) -> list[Value]:
    x = lifted(x)
    _require_elements(x, [axis])
    middle = apply("max", reduce("add", cast(~is_nan(x), I64), [axis]) - 1, 0) / 2  # NaN is sorted last
    return [_kept(gather_elements(y, middle, axis=axis), [axis], keep) for y in sort(x, axis)]


@aten("median", median)
@aten("nanmedian", nanmedian)
def _of_all(along_axis: Callable[[Value, int, bool], list[Value]], x: Value) -> Value:
    if x.type.size == 0:
        raise UnsupportedError("it has no elements")
    return along_axis(reshape(x, [x.type.size]), 0, False)[0]


@aten("mode")
def mode(x: Value, axis: int, keep: bool) -> list[Value]:
    """The end of the first of the longest runs, once sorted."""
    x = lifted(x)
    _require_elements(x, [axis := axis_of(axis, x.rank)])
    ordered, at = sort(x, axis), positions(x, axis)
    continues = apply("eq", ordered[0], gather(ordered[0], axis, iota(x.shape[axis]) - 1, clamps=True))
    end = position_of("max", at - Scan("max", axis)(where(continues, 0, at)), axis)
    return [_kept(gather_elements(y, end, axis=axis), [axis], keep) for y in ordered]
