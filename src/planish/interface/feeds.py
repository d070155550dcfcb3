"""Checking a feed against an engine's inputs, before native code sees any of it."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np

from planish.errors import InputError, PlanishError, prefixing
from planish.interface.lists import expect_even, is_plain, plain_array
from planish.interface.text import port_text
from planish.ir import dims
from planish.ir.dims import Symbol
from planish.ir.interface import Port
from planish.ir.types import BOOL, INTEGERS, STRING, Array, DType, TensorType

Feed: TypeAlias = Mapping[str, Any]
Inputs = Sequence[tuple[str, TensorType]]
# Checks what was given for an input of some name and type. A GPU's lets the GPU's own tensors through.
Accept = Callable[[str, DType, Any], Array]

_READY = 0x101  # NumPy's flags C_CONTIGUOUS and ALIGNED


def check_names(ports: Sequence[Port], feed: Feed, also: Collection[str] = ()) -> None:
    """Refuse a feed that lacks a port which is not optional, or has a name that is neither a port's nor in `also`."""
    if not isinstance(feed, Mapping):
        raise InputError(f"a feed is a dict from input names to arrays, not a {type(feed).__name__}.", _listed(ports))
    names = {port.name for port in ports}
    problems = [f"input {port.name!r} is missing" for port in ports if port.name not in feed and not port.optional]
    problems += [f"there is no input {name!r}" for name in feed if name not in names and name not in also]
    if problems:
        raise InputError("; ".join(problems) + ".", _listed(ports))


def _listed(ports: Sequence[Port]) -> str:
    listed = (f"{port.name!r} {port_text(port, 'list')}" for port in ports)
    return f"The inputs are: {', '.join(listed) or 'none'}."


def within(place: str) -> AbstractContextManager[None]:
    """Say in which part of the data a refusal arises, as in "row 3 of the batch"."""
    return prefixing(f"in {place}, ", InputError)


@contextmanager
def memory_for(what: str) -> Iterator[None]:
    """Report a copy that fails, as when a view stands for more elements than any memory holds."""
    try:
        yield
    except (MemoryError, ValueError) as error:
        if isinstance(error, ValueError) and not re.search("is too (big|large)|Maximum allowed", str(error)):
            raise
        raise PlanishError(f"there is not enough memory for {what}.", str(error)) from None


def as_array(name: str, dtype: DType, given: Any) -> Array:
    """Make a contiguous, aligned array of what was given for an input."""
    if type(given) is np.ndarray and given.dtype == dtype and given.flags.num & _READY == _READY:
        if not dtype.hasobject:
            return given
        try:
            "".join(given.ravel().tolist())  # the quickest way to look at each one's type
            return given
        except (TypeError, MemoryError):  # which are worded below
            pass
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
    try:
        "".join(texts.ravel().tolist())
    except TypeError:
        item = next(item for item in texts.flat if not isinstance(item, str))
        raise InputError(f"{what} holds a {type(item).__name__}, but the model takes str.") from None
    return texts


def _same_kind(what: str, dtype: DType, given: Any) -> Array:
    """Check that what has a type of its own has the model's, or one of narrower integers."""
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{what} is not an array: {error}") from None
    widens = dtype in INTEGERS and array.dtype.kind in "iu"
    if np.can_cast(array.dtype, dtype, "safe" if widens else "equiv"):
        return array
    raise dtype_error(what, array.dtype, dtype)


def dtype_error(what: str, given: DType, wanted: DType, name: object = None) -> InputError:
    """Word the refusal of a type. A `name` is shown in the place of the given type's own."""
    if given.kind in "US":
        return InputError(f"{what} holds text, but the model takes {wanted}.")
    convertible = given.kind in "iufb" and wanted != BOOL
    hint = f"Convert it with .astype({wanted.name!r}) if that is what you mean." if convertible else ""
    return InputError(f"{what} has dtype {name or given}, but the model takes {wanted}.", hint)


class Misfit(IntEnum):
    """What can be wrong with an input's shape."""

    RANK = 1
    SIZE = 2  # it is not the fixed one, or is outside its symbol's range
    TIE = 3  # an earlier axis has given its symbol another value


def misfit_error(
    misfit: Misfit, inputs: Inputs, shapes: Sequence[Any], number: int, axis: int, rank: object
) -> InputError:
    """Word what is wrong with an axis of the input with that number, which was given with that rank."""
    name, wanted = inputs[number]
    witness = f"input {name!r} has shape {shapes[number]}"
    if misfit == Misfit.RANK:
        return InputError(f"{witness}, with {rank} axes, but the model takes {wanted}, with {wanted.rank}.")
    dim, size = wanted.shape[axis], shapes[number][axis]
    if not isinstance(symbol := dims.as_atom(dim), Symbol):
        return InputError(
            f"{witness}, but this engine takes {wanted}: axis {axis} must be {dim}.",
            hint="If the model allows other sizes there, rebuild with a name for that axis in shapes=.",
        )
    if misfit == Misfit.SIZE:
        return InputError(
            f"{witness}, so {symbol} = {size}, but this engine was built for {symbol.low}..{symbol.high}.",
            hint=f"Rebuild with a range for {symbol} in dims= that includes {size}.",
        )
    (other, first), shape = next(each for each in zip(inputs, shapes) if dim in each[0][1].shape)
    earlier = f"input {other!r} has shape {shape}, so {symbol} = {shape[first.shape.index(dim)]}"
    return InputError(
        f"{witness}, so {symbol} = {size}, but {earlier}.",
        hint="If these sizes may differ, rebuild with different names for them in shapes=.",
    )


def bind_sizes(inputs: Inputs, shapes: Sequence[tuple[int, ...]]) -> dict[Symbol, int]:
    """Check the shapes of input tensors and give the values of their symbols, where there is no code for a CPU."""
    sizes: dict[Symbol, int] = {}
    for number, ((_, wanted), shape) in enumerate(zip(inputs, shapes)):
        if len(shape) != wanted.rank:
            raise misfit_error(Misfit.RANK, inputs, shapes, number, 0, len(shape))
        for axis, (dim, size) in enumerate(zip(wanted.shape, shape)):
            symbol = dims.as_atom(dim)
            if not (symbol.low <= size <= symbol.high if isinstance(symbol, Symbol) else size == dim):
                raise misfit_error(Misfit.SIZE, inputs, shapes, number, axis, len(shape))
            if isinstance(symbol, Symbol) and sizes.setdefault(symbol, size) != size:
                raise misfit_error(Misfit.TIE, inputs, shapes, number, axis, len(shape))
    return sizes
