"""Scalars and vectors in generated code. Operators emit instructions; Python numbers mix in freely."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias, overload

import numpy as np

from planish.backends.cpu.language.assembly import Body
from planish.ir.types import BOOL, F32, F64, I32, I64, DType

Number: TypeAlias = "Val | float"
Int: TypeAlias = "Val | int"


@cache
def type_text(dtype: DType, width: int = 1) -> str:
    """16-bit floats are carried as their bits: LLVM would convert them through functions that no process has."""
    scalar = {F32: "float", F64: "double", BOOL: "i1"}.get(dtype) or f"i{dtype.itemsize * 8}"
    return scalar if width == 1 else f"<{width} x {scalar}>"


def type_suffix(dtype: DType, width: int) -> str:
    scalar = {"float": "f32", "double": "f64"}.get(type_text(dtype), type_text(dtype))
    return scalar if width == 1 else f"v{width}{scalar}"


def _scalar_text(value: float, dtype: DType) -> str:
    if dtype in (F32, F64):
        return "0x" + struct.pack(">d", float(dtype.type(value))).hex()
    return str(int(value)) if dtype != BOOL else str(bool(value)).lower()


def constant(body: Body, value: float, dtype: DType, width: int = 1) -> Val:
    text = _scalar_text(value, dtype)
    return Val(body, text if width == 1 else f"splat ({type_text(dtype)} {text})", dtype, width)


def vector(body: Body, values: Sequence[float], dtype: DType) -> Val:
    if len(values) == 1:
        return constant(body, values[0], dtype)
    items = ", ".join(f"{type_text(dtype)} {_scalar_text(value, dtype)}" for value in values)
    return Val(body, f"<{items}>", dtype, len(values))


def _binary(floating: str, signed: str, unsigned: str = "", swapped: bool = False) -> Callable[[Val, Number], Val]:
    def method(self: Val, other: Number) -> Val:
        a, b = alike(*((other, self) if swapped else (self, other)))
        name = floating if a.is_float else signed if a.is_signed else unsigned or signed
        return a.derived(f"{name} {a}, {b.ref}", BOOL if "cmp" in name else a.dtype)

    return method


@dataclass(frozen=True, eq=False)
class Val:
    """Integer `//` and `%` round toward zero, and the divisor must not be 0. `==` is not overloaded: see `equals`."""

    body: Body
    ref: str
    dtype: DType
    width: int = 1

    __array_ufunc__ = None

    __add__ = __radd__ = _binary("fadd", "add")
    __mul__ = __rmul__ = _binary("fmul", "mul")
    __sub__, __rsub__ = _binary("fsub", "sub"), _binary("fsub", "sub", swapped=True)
    __truediv__, __rtruediv__ = _binary("fdiv", ""), _binary("fdiv", "", swapped=True)
    __floordiv__, __rfloordiv__ = _binary("", "sdiv", "udiv"), _binary("", "sdiv", "udiv", swapped=True)
    __mod__, __rmod__ = _binary("", "srem", "urem"), _binary("", "srem", "urem", swapped=True)
    __and__ = __rand__ = _binary("", "and")
    __or__ = __ror__ = _binary("", "or")
    __xor__ = _binary("", "xor")
    __lshift__, __rshift__ = _binary("", "shl"), _binary("", "ashr", "lshr")
    __lt__, __le__ = _binary("fcmp olt", "icmp slt", "icmp ult"), _binary("fcmp ole", "icmp sle", "icmp ule")
    __gt__, __ge__ = _binary("fcmp ogt", "icmp sgt", "icmp ugt"), _binary("fcmp oge", "icmp sge", "icmp uge")
    equals, differs = _binary("fcmp oeq", "icmp eq"), _binary("fcmp une", "icmp ne")

    def __neg__(self) -> Val:
        return self.derived(f"fneg {self}") if self.is_float else 0 - self

    def __invert__(self) -> Val:
        return self ^ -1

    def __abs__(self) -> Val:
        return self.intrinsic("fabs") if self.is_float else select(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("this is known only when the kernel runs: use `when` or `select`")

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    @property
    def type(self) -> str:
        return type_text(self.dtype, self.width)

    @property
    def is_float(self) -> bool:
        return self.dtype in (F32, F64)

    @property
    def is_signed(self) -> bool:
        return self.dtype.kind == "i"

    def derived(self, instruction: str, dtype: DType | None = None, width: int | None = None) -> Val:
        return Val(
            self.body, self.body.compute(instruction), self.dtype if dtype is None else dtype, width or self.width
        )

    def like(self, number: float) -> Val:
        return constant(self.body, number, self.dtype, self.width)

    def intrinsic(self, name: str, *others: Val) -> Val:
        full_name = f"llvm.{name}.{type_suffix(self.dtype, self.width)}"
        return Val(self.body, self.body.call(full_name, self.type, *map(str, (self, *others))), self.dtype, self.width)

    def to(self, dtype: DType) -> Val:
        """Convert as the Cast operator does. 16-bit floats are in `halves`."""
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self.differs(0)
        to_float, wanted = dtype in (F32, F64), type_text(dtype, self.width)
        if self.is_float and not to_float:
            # LLVM's own conversion would saturate a lane at a time.
            limits, via = np.iinfo(dtype), I32 if dtype.itemsize < 4 else dtype
            top = int(np.nextafter(self.dtype.type(limits.max + 1), self.dtype.type(0)))
            inside = select(self.differs(self), 0, clamp(self, limits.min, top))
            whole: Val = inside.derived(
                f"fpto{'s' if via.kind == 'i' else 'u'}i {inside} to {type_text(via, self.width)}", via
            )
            return (whole if top == limits.max else select(self > top, limits.max, whole)).to(dtype)
        if wanted == self.type:
            return self.bits_as(dtype)
        grows = dtype.itemsize >= self.dtype.itemsize
        if self.is_float:
            name = "fpext" if grows else "fptrunc"
        elif to_float:
            name = "sitofp" if self.is_signed else "uitofp"
        else:
            name = "trunc" if not grows else "sext" if self.is_signed else "zext"
        return self.derived(f"{name} {self} to {wanted}", dtype)

    def bits_as(self, dtype: DType) -> Val:
        """A type of another size makes more lanes, or fewer."""
        width = self.width * self.dtype.itemsize // dtype.itemsize
        return self.derived(f"bitcast {self} to {type_text(dtype, width)}", dtype, width)

    def spread(self, width: int) -> Val:
        """A scalar in every lane."""
        if self.width == width:
            return self
        assert self.width == 1
        single = type_text(self.dtype, width)
        first = self.derived(f"insertelement {single} poison, {self}, i32 0", width=width)
        return first.shuffle([0] * width)

    def lane(self, index: int) -> Val:
        return self if self.width == 1 else self.derived(f"extractelement {self}, i32 {index}", width=1)

    def shuffle(self, lanes: Sequence[int], other: Val | None = None) -> Val:
        """Lanes from `width` on are those of `other`."""
        if len(lanes) == 1:
            return self.lane(lanes[0])
        second = self if other is None else other
        return self.derived(f"shufflevector {self}, {second}, {vector(self.body, lanes, I32)}", width=len(lanes))

    def any(self) -> Val:
        """Whether one of the flags is set."""
        return self if self.width == 1 else self._packed().differs(0)

    def count(self) -> Val:
        """How many of the flags are set."""
        return self._packed().intrinsic("ctpop")

    def _packed(self) -> Val:
        bits = self.body.compute(f"bitcast {self} to i{self.width}")
        return Val(self.body, bits if self.width == 64 else self.body.compute(f"zext i{self.width} {bits} to i64"), I64)

    def fold(self, combine: Callable[[Val, Val], Val]) -> Val:
        """Combine the lanes into a scalar, pairwise."""
        half = self.width // 2
        if not half:
            return self
        folded = combine(self.shuffle(range(half)), self.shuffle(range(half, 2 * half))).fold(combine)
        return combine(folded, self.lane(2 * half)) if self.width % 2 else folded


def from_lanes(scalars: Sequence[Val]) -> Val:
    first = scalars[0]
    if len(scalars) == 1:
        return first
    result = Val(first.body, "poison", first.dtype, len(scalars))
    for lane, scalar in enumerate(scalars):
        result = result.derived(f"insertelement {result}, {scalar}, i32 {lane}")
    return result


def joined(vectors: Sequence[Val]) -> Val:
    """Equal vectors end to end, and then zeros until their number is a power of two."""
    parts = [*vectors, *[vectors[0].like(0)] * ((1 << (len(vectors) - 1).bit_length()) - len(vectors))]
    while len(parts) > 1:
        parts = [a.shuffle(range(2 * a.width), b) for a, b in zip(parts[::2], parts[1::2])]
    return parts[0]


def lane_sums(vectors: Sequence[Val], width: int) -> Val:
    """A vector of `width` lanes, a power of two, of which lane i is the sum of vector i's. The rest are zero."""
    sums = joined([*vectors, *[vectors[0].like(0)] * (width - len(vectors))])
    while sums.width > width:
        sums = sums.shuffle(range(0, sums.width, 2)) + sums.shuffle(range(1, sums.width, 2))
    return sums


