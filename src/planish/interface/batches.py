"""Batches whose rows are uneven: all at once into a graph that removes padding, and row by row into any other."""

from collections.abc import Callable, Collection
from typing import Any, TypeAlias

import numpy as np

from planish.errors import InputError
from planish.interface.feeds import Feed, as_array, check_names, memory_for, within
from planish.interface.flattening import flatten, unflatten
from planish.interface.ragged import Ragged
from planish.ir import dims
from planish.ir.interface import Interface, Port, with_role
from planish.ir.types import Array

Run: TypeAlias = Callable[[Feed], dict[str, Any]]


def run_rows(
    run: Run,
    interface: Interface,
    columns: Feed,
    count: int,
    batched_inputs: Collection[str],
    batched_outputs: Collection[str],
    noun: str = "row",
) -> dict[str, list[Any]]:
    """Run each row of the columns as a batch of one, and give each output's rows.

    The rows of the batched inputs and outputs lack their port's first axis. A missing mask hides nothing.
    """
    results: dict[str, list[Any]] = {port.name: [] for port in interface.outputs}
    for i in range(count):
        feed = {name: rows[i, ...] if isinstance(rows, np.ndarray) else rows[i] for name, rows in columns.items()}
        feed.update({name: feed[name][None] for name in batched_inputs})
        if (mask := interface.mask) and mask.name not in feed:
            feed[mask.name] = np.ones(feed[interface.token_inputs[0]].shape[:2], mask.dtype)
        with within(f"{noun} {i} of the batch"):
            outputs = run(feed)
        for name, output in outputs.items():
            results[name].append(output.reshape(output.shape[1:]) if name in batched_outputs else output)
    return results


@memory_for("a ragged batch")
def run_ragged(interface: Interface, run_tensors: Callable[[list[Array]], list[Array]], feed: Feed) -> dict[str, Any]:
    """Run a feed that has Ragged inputs. No tensor on a GPU is let in, and so none comes out."""
    if interface.initial_state:
        raise InputError("this engine keeps state between runs, so it takes no Ragged or nested batch.")
    if mask := interface.mask:
        lengths = _lengths(interface, mask, feed)
        if (outputs := _at_once(interface, run_tensors, feed, mask, lengths)) is not None:
            return outputs
    else:
        check_names(interface.inputs, feed)
    return _piece_by_piece(
        lambda row: unflatten(interface, run_tensors(flatten(interface, row)), interface.outputs), interface, feed
    )


def _at_once(
    interface: Interface, run_tensors: Callable[[list[Array]], list[Array]], feed: Feed, mask: Port, lengths: Array
) -> dict[str, Any] | None:
    """Run a batch of tokens in one go, or give None if padding would then have a say."""
    if not (kept_ports := with_role(interface.output_ports, "kept")):
        return None
    # Token ids are small beside what is computed from them, so they enter padded, like any others.
    assert mask.dims and mask.dims[1] is not None
    least, _ = dims.bounds(mask.dims[1])
    real = np.arange(lengths.max(initial=max(int(least), 1))) < lengths[:, None]
    padded = {**feed, mask.name: real.astype(mask.dtype)}
    for name in interface.token_inputs:
        padded[name] = np.zeros((*real.shape, *feed[name].shape[2:]), feed[name].dtype)
        padded[name][real] = feed[name].values
    try:
        results = run_tensors(flatten(interface, padded, wants_packed=True))
    except InputError as error:
        if f"input {mask.name!r}" not in error.message:
            raise
        origin = f"That mask was made from the lengths of the rows of {interface.token_inputs[0]!r}."
        raise InputError(error.message, f"{origin} {error.hint}".strip()) from None
    (kept,) = unflatten(interface, results, kept_ports).values()
    if (kept & ~real)[lengths > 0].any():  # a head, such as one on the last position, read padding that we made up
        return None
    wanted, boundaries = real[kept], np.concatenate([[0], np.cumsum(lengths)])  # an empty row keeps a position
    return unflatten(interface, results, interface.outputs) | {
        name: Ragged.from_offsets(rows if wanted.all() else rows[wanted], boundaries)
        for name, rows in unflatten(interface, results, with_role(interface.output_ports, "packed")).items()
    }


def _lengths(interface: Interface, mask: Port, feed: Feed) -> Array:
    """Check that just the token inputs are Ragged, and count the tokens of each row."""
    if not (tokens := interface.token_inputs):
        raise InputError(
            f"this engine takes no Ragged input, because none is known to have the sizes of {mask.name!r}.",
            hint="Rebuild with the same two names for them in shapes=.",
        )
    if mask.name in feed:
        raise InputError(f"Ragged inputs have no padding, so {mask.name!r} must be left out.")
    check_names([port for port in interface.inputs if port is not mask], feed)
    for name, given in feed.items():
        if isinstance(given, Ragged) != (name in tokens):
            raise InputError(
                f"input {name!r} is {'not Ragged' if name in tokens else 'Ragged'}.",
                hint=f"Pass exactly these as Ragged, or none: {', '.join(map(repr, tokens))}.",
            )
        if isinstance(given, Ragged) and (given.ndim < 2 or None in given.shape[2:]):
            raise InputError(f"input {name!r} has shape {given.shape}, but only its tokens, axis 1, may be uneven.")
    first, *others = tokens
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


def _piece_by_piece(run: Run, interface: Interface, feed: Feed) -> dict[str, Any]:
    """Run the pieces one by one, with a row of each array that has their batch size, and the whole of all else."""
    ragged = [port for port in interface.inputs if isinstance(feed.get(port.name), Ragged)]
    if unfit := [port.name for port in ragged if not port.batch_axis]:
        raise InputError(
            f"input {unfit[0]!r} is Ragged, but this engine cannot take a batch of one there.",
            hint="If the model allows it, rebuild with a name for its first size in shapes=.",
        )
    sizes, columns = {port.shape[0] for port in ragged}, {port.name: feed[port.name] for port in ragged}
    first, count = ragged[0].name, len(feed[ragged[0].name])
    for port in interface.inputs:
        if port.batch_axis and port.name in feed and port.name not in columns:
            array = as_array(port.name, port.dtype, feed[port.name])
            size, has_a_row_each = port.shape[0], array.shape[:1] == (count,)
            if size in sizes and array.ndim and (size != 1 or has_a_row_each):
                columns[port.name] = array
            elif size != 1 and has_a_row_each and count > 1:
                raise InputError(
                    f"cannot tell whether input {port.name!r} has a row for each piece of {first!r}.",
                    hint="If it has, pass it as Ragged too. If not, fix its first size with shapes=.",
                )
    for name in columns:
        _expect_equal_counts(columns, first, name)
    batched = {port.name for port in interface.outputs if port.batch_axis and sizes.issuperset(port.batch_axis.sizes)}
    whole = {name: [given] * count for name, given in feed.items()}
    results = run_rows(run, interface, whole | columns, count, columns, batched, "piece")
    return {port.name: _joined(port, port.name in batched, results[port.name]) for port in interface.outputs}


def _joined(port: Port, is_batched: bool, pieces: list[Any]) -> Any:
    """Make an array of a tensor's pieces if their sizes are fixed, and else a Ragged."""
    if not port.is_tensor:
        return pieces
    shape = port.shape[is_batched:]
    fixed = [size if isinstance(size, int) else 0 for size in shape]
    if list(shape) == fixed:
        return np.array(pieces, port.dtype).reshape(len(pieces), *fixed)
    return Ragged(pieces) if pieces else Ragged.from_offsets(np.empty((0, *fixed[1:]), port.dtype), [0])
