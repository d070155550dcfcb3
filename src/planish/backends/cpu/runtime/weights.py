"""An engine's weights in one block of memory."""

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from planish import system
from planish.ir.types import Array
from planish.ir.weights import Weight
from planish.runtime.weights import pack

# Each packing thread holds one plain weight, and memory bandwidth is soon used up.
_MOST_THREADS = 4


def pack_weights(weights: Sequence[Weight], threads: int) -> list[Array]:
    sizes = [weight.packing.packed_bytes for weight in weights]
    starts = [0, *itertools.accumulate(size + -size % system.CACHE_LINE for size in sizes)]
    block = system.allocate(starts[-1])
    places = [block[start : start + size] for start, size in zip(starts, sizes)]
    try:
        with ThreadPoolExecutor(min(threads, _MOST_THREADS)) as workers:
            list(workers.map(pack, weights, places))
    except RuntimeError:  # no thread can be started, for lack of memory or because the interpreter is ending
        list(map(pack, weights, places))
    return places
