"""Pointers, variables, and the lanes of a vector that take part in an access."""

from __future__ import annotations

from dataclasses import dataclass, replace

from planish.backends.cpu.language.assembly import Body
from planish.backends.cpu.language.values import (
    Int,
    Number,
    Val,
    constant,
    from_lanes,
    select,
    smaller,
    type_suffix,
    type_text,
    vector,
)
from planish.ir.types import BOOL, F32, F64, I32, I64, U8, DType

# Up to this stride, it pays to move whole vectors and shuffle their lanes.
NEAR_STRIDE = 4


@dataclass(frozen=True)
class Lanes:
    """`width` neighbouring indices from `start`. In a loop's tail only the first `count` of them exist."""

    start: Int
    width: int
    count: Int | None = None

    def mask(self, body: Body) -> Val:
        if self.count is None:
            return constant(body, True, BOOL, self.width)
        return vector(body, range(self.width), I32) < (
            self.count.to(I32) if isinstance(self.count, Val) else self.count
        )

    def steps(self, body: Body) -> Val:
        """0, 1, 2, ..., where lanes that do not exist repeat the last one that does."""
        steps = vector(body, range(self.width), I64)
        return steps if self.count is None else smaller(steps, self.count - 1)

    def where(self, value: Val, otherwise: Number) -> Val:
        """The value, with `otherwise` in the lanes that do not exist."""
        result: Val = value if self.count is None else select(self.mask(value.body), value, otherwise)
        return result


