"""Python's numbers and nested lists as arrays. They have no width of their own, so their values are what must fit.

In every message, `what` names the data as the user knows it, as in "input 'x'".
"""

import reprlib
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import numpy as np

from planish.errors import InputError
from planish.ir.types import BOOL, F64, FLOATS, INTEGERS, Array, DType

_Place = tuple[int, ...]


def is_plain(given: Any) -> bool:
    return isinstance(given, list | tuple | int | float | str) and not isinstance(given, np.generic)


def plain_array(what: str, dtype: DType, given: Any) -> Array:
    """Make an array of numbers or flags from Python's own."""
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        expect_even(what, given)
        raise InputError(f"{what} is not an array: {error}") from None
    if array.size == 0 or np.can_cast(array.dtype, dtype, "equiv"):
        return array.astype(dtype, copy=False)
    kinds = "iu" if dtype in INTEGERS else "iuf" if dtype in FLOATS else ""
    if array.dtype.kind not in kinds:
        # It may be that NumPy has no one type for these numbers, as for 10**20, or for 2**63 beside 1.
        array = np.asarray(given, object)
        for item in array.flat:
            if _kind(item) not in ("b" if dtype == BOOL else kinds):
                raise InputError(f"{what} holds {_described(item)}, but the model takes {dtype}.")
    return fitted(what, dtype, array)


def fitted(what: str, dtype: DType, numbers: Array) -> Array:
    """Convert numbers. A float may be rounded, but none may wrap around or become infinite."""
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        extremes = (int(numbers.min()), int(numbers.max())) if numbers.size else ()
        outside = [number for number in extremes if not limits.min <= number <= limits.max]
    elif numbers.dtype == object:
        outside = [number for number in numbers.flat if isinstance(number, int) and abs(number) >= 2**1023]
        if not outside:
            return fitted(what, dtype, numbers.astype(F64))
    else:
        with np.errstate(all="ignore"):
            rounded = numbers.astype(dtype)
        if not (outside := numbers[np.isinf(rounded) & np.isfinite(numbers)][:1].tolist()):
            return rounded
    if outside:
        raise InputError(f"{what} holds {_shown(outside[0])}, which is outside {dtype}.")
    return numbers.astype(dtype)


def expect_even(what: str, given: Any) -> None:
    """Name the first row that is not like the first at its depth."""
    firsts: dict[int, tuple[_Place, int | None]] = {}
    for place, length in _lengths(given):
        first, wanted = firsts.setdefault(len(place), (place, length))
        if length != wanted:
            raise InputError(
                f"{what} is not an array, as its rows have unequal lengths: "
                f"{_row(first, wanted)}, but {_row(place, length)}.",
                hint="Pad the rows to one length or, in Python, pass a batch of them as planish.Ragged.",
            )


def _lengths(given: Any) -> Iterator[tuple[_Place, int | None]]:
    """List the place and length of all that is nested in a list, as it is written. None is for what is no row."""
    pending: list[tuple[_Place, Any]] = [((), given)]
    while pending:
        place, item = pending.pop()
        is_row = isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0
        yield place, len(item) if is_row else None
        if is_row and len(place) <= 64:  # NumPy has no more axes, and a list may hold itself
            count = min(len(item), 1) if getattr(item, "dtype", object) != np.dtype(object) else len(item)
            pending += [((*place, index), item[index]) for index in reversed(range(count))]


def _row(place: _Place, length: int | None) -> str:
    name = "".join(f"[{index}]" for index in place)
    return f"{name} is a single value" if length is None else f"row {name} has {length}"


def _kind(item: Any) -> str:
    if isinstance(item, bool | np.bool_):
        return "b"
    return "i" if isinstance(item, int | np.integer) else "f" if isinstance(item, float | np.floating) else "O"


def _described(item: Any) -> str:
    if isinstance(item, str | bytes):
        return f"text, such as {reprlib.repr(item if type(item) is bytes else str(item))}"
    kinds = {"b": "booleans", "i": "integers", "f": "floats"}
    if _kind(item) in kinds:
        return f"{kinds[_kind(item)]}, such as {_shown(item)}"
    return "None" if item is None else f"a {type(item).__name__}"


def _shown(number: Any) -> str:
    return f"{Decimal(number):.3e}" if isinstance(number, int) and abs(number) >= 10**25 else str(number)
