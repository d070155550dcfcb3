"""Timing several runtimes fairly on the same feeds.

Each lives in a process of its own, and hands over only once its threads have stopped spinning. They take turns in
short rounds, so that a change in the machine's load falls on all alike.
"""

import importlib
import itertools
import math
import multiprocessing
import signal
import statistics
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, TypeAlias

import numpy as np

from planish import numerics
from planish.errors import PlanishError, log
from planish.ir.types import F64, Array
from planish.system import host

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
    latencies: list[float] = field(default_factory=list)  # the seconds of every run
    memory: int = 0  # the most resident bytes that the process had gained when a round began

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds)

    @property
    def runs_per_second(self) -> float:
        return 1 / statistics.fmean(self.latencies)

    def percentile(self, percent: float) -> float:
        """Give the time of a run that took place, and that so many percent of the runs did not exceed."""
        return float(np.percentile(self.latencies, percent, method="inverted_cdf"))

    def ratio_to(self, other: "Timing") -> float:
        """Tell how many times as long this takes. Rounds are paired, which cancels slow drifts."""
        return statistics.median(mine / theirs for mine, theirs in zip(self.rounds, other.rounds))

    def error_from(self, truth: "Timing") -> float:
        """Give the greatest relative L2 error of any output."""
        if [set(outputs) for outputs in self.outputs] != [set(outputs) for outputs in truth.outputs]:
            return math.inf
        return max(
            relative_error(got[name], want[name]) for got, want in zip(self.outputs, truth.outputs) for name in got
        )


def relative_error(got: Any, want: Any) -> float:
    """Give the L2 distance over the size of `want`, for numbers of any type."""
    return numerics.relative_error(np.asarray(got, F64), np.asarray(want, F64))


def race(
    starters: Mapping[str, Callable[[], Runner]], feeds: Sequence[Arrays], rounds: int, packages: Collection[str] = ()
) -> dict[str, Timing]:
    """Time runtimes in turns. Each starter is called in a new process, so it must pickle.

    One whose name is among `packages` has that imported first, so that its memory is only what the model takes.
    """
    with ExitStack() as stack:
        ask, timings = {}, {}
        for name, start in starters.items():
            log.info("Starting %s", name)
            ask[name] = stack.enter_context(_worker(name))
            timings[name] = Timing(ask[name]((start, feeds, name if name in packages else None)))
        for number in range(rounds):
            log.info("Timing round %d of %d", number + 1, rounds)
            for name, timing in timings.items():
                latencies, memory = ask[name](_ROUND_SECONDS)
                timing.rounds.append(statistics.fmean(latencies))
                timing.latencies += latencies
                timing.memory = max(timing.memory, memory)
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
        start, feeds, package = pipe.recv()
        try:
            if package:
                import_quietly(package)
            before = host.resident_bytes()
            run = start()
            # Copies, since a runtime may write its next results over these.
            answer: Any = [{name: np.array(array) for name, array in run(feed).items()} for feed in feeds]
            while True:
                wait_until_idle()
                pipe.send(answer)
                seconds = pipe.recv()
                del answer
                _latencies(run, feeds[:1], _WARM_UP_SECONDS)
                memory = max(host.resident_bytes() - before, 0)
                answer = _latencies(run, feeds, seconds), memory
        except Exception as error:
            pipe.send(error if isinstance(error, PlanishError) else PlanishError(" ".join(str(error).split())))


def import_quietly(package: str) -> Any:
    """Import a package without the converter of OpenVINO, which reports its import to a server."""
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    return importlib.import_module(package)


def _latencies(run: Runner, feeds: Sequence[Arrays], at_least: float) -> list[float]:
    moments = [time.perf_counter()]
    while moments[-1] - moments[0] < at_least:
        for feed in feeds:
            run(feed)
            moments.append(time.perf_counter())
    return [end - start for start, end in itertools.pairwise(moments)]


def wait_until_idle() -> None:
    """Return once no thread of this process spins."""
    for _ in range(_MOST_GLANCES):
        before = time.process_time()
        time.sleep(_GLANCE_SECONDS)
        if time.process_time() - before < _GLANCE_SECONDS / 10:
            return
