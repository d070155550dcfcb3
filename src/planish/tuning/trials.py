"""Checking and timing the variants of one problem."""

from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from planish.codegen import Build, Trial
from planish.ir.types import BF16, F16, F64, FLOATS, Array
from planish.ir.variants import Variant
from planish.ops.interpreter import interpret
from planish.ops.variants import Configurable
from planish.tuning.problems import Problem
from planish.tuning.timer import race

# A variant's seconds, or why it was dropped.
Verdict: TypeAlias = float | str

_TOLERANCE = {F16: 1e-2, BF16: 5e-2}
_FULL_TOLERANCE = 2e-4
# One wrong element hardly moves a norm, so each is also held to this many tolerances of the greatest.
_LOCAL_SLACK = 10
# Seconds that stand for a run that raised.
_FAILED = 1e6


def judge(
    build: Build, problem: Problem, variants: Sequence[Variant], cases: Sequence[list[Array]], seconds: float
) -> list[Verdict]:
    """Each variant is checked on all cases, and timed on the first."""
    graph, is_plugin = problem.graph, isinstance(problem.node.op, Configurable)
    is_exact = build.device.backend.has_exact_tactics and not is_plugin
    truth = None  # where there is no reference, the first variant that runs sets it
    if not (is_plugin or is_exact):
        truth = [y for case in cases for y in interpret(graph, dict(zip(graph.input_names, case))).values()]
    verdicts: dict[Variant, Verdict] = {}
    sound: dict[Variant, Trial] = {}
    for variant in variants:
        try:
            trial = Trial(build.of(graph, {problem.node: variant}))
            outputs = [y for case in cases for y in trial.runner.run(case)]
        except Exception as error:  # a plugin may raise anything
            cause = error.__cause__ or error
            if isinstance(cause, MemoryError):  # which says nothing about the variant
                raise cause from None
            verdicts[variant] = f"it raised {type(cause).__name__}: {cause}".removesuffix(".")
            continue
        truth = outputs if truth is None else truth
        types = (*variant.types, *next(iter(sound), variant).types)
        tolerance = 0 if is_exact else max(_TOLERANCE.get(dtype, _FULL_TOLERANCE) for dtype in types)
        if faults := [fault for pair in zip(outputs, truth) if (fault := _difference(*pair, tolerance))]:
            source = "the first candidate" if is_plugin or is_exact else "the reference"
            verdicts[variant] = f"its result differs from {source}'s {faults[0]}"
        else:
            sound[variant] = trial
    rivals = [partial(_seconds, trial, cases[0]) for trial in sound.values()]
    times = race(rivals, seconds) if len(rivals) > 1 else [0.0] * len(rivals)
    for variant, time in zip(sound, times):
        verdicts[variant] = time if time < _FAILED else "it failed when it was run again"
    return [verdicts[variant] for variant in variants]


def _seconds(trial: Trial, arrays: list[Array]) -> float:
    try:
        return trial.seconds(arrays, conversions=False)
    except Exception:
        return _FAILED * 1e3


def _difference(got: Array, want: Array, tolerance: float) -> str:
    if got.shape != want.shape:
        return f"in shape, {got.shape} against {want.shape}"
    if want.dtype not in FLOATS:
        return f"in {count} elements" if (count := np.count_nonzero(got != want)) else ""
    got, want = got.astype(F64).ravel(), want.astype(F64).ravel()
    finite = np.isfinite(want) & np.isfinite(got)
    if not finite.all():
        if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
            return "in its infinities or NaNs"
        got, want = got[finite], want[finite]
    gap = np.abs(got - want)
    if not gap.any():
        return ""
    with np.errstate(all="ignore"):  # against all zeros, any gap is infinite
        overall = np.linalg.norm(gap / gap.max()) / np.linalg.norm(want / gap.max())
        worst = gap.max() / np.abs(want).max()
    is_wrong = overall > tolerance or worst > _LOCAL_SLACK * tolerance
    return f"by {max(overall, worst):.2g} of its size" if is_wrong else ""
