"""Finding the large tensors in a model's bytes, so that they can be read where they lie.

Protobuf would copy each of them as it parses, and again whenever it is asked for one.
"""

import os
from collections import Counter
from typing import Any

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import ModelProto, TensorProto

from planish.ir.types import Array

# The location of external data that lies in the model's own bytes. No file can name it.
OWN_BYTES = f"/{os.urandom(16).hex()}"
_LARGE_BYTES = 1 << 14
_NUMBER, _SIZED = 0, 2  # kinds of field; the others have a fixed size
_FIXED_BYTES = {1: 8, 5: 4}


def without_large_tensors(contents: Array) -> bytes:
    """Give a model in which each large `raw_data` is external data in OWN_BYTES. One that is damaged stays so."""
    try:
        return _message(contents.data, 0, contents.size, ModelProto.DESCRIPTOR)
    except (LookupError, RecursionError, DecodeError):
        return contents.tobytes()


def _message(data: memoryview, start: int, stop: int, descriptor: Any) -> bytes:
    if descriptor is TensorProto.DESCRIPTOR:
        return _tensor(data, start, stop)
    parts: list[bytes | memoryview] = []
    for number, head, first, last, is_alone in _large_fields(data, start, stop):
        field = descriptor.fields_by_number.get(number)
        # A field that is no list may still come in several pieces, and then protobuf has to merge them.
        if field and field.message_type and (is_alone or field.default_value == []):
            inner = _message(data, first, last, field.message_type)
            parts += data[start:head], _encoded(number << 3 | _SIZED), _encoded(len(inner)), inner
            start = last
    return b"".join([*parts, data[start:stop]])


def _tensor(data: memoryview, start: int, stop: int) -> bytes:
    for number, head, first, last, is_alone in _large_fields(data, start, stop):
        if number == TensorProto.RAW_DATA_FIELD_NUMBER and is_alone:
            tensor = TensorProto.FromString(b"".join([data[start:head], data[last:stop]]))
            if not (tensor.data_location or tensor.data_type == TensorProto.STRING or tensor.HasField("segment")):
                tensor.ClearField("external_data")
                tensor.data_location = TensorProto.EXTERNAL
                for key, value in {"location": OWN_BYTES, "offset": first, "length": last - first}.items():
                    tensor.external_data.add(key=key, value=str(value))
                return bytes(tensor.SerializeToString())
    return bytes(data[start:stop])


def _large_fields(data: memoryview, at: int, stop: int) -> list[tuple[int, int, int, int, bool]]:
    """List each one's number, its start, the start and the end of its contents, and whether no other has its number."""
    large, counts = [], Counter[int]()
    while (head := at) < stop:
        tag, at = _decoded(data, at)
        if tag & 7 not in (_NUMBER, _SIZED):
            at += _FIXED_BYTES[tag & 7]
            continue
        number, at = _decoded(data, at)
        if tag & 7 == _SIZED:
            at += number
            counts[tag >> 3] += 1
            if number >= _LARGE_BYTES:
                large.append((tag >> 3, head, at - number, at))
    if at > stop:
        raise IndexError
    return [(*field, counts[field[0]] == 1) for field in large]


def _decoded(data: memoryview, at: int) -> tuple[int, int]:
    """Read a number of seven bits to a byte, and give it with the place after it."""
    number = 0
    for shift in range(0, 70, 7):
        number, at = number | (data[at] & 127) << shift, at + 1
        if data[at - 1] < 128:
            return number, at
    raise IndexError


def _encoded(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _encoded(number >> 7)
