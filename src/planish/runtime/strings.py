"""Native code carries a string as its number in a table that lasts for one run. Equal strings have equal numbers."""

import numpy as np

from planish.ir.types import I64, STRING, Array


class StringTable:
    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def encode(self, array: Array) -> Array:
        """Arrays of other types pass through."""
        if array.dtype != STRING:
            return array
        numbers = [self._numbers.setdefault(text, len(self._numbers)) for text in array.flat]
        return np.array(numbers, I64).reshape(array.shape)

    def decode(self, numbers: Array) -> Array:
        return np.array(list(self._numbers), STRING)[numbers.reshape(-1)].reshape(numbers.shape)
