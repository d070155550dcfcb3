"""Getting a model and its tensors out of files."""

import copy
import io
import math
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import ml_dtypes
import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import TensorProto, numpy_helper

from planish.errors import ModelError, UnsupportedError
from planish.frontends.onnx.files import (
    Contents,
    ExternalData,
    PrivateCopy,
    copy_of,
    lies_on_disk,
    normal_location,
    version_of,
)
from planish.ir.types import DTYPES, NARROW_FLOATS, NARROW_INTEGERS, STRING, Array, DType

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto
Part = TypeVar("Part")

_DTYPES: dict[int, DType] = {onnx.helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in DTYPES}

# No protobuf message is larger.
_MOST_BYTES = 2**31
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


def parts_of(message: Any, kind: type[Part]) -> Iterator[Part]:
    """Every message of that kind within another, which may be one itself. Tensors are not looked into."""
    if isinstance(message, kind):
        yield message
    for field, value in () if isinstance(message, TensorProto) else message.ListFields():
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from parts_of(part, kind)


def external_tensors(message: Any) -> Iterator[TensorProto]:
    return (tensor for tensor in parts_of(message, TensorProto) if tensor.data_location == TensorProto.EXTERNAL)


def location_of(tensor: TensorProto) -> str:
    return {entry.key: str(entry.value) for entry in tensor.external_data}.get("location", "")


class ModelFile:
    """A parsed model, with its external data."""

    def __init__(self, source: ModelSource, external: ExternalData | None = None) -> None:
        self._path: Path | None = None
        self._contents: dict[Path, Contents] = {}
        self.is_edited = False  # for whoever changes `model` to set
        if isinstance(source, onnx.ModelProto):
            data, label = b"", "the ModelProto"
        elif isinstance(source, bytes):
            data, label = source, "the data"
        elif not isinstance(source, str | os.PathLike):
            hint = "Export a PyTorch module with torch.onnx.export first." if hasattr(source, "state_dict") else ""
            raise ModelError(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}", hint)
        elif isinstance(source, str) and "://" in source and not os.path.exists(source):
            hint = "Download it first. Only the command `planish` takes hf:// addresses."
            raise ModelError(f"{source!r} is an address, not a path", hint)
        else:
            self._path, label = Path(source), repr(str(source))
            try:
                self._version = version_of(self._path.stat())
                data = _contents(self._path)
            except (OSError, ValueError) as error:
                raise ModelError(f"cannot read the model {label}: {error}") from None
        self.model = source if isinstance(source, onnx.ModelProto) else _parse(data)
        if not self.model.graph.output:
            hint = next((hint for start, hint in _LOOKALIKES.items() if data.startswith(start)), "")
            raise ModelError(f"{label} is not an ONNX model, or is cut short: it holds no graph with outputs", hint)
        self.data = external or ExternalData(self._path)

    def kept(self) -> Callable[[], "ModelFile"]:
        """What opens the model again as it is now, whatever becomes of its files."""
        data = self.data
        for location in set(map(location_of, external_tensors(self.model))):
            with suppress(OSError, ValueError):  # it is told again if a build needs the tensor
                data.keep(location)
        if self._path is None or not lies_on_disk(self._path):
            model = copy.deepcopy(self.model)
            return lambda: ModelFile(copy.deepcopy(model), data)
        private = self._copy(self._path)
        return lambda: ModelFile(bytes(private.contents()), data)

    def _copy(self, path: Path) -> PrivateCopy:
        """Copy the model: from its file if possible, which is several times as quick as writing it out."""
        if not self.is_edited:
            with suppress(OSError, ValueError):  # it has changed or gone already
                return copy_of(path, self._version)
        contents = self.model.SerializeToString()
        return PrivateCopy(io.BytesIO(contents), len(contents))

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
        if (key := normal_location(location)) not in self._contents:
            self._contents[key] = self.data.contents(location)
        data = self._contents[key]
        count, bits = math.prod(tensor.dims), _stored_bits(dtype)
        needed = -(-count * bits // 8)
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", needed))
        if length < needed:
            raise ValueError(f"it needs {needed} bytes, but has {length}")
        if not 0 <= offset <= len(data) - length:
            raise ValueError(f"it lies at bytes {offset} to {offset + length} of {location!r}, which has {len(data)}")
        if bits < 8:
            packed = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data[offset : offset + needed])
            return numpy_helper.to_array(packed)
        return np.frombuffer(data, dtype, count, offset).reshape(tensor.dims)


def _contents(path: Path) -> bytes:
    facts = path.stat()
    if stat.S_ISCHR(facts.st_mode) or stat.S_ISBLK(facts.st_mode):
        raise ValueError("it is a device")
    if facts.st_size >= _MOST_BYTES:
        raise ValueError("an ONNX file is under 2 GB, and keeps larger weights as external data")
    return path.read_bytes()


def _parse(data: bytes) -> onnx.ModelProto:
    """Parse a model, or give an empty one for what is none."""
    try:
        return onnx.load_model_from_string(data)
    except DecodeError:
        return onnx.ModelProto()