def alike(*operands: Number) -> list[Val]:
    """Give numbers the type of the values beside them, and scalars the width of the vectors."""
    values = [x for x in operands if isinstance(x, Val)]
    first, width = values[0], max(x.width for x in values)
    assert all(x.dtype == first.dtype for x in values), f"mixed types: {[x.dtype for x in values]}"
    return [x.spread(width) if isinstance(x, Val) else constant(first.body, x, first.dtype, width) for x in operands]


def select(condition: Val | bool, if_true: Number, if_false: Number) -> Any:
    """A Val, unless the condition is known already. Two plain numbers make an integer."""
    if not isinstance(condition, Val):
        return if_true if condition else if_false
    if not isinstance(if_true, Val) and not isinstance(if_false, Val):
        if_true = constant(condition.body, if_true, I64)
    a, b = (x.spread(max(x.width, condition.width)) for x in alike(if_true, if_false))
    return a.derived(f"select {condition}, {a}, {b}")


@overload
def smaller(a: Val, b: Number) -> Val: ...
@overload
def smaller(a: Int, b: Int) -> Int: ...
def smaller(a: Number, b: Number) -> Any:
    """One instruction, which gives `a` if either is NaN."""
    return select(b < a, b, a)


@overload
def larger(a: Val, b: Number) -> Val: ...
@overload
def larger(a: Int, b: Int) -> Int: ...
def larger(a: Number, b: Number) -> Any:
    """One instruction, which gives `a` if either is NaN."""
    return select(b > a, b, a)


