"""Export answers `size == 1` with no, and keeps no guard. This finds the sizes of 1 at which a module branches."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

from planish.errors import ModelError
from planish.frontends.torch.checking.trials import Inputs, Trial

# All combinations of eight dynamic sizes are tried, or of five where a call is dear.
_MOST_COMBINATIONS, _MOST_DEAR_COMBINATIONS = 255, 31
_LONGEST_AXIS = 4096
# Inputs on which so many calls can be afforded are tried with several sets of values.
_MANY_CALLS = 200


def refuse_unit_samples(trial: Trial) -> None:
    for number, inputs in trial.samples.items():
        if 1 in map(trial.sizes_of(inputs).get, trial.axes) and not _agree(trial, inputs):
            hint = "Build one engine from such samples alone and another from the rest, or use torch.compile."
            raise ModelError(f"the module treats the size of 1 in samples[{number}] differently from others.", hint)


def unit_guards(trial: Trial, names: Sequence[str]) -> list[str]:
    """Guards against the combinations of sizes of 1 for which the export would give a wrong result."""
    guards, refused = [], list[set[Any]]()
    for ones in _combinations(trial):
        if any(known <= set(ones) for known in refused):
            continue
        if _agree_at_samples(trial, ones):
            if len(ones) > 2 or not (bounds := _bounds_on_others(trial, ones)):
                continue
            ways_out, where = [" and ".join(bounds)], " beyond the samples' other sizes"
        else:
            ones, ways_out, where = _fewest(trial, ones), [], ""
            refused.append(set(ones))
        guards.append(" or ".join([*(f"{_spelled(trial, symbol)} != 1" for symbol in ones), *ways_out]))
        places = " and ".join(f"axis {axis} of {names[i]!r}" for i, axis in (trial.axes[symbol] for symbol in ones))
        message = f"the module treats a size of 1 on {places} differently from larger ones"
        warnings.warn(f"{message}, so the engine will refuse it{where}.", stacklevel=7)
    return guards


def _combinations(trial: Trial) -> list[list[Any]]:
    """The smaller ones first. Where there are too many, those with very few and with nearly all symbols."""
    total, most = len(trial.axes), _MOST_COMBINATIONS if trial.is_cheap(trial.usual[-1]) else _MOST_DEAR_COMBINATIONS
    counts = sorted(range(1, total + 1), key=lambda count: min(count, total - count))
    every = (list(ones) for count in counts for ones in itertools.combinations(trial.axes, count))
    return sorted(itertools.islice(every, max(most, total + 1)), key=len)


def _fewest(trial: Trial, ones: list[Any]) -> list[Any]:
    """Leaves out the symbols without which the module still differs from its export."""
    for symbol in ones if len(ones) > 2 else ():
        fewer = [other for other in ones if other != symbol]
        ones = ones if not fewer or _agree_at_samples(trial, fewer) else fewer
    return ones


def _bounds_on_others(trial: Trial, ones: list[Any]) -> list[str]:
    """A branch may ask for a size of 1 and then for a bound on another size, which tracing never came to."""
    least, most, bounds = trial.scaled(trial.usual[0], lambda _: 2, ones), None, []
    while more := trial.scaled(most or trial.usual[-1], lambda n: n * 2 if n < _LONGEST_AXIS else n, ones, cheap=True):
        most = more
    for inputs, relation, extreme in (least, ">=", min), (most, "<=", max):
        if inputs and not _agree(trial, trial.resized(inputs, dict.fromkeys(ones, 1))):
            tried = {s: extreme(trial.sizes_of(x)[s] for x in trial.usual) for s in trial.axes if s not in ones}
            bounds += [f"{_spelled(trial, symbol)} {relation} {size}" for symbol, size in tried.items()]
    return bounds


def _agree_at_samples(trial: Trial, ones: list[Any]) -> bool:
    samples = trial.usual[:1] + trial.usual[1:][-1:] * (len(ones) < len(trial.axes))
    return all(_agree(trial, trial.resized(inputs, dict.fromkeys(ones, 1))) for inputs in samples)


def _agree(trial: Trial, inputs: Inputs) -> bool:
    """Whether the module and the export agree from the start. What a call does to state shows in the next."""
    for own in (trial.varied(inputs, signs=True), trial.varied(inputs), inputs):
        trial.reset()
        verdicts = [trial.step(own)]
        if verdicts[0] and (trial.keeps_state or trial.start.changes()):
            verdicts += [trial.step(own), trial.step(trial.varied(trial.small)) is not False]
        if False in verdicts or (None not in verdicts and trial.affordable_calls(inputs) < _MANY_CALLS):
            return False not in verdicts
    return True


def _spelled(trial: Trial, symbol: Any) -> str:
    return "L['inputs'][{}].size()[{}]".format(*trial.axes[symbol])
