"""PyTorch's element types and tensors in a graph's terms."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from planish.errors import UnsupportedError
from planish.frontends.torch.scalars import Scalar, as_tensor
from planish.interface.torch_tensors import array_of_tensor
from planish.ir.graph import Value
from planish.ir.types import DTYPES, F64, FLOATS, I64, INTEGERS, NARROW_INTEGERS, Array, DType
from planish.ops.build import cast
from planish.ops.folding import constant

_DTYPES = {
    getattr(torch, dtype.name): dtype
    for dtype in DTYPES
    if dtype not in NARROW_INTEGERS and isinstance(vars(torch).get(dtype.name), torch.dtype)
}
_TORCH_DTYPES = {ours: theirs for theirs, ours in _DTYPES.items()}


@dataclass(frozen=True)
class Complex:
    """Its real and imaginary parts lie along a last axis. Only host steps compute with it."""

    parts: Value


def dtype_of(dtype: Any) -> DType:
    """For a complex type, that of its parts."""
    real = dtype.to_real() if dtype.is_complex else dtype
    if real not in _DTYPES:
        raise UnsupportedError(f"tensors of {dtype} are not supported")
    return _DTYPES[real]


def contents(name: str, tensor: Any) -> Array:
    """Shares the tensor's memory."""
    if tensor.is_meta or tensor.layout != torch.strided or type(tensor.data) is not torch.Tensor:
        raise UnsupportedError(f"{name!r} must be a plain, dense tensor that holds its data")
    tensor = tensor.detach()
    return array_of_tensor(torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor)


def converted(x: Value | Scalar, dtype: DType) -> Value:
    """As PyTorch converts: integers wrap, and a float reaches a narrow integer by way of a wide one."""
    if isinstance(x, int | float) and dtype in FLOATS:
        return constant(np.array(float(x), F64).astype(dtype))
    x = x if isinstance(x, Value) else as_tensor(x)
    return cast(cast(x, I64) if x.dtype in FLOATS and dtype in INTEGERS and dtype.itemsize < 4 else x, dtype)


def promoted(*operands: Value | Scalar) -> DType:
    """The type in which two operands meet."""

    def stand_in(x: Value | Scalar) -> Any:
        if isinstance(x, Value):
            return torch.empty([1] * min(x.rank, 1), dtype=_TORCH_DTYPES[x.dtype], device="meta")
        return as_tensor(x).dtype.type(0).item()

    return dtype_of(torch.result_type(*map(stand_in, operands)))
