"""A batch of arrays of uneven sizes in one buffer."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from types import ModuleType
from typing import Any, NoReturn, SupportsIndex, overload

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import ArrayLike

from planish.errors import InputError, UnsupportedError
from planish.interface.feeds import memory_for
from planish.ir.types import Array

_Extents = tuple[int | None, ...]


class Ragged:
    """A batch of arrays, its *pieces*, of one rank and dtype and uneven in any dimensions, in one buffer.

    Dimension 0 is the batch. A dimension is even where all pieces agree on its size. Indexing, iteration, `unbind`,
    `chunk` and `split` give views: a write to one is seen by all that share the buffer.

    >>> Ragged([np.ones((2, 4), "float32"), np.ones((5, 4), "float32")])
    Ragged(shape=(2, None, 4), dtype=float32, sizes=[(2, 4), (5, 4)])
    """

    __slots__ = ("_buffer", "_extents", "_offsets", "_sizes", "_strides")

    @memory_for("a Ragged")
    def __init__(self, arrays: Iterable[ArrayLike]) -> None:
        """Copy the arrays into a new buffer, end to end."""
        if isinstance(arrays, Ragged):
            self.__setstate__(arrays.__getstate__())
        elif isinstance(arrays, np.ndarray) and arrays.ndim:
            whole = _array("the batch", arrays)
            self._pack(whole.flatten(), np.tile(whole.shape[1:], (len(whole), 1)), whole.shape[1:])
        elif pieces := _pieces(arrays):
            self._pack(np.concatenate(pieces, axis=None), np.array([piece.shape for piece in pieces]), ())
        else:
            self._pack(np.empty(0, np.float32), np.empty((0, 0)), ())

    @classmethod
    @memory_for("a Ragged")
    def from_padded(cls, array: ArrayLike, mask_or_lengths: ArrayLike) -> "Ragged":
        """Copy the real tokens of `array` [batch, tokens, ...], named by a mask [batch, tokens] or lengths [batch].

        A mask holds 1 or True at real tokens, which may lie anywhere in a row. Lengths count from a row's start.
        """
        padded = _array("the padded array", array)
        if padded.ndim < 2:
            raise InputError(f"the padded array has shape {padded.shape}, but it must be [batch, tokens, ...].")
        mask = _mask(_array("the mask or lengths", mask_or_lengths), padded.shape)
        return cls.from_offsets(padded[mask], _boundaries(mask.sum(axis=1)))

    @classmethod
    @memory_for("a Ragged")
    def from_offsets(cls, values: ArrayLike, boundaries: ArrayLike) -> "Ragged":
        """View `values[boundaries[i]:boundaries[i + 1]]` as piece i. Boundaries run from 0 to `len(values)`."""
        rows, cuts = _array("values", values), _integers("boundaries", _array("boundaries", boundaries))
        if rows.ndim == 0 or cuts.ndim != 1 or cuts.size == 0:
            raise InputError(
                f"values have shape {rows.shape} and boundaries {cuts.shape}, "
                "but n pieces need values [rows, ...] and n + 1 boundaries."
            )
        if (at := _first(cuts[1:] < cuts[:-1])) is not None:
            raise InputError(f"boundaries must not decrease, but boundary {at} is {cuts[at]} and then {cuts[at + 1]}.")
        if cuts[0] != 0 or cuts[-1] != len(rows):
            raise InputError(
                f"boundaries run from {cuts[0]} to {cuts[-1]}, but values have rows from 0 to {len(rows)}.",
                hint="Give n + 1 boundaries for n pieces. To leave rows out, slice the values.",
            )
        return cls._from_joined(rows, 0, cuts[:-1].astype(np.int64), np.diff(cuts))

    @classmethod
    def from_torch(cls, nested: Any) -> "Ragged":
        """View a nested tensor of either layout, without its gradient. One on another device is copied."""
        bridge = _torch_bridge()
        if bridge.is_jagged(nested):
            return cls._from_joined(*bridge.read_jagged(nested))
        return cls._over(*bridge.read_strided(nested))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._buffer.dtype

    @property
    def ndim(self) -> int:
        """The rank of a piece, and one for the batch."""
        return 1 + len(self._extents)

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The number of pieces, then their size in each dimension, or None where they differ."""
        return (len(self), *self._extents)

    @property
    def max_size(self) -> tuple[int, ...]:
        """The largest extent of each dimension of a piece."""
        return tuple(self._sizes.max(axis=0).tolist() if len(self) else (extent or 0 for extent in self._extents))

    @property
    def sizes(self) -> Array:
        """Each piece's shape, a row per piece."""
        return self._sizes.view()

    @property
    def strides(self) -> Array:
        """Each piece's strides in elements, a row per piece."""
        return self._strides.view()

    @property
    def offsets(self) -> Array:
        """Each piece's start in the buffer, in elements."""
        return self._offsets.view()

    @property
    def values(self) -> Array:
        """The pieces joined along their first axis: a view where they lie so, else a copy.

        Where another axis is uneven they cannot be joined, and this is the flat buffer that `offsets` point into.
        """
        if not self._extents:
            return self._flat()
        if None in self._extents[1:]:
            return self._buffer.view()
        joined = self._joined()
        return self._flat().reshape(self._sizes[:, 0].sum(), *self.max_size[1:]) if joined is None else joined

    def __len__(self) -> int:
        return len(self._offsets)

    def __iter__(self) -> Iterator[Array]:
        return map(self._view, self._offsets.tolist(), self._sizes.tolist(), self._strides.tolist())

    @overload
    def __getitem__(self, index: SupportsIndex) -> Array: ...
    @overload
    def __getitem__(self, index: slice) -> "Ragged": ...
    def __getitem__(self, index: SupportsIndex | slice) -> "Array | Ragged":
        if isinstance(index, slice):
            try:
                offsets = self._offsets[index]
            except (TypeError, ValueError) as error:
                raise InputError(f"a Ragged cannot be indexed by {index}: {error}.") from None
            return self._over(self._buffer, offsets, self._sizes[index], self._strides[index], self._extents)
        at = _integer("an index that is not a slice", index)
        if not -len(self) <= at < len(self):
            raise _InputIndexError(f"index {at} is out of range for a batch of {len(self)}.")
        return self._view(self._offsets[at], self._sizes[at].tolist(), self._strides[at].tolist())

    def __repr__(self) -> str:
        shown = [str(tuple(size)) for size in self._sizes[:6].tolist()] + (["..."] if len(self) > 6 else [])
        return f"Ragged(shape={self.shape}, dtype={self.dtype}, sizes=[{', '.join(shown)}])"

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise _InputTypeError(f"a Ragged of shape {self.shape} is not one array.", "Use to_padded() or unbind().")

    def __getstate__(self) -> tuple[Array, Array, _Extents]:
        """Pickle only the pieces, so that a small view does not carry off a large buffer."""
        return self._flat(), self._sizes, self._extents

    def __setstate__(self, state: tuple[Array, Array, _Extents]) -> None:
        self._pack(*state)

    def unbind(self) -> tuple[Array, ...]:
        """Give the pieces, as views."""
        return tuple(self)

    @memory_for("a padded array of this Ragged")
    def to_padded(self, fill: complex = 0) -> Array:
        """Make an array [batch, *max_size], with each piece at the start of every axis and `fill` behind it."""
        padded = np.full((len(self), *self.max_size), _scalar(fill, self.dtype))
        if (joined := self._joined()) is not None:
            padded[np.arange(padded.shape[1]) < self._sizes[:, :1]] = joined
        else:
            for at, piece in enumerate(self):
                padded[at, ...][tuple(map(slice, piece.shape))] = piece
        return padded

    @memory_for("a nested tensor of this Ragged")
    def to_torch(self, *, layout: Any = None) -> Any:
        """Make a nested tensor on the buffer: jagged where the pieces lie as that layout needs, else strided.

        `layout` insists on `torch.strided`, or on `torch.jagged`, which copies if it must and allows one uneven
        dimension. A read-only buffer is copied, because every tensor can be written.
        """
        bridge = _torch_bridge()
        jagged = bridge.asks_for_jagged(layout)
        fits = self.ndim > 1 and self._extents.count(None) <= 1
        if jagged and not fits:
            raise InputError(
                f"a Ragged of shape {self.shape} does not fit the jagged layout, "
                "whose pieces have at least one dimension and at most one that is uneven.",
                hint="Use layout=torch.strided.",
            )
        if fits and jagged is not False:
            axis = self._extents.index(None) if None in self._extents else 0
            found = self._along(axis)
            if found is None and jagged:
                found = np.concatenate(self.unbind(), axis), _boundaries(self._sizes[:, axis])[:-1]
            if found is not None:
                return bridge.make_jagged(found[0], axis, found[1], self._sizes[:, axis])
        return bridge.make_strided(self._buffer, self._offsets, self._sizes, self._strides)

    def chunk(self, n: int, dim: int = 0) -> tuple["Ragged", ...]:
        """Cut into views of ceil(size / n) along `dim`, the last one smaller, so maybe fewer than n, as in PyTorch.

        On an uneven dimension each piece is cut by that rule, and there are n parts, empty where a piece runs out.
        """
        n, dim = _integer("the number of chunks", n), self._dimension(dim)
        if n < 1:
            raise InputError(f"cannot make {n} chunks of a Ragged of shape {self.shape}: the least is 1.")
        if (size := self.shape[dim]) is not None:
            return self.split(-(-size // n) if size else [0] * n, dim)
        sizes = self._sizes[:, dim - 1]
        cuts = np.minimum(np.arange(n + 1)[:, None] * -(-sizes // n), sizes)
        return tuple(self._narrow(dim, start, stop - start, None) for start, stop in pairwise(cuts))

    def split(self, size_or_sections: int | Sequence[int], dim: int = 0) -> tuple["Ragged", ...]:
        """Cut into views along the batch or an even dimension: of one size, the last smaller, or of listed sizes."""
        dim = self._dimension(dim)
        where = f"dimension {dim} of a Ragged of shape {self.shape}"
        if (size := self.shape[dim]) is None:
            sizes = self._sizes[:, dim - 1]
            spread = f", with sizes from {sizes.min()} to {sizes.max()}" if len(self) else ""
            raise InputError(f"cannot split {where}: it is uneven{spread}.", hint="chunk cuts each piece by its size.")
        sections = _sections(size_or_sections, size, where)
        spans = zip(accumulate(sections, initial=0), sections)
        if dim == 0:
            return tuple(self[start : start + length] for start, length in spans)
        return tuple(self._narrow(dim, start, length, length) for start, length in spans)

    @classmethod
    def _over(cls, buffer: Array, offsets: Array, sizes: Array, strides: Array, extents: _Extents = ()) -> "Ragged":
        ragged = cls.__new__(cls)
        ragged._place(buffer, offsets, sizes, strides, extents)
        return ragged

    @classmethod
    def _from_joined(cls, values: Array, axis: int, starts: Array, lengths: Array) -> "Ragged":
        """View ranges along one axis of `values` as the pieces."""
        buffer, strides = _span(values)
        sizes = np.tile(values.shape, (len(starts), 1))
        sizes[:, axis] = lengths
        extents = (*values.shape[:axis], None, *values.shape[axis + 1 :])
        return cls._over(buffer, starts * strides[axis], sizes, np.tile(strides, (len(starts), 1)), extents)

    def _place(self, buffer: Array, offsets: Array, sizes: Array, strides: Array, extents: _Extents) -> None:
        """Set the fields. `extents` speak only for an empty batch, which has no pieces to tell its shape."""
        self._buffer, self._sizes, self._strides = buffer, _frozen(sizes), _frozen(strides)
        # Strides can carry the start of an empty piece, and of no other, beyond the buffer's end.
        self._offsets = _frozen(np.minimum(offsets, buffer.size))
        if len(offsets):
            ranges = zip(self._sizes.min(axis=0).tolist(), self._sizes.max(axis=0).tolist())
            extents = tuple(most if least == most else None for least, most in ranges)
        self._extents: _Extents = extents

    def _pack(self, buffer: Array, sizes: Array, extents: _Extents) -> None:
        """Set the fields for pieces that lie end to end, each in row-major order."""
        sizes = sizes.astype(np.int64)
        strides = np.ones_like(sizes)
        strides[:, :-1] = np.cumprod(np.maximum(sizes[:, :0:-1], 1), axis=1)[:, ::-1]
        self._place(buffer, _boundaries(sizes.prod(axis=1))[:-1], sizes, strides, extents)

    def _view(self, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Array:
        """View part of the buffer. NumPy checks that it stays inside."""
        width = self._buffer.itemsize
        return np.ndarray(shape, self.dtype, self._buffer, offset * width, [stride * width for stride in strides])

    @memory_for("a copy of this Ragged")
    def _flat(self) -> Array:
        """Copy the pieces, end to end."""
        return np.concatenate([self._buffer[:0], *self], axis=None)

    def _along(self, axis: int) -> tuple[Array, Array] | None:
        """Find one view in which the pieces follow each other along `axis`, perhaps with gaps, and their starts."""
        if None in self._extents[:axis] + self._extents[axis + 1 :]:
            return None
        shape, lengths, filled = list(self.max_size), self._sizes[:, axis], self._sizes.all(axis=1)
        if not filled.any():
            shape[axis] = lengths.sum()
            return np.empty(shape, self.dtype), _boundaries(lengths)[:-1]
        offsets, strides = self._offsets[filled], self._strides[filled]
        if (strides != strides[0]).any() or strides[0, axis] == 0:
            return None
        starts, astray = np.divmod(offsets - offsets[0], strides[0, axis])
        if astray.any() or (np.diff(starts) < lengths[filled][:-1]).any():
            return None
        stops = np.zeros_like(lengths)
        stops[filled] = starts + lengths[filled]
        stops = np.maximum.accumulate(stops)  # An empty piece lies where the one before it stops.
        shape[axis] = stops[-1]
        return self._view(offsets[0], shape, strides[0].tolist()), stops - lengths

    def _joined(self) -> Array | None:
        """Join the pieces along their first axis, if that needs no copy."""
        found = self._along(0) if self._extents else None
        return found[0] if found and len(found[0]) == self._sizes[:, 0].sum() else None

    def _dimension(self, dim: int) -> int:
        dim = _integer("a dimension", dim)
        if not -self.ndim <= dim < self.ndim:
            raise _InputIndexError(
                f"dimension {dim} is out of range for a Ragged of shape {self.shape}: "
                f"it must be from {-self.ndim} to {self.ndim - 1}."
            )
        return dim % self.ndim

    def _narrow(self, dim: int, starts: Array | int, lengths: Array | int, extent: int | None) -> "Ragged":
        axis, sizes = dim - 1, self._sizes.copy()
        sizes[:, axis] = lengths
        extents = (*self._extents[:axis], extent, *self._extents[axis + 1 :])
        return self._over(self._buffer, self._offsets + starts * self._strides[:, axis], sizes, self._strides, extents)


class _InputIndexError(InputError, IndexError):
    """What Python's sequences raise, too."""


class _InputTypeError(InputError, TypeError):
    """What callers of `np.asarray` expect of an object that is no array, too."""


def _torch_bridge() -> ModuleType:
    try:
        from planish.interface import ragged_torch
    except ImportError as error:
        raise UnsupportedError(f"nested tensors need PyTorch: {error}.", hint="pip install torch") from None
    return ragged_torch


def _boundaries(lengths: Array) -> Array:
    return np.concatenate([[0], np.cumsum(lengths)])


def _frozen(numbers: Array) -> Array:
    """Copy numbers into an array over `bytes`, which cannot be made writable again, so views of it are safe."""
    return np.frombuffer(numbers.astype(np.int64).tobytes(), np.int64).reshape(numbers.shape)


def _span(array: Array) -> tuple[Array, list[int]]:
    """View an array's memory from its first element to its last as a flat buffer, and give its strides in that."""
    width = array.itemsize
    if not array.flags.c_contiguous and all(stride >= 0 and stride % width == 0 for stride in array.strides):
        strides = [stride // width for stride in array.strides]
        length = 1 + sum((size - 1) * stride for size, stride in zip(array.shape, strides))
        # as_strided cannot describe all of ml_dtypes' types, so it gets plain bytes.
        return as_strided(array.view(f"V{width}"), (length,), (width,)).view(array.dtype), strides
    return array.ravel(), [math.prod(size or 1 for size in array.shape[axis + 1 :]) for axis in range(array.ndim)]


def _first(flags: Array) -> int | None:
    return int(flags.argmax()) if flags.any() else None


def _integer(what: str, given: Any) -> int:
    try:
        return operator.index(given)
    except TypeError:
        raise _InputTypeError(f"{what} must be an integer, not {type(given).__name__}.") from None


def _integers(what: str, array: Array) -> Array:
    if array.size and array.dtype.kind not in "iu":
        raise InputError(f"{what} must be integers, not {array.dtype}.")
    return array


def _array(what: str, given: Any) -> Array:
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"cannot read {what} as an array: {error}") from None
    if array.dtype.kind not in "biufc" and not np.can_cast(array.dtype, np.complex128):
        raise InputError(f"{what} must hold numbers or booleans, not {array.dtype}.")
    return array


def _pieces(arrays: Iterable[ArrayLike]) -> list[Array]:
    if not np.iterable(arrays):
        raise _InputTypeError(f"a Ragged is made from a list of arrays, not from {type(arrays).__name__}.")
    given = list(arrays)
    pieces = [_array(f"piece {at}", piece) for at, piece in enumerate(given)]
    # An empty list has no dtype of its own, whatever NumPy guesses.
    typed = [at for at, piece in enumerate(given) if pieces[at].size or not isinstance(piece, list | tuple)]
    for at, piece in enumerate(pieces):
        if piece.ndim != pieces[0].ndim:
            raise InputError(f"pieces differ in rank: piece 0 has shape {pieces[0].shape}, piece {at} {piece.shape}.")
    dtype = pieces[typed[0]].dtype if typed else np.dtype(np.float32)
    for at in typed:
        if pieces[at].dtype != dtype:
            raise InputError(f"pieces differ in dtype: piece {typed[0]} is {dtype}, piece {at} {pieces[at].dtype}.")
    return [piece.astype(dtype, copy=False) for piece in pieces]


def _mask(given: Array, padded: tuple[int, ...]) -> Array:
    batch, tokens = padded[:2]
    if given.shape == (batch, tokens):
        # An additive mask has 0 at its real tokens, so to read it as "not 0" would keep just the padding.
        if (at := _first((given != 0) & (given != 1))) is not None:
            raise InputError(f"a mask holds only 0 and 1, but this one has {given.flat[at]} at {divmod(at, tokens)}.")
        return given.astype(bool)
    if given.shape != (batch,):
        raise InputError(
            f"the padded array has shape {padded}, so it needs a mask of shape {(batch, tokens)} "
            f"or lengths of shape {(batch,)}, not {given.shape}."
        )
    lengths = _integers("lengths", given)
    if (at := _first((lengths < 0) | (lengths > tokens))) is not None:
        raise InputError(f"length {at} is {lengths[at]}, but the padded array of shape {padded} allows 0 to {tokens}.")
    return np.arange(tokens) < lengths[:, None]


def _sections(given: Any, size: int, where: str) -> list[int]:
    if not np.iterable(given):
        step = _integer("a split size", given)
        if step < min(size, 1):
            raise InputError(f"cannot split {where} into parts of size {step}.")
        return [min(step, size - start) for start in range(0, size, step)] if size else [0]
    sections = [_integer("a section", section) for section in given]
    if not sections or min(sections) < 0:
        raise InputError(f"cannot split {where} into sections {sections}: give at least one, and none below 0.")
    if sum(sections) != size:
        raise InputError(f"sections {sections} add up to {sum(sections)}, but {where} has size {size}.")
    return sections


def _scalar(fill: complex, dtype: np.dtype[Any]) -> Array:
    """Convert a fill. A float may be rounded, but nothing may overflow, wrap around or lose its imaginary part."""
    given = _array("fill", fill)
    if given.ndim == 0 and (dtype.kind == "c" or given.dtype.kind != "c"):
        with np.errstate(all="ignore"):
            held = given.astype(dtype)
        asked, got = given.item(), held.item()
        rounded = np.isfinite([asked, got]).all() or np.isnan([asked, got]).all()
        if got == asked or (rounded and not isinstance(got, int)):
            return held
    raise InputError(f"fill must be one number that {dtype} can hold, not {fill!r}.")
