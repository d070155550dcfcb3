"""Intel's AMX: eight tile registers, of up to 16 rows of 64 bytes, and their portable twin.

A product takes 32-bit words, each of two bfloats or four bytes along the depth. The left tile has a row of them for
each row of the sums, and the right tile a column for each column.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from planish.backends.cpu.language.functions import Function, Library
from planish.backends.cpu.language.memory import Lanes, Pointer
from planish.backends.cpu.language.special import half_of_pairs, sum_of_products
from planish.backends.cpu.language.values import Int, Val, fma, select
from planish.ir.types import BF16, F32, I32, I64, U8, U16, U32, DType

TILE_ROWS, TILE_WORDS = 16, 16
ROW_BYTES = 4 * TILE_WORDS
_TILES = 8
# A configuration has the palette, the row to restart at, each tile's bytes in a row, and each one's rows.
_CONFIGURATION = struct.Struct("<BB14x8H16x8B8x")
_PALETTE, _BYTES_AT, _ROWS_AT = 1, 16, 48
_WHOLE_TILES = _CONFIGURATION.pack(_PALETTE, 0, *[ROW_BYTES] * _TILES, *[TILE_ROWS] * _TILES)
STATE_BYTES = _CONFIGURATION.size + _TILES * TILE_ROWS * ROW_BYTES


@dataclass(frozen=True)
class TileUnit:
    """The instructions, as one function sees them. Tiles are named by their numbers, and strides are in bytes.

    The configuration is loaded from the `state`, behind which the twin keeps its registers.
    """

    f: Function
    state: Pointer
    is_real: bool

    def configure(self) -> None:
        """Make all tiles whole, and clear them. This is slow, and any other code of the thread may undo it."""
        for number, word in enumerate(np.frombuffer(_WHOLE_TILES, I64)):
            self.state.viewed_as(I64)[number] = int(word)
        if self.is_real:
            self._instruction("ldtilecfg", self.state)
        else:
            for tile in range(_TILES):
                self.zero(tile)

    def release(self) -> None:
        """Spare the system the saving of the tiles, and let the core sleep deeply."""
        if self.is_real:
            self._instruction("tilerelease")
        else:
            self.state.viewed_as(I64)[Lanes(0, _CONFIGURATION.size // 8)] = 0

    def zero(self, tile: int) -> None:
        self._either("tilezero", _zero, tile)

    def load(self, tile: int, start: Pointer, stride: Int, passing: bool = False) -> None:
        """Rows that are only `passing` are the first to leave the first-level cache."""
        self._either("tileloaddt164" if passing else "tileloadd64", _load, tile, start, self.f.value(stride))

    def store(self, tile: int, start: Pointer, stride: Int) -> None:
        self._either("tilestored64", _store, tile, start, self.f.value(stride))

    def multiply(self, sums: int, left: int, right: int, types: tuple[DType, DType]) -> None:
        """Add a product to the sums. Integers wrap around, and floats know no denormals."""
        name = "tdpbf16ps" if BF16 in types else f"tdpb{''.join('u' if x == U8 else 's' for x in types)}d"
        self._either(name, partial(_multiply, types), sums, left, right)

    def _instruction(self, name: str, *operands: int | Pointer | Val) -> None:
        self.f.body.call(f"llvm.x86.{name}", "void", *(f"i8 {x}" if isinstance(x, int) else str(x) for x in operands))

    def _either(self, name: str, twin: Callable[..., None], *operands: int | Pointer | Val) -> None:
        if self.is_real:
            return self._instruction(name, *operands)
        library = self.f.library
        routine = library.shared(name, partial(_twin_routine, library, twin, len(operands)))
        self.f.call(routine, self.state, *operands)


def _twin_routine(library: Library, twin: Callable[..., None], operands: int) -> Function:
    f = Function(library, "twin", 1 + operands, effort="light")
    twin(f, Pointer.at(f.parameters[0], U8), *f.parameters[1:])
    f.finish()
    return f


class _Register:
    """One of the twin's. To use one that is not configured ends the process, as it does on the processor."""

    def __init__(self, f: Function, state: Pointer, number: Val) -> None:
        self.rows = state[_ROWS_AT + number].to(I64)
        self.words = (state + _BYTES_AT).viewed_as(U16)[number].to(I64) // 4
        self.start = (state + (_CONFIGURATION.size + number * (TILE_ROWS * ROW_BYTES))).viewed_as(I32)
        _trap_if(f, state[0].differs(_PALETTE) | self.rows.equals(0))

    def __getitem__(self, row: Int) -> Val:
        return self.start[Lanes(row * TILE_WORDS, TILE_WORDS)]

    def __setitem__(self, row: Int, words: Val | int) -> None:
        self.start[Lanes(row * TILE_WORDS, TILE_WORDS)] = words


def _trap_if(f: Function, condition: Val) -> None:
    with f.when(condition):
        f.body.call("llvm.trap", "void")


def _zero(f: Function, state: Pointer, number: Val) -> None:
    tile = _Register(f, state, number)
    for row in f.loop(TILE_ROWS):
        tile[row] = 0


def _load(f: Function, state: Pointer, number: Val, start: Val, stride: Val) -> None:
    tile = _Register(f, state, number)
    for row in f.loop(tile.rows):
        tile[row] = Pointer.at(start + row * stride, I32)[Lanes(0, TILE_WORDS, tile.words)]


def _store(f: Function, state: Pointer, number: Val, start: Val, stride: Val) -> None:
    tile = _Register(f, state, number)
    for row in f.loop(tile.rows):
        Pointer.at(start + row * stride, I32)[Lanes(0, TILE_WORDS, tile.words)] = tile[row]


def _multiply(types: tuple[DType, DType], f: Function, state: Pointer, *numbers: Val) -> None:
    """Floats at even and at odd depths are summed apart, and only their total is added to the tile."""
    sums, left, right = (_Register(f, state, number) for number in numbers)
    _trap_if(f, numbers[0].equals(numbers[1]) | numbers[0].equals(numbers[2]) | numbers[1].equals(numbers[2]))
    _trap_if(f, sums.rows.differs(left.rows) | sums.words.differs(right.words) | left.words.differs(right.rows))
    for row in f.loop(sums.rows):
        whole, even, odd = f.variable(sums[row]), f.variable(0, F32, TILE_WORDS), f.variable(0, F32, TILE_WORDS)
        for word in f.loop(left.words):
            a = left.start[row * TILE_WORDS + word].spread(TILE_WORDS).bits_as(types[0])
            b = right[word].bits_as(types[1])
            for upper, part in enumerate((even, odd)) if BF16 in types else ():
                x, y = (_flushed(half_of_pairs(each, bool(upper))) for each in (a, b))
                part.value = _flushed(fma(x, y, part.value))
            if BF16 not in types:
                whole.value = sum_of_products(whole.value, a, b)
        if BF16 in types:
            whole.value = _flushed(_flushed(whole.value.bits_as(F32)) + _flushed(even.value + odd.value)).bits_as(I32)
        sums[row] = whole.value


def _flushed(x: Val) -> Val:
    bits = x.bits_as(U32)
    flushed: Val = select((bits & 0x7F80_0000).equals(0), bits & 0x8000_0000, bits)
    return flushed.bits_as(F32)
