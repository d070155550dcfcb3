"""Taking a model, or the graphs of an engine file, through the pipeline and into a draft of an engine file."""

import os
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from planish import pipeline
from planish.backends.device import Device
from planish.cache.store import Cache
from planish.codegen import Build
from planish.crosscheck import crosscheck
from planish.errors import log
from planish.frontends.models import import_model, is_pytorch
from planish.interface.feeds import bind_sizes, within
from planish.interface.flattening import flatten
from planish.interface.ragged import Ragged
from planish.ir import records
from planish.ir.dims import Symbol
from planish.ir.graph import Graph
from planish.options import BuildOptions
from planish.passes.plugins import restrict_plugins
from planish.serialization.engine_file import EngineFile, SavedGraph
from planish.serialization.storing import Draft


def build_model(
    model: Any,
    samples: Sequence[Any] | None,
    devices: Sequence[Device],
    options: BuildOptions,
    timing_cache: str | os.PathLike[str] | None,
    cache: Cache | None,
) -> EngineFile:
    """Make a file with code for each device, as it would get it alone."""
    log.info("Reading the model")
    unrolls = any(device.kind != "cpu" for device in devices)  # a GPU waits for a loop's condition in every round
    graph, feeds = import_model(
        model, samples, options.shapes, options.dims, options.fallback, bool(options.ragged), unrolls
    )
    sizes, draft = _usual_sizes(graph, feeds, options), Draft(options)
    imported = Build(graph, devices[0], options, sizes, feeds, timing_cache, cache, rounds_halves=is_pytorch(model))
    by_kind = {device.kind: replace(imported, device=device) for device in devices}
    by_kind = {kind: pipeline.run(build, stop_after="hoist_slices") for kind, build in by_kind.items()}
    del graph, imported  # with the weights that the passes have replaced
    for device in devices:
        crosscheck(built := pipeline.run(replace(by_kind[device.kind], device=device), start="use_stored_types"))
        add(built, draft)
        del built
    return draft.finish()


def rebuild(draft: Draft, target: str | None, device: Device, cache: Cache | None, first: bool = False) -> EngineFile:
    """Add code for a device to a draft, from the graph that the draft's earlier file has for a target."""
    add(pipeline.run(resumed(draft.graph(target), draft.options, device, cache), start="tune"), draft, first)
    return draft.finish()


def resumed(saved: SavedGraph, options: BuildOptions, device: Device, cache: Cache | None) -> Build:
    """Make the build of a saved graph, which goes on at the stage "tune"."""
    options = replace(options, tune="quick") if options.tune == "full" else options
    graph = restrict_plugins(saved.graph, None, device.kind)
    return Build(graph, device, options, dict(graph.interface.usual_sizes), cache=cache, accuracy=saved.accuracy)


def add(build: Build, draft: Draft, first: bool = False) -> None:
    """Add a finished build to a draft."""
    assert build.executable
    interface = replace(build.graph.interface, usual_sizes=tuple(build.usual_sizes.items()))
    draft.add(SavedGraph(build.graph, build.accuracy), replace(build.executable, interface=interface), first)


def _usual_sizes(graph: Graph, samples: Sequence[Mapping[str, Any]], options: BuildOptions) -> dict[Symbol, int]:
    """Find each symbol's usual value: what `dims` says, or else its median over the samples."""
    inputs = [(name, value.type) for name, value in zip(graph.input_names, graph.inputs)]
    seen = []
    for number, sample in enumerate(samples):
        if isinstance(sample, Mapping) and Ragged in map(type, sample.values()):
            continue  # it has no one size
        with within(f"samples[{number}]"):
            seen.append(bind_sizes(inputs, [array.shape for array in flatten(graph.interface, sample)]))
    usual = {}
    for symbol in sorted(records.symbols_in(tuple(inputs)), key=str):
        if options.dims and symbol.name in options.dims:
            usual[symbol] = int(options.dims[symbol.name][1])
        elif seen:
            usual[symbol] = statistics.median_high(sizes[symbol] for sizes in seen)
    return usual
