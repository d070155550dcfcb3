"""The stages of a build, in their order. Each is a function from a `Build` to a `Build`.

Three environment variables serve whoever looks for a fault. PLANISH_DUMP names a folder for what each stage makes.
PLANISH_VERIFY checks the graph after each. PLANISH_STOP_AFTER names the last stage to run before code is generated.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from planish.codegen import Build, generate
from planish.errors import PlanishError, log, warn
from planish.ir.dumps import dump, dumping
from planish.ir.graph import Graph
from planish.ir.text import format_graph
from planish.ir.verify import verify
from planish.passes import PASSES, optimize
from planish.passes.configuring import with_vetted_variants
from planish.passes.halves import widen_halves
from planish.passes.padding.distances import tabulate_distances
from planish.passes.plugins import restrict_plugins
from planish.passes.quantization.stored import use_stored_types
from planish.passes.ragged_ports import with_ragged_ports
from planish.passes.slice_hoisting import hoist_slices
from planish.precision import choose_precision
from planish.tuning.tuner import tune

Stage: TypeAlias = Callable[[Build], Build]


def _on_graph(run: Callable[[Graph], Graph]) -> Stage:
    return lambda build: build.of(run(build.graph))


def _restrict_plugins(build: Build) -> Build:
    log.info("Optimising the graph")
    return build.of(restrict_plugins(build.graph, build.options.precision, build.device.kind))


def _remove_padding(build: Build) -> Build:
    if build.options.ragged is None:
        return build
    log.info("Removing the padding")
    graph, shortfall = with_ragged_ports(build.graph, build.options.ragged)
    if shortfall:
        warn(shortfall)
    return build.of(tabulate_distances(optimize(graph)))


def _use_stored_types(build: Build) -> Build:
    return build.of(use_stored_types(build.graph, build.device.backend.products))


def _widen_halves(build: Build) -> Build:
    return build if build.rounds_halves else build.of(widen_halves(build.graph, build.device.backend.products.halves))


def _tune(build: Build) -> Build:
    return build if build.tuning else tune(build)


def _generate(build: Build) -> Build:
    log.info("Generating code")
    executable = generate(build)
    # This graph is the one that is saved. A rebuild has no samples, and must not take what failed on them.
    graph = with_vetted_variants(build.graph, build.tuning.vetted if build.tuning else {})
    return replace(build.of(graph), executable=executable)


STAGES: dict[str, Stage] = {
    "restrict_plugins": _restrict_plugins,
    **{name: _on_graph(run) for name, run in PASSES.items()},
    "remove_padding": _remove_padding,
    "hoist_slices": _on_graph(hoist_slices),  # only now, since removing the padding expects all tokens in every layer
    # Up to here, all targets of one kind get the same graph.
    "use_stored_types": _use_stored_types,
    "widen_halves": _widen_halves,
    "choose_precision": choose_precision,
    # A rebuild from an engine file begins here.
    "tune": _tune,
    "generate": _generate,
}


def run(build: Build, start: str = "restrict_plugins", stop_after: str = "generate") -> Build:
    """Take a build through the stages from one to another."""
    names, last = list(STAGES), os.environ.get("PLANISH_STOP_AFTER") or "generate"
    if last not in STAGES:
        raise PlanishError(f"PLANISH_STOP_AFTER names no stage: {last!r}.", f"The stages are: {', '.join(STAGES)}.")
    if start == names[0]:
        _examine("imported", build.graph)
    for name in names[names.index(start) : names.index(stop_after) + 1]:
        if name == "generate" or names.index(name) <= names.index(last):
            build = STAGES[name](build)
            _examine(name, build.graph)
    return build


def _examine(stage: str, graph: Graph) -> None:
    if dumping():
        dump(f"{stage}.txt", format_graph(graph))
    if os.environ.get("PLANISH_VERIFY"):
        verify(graph)
