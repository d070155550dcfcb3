"""`compile` and `load`, which wire the stages together."""

from __future__ import annotations

import io
import logging
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from planish import options
from planish.backends.cpu import CpuBackend, pool_code
from planish.backends.cpu.targets import TARGETS, Target, find_target
from planish.ir.dims import Symbol
from planish.ir.dumps import dump, dumping
from planish.ir.graph import Graph
from planish.ir.text import format_graph, format_program
from planish.lowering import lower
from planish.runtime.driver import Driver
from planish.runtime.engine import Engine
from planish.runtime.engine_file import EngineFile, release
from planish.runtime.executable import Executable
from planish.runtime.pool import shared_pool
from planish.runtime.system import this_processor
from planish.runtime.weights import pack_weights

if TYPE_CHECKING:
    import onnx

# Each stage announces itself at the level INFO. The command shows that as its progress.
_log = logging.getLogger("planish")


def compile(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto,
    *,
    samples: Sequence[Mapping[str, Any]] | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    dims: Mapping[str, tuple[int, int, int]] | None = None,
    ragged: str | None = None,
    precision: str = "f32",
    device: str = "cpu",
    target: str | None = None,
    threads: int | None = None,
    tune: str = "quick",
) -> Engine:
    """Compile an ONNX model, given as a path, as bytes or as a ModelProto, into an engine for inputs of any size.

    samples: real feeds, whose sizes are taken as the usual ones.
    shapes: fixes, frees or renames an input's dimensions, as in {"x": (1, 3, "h", "w")}.
    dims: the least, usual and greatest value of a named dimension, as in {"batch": (1, 8, 64)}.
    ragged: the input that masks a batch's padding. Nothing is computed for padding, and outputs are zero there.
    target: a kind of processor other than this one.
    threads: by default, as many as the affinity mask and the control group's quota allow.
    """
    # Loading and running an engine must not pay for these imports.
    from planish.frontends.onnx import import_onnx
    from planish.passes import optimize
    from planish.passes.ragged_ports import with_ragged_ports

    options.check_choices(precision=precision, device=device, tune=tune)
    machine, threads = find_target(target), options.thread_count(threads)
    _log.info("Reading the model")
    graph = import_onnx(model, shapes, dims)
    usual_sizes = options.usual_sizes(graph, samples, dims)
    _dump_graph("imported", graph)
    _log.info("Optimising the graph")
    graph = optimize(graph, _dump_graph)
    if ragged is not None:
        _log.info("Removing the padding")
        graph, shortfall = with_ragged_ports(graph, ragged)
        if shortfall:
            warnings.warn(shortfall, stacklevel=2)
        graph = optimize(graph, _dump_graph)
    return build(graph, usual_sizes, machine, threads)


def build(graph: Graph, usual_sizes: Mapping[Symbol, int], target: Target, threads: int) -> Engine:
    _log.info("Generating code")
    backend = CpuBackend(target)
    program = lower(graph, backend, usual_sizes)
    if dumping():
        dump("program.txt", format_program(program))
    executable = backend.generate(graph, program)
    return _start(executable, EngineFile.create(graph, usual_sizes, executable), threads)


def load(
    path: str | os.PathLike[str], threads: int | None = None, device: str | None = None, rebuild: bool = False
) -> Engine:
    """Open a saved engine. If its code is for another processor or release, it is rebuilt, with a warning.

    The stored code is run as it is, so load only files that you would run as programs. `rebuild=True` ignores it.
    """
    options.check_choices(device=device or "cpu")
    return _open(EngineFile.open(path), options.thread_count(threads), rebuild)


def _open(file: EngineFile, threads: int, rebuild: bool) -> Engine:
    if not rebuild:
        runnable = [
            name for name, kind in TARGETS.items() if name in file.targets and this_processor().runs(kind.processor)
        ]
        if runnable and file.release == release():
            return _start(file.executable(runnable[0]), file, threads, check=True)
        reason = "by another release of planish" if runnable else f"for {' and '.join(map(repr, file.targets))}"
        warnings.warn(
            f"this engine was built {reason}, so it is being rebuilt. Save it to load it faster.", stacklevel=3
        )
    return build(*file.graph(), find_target(None), threads)


def _unpickle(contents: bytes) -> Engine:
    """Pickles name this function, so it stays where it is."""
    return _open(EngineFile(io.BytesIO(contents), "the pickled engine"), options.thread_count(None), rebuild=False)


def _start(executable: Executable, file: EngineFile, threads: int, check: bool = False) -> Engine:
    driver = None
    if this_processor().runs(executable.processor):
        _log.info("Packing the weights")
        weights = pack_weights(executable.weights, threads)
        if check:
            file.check_unread()
        driver = Driver(executable, weights, shared_pool(pool_code), threads)
    return Engine(executable, driver, file, _unpickle)


def _dump_graph(stage: str, graph: Graph) -> None:
    if dumping():
        dump(f"{stage}.txt", format_graph(graph))
