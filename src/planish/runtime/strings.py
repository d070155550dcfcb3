"""Native code carries a string as its number in a table that lasts for one run. Equal strings have equal numbers."""

import numpy as np

from planish.ir.types import I64, STRING, Array, DType


def native_dtype(dtype: DType) -> DType:
    return I64 if dtype == STRING else dtype


class StringTable:
    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def encode(self, array: Array) -> Array:
        """Replace strings by their numbers. Arrays of other types pass through."""
        if array.dtype != STRING:
            return array
        numbers = [self._numbers.setdefault(text, len(self._numbers)) for text in array.flat]
        return np.array(numbers, I64).reshape(array.shape)

    def decode(self, array: Array, dtype: DType) -> Array:
        """Undo `encode`, for a tensor of that type."""
        if dtype != STRING:
            return array
        return np.array(list(self._numbers), STRING)[array.reshape(-1)].reshape(array.shape)
