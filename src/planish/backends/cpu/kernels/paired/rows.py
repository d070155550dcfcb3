"""The left operand of a paired product: a copy of a block, with each row scaled to the size of the weights."""

from collections.abc import Iterator
from typing import Any

from planish.backends.cpu.kernels.microkernel import Tile
from planish.backends.cpu.kernels.paired.tile import GROUP, TRIPLES
from planish.backends.cpu.kernels.rows import Block, Rows
from planish.backends.cpu.language import Int, Kernel, Lanes, Pointer, Val, fma, larger, round_up, smaller
from planish.ir.tensors import Tensor
from planish.ir.types import BOOL, F32, I32, I64
from planish.ops import WindowAxis

# A row whose squares add up to less or more than this, or to NaN, gets a plain product.
_LEAST_SQUARES, _MOST_SQUARES = 2.0**-100, 2.0**100
# A block has at least so many strips, unless its copy would take more than so many bytes.
_LEAST_STRIPS, _MOST_BYTES = 6, 1 << 21


class PairedRows(Rows):
    """`depths` has the inverses of the depths' factors, and then that of the squares in a row of the weights' size.

    `columns` has a row with each column's w0 w1, and one with the inverse of its factor.
    """

    def __init__(
        self, k: Kernel, tile: Tile, left: Tensor, window: tuple[WindowAxis, ...], depths: Tensor, columns: Tensor
    ) -> None:
        super().__init__(k, tile, left, window)
        self.taps, self.depth = 1, self.places * self.channels
        self.depths, self.columns = self.k.start_of(depths), self.k.start_of(columns)
        self.column_count = self.k.dim(columns.shape[-1])
        self.strip_size = round_up(self.depth, GROUP) * self.tile.rows

    def block_strips(self, wanted: Int) -> Int:
        return smaller(larger(wanted, _LEAST_STRIPS), larger(_MOST_BYTES // (self.strip_size * F32.itemsize), 1))

    def reserve(self, strips: Int) -> None:
        super().reserve(strips)
        k = self.k
        self.copy, self.starts = k.scratch(F32, strips * self.strip_size), k.scratch(I64, strips + self.tile.rows)
        # For each row: what it is multiplied by, and what its sums are; its x0 x1; and 1 or 0 for whether it is paired.
        self.scales, self.sizes, self.crossed, self.paired = (k.scratch(F32, strips * self.tile.rows) for _ in range(4))
        self.has_unfit = k.scratch(BOOL, 1)

    def load(self, block: Block, row_shape: list[Int]) -> None:
        super().load(block, row_shape)
        k, self.has_unfit[0] = self.k, False
        for strip in k.loop(block.last_strip, block.first_strip):
            top, bottom, number = block.start(strip), block.start(strip + 1), strip - block.first_strip
            copy = self.copy + number * self.strip_size
            self.starts[number] = copy.address
            for row in k.loop(bottom, top):
                self.measure(row)
            for row in k.loop(bottom, top):
                scale = self.scales[row]
                for at, x, _ in self.groups(row, GROUP):
                    copy[Lanes(at * self.tile.rows + (row - top) * GROUP, GROUP)] = x * scale

    def groups(self, row: Int, width: int) -> Iterator[tuple[Int, Val, bool]]:
        """The place in the depth, the elements there times their depths' factors, and whether no lane is missing."""
        for tap in self.k.loop(self.places):
            source, start = self.at(tap, row), tap * self.channels
            for lanes in self.k.vectors(self.channels, width):
                yield start + lanes.start, source[lanes] * (self.depths + start)[lanes], lanes.count is None

    def measure(self, row: Int) -> None:
        k, width = self.k, 2 * GROUP if self.channels % (2 * GROUP) == 0 else GROUP
        squares, crossed = k.variable(0, F32, width), k.variable(0, F32, width)
        partners = [i + 1 if i % GROUP % 3 == 0 and i % GROUP < 3 * TRIPLES else width for i in range(width)]
        for _, x, is_whole in self.groups(row, width):
            squares.value = fma(x, x, squares.value)
            if is_whole:
                crossed.value = fma(x, x.shuffle(partners, x.like(0)), crossed.value)
        total = squares.value.fold(Val.__add__)
        # The power of two that is nearest to the root of the mean square: half of the exponent.
        exponent = ((total * self.depths[self.depth]).bits_as(I32) + (128 << 23)) >> 24 & 0xFF
        scale = ((254 - exponent) << 23).bits_as(F32)
        for is_fit in k.either((total > _LEAST_SQUARES) & (total < _MOST_SQUARES)):
            if is_fit:
                self.sizes[row], self.scales[row], self.paired[row] = (exponent << 23).bits_as(F32), scale, 1
                self.crossed[row] = crossed.value.fold(Val.__add__) * scale * scale
            else:
                seen = k.variable(0, F32, GROUP)
                for _, x, _ in self.groups(row, GROUP):
                    seen.value = seen.value + abs(x)
                is_unfit = seen.value.fold(Val.__add__).differs(0)
                self.has_unfit[0] = self.has_unfit[0] | is_unfit
                self.sizes[row], self.scales[row] = is_unfit.to(F32), (~is_unfit).to(F32)
                self.crossed[row], self.paired[row] = 0, 0

    def strip(self, block: Block, strip: Int, depth_start: Int) -> dict[str, Any]:
        return {"table": self.starts + (strip - block.first_strip), "left_offset": depth_start * self.tile.rows}

    def mend(self, sums: Pointer, top: Int, bottom: Int, panel: Pointer) -> None:
        k, width, lanes = self.k, self.tile.width, self.tile.lanes
        with k.when(self.has_unfit[0]):
            for row in k.loop(bottom, top):
                with k.when(self.scales[row].equals(0)):
                    totals = [k.variable(0, F32, lanes) for _ in range(self.tile.vectors)]
                    for tap, channel in k.grid([self.places, self.channels]):
                        d = tap * self.channels + channel
                        x = self.at(tap, row)[channel] * self.depths[d]
                        for v, total in enumerate(totals):
                            total.value = fma(x, panel[Lanes(d * width + v * lanes, lanes)], total.value)
                    for v, total in enumerate(totals):
                        sums[Lanes((row - top) * width + v * lanes, lanes)] = total.value

    def product(self, sums: Val, row: Int, columns: Lanes) -> Val:
        lanes = Lanes(columns.start, columns.width)
        crossed = fma(self.columns[lanes], self.paired[row], self.crossed[row])
        return fma((sums - crossed) * self.sizes[row], (self.columns + self.column_count)[lanes], 0)
