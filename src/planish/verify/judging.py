"""Whether a result is right, and if not, what is wrong with it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from planish.cli.ports import value_text
from planish.ir.types import F32, F64, Array
from planish.precision.comparing import is_real, relative_error

# One wrong element among millions hardly moves the L2 error. So none may be off by more than this many tolerances,
# relative to the largest.
_PEAK = 10
# Masks fill with -10,000 or less, beside which no error in the other elements would show.
_FILL, _HUGE_FILL, _FILL_GAP = -9e3, -1e8, 100
_LEAST_NORMAL = float(np.finfo(F32).smallest_normal)


@dataclass(frozen=True)
class Standard:
    tolerance: float
    lowered: bool = False  # then that share of the integers may differ too, as a class does where two nearly tie


@dataclass(frozen=True, order=True)
class Verdict:
    """The greater of two is the worse."""

    differs: bool
    error: float
    detail: str = ""


def judge(got: Any, wanted: Any, standard: Standard) -> Verdict:
    """Each is an array, a list of arrays or None. The error of integers is the share of them that differ."""
    if value_text(got) != value_text(wanted):
        return Verdict(True, math.inf, f"it is {value_text(got)}, not {value_text(wanted)}")
    if isinstance(wanted, list):
        verdicts = [judge(a, b, standard) for a, b in zip(got, wanted)]
        worst = max(verdicts, default=Verdict(False, 0.0))
        detail = f"in piece {verdicts.index(worst)}, {worst.detail}" if worst.differs else ""
        return Verdict(worst.differs, worst.error, detail)
    if wanted is None or not wanted.size:
        return Verdict(False, 0.0)
    if is_real(wanted):
        return _judge_reals(got, wanted, standard.tolerance)
    wrong = np.asarray(got != wanted)
    if (share := float(wrong.mean())) <= standard.tolerance * standard.lowered:
        return Verdict(False, share)
    return Verdict(True, share, f"{wrong.sum():,} of {wrong.size:,} elements differ; {_example(got, wanted, wrong)}")


def _judge_reals(got: Array, wanted: Array, tolerance: float) -> Verdict:
    a, b = got.astype(F64), wanted.astype(F64)
    finite = np.isfinite(a) & np.isfinite(b)
    if (wrong := ~finite & (a != b) & ~(np.isnan(a) & np.isnan(b))).any():
        count = f"{wrong.sum():,} of {wrong.size:,}"
        return Verdict(True, math.inf, f"NaN or infinity differs in {count} elements; {_example(a, b, wrong)}")
    if wanted.dtype != F64:  # kernels may take such numbers for zero
        a = np.where((np.abs(a) < _LEAST_NORMAL) & (np.abs(b) < _LEAST_NORMAL), b, a)
    fills = _fills(b, finite)
    return max(_judge_part(a, b, part, tolerance) for part in (finite & ~fills, fills))


def _fills(wanted: Array, finite: Array) -> Array:
    """Hugely negative elements, if they stand well apart from the others."""
    fills: Array = finite & (wanted < _FILL)
    least, others = wanted[fills].max(initial=-math.inf), np.abs(wanted[finite & ~fills]).max(initial=0)
    are_alike = fills.sum() > 1 and wanted[fills].min() / 2 > least
    return fills & bool(others * _FILL_GAP < -least and (are_alike or least < _HUGE_FILL))


def _judge_part(got: Array, wanted: Array, part: Array, tolerance: float) -> Verdict:
    a, b = np.where(part, got, 0), np.where(part, wanted, 0)
    scale = float(np.abs(b).max()) or 1.0  # so that no square overflows or vanishes
    with np.errstate(over="ignore"):
        a, b = a / scale, b / scale
    error, gaps = relative_error(a, b), np.abs(a - b)
    if error <= tolerance and gaps.max() <= _PEAK * tolerance:
        return Verdict(False, error)
    return Verdict(True, error, f"at worst, {_example(got, wanted, gaps)}")


def _example(got: Array, wanted: Array, badness: Array) -> str:
    index = tuple(map(int, np.unravel_index(np.argmax(badness), np.shape(badness))))
    ours, theirs = (f"{float(x[index]):.9g}" if is_real(x) else repr(x.item(index)) for x in (got, wanted))
    return f"{f'element {list(index)}' if index else 'it'} is {ours}, not {theirs}"
