"""The microkernel for Intel's AMX: two by two tile registers of sums, so that each operand that is loaded serves twice.

It reads the same panels as the vector tile's dot products do. But its rows must be evenly spaced, with all their taps
in one line, and its depth is whole steps of 64 bytes.

    for each step of the depth:
        load two tiles of the rows and two of the panel, each just before its first product
        four products, which take as long as those loads do from the second-level cache
    store the sums
"""

from dataclasses import dataclass
from typing import NamedTuple

from planish.backends.cpu.kernels.dot_instructions import Dot
from planish.backends.cpu.kernels.microkernel import Tile
from planish.backends.cpu.language import Function, Int, Library, Pointer, select
from planish.backends.cpu.language.tiles import ROW_BYTES, TILE_ROWS, TILE_WORDS, TileUnit
from planish.ir.types import BF16, F32, I8, I32, U8
from planish.system import CACHE_LINE

DOTS = (Dot(BF16, BF16, F32, 2), *(Dot(left, right, I32, 4) for left in (U8, I8) for right in (U8, I8)))
# Of a row of a panel or of the sums, and of the rows of a panel that a step reads.
LINE_BYTES = 2 * ROW_BYTES
STEP_BYTES = TILE_WORDS * LINE_BYTES
# The registers, by half of the rows and of the columns.
_SUMS, _LEFT, _RIGHT = ((0, 1), (2, 3)), (4, 5), (6, 7)


class Strip(NamedTuple):
    """The arguments of the routine, with addresses and strides in bytes."""

    rows: Int  # it reads and writes 16, or if these are more, 32
    left: Int
    stride: Int
    steps: Int
    panel: Int
    last_step: Int  # where the panel's last rows are
    out: Int
    upcoming: Int = 0
    upcoming_lines: Int = 0  # to prefetch in each step


@dataclass(frozen=True)
class MatrixTile(Tile):
    rows: int = 2 * TILE_ROWS
    vectors: int = 2
    lanes: int = TILE_WORDS
    fetches_near: bool = False

    def multiply_strip(self, unit: TileUnit, strip: Strip) -> None:
        """The unit must be configured."""
        library = unit.f.library
        routine = library.shared((self, unit.is_real), lambda: self._strip_routine(library, unit.is_real))
        unit.f.call(routine, unit.state, *strip)

    def _strip_routine(self, library: Library, is_real: bool) -> Function:
        f = Function(library, "matrix_tile", 1 + len(Strip._fields), effort="light")
        unit, strip = TileUnit(f, Pointer.at(f.parameters[0], U8), is_real), Strip(*f.parameters[1:])

        def at(address: Int) -> Pointer:
            return Pointer.at(f.value(address), U8)

        for is_tall in f.either(strip.rows > TILE_ROWS):
            quarters = [(half, side) for half in range(1 + is_tall) for side in range(2)]
            for half, side in quarters:
                unit.zero(_SUMS[half][side])
            ahead = f.variable(strip.upcoming)
            for step in f.loop(strip.steps):
                right = select(step + 1 < strip.steps, strip.panel + step * STEP_BYTES, strip.last_step)
                for half, side in quarters:
                    if not side:  # the panel serves the next strip too, so it is what should stay in the cache
                        start = strip.left + half * TILE_ROWS * strip.stride + step * ROW_BYTES
                        unit.load(_LEFT[half], at(start), strip.stride, passing=True)
                    if not half:
                        unit.load(_RIGHT[side], at(right + side * ROW_BYTES), LINE_BYTES)
                    unit.multiply(_SUMS[half][side], _LEFT[half], _RIGHT[side], (self.dot.left, self.dot.right))
                for _ in f.loop(strip.upcoming_lines):
                    at(ahead.value).prefetch()
                    ahead.value = ahead.value + CACHE_LINE
            for half, side in quarters:
                unit.store(_SUMS[half][side], at(strip.out + half * STEP_BYTES + side * ROW_BYTES), LINE_BYTES)
        f.finish()
        return f
