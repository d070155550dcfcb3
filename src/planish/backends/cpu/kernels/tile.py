"""The microkernel under matmul, convolution and attention: a tile of sums that stays in registers.

The right operand comes as panels, [depth, width] with the columns of one tile side by side. The left operand is read
where it lies, through a table with an address per row and tap, so that windows, padding and strides cost no copy.
"""

from __future__ import annotations

from dataclasses import dataclass

from planish.backends.cpu.language import (
    Function,
    Int,
    Kernel,
    Lanes,
    Library,
    Pointer,
    Val,
    Variable,
    ceil_div,
    fma,
    round_up,
    smaller,
)
from planish.backends.cpu.targets import Target
from planish.ir.dims import Dim
from planish.ir.types import I64, U8, DType
from planish.runtime.system import CACHE_LINE

_UNROLL = 4
# Each row takes a general register for its address.
_MOST_ROWS = 8


@dataclass(frozen=True)
class Tile:
    dtype: DType
    rows: int
    vectors: int
    lanes: int

    @staticmethod
    def for_target(target: Target, dtype: DType, columns: Dim) -> Tile:
        """Where fewer vectors hold all the columns, the registers that they leave go to more rows."""
        lanes, vectors = target.lanes(dtype), target.tile_vectors
        if isinstance(columns, int):
            vectors = min(vectors, 1 << (max(columns - 1, 0) // lanes).bit_length())
        return Tile(dtype, min(target.tile_rows * target.tile_vectors // vectors, _MOST_ROWS), vectors, lanes)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def multiply(
        self,
        k: Kernel,
        *,
        rows: Int,
        table: Pointer,
        depth: Int,
        panels: Pointer,
        out: Pointer,
        out_stride: Int,
        taps: Int = 1,
        table_stride: Int = 0,
        depth_stride: Int = 1,
        panel_count: Int = 1,
        upcoming: Pointer | None = None,
        upcoming_share: Int = 1,
    ) -> None:
        """out[r, c] = the sum over taps t and depths d of table[t, r][d * depth_stride] * panels[t, d, c].

        Meanwhile it prefetches from `upcoming`, as much as one in `upcoming_share` parts of a panel.
        """
        short_depth = depth if isinstance(depth, int) and depth < 2 * _UNROLL else None
        contiguous = isinstance(depth_stride, int) and depth_stride == 1
        key = self, short_depth, contiguous
        routine = k.library.shared(key, lambda: self._routine(k.library, short_depth, contiguous))
        step = 0 if upcoming is None else smaller(ceil_div(self._bytes_per_prefetch, upcoming_share), CACHE_LINE)
        k.call(
            routine, rows, table, table_stride, taps, depth, depth_stride, panels, panel_count, out, out_stride,
            panels if upcoming is None else upcoming, step,
        )  # fmt: skip

    @property
    def _prefetches(self) -> int:
        """Per unrolled round: half as many as the lines of the panel that it reads."""
        return max(_UNROLL * self.width * self.dtype.itemsize // CACHE_LINE // 2, 1)

    @property
    def _bytes_per_prefetch(self) -> int:
        return _UNROLL * self.width * self.dtype.itemsize // self._prefetches

    def _routine(self, library: Library, short_depth: int | None, contiguous: bool) -> Function:
        f = Function(library, "tile", 12)
        row_count, table, table_stride, taps, depth, depth_stride, panels, panel_count, out, out_stride = f.parameters[
            :10
        ]
        upcoming, upcoming_step = f.parameters[10:]
        stride: Int = 1 if contiguous else depth_stride
        for rows in f.cases(row_count, range(self.rows, 0, -1)):
            right, ahead = f.variable(panels), f.variable(upcoming)
            for panel in f.loop(panel_count):
                sums = [[f.variable(0, self.dtype, self.lanes) for _ in range(self.vectors)] for _ in range(rows)]

                for tap in f.loop(taps):
                    left = [Pointer.at(Pointer.at(table, I64)[tap * table_stride + r], self.dtype) for r in range(rows)]
                    if short_depth is not None:
                        self._accumulate(sums, left, stride, right, 0, short_depth)
                        continue
                    unrolled = depth & -_UNROLL
                    for d in f.loop(unrolled, step=_UNROLL):
                        for _ in range(self._prefetches):
                            Pointer.at(ahead.value, U8).prefetch()
                            ahead.value = ahead.value + upcoming_step
                        self._accumulate(sums, left, stride, right, d, _UNROLL)
                    for d in f.loop(depth, unrolled):
                        self._accumulate(sums, left, stride, right, d, 1)
                for r, totals in enumerate(sums):
                    for v, total in enumerate(totals):
                        at = r * out_stride + panel * self.width + v * self.lanes
                        Pointer.at(out, self.dtype)[Lanes(at, self.lanes)] = total.value
        f.finish()
        return f

    def _accumulate(
        self, sums: list[list[Variable]], left: list[Pointer], stride: Int, right: Variable, start: Int, count: int
    ) -> None:
        """`count` steps of depth, from `start` on. `right` is the address in the panel, and moves on."""
        panel = Pointer.at(right.value, self.dtype)
        for d in range(count):
            columns = [panel[Lanes(d * self.width + v * self.lanes, self.lanes)] for v in range(self.vectors)]
            for row, totals in zip(left, sums):
                factor = row[(start + d) * stride].spread(self.lanes)
                for column, total in zip(columns, totals):
                    total.value = fma(factor, column, total.value)
        right.value = (panel + count * self.width).address

    def panel_size(self, depth: Int) -> Int:
        """The room that `pack` needs, which may be a little more than the panel."""
        return round_up(depth, self.lanes) * self.width

    def pack(
        self,
        k: Kernel,
        panel: Pointer,
        source: Pointer,
        depth: Int,
        depth_stride: Int,
        columns: Int,
        column_stride: Int,
    ) -> None:
        """Copy the first `columns` columns of a matrix, at most `width`, into a panel. The rest of it is junk."""

        def is_one(stride: Int) -> bool:
            return isinstance(stride, int) and stride == 1

        if is_one(depth_stride) and not is_one(column_stride):
            for v in k.loop(self.width, step=self.lanes):
                starts = [source + smaller(v + c, columns - 1) * column_stride for c in range(self.lanes)]
                for lanes in k.vectors(depth, self.lanes):
                    for i, row in enumerate(_transposed([start[lanes] for start in starts])):
                        panel[Lanes((lanes.start + i) * self.width + v, self.lanes)] = row
            return
        for whole in k.either(k.value(columns) >= self.width):
            lanes = Lanes(0, self.width, None if whole else columns)
            for d in k.loop(depth):
                start = source + d * depth_stride
                row = start[lanes] if is_one(column_stride) else start.strided(column_stride, lanes)
                panel[Lanes(d * self.width, self.width)] = row


def _transposed(rows: list[Val]) -> list[Val]:
    """Transpose a square of vectors by exchanging ever smaller blocks."""
    size = len(rows)
    block = size // 2
    while block:
        low = [i if not i & block else size + i - block for i in range(size)]
        high = [i + block if not i & block else size + i for i in range(size)]
        rows = [
            rows[r - block].shuffle(high, rows[r]) if r & block else rows[r].shuffle(low, rows[r + block])
            for r in range(size)
        ]
        block //= 2
    return rows


@dataclass(frozen=True)
class Strips:
    """Rows shared out evenly among tiles, so that none is thin: 128 rows are 18 tiles of 6 and 4 of 5."""

    count: Int
    _least: Int
    _longer: Int

    @staticmethod
    def of(rows: Int, most: Int) -> Strips:
        count = ceil_div(rows, most)
        return Strips(count, rows // count, rows % count)

    def start(self, strip: Int) -> Int:
        return strip * self._least + smaller(strip, self._longer)
