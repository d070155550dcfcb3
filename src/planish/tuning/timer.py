"""Timing rivals on a machine whose speed changes from one moment to the next."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

_FIRST_ROUNDS, _LEAST_ROUNDS, _MOST_ROUNDS = 3, 7, 61
# A challenger that is this much slower than the best in each of the first rounds runs no more.
_HOPELESS = 1.25
# However quiet the machine, a kernel's speed moves by this much with its neighbours and its addresses.
_LEAST_NOISE = 0.015
# Rivals this slow stop after the first rounds.
_TEDIOUS_SECONDS = 3.0


def race(rivals: Sequence[Callable[[], float]], seconds: float) -> list[float]:
    """Each rival runs once per call and gives its time. They take turns, for about so many seconds each.

    The first is the incumbent. The others are judged by their ratio to it within each round, and their times have the
    noise added, so that the least of all belongs to one that has won by more than that.
    """
    times: list[list[float]] = [[] for _ in rivals]
    running, start = list(range(len(rivals))), time.perf_counter()
    for turn in range(1, _MOST_ROUNDS + 1):
        shift = turn % len(running)  # nobody always follows the same rival
        for number in running[shift:] + running[:shift]:
            times[number].append(max(rivals[number](), 1e-9))
        if turn == _FIRST_ROUNDS:
            best = min(map(statistics.median, times))
            running = [number for number in running if number == 0 or min(times[number]) < best * _HOPELESS]
        spent = time.perf_counter() - start
        settled = running == [0] or spent > _TEDIOUS_SECONDS * len(rivals) or _is_rout(times, running)
        if (turn >= _FIRST_ROUNDS and settled) or (turn >= _LEAST_ROUNDS and spent > seconds * len(running)):
            break
    usual = statistics.median(times[0])
    return [usual, *(usual * _ratio(challenger, times[0]) for challenger in times[1:])]


def _is_rout(times: Sequence[Sequence[float]], running: Sequence[int]) -> bool:
    return len(running) == 2 and max(times[running[1]]) * _HOPELESS < min(times[0])


def _ratio(challenger: Sequence[float], incumbent: Sequence[float]) -> float:
    logs = [math.log(a / b) for a, b in zip(challenger, incumbent)]
    middle = statistics.median(logs)
    # The standard error of a median is 1.86 median deviations over the root of the count.
    error = 1.86 * statistics.median(abs(log - middle) for log in logs) / math.sqrt(len(logs))
    return math.exp(middle + max(2 * error, _LEAST_NOISE))
