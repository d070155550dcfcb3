"""Sequences and optionals at the door: from lists and None to a graph's tensors, and back."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from planish.errors import InputError
from planish.interface.feeds import Accept, as_array, check_names, memory_for
from planish.ir.convention import MOST_AXES, ROW_HEAD, ROW_WIDTH, Convention, Parcel, shares, table_row
from planish.ir.types import BOOL, I64, Array
from planish.runtime.runner import Runner


def run_parcels(
    runner: Runner, convention: Convention, feed: Mapping[str, Any], packed: bool = False, on_host: bool = False
) -> tuple[dict[str, Any], list[Array]]:
    """The user's outputs, and the graph's further ones. `packed` is for a graph with an `Unpadding`.

    `on_host` lets no tensor on a GPU in, and so none comes out.
    """
    arrays, further = pack_feed(convention.inputs, feed, as_array if on_host else runner.accept), 0
    if convention.unpadding and convention.unpadding.at_once:
        arrays.append(np.empty((int(packed), 0), BOOL))
        further = 1 + len(convention.unpadding.outputs)
    results = runner.run(arrays)
    outputs = {parcel.name: _unpack(parcel, own) for parcel, own in shares(convention.outputs, results)}
    return outputs, results[len(results) - further :]


def check_parcel_names(parcels: Sequence[Parcel], feed: Mapping[str, Any]) -> Mapping[str, Any]:
    """Gives the feed with None for each optional input that is left out."""
    absent = {parcel.name: None for parcel in parcels if parcel.optional}
    feed = {**absent, **feed} if isinstance(feed, Mapping) else feed
    check_names([(parcel.name, _described(parcel)) for parcel in parcels], feed)
    return feed


def pack_feed(parcels: Sequence[Parcel], feed: Mapping[str, Any], accept: Accept = as_array) -> list[Array]:
    """Like `arrays_for`. Sequences and optionals are packed on the host."""
    feed = check_parcel_names(parcels, feed)
    return [array for parcel in parcels for array in _pack(parcel, feed[parcel.name], accept)]


def _described(parcel: Parcel) -> str:
    sizes = "..." if parcel.shape is None else ", ".join(map(str, parcel.shape))
    return f"{'optional ' * parcel.optional}{'list of ' * (parcel.kind == 'sequence')}{parcel.dtype.name}[{sizes}]"


def _pack(parcel: Parcel, given: Any, accept: Accept) -> Iterator[Array]:
    if parcel.is_plain:
        yield accept(parcel.name, parcel.dtype, given)
        return
    if parcel.optional:
        yield np.array(given is not None)
    if given is None and parcel.optional:
        pieces = []
    elif parcel.kind == "tensor":
        pieces = [_piece(parcel, parcel.name, given)]
    elif isinstance(given, list | tuple):
        pieces = [_piece(parcel, f"{parcel.name}[{index}]", item) for index, item in enumerate(given)]
    else:
        raise InputError(f"input {parcel.name!r} is a {type(given).__name__}, but the model takes a list of arrays.")
    vectors = [piece.reshape(-1) for piece in pieces]
    with memory_for(f"input {parcel.name!r}"):
        elements = vectors[0] if len(vectors) == 1 else np.concatenate([np.empty(0, parcel.dtype), *vectors])
    yield elements
    table, start = np.empty((len(pieces), ROW_WIDTH), I64), 0
    for row, piece in zip(table, pieces):
        row[:] = table_row(start, piece.shape)
        start += piece.size
    yield table


def _piece(parcel: Parcel, name: str, given: Any) -> Array:
    """Native code relies on the rank and the fixed sizes."""
    array, wanted = as_array(name, parcel.dtype, given), parcel.shape
    if array.ndim > MOST_AXES:
        raise InputError(f"input {name!r} has {array.ndim} axes, and {MOST_AXES} is the most.")
    if wanted is not None and (
        array.ndim != len(wanted) or any(isinstance(a, int) and a != b for a, b in zip(wanted, array.shape))
    ):
        raise InputError(
            f"input {name!r} has shape {array.shape}, but this engine takes {_described(parcel)}.",
            hint="If the model allows other sizes, rebuild with names for those axes in shapes=.",
        )
    return array


def _unpack(parcel: Parcel, arrays: Sequence[Array]) -> Array | list[Array] | None:
    if parcel.optional and not arrays[0]:
        return None
    pieces = list(arrays[parcel.optional :])
    if parcel.pieces is None:
        elements, table = pieces
        pieces = []
        for row in table.tolist():
            start, count, rank = row[:ROW_HEAD]
            piece: Any = elements[start : start + count].reshape(row[ROW_HEAD : ROW_HEAD + rank])
            # Copied, so that no piece keeps the others alive.
            pieces.append(piece.copy() if isinstance(piece, np.ndarray) else piece.clone())
    return pieces if parcel.kind == "sequence" else pieces[0]
