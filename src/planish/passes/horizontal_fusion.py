"""Horizontal fusion: products of one operand, such as queries, keys and values, become slices of one product."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from planish.ir.graph import Graph, Node, Value, builder
from planish.ir.types import Array
from planish.ops import Attention, Elementwise, MatMul, Reshape, Slice, Transpose
from planish.ops.build import matmul, replace_nodes, sliced
from planish.ops.folding import array_of, constant


@dataclass(frozen=True, eq=False)
class _Projection:
    nodes: tuple[Node, ...]  # the product, then the addition of its bias
    weights: Array
    bias: Array | None


def fuse_horizontally(graph: Graph) -> Graph:
    families = {family[0].nodes[0]: family for region in [graph, *graph.regions()] for family in _families(region)}
    slices: dict[Node, Value] = {}

    def visit(node: Node, inputs: tuple[Value, ...]) -> list[Value]:
        if node in families:
            slices.update(_merge(inputs[0], families[node]))
        return [slices[node]]

    nodes = (node for family in families.values() for member in family for node in member.nodes)
    return replace_nodes(graph, nodes, visit)


def _families(graph: Graph) -> Iterator[list[_Projection]]:
    users = graph.users()
    families: dict[tuple[Value, int, int], list[_Projection]] = {}
    # Every layer of a decoder projects the encoder's output. Merged, all those results would be held at once.
    layer = 0
    for node in graph.nodes:
        layer += isinstance(node.op, Attention)
        if projection := _projection(node, users):
            families.setdefault((node.inputs[0], len(projection.weights), layer), []).append(projection)
    return (family for family in families.values() if len(family) > 1)


def _projection(node: Node, users: dict[Value, list[Node | None]]) -> _Projection | None:
    if node.op != MatMul():
        return None
    weights = array_of(node.inputs[1])
    if weights is None or weights.ndim != 2 or len(users[node.inputs[1]]) > 1:
        return None
    projection = _Projection((node,), weights, None)
    match users[node.output]:
        case [Node(Elementwise("add")) as addition] if addition.output.type == node.output.type:
            bias = next((array for x in addition.inputs if (array := array_of(x)) is not None), None)
            if bias is not None and bias.shape[-1:] == (bias.size,) == weights.shape[1:]:
                projection = _Projection((node, addition), weights, bias.ravel())
    # Arithmetic would lose its place in the product's epilogue, and an output or a concatenation would need a copy.
    after = users[projection.nodes[-1].output]
    reads_in_place = Reshape | Transpose | Slice | MatMul | Attention
    return projection if all(user and isinstance(user.op, reads_in_place) for user in after) else None


def _merge(x: Value, family: list[_Projection]) -> Iterator[tuple[Node, Value]]:
    """Build one product, and yield its slice for each node: a product's too, whose only reader is replaced as well."""
    widths = [member.weights.shape[1] for member in family]
    with builder().standing_for(*(source for member in family for node in member.nodes for source in node.sources)):
        merged = matmul(x, constant(np.concatenate([member.weights for member in family], axis=1)))
        if any(member.bias is not None for member in family):
            biases = [np.zeros(n, x.dtype) if member.bias is None else member.bias for member, n in zip(family, widths)]
            merged += constant(np.concatenate(biases))
    for i, member in enumerate(family):
        with builder().standing_for(*(source for node in member.nodes for source in node.sources)):
            part = sliced(merged, -1, sum(widths[:i]), widths[i])
        yield from ((node, part) for node in member.nodes)
