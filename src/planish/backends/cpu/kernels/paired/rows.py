"""The left operand of a paired product: a copy of a block, and what each row's sums must be corrected by.

Depths are counted in words here, of which a word is a float32 or two int16.
"""

from collections.abc import Iterator
from typing import Any

from planish.backends.cpu.kernels.paired.tile import GROUP, TRIPLES, PairedTile
from planish.backends.cpu.kernels.rows import Block, Rows
from planish.backends.cpu.language import Int, Kernel, Lanes, Pointer, Val, fma, larger, round_up, select, smaller
from planish.backends.cpu.language.values import lane_sums
from planish.ir.tensors import Tensor
from planish.ir.types import BOOL, F32, I16, I32, I64, U16
from planish.ops import WindowAxis

# A float32 row whose squares add up to less or more than this, or to NaN, gets a plain product.
_LEAST_SQUARES, _MOST_SQUARES = 2.0**-100, 2.0**100
# So does one in which fewer elements than this outweigh the rest: a one-hot row, or one with a raw timestamp in it.
_FEWEST_LOUD = 6
# A huge row is first made smaller by so many bits, since the weights have been enlarged.
_HEADROOM = 40
# No tile has more rows.
_JUDGED = 8
# A block has at least so many strips, unless its copy would take more than so many words.
_LEAST_STRIPS, _MOST_WORDS = 6, 1 << 19


