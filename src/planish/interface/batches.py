"""Ragged batches at the door: all at once into an engine that removes padding, and piece by piece into any other."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from planish.errors import InputError
from planish.interface.feeds import as_array, memory_for
from planish.interface.parcels import check_parcel_names, run_parcels
from planish.interface.ragged import Ragged
from planish.ir import dims
from planish.ir.convention import Convention, Parcel, Unpadding
from planish.ir.types import Array
from planish.runtime.runner import Runner

Feed = Mapping[str, Any]


@memory_for("a ragged batch")
def run_ragged(runner: Runner, convention: Convention, feed: Feed) -> dict[str, Any]:
    def run(feed: Feed) -> dict[str, Any]:
        return run_parcels(runner, convention, feed, on_host=True)[0]

    if not (unpadding := convention.unpadding):
        return _piece_by_piece(run, convention.inputs, convention.outputs, feed)
    lengths = _lengths(convention.inputs, unpadding, feed)
    dtype = next(parcel.dtype for parcel in convention.inputs if parcel.name == unpadding.mask)
    boundaries = np.concatenate([[0], np.cumsum(lengths)])

    def row_by_row() -> dict[str, Any]:
        ones = Ragged.from_offsets(np.ones(boundaries[-1], dtype), boundaries)
        return _piece_by_piece(run, convention.inputs, convention.outputs, {**feed, unpadding.mask: ones})

    if not unpadding.at_once:
        return row_by_row()
    # Token ids are small beside what is computed from them, so they enter padded, like any others.
    least, _ = dims.bounds(dict(runner.inputs)[unpadding.mask].shape[1])
    real = np.arange(lengths.max(initial=max(int(least), 1))) < lengths[:, None]
    padded = {**feed, unpadding.mask: real.astype(dtype)}
    for name in unpadding.inputs:
        padded[name] = np.zeros((*real.shape, *feed[name].shape[2:]), feed[name].dtype)
        padded[name][real] = feed[name].values
    try:
        outputs, (kept, *packed) = run_parcels(runner, convention, padded, packed=True, on_host=True)
    except InputError as error:
        if f"input {unpadding.mask!r}" not in error.message:
            raise
        origin = f"That mask was made from the lengths of the rows of {unpadding.inputs[0]!r}."
        raise InputError(error.message, f"{origin} {error.hint}".strip()) from None
    if (kept & ~real)[lengths > 0].any():  # a head, such as one on the last position, read padding that we made up
        return row_by_row()
    wanted = real[kept]  # an empty row keeps a position
    for name, rows in zip(unpadding.outputs, packed):
        outputs[name] = Ragged.from_offsets(rows if wanted.all() else rows[wanted], boundaries)
    return outputs


def _lengths(parcels: Sequence[Parcel], unpadding: Unpadding, feed: Feed) -> Array:
    if not unpadding.inputs:
        raise InputError(
            f"this engine takes no Ragged input, because none is known to have the sizes of {unpadding.mask!r}.",
            hint="Rebuild with the same two names for them in shapes=.",
        )
    if unpadding.mask in feed:
        raise InputError(f"Ragged inputs have no padding, so {unpadding.mask!r} must be left out.")
    check_parcel_names([parcel for parcel in parcels if parcel.name != unpadding.mask], feed)
    for name, given in feed.items():
        if isinstance(given, Ragged) != (name in unpadding.inputs):
            raise InputError(
                f"input {name!r} is {'not ' * (name in unpadding.inputs)}Ragged.",
                hint=f"Pass exactly these as Ragged, or none: {', '.join(map(repr, unpadding.inputs))}.",
            )
        if isinstance(given, Ragged) and (given.ndim < 2 or None in given.shape[2:]):
            raise InputError(f"input {name!r} has shape {given.shape}, but only its tokens, axis 1, may be uneven.")
    first, *others = unpadding.inputs
    lengths: Array = feed[first].sizes[:, 0]
    for name in others:
        _expect_equal_counts(feed, first, name)
        if (rows := np.flatnonzero(feed[name].sizes[:, 0] != lengths)).size:
            row = rows[0]
            raise InputError(
                f"row {row} has {lengths[row]} tokens in input {first!r}, but {len(feed[name][row])} in input {name!r}."
            )
    return lengths


def _expect_equal_counts(feed: Feed, a: str, b: str) -> None:
    if len(feed[a]) != len(feed[b]):
        raise InputError(f"input {a!r} has a batch of {len(feed[a])}, but input {b!r} has one of {len(feed[b])}.")


def _piece_by_piece(
    run: Callable[[Feed], dict[str, Any]], inputs: Sequence[Parcel], outputs: Sequence[Parcel], feed: Feed
) -> dict[str, Any]:
    """Each piece runs as a batch of one. An output is an array if its pieces have fixed sizes, and else Ragged."""
    feed = check_parcel_names(inputs, feed)
    ragged = [parcel for parcel in inputs if isinstance(feed.get(parcel.name), Ragged)]
    batch_names = {_batch_size(parcel) for parcel in ragged}
    first, batched = ragged[0].name, {parcel.name: feed[parcel.name] for parcel in ragged}
    count = len(feed[first])
    for parcel in inputs:
        if parcel not in ragged and parcel.is_plain and parcel.shape:
            array = as_array(parcel.name, parcel.dtype, feed[parcel.name])
            size, has_a_row_each = parcel.shape[0], array.shape[:1] == (count,)
            if size in batch_names and array.ndim and (size != 1 or has_a_row_each):
                batched[parcel.name] = array
            elif isinstance(size, str) and has_a_row_each and count > 1:
                raise InputError(
                    f"cannot tell whether input {parcel.name!r} has a row for each piece of {first!r}.",
                    hint="If it has, pass it as Ragged too. If not, fix its first size with shapes=.",
                )
    for name in batched:
        _expect_equal_counts(batched, first, name)
    results = []
    for i in range(count):
        try:
            results.append(run({**feed, **{name: np.asarray(batch[i])[None] for name, batch in batched.items()}}))
        except InputError as error:
            raise InputError(f"in piece {i} of the batch, {error.message}", error.hint) from None
    return {
        parcel.name: _joined(parcel, batch_names, [result[parcel.name] for result in results]) for parcel in outputs
    }


def _batch_size(parcel: Parcel) -> int | str:
    if not parcel.is_plain or not parcel.shape or not (parcel.shape[0] == 1 or isinstance(parcel.shape[0], str)):
        raise InputError(
            f"input {parcel.name!r} is Ragged, but this engine cannot take a batch of one there.",
            hint="If the model allows it, rebuild with a name for its first size in shapes=.",
        )
    return parcel.shape[0]


def _joined(parcel: Parcel, batch_names: set[int | str], results: list[Any]) -> Any:
    if not parcel.is_plain or parcel.shape is None:
        return results
    shape = parcel.shape
    if shape and shape[0] in batch_names:
        shape, results = shape[1:], [result.reshape(result.shape[1:]) for result in results]
    fixed = [size if isinstance(size, int) else 0 for size in shape]
    if list(shape) == fixed:
        return np.array(results, parcel.dtype).reshape(len(results), *fixed)
    return Ragged(results) if results else Ragged.from_offsets(np.empty((0, *fixed[1:]), parcel.dtype), [0])
