"""Buckets of relative positions are worked out once for each distance.

Packed attention computes its bias as it goes, so it would else take a logarithm for each score of each head and layer.
"""

from functools import cache

from planish import ops
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Graph, Node, Value
from planish.ir.types import I64
from planish.ops.build import broadcast, gather, iota, replace_nodes, reshape
from planish.passes.broadcasts import unbroadcast

_LEAST_STEPS = 8  # fewer cost less than a lookup
_MOST_STEPS = 100


def tabulate_distances(graph: Graph) -> Graph:
    def visit(node: Node, inputs: tuple[Value, ...]) -> list[Value] | None:
        assert isinstance(node.op, ops.Gather)
        (table, *indices), axis = inputs, node.op.axis
        found = [_tabulated(unbroadcast(index)) for index in indices]
        if len(indices) == 1 and found[0] and isinstance(table.op, ops.Constant):
            by_distance, places = found[0]
            return [gather(node.op(table, by_distance), axis, broadcast(places, indices[0].shape), clamps=True)]
        pairs = zip(indices, found)
        return [node.op(table, *(broadcast(gather(own[0], 0, own[1], clamps=True), x.shape) if own else x for x, own in pairs))]

    gathers = (node for node in graph.nodes if isinstance(node.op, ops.Gather))
    return replace_nodes(graph, (node for node in gathers if any(_distance_behind(unbroadcast(x)) for x in node.inputs[1:])), visit)


def _tabulated(x: Value) -> tuple[Value, Value] | None:
    """A value for each distance, and each element's place in that."""
    if not (found := _distance_behind(x)):
        return None
    distance, length = found

    @cache
    def table(y: Value) -> Value:
        if y is distance:
            return iota(dims.maximum(2 * length - 1, 0)) - (length - 1)
        if y.type.size == 1:
            return reshape(y, ())
        assert y.op
        return table(y.operands[0]) if isinstance(y.op, ops.Reshape) else y.op(*map(table, y.operands))

    return table(x), reshape(distance + (length - 1), x.shape)


def _distance_behind(x: Value) -> tuple[Value, Dim] | None:
    """The difference of two positions that a value is a costly function of, and the number of positions."""
    steps, ends, pending = set(), set(), [x]
    while pending and len(steps) < _MOST_STEPS:
        y = pending.pop()
        if y in steps or y.type.size == 1:
            continue
        if isinstance(y.op, ops.Pointwise | ops.Reshape) and all(z.type.size in (1, x.type.size) for z in y.operands):
            steps.add(y)
            pending += y.operands
        else:
            ends.add(y)
    if pending or len(ends) != 1 or sum(isinstance(y.op, ops.Pointwise) for y in steps) < _LEAST_STEPS:
        return None
    (distance,) = ends
    if distance.op != ops.Elementwise("sub") or distance.dtype != I64 or distance.type.size != x.type.size:
        return None
    first, second = map(_positions, distance.operands)
    return (distance, first) if first is not None and first == second else None


def _positions(x: Value) -> Dim | None:
    """How far a value counts, if it only picks from 0, 1, 2 and so on."""
    while isinstance(x.op, ops.View | ops.Gather):
        x = x.operands[0]
    return x.op.size if isinstance(x.op, ops.Iota) else None
