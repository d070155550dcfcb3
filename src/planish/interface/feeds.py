"""Checking a feed against an engine's inputs, before native code sees any of it."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import numpy as np

from planish.errors import InputError, PlanishError
from planish.interface.lists import expect_even, is_plain, plain_array
from planish.ir import dims
from planish.ir.dims import Symbol
from planish.ir.types import BOOL, INTEGERS, STRING, Array, DType, TensorType

Inputs = Sequence[tuple[str, TensorType]]
# Checks what was given for an input of some name and type. A GPU's lets the GPU's own tensors through.
Accept = Callable[[str, DType, Any], Array]


def check_names(inputs: Sequence[tuple[str, object]], feed: Mapping[str, Any]) -> None:
    """Each name comes with a description of its type."""
    if not isinstance(feed, (dict, Mapping)):
        raise InputError(f"a feed is a dict from input names to arrays, not a {type(feed).__name__}.", _listed(inputs))
    if len(feed) != len(inputs) or not all(name in feed for name, _ in inputs):
        names = [name for name, _ in inputs]
        problems = [f"input {name!r} is missing" for name in names if name not in feed]
        problems += [f"there is no input {name!r}" for name in feed if name not in names]
        raise InputError("; ".join(problems) + ".", _listed(inputs))


def _listed(inputs: Sequence[tuple[str, object]]) -> str:
    return f"The inputs are: {', '.join(f'{name!r} {wanted}' for name, wanted in inputs) or 'none'}."


@contextmanager
def memory_for(what: str) -> Iterator[None]:
    """A view can stand for more elements than any memory holds, and then a copy of it fails."""
    try:
        yield
    except (MemoryError, ValueError) as error:
        if isinstance(error, ValueError) and not re.search("is too (big|large)|Maximum allowed", str(error)):
            raise
        raise PlanishError(f"there is not enough memory for {what}.", str(error)) from None


def as_array(name: str, dtype: DType, given: Any) -> Array:
    is_ready = type(given) is np.ndarray and given.dtype == dtype and given.flags.c_contiguous and given.flags.aligned
    if is_ready and dtype != STRING:
        return cast(Array, given)
    if given is None:
        raise InputError(f"input {name!r} is None, but it is not optional.")
    what = f"input {name!r}"
    with memory_for(what):
        convert = _texts if dtype == STRING else plain_array if is_plain(given) else _same_kind
        return np.require(convert(what, dtype, given), dtype, ["C", "A", "E"])


def _texts(what: str, dtype: DType, given: Any) -> Array:
    if is_plain(given):
        expect_even(what, given)
    texts = np.asarray(given, dtype, order="C")
    for item in texts.flat:
        if not isinstance(item, str):
            raise InputError(f"{what} holds a {type(item).__name__}, but the model takes str.")
    return texts


def _same_kind(what: str, dtype: DType, given: Any) -> Array:
    """What has a type of its own must have the model's, or one of narrower integers."""
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{what} is not an array: {error}") from None
    widens = dtype in INTEGERS and array.dtype.kind in "iu"
    if np.can_cast(array.dtype, dtype, "safe" if widens else "equiv"):
        return array
    if array.dtype.kind in "US":
        raise InputError(f"{what} holds text, but the model takes {dtype}.")
    hint = f"Convert it with .astype({dtype.name!r}) if that is what you mean."
    convertible = array.dtype.kind in "iufb" and dtype != BOOL
    raise InputError(f"{what} has dtype {array.dtype}, but the model takes {dtype}.", hint * convertible)


def arrays_for(inputs: Inputs, feed: Mapping[str, Any], accept: Accept = as_array) -> list[Array]:
    """Contiguous, aligned arrays of the inputs' own element types. Those that already are, are not copied."""
    check_names(inputs, feed)
    return [accept(name, wanted.dtype, feed[name]) for name, wanted in inputs]


def bind_sizes(inputs: Inputs, shapes: Sequence[tuple[int, ...]]) -> dict[Symbol, int]:
    sizes: dict[Symbol, int] = {}
    witnesses: dict[Symbol, str] = {}
    for (name, wanted), shape in zip(inputs, shapes):
        witness = f"input {name!r} has shape {shape}"
        if len(shape) != wanted.rank:
            raise InputError(f"{witness}, with {len(shape)} axes, but the model takes {wanted}, with {wanted.rank}.")
        for axis, (dim, size) in enumerate(zip(wanted.shape, shape)):
            symbol = dims.as_atom(dim)
            if not isinstance(symbol, Symbol):
                if size != dim:
                    raise InputError(
                        f"{witness}, but this engine takes {wanted}: axis {axis} must be {dim}.",
                        hint="If the model allows other sizes there, rebuild with a name for that axis in shapes=.",
                    )
            elif not symbol.low <= size <= symbol.high:
                raise InputError(
                    f"{witness}, so {symbol} = {size}, but this engine was built for {symbol.low}..{symbol.high}.",
                    hint=f"Rebuild with a range for {symbol} in dims= that includes {size}.",
                )
            elif sizes.setdefault(symbol, size) != size:
                raise InputError(
                    f"{witness}, so {symbol} = {size}, but {witnesses[symbol]}, so {symbol} = {sizes[symbol]}.",
                    hint="If these sizes may differ, rebuild with different names for them in shapes=.",
                )
            else:
                witnesses.setdefault(symbol, witness)
    return sizes
