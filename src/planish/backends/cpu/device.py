"""The CPU back end: kernels written in Python, compiled by LLVM."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import planish.backends.cpu.kernels  # noqa: F401
from planish.backends.cpu.entry import Entry
from planish.backends.cpu.kernels.dot_instructions import fast_products
from planish.backends.cpu.kernels.loop import Loop, OrderedLoop
from planish.backends.cpu.kernels.registry import CHOOSERS, OFFERS
from planish.backends.cpu.language import Library
from planish.backends.cpu.machine_code import object_code
from planish.backends.cpu.pool import emit_pool
from planish.backends.cpu.roofline import emit_roofline
from planish.backends.cpu.runtime.driver import Driver
from planish.backends.cpu.runtime.frame import FrameLayout
from planish.backends.cpu.runtime.pool import shared_pool
from planish.backends.cpu.runtime.roofline import Roofline
from planish.backends.cpu.targets import TARGETS, Target, find_target
from planish.backends.steps import executable_of
from planish.ir.dims import Symbol
from planish.ir.graph import Graph, Node
from planish.ir.program import Program
from planish.ir.variants import Variant
from planish.lowering.backend import Choice, Whole
from planish.ops.products import FastProducts
from planish.runtime.executable import Executable
from planish.runtime.weights import pack_weights
from planish.system import Processor, processor_name, this_processor
from planish.tuning.combinations import AutoTuneCombination


@dataclass(frozen=True)
class CpuDevice:
    target: Target
    threads: int

    kind = "cpu"
    loop = Loop()
    ordered_loop = OrderedLoop()

    @property
    def runs_here(self) -> bool:
        return this_processor().runs(self.target.processor)

    @property
    def identity(self) -> str:
        return f"{processor_name()} as {self.target.name} on {self.threads} threads" if self.runs_here else ""

    @property
    def products(self) -> FastProducts:
        return fast_products(self.target)

    def offers(self, node: Node, sizes: Mapping[Symbol, int], tf32: bool = False) -> Sequence[AutoTuneCombination]:
        kind = type(node.op)
        return OFFERS[kind](node.op, node, self.target, sizes) if kind in OFFERS else ()

    def choose(self, node: Node, variant: Variant | None) -> Choice | Whole:
        kind = type(node.op)
        return CHOOSERS[kind](node.op, node, self.target, *([variant] if kind in OFFERS else []))

    def start(self, executable: Executable) -> Driver:
        weights = pack_weights(executable.weights, self.threads)
        return Driver(executable, weights, shared_pool(executable.pool_code), self.threads, limits)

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
def limits() -> Roofline:
    library = Library(replace(find_target(None), processor=this_processor()))
    emit_roofline(library)
    return Roofline(object_code(library, "limits"))
