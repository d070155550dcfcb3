"""From a graph to a program: fusion, views, layouts and buffers."""

from collections.abc import Mapping

from planish.ir.dims import Symbol
from planish.ir.graph import Graph, Node
from planish.ir.program import Program
from planish.ir.variants import Variant
from planish.lowering.backend import Backend
from planish.lowering.epilogues import fuse_epilogues
from planish.lowering.schedule import schedule
from planish.lowering.slots import assign_slots


def lower(
    graph: Graph, backend: Backend, usual_sizes: Mapping[Symbol, int], variants: Mapping[Node, Variant]
) -> Program:
    program = schedule(graph, backend, variants)
    fuse_epilogues(program, backend)
    assign_slots(program, usual_sizes)
    return program
