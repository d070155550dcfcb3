"""Which values are never stored, because their one reader computes them on the way."""

from collections.abc import Hashable

from planish.ir.dims import Dim
from planish.ir.graph import Graph, Node, Value
from planish.ops import Bitcast, Cast, Concat, Elementwise, Gather, PackedAttention, Reduce, Reshape, Slice, Transpose

POINTWISE = (Elementwise, Cast, Bitcast)


def fused_values(graph: Graph) -> set[Value]:
    """A value is fused if all of its readers end up in one loop, and that loop meets each element once."""
    users = graph.users()
    fused: set[Value] = set()
    loop_of: dict[Value, Hashable] = {}

    square_masks: dict[Value, Dim] = {}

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
            if (side := _square_side(value, users[value], square_masks)) is not None:
                square_masks[value] = side
                fused.add(value)
            elif len(loops) == 1 and None not in loops:
                fused.add(value)
                loop_of[value] = loops.pop()
    return fused


def _square_side(value: Value, users: list[Node | None], squares: dict[Value, Dim]) -> Dim | None:
    """The number of tokens, if the value has an element for each pair of them and only packed attention reads it.

    That reads only a thin band of its masks, so each layer computes the band and none stores the whole.
    """

    def side_for(user: Node | None) -> Dim | None:
        if user is not None and isinstance(user.op, PackedAttention):
            return user.inputs[0].shape[1] if value in user.inputs[3:5] else None
        return squares.get(user.outputs[0]) if user is not None and user.outputs else None

    sides = set(map(side_for, users))
    side = sides.pop() if len(sides) == 1 else None
    return side if side is not None and value.shape.count(side) == 2 else None
