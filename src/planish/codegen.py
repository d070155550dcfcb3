"""From a graph to code, as a function. The pipeline, the tuner and the search for precisions all call it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from planish.backends.device import Device
from planish.cache.store import Cache
from planish.errors import UnsupportedError
from planish.interface.runnable import Runnable
from planish.ir.dims import Symbol
from planish.ir.dumps import dump, dumping
from planish.ir.graph import Graph, Node
from planish.ir.schedule import Lowered
from planish.ir.text import format_program
from planish.ir.types import Array
from planish.ir.variants import Variant
from planish.lowering import lower
from planish.lowering.candidates import Candidate
from planish.options import BuildOptions
from planish.passes.configuring import configure_plugins
from planish.runtime.executable import Executable
from planish.runtime.weights import packed_in_memory


@dataclass(frozen=True)
class Tuning:
    """What timings have chosen. Any other node runs by its rule."""

    variants: Mapping[Node, Variant] = field(default_factory=dict)
    vetted: Mapping[Node, tuple[Variant, ...]] = field(default_factory=dict)  # of plugins: all that passed their check


@dataclass(frozen=True)
class Build:
    """A graph on its way to an engine for one device, with all that is known about it so far."""

    graph: Graph
    device: Device
    options: BuildOptions = field(default_factory=BuildOptions)
    usual_sizes: Mapping[Symbol, int] = field(default_factory=dict)
    feeds: Sequence[Mapping[str, Any]] = ()  # the samples
    timing_cache: str | os.PathLike[str] | None = None
    cache: Cache | None = None
    rounds_halves: bool = True  # after each operator, as PyTorch does
    accuracy: tuple[tuple[str, float], ...] = ()  # each output's measured error, where the precision was lowered
    tuning: Tuning | None = None  # None until it is tuned
    executable: Executable | None = None

    @property
    def times_kernels(self) -> bool:
        return self.options.times_kernels(self.device.kind)

    def of(self, graph: Graph, variants: Mapping[Node, Variant] | None = None) -> "Build":
        """Give the same build with another graph."""
        return replace(self, graph=graph, tuning=Tuning(variants) if variants else None, executable=None)


def lower_build(build: Build) -> tuple[Graph, Lowered]:
    """Lower a build's graph with the candidates that its tuning has chosen. Its plugins are configured first."""
    backend = build.device.backend
    graph, variants = configure_plugins(build.graph, build.tuning.variants if build.tuning else {})

    def choose(node: Node) -> Candidate:
        candidates = backend.candidates(node, build.usual_sizes)
        if not (by_rule := next(candidates, None)):
            raise UnsupportedError(f"{type(node.op).__name__} has no kernel for the device {build.device.kind!r}.")
        if node not in variants or variants[node] == by_rule.variant(node):
            return by_rule
        # A tactic may have been timed at fixed sizes, and not be proved to serve all others.
        return next((each for each in candidates if each.variant(node) == variants[node]), by_rule)

    lowered = lower(graph, backend.generic, build.usual_sizes, choose)
    if dumping():
        dump("program.txt", format_program(lowered))
    return graph, lowered


def generate(build: Build) -> Executable:
    """Lower a build, and generate its device's code."""
    graph, lowered = lower_build(build)
    program = lowered.program  # and nothing else of it, which would keep the graph alive
    return Executable(
        target=build.device.target_name,
        inputs=tuple(zip(graph.input_names, (value.type for value in graph.inputs))),
        outputs=tuple(zip(graph.output_names, (value.type for value in graph.outputs))),
        weights=lowered.weights,
        code=build.device.backend.generate(lowered, build.cache),
        program=lambda: program,
        interface=graph.interface,
        accuracy=build.accuracy,
    )


class Trial(Runnable):
    """Running code that exists only to be measured."""

    def __init__(self, build: Build) -> None:
        executable = generate(build)
        self.runner = build.device.start(executable, packed_in_memory(executable.weights))
        self.steps = executable.program().steps
        super().__init__(executable.interface, self.runner.run, self.runner.accept)

    def seconds(self, arrays: list[Array], conversions: bool) -> float:
        """Time one run with cold weights, with or without the loops that convert between layouts."""
        seconds = self.runner.time_steps(arrays, cold=True).seconds
        return sum(time for time, step in zip(seconds, self.steps) if conversions or step.kind != "loop")
