"""The kinds of attributes: what an annotation means, and how a value gets from a model to a plugin."""

from __future__ import annotations

import types
import typing
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from planish.ir.types import BOOL, F64, FLOATS, I64, ORDERED, Array, DType
from planish.ops.plugins import PluginArray

KINDS = "int, float, bool, str, bytes, np.ndarray, npt.NDArray[np.int32] and the like, or a list of int, float or str"

_NUMBERS: dict[type, DType] = {int: I64, float: F64, bool: BOOL}


@dataclass(frozen=True)
class Kind:
    form: type  # a scalar's own, np.ndarray, list or tuple
    element: Any = None  # an array's dtype if it names one, or the type of a list's items
    optional: bool = False

    @staticmethod
    def of(annotation: Any) -> Kind | None:
        origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
        if origin in (typing.Union, types.UnionType):
            others = [argument for argument in arguments if argument is not type(None)]
            kind = Kind.of(others[0]) if len(others) == 1 else None
            return kind and replace(kind, optional=True)
        if annotation in (*_NUMBERS, str, bytes, np.ndarray):
            return Kind(annotation)
        # npt.NDArray is an alias of its own in some releases of NumPy, and spelled out in others.
        if np.ndarray in (origin, typing.get_origin(getattr(origin or annotation, "__value__", None))):
            scalars = (*arguments, *(inner for argument in arguments for inner in typing.get_args(argument)))
            return Kind(np.ndarray, next((dtype for dtype in ORDERED if dtype.type in scalars), None))
        if origin in (list, tuple, Sequence) and len(items := set(arguments) - {...}) == 1:
            (item,) = items
            return Kind(list if origin is list else tuple, item) if item in (*_NUMBERS, str) else None
        return None

    def agrees_with(self, other: Kind) -> bool:
        unsaid = self.element is None or other.element is None
        return self.form is other.form and (unsaid or self.element == other.element)

    def stored(self, value: Any) -> Any:
        """As a graph holds it. Raises ValueError for a value that is not of this kind."""
        if value is None and self.optional:
            return None
        if self.form in (str, bytes):
            return _text(value, self.form)
        if self.element is str:
            if not isinstance(value, list | tuple):
                raise ValueError(value)
            return tuple(_text(item, str) for item in value)
        dtype = self.element if self.form is np.ndarray else _NUMBERS[self.element or self.form]
        array = _numbers(value.array if isinstance(value, PluginArray) else value, dtype)
        if self.form is not np.ndarray and array.ndim != (self.form in (list, tuple)):
            raise ValueError(value)
        return array.item() if self.form in (int, bool) else PluginArray(array.dtype, array.shape, array.tobytes())

    def presented(self, stored: Any) -> Any:
        """As the plugin gets it. An array is read-only."""
        if isinstance(stored, PluginArray):
            stored = stored.array if self.form is np.ndarray else stored.array.tolist()
        return stored if stored is None or self.form is np.ndarray else self.form(stored)

    def __str__(self) -> str:
        name = "an array" if self.form is np.ndarray else self.form.__name__
        return name if self.element is None else f"{name} of {getattr(self.element, '__name__', self.element)}"


def _text(value: Any, form: type) -> str | bytes:
    if not isinstance(value, str | bytes):
        raise ValueError(value)
    if form is str:
        return value.decode() if isinstance(value, bytes) else str(value)
    return value.encode() if isinstance(value, str) else value


def _numbers(value: Any, dtype: DType | None) -> Array:
    """Only a float may be rounded: nothing else loses anything."""
    array = np.asarray(value)
    if array.dtype not in ORDERED:
        raise ValueError(value)
    if dtype is None or dtype in FLOATS:
        return array if dtype is None else array.astype(dtype)
    if array.size and (array.dtype in FLOATS or not np.array_equal(array.astype(dtype), array)):
        raise ValueError(value)
    return array.astype(dtype)
