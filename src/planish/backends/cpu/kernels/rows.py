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
        self.table_stride = round_up(strips * self.tile.rows, k.target.lanes(I64))
        self.table = k.scratch(I64, self.places * self.table_stride)
        self.corners = [k.scratch(I64, self.table_stride) for _ in range(len(self.pads) + 1)]
        self.zeros = k.scratch(self.left.dtype, self.channels * self.channel_stride + 1 if any(self.pads) else 0)

    def load(self, block: Block, row_shape: list[Int]) -> None:
        """Fill the table of addresses, once for all of a block's panels."""
        k, left, window = self.k, self.left, self.window
        strides, split = k.dims(left.strides[:-1]), self.first_spatial
        addresses, *corners = self.corners if window else [self.table]
        place = k.variable(0)
        for row in k.walk(row_shape, block.first_row, block.first_row + block.rows):
            index = [*block.batch, *row]
            index[split:] = [i * s.stride - k.dim(s.before) for i, s in zip(index[split:], window)]
            addresses[place.value] = (k.start_of(left) + dot(index, strides)).address
            for corner, i, pads in zip(corners, index[split:], self.pads):
                if pads:
                    corner[place.value] = i
            place.value = place.value + 1
        if not window:
            return
        for d in k.loop(self.channels) if any(self.pads) else ():
            self.zeros[d * self.channel_stride] = 0
        line, width = k.variable(0), k.target.lanes(I64)
        for tap in k.grid([slide.taps for slide in window]):
            shifts = [t * slide.dilation for t, slide in zip(tap, window)]
            for i in k.loop(block.rows, step=width):
                lanes = Lanes(i, width)
                address = addresses[lanes] + dot(shifts, strides[split:]) * self.itemsize
                for corner, shift, extent, pads in zip(corners, shifts, k.dims(left.shape[split:]), self.pads):
                    if pads:
                        at = corner[lanes] + shift
                        address = select((at >= 0) & (at < extent), address, self.zeros.address)
                (self.table + line.value)[lanes] = address
            line.value = line.value + self.table_stride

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
