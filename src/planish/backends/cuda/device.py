"""The NVIDIA back end: kernels written as Triton text, with memory, streams and libraries from PyTorch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import planish.backends.cuda.kernels  # noqa: F401
from planish.backends.cuda.kernels.loop import Loop
from planish.backends.cuda.kernels.registry import CHOOSERS, Tactic
from planish.backends.cuda.kernels.scatter import OrderedLoop
from planish.backends.cuda.planning import Planner
from planish.backends.cuda.runtime.machine import Machine
from planish.backends.steps import executable_of
from planish.ir import dims
from planish.ir.dims import Symbol
from planish.ir.dumps import dump, dumping
from planish.ir.graph import Graph, Node
from planish.ir.program import Program
from planish.ir.types import HALVES, I8
from planish.ir.variants import Variant
from planish.lowering.backend import Choice, Whole
from planish.ops.products import FastProducts
from planish.runtime.executable import Executable
from planish.runtime.runner import Runner
from planish.system import Processor
from planish.tuning.combinations import AutoTuneCombination

# A quick build tries so many tactics beside the rule's own. Each costs a compilation.
_PROMISING = 2


@dataclass(frozen=True)
class CudaDevice:
    capability: int  # 90 for sm_90
    machine: Machine | None  # None if there is no such GPU here

    kind = "cuda"
    loop = Loop()
    ordered_loop = OrderedLoop()

    @property
    def runs_here(self) -> bool:
        return self.machine is not None

    @property
    def identity(self) -> str:
        return self.machine.identity if self.machine else ""

    @property
    def products(self) -> FastProducts:
        return FastProducts(halves=HALVES, byte_rows=I8)

    def offers(self, node: Node, sizes: Mapping[Symbol, int], tf32: bool = False) -> Sequence[AutoTuneCombination]:
        if type(node.op) not in CHOOSERS:
            return ()
        left_out = {0} if tf32 else {0, Tactic.TF32}
        # A capture holds a library's exact sizes, and those that come from data, such as a token count, seldom recur.
        if any("#" in symbol.name for x in node.inputs for symbol in dims.symbols(*x.shape)):
            left_out.add(Tactic.LIBRARY)
        tactics = [tactic for tactic in CHOOSERS[type(node.op)](node.op, node) if tactic not in left_out]
        further = [AutoTuneCombination(tactics=some) for some in (tactics[:_PROMISING], tactics[_PROMISING:]) if some]
        return [AutoTuneCombination(), *further] if further else ()

    def choose(self, node: Node, variant: Variant | None) -> Choice | Whole:
        tactics = CHOOSERS[type(node.op)](node.op, node)
        # A tactic may have been timed at fixed sizes, and not be proved to serve all others.
        return tactics.get(variant.tactic if variant else 0, tactics[0])

    def generate(self, graph: Graph, program: Program) -> Executable:
        planner, target = Planner(program), f"sm_{self.capability}"
        if dumping():
            dump("kernels.py", "\n\n".join(source.text for source in planner.plan.sources))
        processor, code = Processor("cuda", (target,)), planner.plan.to_bytes()
        checks, faults = list(planner.checks), list(planner.index_faults)
        return executable_of(graph, program, target, processor, code, checks, faults, planner.host_calls)

    def start(self, executable: Executable) -> Runner:
        from planish.backends.cuda.runtime.runner import GpuRunner  # building for a GPU elsewhere needs no PyTorch

        assert self.machine
        return GpuRunner(executable, self.machine)
