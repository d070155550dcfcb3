"""The CPU back end: kernels written in Python, compiled by LLVM."""

from dataclasses import dataclass
from functools import cache

import planish.backends.cpu.kernels  # noqa: F401
from planish.backends.cpu.entry import Entry
from planish.backends.cpu.kernels.loop import Loop, OrderedLoop
from planish.backends.cpu.kernels.registry import CHOOSERS
from planish.backends.cpu.language import Library
from planish.backends.cpu.machine_code import object_code
from planish.backends.cpu.pool import emit_pool
from planish.backends.cpu.targets import Target, find_target
from planish.ir.graph import Graph, Node
from planish.ir.program import CallHost, DrawNumber, Launch, Program, walk
from planish.lowering.backend import Choice
from planish.runtime.executable import Executable, Step
from planish.runtime.frame import FrameLayout


@dataclass(frozen=True)
class CpuBackend:
    target: Target

    loop = Loop()
    ordered_loop = OrderedLoop()

    def choose(self, node: Node) -> Choice:
        return CHOOSERS[type(node.op)](node.op, node, self.target)

    def generate(self, graph: Graph, program: Program) -> Executable:
        library, layout = Library(self.target), FrameLayout.of(graph, program)
        entry = Entry(library, program, layout)
        return Executable(
            target=self.target.name,
            processor=self.target.processor,
            code=object_code(library, "engine"),
            layout=layout,
            inputs=tuple(zip(graph.input_names, (value.type for value in graph.inputs))),
            outputs=tuple(zip(graph.output_names, (value.type for value in graph.outputs))),
            convention=graph.convention,
            weights=tuple(program.weights),
            checks=tuple(entry.checks),
            faults=tuple(entry.faults),
            host_calls=tuple(entry.host_calls),
            draws=any(isinstance(step, DrawNumber) for step in walk(program.body)),
            steps=tuple(_describe(step) for step in walk(program.body) if isinstance(step, Launch | CallHost)),
        )


def _describe(launch: Launch | CallHost) -> Step:
    if isinstance(launch, CallHost):
        return Step(type(launch.op).__name__.lower(), "host", launch.sources, launch.results[0].dtype, "LINEAR", 0)
    result = launch.result
    channels_last = result.rank > 2 and result.strides[1] == 1 != result.shape[1] and result.strides[-1] != 1
    layout = "LINEAR" if not channels_last else "DHWC" if result.rank == 5 else "HWC"
    name = type(launch.kernel).__name__.removesuffix("Kernel").lower()
    return Step(name, "native", launch.sources, result.dtype, layout, tactic=0)


@cache
def pool_code() -> bytes:
    library = Library(find_target(None))
    emit_pool(library)
    return object_code(library, "pool")
