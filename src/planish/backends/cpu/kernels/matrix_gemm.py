"""Which products run on AMX, and the loops around its microkernel.

    for each batch, block of rows and run of panels:        shared between the threads
        copy the rows, with their taps in a line            once for all panels, and only those that are not so already
        configure the tiles                                 once, since all have one shape
        for each panel and strip:
            microkernel
            epilogue on the tile before

A vector cannot be loaded from a tile's store, nor a tile from a vector's, until that has reached the cache. So all rows
are copied first, and the epilogue lags by one tile, which also lets it overlap with the products.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from planish.backends.cpu.kernels.chains import is_deep
from planish.backends.cpu.kernels.dot_instructions import Dot
from planish.backends.cpu.kernels.gemm import Blocking, Gemm, blockings_for
from planish.backends.cpu.kernels.matrix_tile import DOTS, LINE_BYTES, STEP_BYTES, MatrixTile, Strip
from planish.backends.cpu.kernels.matrix_trial import add_trial
from planish.backends.cpu.kernels.microkernel import Strips, Tile
from planish.backends.cpu.kernels.rows import Block
from planish.backends.cpu.language import Int, Lanes, Pointer, Val, ceil_div, clamp, select, smaller, times
from planish.backends.cpu.language.tiles import ROW_BYTES, STATE_BYTES, TILE_ROWS, TILE_WORDS, TileUnit
from planish.backends.cpu.targets import Target
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Node
from planish.ir.types import I32, I64, U8
from planish.ops import Constant
from planish.system import CACHE_LINE

# Vectors keep pace with the weights for so few rows, and need no copy or configuration.
_FEW_ROWS = 2
# Copying a shorter tap takes as long as multiplying it with vectors.
_LEAST_TAP_BYTES = 16
# Strips in a block: where the panels stay in cache, and at most where each block fetches them again.
_RESIDENT_STRIPS, _STREAMING_STRIPS = 4, 16
# A step takes 64 cycles, and an epilogue about as long as a few.
_STEP_CYCLES, _EPILOGUE_STEPS = 64, 4
_BLOCKINGS = {0: Blocking(), 12: Blocking(blocks="tall"), 13: Blocking(blocks="short")}
_VECTOR_RULE = 11  # as a tactic, where it is not the rule's


def tilings_for(
    node: Node, target: Target, dot: Dot, depth: Dim, taps: int, columns: Dim, adapts: bool = False
) -> Iterator[tuple[int, Blocking, Tile]]:
    """List a product's tactics, given the dot product that vectors would take. The first is the rule's."""
    prepacked = isinstance(node.inputs[1].op, Constant)
    matrix = _matrix_tile(node, dot, depth, taps, columns) if target.has_tiles and prepacked else None
    if matrix:
        yield from ((tactic, blocking, matrix) for tactic, blocking in _BLOCKINGS.items())
    if not matrix or dot.sums == I32:  # floats would get other bits
        for tactic, blocking in blockings_for(target, dot, depth, taps, columns, prepacked, adapts).items():
            tile = blocking.tile(target, dot, depth * taps, columns, prepacked)
            yield _VECTOR_RULE if matrix and not tactic else tactic, blocking, tile


def _matrix_tile(node: Node, vectors: Dot, depth: Dim, taps: int, columns: Dim) -> MatrixTile | None:
    """The number of rows counts only if it is known, so that no row's bits depend on the others."""
    types = (*(x.dtype for x in node.inputs), vectors.sums)
    dot = next((each for each in DOTS if (each.left, each.right, each.sums) == types), None)
    if not (dot and isinstance(depth, int) and isinstance(columns, int)):
        return None
    tap_bytes = depth * dot.left.itemsize
    is_small = tap_bytes < _LEAST_TAP_BYTES or taps * tap_bytes < ROW_BYTES or columns < TILE_WORDS
    has_few_rows = dims.provably(_FEW_ROWS * columns - node.output.type.size)
    # A step adds its own total to a sum, and so is one term of its chain.
    is_too_deep = dot.sums != I32 and is_deep(taps * tap_bytes // ROW_BYTES)
    return None if is_small or has_few_rows or is_too_deep else MatrixTile(dot)


def loops_for(tile: Tile) -> type[Gemm]:
    return MatrixGemm if isinstance(tile, MatrixTile) else Gemm


@dataclass(frozen=True)
class _FullStrips(Strips):
    """Only the last is short, since a tile takes as long for one row as for sixteen."""

    rows: Int

    def start(self, strip: Int) -> Int:
        return smaller(strip * self.least, self.rows)


class MatrixGemm(Gemm):
    tile: MatrixTile

    def emit(self) -> None:
        k, tile = self.k, self.tile
        assert isinstance(self.depth, int) and isinstance(self.taps, int)
        k.body.effort = "light"  # the time goes into the microkernel
        self.tap_bytes = self.depth * tile.dot.left.itemsize
        self.tap_words = -(-self.tap_bytes // 4)
        self.words = self.taps * self.tap_words
        self.steps = -(-self.words // TILE_WORDS)
        self.pitch = (self.steps | 1) * ROW_BYTES  # so that the copied rows fall into different sets of the cache
        self.may_stay = self.taps == 1 and self.tap_bytes % ROW_BYTES == 0

        rows, strips_per_block = times(self.row_shape), self.strips_per_block()
        strips = _FullStrips(ceil_div(rows, tile.rows), tile.rows, 0, rows)
        blocks = Strips.of(strips.count, strips_per_block)

        loaded = k.memo()
        self.left.reserve(strips_per_block)
        self.copies = k.scratch(U8, smaller(strips_per_block, strips.count) * tile.rows * self.pitch)
        self.starts, self.strides = k.scratch(I64, strips_per_block), k.scratch(I64, strips_per_block)
        self.tail = k.scratch(I32, STEP_BYTES // 4)
        self.sums = k.scratch(tile.dtype, 2 * tile.rows * tile.width)
        self.unit = TileUnit(k, k.scratch(U8, STATE_BYTES), "amx-tile" in k.target.processor.features)
        if self.unit.is_real:
            add_trial(k.library)

        tasks = [*self.batch, blocks.count, self.panel_count]
        for start, stop in k.parallel(times(tasks), (self.steps + _EPILOGUE_STEPS) * _STEP_CYCLES * blocks.least):
            for (*batch, number), first_panel, last_panel in k.runs(tasks, start, stop):
                first_strip, last_strip = blocks.start(number), blocks.start(number + 1)
                first_row, last_row = strips.start(first_strip), strips.start(last_strip)
                block = Block(batch, strips, first_strip, last_strip, first_row, last_row - first_row)
                for _ in loaded.changes_to([*batch, number], tasks[:-1]):
                    self.left.load(block, self.row_shape)
                    for strip in k.loop(last_strip, first_strip):
                        self.place_strip(block, strip)
                self.unit.configure()
                self.emit_block(block, first_panel, last_panel)
                self.unit.release()

    def strips_per_block(self) -> Int:
        fitting = self.k.target.l2_bytes // 2 // (self.tile.rows * (self.pitch + self.taps * I64.itemsize))
        usual = clamp(fitting, 1, select(self.resident, _RESIDENT_STRIPS, _STREAMING_STRIPS))
        return {"short": ceil_div(usual, 2), "usual": usual, "tall": usual * 2}[self.blocking.blocks]

    def place_strip(self, block: Block, strip: Int) -> None:
        """Note where its rows are loaded from: where they lie, if they are whole tiles of evenly spaced lines."""
        k, top, number = self.k, block.start(strip), strip - block.first_strip
        rows, table, copy = block.start(strip + 1) - top, self.left.table + top, self.copies + top * self.pitch
        stays: Val | bool = False
        if self.may_stay:
            stride, lanes = table[1] - table[0], Lanes(0, self.tile.rows, rows)
            strays = lanes.where(table[lanes] ^ table[0] + Lanes(0, lanes.width).steps(k.body) * stride, 0)
            misfit = strays.fold(lambda a, b: a | b) | (table[0] | stride) & CACHE_LINE - 1 | rows % TILE_ROWS
            stays = misfit.equals(0)
        for holds in k.either(stays):
            self.starts[number], self.strides[number] = (table[0], stride) if holds else (copy.address, self.pitch)
            for row in () if holds else k.loop(rows):
                self.copy_row(top + row, copy + row * self.pitch)

    def copy_row(self, row: Int, line: Pointer) -> None:
        """Zeros fill each tap up to whole words, as in the panel, and the line up to whole steps."""
        line[Lanes((self.steps - 1) * ROW_BYTES, ROW_BYTES)] = 0
        for tap in self.k.loop(self.taps):
            source, place = self.left.at(tap, row).viewed_as(U8), line + tap * self.tap_words * 4
            for lanes in self.k.vectors(self.tap_bytes, ROW_BYTES):
                words = None if lanes.count is None else ceil_div(lanes.count, 4)
                (place + lanes.start).viewed_as(I32)[Lanes(0, TILE_WORDS, words)] = source[lanes].bits_as(I32)

    def emit_block(self, block: Block, first_panel: Int, last_panel: Int) -> None:
        k, tile, strips = self.k, self.tile, block.last_strip - block.first_strip
        tiles = (last_panel - first_panel) * strips

        def place(turn: Int) -> tuple[Int, Int, Pointer]:
            sums = self.sums + turn % 2 * tile.rows * tile.width
            return first_panel + turn // strips, block.first_strip + turn % strips, sums

        for turn in k.loop(tiles + 1):
            for _ in k.provided(turn < tiles):
                self.multiply_tile(block, *place(turn))
            for _ in k.provided(turn > 0):
                panel, strip, sums = place(turn - 1)
                self.finish_tile(sums, block, block.start(strip), block.start(strip + 1), panel)

    def multiply_tile(self, block: Block, panel: Int, strip: Int, sums: Pointer) -> None:
        """Each strip prefetches its share of the next panel."""
        k, number = self.k, strip - block.first_strip
        weights = self.right.panel(block.batch, panel).viewed_as(U8)
        last_step = weights + (self.steps - 1) * STEP_BYTES
        if rest := self.words % TILE_WORDS:  # what follows the panel may be no memory, or an infinity
            with k.when(k.value(number).equals(0)):
                for line in k.loop(TILE_WORDS):
                    lanes = Lanes(line * self.tile.width, self.tile.width)
                    for is_there in k.either(line < rest):
                        self.tail[lanes] = last_step.viewed_as(I32)[lanes] if is_there else 0
            last_step = self.tail
        for _ in k.provided(self.resident):
            self.left.prefetch(block, strip, panel, self.panel_count)
        lines = ceil_div(STEP_BYTES // CACHE_LINE, block.last_strip - block.first_strip)
        upcoming = weights + (self.words * LINE_BYTES + number * lines * self.steps * CACHE_LINE)
        call = Strip(
            block.start(strip + 1) - block.start(strip), self.starts[number], self.strides[number], self.steps,
            weights.address, last_step.address, sums.address, upcoming.address, lines,
        )  # fmt: skip
        self.tile.multiply_strip(self.unit, call)
