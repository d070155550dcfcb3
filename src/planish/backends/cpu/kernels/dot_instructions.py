"""The arithmetic of one step of the microkernel, for each pair of operand types."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from planish.backends.cpu.halves import widen
from planish.backends.cpu.kernels.registry import working_dtype
from planish.backends.cpu.language import Lanes, Pointer, Val, Variable, fma
from planish.backends.cpu.language.special import dot_bfloats, dot_pairs, dot_quads, dot_small_quads, dot_squares
from planish.backends.cpu.language.values import from_lanes
from planish.backends.cpu.targets import Target
from planish.ir.types import BF16, F16, F32, I8, I16, I32, INTEGERS, U8, U32, U64, Array, DType
from planish.ops.products import FastProducts

_FOR_WORDS: dict[DType, Callable[[Val, Val, Val], Val]] = {
    I16: dot_pairs,
    BF16: dot_bfloats,
    U8: dot_quads,
    I8: dot_quads,
}
# Shuffles that take the first or the second two lanes from another vector.
_OWN_HALF = [4, 5, 2, 3], [0, 1, 6, 7]


@dataclass(frozen=True)
class Dot:
    """The types in which the operands lie in memory. A step takes `group` neighbours along the depth at once."""

    left: DType
    right: DType
    sums: DType
    group: int = 1
    has_small_pairs: bool = False  # and so takes an instruction that other weights would saturate

    @staticmethod
    def plain(dtype: DType) -> "Dot":
        wide = I32 if dtype in INTEGERS and dtype.itemsize < 4 else working_dtype(dtype)
        return Dot(wide, wide, wide)

    @staticmethod
    def for_weights(target: Target, left: DType, weights: Array, depth_axis: int, sums: DType) -> "Dot":
        """For a constant right operand, which stays narrow. Without a dot product of bytes, they are widened."""
        right = weights.dtype
        if sums == I32:
            if right == I8 and left in (I8, U8) and "i8mm" in target.dots:
                return Dot(left, I8, I32, 8)
            quads = U8 if "vnni" in target.dots else I8 if "sdot" in target.dots else None
            if right == I8 and quads is not None and left == quads:
                return Dot(left, I8, I32, 4)
            if (left, right) == (U8, I8) and target.vector_bytes >= 32 and _has_small_pairs(weights, depth_axis):
                return Dot(U8, I8, I32, 4, has_small_pairs=True)
            return Dot(I16, right, I32, 2) if left in (I8, U8, I16) and right in (I8, U8, I16) else Dot.plain(I32)
        if sums == F32 and left == right == BF16 and _has_bfloats(target):
            return Dot(BF16, BF16, F32, 4 if "bfmmla" in target.dots else 2)
        return Dot(F32, right, F32) if sums == F32 and right in (F16, BF16, I8, U8, I16) else Dot.plain(sums)

    def step(self, sums: Sequence[Sequence[Variable]], rows: Sequence[Pointer], panel: Pointer, count: int) -> None:
        """`rows` and `panel` point at this step, which has `count` elements of each row: all of a group, or a tail."""
        if self.in_squares:
            return self._step_in_squares(sums, [self._word(row, count) for row in rows], panel)
        lanes = sums[0][0].value.width
        size = lanes * self.group
        stored = [panel[Lanes(v * size, size)] for v in range(len(sums[0]))]
        if self.reads_words:
            multiply = dot_small_quads if self.has_small_pairs else _FOR_WORDS[self.left]
            columns = [column.to(self.left) if self.left == I16 else column for column in stored]
            for row, totals in zip(rows, sums):
                factor = self._word(row, count).spread(lanes).bits_as(self.left)
                for column, total in zip(columns, totals):
                    total.value = multiply(total.value, factor, column)
            return
        columns = [widen(column).to(self.sums) for column in stored]
        for row, totals in zip(rows, sums):
            factor = row[0].spread(lanes)
            for column, total in zip(columns, totals):
                total.value = fma(factor, column, total.value)

    def _step_in_squares(self, sums: Sequence[Sequence[Variable]], words: Sequence[Val], panel: Pointer) -> None:
        """A last row with no partner is paired with itself, and so gets the same bits as it would with one."""
        pairs = [from_lanes([words[r], words[min(r + 1, len(words) - 1)]]) for r in range(0, len(words), 2)]
        size = 2 * self.group
        for v in range(len(sums[0])):
            for half in range(2):
                columns = panel[Lanes((2 * v + half) * size, size)]
                for r, pair in zip(range(0, len(words), 2), pairs):
                    total = sums[r + half * (has_partner := r + 1 < len(words))][v]
                    square = dot_squares(total.value, pair.bits_as(self.left), columns)
                    total.value = square if has_partner else total.value.shuffle(_OWN_HALF[half], square)

    def turn(self, sums: Sequence[Sequence[Variable]]) -> None:
        """Rearrange sums from rows to the form in which `step` keeps them, or back."""
        for upper, lower in zip(sums[::2], sums[1::2]) if self.in_squares else ():
            for a, b in zip(upper, lower):
                a.value, b.value = a.value.shuffle([0, 1, 4, 5], b.value), a.value.shuffle([2, 3, 6, 7], b.value)

    @property
    def in_squares(self) -> bool:
        """Whether a vector of sums holds two rows by two columns, as Arm's matrix instructions have it."""
        return self.reads_words and self.group * self.left.itemsize == 8

    @property
    def reads_words(self) -> bool:
        """Then a row's elements must be neighbours in memory."""
        return self.left in _FOR_WORDS

    def _word(self, row: Pointer, count: int) -> Val:
        """A tail is read a byte at a time, since what follows it may be no memory at all."""
        word = U64 if self.in_squares else U32
        if count == self.group:
            return row[Lanes(0, self.group)].bits_as(word)
        first, *others = (row.viewed_as(U8)[i].to(word) << 8 * i for i in range(count * self.left.itemsize))
        return sum(others, first)


def _has_small_pairs(weights: Array, axis: int) -> bool:
    """Whether no bytes can drive the products with two neighbours beyond 16 bits, as with weights of 7 bits."""
    rows = np.moveaxis(weights, axis, 0)
    pairs = rows[0 : len(rows) - 1 : 2].astype(I16) + rows[1::2]  # of opposite signs, neither alone is too large
    return bool(255 * int(np.abs(pairs).max(initial=0)) <= np.iinfo(I16).max)


def _has_bfloats(target: Target) -> bool:
    return "bf16" in target.dots or "bfmmla" in target.dots


def fast_products(target: Target) -> FastProducts:
    halves = (BF16,) if _has_bfloats(target) else ()
    if "sdot" in target.dots:
        return FastProducts(halves, I8, byte_rate=4)
    if target.has_tiles:  # a quarter of their peak, since nobody has timed them
        return FastProducts(halves, half_rate=4, short_rate=2, byte_rate=8)
    if "vnni" in target.dots:
        return FastProducts(halves, short_rate=2, byte_rate=4)
    # Bytes are widened to int16, whose products and sums take two instructions. With AVX-512 they share two ports.
    rate = 1 if target.vector_bytes == 64 else 1.6
    return FastProducts(halves, short_rate=rate * (target.processor.architecture == "x86_64"), byte_rate=rate)
