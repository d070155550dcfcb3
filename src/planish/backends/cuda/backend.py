"""Generating a GPU's code."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import planish.backends.cuda.kernels  # noqa: F401
from planish.backends.cuda.kernels.loop import Loop
from planish.backends.cuda.kernels.registry import CANDIDATES, Tactic
from planish.backends.cuda.kernels.scatter import OrderedLoop
from planish.backends.cuda.planning import Planner
from planish.backends.steps import executable_of
from planish.ir import dims
from planish.ir.dims import Symbol
from planish.ir.dumps import dump, dumping
from planish.ir.graph import Graph, Node
from planish.ir.program import Program
from planish.ir.types import HALVES, I8
from planish.lowering.candidates import Candidate
from planish.ops.products import FastProducts
from planish.runtime.executable import Executable
from planish.system import Processor

# A quick build tries so many tactics beside the rule's own. Each costs a compilation.
_PROMISING = 2


@dataclass(frozen=True)
class CudaBackend:
    capability: int

    loop = Loop()
    ordered_loop = OrderedLoop()
    products = FastProducts(halves=HALVES, byte_rows=I8)
    has_exact_tactics = False

    def candidates(self, node: Node, usual_sizes: Mapping[Symbol, int]) -> Iterator[Candidate]:
        listed = CANDIDATES[type(node.op)](node.op, node) if type(node.op) in CANDIDATES else []
        # A capture holds a library's exact sizes, and those that come from data, such as a token count, seldom recur.
        if any(symbol.origin == "data" for x in node.inputs for symbol in dims.symbols(*x.shape)):
            listed = [each for each in listed if each.tactic != Tactic.LIBRARY]
        promising = [each for each in listed if not each.is_lossy][: 1 + _PROMISING]
        return (replace(each, is_promising=each.is_lossy or each in promising) for each in listed)

    def generate(self, graph: Graph, program: Program) -> Executable:
        planner, target = Planner(program), f"sm_{self.capability}"
        if dumping():
            dump("kernels.py", "\n\n".join(source.text for source in planner.plan.sources))
        processor, code = Processor("cuda", (target,)), planner.plan.to_bytes()
        checks, faults = list(planner.checks), list(planner.index_faults)
        return executable_of(graph, program, target, processor, code, checks, faults, planner.host_calls)
