"""Where graphs become running code, for the finished engine and for the trials that lead to it."""

from collections.abc import Mapping, Sequence
from typing import Any

from planish.backends.device import Device
from planish.ir.dims import Symbol
from planish.ir.dumps import dump, dumping
from planish.ir.graph import Graph, Node
from planish.ir.text import format_program
from planish.ir.variants import Variant
from planish.lowering import lower
from planish.runtime.executable import Executable
from planish.runtime.runnable import Runnable
from planish.runtime.runner import Runner
from planish.tuning.settling import settle


class Workshop:
    def __init__(
        self, device: Device, usual_sizes: Mapping[Symbol, int], feeds: Sequence[Mapping[str, Any]] = ()
    ) -> None:
        self.device, self.usual_sizes, self.feeds = device, usual_sizes, feeds

    def build(self, graph: Graph) -> tuple[Executable, Runner | None]:
        """Tuned. Asking for the same graph again at once costs nothing."""
        executable = self.generate(graph, {})
        return executable, self.device.start(executable) if self.device.runs_here else None

    def trial(self, graph: Graph, tuned: bool = False) -> Runnable:
        """Something to `run` feeds on."""
        if tuned:
            return Runnable(*self.build(graph))
        executable = self.generate(graph, {})
        return Runnable(executable, self.device.start(executable))

    def sizes(self, graph: Graph) -> dict[Symbol, int]:
        """A usual value for every symbol of the graph, those that depend on data too."""
        raise NotImplementedError

    def race(self, graphs: Sequence[Graph]) -> list[float] | None:
        """The seconds that each of some small graphs of fixed sizes takes, with cold weights and on made-up inputs.

        The figures come from the timing cache if they are there. None if nothing may be timed.
        """
        raise NotImplementedError

    def generate(self, graph: Graph, variants: Mapping[Node, Variant]) -> Executable:
        graph, variants = settle(graph, variants)
        program = lower(graph, self.device, self.usual_sizes, variants)
        if dumping():
            dump("program.txt", format_program(program))
        return self.device.generate(graph, program)