@overload
def clamp(x: Val, low: Number, high: Number) -> Val: ...
@overload
def clamp(x: Int, low: Int, high: Int) -> Int: ...
def clamp(x: Any, low: Any, high: Any) -> Any:
    """A NaN goes through."""
    return smaller(larger(x, low), high)


def ceil_div(a: Int, b: Int) -> Int:
    return (a + (b - 1)) // b


def round_up(a: Int, multiple: int) -> Int:
    return ceil_div(a, multiple) * multiple


def fma(a: Number, b: Number, c: Number) -> Val:
    """a * b + c, in one instruction where the target has one."""
    x, y, z = alike(a, b, c)
    return x.intrinsic("fmuladd", y, z) if x.is_float else x * y + z


def from_bits(body: Body, bits: bytes, dtype: DType) -> Val:
    if dtype == BOOL:
        return constant(body, any(bits), BOOL)
    integer = np.dtype(f"int{dtype.itemsize * 8}")
    return constant(body, np.frombuffer(bits, integer).item(), integer).bits_as(dtype)


def c_function(name: str, *operands: Val) -> Val:
    """A function of the C maths library, called once per lane."""
    first = operands[0]
    name, kind = name + "f" * (first.dtype == F32), type_text(first.dtype)
    lanes = [[str(x.lane(lane)) for x in operands] for lane in range(first.width)]
    return from_lanes([Val(first.body, first.body.call(name, kind, *arguments), first.dtype) for arguments in lanes])
