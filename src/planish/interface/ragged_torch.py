"""PyTorch's two nested layouts as NumPy arrays. `Ragged` imports this only when it is asked to convert."""

from typing import Any

import numpy as np
import torch

from planish.errors import InputError
from planish.interface.torch_tensors import array_of_tensor, tensor_of_array
from planish.ir.types import Array


def is_jagged(nested: Any) -> bool:
    if not isinstance(nested, torch.Tensor) or not nested.is_nested:
        raise InputError(
            f"from_torch takes a nested tensor, not a plain {type(nested).__name__}.",
            hint="Ragged(list_of_arrays) and Ragged.from_padded take plain tensors.",
        )
    if nested.is_meta:
        raise InputError("this nested tensor is on the meta device, so it holds no data.")
    return bool(nested.layout == torch.jagged)


def asks_for_jagged(layout: Any) -> bool | None:
    if layout not in (None, torch.jagged, torch.strided):
        raise InputError(f"a nested tensor's layout is torch.jagged or torch.strided, not {layout!r}.")
    return None if layout is None else bool(layout == torch.jagged)


def read_jagged(nested: Any) -> tuple[Array, int, Array, Array]:
    """Give a jagged tensor's values, their uneven axis, and each piece's start and length along it."""
    values, boundaries = array_of_tensor(nested.values()), array_of_tensor(nested.offsets()).astype(np.int64)
    # The uneven dimension is the one whose size is a symbol.
    axis = [isinstance(size, int) for size in nested.shape[1:]].index(False)
    starts = boundaries[:-1]
    lengths = np.diff(boundaries) if nested.lengths() is None else array_of_tensor(nested.lengths()).astype(np.int64)
    # PyTorch makes a jagged tensor without looking at these numbers.
    if (outside := (starts < 0) | (lengths < 0) | (lengths > values.shape[axis] - starts)).any():
        at = outside.argmax()
        raise InputError(
            f"piece {at} of this nested tensor has start {starts[at]} and length {lengths[at]}, "
            f"but its values have rows from 0 to {values.shape[axis]}."
        )
    return values, axis, starts, lengths


def read_strided(nested: Any) -> tuple[Array, Array, Array, Array]:
    """Give a strided nested tensor's whole storage, and each piece's offset, sizes and strides in it."""
    nested = nested.detach().cpu()
    buffer = array_of_tensor(torch.empty(0, dtype=nested.dtype, device="cpu").set_(nested.untyped_storage()))
    if nested.size(0) == 0:
        return buffer, np.empty(0, np.int64), np.empty((0, 0), np.int64), np.empty((0, 0), np.int64)
    tables = nested._nested_tensor_storage_offsets(), nested._nested_tensor_size(), nested._nested_tensor_strides()
    offsets, sizes, strides = map(array_of_tensor, tables)
    return buffer, offsets, sizes, strides


def make_jagged(values: Array, axis: int, starts: Array, lengths: Array) -> Any:
    boundaries = np.append(starts, values.shape[axis])
    # Many operators refuse a tensor that has lengths, so it gets them only if there are gaps.
    gaps = lengths.sum() != values.shape[axis]
    # Without the extremes, PyTorch pads every piece to the length of all together.
    least, most = (int(lengths.min()), int(lengths.max())) if len(lengths) else (0, 0)
    return torch.nested.nested_tensor_from_jagged(
        tensor_of_array(values),
        tensor_of_array(boundaries),
        tensor_of_array(lengths) if gaps else None,
        axis + 1,
        least,
        most,
    )


def make_strided(buffer: Array, offsets: Array, sizes: Array, strides: Array) -> Any:
    if len(offsets) == 0:
        return torch.nested.nested_tensor([], dtype=tensor_of_array(buffer[:0]).dtype, device="cpu")
    # Operators take the storage of a tensor without gaps to be exactly its elements, so it must end where they do.
    filled = sizes.all(axis=1)
    stops = (offsets + ((sizes - 1) * strides).sum(axis=1) + 1)[filled]
    start, stop = (offsets[filled].min(), stops.max()) if filled.any() else (0, 0)
    tables = sizes, strides, np.clip(offsets, start, stop) - start
    return torch._nested_view_from_buffer(tensor_of_array(buffer[start:stop]), *map(tensor_of_array, tables))
