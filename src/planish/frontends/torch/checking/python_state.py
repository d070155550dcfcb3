"""Refusing a module whose results depend on what its Python remembers or draws, which an export holds fixed.

State that changes no result is welcome, so the module is called again and again beside its export. Counters, growing
lists and generators would take too many calls to show their effect, so they are wound forward to where it may begin.
"""

import copy
import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from planish.errors import UnsupportedError
from planish.frontends.torch.checking.copies import GLOBAL_GENERATORS, Copy
from planish.frontends.torch.checking.recording import Verdict, has_storage
from planish.frontends.torch.checking.tables import Table, is_a, tables_of
from planish.frontends.torch.checking.trials import Inputs, Trial

# Where nothing is seen to change, state may still be out of sight, as in a library. Later series are no longer.
_MOST_IDLE_CALLS = 32
_MOST_STOPS, _MOST_FAILURES = 32, 4
# Every number up to 16 divides it, so a counter that reaches it has passed most thresholds and ends most periods.
_FAR_CALL = 720720
_FURTHEST_CALL = 10**8
# Of the items that a list is lengthened by, since the module may stack them.
_MOST_ITEMS, _MOST_BYTES = 1 << 14, 1 << 27
# A generator is wound to the least and the greatest of so many numbers, for each of a call's first draws.
_DRAWS, _FIRST_DRAWS = 20_000, 4


def refuse_python_state(trial: Trial) -> None:
    changes, series = list[str](), itertools.count()
    # A library draws from these, but so may another thread. They are only read.
    shared = [table for pair in GLOBAL_GENERATORS.items() for table in tables_of(*pair)]

    def test(inputs: Inputs) -> Verdict:
        is_first, verdicts = not next(series), [trial.step(inputs)]
        if verdicts == [Verdict.FAILED]:
            return Verdict.FAILED
        for later in _later_calls(trial, inputs, changes, shared, is_first) if verdicts[0] else ():
            verdicts.append(trial.step(later))
            if not verdicts[-1] or verdicts.count(Verdict.FAILED) > _MOST_FAILURES:
                break
        return min(verdict for verdict in verdicts if verdict is not Verdict.FAILED)

    if not trial.passes(test, trial.small):
        changes = changes or trial.copy.changes() or [table.name("") for table in shared if table.changed_keys()]
        listed = ", ".join(changes[:4]) + (", and more" if len(changes) > 4 else "")
        cause = f"changes {listed}" if changes else "does something that torch.export does not record"
        raise UnsupportedError(
            f"the module {cause}, and its results depend on that. An engine would repeat the call that was traced.",
            "Keep state in buffers of a fixed shape, or pass it in and out, and draw random numbers with torch. "
            'torch.compile(module, backend="planish") takes the module as it is.',
        )


