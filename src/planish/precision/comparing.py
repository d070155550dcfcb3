"""The error of an output, whatever its kind."""

import math
from typing import Any

import numpy as np

from planish.interface.ragged import Ragged
from planish.ir.types import F64, FLOATS, NARROW_FLOATS, Array


def pieces(value: Any) -> list[Array]:
    """The arrays in a tensor, a sequence, a ragged batch or an optional."""
    if value is None:
        return []
    if isinstance(value, list | tuple | Ragged):
        return [array for item in value for array in pieces(item)]
    return [np.asarray(value)]


def is_real(array: Array) -> bool:
    return array.dtype in (*FLOATS, *NARROW_FLOATS)


def has_nan(given: Any) -> bool:
    return any(is_real(array) and np.isnan(array).any() for array in pieces(given))


def relative_error(got: Any, wanted: Any) -> float:
    """For floats the relative L2 distance, and for other types the share of the elements that differ.

    It is infinite, and never NaN, where shapes or values that are not finite differ, or where only zeros were wanted.
    """
    ours, theirs = pieces(got), pieces(wanted)
    if [array.shape for array in ours] != [array.shape for array in theirs]:
        return math.inf
    if not any(array.size for array in theirs):
        return 0.0
    a, b = (np.concatenate([array.ravel() for array in arrays]) for arrays in (ours, theirs))
    if not is_real(b):
        return float(np.mean(a != b))
    a, b = a.astype(F64), b.astype(F64)
    finite = np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return math.inf
    # Not `linalg.norm`, whose threads would go on spinning beside the engine's.
    with np.errstate(over="ignore"):
        distance, size = (math.sqrt(np.square(x).sum()) for x in (a[finite] - b[finite], b[finite]))
    return 0.0 if distance == 0 else distance / size if size and math.isfinite(distance) else math.inf
