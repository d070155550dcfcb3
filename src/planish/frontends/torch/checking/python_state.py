"""Refusing a module whose results depend on what its Python remembers or draws, which an export holds fixed.

State that changes no result is welcome, so the module is called again and again beside its export. Counters, growing
lists and generators would take too many calls to show their effect, so they are wound forward to where it may begin.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from planish.errors import UnsupportedError
from planish.frontends.torch.checking.snapshots import Generator, Snapshot, Table
from planish.frontends.torch.checking.trials import Inputs, Trial

_NUMBERS = int, float, np.integer, np.floating
# Where nothing is seen to change, state may still be out of sight, as in an iterator.
_MOST_IDLE_CALLS = 32
_MOST_STOPS = 32
# Every number up to 16 divides it, so a counter that reaches it has passed most thresholds and ends most periods.
_FAR_CALL = 720720
_FURTHEST_CALL = 10**8
# Of the items that a list is lengthened by, since the module may stack them.
_MOST_ITEMS, _MOST_BYTES = 1 << 14, 1 << 27
# A generator is wound to the least and the greatest of so many numbers, for each of a call's first draws.
_DRAWS, _FIRST_DRAWS = 20_000, 4


def refuse_python_state(trial: Trial) -> None:
    def agrees(inputs: Inputs) -> bool:
        """False if the module does not take them."""
        if (verdict := trial.step(inputs)) is False:
            raise _refusal(trial.start.changes() or moved)
        return bool(verdict)

    smallest, first = trial.usual[0], trial.usual[-1] if trial.is_cheap(trial.usual[-1]) else trial.small
    moved: list[str] = []
    trial.reset()
    if not agrees(trial.varied(first)):
        agrees(first)
    is_moving = bool(moved := trial.start.changes())
    base = smallest if is_moving else trial.small
    for scale in (lambda size: size + 1, lambda size: max(size // 2, 2)) if is_moving else ():
        if resized := trial.scaled(base, scale):
            agrees(trial.varied(resized))
    candidates = [trial.varied(base, signs=True), trial.varied(base, integers=True) if is_moving else base]
    taken = [inputs for inputs in candidates if agrees(inputs)] or [base]
    calls = max(trial.affordable_calls(base), 2) if is_moving else min(trial.affordable_calls(base), _MOST_IDLE_CALLS)
    for inputs in itertools.islice(itertools.cycle(taken), calls):
        agrees(inputs)
    if not trial.start.changes():
        return
    # What moves between two equal calls goes on moving.
    inputs = varied if agrees(varied := trial.varied(smallest)) else taken[0]
    before = Snapshot(trial.flat.model, contents=False)
    agrees(inputs)
    drifts, drawn = _drifts(before), [each for each in before.generators if each.has_moved()]
    for _ in itertools.chain(_winding(drifts, before), *map(_extremes, drawn)):
        if not agrees(inputs):
            break


def _refusal(changes: list[str]) -> UnsupportedError:
    listed = ", ".join(changes[:4]) + ", and more" * (len(changes) > 4)
    cause = f"changes {listed}" if changes else "does something that torch.export does not record"
    return UnsupportedError(
        f"the module {cause}, and its results depend on that. An engine would repeat the call that was traced.",
        "Keep state in buffers of a fixed shape, or pass it in and out, and draw random numbers with torch. "
        'torch.compile(module, backend="planish") takes the module as it is.',
    )


@dataclass(frozen=True)
class _Drift:
    """A number that each call moves by a step, or without a key, a list that each call lengthens."""

    table: Table
    key: Any
    value: Any  # for a list, its length
    step: Any

    def advance(self, calls: int) -> None:
        items = self.table.read()
        if not self.table.is_sequence or self.key is not None:
            if isinstance(items.get(self.key), _NUMBERS):
                self.table.write(items | {self.key: items[self.key] + self.step * calls})
            return
        last = list(items.values())[-self.step :]
        size = sum(x.nbytes for x in pytree.tree_leaves(last) if isinstance(x, torch.Tensor | np.ndarray))
        room = min(_MOST_ITEMS, _MOST_BYTES * self.step // max(size, 1)) - len(items)
        self.table.write(dict(enumerate([*items.values(), *last * min(calls, room // self.step)])))


def _drifts(before: Snapshot) -> list[_Drift]:
    found = []
    for table in before.tables:
        old, new = table.saved, table.read()
        if table.is_sequence and len(new) > len(old):
            found.append(_Drift(table, None, len(new), len(new) - len(old)))
            continue
        for key, value in new.items():
            if _is_number(value) and _is_number(old.get(key)) and value != old[key]:
                found.append(_Drift(table, key, value, value - old[key]))
    return found


def _is_number(item: Any) -> bool:
    return isinstance(item, _NUMBERS) and not isinstance(item, bool) and bool(-math.inf < item < math.inf)


def _winding(drifts: list[_Drift], before: Snapshot) -> Iterator[None]:
    """Yields for each call to make, around those in which a drift meets a number that the module or its code holds."""
    held = (x for table in before.tables for x in table.saved.values() if _is_number(x))
    numbers = {0, _FAR_CALL, *before.literals, *held}
    distances = {(number - drift.value) / drift.step for drift in drifts for number in numbers}
    stops = sorted({round(distance) for distance in distances if 0 < distance < _FURTHEST_CALL})
    done = 0
    for stop in [*stops[: _MOST_STOPS - 4], *stops[_MOST_STOPS - 4 :][-4:]] or [_FAR_CALL] * bool(drifts):
        if (skipped := stop - 1 - done) > 0:
            for drift in drifts:
                drift.advance(skipped)
            done += skipped
        while done < stop + 2:
            done += 1
            yield


def _extremes(generator: Generator) -> Iterator[None]:
    """Yields for each call to make, with the generator just before numbers so extreme that they take rare branches."""
    start = generator.read()
    numbers = np.asarray(generator.draw(_DRAWS))[_FIRST_DRAWS:]
    for place, earlier in itertools.product((numbers.argmin(), numbers.argmax()), range(_FIRST_DRAWS)):
        generator.write(start)
        generator.draw(int(place) + _FIRST_DRAWS - earlier)
        yield
