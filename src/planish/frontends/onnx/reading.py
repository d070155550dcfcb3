"""Getting a model and its tensors out of files."""

import copy
import math
import os
from typing import TypeAlias, cast

import ml_dtypes
import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import TensorProto, numpy_helper

from planish.errors import ModelError, UnsupportedError
from planish.frontends.onnx.edits import apply_edits
from planish.frontends.onnx.messages import location_of
from planish.frontends.onnx.wire import OWN_BYTES, without_large_tensors
from planish.frontends.sources import Source, is_model_proto
from planish.ir.types import DTYPES, NARROW_FLOATS, NARROW_INTEGERS, STRING, Array, DType
from planish.system.files import drop_pages

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto

_DTYPES: dict[int, DType] = {onnx.helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in DTYPES}

# A sparse tensor is made dense, which may take so many bytes, or so many times as many as it is stored in.
_DENSE_BYTES, _DENSE_FACTOR = 1 << 26, 1000

# Files that are often taken for models, by how they begin.
_LOOKALIKES = {
    b"PK\x03\x04": "It is a zip. Open an engine with planish.load; export a PyTorch file with torch.onnx.export.",
    b"version https://git-lfs": "It is a Git LFS pointer. Fetch the file itself with `git lfs pull`.",
    b"<": "It looks like a web page, which a failed download leaves behind.",
}


def dtype_of(code: int) -> DType:
    """The element type that ONNX numbers so."""
    if code in _DTYPES:
        return _DTYPES[code]
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise ModelError(f"{code} is not the number of an element type")
    raise UnsupportedError(f"the element type {TensorProto.DataType.Name(code).lower()} is not supported")


def check_text(*names: str | bytes) -> None:
    """Refuse names that are not UTF-8, for which protobuf gives bytes."""
    for name in names:
        if isinstance(name, bytes):
            raise ModelError(f"the model is damaged: the name {name!r} is not text")


def _stored_bits(dtype: DType) -> int:
    """The bits of an element in a file, which has several of the narrowest to a byte. A graph gives each a byte."""
    if dtype in NARROW_FLOATS:
        return int(ml_dtypes.finfo(dtype).bits)
    return int(ml_dtypes.iinfo(dtype).bits) if dtype in NARROW_INTEGERS else 8 * dtype.itemsize


class ModelFile:
    """A parsed model, with its edits and its external data."""

    def __init__(self, given: ModelSource | Source) -> None:
        source, start = Source.of(given), b""
        self._data, self._contents = source.data, dict[str, Array]()
        if is_model_proto(source.model):
            is_edited = any(vars(source.edits).values())
            self.model = cast(onnx.ModelProto, copy.deepcopy(source.model) if is_edited else source.model)
        else:
            contents = self._contents[OWN_BYTES] = source.contents()
            self.model, start = _parse(without_large_tensors(contents)), contents[:64].tobytes()
            drop_pages(contents)
        if not self.model.graph.output:
            hint = next((hint for mark, hint in _LOOKALIKES.items() if start.startswith(mark)), "")
            raise ModelError(
                f"{source.label} is not an ONNX model, or is cut short: it holds no graph with outputs", hint
            )
        self._contents |= apply_edits(source.edits, self.model.graph)

    def array(self, tensor: TensorProto | onnx.SparseTensorProto) -> Array:
        name = tensor.name if isinstance(tensor, TensorProto) else tensor.values.name
        try:
            if min(tensor.dims, default=0) < 0:
                raise ValueError(f"its shape is {list(tensor.dims)}")
            if isinstance(tensor, onnx.SparseTensorProto):
                return self._densified(tensor)
            dtype = dtype_of(tensor.data_type)
            if tensor.data_location == TensorProto.EXTERNAL:
                return self._external(tensor, dtype)
            return numpy_helper.to_array(tensor)
        except (OSError, ValueError, IndexError, TypeError) as error:
            raise ModelError(f"cannot read the tensor {name!r}: {error}") from None

    def _densified(self, sparse: onnx.SparseTensorProto) -> Array:
        values, indices = self.array(sparse.values), self.array(sparse.indices)
        if math.prod(sparse.dims) * values.itemsize > max(_DENSE_BYTES, _DENSE_FACTOR * values.nbytes):
            raise ValueError(
                f"it is too sparse to be made dense: {values.size} values in the shape {list(sparse.dims)}"
            )
        dense = np.full(tuple(sparse.dims), "" if values.dtype == STRING else 0, values.dtype)
        if indices.ndim == 1:
            dense.reshape(-1)[indices] = values
        else:
            dense[tuple(indices.T)] = values
        return dense

    def _external(self, tensor: TensorProto, dtype: DType) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = location_of(tensor)
        if dtype == STRING:
            raise ValueError("strings cannot be external data")
        if location not in self._contents:
            self._contents[location] = self._data.contents(location)
        data = self._contents[location]
        count, bits = math.prod(tensor.dims), _stored_bits(dtype)
        needed = -(-count * bits // 8)
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", needed))
        if length < needed or (location == OWN_BYTES and length > needed):
            raise ValueError(f"it needs {needed} bytes, but has {length}")
        if not 0 <= offset <= len(data) - length:
            raise ValueError(f"it lies at bytes {offset} to {offset + length} of {location!r}, which has {len(data)}")
        if bits < 8:
            packed = TensorProto(
                dims=tensor.dims, data_type=tensor.data_type, raw_data=data[offset : offset + needed].tobytes()
            )
            return numpy_helper.to_array(packed)
        return np.frombuffer(data, dtype, count, offset).reshape(tensor.dims)


def _parse(data: bytes) -> onnx.ModelProto:
    """Parse a model, or give an empty one for what is none."""
    try:
        return onnx.load_model_from_string(data)
    except DecodeError:
        return onnx.ModelProto()
