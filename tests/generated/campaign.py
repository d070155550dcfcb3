"""Drawing many recipes, and judging each in a process that may crash."""

import faulthandler
import multiprocessing
import signal
import traceback
from contextlib import suppress
from random import Random

import hypothesis
from generated.cases import Case, Recipe
from generated.verdicts import Verdict, judge
from hypothesis import strategies as st

# Bytes, because Hypothesis favours small integers and those in the source: graphs would repeat, and change with it.
RECIPES = st.binary(min_size=13, max_size=13).map(Random).map(Recipe.drawn)
_PATIENCE_SECONDS = 300


def draw(count, seed):
    """Hypothesis does not shrink here: any other seed is another graph, so only leaving out moves gets anywhere."""
    recipes = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    @hypothesis.given(RECIPES)
    def collect(recipe):
        recipes.append(recipe)

    collect()
    return recipes


def _serve(connection):
    faulthandler.enable()
    with suppress(EOFError):
        while True:
            connection.send(judge(connection.recv()))


class Bench:
    """A context, with a worker that is started again whenever it dies."""

    def __init__(self):
        self._process = None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self._process:
            self._process.kill()
            self._process.join()
            self._connection.close()
        self._process = None

    def judge(self, recipe):
        if not self._process:
            context = multiprocessing.get_context("spawn")
            self._connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()
        try:
            self._connection.send(recipe)
            if self._connection.poll(_PATIENCE_SECONDS):
                return self._connection.recv()
            fault = f"The process hangs: no verdict came in {_PATIENCE_SECONDS} seconds."
        except (EOFError, ConnectionError):
            self._process.join()
            code = self._process.exitcode
            fault = f"The process crashed: {signal.Signals(-code).name if code < 0 else f'exit status {code}'}."
        self.__exit__()
        return Verdict(fault)

    def report(self, recipe, verdict):
        """Of the shortest recipe that still fails."""
        candidates = recipe.shorter()
        while candidates:
            if (again := self.judge(candidate := candidates.pop(0))).fault:
                recipe, verdict, candidates = candidate, again, candidate.shorter()
        try:
            case = str(Case(recipe))
        except Exception:
            case = traceback.format_exc(limit=-1)
        return f"Recipe {recipe} fails. {case}\n{verdict.fault}\n"
