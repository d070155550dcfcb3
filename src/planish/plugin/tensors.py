"""Tensors with their data, as a Python implementation gets them."""

from __future__ import annotations

import ctypes
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from planish.errors import PluginError
from planish.ir.types import BF16, Array, DType
from planish.ir.variants import Layout
from planish.plugin.combinations import FP8
from planish.system.files import survive_writes

# DLPack's codes for the types that NumPy does not export.
_TYPE_CODES = {BF16: 4, FP8: 10}
# Where the code lies in what a capsule of each name points to.
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def logical_order(rank: int, layout: Layout) -> list[int] | None:
    """The axis in memory of each of a tensor's own. None if its channels are cut into blocks."""
    order = list(range(rank))
    if layout != Layout.LINEAR:
        order.insert(rank - layout.least_rank, order.pop())
    return None if layout.is_blocked else order


@dataclass(frozen=True, eq=False)
class Tensor:
    """The engine's own memory, for the length of one call. `np.asarray` and DLPack see it without a copy.

    They see the axes of `shape`, unless the format cuts the channels into blocks: then [..., block, H, W, channel].
    """

    _data: Any  # a NumPy array or a torch tensor, with the axes that are to be seen
    shape: tuple[int, ...]  # in the model's order of axes; a size that depends on data is at its upper bound
    dtype: DType
    format: str  # the layout's name
    _varies: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements, for the axes that `np.asarray` sees."""
        if isinstance(self._data, np.ndarray):
            return tuple(stride // self.dtype.itemsize for stride in self._data.strides)
        return tuple(self._data.stride())

    @property
    def data_ptr(self) -> int:
        return int(self._data.ctypes.data if isinstance(self._data, np.ndarray) else self._data.data_ptr())

    def aliased(self, shape: Iterable[int] | None = None) -> Tensor:
        """The same memory in another shape. Of an output whose size depends on data, the part that has that shape."""
        sizes = self.shape if shape is None else tuple(map(operator.index, shape))
        fits = len(sizes) == self.ndim and all(0 <= size <= most for size, most in zip(sizes, self.shape))
        if sizes == self.shape:
            data = self._data
        elif self._varies and fits and self._data.ndim == self.ndim:
            data = _corner(self._data, sizes)
        elif self.format == Layout.LINEAR and min(sizes, default=0) >= 0 and math.prod(sizes) <= self.numel():
            if self._varies and self.strides != tuple(math.prod(self.shape[i + 1 :]) for i in range(self.ndim)):
                raise PluginError("a part of a tensor has gaps, so it cannot be reshaped.")
            data = self._data.reshape(-1)[: math.prod(sizes)].reshape(sizes)
        else:
            raise PluginError(f"{self} cannot be seen in the shape {sizes}.")
        return replace(self, _data=data, shape=sizes)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if not isinstance(self._data, np.ndarray) and self._data.is_cuda:
            raise PluginError("this tensor is on the GPU.", hint="torch.from_dlpack sees tensors on any device.")
        return np.array(self._data if isinstance(self._data, np.ndarray) else self._data.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        if not isinstance(self._data, np.ndarray) or self.dtype not in _TYPE_CODES:
            return self._data.__dlpack__(**options)
        capsule = self._data.view(f"u{self.dtype.itemsize}").__dlpack__(**options)
        name = _capsule_name(capsule)
        code = ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _CODE_OFFSETS[name])
        code.value = _TYPE_CODES[self.dtype]
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        device: tuple[int, int] = self._data.__dlpack_device__()
        return device

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """On the CPU this raises AttributeError, which is how its users find out."""
        interface: dict[str, Any] = self._data.__cuda_array_interface__
        return interface

    def __repr__(self) -> str:
        return f"<Tensor {self.dtype.name}{list(self.shape)} {self.format}>"


def _corner(data: Any, sizes: tuple[int, ...]) -> Any:
    return data[(*map(slice, sizes), ...)]


def lend(data: Any, shape: tuple[int, ...], dtype: DType, layout: Layout, writable: bool, varies: bool) -> Tensor:
    """`data` is dense, and in the layout's form."""
    if (order := logical_order(len(shape), layout)) is not None:
        data = _corner(data.transpose(order) if isinstance(data, np.ndarray) else data.permute(order), shape)
    if isinstance(data, np.ndarray) and not writable:
        data = data.view()
        data.flags.writeable = False
        survive_writes(data)  # PyTorch ignores the flag
    return Tensor(data, shape, dtype, layout, varies)
