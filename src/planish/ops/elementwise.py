"""Functions of one element at a time. Operands broadcast as in NumPy, but types never mix."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from planish.ir.axes import AxisMap
from planish.ir.graph import Arithmetic, Node, Op
from planish.ir.types import BOOL, DTYPES, F64, FLOATS, INTEGERS, NUMBERS, ORDERED, STRING, Array, DType, TensorType
from planish.ops.checks import broadcast_shapes, expect, expect_dtype


@dataclass(frozen=True)
class ScalarFunction:
    arity: int
    dtypes: tuple[DType, ...]
    meaning: Callable[..., Any]  # floats arrive as float64
    commutes: bool = False
    compares: bool = False


def _divide(a: Array, b: Array) -> Any:
    """Divide. Integers round toward zero, and give 0 for a divisor of 0."""
    return a / b if a.dtype == F64 else (a - np.fmod(a, b)) // b


def _power(base: Array, exponent: Array) -> Any:
    """Raise to a power. An integer's negative power rounds toward zero."""
    if base.dtype == F64:
        # For a lone exponent of 0.5 NumPy takes the root, which differs from the power at -0 and minus infinity.
        return np.power(np.where((exponent == 0.5) & ((base == 0) | (base == -np.inf)), abs(base), base), exponent)
    inverted = exponent < 0
    return np.power(base, np.where(inverted, exponent & 1, exponent)) * (~inverted | (np.abs(base) == 1))


_erf = np.vectorize(math.erf, otypes=[F64])
_erfc = np.vectorize(math.erfc, otypes=[F64])
_BITS = (BOOL, *INTEGERS)
_LIKE_NUMPY = "sqrt exp expm1 log log1p floor ceil sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"

FUNCTIONS: dict[str, ScalarFunction] = {
    "add": ScalarFunction(2, NUMBERS, np.add, commutes=True),
    "sub": ScalarFunction(2, NUMBERS, np.subtract),
    "mul": ScalarFunction(2, NUMBERS, np.multiply, commutes=True),
    "div": ScalarFunction(2, NUMBERS, _divide),
    "rem": ScalarFunction(2, NUMBERS, np.fmod),  # has the sign of the dividend
    "pow": ScalarFunction(2, NUMBERS, _power),
    "min": ScalarFunction(2, ORDERED, np.minimum, commutes=True),  # NaN wins
    "max": ScalarFunction(2, ORDERED, np.maximum, commutes=True),
    "neg": ScalarFunction(1, NUMBERS, np.negative),
    "abs": ScalarFunction(1, NUMBERS, np.abs),
    "and": ScalarFunction(2, _BITS, np.bitwise_and, commutes=True),
    "or": ScalarFunction(2, _BITS, np.bitwise_or, commutes=True),
    "xor": ScalarFunction(2, _BITS, np.bitwise_xor, commutes=True),
    "not": ScalarFunction(1, _BITS, np.invert),
    "shl": ScalarFunction(2, INTEGERS, np.left_shift),  # a count outside the width shifts everything out
    "shr": ScalarFunction(2, INTEGERS, np.right_shift),
    "eq": ScalarFunction(2, (*ORDERED, STRING), np.equal, commutes=True, compares=True),
    "lt": ScalarFunction(2, NUMBERS, np.less, compares=True),
    "le": ScalarFunction(2, NUMBERS, np.less_equal, compares=True),
    "where": ScalarFunction(3, DTYPES, np.where),
    "round": ScalarFunction(1, FLOATS, np.rint),  # ties go to even
    "erf": ScalarFunction(1, FLOATS, _erf),
    "gelu": ScalarFunction(1, FLOATS, lambda x: x * 0.5 * _erfc(-x / math.sqrt(2))),
    "sigmoid": ScalarFunction(1, FLOATS, lambda x: 1 / (1 + np.exp(-x))),
    **{name: ScalarFunction(1, FLOATS, getattr(np, name)) for name in _LIKE_NUMPY.split()},
}

_EXACT = {"where", "min", "max", "neg", "abs", "eq", "lt", "le", "floor", "ceil", "round"}


def arithmetic_of(function: str | None) -> Arithmetic:
    return "exact" if function is None or function in _EXACT else "rounds"


def widened(x: Array) -> Array:
    """Convert floats to float64, in which references compute so as to round only once."""
    return x.astype(F64) if x.dtype in FLOATS else x


class Pointwise(Op):
    """An operator that makes each element from those at the same place in its operands."""

    def axis_map(self, node: Node) -> AxisMap:
        return AxisMap.aligned(node)


@dataclass(frozen=True)
class Elementwise(Pointwise):
    function: str

    @property
    def arithmetic(self) -> Arithmetic:
        return arithmetic_of(self.function)

    def infer(self, *operands: TensorType) -> TensorType:
        function = FUNCTIONS[self.function]
        expect(len(operands) == function.arity, f"{self.function} takes {function.arity} operands")
        chooses = self.function == "where"
        if chooses:
            expect_dtype((BOOL,), operands[0])
        dtype = expect_dtype(function.dtypes, *operands[chooses:])
        return TensorType(BOOL if function.compares else dtype, broadcast_shapes(*(x.shape for x in operands)))

    def reference(self, *operands: Array) -> Array:
        function = FUNCTIONS[self.function]
        result = np.asarray(function.meaning(*map(widened, operands)))
        return result.astype(BOOL if function.compares else operands[-1].dtype)


@dataclass(frozen=True)
class Cast(Pointwise):
    """Convert to another type. Integers wrap; a float that becomes one is truncated and saturates, and NaN gives 0."""

    dtype: DType
    is_explicit: bool = False  # the model's own cast to a half, whose rounding `widen_halves` keeps for another cast

    def infer(self, x: TensorType) -> TensorType:
        fits = x.dtype == self.dtype or (x.dtype in ORDERED and self.dtype in ORDERED)
        expect(fits, f"cannot cast {x.dtype} to {self.dtype}")
        return TensorType(self.dtype, x.shape)

    def reference(self, x: Array) -> Array:
        if x.dtype not in FLOATS or self.dtype not in INTEGERS:
            return x.astype(self.dtype)
        wide, limits = widened(x), np.iinfo(self.dtype)
        result = np.where((wide > limits.min) & (wide < limits.max), wide, 0).astype(self.dtype)
        result[wide <= limits.min], result[wide >= limits.max] = limits.min, limits.max
        return result


@dataclass(frozen=True)
class Bitcast(Pointwise):
    """The same bits as another type of the same width."""

    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        fits = x.dtype.itemsize == self.dtype.itemsize and {BOOL, STRING}.isdisjoint((x.dtype, self.dtype))
        expect(fits, f"cannot read {x.dtype} as {self.dtype}")
        return TensorType(self.dtype, x.shape)

    def reference(self, x: Array) -> Array:
        return x.view(self.dtype)