def _later_calls(
    trial: Trial, inputs: Inputs, changes: list[str], shared: list[Table], is_first: bool
) -> Iterator[Inputs]:
    """Yields the inputs for each call after the first, and lists in `changes` what the calls change."""
    changes[:] = trial.copy.changes()
    if changes or trial.is_cheap(trial.sizes_of(trial.usual[-1])):
        yield trial.resized(inputs, trial.sizes_of(trial.usual[-1]))
    if changes := changes or trial.copy.changes():
        scales = lambda size: size + 1, lambda size: max(size // 2, 2)
        yield from filter(None, (trial.scaled(inputs, scale) for scale in scales))
    others = [trial.varied(inputs, None, integers=bool(changes)), inputs]
    is_moving = is_first and (changes or any(table.changed_keys() for table in shared))
    calls = min(trial.affordable_calls(inputs), math.inf if is_moving else _MOST_IDLE_CALLS if is_first else 2)
    yield from itertools.islice(itertools.cycle(others), max(int(calls), 2))
    if not trial.copy.changes():
        return
    # A copy of the copy has tables for all that the calls have made. What moves between equal calls goes on moving.
    yield inputs
    trial.copy = Copy(trial.copy.module, trial.sharing)
    starts = [copy.deepcopy(generator).random() for generator in trial.copy.generators]
    yield inputs
    drawn = [each for each, start in zip(trial.copy.generators, starts) if copy.deepcopy(each).random() != start]
    for _ in itertools.chain(_winding(trial), *map(_extremes, drawn)):
        yield inputs


@dataclass(frozen=True)
class _Drift:
    """A number, array or tensor that each call moves by a step, or without a key, a list that each call lengthens."""

    table: Table
    key: Any
    value: Any  # for a list, its length
    step: Any

    def advance(self, calls: int) -> None:
        items = self.table.read()
        if not self.table.is_sequence or self.key is not None:
            if _elements(items.get(self.key)).shape == _elements(self.step).shape:
                with suppress(OverflowError), np.errstate(all="ignore"):  # a narrow integer
                    self.table.write(items | {self.key: items[self.key] + self.step * calls})
            return
        last = list(items.values())[-self.step :]
        size = sum(x.nbytes for x in pytree.tree_leaves(last) if isinstance(x, torch.Tensor | np.ndarray))
        room = min(_MOST_ITEMS, _MOST_BYTES * self.step // max(size, 1)) - len(items)
        self.table.write(dict(enumerate([*items.values(), *last * min(calls, room // self.step)])))


def _drifts(tables: list[Table]) -> Iterator[_Drift]:
    for table in tables:
        old, new = table.saved, table.read()
        if table.is_sequence and len(new) > len(old):
            yield _Drift(table, None, len(new), len(new) - len(old))
            continue
        for key in (key for key, item in new.items() if key in old and item is not old[key]):
            a, b = _elements(old[key]), _elements(new[key])
            if a.shape == b.shape and type(old[key]) is type(new[key]) and (a != b).any():
                yield _Drift(table, key, new[key], new[key] - old[key])


def _elements(item: Any) -> Any:
    """Those of a number, or of a small array or tensor, if all are finite. Else none."""
    if is_a(item, torch.Tensor) and has_storage(item) and item.numel() <= _MOST_ITEMS and not item.is_quantized:
        item = np.array(item.tolist())
    is_number = is_a(item, int, float, np.number, np.ndarray) and np.asarray(item).dtype.kind in "iuf"
    return np.asarray(item, float) if is_number and np.isfinite(item).all() else np.empty(0)


def _winding(trial: Trial) -> Iterator[None]:
    """Yields for each call to make, around those in which a drift meets a number that the module or its code holds."""
    module, buffers = trial.copy, set(map(id, trial.copy.module.buffers() if trial.keeps_state else ()))
    drifts = [drift for drift in _drifts(module.tables) if id(drift.value) not in buffers]  # the export moves those too
    held = [*module.numbers, *(x for table in module.tables for x in table.saved.values() if type(x) in (int, float))]
    numbers, distances = np.unique([0.0, _FAR_CALL, *(x for x in held if abs(x) < 1e18)]), set[int]()
    for values, steps in ((_elements(drift.value).ravel(), _elements(drift.step).ravel()) for drift in drifts):
        for value, step in zip(values[steps != 0][:4], steps[steps != 0]) if len(steps) == len(values) else ():
            distances.update(map(round, np.clip((numbers - value) / step, 0, _FURTHEST_CALL)))
    stops, done = sorted(distances - {0, _FURTHEST_CALL}), 0
    for stop in [*stops[: _MOST_STOPS - 4], *stops[_MOST_STOPS - 4 :][-4:]] or ([_FAR_CALL] if drifts else []):
        if (skipped := stop - 1 - done) > 0:
            for drift in drifts:
                drift.advance(skipped)
            done += skipped
        while done < stop + 2:
            done += 1
            yield


def _extremes(generator: Any) -> Iterator[None]:
    """Yields for each call to make, with the generator just before numbers so extreme that they take rare branches."""
    state = getattr(generator, "bit_generator", generator)
    start = state.__getstate__()
    numbers = np.array([generator.random() for _ in range(_DRAWS)])[_FIRST_DRAWS:]
    for place, earlier in itertools.product((numbers.argmin(), numbers.argmax()), range(_FIRST_DRAWS)):
        state.__setstate__(start)
        for _ in range(int(place) + _FIRST_DRAWS - earlier):
            generator.random()
        yield
