"""Running a case's engine between guard pages, and holding it to the reference."""

import hashlib
import traceback
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
from generated.bounds import FailedCheck, Undecided
from generated.cases import Case, sizes_of

from planish.backends.cpu.language.assembly import Body
from planish.codegen import Trial
from planish.errors import InputError, ModelError
from planish.ir.text import format_graph
from planish.ir.types import HALVES


@dataclass
class Verdict:
    fault: str = ""
    digest: str = ""  # of the graph
    elements: int = 0  # that were compared
    sharp: int = 0  # of those, with a bound far below the output's usual magnitude


def judge(recipe):
    verdict = Verdict()
    try:
        case = Case(recipe)
        verdict.digest = hashlib.sha256(format_graph(case.graph).encode()).hexdigest()[:16]
        with case.guards.everywhere(case.shares_slots), _hasty_llvm() if case.is_hasty else nullcontext():
            _compare(case, verdict)
    except Exception:
        verdict.fault = traceback.format_exc(limit=-6)
    return verdict


@contextmanager
def _hasty_llvm():
    with patch.object(Body, "effort", property(lambda body: "none", lambda body, effort: None), create=True):
        yield


def _compare(case, verdict):
    try:
        graph, variants = case.compiled()
        engine = Trial(case.build.of(graph, variants))
    except ModelError as error:  # right only if no run can succeed
        graph, engine = case.graph, _Refusing(error.message)
    has_winograd = any(step.name == "winograd" for step in engine.steps)
    for arrays in case.feeds():
        try:
            got = engine.runner.run(arrays)
        except InputError as error:
            if sizes_of(graph.inputs) != sizes_of(case.graph.inputs):  # they were tied to the mask's
                continue
            got = error
        where = f"for inputs of the shapes {', '.join(str(x.shape) for x in arrays)}"
        try:
            wanted = list(case.wanted(arrays, has_winograd))
        except FailedCheck as error:
            if isinstance(got, InputError):
                continue
            verdict.fault = f"The engine answers {where}, but {error}."
            return
        except (InputError, Undecided):
            continue
        if isinstance(got, InputError):
            verdict.fault = f"The engine refuses {where}: {got}"
            return
        for name, array, ball in zip(case.graph.output_names, got, wanted, strict=True):
            if difference := _difference(array, ball):
                verdict.fault = f"{name} is wrong {where}: {difference}"
                return
            magnitudes = np.abs(ball.wide[np.isfinite(ball.wide)])
            tight = magnitudes.sum() / max(magnitudes.size, 1) * (0.2 if ball.dtype in HALVES else 0.01)
            verdict.elements += int(np.isfinite(ball.radius).sum())
            verdict.sharp += int((ball.radius <= tight).sum())


@dataclass(frozen=True)
class _Refusing:
    message: str
    steps, runner = (), property(lambda self: self)

    def run(self, arrays):
        raise InputError(self.message)


def _difference(got, ball):
    if (got.dtype, got.shape) != (ball.dtype, ball.shape):
        return f"it is {got.dtype}{got.shape}, not {ball.dtype}{ball.shape}."
    if not (misses := ball.misses(got)).any():
        return None
    places = [tuple(place.tolist()) for place in np.argwhere(misses)[:3]]
    shown = "; ".join(f"{at} is {got[at]}, not {ball.value[at]} give or take {ball.radius[at]:.2g}" for at in places)
    return f"{misses.sum()} of {got.size} elements. {shown}."
