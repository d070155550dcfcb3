"""An engine's code for one target, generated again for an object, and refusing what C cannot run."""

from collections.abc import Sequence
from dataclasses import dataclass

from planish import building, pipeline
from planish.backends.cpu.device import CpuDevice
from planish.backends.cpu.entry import Entry
from planish.backends.cpu.language import Library
from planish.backends.cpu.targets import Target
from planish.cache.store import Cache
from planish.codegen import lower_build
from planish.errors import UnsupportedError
from planish.export.contract import MAX_RANK, TYPE_NUMBERS
from planish.interface.feeds import Inputs
from planish.interface.text import port_text
from planish.ir.interface import Interface, with_role
from planish.ir.program import Step
from planish.ir.weights import Weight
from planish.options import thread_count
from planish.serialization.engine_file import EngineFile


@dataclass(frozen=True)
class TargetCode:
    """The library exports `run`, `describe` and maybe a trial of its tiles, as an engine's image does."""

    library: Library
    entry: Entry
    interface: Interface
    inputs: Inputs  # the graph's tensors, of which callers may see only some
    outputs: Inputs
    weights: tuple[Weight, ...]

    @property
    def exports(self) -> list[str]:
        return [body.name for body in self.library.module.bodies if body.is_exported]

    def symbol(self, export: str) -> str:
        """Name an export as the rest of the object calls it."""
        return f"{export}.{self.library.target.name}"


def code_for(file: EngineFile, stored: str | None, target: Target, cache: Cache | None) -> TargetCode:
    """Generate a target's code from the graph that a file has for the `stored` one."""
    build = building.resumed(file.graph(stored), file.options, CpuDevice(target, thread_count(None)), cache)
    graph, lowered = lower_build(pipeline.run(build, start="tune", stop_after="tune"))
    _refuse_host_steps(lowered.program.steps)
    _refuse_ports(graph.interface)
    inputs = tuple(zip(graph.input_names, (value.type for value in graph.inputs)))
    outputs = tuple(zip(graph.output_names, (value.type for value in graph.outputs)))
    return TargetCode(
        library := Library(target), Entry(library, lowered), graph.interface, inputs, outputs, lowered.weights
    )


def _refuse_host_steps(steps: Sequence[Step]) -> None:
    if listed := [
        f"{step.name} (at {', '.join(map(repr, step.nodes)) or 'no node'})" for step in steps if step.where == "host"
    ]:
        raise UnsupportedError(
            f"this engine cannot be exported, since these steps run in Python: {'; '.join(listed)}.",
            hint="Take them out of the model and do their work in the program, or write them as native plugins.",
        )


def _refuse_ports(interface: Interface) -> None:
    if state := [repr(port.name) for port in with_role(interface.input_ports, "state")]:
        raise UnsupportedError(
            f"this engine cannot be exported, since it keeps state from run to run: {', '.join(state)}.",
            hint="Have the model take that as an input, and give its next value as an output.",
        )
    if listed := [
        f"{side} {port.name!r} ({port_text(port)})"
        for side, ports in {"input": interface.inputs, "output": interface.outputs}.items()
        for port in ports
        if not port.is_tensor or port.dtype not in TYPE_NUMBERS or len(port.shape) > MAX_RANK
    ]:
        raise UnsupportedError(
            f"this engine cannot be exported, since a planish_tensor cannot hold {' or '.join(listed)}.",
            hint=f"It holds numbers of a byte or more, on up to {MAX_RANK} axes.",
        )
