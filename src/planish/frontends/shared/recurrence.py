"""The loop over time of a recurrent layer."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

from planish.frontends.shared.basics import flip, pick
from planish.ir.dims import Dim
from planish.ir.graph import Value
from planish.ops.build import concat, iota, reshape, where
from planish.ops.regions import for_each


class Direction(NamedTuple):
    step: Callable[..., Sequence[Value]]  # from one step of `fed` and the state to the next state, the hidden one first
    fed: Value  # [steps, batch, columns]
    first: Sequence[Value]
    reverse: bool


def sweep(
    directions: Sequence[Direction], lengths: Value | None = None, hides_ended: bool = False, unrolls: bool = False
) -> list[list[Value]]:
    """Give each direction's hidden state of every step, and then its last state.

    The directions share a loop, so that they can run side by side. A row keeps its state while it is past its length.
    A single step needs no loop, and if it `unrolls` then no fixed number of them gets one.
    """
    steps, parts = directions[0].fed.shape[0], len(directions[0].first)

    def advance(direction: Direction, index: Dim, state: Sequence[Value]) -> Sequence[Value]:
        time = steps - 1 - index if direction.reverse else index
        hidden = where(lengths >= time, state[0], 0) if hides_ended and lengths is not None else state[0]
        new = direction.step(pick(direction.fed, 0, time), hidden, *state[1:])
        return new if lengths is None else [where(lengths > time, after, before) for after, before in zip(new, state)]

    def one_round(index: Dim, *state: Value) -> list[Value]:
        rest = iter(state)
        new = [x for direction in directions for x in advance(direction, index, list(islice(rest, parts)))]
        return [*new, *new[::parts]]

    def finished(direction: Direction, y: Value, last: Sequence[Value]) -> list[Value]:
        y = flip(y, 0) if direction.reverse else y
        if lengths is None:
            return [y, *last]
        # A row without any step ends in zeros rather than in its initial state, as in onnxruntime.
        return [where(iota(steps, 2) < lengths, y, 0), *(where(lengths > 0, state, 0) for state in last)]

    first = [x for direction in directions for x in direction.first]
    is_unrolled = steps == 1 or (unrolls and isinstance(steps, int) and steps > 0)
    results = _unrolled(steps, first, one_round) if is_unrolled else for_each(steps, first, one_round)
    last = iter(results)
    return [finished(x, y, list(islice(last, parts))) for x, y in zip(directions, results[len(first) :])]


def _unrolled(count: Dim, state: Sequence[Value], body: Callable[..., list[Value]]) -> list[Value]:
    assert isinstance(count, int)
    collected = []
    for index in range(count):
        results = body(index, *state)
        state = results[: len(state)]
        collected.append([reshape(x, (1, *x.shape)) for x in results[len(state) :]])
    return [*state, *(concat(pieces, 0) for pieces in zip(*collected))]
