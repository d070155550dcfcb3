"""Buckets of relative positions are worked out once for each distance.

Packed attention computes its bias as it goes, so it would else take a logarithm for each score of each head and layer.
"""

from dataclasses import replace
from functools import cache

from planish import ops
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Graph, Node, Value
from planish.ir.types import I64
from planish.ops.build import apply, broadcast, gather, iota, move_axis, replace_nodes, reshape, transpose
from planish.passes.broadcasts import unbroadcast
from planish.passes.padding.axes import counts

_LEAST_STEPS = 8  # fewer cost less than a lookup
_MOST_STEPS = 100


def tabulate_distances(graph: Graph) -> Graph:
    gathers = (node for node in graph.nodes if isinstance(node.op, ops.Gather))
    costly = (node for node in gathers if any(_distance_behind(unbroadcast(x)) for x in node.inputs[1:]))
    return replace_nodes(graph, costly, _look_up)


def _look_up(node: Node, inputs: tuple[Value, ...]) -> list[Value]:
    assert isinstance(node.op, ops.Gather)
    table, *indices = inputs
    for i, index in enumerate(indices):
        if found := _tabulated(unbroadcast(index)):
            by_distance, places = found
            if len(indices) == 1 and node.op.axis == 0 and isinstance(table.op, ops.Constant):
                # The biases themselves, with the distances side by side as a row of keys meets them.
                biases = replace(node.op, axis=table.rank - 1)(move_axis(table, 0, -1), by_distance)
                picked = gather(reshape(biases, (1, *biases.shape)), -1, places, clamps=True)
                order = (0, *range(table.rank, picked.rank), *range(1, table.rank))
                return [
                    broadcast(reshape(transpose(picked, order), (*places.shape, *table.shape[1:])), node.output.shape)
                ]
            indices[i] = broadcast(gather(by_distance, 0, places, clamps=True), index.shape)
    return [node.op(table, *indices)]


def _tabulated(x: Value) -> tuple[Value, Value] | None:
    """A value for each distance, and each element's place in that, which grows with the key."""
    if not (found := _distance_behind(x)):
        return None
    distance, length = found
    last, from_key = length - 1, distance.operands[0].shape[:1] != distance.shape[:1]
    counted = iota(dims.maximum(2 * length - 1, 0))

    @cache
    def table(y: Value) -> Value:
        if y is distance:
            return counted - last if from_key else apply("sub", last, counted)
        if y.type.size == 1:
            return reshape(y, ())
        assert y.op
        return table(y.operands[0]) if isinstance(y.op, ops.Reshape) else y.op(*map(table, y.operands))

    return table(x), reshape(distance + last if from_key else apply("sub", last, distance), x.shape)


def _distance_behind(x: Value) -> tuple[Value, Dim] | None:
    """The difference of two positions that a value is a costly function of, and the number of positions."""
    steps: set[Value] = set()
    ends, pending = set(), [x]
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
    """How far a value counts, if it is 0, 1, 2 and so on, packed or not. The padded model meets all their distances."""
    while isinstance(x.op, ops.Reshape) or (isinstance(x.op, ops.Gather) and x.op.clamps):
        x = x.operands[0]
    return counts(x)
