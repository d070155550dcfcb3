"""`compile` and `load`, which wire the stages together."""

from __future__ import annotations

import gc
import io
import logging
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from planish import options
from planish.backends.choosing import device_for_stored, find_devices
from planish.backends.device import Device
from planish.errors import PlanishError, UnsupportedError
from planish.ir import records
from planish.ir.dims import TooManyTerms
from planish.ir.dumps import dump, dumping
from planish.ir.graph import Graph
from planish.ir.payload import Payload
from planish.ir.text import format_graph
from planish.runtime.engine import Engine
from planish.runtime.engine_file import EngineFile, release
from planish.runtime.executable import Executable
from planish.runtime.runner import Runner
from planish.workshop import Workshop

# Each stage announces itself at the level INFO. The command shows that as its progress.
_log = logging.getLogger("planish")
# Weights of so many bytes are worth a garbage collection.
_LARGE_BYTES = 1 << 25


@contextmanager
def _within_limits() -> Iterator[None]:
    """What a model or a file is too large for can show at any stage."""
    try:
        yield
    except MemoryError:
        raise PlanishError("there is not enough memory to build or load this engine.") from None
    except RecursionError:
        raise UnsupportedError("the model is nested too deeply to be compiled.") from None
    except TooManyTerms as error:
        raise UnsupportedError(f"{error}.", hint="Fix some of the inputs' sizes in shapes=.") from None


def compile(
    model: Any,
    *,
    samples: Sequence[Any] | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    dims: Mapping[str, tuple[int, int, int]] | None = None,
    ragged: str | None = None,
    precision: str = "f32",
    tolerance: float | None = None,
    keep_f32: Sequence[str] = (),
    device: str = "cpu",
    target: str | Sequence[str] | None = None,
    threads: int | None = None,
    tune: str = "quick",
    timing_cache: str | os.PathLike[str] | None = None,
    fallback: bool = True,
) -> Engine:
    """Compile a model into an engine for inputs of any size.

    model: an .onnx or .pt2 file's path, a ModelProto or its bytes, an ExportedProgram, or a module with samples.
    samples: real feeds (for PyTorch, also tuples of arguments): the usual sizes, and the data to check accuracy on.
    shapes: fixes, frees or renames an input's dimensions, as in {"x": (1, 3, "h", "w")}.
    dims: the least, usual and greatest value of a named dimension, as in {"batch": (1, 8, 64)}.
    ragged: the input that masks a batch's padding. Nothing is computed for padding, and outputs are zero there.
    precision: "f32" lowers nothing; "bf16", "f16" or "int8"; "auto" takes the fastest mix within the tolerance.
    tolerance: the relative L2 error that each output may have on the samples. For "auto" it is 1e-2 by default.
    keep_f32: patterns for the names of nodes whose precision is never lowered.
    device: "cpu", "cuda" or, say, "cuda:1".
    target: a kind of processor other than this one, or a list of kinds, of which `load` takes the best that fits.
    threads: by default, as many as the affinity mask and the control group's quota allow.
    tune: "off" goes by rules, "quick" measures for some seconds, and "full" tries everything.
    timing_cache: the file that keeps the measurements, in place of the one in the cache folder.
    fallback: whether an operator of PyTorch that has no converter may run in PyTorch.
    """
    # Loading and running an engine must not pay for these imports.
    from planish.frontends.models import import_model, is_pytorch
    from planish.passes.halves import widen_halves
    from planish.passes.narrow.stored import use_stored_types
    from planish.precision import choose_precision

    options.check_choices(precision=precision, tune=tune)
    if not isinstance(timing_cache, str | os.PathLike | None):
        raise PlanishError(f"timing_cache must be a path, not {timing_cache!r}.")
    first, *others = find_devices(device, target, options.thread_count(threads))

    def prepare(machine: Device) -> tuple[Graph, Workshop]:
        workshop = Workshop(machine, usual_sizes, feeds, tune, timing_cache)
        graph = use_stored_types(optimized[machine.kind], machine.products)
        if not is_pytorch(model):  # whose every operator rounds
            graph = widen_halves(graph, machine.products.halves)
        return choose_precision(graph, workshop, precision, tolerance, keep_f32), workshop

    with _within_limits():
        _log.info("Reading the model")
        graph, feeds = import_model(model, samples, shapes, dims, fallback)
        usual_sizes = options.usual_sizes(graph, feeds, dims)
        _dump_graph("imported", graph)
        optimized: dict[str, Graph] = {}
        for kind in dict.fromkeys(machine.kind for machine in (first, *others)):
            optimized[kind] = _optimized(graph, kind, precision, ragged)
        del graph  # with the weights that the passes have replaced
        # Each target gets the code that it would get alone. The one that is to run comes last, to save memory.
        further = [_finish(*prepare(machine))[1] for machine in others]
        engine = build(*prepare(first), further)
    is_large = any(map(_is_large, optimized.values()))
    optimized.clear()
    further.clear()
    return _swept(engine, is_large)


