"""Which values are never stored, because their one reader computes them on the way."""

from collections.abc import Hashable

from planish.ir.graph import Graph, Node, Value
from planish.ops import Bitcast, Cast, Concat, Elementwise, Gather, Reduce, Reshape, Slice, Transpose

POINTWISE = (Elementwise, Cast, Bitcast)


def fused_values(graph: Graph) -> set[Value]:
    """A value is fused if all of its readers end up in one loop, and that loop meets each element once."""
    users = graph.users()
    fused: set[Value] = set()
    loop_of: dict[Value, Hashable] = {}

    def loop_reading(value: Value, user: Node | None) -> Hashable:
        """None if the user wants the value in memory."""
        if user is None:
            return graph  # the copy into an output
        match user.op:
            case Concat() | Reduce():
                return user
            case Reshape() | Transpose() | Slice():
                return loop_of[user.output] if user.output in fused else None
            case Gather() if value is user.inputs[0]:
                return loop_of[user.output] if isinstance(value.op, Gather) else None
            case Elementwise() | Cast() | Bitcast() | Gather():
                return loop_of[user.output] if value.type.size == user.output.type.size else None
        return None

    for node in reversed(graph.nodes):
        for value in node.outputs:
            loops = {loop_reading(value, user) for user in users[value]}
            loop_of[value] = value
            if len(loops) == 1 and None not in loops:
                fused.add(value)
                loop_of[value] = loops.pop()
    return fused
