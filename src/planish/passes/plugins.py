"""Which of their variants plugins may use."""

from planish.ir.graph import Graph


def restrict_plugins(graph: Graph, precision: str, device: str) -> Graph:
    return graph