def _is_large(graph: Graph) -> bool:
    payloads = set(records.find(tuple(node.op for node in graph.walk()), Payload))
    return sum(payload.array.nbytes for payload in payloads) >= _LARGE_BYTES


def _swept(engine: Engine, is_large: bool) -> Engine:
    """A graph's nodes and values refer to each other, so its plain weights wait for the collector."""
    if is_large:
        gc.collect()
    return engine


def _optimized(graph: Graph, kind: str, precision: str, ragged: str | None) -> Graph:
    from planish.passes import optimize
    from planish.passes.picks import move_picks
    from planish.passes.plugins import restrict_plugins
    from planish.passes.ragged_ports import with_ragged_ports

    _log.info("Optimising the graph")
    graph = optimize(restrict_plugins(graph, precision, kind), _dump_graph)
    if ragged is not None:
        _log.info("Removing the padding")
        graph, shortfall = with_ragged_ports(graph, ragged)
        if shortfall:
            warnings.warn(shortfall, stacklevel=3)
        graph = optimize(graph, _dump_graph)
    return move_picks(graph)  # only now, since removing the padding expects every layer to have all tokens


def build(graph: Graph, workshop: Workshop, further: Sequence[Executable] = ()) -> Engine:
    """The code for `further` targets is only stored."""
    graph, executable, runner = _finish(graph, workshop)
    return Engine(executable, runner, EngineFile.create(graph, workshop.usual_sizes, [executable, *further]), _unpickle)


def _finish(graph: Graph, workshop: Workshop) -> tuple[Graph, Executable, Runner | None]:
    _log.info("Generating code")
    graph, executable, runner = workshop.finish(graph)
    return graph, replace(executable, accuracy=graph.accuracy), runner


def load(
    path: str | os.PathLike[str], threads: int | None = None, device: str | None = None, rebuild: bool = False
) -> Engine:
    """Open a saved engine. If its code is for another processor or release, it is rebuilt, with a warning.

    The stored code is run as it is, so load only files that you would run as programs. `rebuild=True` ignores it.
    """
    with _within_limits():
        return _open(EngineFile.open(path), options.thread_count(threads), device, rebuild)


def _open(file: EngineFile, threads: int, device: str | None, rebuild: bool) -> Engine:
    machine, usable = device_for_stored(file.targets, device, threads)
    if not rebuild:
        if usable and file.release == release():
            executable = file.executable(usable)
            runner = machine.start(executable)
            file.check_unread()
            return Engine(executable, runner, file, _unpickle)
        reason = "by another release of planish" if usable else f"for {' and '.join(map(repr, file.targets))}"
        warnings.warn(
            f"this engine was built {reason}, so it is being rebuilt. Save it to load it faster.", stacklevel=3
        )
    from planish.passes.plugins import restrict_plugins

    graph, usual_sizes = file.graph()
    workshop = Workshop(machine, usual_sizes, tune="quick" if graph.is_tuned else "off")
    engine, is_large = build(restrict_plugins(graph, None, machine.kind), workshop), _is_large(graph)
    del graph
    return _swept(engine, is_large)


def _unpickle(contents: bytes) -> Engine:
    """Pickles name this function, so it stays where it is."""
    with _within_limits():
        return _open(EngineFile(io.BytesIO(contents), "the pickled engine"), options.thread_count(None), None, False)


def _dump_graph(stage: str, graph: Graph) -> None:
    if dumping():
        dump(f"{stage}.txt", format_graph(graph))
