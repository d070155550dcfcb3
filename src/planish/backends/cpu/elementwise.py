"""The elementwise operators in generated code. None may trap, whatever a masked lane happens to hold."""

import math
import operator
from collections.abc import Callable
from functools import partial

from planish.backends.cpu import approximations
from planish.backends.cpu.halves import convert, widen
from planish.backends.cpu.language import Val, larger, select, smaller
from planish.backends.cpu.language.values import alike, c_function
from planish.ir.graph import Op
from planish.ir.types import F32, F64, DType
from planish.ops import Bitcast, Cast, Elementwise


def emit_elementwise(op: Op, dtype: DType, *operands: Val) -> Val:
    match op:
        case Cast():
            return convert(operands[0], dtype)
        case Bitcast():
            return operands[0].bits_as(dtype)
        case Elementwise("where"):
            chosen: Val = select(*operands)
            return chosen
        case Elementwise(function):
            return convert(apply(function, *map(widen, operands)), dtype)
    raise AssertionError(f"{op} does not work element by element")


def apply(function: str, *operands: Val) -> Val:
    operands = tuple(alike(*operands))
    if approximation := _APPROXIMATED.get((function, operands[0].dtype)):
        return approximation(*operands)
    if function in _DIRECT:
        return _DIRECT[function](*operands)
    return c_function(function, *operands)


def _extreme(pick: Callable[[Val, Val], Val]) -> Callable[[Val, Val], Val]:
    """`pick` keeps a NaN in its first operand only."""
    return lambda a, b: select(b.differs(b), b, pick(a, b)) if a.is_float else pick(a, b)


def _divide(a: Val, b: Val) -> Val:
    if a.is_float:
        return a / b
    quotient: Val = select(b.equals(0), 0, a // _safe_divisor(b))
    return select(b.equals(-1), -a, quotient) if a.is_signed else quotient


def _safe_divisor(b: Val) -> Val:
    safe: Val = select(b.equals(0) | b.equals(-1) if b.is_signed else b.equals(0), 1, b)
    return safe


def _power(base: Val, exponent: Val) -> Val:
    if base.is_float:
        return c_function("pow", base, exponent)
    result, square = select(exponent < 0, select(abs(base).equals(1), base * base, 0), 1), base
    for bit in range(base.dtype.itemsize * 8):
        result, square = select(((exponent >> bit) & 1).differs(0), result * square, result), square * square
    done: Val = result
    return done


def _shift(left: bool) -> Callable[[Val, Val], Val]:
    def shift(a: Val, count: Val) -> Val:
        top = a.dtype.itemsize * 8 - 1
        valid = (count >= 0) & (count <= top)
        safe = select(valid, count, top)
        # An arithmetic shift by the most that is allowed has pushed everything out already.
        shifted: Val = a >> safe if a.is_signed and not left else select(valid, a << safe if left else a >> safe, 0)
        return shifted

    return shift


def exp_of_negative(x: Val, lift: int = 0) -> Val:
    """In float32, the result is multiplied by 2**lift."""
    return approximations.exp_of_negative(x, lift) if x.dtype == F32 else c_function("exp", x)


_IN_FLOAT32 = "exp expm1 log log1p erf tanh sigmoid gelu asin acos atan rem pow"
_APPROXIMATED: dict[tuple[str, DType], Callable[..., Val]] = {
    **{(name, F32): getattr(approximations, name) for name in _IN_FLOAT32.split()},
    **{(name, dtype): partial(approximations.circular, name) for name in ("sin", "cos", "tan") for dtype in (F32, F64)},
    ("expm1", F64): approximations.expm1,
    ("tanh", F64): approximations.wide_tanh,
}

# What is in neither table is the C library's function of the same name, lane by lane.
_DIRECT: dict[str, Callable[..., Val]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor", "lt", "le")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "eq": Val.equals,
    "div": _divide,
    "rem": lambda a, b: c_function("fmod", a, b) if a.is_float else a % _safe_divisor(b),
    "pow": _power,
    "min": _extreme(smaller),
    "max": _extreme(larger),
    "shl": _shift(left=True),
    "shr": _shift(left=False),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "round": lambda x: x.intrinsic("rint"),
    "sigmoid": lambda x: 1 / (1 + c_function("exp", -x)),
    "gelu": lambda x: x * 0.5 * c_function("erfc", x * -math.sqrt(0.5)),
}
