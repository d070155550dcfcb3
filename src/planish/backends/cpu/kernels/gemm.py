"""Blocked GEMM: the loops around the microkernel, for matmul and for direct convolution.

for each batch, block of rows and panel of columns:     shared between the threads
    load the block                                      once for all of its panels
    for each part of the depth:                         usually one
        for each strip of rows in the block:
            microkernel: tile = strip @ panel, over all taps
            epilogue on the tile                        after the last part
"""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Literal

from planish.backends.cpu.kernels.chains import is_deep
from planish.backends.cpu.kernels.dot_instructions import Dot
from planish.backends.cpu.kernels.microkernel import Strips, Tile
from planish.backends.cpu.kernels.panels import Panels
from planish.backends.cpu.kernels.rows import Block, Rows
from planish.backends.cpu.language import (
    Int,
    Kernel,
    Lanes,
    Pointer,
    ceil_div,
    clamp,
    larger,
    round_up,
    select,
    smaller,
    times,
)
from planish.backends.cpu.points import Point, prefetch
from planish.backends.cpu.targets import Target
from planish.ir.dims import Dim
from planish.ir.tensors import Tensor, coalesce
from planish.ir.types import BOOL, F32, U8
from planish.system import CACHE_LINE

# With the depth in parts, so many columns' sums are kept from one part to the next.
_KEPT_COLUMNS = 128
# The strips in a block of rows. Where the panels stream past the rows, each is fetched once a block, which too few
# strips do not pay for. With too many, the threads have too few blocks to share.
_STREAMING_STRIPS = 11, 48
# Where the panels stay in cache, a block writes its results a panel at a time, so they should be few: this many columns
# times strips, within these bounds.
_RESIDENT_RESULTS, _RESIDENT_STRIPS = 512, (2, 8)
# A panel that is copied or decoded for each block needs this many strips to make up for that.
_COPYING_STRIPS = 32
# Short and tall blocks differ from the usual ones by this factor. The most strips bound the table of addresses.
_HEIGHT_FACTOR, _MOST_STRIPS = 3, 96
# A panel that would fill over a quarter of the second-level cache pushes the next one out, so its depth is cut up.
_PART_BYTES = 1536
# So few strips wait for the weights. Parts that fit the first-level cache then let fetching and computing overlap.
_FEW_STRIPS, _SMALL_PART_BYTES = 5, 512
_STREAM_AHEAD_BYTES = 4096
# Threads that share a block each load it. That pays with so many panels for each, or with fewer strips than this.
_PANELS_PER_THREAD, _STRIPS_PER_THREAD = 8, 3
# At most one column in so many may be left empty by a tile's width.
_WASTE = 32
# What a tile costs beside its multiply-adds, in steps of depth and in rows. It only decides how finely work is shared.
_EPILOGUE_STEPS, _PANEL_ROWS = 16, 4


