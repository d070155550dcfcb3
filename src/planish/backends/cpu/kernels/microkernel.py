"""The GEMM microkernel under matmul, convolution and attention: a tile of accumulators that stays in registers.

The right operand comes as panels, [depth, width] with the columns of one tile side by side. The left operand is read
where it lies, through a table with an address per row and tap, so that windows, padding and strides cost no copy.

    for each tap:
        for each step of the depth:                         unrolled
            load the panel's vectors
            for each row: broadcast its element, and multiply-add it with each vector
    store the accumulators
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from planish.backends.cpu.kernels.chains import CHAIN, Carry, is_deep
from planish.backends.cpu.kernels.dot_instructions import Dot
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
    larger,
    round_up,
    select,
    smaller,
)
from planish.backends.cpu.targets import Target
from planish.ir.dims import Dim
from planish.ir.types import F32, F64, I16, I64, U8, DType
from planish.system import CACHE_LINE

# Steps of the depth in a round of the inner loop. That hides its counting, and keeps the code small.
_UNROLL = 4
# Each row takes a general register for its address.
_MOST_ROWS = 8
# How far ahead a panel is fetched into the first-level cache. From 384 to 1536 it makes little difference.
_NEAR_BYTES = 768


class Repeats(NamedTuple):
    """Several tiles in one call. From each to the next, the operands and the result move on by so many elements."""

    times: Int = 1
    left: Int = 0
    right: Int = 0
    out: Int = 0


@dataclass(frozen=True)
class Tile:
    """The microkernel of one shape, and the packing of panels for it."""

    dot: Dot
    rows: int
    vectors: int
    lanes: int
    fetches_near: bool  # its panel, a little ahead and into the first-level cache
    idle: int = 0  # the last of its vectors, which a product's last panel may have no columns for

    @staticmethod
    def for_target(target: Target, dot: Dot, columns: Dim, vectors: int = 0) -> Tile:
        """The tile that fills the registers. Where fewer vectors hold all the columns, it has more rows."""
        lanes = target.lanes(dot.sums)
        if not vectors:
            vectors = target.tile_vectors
            if isinstance(columns, int):
                vectors = min(vectors, max(-(-columns // lanes), 1))
        # Without a fused instruction, each product needs a register on its way to the sum.
        spare = vectors if dot.has_small_pairs or (dot.left == I16 and "vnni" not in target.dots) else 0
        rows = (target.tile_rows * target.tile_vectors - spare) // vectors
        return Tile(dot, min(rows, _MOST_ROWS), vectors, lanes, target.slow_l2)

    @property
    def dtype(self) -> DType:
        return self.dot.sums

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
        left_offset: Int = 0,
        resumes: Int = 0,
        repeats: Repeats = Repeats(),  # noqa: B008
        upcoming: Pointer | None = None,
        pace: Int | None = None,
    ) -> None:
        """out[r, c] = the sum over taps t, depths d of table[t, r][left_offset + d * depth_stride] * panels[t, d, c].

        If it `resumes`, the sums start from what `out` holds, and the caller sees to the length of their chains.
        Meanwhile it prefetches from `upcoming`, a whole panel unless it is given a `pace`. A depth that is not
        known here must be whole groups.
        """
        step = 0 if upcoming is None else self.pace(1) if pace is None else pace
        call = Call(
            rows, table.address, 0, panels.address, out.address, out_stride, taps, table_stride,
            depth_stride, left_offset, resumes, *repeats, 0 if upcoming is None else upcoming.address, step,
        )  # fmt: skip
        for deep in k.either(self.dtype == F32 and not isinstance(resumes, Val) and is_deep(taps * depth)):
            (self._many_chains if deep else self._one_chain)(k, call, depth)

    def pace(self, share: Int) -> Int:
        """The bytes from one prefetch to the next, for a tile to fetch one in so many parts of a panel."""
        return smaller(ceil_div(self._bytes_per_prefetch, share), self._most_lines * CACHE_LINE)

    def _many_chains(self, k: Kernel, call: Call, depth: Int) -> None:
        """A chain is a part of one tap's depth, or else as many whole taps as fit."""
        cells, right_bytes = self.rows * self.width, self.dot.right.itemsize
        sums, carry = (
            k.stack(cells // 2).viewed_as(F32),
            Carry(k, k.stack(cells).viewed_as(F64), call.rows * self.width),
        )
        together, whole = larger(CHAIN // depth, 1), depth // CHAIN * CHAIN

        def add_chain(turn: Int, tap: Int, taps: Int, start: Int, length: Int) -> None:
            right_offset = turn * call.right_step + (tap * round_up(depth, self.dot.group) + start) * self.width
            part = call._replace(
                table=call.table + tap * call.table_stride * I64.itemsize,
                taps=taps,
                left_offset=call.left_offset + turn * call.left_step + start * call.depth_stride,
                panels=call.panels + right_offset * right_bytes,
            )
            self._one_chain(k, part._replace(out=sums.address, out_stride=self.width, times=1, upcoming=0), length)
            carry.add(sums)

        for turn in k.loop(call.times):
            carry.clear()
            for tap in k.loop(call.taps, step=together):
                for start in k.loop(whole, step=CHAIN):
                    add_chain(turn, tap, 1, start, CHAIN)
                for _ in k.provided(depth > whole):
                    add_chain(turn, tap, smaller(together, call.taps - tap), whole, depth - whole)
            out = Pointer.at(k.value(call.out), F32) + turn * call.out_step
            for row in k.loop(call.rows):
                carry.deliver(out + row * call.out_stride, row * self.width, self.width)

    def _one_chain(self, k: Kernel, call: Call, depth: Int) -> None:
        call = call._replace(steps=depth // self.dot.group)
        # What is known to be trivial is built into the routine, and so is a depth too short for a loop.
        limits = Call(*[1] * len(call))._replace(steps=2 * _UNROLL - 1)
        known = tuple(x if isinstance(x, int) and 0 <= x <= limit else None for x, limit in zip(call, limits))
        # So is what is left after the unrolled rounds, in elements.
        rest = depth % (_UNROLL * self.dot.group) if isinstance(depth, int) else None
        routine = k.library.shared((self, known, rest), lambda: self._routine(k.library, known, rest))
        k.call(routine, *(x for x, fixed in zip(call, known) if fixed is None))

    def multiply_strips(
        self,
        k: Kernel,
        rows: Int,
        row_stride: Int,
        *,
        out: Pointer,
        left_offset: Int = 0,
        upcoming: Pointer | None = None,
        **rest: Any,
    ) -> None:
        """Any number of evenly spaced rows by one panel, into dense rows. The table has the first strip's addresses."""
        strips = Strips.of(larger(rows, 1), self.rows)
        for shorter in k.loop(2):
            first, height = shorter * strips.longer, strips.least + 1 - shorter
            count = select(k.value(shorter).equals(0), strips.longer, strips.count - strips.longer)
            with k.when((count > 0) & (k.value(rows) > 0)):
                top = strips.start(first)
                self.multiply(
                    k,
                    rows=height,
                    left_offset=left_offset + top * row_stride,
                    out=out + top * self.width,
                    out_stride=self.width,
                    repeats=Repeats(count, height * row_stride, 0, height * self.width),
                    upcoming=upcoming and upcoming + first * (rest["depth"] * self.width // strips.count),
                    pace=self.pace(strips.count),
                    **rest,
                )

    @property
    def _bytes_per_step(self) -> int:
        return self.width * self.dot.group * self.dot.right.itemsize

    @property
    def _bytes_per_round(self) -> int:
        return _UNROLL * self._bytes_per_step

    @property
    def _steps_per_line(self) -> int:
        return min(1 << max(_UNROLL * CACHE_LINE // self._bytes_per_round, 1).bit_length() - 1, _UNROLL)

    @property
    def _prefetches(self) -> int:
        """Per unrolled round: half as many as the lines of the panel that it reads."""
        return max(self._bytes_per_round // CACHE_LINE // 2, 1)

    @property
    def _most_lines(self) -> int:
        """At each of those places. A lone tile needs two, but the branch for that costs integers a sum's register."""
        return 2 if self.dtype == F32 else 1

    @property
    def _bytes_per_prefetch(self) -> int:
        return self._bytes_per_round // self._prefetches

    def _routine(self, library: Library, known: Sequence[int | None], rest: int | None) -> Function:
        f = Function(library, "tile", known.count(None), effort="light")
        given = iter(f.parameters)
        call = Call(*(next(given) if x is None else x for x in known))
        table, ahead = Pointer.at(f.value(call.table), I64), f.variable(call.upcoming)
        for rows in f.cases(f.value(call.rows), range(self.rows, 0, -1) if isinstance(call.rows, Val) else [call.rows]):
            for turn in f.loop(call.times):
                right = f.variable((Pointer.at(f.value(call.panels), self.dot.right) + turn * call.right_step).address)
                out = Pointer.at(f.value(call.out), self.dtype) + turn * call.out_step
                places = [
                    [Lanes(r * call.out_stride + v * self.lanes, self.lanes) for v in range(self.vectors - self.idle)]
                    for r in range(rows)
                ]
                sums = [[f.variable(0, self.dtype, self.lanes) for _ in row] for row in places]
                cells = [cell for pair in zip(places, sums) for cell in zip(*pair)]
                if isinstance(call.resumes, Val) or call.resumes:
                    with f.when(f.value(call.resumes).differs(0)):
                        for place, total in cells:
                            total.value = out[place]
                        self.dot.turn(sums)
                for tap in f.loop(call.taps):
                    addresses, offset = table + tap * call.table_stride, call.left_offset + turn * call.left_step
                    left = [Pointer.at(addresses[r], self.dot.left) + offset for r in range(rows)]
                    self._sweep(f, call, sums, left, right, ahead, rest)
                self.dot.turn(sums)
                for place, total in cells:
                    out[place] = total.value
        f.finish()
        return f

    def _sweep(
        self,
        f: Function,
        call: Call,
        sums: list[list[Variable]],
        left: list[Pointer],
        right: Variable,
        ahead: Variable,
        rest: int | None,
    ) -> None:
        """The depth of one tap. `right` is the address in the panel, and `ahead` the one to prefetch; both move on."""
        group = self.dot.group

        def accumulate(start: Int, steps: int, count: int = group) -> None:
            panel = Pointer.at(right.value, self.dot.right)
            for d in range(steps):
                rows = [row + (start + d) * group * call.depth_stride for row in left]
                step = panel + d * self.width * group
                for line in range(self._bytes_per_step // CACHE_LINE if self.fetches_near else 0):
                    (step.viewed_as(U8) + (_NEAR_BYTES + line * CACHE_LINE)).prefetch(near=True)
                self.dot.step(sums, rows, step, count)
                if self.dot.right != self.dtype:  # LLVM would widen for several steps at once, and spill the sums
                    f.keep_order()
            right.value = (panel + steps * self.width * group).address

        def prefetch(count: int) -> None:
            if not isinstance(call.upcoming, Val):
                return
            places = [Pointer.at(ahead.value + turn * call.upcoming_step, U8) for turn in range(count)]
            ahead.value = ahead.value + count * call.upcoming_step
            for place in places:
                place.prefetch()
            for _ in f.provided(self._most_lines > 1 and call.upcoming_step > CACHE_LINE):
                for place in places:
                    (place + CACHE_LINE).prefetch()

        if isinstance(call.steps, int):
            accumulate(0, call.steps)
        else:
            # Only a product of very few rows has short tiles. Memory sets its pace, so a line at a time will do.
            unroll = _UNROLL if len(sums) >= self.rows - 1 else self._steps_per_line
            unrolled = call.steps & -unroll
            for d in f.loop(unrolled, step=unroll):
                prefetch(-(-self._prefetches * unroll // _UNROLL))
                accumulate(d, unroll)
            has_tail = unroll > 1 if rest is None else rest // group % unroll
            for d in f.loop(call.steps, unrolled) if has_tail else ():
                accumulate(d, 1)
        if rest and rest % group:
            accumulate(call.steps, 1, rest % group)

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


class Call(NamedTuple):
    """The arguments of a tile's routine."""

    rows: Int
    table: Int
    steps: Int
    panels: Int
    out: Int
    out_stride: Int
    taps: Int
    table_stride: Int
    depth_stride: Int
    left_offset: Int
    resumes: Int
    times: Int
    left_step: Int
    right_step: Int
    out_step: Int
    upcoming: Int
    upcoming_step: Int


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
    least: Int  # rows in a strip
    longer: Int  # how many of the first strips have one more

    @staticmethod
    def of(rows: Int, most: Int) -> Strips:
        count = ceil_div(rows, most)
        return Strips(count, rows // count, rows % count)

    def start(self, strip: Int) -> Int:
        return strip * self.least + smaller(strip, self.longer)
