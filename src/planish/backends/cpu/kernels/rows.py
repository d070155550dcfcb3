"""Where a product's left operand comes from, a block of rows at a time.

A convolution's rows are pixels. Each has several taps, which are found through a table of addresses, as in XNNPACK, so
there is no im2col.
"""

from typing import Any, NamedTuple

from planish.backends.cpu.kernels.microkernel import Strips, Tile
from planish.backends.cpu.language import Int, Kernel, Lanes, Pointer, Val, dot, round_up, select, smaller, times
from planish.ir import dims
from planish.ir.tensors import Tensor, dense_strides
from planish.ir.types import I64
from planish.ops import WindowAxis
from planish.system import CACHE_LINE


class Block(NamedTuple):
    """Neighbouring strips of rows, out of all `strips`."""

    batch: list[Int]
    strips: Strips
    first_strip: Int
    last_strip: Int
    first_row: Int
    rows: Int

    def start(self, strip: Int) -> Int:
        """The first row of a strip, counted within the block."""
        return self.strips.start(strip) - self.first_row


class Rows:
    """Any [*batch, *rows, depth], read where it lies. Under a window, its last row axes are the input's own."""

    def __init__(self, k: Kernel, tile: Tile, left: Tensor, window: tuple[WindowAxis, ...] = ()) -> None:
        self.k, self.tile, self.left, self.window = k, tile, left, window
        self.channels, self.channel_stride = k.dims([left.shape[-1], 1 if left.shape[-1] == 1 else left.strides[-1]])
        self.itemsize = left.dtype.itemsize
        self.places = times([slide.taps for slide in window])  # in the table, for each row
        self.first_spatial = left.rank - 1 - len(window)
        self.pads = [not _stays_inside(*pair) for pair in zip(window, left.shape[self.first_spatial :])]
        self.taps, self.depth = self.places, self.channels  # as the microkernel meets them

    @property
    def is_dense(self) -> bool:
        """Whether each row lies right behind the one before it."""
        is_plain = all((slide.taps, slide.stride, slide.before) == (1, 1, 0) for slide in self.window)
        return is_plain and self.left.strides[-2:] == (self.left.shape[-1], 1)

    def row_bytes(self, depth: Int) -> Int:
        """What a row takes of the cache, with so much of its depth."""
        # Neighbouring pixels share most of their taps, so a row brings in about two taps' worth of new channels.
        return depth * self.tile.dot.left.itemsize * smaller(self.taps, 2) + self.places * I64.itemsize

    def block_strips(self, wanted: Int) -> Int:
        return wanted

    def reserve(self, strips: Int) -> None:
        """Ask for the scratch memory of a block with so many strips."""
        k = self.k
        # A vector of addresses may reach past the last row.
        self.table_stride = round_up(strips * self.tile.rows, k.target.lanes(I64)) + k.target.lanes(I64)
        self.table = k.scratch(I64, self.places * self.table_stride)
        self.zeros = k.scratch(self.left.dtype, self.channels * self.channel_stride + 1 if any(self.pads) else 0)

    def load(self, block: Block, row_shape: list[Int]) -> None:
        """Fill the table of addresses, once for all of a block's panels."""
        k, width, place = self.k, self.k.target.lanes(I64), self.k.variable(0)
        for d in k.loop(self.channels) if any(self.pads) else ():
            self.zeros[d * self.channel_stride] = 0
        for outer, first, last in k.runs(row_shape, block.first_row, block.first_row + block.rows):
            line = k.variable(place.value)
            for tap in k.grid([slide.taps for slide in self.window]):
                for row in k.loop(last, first, width):
                    index = [*block.batch, *outer, Lanes(0, width).steps(k.body) + row]
                    self.table[Lanes(line.value + (row - first), width)] = self.addresses(index, tap)
                line.value = line.value + self.table_stride
            place.value = place.value + (last - first)

    def addresses(self, index: list[Int], tap: list[Int]) -> Val:
        """What a vector of rows reads at one tap: the operand, or zeros in its padding."""
        k, left, split = self.k, self.left, self.first_spatial
        places = [i * s.stride + (t * s.dilation - k.dim(s.before)) for i, t, s in zip(index[split:], tap, self.window)]
        strides = [stride * self.itemsize for stride in k.dims(left.strides[:-1])]
        address: Val = k.start_of(left).address + dot([*index[:split], *places], strides)
        for at, extent, pads in zip(places, k.dims(left.shape[split:]), self.pads):
            if pads:
                address = select(k.is_within(at, extent), address, self.zeros.address)
        return address

    def at(self, tap: Int, row: Int) -> Pointer:
        return Pointer.at(self.table[tap * self.table_stride + row], self.left.dtype)

    def strip(self, block: Block, strip: Int, depth_start: Int) -> dict[str, Any]:
        """Tell the microkernel where a strip lies, from a place in its depth on."""
        return {
            "table": self.table + block.start(strip),
            "table_stride": self.table_stride,
            "taps": self.taps,
            "depth_stride": self.channel_stride,
            "left_offset": depth_start * self.channel_stride,
        }

    def mend(self, sums: Pointer, block: Block, strip: Int, panel: Pointer) -> None:
        """Replace the sums of any rows that the microkernel could not take."""

    def product(self, sums: Val, row: Int, columns: Lanes) -> Val:
        """Make a row's results of what the microkernel has summed."""
        return sums

    def prefetch(self, block: Block, strip: Int, turn: Int, turns: Int) -> None:
        """One share of what the same strip of the next block will read."""
        k, window, per_line = self.k, self.window, CACHE_LINE // self.itemsize
        if self.left.strides[-1] != 1:
            return
        ahead = block.rows * k.dim(self.left.strides[-2]) * (window[-1].stride if window else 1)
        # The other taps see what earlier rows have brought in.
        leading = [min(slide.stride, slide.taps) for slide in window]
        for back in k.grid(leading):
            tap = self.places - 1 - dot(back, k.dims(dense_strides(tuple(slide.taps for slide in window))))
            for d in k.loop(self.channels, turn * per_line, turns * per_line):
                for row in k.loop(block.start(strip + 1), block.start(strip)):
                    (self.at(tap, row) + (ahead + d)).prefetch()


def _stays_inside(slide: WindowAxis, size: dims.Dim) -> bool:
    return slide.before == 0 and dims.provably(size - 1 - slide.last_tap)
