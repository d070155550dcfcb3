"""Checking the options of `compile` and `load`."""

import numbers
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from planish.backends.cpu.runtime.pool import MOST_THREADS
from planish.errors import InputError, PlanishError, UnsupportedError
from planish.interface.feeds import arrays_for, bind_sizes
from planish.interface.parcels import pack_feed
from planish.interface.ragged import Ragged
from planish.ir import records
from planish.ir.dims import Symbol
from planish.ir.graph import Graph
from planish.system import usable_cores

_CHOICES = {"precision": ["f32", "bf16", "f16", "int8", "auto"], "tune": ["off", "quick", "full"]}


def check_choices(**chosen: str) -> None:
    for option, value in chosen.items():
        if value not in _CHOICES[option]:
            choices = ", ".join(map(repr, _CHOICES[option]))
            raise UnsupportedError(f"{option}={value!r} is not supported.", hint=f"The choices are: {choices}.")


def thread_count(threads: int | None) -> int:
    if threads is None:
        return min(usable_cores(), MOST_THREADS)
    if not isinstance(threads, numbers.Integral) or not 1 <= threads <= MOST_THREADS:
        raise PlanishError(f"threads must be a whole number from 1 to {MOST_THREADS}, not {threads!r}.")
    return int(threads)


def usual_sizes(
    graph: Graph, samples: Sequence[Mapping[str, Any]], dims: Mapping[str, tuple[int, int, int]] | None
) -> dict[Symbol, int]:
    """The usual value that `dims` gives for a symbol, or else its median over the samples."""
    inputs = [(name, value.type) for name, value in zip(graph.input_names, graph.inputs)]
    seen = []
    for number, sample in enumerate(samples):
        if isinstance(sample, Mapping) and Ragged in map(type, sample.values()):
            continue  # it has no one size
        try:
            arrays = pack_feed(graph.convention.inputs, sample) if graph.convention else arrays_for(inputs, sample)
            seen.append(bind_sizes(inputs, [array.shape for array in arrays]))
        except InputError as error:
            raise InputError(f"in samples[{number}], {error.message}", error.hint) from None
    usual = {}
    for symbol in sorted(records.symbols_in(tuple(inputs)), key=str):
        if dims and symbol.name in dims:
            usual[symbol] = int(dims[symbol.name][1])
        elif seen:
            usual[symbol] = statistics.median_high(sizes[symbol] for sizes in seen)
    return usual
