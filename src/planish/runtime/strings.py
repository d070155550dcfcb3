"""Native code carries a string as its number in a table that lasts for one run. Equal strings have equal numbers."""

from itertools import count, repeat

import numpy as np

from planish.ir.program import Program
from planish.ir.types import I64, STRING, Array, DType


def native_dtype(dtype: DType) -> DType:
    return I64 if dtype == STRING else dtype


class StringTable:
    """The constants come first, and are not copied, since they may be a whole vocabulary."""

    def __init__(self, program: Program) -> None:
        self._constants, self._constant_texts = program.string_numbers, program.string_array
        # A string that comes again keeps its first number, and leaves a gap. So no line of Python runs for each.
        self._others: dict[str, int] = {}
        self._other_texts: list[str] = []

    def encode(self, array: Array) -> Array:
        """Replace strings by their numbers. Arrays of other types pass through."""
        if array.dtype != STRING:
            return array
        if not self._constants:
            return self._number_others(array.ravel().tolist()).reshape(array.shape)
        numbers = np.fromiter(map(self._constants.get, array.ravel().tolist(), repeat(-1)), I64, array.size)
        if (others := (numbers < 0).nonzero()[0]).size:
            numbers[others] = self._number_others(array.take(others).tolist())
        return numbers.reshape(array.shape)

    def _number_others(self, texts: list[str]) -> Array:
        fresh = count(len(self._constants) + len(self._other_texts))
        self._other_texts += texts
        return np.fromiter(map(self._others.setdefault, texts, fresh), I64, len(texts))

    def decode(self, array: Array, dtype: DType) -> Array:
        """Undo `encode`, for a tensor of that type."""
        if dtype != STRING:
            return array
        numbers, first = array.ravel(), len(self._constants)
        if not self._other_texts:
            return self._constant_texts[numbers].reshape(array.shape)
        texts = np.fromiter(self._other_texts, STRING, len(self._other_texts)).take(numbers - first, mode="clip")
        if first:
            texts[numbers < first] = self._constant_texts[numbers[numbers < first]]
        return texts.reshape(array.shape)
