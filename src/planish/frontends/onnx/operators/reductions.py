"""Reductions, scans, rankings and softmax."""

from collections.abc import Callable
from functools import partial

from planish.frontends.onnx.operators.common import fixed_axis, fixed_integers
from planish.frontends.onnx.registry import onnx_op
from planish.frontends.shared.basics import Ints, flip, one_size, positions, widen, without_axes
from planish.frontends.shared.cutting import pad_with
from planish.frontends.shared.picking import position_of, top
from planish.frontends.shared.statistics import log_softmax, log_sum_exp, mean, real
from planish.ir import dims
from planish.ir.graph import Value
from planish.ops import Scan, Softmax
from planish.ops.build import apply, axis_of, cast, reduce, reshape, sliced
from planish.ops.checks import require
from planish.ops.folding import constant
from planish.ops.reductions import Combiner, identity

Reduction = Callable[[Value, Ints], Value]  # keeps the axes


def _sum_of_squares(x: Value, axes: Ints) -> Value:
    return reduce("add", widen(x) * widen(x), axes)


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": lambda x, axes: reduce("add", x, axes),
    "ReduceProd": lambda x, axes: reduce("mul", x, axes),
    "ReduceMin": lambda x, axes: reduce("min", x, axes),
    "ReduceMax": lambda x, axes: reduce("max", x, axes),
    "ReduceMean": mean,
    "ReduceSumSquare": _sum_of_squares,
    "ReduceL1": lambda x, axes: reduce("add", apply("abs", x), axes),
    "ReduceL2": lambda x, axes: apply("sqrt", _sum_of_squares(real(x), axes)),
    "ReduceLogSum": lambda x, axes: apply("log", reduce("add", real(x), axes)),
    "ReduceLogSumExp": log_sum_exp,
}


def _register_reduction(name: str, reduction: Reduction) -> None:
    @onnx_op(name, since=13 if name == "ReduceSum" else 18)
    def convert(
        x: Value, axes: Value | Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        chosen = sorted({axis_of(axis, x.rank) for axis in fixed_integers("axes", () if axes is None else axes)})
        if not chosen and not noop_with_empty_axes:
            chosen = list(range(x.rank))
        result = cast(reduction(x, chosen), x.dtype)
        return result if keepdims else without_axes(result, chosen)

    @onnx_op(name)
    def convert_1(x: Value, *, axes: Ints | None = None, keepdims: int = 1) -> Value:
        return convert(x, axes, keepdims=keepdims)


for _name, _reduction in _REDUCTIONS.items():
    _register_reduction(_name, _reduction)


def _search(combiner: Combiner, /, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    found = position_of(combiner, x, axis, select_last_index)
    require(dims.either(x.shape[axis] - 1, -found.type.size), "axis {} of {} has no element", axis, x.shape)
    return found if keepdims else without_axes(found, [axis])


def _scan(combiner: Combiner, /, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    along = fixed_axis(axis, x.rank)
    result = Scan(combiner, along)(flip(x, along) if reverse else x)
    if exclusive:
        shifted = pad_with(constant(identity(combiner, x.dtype), x.dtype), result, along, 1, 0)
        result = sliced(shifted, along, 0, x.shape[along])
    return flip(result, along) if reverse else result


onnx_op("ArgMax")(partial(_search, "max"))
onnx_op("ArgMin")(partial(_search, "min"))
onnx_op("CumSum")(partial(_scan, "add"))
onnx_op("CumProd")(partial(_scan, "mul"))


@onnx_op("TopK")
def top_k_1(x: Value, *, k: int, axis: int = -1) -> tuple[Value, Value]:
    return top(x, k, axis_of(axis, x.rank), True)


@onnx_op("TopK", since=10)
def top_k_10(x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Value, Value]:
    # Any order is right where `sorted` is 0.
    return top(x, one_size("k", k), axis_of(axis, x.rank), bool(largest))


def _hardmax(x: Value, axis: int) -> Value:
    return cast(apply("eq", positions(x, axis), position_of("max", x, axis)), x.dtype)


def softmax(x: Value, axis: int) -> Value:
    return Softmax(axis)(x)


def over_later_axes(function: Callable[[Value, int], Value], x: Value, axis: int) -> Value:
    """Apply a softmax as before opset 13: to the given axis and all later ones together."""
    axis = axis_of(axis, x.rank)
    return reshape(function(reshape(x, (*x.shape[:axis], dims.product(x.shape[axis:]))), axis), x.shape)


def _register_softmax(name: str, function: Callable[[Value, int], Value]) -> None:
    @onnx_op(name)
    def convert_1(x: Value, *, axis: int = 1) -> Value:
        return over_later_axes(function, x, axis)

    @onnx_op(name, since=13)
    def convert_13(x: Value, *, axis: int = -1) -> Value:
        return function(x, axis_of(axis, x.rank))


_register_softmax("Softmax", softmax)
_register_softmax("LogSoftmax", log_softmax)
_register_softmax("Hardmax", _hardmax)
