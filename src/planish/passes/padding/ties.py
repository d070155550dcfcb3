"""Giving the token inputs the mask's two sizes, where an exporter named them differently or not at all."""

from planish import ops
from planish.errors import ModelError
from planish.ir import dims
from planish.ir.dims import Dim, Symbol
from planish.ir.graph import Graph, Node, Value
from planish.ir.rewrite import rebuild
from planish.ops.build import GraphBuilder


def tie_to_mask(graph: Graph, mask: Value) -> Graph | None:
    """The graph for inputs of one batch size and length, or None if there is nothing to tie.

    Only a length along which the mask is applied is tied. That leaves out the queries of a decoder, and a mask that
    also spans a cache prevents any tie.
    """
    lengths = _masked_lengths(graph, mask)
    inputs = [mask, *(x for x in graph.inputs if x.rank > 1 and dims.as_atom(x.shape[1]) in lengths)]
    rows, tokens = ([x.shape[axis] for x in inputs] for axis in range(2))
    if not lengths <= dims.symbols(*rows, *tokens):
        return None
    if not dims.symbols(*rows).isdisjoint(dims.symbols(*tokens)):
        return None
    names = _one_name(rows) | _one_name(tokens)
    try:
        return rebuild(graph, GraphBuilder(), sizes=names) if names else None
    except ModelError:  # the model needs these sizes to differ
        return None


def _masked_lengths(graph: Graph, mask: Value) -> frozenset[Symbol]:
    """The symbols of the inputs in those axes over which the mask, or what is made from it, is first combined."""
    masked, sizes = {mask}, []
    for node in graph.nodes:
        if not masked.isdisjoint(node.inputs):
            if combined := _combined_sizes(node):
                sizes += combined
            else:
                masked.update(node.outputs)
    return dims.symbols(*sizes) & graph.input_symbols


def _combined_sizes(node: Node) -> list[Dim]:
    match node.op:
        case ops.Attention():
            return [node.inputs[1].shape[1]]
        case ops.MatMul():
            return [node.inputs[0].shape[-1], node.inputs[1].shape[-2]]
        case ops.Softmax(axis):
            return [node.output.shape[axis]]
        case ops.Reduce(_, axes):
            return [node.inputs[0].shape[axis] for axis in axes]
    return []


def _one_name(sizes: list[Dim]) -> dict[Symbol, Dim]:
    """Map all symbols to the first size whose range lies within those of the others, so that no limit is lost."""
    lows, highs = zip(*map(dims.bounds, sizes))
    chosen = next((size for size in sizes if dims.bounds(size) == (max(lows), min(highs))), None)
    return {} if chosen is None else {symbol: chosen for symbol in dims.symbols(*sizes) if symbol.dim != chosen}
