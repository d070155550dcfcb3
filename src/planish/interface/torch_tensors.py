"""PyTorch's tensors as NumPy arrays and back, without a copy where possible. Imported only where torch is in use."""

from typing import Any

import ml_dtypes
import torch

from planish.errors import UnsupportedError
from planish.ir.types import Array


def array_of_tensor(tensor: Any) -> Array:
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    name = str(tensor.dtype).removeprefix("torch.")
    # The types that NumPy lacks have the same names in ml_dtypes and PyTorch, and cross as integers of their width.
    narrow = tensor.dtype.is_floating_point and hasattr(ml_dtypes, name)
    try:
        array: Array = (tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")) if narrow else tensor).numpy()
    except TypeError:
        raise UnsupportedError(f"NumPy has no dtype for {tensor.dtype}.") from None
    return array.view(getattr(ml_dtypes, name)) if narrow else array


def tensor_of_array(array: Array) -> Any:
    dtype = getattr(torch, array.dtype.name, None)
    # PyTorch has names for integers narrower than a byte, but no tensors of them.
    if not isinstance(dtype, torch.dtype) or (hasattr(ml_dtypes, array.dtype.name) and not dtype.is_floating_point):
        raise UnsupportedError(f"PyTorch has no tensors of {array.dtype}.")
    if not (array.flags.writeable and array.flags.aligned and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="))
    if hasattr(ml_dtypes, array.dtype.name):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
    return torch.from_numpy(array)
