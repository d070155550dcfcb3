"""Native code carries a string as its number in a table that lasts for one run.

Equal strings have equal numbers if they are among the constants, or if the program compares strings. Hashing is most of
the cost, so any other string just gets the next number.
"""

import struct
from collections.abc import Iterator
from itertools import count, repeat

import numpy as np

from planish.ir.program import Program
from planish.ir.types import I64, STRING, Array, DType


def native_dtype(dtype: DType) -> DType:
    return I64 if dtype == STRING else dtype


class StringTable:
    """The constants come first, and are not copied, since they may be a whole vocabulary."""

    def __init__(self, program: Program, is_decoded: bool = True) -> None:
        """Unless it `is_decoded` or the program compares strings, those that are not constants need not differ."""
        self._program, self._size = program, len(program.strings)
        self._tells_apart = is_decoded or program.compares_strings
        # A string that comes again keeps its first number, and leaves a gap. So no line of Python runs for each.
        self._seen: dict[str, int] = {}
        self._others: list[Array] = []

    def encode(self, array: Array) -> Array:
        """Replace strings by their numbers. Arrays of other types pass through."""
        if array.dtype != STRING:
            return array
        program, start = self._program, self._size
        self._others.append(flat := array.ravel())
        self._size += flat.size
        if not program.strings and not program.compares_strings:
            return np.arange(start, self._size, dtype=I64).reshape(array.shape)
        texts, numbered = flat.tolist(), np.empty(array.shape, I64)
        numbers: Iterator[int] = count(start) if self._tells_apart else repeat(start)
        if program.compares_strings:
            numbers = map(self._seen.setdefault, texts, numbers)
        if program.strings:
            numbers = map(program.string_numbers.get, texts, numbers)
        struct.pack_into(f"{flat.size}q", numbered.data, 0, *numbers)  # sooner than NumPy converts them
        return numbered

    def decode(self, array: Array, dtype: DType) -> Array:
        """Undo `encode`, for a tensor of that type."""
        if dtype != STRING:
            return array
        numbers, constants = array.ravel(), self._program.string_array
        if self._size == constants.size:
            return constants.take(numbers).reshape(array.shape)
        if len(self._others) > 1:
            self._others = [np.concatenate(self._others)]
        texts = self._others[0].take(numbers - constants.size, mode="clip")
        if constants.size:
            places = (numbers < constants.size).nonzero()
            texts[places] = constants.take(numbers[places])
        return texts.reshape(array.shape)
