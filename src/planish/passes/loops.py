"""A loop that multiplies each slice of a tensor by the same weights takes slices of one product instead."""

from planish.ir import dims
from planish.ir.graph import Graph, Node, Value
from planish.ops import Constant, MatMul, Reshape, Slice, While
from planish.ops.build import matmul, replace_nodes, reshape
from planish.ops.counted import Counted, counted

# A model may loop in order to save memory, so the product is at most so many times as large as the tensor.
_MOST_GROWTH = 8


def hoist_products(graph: Graph) -> Graph:
    chosen = []
    for node in graph.walk():
        if loop := counted(node):
            outer = set(node.regions[0].captures())
            chosen += [each for each in node.regions[0].nodes if _is_hoistable(each, loop, outer)]
    hoisted: set[Node | None] = set()

    def of_all_rounds(node: Node, inputs: tuple[Value, ...]) -> list[Value] | None:
        if not isinstance(cut := (piece := _unshaped(inputs[0])).op, Slice):
            return None
        whole = matmul(piece.operands[0], inputs[1])
        hoisted.update((inputs[1].node, whole.node))
        return [reshape(cut(whole), node.output.shape)]

    graph = replace_nodes(graph, chosen, of_all_rounds)
    # The products are now within their loops, of whose values they read only the weights.
    for each in [graph, *graph.regions()] if chosen else ():
        each.nodes = [x for node in each.nodes for x in (*_taken_from(node, hoisted), node)]
    return graph


def _taken_from(node: Node, hoisted: set[Node | None]) -> list[Node]:
    """Take those of the nodes out of a loop that read none of its own values."""
    if not isinstance(node.op, While):
        return []
    body, taken, kept = node.op.body, list[Node](), list[Node]()
    own = set(body.inputs)
    for each in body.nodes:
        leaves = each in hoisted and own.isdisjoint(each.inputs)
        (taken if leaves else kept).append(each)
        own.update(() if leaves else each.outputs)
    body.nodes = kept
    hoisted.difference_update(taken)
    return taken


def _unshaped(x: Value) -> Value:
    return x.operands[0] if isinstance(x.op, Reshape) and x.operands[0].shape[-1:] == x.shape[-1:] else x


def _is_hoistable(node: Node, loop: Counted, outer: set[Value]) -> bool:
    """Whether it is a product by weights of an outer tensor's slices, each of which has its round."""
    if node.op != MatMul() or not isinstance((weights := node.inputs[1]).op, Constant) or weights.rank != 2:
        return False
    if not isinstance(cut := (piece := _unshaped(node.inputs[0])).op, Slice) or (x := piece.operands[0]) not in outer:
        return False
    (depth, columns), round = weights.shape, loop.round.dim
    walks = cut.size == 1 and cut.start in (round, loop.rounds - 1 - round) and x.shape[cut.axis] == loop.rounds
    return walks and cut.axis < x.rank - 1 and x.shape[-1] == depth and dims.provably(_MOST_GROWTH * depth - columns)