@dataclass(frozen=True)
class Blocking:
    """How a GEMM is cut up. Every blocking adds in the same order, so they all give the same bits."""

    vectors: int = 0  # in a tile, or 0 for the target's own
    # Short blocks of rows make threads share out the rows, and tall ones the columns.
    blocks: Literal["short", "usual", "tall"] = "usual"
    depth_bytes: int = 0  # of a row, in each part of the depth; 0 for one part
    adapts: bool = False  # whether a run with few rows takes small parts instead

    def tile(self, target: Target, dot: Dot, depth: Dim, columns: Dim, prepacked: bool) -> Tile:
        """Choose the tile, for a `depth` that counts all taps.

        Three vectors in the place of four let each line of a panel serve more rows. A slow cache may get only two.
        """
        tile = Tile.for_target(target, dot, columns, self.vectors)
        is_open = target.vector_bytes == CACHE_LINE and prepacked and not self.vectors and tile.vectors == 4
        if not (is_open and isinstance(depth, int) and isinstance(columns, int)):
            return tile
        narrow = Tile.for_target(target, dot, columns, 3)
        if not target.slow_l2:
            ends_thinly = -(-columns // tile.lanes) % 4 == 1 != -(-columns // tile.lanes) % 3
            return narrow if _fills(narrow, columns) or ends_thinly else tile
        suits = _fills(narrow, columns) and _fits(target, narrow, self.depth_bytes // dot.left.itemsize or depth)
        return narrow if suits else Tile.for_target(target, dot, columns, 2)


def _fits(target: Target, tile: Tile, depth: int) -> bool:
    return depth * tile.width * tile.dot.right.itemsize <= target.l2_bytes // 4


def _fills(tile: Tile, columns: Int) -> bool:
    return bool(-columns % tile.width <= columns // _WASTE)


# The rivals of the rule's choice, by tactic.
_BLOCKINGS = {
    1: Blocking(blocks="tall"),
    2: Blocking(blocks="short"),
    3: Blocking(blocks="tall", depth_bytes=1536),
    4: Blocking(vectors=3),
    5: Blocking(vectors=3, blocks="tall"),
    6: Blocking(vectors=3, blocks="tall", depth_bytes=1536),
    7: Blocking(blocks="tall", depth_bytes=3072),
    8: Blocking(blocks="tall", depth_bytes=512),
    9: Blocking(vectors=4),
    10: Blocking(),
}


def blockings_for(
    target: Target, dot: Dot, depth: Dim, taps: int, columns: Dim, prepacked: bool, adapts: bool = False
) -> dict[int, Blocking]:
    """List the blockings that suit a product, by tactic. The first is the rule's, which `adapts` if that may pay."""
    if not (prepacked and isinstance(depth, int) and isinstance(columns, int)):
        return {0: Blocking(), 1: _BLOCKINGS[1], 2: _BLOCKINGS[2]}
    # A part resumes the chain of the one before it, and a deep sum has other chains.
    splits = taps == 1 and depth % dot.group == 0 and not (dot.sums == F32 and is_deep(depth))
    most_part_bytes = depth * dot.left.itemsize // 2 if splits else 0

    def suits(blocking: Blocking) -> bool:
        tile, usual = (
            x.tile(target, dot, depth * taps, columns, True) for x in (blocking, replace(blocking, vectors=0))
        )
        is_new = tile != usual and blocking.vectors <= target.tile_vectors + 1 and _fills(tile, columns)
        return (is_new or not blocking.vectors) and blocking.depth_bytes <= most_part_bytes

    rule = Blocking(blocks="tall", depth_bytes=_PART_BYTES)
    if not suits(rule) or _fits(target, rule.tile(target, dot, depth, columns, True), depth):
        rule = Blocking()
    rule = replace(rule, adapts=adapts and most_part_bytes >= _SMALL_PART_BYTES)
    return {0: rule} | {tactic: x for tactic, x in _BLOCKINGS.items() if x != rule and suits(x)}


class Gemm:
    """Writes the loops for result[*batch, *rows, column]. A thread's task is one panel times one block of rows."""

    def __init__(
        self, k: Kernel, blocking: Blocking, result: Tensor, left: Rows, right: Panels, batch_axes: int = 0
    ) -> None:
        self.k, self.blocking, self.left, self.right = k, blocking, left, right
        tile = self.tile = right.tile
        self.batch, self.row_shape = k.dims(result.shape[:batch_axes]), k.dims(result.shape[batch_axes:-1])
        self.columns, self.taps, self.depth = k.dim(result.shape[-1]), left.taps, left.depth
        groups = [*([axis] for axis in range(batch_axes)), range(batch_axes, result.rank - 1), [result.rank - 1]]
        (self.result,), _ = coalesce([result], *groups)
        self.has_parts = bool(blocking.depth_bytes) or blocking.adapts
        self.part: Int = blocking.depth_bytes // tile.dot.left.itemsize or self.depth
        if blocking.adapts:
            is_few = times(self.row_shape) <= _FEW_STRIPS * tile.rows
            self.part = select(is_few, _SMALL_PART_BYTES // tile.dot.left.itemsize, self.part)
            self.part = select(times(self.row_shape) <= tile.rows, self.depth, self.part)
        assert isinstance(self.depth, int) or tile.dot.group == 1, "a tail must be known"
        self.panel_count = ceil_div(self.columns, tile.width)
        # If all panels fit in the second-level cache, it is the rows that arrive from far away, and else the panels.
        weight_bytes = self.taps * self.depth * self.columns * tile.dot.right.itemsize
        self.resident = weight_bytes <= k.target.l2_bytes // 2

    def emit(self) -> None:
        k, tile = self.k, self.tile
        if self.right.is_ready:  # so the time goes into the microkernel
            k.body.effort = "light"
        rows, strips_per_block = times(self.row_shape), self.left.block_strips(self.strips_per_block())
        strips, blocks = self.cuts(rows, strips_per_block)

        loaded = k.memo()
        self.left.reserve(strips_per_block)
        self.right.reserve()
        kept_tiles = ceil_div(_KEPT_COLUMNS, tile.width) * strips_per_block if self.has_parts else 1
        self.sums = k.scratch(tile.dtype, kept_tiles * tile.rows * tile.width)

        tasks = [*self.batch, blocks, self.panel_count]
        cycles = (self.taps * self.depth + _EPILOGUE_STEPS) * (rows // blocks + _PANEL_ROWS) * tile.vectors // 2
        for start, stop in k.parallel(times(tasks), cycles):
            for (*batch, number), first_panel, last_panel in k.runs(tasks, start, stop):
                first_strip, last_strip = (edge * strips.count // blocks for edge in (number, number + 1))
                first_row, last_row = strips.start(first_strip), strips.start(last_strip)
                block = Block(batch, strips, first_strip, last_strip, first_row, last_row - first_row)
                self.is_first_run = loaded.is_empty
                for _ in loaded.changes_to([*batch, number], tasks[:-1]):
                    self.left.load(block, self.row_shape)
                for panel, depth_start, kept in self.passes(first_panel, last_panel):
                    self.emit_pass(block, panel, depth_start, kept, last_panel)

    def cuts(self, rows: Int, strips_per_block: Int) -> tuple[Strips, Int]:
        """The strips, and the number of blocks. Threads get whole blocks, unless there are many panels to share."""
        threads, count = self.k.threads, ceil_div(rows, self.tile.rows)
        has_few_panels = self.panel_count < _PANELS_PER_THREAD * threads
        unit = select(
            (count >= _STRIPS_PER_THREAD * threads) & (has_few_panels | (count > strips_per_block)), threads, 1
        )
        count = select(count < 2 * _STRIPS_PER_THREAD * threads, ceil_div(count, unit) * unit, count)
        blocks = smaller(ceil_div(ceil_div(count, strips_per_block), unit) * unit, count)
        return Strips(count, rows // count, rows % count), blocks

    def strips_per_block(self) -> Int:
        """The height of a block, whose rows should fill at most half of the second-level cache."""
        strip_bytes = self.left.row_bytes(self.part) * self.tile.rows
        streaming = clamp(self.k.target.l2_bytes // 2 // strip_bytes, *_STREAMING_STRIPS)
        resident = clamp(_RESIDENT_RESULTS // larger(self.columns, 1), *_RESIDENT_STRIPS)
        usual: Int = select(self.resident, resident if self.right.is_ready else _COPYING_STRIPS, streaming)
        short, tall = ceil_div(usual, _HEIGHT_FACTOR), smaller(usual * _HEIGHT_FACTOR, _MOST_STRIPS)
        return {"short": short, "usual": usual, "tall": tall}[self.blocking.blocks]

    def passes(self, first: Int, last: Int) -> Iterator[tuple[Int, Int, Int]]:
        """Each panel, with the start of a part of the depth, and its number among those whose sums are kept."""
        k, count = self.k, ceil_div(_KEPT_COLUMNS, self.tile.width)
        if not self.has_parts:
            yield from ((panel, 0, 0) for panel in k.loop(last, first))
            return
        for group in k.loop(last, first, count):
            for depth_start in k.loop(self.depth, step=self.part):
                for panel in k.loop(smaller(group + count, last), group):
                    yield panel, depth_start, panel - group

    def emit_pass(self, block: Block, panel: Int, depth_start: Int, kept: Int, last_panel: Int) -> None:
        """One panel, or one part of its depth, over all strips of a block."""
        k, tile, right = self.k, self.tile, self.right
        strip_count, cells = block.last_strip - block.first_strip, tile.rows * tile.width
        whole = right.panel(block.batch, panel)
        weights, depth = whole + depth_start * tile.width, self.depth
        size = self.taps * round_up(depth, tile.dot.group) * tile.width
        following = weights + size
        if self.has_parts:
            depth, is_last = smaller(self.part, depth - depth_start), k.value(depth_start + self.part >= depth, BOOL)
            turns_back = k.value(
                panel + 1 >= smaller(panel - kept + ceil_div(_KEPT_COLUMNS, tile.width), last_panel), BOOL
            )
            following = weights + select(turns_back, depth * tile.width - select(is_last, 0, kept * size), size)
            size = depth * tile.width
        if self.blocking.adapts:  # one strip reads the weights as a single stream, at the pace of memory
            streamed = (weights.viewed_as(U8) + _STREAM_AHEAD_BYTES).address
            has_several = k.value(block.strips.count) > 1
            following = Pointer.at(select(has_several, following.address, streamed), following.dtype)
        portion, usual_pace = ceil_div(size, strip_count), tile.pace(strip_count)
        for strip in k.loop(block.last_strip, block.first_strip):
            top, bottom, number = block.start(strip), block.start(strip + 1), strip - block.first_strip
            sums = self.sums + ((kept * strip_count + number) * cells if self.has_parts else 0)
            upcoming, pace = following + number * portion, usual_pace
            if self.resident is True and right.is_ready and self.left.is_dense:
                upcoming, pace = self.rows_ahead(block, strip, panel, upcoming, pace)
            else:
                for _ in k.provided(self.resident):
                    self.left.prefetch(block, strip, panel, self.panel_count)
            for each in self.tile_for(panel):
                each.multiply(
                    k,
                    rows=bottom - top,
                    depth=depth,
                    resumes=depth_start,
                    panels=weights,
                    out=sums,
                    out_stride=tile.width,
                    upcoming=upcoming if right.is_ready else None,
                    pace=pace,
                    **self.left.strip(block, strip, depth_start),
                )
            with k.when(is_last) if self.has_parts else nullcontext():
                self.left.mend(sums, block, strip, whole)
                self.finish_tile(sums, block, top, bottom, panel)

    def rows_ahead(self, block: Block, strip: Int, panel: Int, upcoming: Pointer, pace: Int) -> tuple[Pointer, Int]:
        """Once a thread has the panels in its cache, its tiles prefetch the next block's rows in their place."""
        tile, top = self.tile, block.start(strip)
        part = panel * (block.start(strip + 1) - top) * self.depth // self.panel_count
        rows = self.left.at(0, top) + (block.rows * self.depth + part)
        rows_share = larger(self.columns * tile.dot.right.itemsize // (tile.rows * self.left.itemsize), 1)
        address = select(self.is_first_run, upcoming.address, rows.address)
        return Pointer.at(address, upcoming.dtype), select(self.is_first_run, pace, tile.pace(rows_share))

    def tile_for(self, panel: Int) -> Iterator[Tile]:
        """The last panel leaves out its empty vectors, if that is worth the code of another microkernel."""
        if not isinstance(self.columns, int) or _fills(self.tile, round_up(self.columns, self.tile.lanes)):
            yield self.tile
            return
        narrow = replace(self.tile, idle=-self.columns % self.tile.width // self.tile.lanes)
        yield from (narrow if is_last else self.tile for is_last in self.k.either(panel + 1 >= self.panel_count))

    def finish_tile(self, sums: Pointer, block: Block, top: Int, bottom: Int, panel: Int) -> None:
        """The epilogue runs on the tile while it is in the first-level cache, with all registers to itself.

        It prefetches its own memory for the next pass, and in a tall block also for the next tile.
        """
        k, tile, batch = self.k, self.tile, block.batch
        down, right = select(self.resident, block.rows, 0), select(self.resident, 0, tile.width)
        line = k.variable(top)
        shape = k.dims(self.result.shape[len(batch) : -1])
        for *outer, row in k.walk(shape, block.first_row + top, block.first_row + bottom):
            for lanes in k.vectors_between(panel, panel + 1, tile.width, self.columns):
                core = self.left.product(sums[Lanes((line.value - top) * tile.width, tile.width)], line.value, lanes)
                Point(k, [*batch, *outer, row], lanes).write(self.result, core)
            for offset in range(0, tile.width, CACHE_LINE // tile.dtype.itemsize):
                column = panel * tile.width + offset
                prefetch(k, self.result, [*batch, *outer, row + down, column + right])
                if self.resident is False:
                    prefetch(k, self.result, [*batch, *outer, row + tile.rows, column], near=True)
            line.value = line.value + 1
