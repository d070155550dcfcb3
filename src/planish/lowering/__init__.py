"""From a graph to a program: fusion, views, layouts and buffers."""

from collections.abc import Mapping

from planish.ir.dims import Symbol
from planish.ir.graph import Graph
from planish.ir.program import Program
from planish.lowering.candidates import Choose, Kernels
from planish.lowering.epilogues import fuse_epilogues
from planish.lowering.schedule import schedule
from planish.lowering.slots import assign_slots


def lower(graph: Graph, backend: Kernels, usual_sizes: Mapping[Symbol, int], choose: Choose) -> Program:
    program = schedule(graph, backend, choose)
    fuse_epilogues(program, backend)
    assign_slots(program, usual_sizes)
    return program
