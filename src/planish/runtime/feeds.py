"""Checking a feed against an engine's inputs, before native code sees any of it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from planish.errors import InputError
from planish.ir import dims
from planish.ir.dims import Symbol
from planish.ir.types import BOOL, FLOATS, INTEGERS, STRING, Array, DType, TensorType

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


def as_array(name: str, dtype: DType, given: Any) -> Array:
    if given is None:
        raise InputError(f"input {name!r} is None, but it is not optional.")
    if dtype == STRING:
        texts = np.asarray(given, STRING)
        if strays := [item for item in texts.flat if not isinstance(item, str)]:
            raise InputError(f"input {name!r} holds a {type(strays[0]).__name__}, but the model takes str.")
        return texts
    if type(given) is np.ndarray and given.dtype == dtype and given.flags.c_contiguous and given.flags.aligned:
        return given
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"input {name!r} is not an array: {error}") from None
    # Python's numbers have no width of their own, so their kind is all that must fit.
    plain = isinstance(given, list | tuple | int | float) and not isinstance(given, np.generic)
    if dtype in INTEGERS and array.dtype.kind in "iu":
        limits = np.iinfo(dtype)
        fits = np.can_cast(array.dtype, dtype) or plain
        if plain and array.size and not limits.min <= int(array.min()) <= int(array.max()) <= limits.max:
            raise InputError(f"input {name!r} holds numbers from {array.min()} to {array.max()}, outside {dtype}.")
    elif plain and (array.size == 0 or (dtype in FLOATS and array.dtype.kind in "iuf")):
        fits = True
    else:
        fits = np.can_cast(array.dtype, dtype, "equiv")
    if not fits:
        convertible = array.dtype.kind in "iufb" and dtype != BOOL
        hint = f"Convert it with .astype({dtype.name!r}) if that is what you mean." * convertible
        raise InputError(f"input {name!r} has dtype {array.dtype}, but the model takes {dtype}.", hint)
    return np.require(array, dtype, ["C", "A", "E"])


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
