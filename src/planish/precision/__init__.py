"""Choosing the precision of each layer, and measuring what that costs in accuracy."""

from collections.abc import Sequence

from planish.errors import UnsupportedError
from planish.ir.graph import Graph
from planish.workshop import Workshop


def choose_precision(
    graph: Graph, workshop: Workshop, precision: str, tolerance: float | None, keep_f32: Sequence[str]
) -> Graph:
    """The graph to build and to save, with its `accuracy` filled in if that was measured."""
    if precision != "f32":
        raise UnsupportedError(f"precision={precision!r} is not supported.")
    return graph