@dataclass(frozen=True)
class Pointer:
    """`p + n` counts in elements. `p[i]` is a scalar and `p[lanes]` a vector, whose missing lanes read as zero."""

    body: Body
    ref: str
    dtype: DType
    read_only: bool = False  # promises that nothing writes there while this function runs

    def __add__(self, offset: Int) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        index = offset if isinstance(offset, Val) else f"i64 {offset}"
        return replace(self, ref=self.body.compute(f"getelementptr {type_text(self._stored)}, {self}, {index}"))

    def __getitem__(self, where: Int | Lanes) -> Val:
        lanes = where if isinstance(where, Lanes) else Lanes(where, 1)
        at, kind = self + lanes.start, type_text(self._stored, lanes.width)
        if lanes.count is None:
            hint = ", !invariant.load !0" * self.read_only
            ref = self.body.compute(f"load {kind}, {at}, align {self.dtype.itemsize}{hint}")
        else:
            name = f"llvm.masked.load.{type_suffix(self._stored, lanes.width)}.p0"
            ref = self.body.call(name, kind, str(at), str(lanes.mask(self.body)), f"{kind} zeroinitializer")
        return Val(self.body, ref, self._stored, lanes.width).to(self.dtype)

    def __setitem__(self, where: Int | Lanes, number: Number) -> None:
        lanes = where if isinstance(where, Lanes) else Lanes(where, 1)
        at, value = self + lanes.start, self._prepared(number, lanes.width)
        if lanes.count is None:
            self.body.do(f"store {value}, {at}, align {self.dtype.itemsize}")
        else:
            name = f"llvm.masked.store.{type_suffix(self._stored, lanes.width)}.p0"
            self.body.call(name, "void", str(value), str(at), str(self._mask_to_store(lanes)))

    def _mask_to_store(self, lanes: Lanes) -> Val:
        """On AVX-512, LLVM 22 stores a narrowed integer at its old width if it can see that the mask has one lane.

        That may be the mask of one register of a wider vector, so no count is shown to it.
        """
        assert lanes.count is not None
        if self.dtype not in (F32, F64) and "avx512f" in self.body.module.features:
            count = lanes.count if isinstance(lanes.count, Val) else constant(self.body, lanes.count, I64)
            lanes = replace(lanes, count=count.derived(f'call {count.type} asm "", "=r,0"({count})'))
        return lanes.mask(self.body)

    def __str__(self) -> str:
        return f"ptr {self.ref}"

    def gather(self, offsets: Val) -> Val:
        """Every offset must be valid. Scalar loads are no slower than gather instructions on most processors."""
        return from_lanes([self[offsets.lane(lane)] for lane in range(offsets.width)])

    def strided(self, stride: Int, lanes: Lanes) -> Val:
        """Elements `stride` apart, from this one on."""
        width = lanes.width
        if isinstance(stride, int) and 0 < abs(stride) <= min(NEAR_STRIDE, width // 2) and lanes.count is None:
            # Whole vectors cover them, of which the last ends with the last element.
            places = [lane * stride for lane in range(width)]
            starts = [min(start, max(places) + 1 - width) for start in range(min(places), max(places) + 1, width)]
            result = self[Lanes(starts[0], width)].shuffle([min(at - starts[0], width - 1) for at in places])
            for start in starts[1:]:
                picks = [width + at - start if 0 <= at - start < width else lane for lane, at in enumerate(places)]
                result = result.shuffle(picks, self[Lanes(start, width)])
            return result
        steps = range(width) if lanes.count is None else [smaller(i, lanes.count - 1) for i in range(width)]
        return from_lanes([self[step * stride] for step in steps])

    def store_strided(self, stride: Int, value: Val, lanes: Lanes) -> None:
        width, has_masks = lanes.width, self.dtype in (F32, F64) and "avx512f" in self.body.module.features
        if not (isinstance(stride, int) and 0 < stride <= NEAR_STRIDE and lanes.count is None and has_masks):
            self.scatter(lanes.steps(self.body) * stride, value, lanes)
            return
        for start in range(0, stride * width, width):
            places = range(start, start + width)
            spread = self._prepared(value, width).shuffle([at // stride for at in places])
            mask = vector(self.body, [at % stride == 0 for at in places], BOOL)
            self.body.call(
                f"llvm.masked.store.{type_suffix(self.dtype, width)}.p0",
                "void",
                str(spread),
                str(self + start),
                str(mask),
            )

    def store_chosen(self, value: Val, flags: Val, is_half: bool = False) -> None:
        """Store the flagged lanes side by side. What follows them is overwritten, up to a whole vector."""
        # Not by LLVM's own compress: where 22 splits that, it stores a half as if it were aligned.
        if "avx512vl" not in self.body.module.features:
            at: Int = 0
            for lane in range(value.width):
                self[at] = value.lane(lane)
                at = at + flags.lane(lane).to(I64)
        elif value.dtype.itemsize == 8 and value.width > 2 and not is_half:  # they may take two registers
            low, high = range(value.width // 2), range(value.width // 2, value.width)
            self.store_chosen(value.shuffle(low), flags.shuffle(low), True)
            (self + flags.shuffle(low).count()).store_chosen(value.shuffle(high), flags.shuffle(high), True)
        else:
            self[Lanes(0, value.width)] = value.intrinsic("x86.avx512.mask.compress", value, flags)

    def scatter(self, offsets: Val, number: Number, lanes: Lanes) -> None:
        value, kind = self._prepared(number, lanes.width), f"<{lanes.width} x ptr>"
        places = self.body.compute(f"getelementptr {type_text(self._stored)}, {self}, {offsets}")
        name = f"llvm.masked.scatter.{type_suffix(self._stored, lanes.width)}.v{lanes.width}p0"
        self.body.call(name, "void", str(value), f"{kind} {places}", str(lanes.mask(self.body)))

    def prefetch(self, near: bool = False) -> None:
        """Into the second-level cache, or if `near` the first. Any address will do, valid or not."""
        self.body.call("llvm.prefetch.p0", "void", str(self), "i32 0", f"i32 {2 + near}", "i32 1")

    @property
    def address(self) -> Val:
        return Val(self.body, self.body.compute(f"ptrtoint {self} to i64"), I64)

    @staticmethod
    def at(address: Val, dtype: DType, read_only: bool = False) -> Pointer:
        return Pointer(address.body, address.body.compute(f"inttoptr {address} to ptr"), dtype, read_only)

    def viewed_as(self, dtype: DType) -> Pointer:
        return replace(self, dtype=dtype)

    # Atomic accesses, all sequentially consistent.

    def atomic_load(self) -> Val:
        return Val(self.body, self.body.compute(f"load atomic i64, {self} seq_cst, align 8"), I64)

    def exchange(self, new: Int) -> Val:
        return Val(self.body, self.body.compute(f"atomicrmw xchg {self}, {self._prepared(new, 1)} seq_cst"), I64)

    def atomic_add(self, amount: Int) -> Val:
        return Val(self.body, self.body.compute(f"atomicrmw add {self}, {self._prepared(amount, 1)} seq_cst"), I64)

    def compare_exchange(self, old: Int, new: Int) -> Val:
        """Whether it held `old`, and so now holds `new`."""
        pair = self.body.compute(f"cmpxchg {self}, {self._prepared(old, 1)}, {self._prepared(new, 1)} seq_cst seq_cst")
        return Val(self.body, self.body.compute(f"extractvalue {{i64, i1}} {pair}, 1"), BOOL)

    @property
    def _stored(self) -> DType:
        return U8 if self.dtype == BOOL else self.dtype

    def _prepared(self, number: Number, width: int) -> Val:
        value = number if isinstance(number, Val) else constant(self.body, number, self.dtype)
        assert value.dtype == self.dtype, f"storing {value.dtype} as {self.dtype}"
        return value.to(self._stored).spread(width)


class Variable:
    """A value that changes across loop rounds and branches."""

    def __init__(self, first: Val) -> None:
        self._like = first
        with first.body.in_prologue():
            self._slot = first.body.compute(f"alloca {first.type}")
        self.value = first

    @property
    def value(self) -> Val:
        return self._like.derived(f"load {self._like.type}, ptr {self._slot}")

    @value.setter
    def value(self, new: Number) -> None:
        like = self._like
        value = new.spread(like.width) if isinstance(new, Val) else constant(like.body, new, like.dtype, like.width)
        assert value.dtype == like.dtype
        like.body.do(f"store {value}, ptr {self._slot}")
