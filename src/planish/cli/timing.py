"""Timing several runtimes fairly on the same feeds.

Each lives in a process of its own, and hands over only once its threads have stopped spinning. They take turns in
short rounds, so that a change in the machine's load falls on all alike.
"""

import math
import multiprocessing
import signal
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, TypeAlias

import numpy as np

from planish.cli.terminal import log
from planish.errors import PlanishError
from planish.ir.types import F64, Array

Arrays: TypeAlias = Mapping[str, Array]
Runner: TypeAlias = Callable[[Arrays], Arrays]

_ROUND_SECONDS = 0.25
_WARM_UP_SECONDS = 0.05
_GLANCE_SECONDS = 0.02
_MOST_GLANCES = 100


@dataclass
class Timing:
    outputs: list[Arrays]  # for each feed
    rounds: list[float] = field(default_factory=list)  # seconds per run

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds)

    def ratio_to(self, other: "Timing") -> float:
        """How many times as long this takes. Rounds are paired, which cancels slow drifts."""
        return statistics.median(mine / theirs for mine, theirs in zip(self.rounds, other.rounds))

    def error_from(self, truth: "Timing") -> float:
        """The greatest relative L2 error of any output."""
        if [set(outputs) for outputs in self.outputs] != [set(outputs) for outputs in truth.outputs]:
            return math.inf
        return max(
            relative_error(got[name], want[name]) for got, want in zip(self.outputs, truth.outputs) for name in got
        )


def relative_error(got: Array, want: Array) -> float:
    """Infinite, and never NaN, where the shapes or the values that are not finite differ."""
    got, want = np.asarray(got, F64), np.asarray(want, F64)
    finite = np.isfinite(want)
    if got.shape != want.shape or not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return math.inf
    distance, size = float(np.linalg.norm(got[finite] - want[finite])), float(np.linalg.norm(want[finite]))
    return 0.0 if distance == 0 else distance / size if size and math.isfinite(distance) else math.inf


def race(starters: Mapping[str, Callable[[], Runner]], feeds: Sequence[Arrays], rounds: int) -> dict[str, Timing]:
    """Each starter is called in a new process, so it must pickle."""
    with ExitStack() as stack:
        ask, timings = {}, {}
        for name, start in starters.items():
            log.info("Starting %s", name)
            ask[name] = stack.enter_context(_worker(name))
            timings[name] = Timing(ask[name]((start, feeds)))
        for number in range(rounds):
            log.info("Timing round %d of %d", number + 1, rounds)
            for name, timing in timings.items():
                timing.rounds.append(ask[name](_ROUND_SECONDS))
        return timings


@contextmanager
def _worker(name: str) -> Iterator[Callable[[Any], Any]]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,), daemon=True)
    process.start()
    theirs.close()

    def ask(request: Any) -> Any:
        try:
            ours.send(request)
            answer = ours.recv()
        except (EOFError, ConnectionError):
            process.join()
            raise PlanishError(f"the process that ran {name} ended with status {process.exitcode}.") from None
        if isinstance(answer, PlanishError):
            raise type(answer)(f"{name} failed: {answer.message}", answer.hint)
        return answer

    try:
        yield ask
    finally:
        process.kill()
        process.join()
        ours.close()


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends this process
    with suppress(EOFError, ConnectionError):  # the parent is gone
        start, feeds = pipe.recv()
        try:
            run = start()
            # Copies, since a runtime may write its next results over these.
            answer: Any = [{name: np.array(array) for name, array in run(feed).items()} for feed in feeds]
            while True:
                _wait_until_idle()
                pipe.send(answer)
                seconds = pipe.recv()
                _seconds_per_run(run, feeds[:1], _WARM_UP_SECONDS)
                answer = _seconds_per_run(run, feeds, seconds)
        except Exception as error:
            pipe.send(error if isinstance(error, PlanishError) else PlanishError(" ".join(str(error).split())))


def _seconds_per_run(run: Runner, feeds: Sequence[Arrays], at_least: float) -> float:
    runs, start = 0, time.perf_counter()
    while True:
        for feed in feeds:
            run(feed)
        runs += len(feeds)
        if (spent := time.perf_counter() - start) >= at_least:
            return spent / runs


def _wait_until_idle() -> None:
    for _ in range(_MOST_GLANCES):
        before = time.process_time()
        time.sleep(_GLANCE_SECONDS)
        if time.process_time() - before < _GLANCE_SECONDS / 10:
            return
