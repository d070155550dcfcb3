"""Where graphs become running code, for the finished engine and for the trials that lead to it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from planish.backends.device import Device
from planish.ir.dims import Symbol
from planish.ir.dumps import dump, dumping
from planish.ir.graph import Graph, Node
from planish.ir.text import format_program
from planish.ir.types import Array
from planish.ir.variants import Variant
from planish.lowering import lower
from planish.runtime.executable import Executable, Step
from planish.runtime.runnable import Runnable
from planish.runtime.runner import Runner
from planish.serialization.engine_file import release
from planish.tuning.combinations import AutoTuneCombination, variants_of
from planish.tuning.settling import narrowed, settle

if TYPE_CHECKING:
    from planish.tuning.tuner import Tuner


class Workshop:
    def __init__(
        self,
        device: Device,
        usual_sizes: Mapping[Symbol, int],
        feeds: Sequence[Mapping[str, Any]] = (),
        tune: str = "off",
        timing_cache: str | os.PathLike[str] | None = None,
    ) -> None:
        self.device, self.usual_sizes, self.feeds, self._tune = device, usual_sizes, feeds, tune
        # Whether the tuner may take tactics that round float32 factors. Only whoever measures the error may set it.
        self.allows_tf32 = False
        self._built: dict[Graph, tuple[Executable, Runner | None]] = {}
        self._tuner: Tuner | None = None
        if tune != "off" and device.identity:
            from planish.tuning import cache, tuner  # only a build that measures pays for these

            timings = cache.TimingCache(timing_cache, device.identity, release())
            self._tuner = tuner.Tuner(self, tune, timings)

    def build(self, graph: Graph) -> tuple[Executable, Runner | None]:
        """Tuned. Asking for the same graph again at once costs nothing."""
        if graph not in self._built:
            self._built.clear()
            variants = self._tuner.choose(graph, self.usual_sizes, self.feeds) if self._tuner else {}
            executable = self.generate(graph, variants)
            self._built[graph] = executable, self.device.start(executable) if self.device.runs_here else None
        return self._built[graph]

    def finish(self, graph: Graph) -> tuple[Graph, Executable, Runner | None]:
        """The last build, with the graph that is to be saved."""
        was_tried = graph in self._built
        executable, runner = self.build(graph)
        if was_tried and runner and executable.draws:  # seeded numbers begin with the user's first run
            runner = self.device.start(executable)
        graph = narrowed(graph, self._tuner.vetted if self._tuner else {})
        # The tuner and the workshop refer to each other, and an engine's memory must not wait for the collector.
        self._built, self._tuner = {}, None
        return replace(graph, is_tuned=self._tune != "off"), executable, runner

    def trial(self, graph: Graph, tuned: bool = False) -> Runnable:
        """Something to `run` feeds on."""
        if tuned:
            return Runnable(*self.build(graph))
        executable = self.generate(graph, {})
        return Runnable(executable, self.device.start(executable))

    def sizes(self, graph: Graph) -> dict[Symbol, int]:
        """A usual value for every symbol of the graph, those that depend on data too."""
        from planish.tuning.probing import Probe

        probe = Probe(graph, self.usual_sizes, self.feeds, self)
        if self.device.runs_here:
            probe.learn(filter(self.offers, graph.walk()))
        return probe.sizes

    def race(self, graphs: Sequence[Graph]) -> list[float] | None:
        """The seconds that each of some small graphs of fixed sizes takes, with cold weights and on made-up inputs.

        The figures come from the timing cache if they are there. None if nothing may be timed.
        """
        return self._tuner.race(graphs) if self._tuner else None

    def generate(self, graph: Graph, variants: Mapping[Node, Variant]) -> Executable:
        graph, variants = settle(graph, variants)
        by_rule = {
            node: variants_of(offers[:1], [x.type for x in (*node.inputs, *node.outputs)])[0]
            for node in graph.walk()
            if node not in variants and (offers := self.offers(node))
        }
        program = lower(graph, self.device, self.usual_sizes, {**by_rule, **variants})
        if dumping():
            dump("program.txt", format_program(program))
        return self.device.generate(graph, program)

    # What the tuner asks for.

    @property
    def has_exact_tactics(self) -> bool:
        return self.device.kind == "cpu"

    def offers(self, node: Node) -> Sequence[AutoTuneCombination]:
        return self.device.offers(node, self.usual_sizes, self.allows_tf32)

    def start(self, graph: Graph, variants: Mapping[Node, Variant]) -> "_Trial":
        executable = self.generate(graph, variants)
        return _Trial(self.device.start(executable), executable.steps)


@dataclass(frozen=True)
class _Trial:
    runner: Runner
    steps: Sequence[Step]

    def run(self, arrays: list[Array]) -> list[Array]:
        return self.runner.run(arrays)

    def seconds(self, arrays: list[Array], conversions: bool) -> float:
        seconds = self.runner.time_steps(arrays, cold=True).seconds
        return sum(time for time, step in zip(seconds, self.steps) if conversions or step.name != "loop")
