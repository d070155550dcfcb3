"""Constants as kernels read them."""

import math

from planish.ir import records
from planish.ir.payload import Payload
from planish.ir.types import Array, DType


@records.stored
class Packing:
    """How a constant is laid out for its kernel: reshaped, transposed, then cut into panels.

    Panels turn [*batch, *depth, columns] into [*batch, panels, *depth, panel_width], padded with zeros.
    """

    dtype: DType
    shape: tuple[int, ...]
    order: tuple[int, ...]
    panel_width: int = 0  # 0 for no panels
    batch_axes: int = 0
    # In a panel, so many neighbours along the last axis of the depth lie together within each column.
    interleave: int = 1
    # Before the transposition, each of the last axes is multiplied by one of these matrices, as Winograd's method asks.
    transforms: tuple[tuple[tuple[float, ...], ...], ...] = ()
    # After it, each depth and each column is multiplied by a float32 from one of these two. They lose no bit.
    factors: tuple[bytes, ...] = ()

    @property
    def packed_shape(self) -> tuple[int, ...]:
        sizes = (*self.shape[: len(self.shape) - len(self.transforms)], *map(len, self.transforms))
        shape = [sizes[axis] for axis in self.order]
        if self.panel_width:
            shape.insert(self.batch_axes, -(-shape.pop() // self.panel_width))
            shape[-1] = -(-shape[-1] // self.interleave)
            shape.append(self.panel_width * self.interleave)
        return tuple(shape)

    @property
    def packed_bytes(self) -> int:
        return math.prod(self.packed_shape) * self.dtype.itemsize


@records.stored
class Weight:
    """A constant, with the packing that one kernel wants of it."""

    payload: Payload
    packing: Packing

    @staticmethod
    def of(array: Array) -> "Weight":
        """An array as it is, in row-major order."""
        return Weight(Payload(array), Packing(array.dtype, array.shape, tuple(range(array.ndim))))