class _PairedRows(Rows):
    """`of_columns` has each column's w0 w1."""

    tile: PairedTile

    def __init__(
        self, k: Kernel, tile: PairedTile, left: Tensor, window: tuple[WindowAxis, ...], of_columns: Pointer
    ) -> None:
        super().__init__(k, tile, left, window)
        self.taps, self.depth = 1, self.places * self.channels
        self.of_columns, self.words = of_columns, self.depth // tile.dot.group
        self.strip_size = round_up(self.words, GROUP) * tile.rows

    def block_strips(self, wanted: Int) -> Int:
        return smaller(larger(wanted, _LEAST_STRIPS), larger(_MOST_WORDS // self.strip_size, 1))

    def reserve(self, strips: Int) -> None:
        super().reserve(strips)
        k, tile = self.k, self.tile
        self.copy, self.starts = k.scratch(tile.dtype, strips * self.strip_size), k.scratch(I64, strips + tile.rows)
        # For each row: its x0 x1, and 1 or 0 for whether it is fit to be paired.
        self.crossed, self.fit = (k.scratch(tile.dtype, strips * tile.rows) for _ in range(2))
        self.has_unfit = k.scratch(BOOL, 1)

    def load(self, block: Block, row_shape: list[Int]) -> None:
        super().load(block, row_shape)
        self.has_unfit[0] = False
        for strip in self.k.loop(block.last_strip, block.first_strip):
            copy = self.copy + (strip - block.first_strip) * self.strip_size
            self.starts[strip - block.first_strip] = copy.address
            self.copy_strip(copy, block.start(strip), block.start(strip + 1))

    def copy_strip(self, copy: Pointer, top: Int, bottom: Int) -> None:
        raise NotImplementedError

    def vectors(self, row: Int, width: int) -> Iterator[tuple[Lanes, Val]]:
        """The words of a row, with their place in the depth."""
        words = self.channels // self.tile.dot.group
        for tap in self.k.loop(self.places):
            source = self.at(tap, row).viewed_as(self.tile.dtype)
            for lanes in self.k.vectors(words, width):
                yield Lanes(tap * words + lanes.start, width, lanes.count), source[lanes]

    def place(self, row: Int, start: Int) -> Lanes:
        """Where a group of a row lies in its strip."""
        return Lanes(start * self.tile.rows + row * GROUP, GROUP)

    def cross(self, total: Val, x: Val, lanes: Lanes) -> Val:
        """Add x0 x1 of whole groups."""
        partners = [i + 1 if i % GROUP in range(0, 3 * TRIPLES, 3) else x.width for i in range(x.width)]
        return self.tile.multiply_add(total, x, x.shuffle(partners, x.like(0))) if lanes.count is None else total

    def note(self, rows: Lanes, is_fit: Val, crossed: Val) -> None:
        self.fit[rows], self.crossed[rows] = is_fit.to(self.tile.dtype), select(is_fit, crossed, 0)
        self.has_unfit[0] = self.has_unfit[0] | rows.where(~is_fit, False).any()

    def strip(self, block: Block, strip: Int, depth_start: Int) -> dict[str, Any]:
        return {"table": self.starts + (strip - block.first_strip), "left_offset": depth_start * self.tile.rows}

    def mend(self, sums: Pointer, block: Block, strip: Int, panel: Pointer) -> None:
        k, tile, top = self.k, self.tile, block.start(strip)
        copy = self.copy + (strip - block.first_strip) * self.strip_size
        with k.when(self.has_unfit[0]):
            for row in k.loop(block.start(strip + 1) - top):
                with k.when(self.fit[top + row].equals(0)):
                    k.call(tile.plain_row(k.library), copy + row * GROUP, panel, sums + row * tile.width, self.words)

    def product(self, sums: Val, row: Int, columns: Lanes) -> Val:
        return sums - fma(self.of_columns[Lanes(columns.start, columns.width)], self.fit[row], self.crossed[row])


class FloatRows(_PairedRows):
    """Each row is scaled to the size of the weights."""

    def __init__(
        self, k: Kernel, tile: PairedTile, left: Tensor, window: tuple[WindowAxis, ...], *further: Pointer
    ) -> None:
        # The inverses of the columns' and the depths' factors, and of the sum of the squares in a row of that size.
        of_columns, self.column_scales, self.depths, self.per_squares = further
        super().__init__(k, tile, left, window, of_columns)

    def reserve(self, strips: Int) -> None:
        super().reserve(strips)
        self.measures = self.k.scratch(F32, 3 * _JUDGED * GROUP)
        # What each row is multiplied by, and what its sums are.
        self.scales, self.sizes = (self.k.scratch(F32, strips * self.tile.rows) for _ in range(2))

    def vectors(self, row: Int, width: int) -> Iterator[tuple[Lanes, Val]]:
        return ((lanes, x * self.depths[lanes]) for lanes, x in super().vectors(row, width))

    def copy_strip(self, copy: Pointer, top: Int, bottom: Int) -> None:
        for row in self.k.loop(bottom, top):
            self.measure(row, self.measures + (row - top) * GROUP)
        self.judge(top, bottom - top)
        for row in self.k.loop(bottom, top):
            scale = self.scales[row]
            for lanes, x in self.vectors(row, GROUP):
                copy[self.place(row - top, lanes.start)] = x * scale

    def measure(self, row: Int, place: Pointer) -> None:
        """Sum a row's magnitudes, its squares and its x0 x1, each as far as one vector."""
        k, width = self.k, 2 * GROUP if self.channels % (2 * GROUP) == 0 else GROUP
        sizes, squares, crossed = totals = [k.variable(0, F32, width) for _ in range(3)]
        for lanes, x in self.vectors(row, width):
            sizes.value, squares.value = sizes.value + abs(x), fma(x, x, squares.value)
            crossed.value = self.cross(crossed.value, x, lanes)
        for number, total in enumerate(totals):
            first, *rest = (total.value.shuffle(range(at, at + GROUP)) for at in range(0, width, GROUP))
            place[Lanes(number * _JUDGED * GROUP, GROUP)] = sum(rest, first)

    def judge(self, top: Int, rows: Int) -> None:
        """Find the scales of a strip's rows, a row in each lane."""
        size, squares, crossed = (
            lane_sums(
                [self.measures[Lanes((number * _JUDGED + row) * GROUP, GROUP)] for row in range(_JUDGED)], _JUDGED
            )
            for number in range(3)
        )
        is_ordinary = (squares > _LEAST_SQUARES) & (squares < _MOST_SQUARES) & (size * size >= squares * _FEWEST_LOUD)
        # The power of two that is nearest to the root of the mean square has half of its exponent.
        nearest = ((squares * self.per_squares[0]).bits_as(I32) + (128 << 23)) >> 24 & 0xFF
        exponent = select(is_ordinary, nearest, (squares >= _MOST_SQUARES).to(I32) * _HEADROOM + 127)
        scale, lanes = ((254 - exponent) << 23).bits_as(F32), Lanes(top, _JUDGED, rows)
        self.scales[lanes], self.sizes[lanes] = scale, select(size.equals(0), 0, (exponent << 23).bits_as(F32))
        self.note(lanes, is_ordinary | size.equals(0), crossed * scale * scale)

    def product(self, sums: Val, row: Int, columns: Lanes) -> Val:
        """Adding 0 makes a positive zero of a negative one, as a plain sum does."""
        scales = self.column_scales[Lanes(columns.start, columns.width)]
        return fma(super().product(sums, row, columns) * scales, self.sizes[row], 0)


class ShortRows(_PairedRows):
    """Pairing int16 is exact, also where the sums wrap around, if no x + w does."""

    def __init__(
        self, k: Kernel, tile: PairedTile, left: Tensor, window: tuple[WindowAxis, ...], *further: Pointer
    ) -> None:
        of_columns, self.room = further  # the greatest magnitude that the weights leave for x
        super().__init__(k, tile, left, window, of_columns)

    def copy_strip(self, copy: Pointer, top: Int, bottom: Int) -> None:
        k = self.k
        for row in k.loop(bottom, top):
            peak, crossed = k.variable(0, U16, 2 * GROUP), k.variable(0, I32, GROUP)
            for lanes, x in self.vectors(row, GROUP):
                copy[self.place(row - top, lanes.start)] = x
                peak.value = larger(peak.value, abs(x.bits_as(I16)).bits_as(U16))
                crossed.value = self.cross(crossed.value, x, lanes)
            self.note(Lanes(row, 1), peak.value.fold(larger).to(I32) <= self.room[0], crossed.value.fold(Val.__add__))
