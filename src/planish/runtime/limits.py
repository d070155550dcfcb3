"""What this processor can do at best, measured when a profile first asks."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from planish.runtime import system
from planish.runtime.pool import Pool

_ROUNDS = 500_000
_BYTES_READ = 1 << 26
# No cache holds this much, so more would be no slower.
_MOST_BYTES = 1 << 29


@cache
def operations_per_second(pool: Pool, threads: int) -> float:
    return _rate(threads, lambda thread: pool.multiply(_ROUNDS))


def bytes_per_second(pool: Pool, threads: int, working_set: int) -> float:
    """When that many bytes are read over and over, from whichever cache holds them."""
    return _bytes_per_second(pool, threads, 1 << min(max(working_set, 1 << 14), _MOST_BYTES).bit_length() - 1)


@cache
def _bytes_per_second(pool: Pool, threads: int, working_set: int) -> float:
    memory, share = system.allocate(working_set), max(working_set // threads, 1)
    memory[:] = 1
    rounds = max(_BYTES_READ // working_set, 1)

    def read(thread: int) -> int:
        pool.read(system.address_of(memory) + thread * share, share, rounds)
        return share * rounds

    return _rate(threads, read)


def _rate(threads: int, work: Callable[[int], int]) -> float:
    """`work` gives how much it has done. The best of a few tries, with all threads at it at once."""

    def timed(thread: int) -> float:
        start = time.perf_counter()
        return work(thread) / (time.perf_counter() - start)

    with ThreadPoolExecutor(threads) as workers:
        return max(sum(workers.map(timed, range(threads))) for _ in range(5))
