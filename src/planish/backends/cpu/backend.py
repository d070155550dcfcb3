"""Generating a CPU's code."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache

import planish.backends.cpu.kernels  # noqa: F401
from planish.backends.cpu.entry import Entry
from planish.backends.cpu.kernels.dot_instructions import fast_products
from planish.backends.cpu.kernels.loop import Loop, OrderedLoop
from planish.backends.cpu.kernels.registry import CANDIDATES, Setting
from planish.backends.cpu.language import Library
from planish.backends.cpu.machine_code import object_code
from planish.backends.cpu.pool import emit_pool
from planish.backends.cpu.roofline import emit_roofline
from planish.backends.cpu.runtime.frame import FrameLayout
from planish.backends.cpu.runtime.roofline import Roofline
from planish.backends.cpu.targets import TARGETS, Target, find_target
from planish.backends.steps import executable_of
from planish.ir.dims import Symbol
from planish.ir.graph import Graph, Node
from planish.ir.program import Program
from planish.lowering.candidates import Candidate
from planish.ops.products import FastProducts
from planish.runtime.executable import Executable
from planish.system import Processor, this_processor


@dataclass(frozen=True)
class CpuBackend:
    target: Target

    loop = Loop()
    ordered_loop = OrderedLoop()
    has_exact_tactics = True

    @property
    def products(self) -> FastProducts:
        return fast_products(self.target)

    def candidates(self, node: Node, usual_sizes: Mapping[Symbol, int]) -> Iterator[Candidate]:
        if lister := CANDIDATES.get(type(node.op)):
            yield from lister(node.op, node, Setting(self.target, usual_sizes))

    def generate(self, graph: Graph, program: Program) -> Executable:
        library = Library(self.target)
        entry = Entry(library, program, FrameLayout.of(graph, program))
        target, code = self.target, object_code(library, "engine")
        executable = executable_of(
            graph, program, target.name, target.processor, code, entry.checks, entry.faults, entry.host_calls
        )
        return replace(executable, pool_code=_pool_code(target.processor.architecture))


@cache
def _pool_code(architecture: str) -> bytes:
    """It serves every engine of a process, so it asks nothing of the processor."""
    library = Library(next(target for target in TARGETS.values() if target.processor == Processor(architecture, ())))
    emit_pool(library)
    return object_code(library, "pool")


@cache
def roofline() -> Roofline:
    library = Library(replace(find_target(None), processor=this_processor()))
    emit_roofline(library)
    return Roofline(object_code(library, "roofline"))
