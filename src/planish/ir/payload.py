"""A constant's data, in a form that a frozen dataclass can hold."""

from planish.ir.types import Array

# Up to this many bytes, equal contents make equal payloads. Comparing larger ones would read every weight.
_COMPARED_BYTES = 1024


class Payload:
    def __init__(self, array: Array) -> None:
        self._array = array
        small = array.nbytes <= _COMPARED_BYTES
        self._key: object = (array.dtype, array.shape, array.tobytes() if small else id(array))

    @property
    def array(self) -> Array:
        return self._array

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Payload) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __str__(self) -> str:
        return str(self.array.tolist()) if self.array.size <= 8 else "..."
