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
from functools import partial
from typing import Any, TypeVar

from planish import options
from planish.backends.choosing import device_for_stored, find_device, find_devices
from planish.backends.device import Device
from planish.engine import Engine
from planish.errors import PlanishError, UnsupportedError
from planish.ir import records
from planish.ir.dims import TooManyTerms
from planish.ir.dumps import dump, dumping
from planish.ir.graph import Graph
from planish.ir.payload import Payload
from planish.ir.text import format_graph
from planish.runtime.executable import Executable
from planish.runtime.runner import Runner
from planish.serialization.engine_file import EngineFile, release
from planish.serialization.storing import Draft
from planish.system import trim_heap
from planish.workshop import Workshop

T = TypeVar("T")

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
    from planish.passes.quantization.stored import use_stored_types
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
        draft = Draft()
        for machine in others:
            _add(draft, *prepare(machine))
        engine = build(*prepare(first), draft)
    is_large = any(map(_is_large, optimized.values()))
    optimized.clear()
    del draft
    return _swept(engine, is_large)


def _is_large(graph: Graph) -> bool:
    payloads = set(records.find(tuple(node.op for node in graph.walk()), Payload))
    return sum(payload.array.nbytes for payload in payloads) >= _LARGE_BYTES


def _swept(result: T, is_large: bool) -> T:
    """A graph's nodes and values refer to each other, so its plain weights wait for the collector."""
    if is_large:
        gc.collect()
        trim_heap()
    return result


def _optimized(graph: Graph, kind: str, precision: str, ragged: str | None) -> Graph:
    from planish.passes import optimize
    from planish.passes.plugins import restrict_plugins
    from planish.passes.ragged_ports import with_ragged_ports
    from planish.passes.slice_hoisting import hoist_slices

    _log.info("Optimising the graph")
    graph = optimize(restrict_plugins(graph, precision, kind), _dump_graph)
    if ragged is not None:
        _log.info("Removing the padding")
        graph, shortfall = with_ragged_ports(graph, ragged)
        if shortfall:
            warnings.warn(shortfall, stacklevel=3)
        graph = optimize(graph, _dump_graph)
    return hoist_slices(graph)  # only now, since removing the padding expects every layer to have all tokens


def build(graph: Graph, workshop: Workshop, draft: Draft | None = None) -> Engine:
    """The targets that the `draft` has already are only stored."""
    draft = draft or Draft()
    return _engine(draft, workshop.device, *_add(draft, graph, workshop, first=True))


def _engine(draft: Draft, machine: Device, executable: Executable, runner: Runner | None) -> Engine:
    # Of a file with targets of both kinds, `load` takes the CPU's. A pickle stays on the kind that it ran on.
    unpickle = partial(_unpickle, device="cuda") if runner and machine.kind == "cuda" else _unpickle
    return Engine(executable, runner, draft.finish(executable, runner), _complete, unpickle)


def _add(draft: Draft, graph: Graph, workshop: Workshop, first: bool = False) -> tuple[Executable, Runner | None]:
    _log.info("Generating code")
    graph, executable, runner = workshop.finish(graph)
    executable = replace(executable, accuracy=graph.accuracy)
    draft.add(graph, workshop.usual_sizes, executable, first)
    return executable, runner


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
    is_current = not rebuild and file.release == release()
    draft = Draft(file, keeps_code=is_current)
    if usable and is_current and usable not in file.unbuilt:
        executable = draft.executable(usable)
        return _engine(draft, machine, executable, machine.start(executable))
    if not rebuild:
        built = " and ".join(repr(target) for target in file.targets if target not in file.unbuilt)
        reason = "by another release of planish" if usable and not is_current else f"for {built}"
        warnings.warn(
            f"this engine was built {reason}, so it is being rebuilt. Save it to load it faster.", stacklevel=3
        )
    graph, workshop = _stored_graph(draft, usable, machine)
    engine, is_large = build(graph, workshop, draft), _is_large(graph)
    del graph, workshop, draft
    return _swept(engine, is_large)


def _stored_graph(draft: Draft, target: str | None, machine: Device) -> tuple[Graph, Workshop]:
    """The graph that was stored for a target, ready to be built for a device."""
    from planish.passes.plugins import restrict_plugins

    graph, usual_sizes = draft.graph(target)
    workshop = Workshop(machine, usual_sizes, tune="quick" if graph.is_tuned else "off")
    return restrict_plugins(graph, None, machine.kind), workshop


def _complete(file: EngineFile) -> EngineFile:
    """Build the targets that a rebuild has left without code. Only a save pays for them, and none can prevent it."""
    for target in file.unbuilt:
        try:
            with _within_limits():
                file = _with_code_for(target, file)
        except Exception as error:  # whatever it is, the engine's state must not be lost over it
            message = f"the engine is saved without code for {target!r}, which will be built where it is loaded"
            warnings.warn(f"{message}: {error}", stacklevel=4)
    return file


def _with_code_for(target: str, file: EngineFile) -> EngineFile:
    draft = Draft(file)
    graph, workshop = _stored_graph(draft, target, find_device("cpu", target, options.thread_count(None)))
    _add(draft, graph, workshop)
    file, is_large = draft.finish(), _is_large(graph)
    del graph, workshop, draft
    return _swept(file, is_large)


def _unpickle(contents: bytes, device: str | None = None) -> Engine:
    """Pickles name this function, so it stays where it is."""
    with _within_limits():
        file = EngineFile.in_zip(io.BytesIO(contents), "the pickled engine")
        return _open(file, options.thread_count(None), device, False)


def _dump_graph(stage: str, graph: Graph) -> None:
    if dumping():
        dump(f"{stage}.txt", format_graph(graph))
