"""The numbers of the public kernel language. They mix as in NumPy, and misuse is refused before LLVM sees it."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from planish.backends.cpu import language
from planish.backends.cpu.elementwise import apply
from planish.backends.cpu.language import Int, Lanes, Val, select
from planish.errors import PluginError
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.types import BOOL, F32, F64, I64, DType

Number: TypeAlias = "Value | float"

_BREADTH = {"b": 0, "i": 1, "u": 1, "f": 2}


class Trace:
    """The state of one kernel while its function runs."""

    def __init__(self, code: language.Kernel) -> None:
        self.code = code
        self.blocks: list[object] = [object()]  # the loops and branches that are open, outermost first
        self.rounds: Dim = 1  # how often the present place is reached for each item of parallel work
        self.accesses: Dim = 0  # of memory, for each item
        self.parallel_block: object | None = None
        self.writes_serially = False
        self.written: set[int] = set()  # by the number of the output

    def size(self, dim: Dim) -> Value | int:
        if isinstance(dim, int):
            return dim
        return Value(self, self.code.value(self.code.dim(dim)), Facts(dim=dim), self.blocks[0])

    def require_open(self, block: object) -> None:
        if block not in self.blocks:
            raise PluginError(
                "a value is used after the end of the loop round or the k.when that computed it.",
                hint="Carry it in a k.variable or a k.accumulator that is made before.",
            )

    def require_private(self, block: object) -> None:
        """For changing something that was made in that block."""
        self.require_open(block)
        if self.parallel_block in self.blocks[self.blocks.index(block) + 1 :]:
            raise PluginError(
                "a variable or accumulator from outside k.parallel is changed inside it, by all threads at once.",
                hint="Make it inside, or use k.loop.",
            )

    def integer(self, number: Any, what: str) -> Value | int:
        """An index or a count, which is the same in all lanes."""
        number = plain(number)
        if kind_of(number) not in "iu" or (isinstance(number, Value) and number.facts.lanes):
            raise PluginError(f"{what} must be one integer, not {number!r}.")
        return as_index(number) if isinstance(number, Value) else int(number)


@dataclass(frozen=True)
class Facts:
    """What is known of a value while the kernel is generated."""

    lanes: Lanes | None = None  # for a vector, those of the loop that it comes from
    first: Value | int | None = None  # for a vector of neighbouring indices
    dim: Dim | None = None  # for a size
    below: Dim | None = None  # for an index that is never negative, and less than this
    pliant: bool = False  # a float made of integers and literals, which takes the type of the float beside it


def plain(number: Any) -> Any:
    number = number.item() if isinstance(number, np.generic | np.ndarray) and number.ndim == 0 else number
    if not isinstance(number, Value | int | float):
        raise PluginError(f"a kernel computes with numbers, not with {number!r}.")
    return number


def kind_of(number: Number) -> str:
    if isinstance(number, Value):
        return number.dtype.kind
    return "b" if isinstance(number, bool) else "i" if isinstance(number, int) else "f"


def code_of(number: Value | int) -> Int:
    return number.val if isinstance(number, Value) else number


def dim_of(number: Number) -> Dim | None:
    return number.facts.dim if isinstance(number, Value) else number if type(number) is int else None


def as_index(value: Value) -> Value:
    return value if value.dtype == I64 else Value(value.trace, value.val.to(I64), Facts(value.facts.lanes))


def converted(trace: Trace, number: Number, dtype: DType) -> Val:
    if isinstance(number, Value):
        return number.val.to(dtype)
    if dtype.kind in "iu" and not np.iinfo(dtype).min <= number <= np.iinfo(dtype).max:
        raise PluginError(f"{number} does not fit {dtype}.")
    with np.errstate(over="ignore"):
        return trace.code.value(number, dtype)


def assigned(trace: Trace, number: Any, dtype: DType, lanes: Lanes | None) -> Val:
    """For a place that holds that type, in those lanes."""
    number = plain(number)
    if _BREADTH[kind_of(number)] > _BREADTH[dtype.kind]:
        raise PluginError(f"{number!r} would lose something as {dtype}.", hint="Say k.cast if that is meant.")
    if isinstance(number, Value) and number.facts.lanes and number.facts.lanes is not lanes:
        raise PluginError(
            "a vector is put where there is room for one number, or for the lanes of another loop.",
            hint="A k.accumulator combines lanes, and k.variable(0.0, like=vector) holds them.",
        )
    return converted(trace, number, dtype)


def lanes_of(*numbers: Number) -> Lanes | None:
    found = {id(x.facts.lanes): x.facts.lanes for x in numbers if isinstance(x, Value) and x.facts.lanes}
    if len(found) > 1:
        raise PluginError("vectors from two loops are combined.", hint="Only one of nested loops can have vectors.")
    return next(iter(found.values()), None)


def common_type(numbers: list[Number], floating: bool = False) -> tuple[DType, bool]:
    """Also whether it is pliant."""
    values = [x for x in numbers if isinstance(x, Value)]
    if firm := [x.dtype for x in values if x.dtype.kind == "f" and not x.facts.pliant]:
        return F64 if F64 in firm else F32, False
    kinds = set(map(kind_of, numbers))
    if floating or "f" in kinds:
        return F64, True
    dtype = np.result_type(*(x.dtype for x in values), BOOL)
    return (BOOL if kinds == {"b"} else I64 if dtype.kind in "bf" else dtype), False


def compute(trace: Trace, emit: Callable[..., Val], *operands: Any, takes: str = "iuf") -> Value:
    """`takes` are the kinds of types that it works in. Others are widened to one of those if they can be."""
    numbers = list(map(plain, operands))
    dtype, pliant = common_type(numbers, floating=takes == "f")
    dtype = I64 if dtype == BOOL and "b" not in takes else dtype
    if dtype.kind not in takes:
        raise PluginError(f"this operator takes integers, not {' and '.join(map(repr, numbers))}.")
    lanes = lanes_of(*numbers)
    result = emit(*(converted(trace, x, dtype) for x in numbers))
    return Value(trace, result, Facts(lanes, pliant=pliant and result.is_float))


def _floor_divide(a: Val, b: Val) -> Val:
    quotient = apply("div", a, b)
    rounded_up = (quotient * b).differs(a) & (a < 0).differs(b < 0) & b.differs(0)
    return quotient - rounded_up.to(a.dtype)


def _remainder(a: Val, b: Val) -> Val:
    rest: Val = select(b.equals(0), 0, a - _floor_divide(a, b) * b)
    return rest


_ON_SIZES = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "min": dims.minimum, "max": dims.maximum}
_OWN: dict[str, Callable[[Val, Val], Val]] = {"floordiv": _floor_divide, "mod": _remainder, "ne": Val.differs}


def binary(trace: Trace, name: str, a: Any, b: Any, takes: str = "iuf") -> Any:
    """Sizes stay sizes, and neighbouring indices stay neighbours, wherever they can."""
    a, b = plain(a), plain(b)
    if (left := dim_of(a)) is not None and (right := dim_of(b)) is not None:
        if name in _ON_SIZES:
            return trace.size(_ON_SIZES[name](left, right))
        if name in ("floordiv", "mod") and dims.provably(right - 1):
            return trace.size(left // right if name == "floordiv" else left % right)
    result = compute(trace, _OWN.get(name, lambda x, y: apply(name, x, y)), a, b, takes=takes)
    for run, shift in {"add": [(a, b), (b, a)], "sub": [(a, b)]}.get(name, ()):
        if isinstance(run, Value) and run.facts.first is not None and result.dtype == I64 and not lanes_of(shift):
            result.facts = replace(result.facts, first=binary(trace, name, run.facts.first, shift))
    return result


def _operator(name: str, takes: str = "iuf", swapped: bool = False) -> Callable[[Value, Number], Any]:
    def method(self: Value, other: Number) -> Any:
        a, b = (other, self) if swapped else (self, other)
        return binary(self.trace, name, a, b, takes)

    return method


def _with_swapped(name: str, takes: str = "iuf") -> tuple[Callable[[Value, Number], Any], ...]:
    return _operator(name, takes), _operator(name, takes, swapped=True)


class Value:
    """A number, or a vector of them, that exists when the kernel runs. Of its attributes, only `dtype` is public."""

    __array_ufunc__ = None

    def __init__(self, trace: Trace, val: Val, facts: Facts, block: object | None = None) -> None:
        self.trace, self.facts, self.dtype = trace, facts, val.dtype
        self._val, self._block = val, block or trace.blocks[-1]

    @property
    def val(self) -> Val:
        self.trace.require_open(self._block)
        return self._val

    __add__, __radd__ = _with_swapped("add")
    __sub__, __rsub__ = _with_swapped("sub")
    __mul__, __rmul__ = _with_swapped("mul")
    __truediv__, __rtruediv__ = _with_swapped("div", "f")
    __floordiv__, __rfloordiv__ = _with_swapped("floordiv", "iu")
    __mod__, __rmod__ = _with_swapped("mod", "iu")
    __lshift__, __rlshift__ = _with_swapped("shl", "iu")
    __rshift__, __rrshift__ = _with_swapped("shr", "iu")
    __and__, __rand__ = _with_swapped("and", "biu")
    __or__, __ror__ = _with_swapped("or", "biu")
    __xor__, __rxor__ = _with_swapped("xor", "biu")
    __lt__, __gt__ = _with_swapped("lt")
    __le__, __ge__ = _with_swapped("le")
    __eq__, __ne__ = _operator("eq", "biuf"), _operator("ne", "biuf")  # type: ignore[assignment]
    __rpow__ = _operator("pow", swapped=True)

    def __pow__(self, exponent: Number) -> Any:
        return self * self if type(exponent) is int and exponent == 2 else binary(self.trace, "pow", self, exponent)

    def __neg__(self) -> Any:
        return compute(self.trace, operator.neg, self) if self.facts.dim is None else 0 - self

    def __abs__(self) -> Value:
        return compute(self.trace, abs, self)

    def __invert__(self) -> Value:
        return compute(self.trace, operator.invert, self, takes="biu")

    def __bool__(self) -> bool:
        raise PluginError(
            "a condition is known only when the kernel runs, so if, and, or, not, min and max cannot ask it.",
            hint="Use k.when, k.select, &, |, ~, k.minimum and k.maximum.",
        )

    def __index__(self) -> int:
        raise PluginError(
            "a number is known only when the kernel runs, so Python cannot have it.",
            hint="Use k.loop in place of range, and the functions of k in place of those of math.",
        )

    def __repr__(self) -> str:
        return f"<{self.dtype} {'vector' if self.facts.lanes else 'value'}>"


class Variable:
    """Its `value` can be read and set, and lasts across loop rounds and branches."""

    __slots__ = ("_block", "_dtype", "_lanes", "_slot", "_trace")

    def __init__(self, trace: Trace, first: Number, dtype: DType, lanes: Lanes | None) -> None:
        self._trace, self._block, self._dtype, self._lanes = trace, trace.blocks[-1], dtype, lanes
        self._slot = trace.code.variable(assigned(trace, first, dtype, lanes), width=lanes.width if lanes else 1)

    @property
    def value(self) -> Value:
        self._trace.require_open(self._block)
        return Value(self._trace, self._slot.value, Facts(self._lanes))

    @value.setter
    def value(self, number: Number) -> None:
        self._trace.require_private(self._block)
        self._slot.value = assigned(self._trace, number, self._dtype, self._lanes)

    def __repr__(self) -> str:
        return "a variable itself; say .value"


class Accumulator:
    """`add` takes in a number, or the lanes of a vector that exist. `value` is the one number that they make."""

    __slots__ = ("_block", "_combine", "_dtype", "_identity", "_single", "_trace", "_wide")

    def __init__(self, trace: Trace, combiner: str, identity: float, dtype: DType, width: int) -> None:
        self._trace, self._block, self._dtype, self._identity = trace, trace.blocks[-1], dtype, identity
        self._combine: Callable[[Val, Val], Val] = lambda a, b: apply(combiner, a, b)
        self._single, self._wide = (trace.code.variable(identity, dtype, lanes) for lanes in (1, width))

    def add(self, number: Number) -> None:
        self._trace.require_private(self._block)
        lanes = lanes_of(number)
        val, slot = assigned(self._trace, number, self._dtype, lanes), self._wide if lanes else self._single
        slot.value = self._combine(slot.value, lanes.where(val, self._identity) if lanes else val)

    @property
    def value(self) -> Value:
        self._trace.require_open(self._block)
        return Value(self._trace, self._combine(self._single.value, self._wide.value.fold(self._combine)), Facts())

    def __repr__(self) -> str:
        return "an accumulator itself; say .value"
