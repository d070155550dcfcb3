"""The order of each value's axes in memory. The graph keeps the model's own axes whatever is chosen here."""

from planish.ir import dims
from planish.ir.graph import Graph, Node, Value
from planish.ir.tensors import inverse
from planish.ops import Gather, Reshape, Transpose, Windowed
from planish.ops.variants import Configured

# With fewer channels than this, a resize fills its vectors better along a row of pixels.
_FEW_CHANNELS = 16


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def has_many_channels(shape: dims.Shape) -> bool:
    return not dims.provably(_FEW_CHANNELS - 1 - shape[1])


def channels_last_values(graph: Graph) -> set[Value]:
    """Find the values to store with their channels last: those of windows and plugins, and what lies between them."""
    made: set[Value] = set()
    for node in graph.nodes:
        inherits = not made.isdisjoint(same_axes(node))
        if inherits and isinstance(node.op, Gather):
            inherits = has_many_channels(node.output.shape)
        if inherits or isinstance(node.op, Windowed) or _comes_from_plugin(node):
            made.add(node.output)
    wanted: set[Value] = set()
    for node in reversed(graph.nodes):
        if isinstance(node.op, Windowed):
            wanted.add(node.inputs[0])
        elif isinstance(node.op, Configured):
            wanted.update(x.operands[0] for x in node.inputs if x.op == Transpose(channels_last(x.rank)))
        elif not wanted.isdisjoint(node.outputs):
            wanted.update(node.inputs if keeps_channels(node) else same_axes(node))
    return made | wanted


def keeps_channels(node: Node) -> bool:
    """Whether it is a reshape that only merges pixels, as where a transposed convolution interleaves its phases."""
    if not isinstance(node.op, Reshape):
        return False
    (x,), y = node.inputs, node.output
    return x.rank > y.rank > 2 and x.shape[:2] == y.shape[:2]


def _comes_from_plugin(node: Node) -> bool:
    """Whether it gives the model's own axes back to what a plugin has made with its channels last."""
    if not isinstance(node.op, Transpose) or not isinstance(node.inputs[0].op, Configured):
        return False
    return tuple(inverse(node.op.order)) == channels_last(node.output.rank)


def same_axes(node: Node) -> list[Value]:
    """The operands whose axes are those of the result, so that the node passes their layout on."""
    if isinstance(node.op, Gather):  # as in a resize, an indexed axis gives way to the one of its index
        return [table for table in node.inputs[:1] if table.rank == node.output.rank]
    links = node.axis_map.operands if node.axis_map else ()
    return [x for x, own in zip(node.inputs, links) if own == tuple(range(node.output.rank))]
