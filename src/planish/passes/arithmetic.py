"""Identities of single elements. Each holds for NaN, the infinities and both zeros too."""

import numpy as np

from planish.ir.graph import Value
from planish.ir.types import BOOL, F32, F64, FLOATS, I64, Array
from planish.ops import Cast, Contraction, Elementwise, Iota, Reduce, Reshape
from planish.ops.build import apply, broadcast, cast, where
from planish.ops.folding import array_of, constant
from planish.passes.patterns import call
from planish.passes.rules import Declined, Outcome, rewrite


@rewrite(lambda x: (x * 1) | (x / 1) | (x**1) | ~~x)
def drop_neutral(x: Value, result: Value) -> Outcome:
    return broadcast(x, result.shape)


@rewrite(lambda x, zero: (x + zero) | (x - zero))
def drop_zero(x: Value, zero: Array, result: Value) -> Outcome:
    if zero.size == 0 or zero.flat[0] or zero.any():
        return None
    # The sign of a product's zero is an accident of the order of summation, so nothing can rely on it.
    if x.dtype in FLOATS and not isinstance(x.op, Contraction):
        neutral_sign = result.op == Elementwise("add")
        if np.any(np.signbit(zero) != neutral_sign):
            return Declined("it turns -0 into +0")
    return broadcast(x, result.shape)


@rewrite(lambda x: x & 1)
def drop_true(x: Value, result: Value) -> Outcome:
    return broadcast(x, result.shape) if x.dtype == BOOL else None


@rewrite(lambda x: x**2)
def square(x: Value, result: Value) -> Outcome:
    return broadcast(x * x, result.shape)


@rewrite(lambda x: x**3)
def cube(x: Value, result: Value) -> Outcome:
    return broadcast(x * x * x, result.shape)


@rewrite(lambda x, exponent: x**exponent)
def power_as_root(x: Value, exponent: float, result: Value) -> Outcome:
    if abs(exponent) != 0.5:
        return None
    if not _never_negative(x):
        return Declined("a power and a root differ at -0 and at minus infinity")
    root = apply("sqrt", x)
    return broadcast(root if exponent > 0 else 1 / root, result.shape)


@rewrite(lambda x: call("le", 0, x))
def positions_are_not_negative(x: Value, result: Value) -> Outcome:
    is_position = isinstance(x.operands[0].op if isinstance(x.op, Reshape) else x.op, Iota)
    return broadcast(constant(True), result.shape) if is_position else None


@rewrite(lambda flags, a, b: call("where", flags, a, b))
def choose_now(flags: Array, a: Value, b: Value, result: Value) -> Outcome:
    return broadcast(a if flags.all() else b, result.shape) if flags.all() or not flags.any() else None


@rewrite(lambda flags, a, b: call("where", ~flags, a, b))
def swap_choices(flags: Value, a: Value, b: Value) -> Outcome:
    return where(flags, b, a)


@rewrite(lambda x, inner, outer: outer(inner(x)))
def skip_lossless_cast(x: Value, inner: Cast, outer: Cast) -> Outcome:
    """cast(cast(x)) -> cast(x), for a round trip through a wider type or a flag's 0 and 1, which lose nothing."""
    widens = inner.dtype.itemsize > x.dtype.itemsize and inner.dtype in ((F32, F64) if x.dtype in FLOATS else (I64,))
    return cast(x, outer.dtype) if x.dtype == BOOL or (widens and outer.dtype == x.dtype) else None


def _never_negative(x: Value, depth: int = 6) -> bool:
    """Whether the sign bit is clear, unless the value is NaN."""
    if (array := array_of(x)) is not None:
        return not np.signbit(array).any()
    match x.op:
        case Elementwise("mul") if x.operands[0] is x.operands[1]:
            return True
        case Elementwise("abs" | "exp"):
            return True
        case Elementwise("add" | "mul" | "div") | Reduce("add") | Reshape() if depth:
            return all(_never_negative(operand, depth - 1) for operand in x.operands)
    return False
