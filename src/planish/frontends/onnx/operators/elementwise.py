"""Arithmetic, logic, comparisons and casts."""

import math
from collections.abc import Callable
from functools import partial

from planish.frontends.long_sizes import chained
from planish.frontends.onnx.operators.narrow_types import convert
from planish.frontends.onnx.reading import dtype_of
from planish.frontends.onnx.registry import onnx_op
from planish.frontends.shared.basics import (
    checked_divisor,
    clip,
    expect_choice,
    expect_floats,
    is_nan,
    modulo,
    scalar,
    widen,
)
from planish.ir.graph import Value
from planish.ir.types import BOOL, F32, F64, FLOATS, INTEGERS
from planish.ops import Bitcast
from planish.ops.build import apply, broadcast, cast, where
from planish.ops.checks import expect
from planish.ops.folding import sizes

_UNARY = "Abs Neg Sqrt Exp Expm1 Log Log1p Floor Ceil Round Erf Sigmoid Not"
_TRIGONOMETRIC = "Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh"
_BINARY = {
    "Add": "add", "Sub": "sub", "Mul": "mul", "Equal": "eq", "Less": "lt", "LessOrEqual": "le",
    "And": "and", "Or": "or", "Xor": "xor", "BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "xor",
}  # fmt: skip


def _unary(function: str) -> Callable[[Value], Value]:
    return lambda x: apply(function, x)


def _binary(function: str) -> Callable[[Value, Value], Value]:
    return lambda a, b: apply(function, a, b)


for _name in [*_UNARY.split(), *_TRIGONOMETRIC.split()]:
    onnx_op(_name)(_unary(_name.lower()))
onnx_op("BitwiseNot")(_unary("not"))
for _name, _function in _BINARY.items():
    onnx_op(_name)(_binary(_function))
for _name, _function in {"Sum": "add", "Min": "min", "Max": "max"}.items():
    onnx_op(_name)(partial(chained, partial(apply, _function)))
onnx_op("Greater")(lambda a, b: a > b)
onnx_op("GreaterOrEqual")(lambda a, b: a >= b)
onnx_op("Reciprocal")(lambda x: 1 / x)
onnx_op("Div")(lambda a, b: a / checked_divisor(a, b))
onnx_op("Where")(lambda condition, x, y: where(condition, x, y))
onnx_op("IsNaN")(is_nan)


@onnx_op("Mean")
def mean(first: Value, *rest: Value) -> Value:
    return cast(chained(Value.__add__, *map(widen, (first, *rest))) / (1 + len(rest)), first.dtype)


@onnx_op("Sign")
def sign(x: Value) -> Value:
    signs = cast(x > 0, x.dtype) - cast(x < 0, x.dtype)
    return where(is_nan(x), x, signs) if x.dtype in FLOATS else signs


@onnx_op("Pow")
def power(x: Value, y: Value) -> Value:
    if x.dtype == y.dtype or (x.dtype in INTEGERS and y.dtype in INTEGERS):
        return apply("pow", x, cast(y, x.dtype))
    common = F64 if x.dtype in (F64, *INTEGERS) else F32
    return cast(apply("pow", cast(x, common), cast(y, common)), x.dtype)


@onnx_op("Mod")
def mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    return modulo(a, checked_divisor(a, b), fmod=fmod)


@onnx_op("BitShift")
def bit_shift(x: Value, y: Value, *, direction: str) -> Value:
    expect_choice("direction", direction, ("LEFT", "RIGHT"))
    return x << y if direction == "LEFT" else x >> y


@onnx_op("IsInf")
def isinf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    expect_floats(x)
    if detect_negative and detect_positive:
        return apply("eq", apply("abs", x), math.inf)
    if detect_negative or detect_positive:
        return apply("eq", x, math.inf if detect_positive else -math.inf)
    return broadcast(sizes(0, BOOL), x.shape)


@onnx_op("Clip", since=6)
def clip_6(x: Value, *, min: float | None = None, max: float | None = None) -> Value:
    return clip(x, min, max)


@onnx_op("Clip", since=11)
def clip_11(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    return clip(x, None if min is None else scalar("min", min), None if max is None else scalar("max", max))


@onnx_op("Cast", since=6)
def cast_to(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return convert(x, dtype_of(to), bool(saturate), round_mode)


@onnx_op("CastLike")
def cast_like(x: Value, target_type: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return convert(x, target_type.dtype, bool(saturate), round_mode)


@onnx_op("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    dtype = dtype_of(to)
    if BOOL not in (x.dtype, dtype):
        return Bitcast(dtype)(x)
    expect(x.dtype.itemsize == dtype.itemsize, f"cannot read {x.dtype} as {dtype}")
    return cast(x, dtype)
