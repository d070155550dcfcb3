"""The order of each value's axes in memory. The graph keeps the model's own axes whatever is chosen here."""

from planish.ir import dims
from planish.ir.graph import Graph, Node, Value
from planish.lowering.fusion import POINTWISE
from planish.ops import Concat, Conv, Gather, Pool, Reduce, Slice, Softmax

# With fewer channels than this, a resize fills its vectors better along a row of pixels.
_FEW_CHANNELS = 16


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def channels_last_values(graph: Graph) -> set[Value]:
    """What a convolution or pool makes or reads, and whatever lies between without moving axes."""
    made: set[Value] = set()
    for node in graph.nodes:
        inherits = not made.isdisjoint(_same_axes(node))
        if inherits and isinstance(node.op, Gather):
            inherits = not dims.provably(_FEW_CHANNELS - 1 - node.output.shape[1])
        if inherits or isinstance(node.op, Conv | Pool):
            made.add(node.output)
    wanted: set[Value] = set()
    for node in reversed(graph.nodes):
        if isinstance(node.op, Conv | Pool):
            wanted.add(node.inputs[0])
        elif not wanted.isdisjoint(node.outputs):
            wanted.update(_same_axes(node))
    return made | wanted


def _same_axes(node: Node) -> list[Value]:
    if not isinstance(node.op, (*POINTWISE, Slice, Concat, Gather, Reduce, Softmax)):
        return []
    operands = node.inputs[:1] if isinstance(node.op, Gather) else node.inputs
    return [value for value in operands if value.rank == node.output.rank]
