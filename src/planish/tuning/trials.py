"""Checking and timing the variants of one problem."""

from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

from planish.codegen import Build, Trial
from planish.errors import TargetDropped
from planish.ir.types import F16, Array
from planish.ir.variants import Variant
from planish.numerics import Standard, compare, tolerance_for
from planish.ops.interpreter import interpret
from planish.ops.variants import Configurable
from planish.tuning.problems import Problem
from planish.tuning.timer import race

# A variant's seconds, or why it was dropped.
Verdict: TypeAlias = float | str

# Seconds that stand for a run that raised.
_FAILED = 1e6


def judge(
    build: Build, problem: Problem, variants: Sequence[Variant], cases: Sequence[list[Array]], seconds: float | None
) -> list[Verdict]:
    """Check each variant on all cases, and time it on the first, unless it is given no seconds."""
    graph, is_plugin = problem.graph, isinstance(problem.node.op, Configurable)
    is_exact = build.device.backend.has_exact_tactics and not is_plugin
    truth = None  # where there is no reference, the first variant that runs sets it
    if not (is_plugin or is_exact):
        truth = [y for case in cases for y in interpret(graph, dict(zip(graph.input_names, case))).values()]
    # TF32, to which a lossy one rounds its factors, has the precision of float16.
    lossy = [x.variant(problem.node) for x in build.device.backend.candidates(problem.node, {}) if x.is_lossy]
    verdicts: dict[Variant, Verdict] = {}
    sound: dict[Variant, Trial] = {}
    for variant in variants:
        try:
            trial = Trial(build.of(graph, {problem.node: variant}))
            outputs = [y for case in cases for y in trial.runner.run(case)]
        except Exception as error:  # a plugin may raise anything
            cause = error.__cause__ or error
            if isinstance(cause, MemoryError | TargetDropped):  # which says nothing about the variant
                raise cause from None
            verdicts[variant] = f"it raised {type(cause).__name__}: {cause}".removesuffix(".")
            continue
        truth = outputs if truth is None else truth
        types = (*variant.types, *next(iter(sound), variant).types, *([F16] if variant in lossy else []))
        standard = Standard(0 if is_exact else tolerance_for(*types))
        if (worst := max(compare(*pair, standard) for pair in zip(outputs, truth))).differs:
            source = "the first candidate" if is_plugin or is_exact else "the reference"
            verdicts[variant] = f"its result differs from {source}'s: {worst.detail}"
        else:
            sound[variant] = trial
    rivals = [partial(_seconds, trial, cases[0]) for trial in sound.values()]
    times = race(rivals, seconds) if len(rivals) > 1 and seconds is not None else [0.0] * len(rivals)
    for variant, time in zip(sound, times):
        verdicts[variant] = time if time < _FAILED else "it failed when it was run again"
    return [verdicts[variant] for variant in variants]


def _seconds(trial: Trial, arrays: list[Array]) -> float:
    try:
        return trial.seconds(arrays, conversions=False)
    except Exception:
        return _FAILED * 1e3
