"""Which values are never stored, because their one reader computes them on the way."""

from collections.abc import Hashable

from planish.ir.graph import Graph, Node, Value
from planish.ops import Bitcast, Cast, Concat, Elementwise, Gather, PackedAttention, Reduce, Reshape, Slice, Transpose

POINTWISE = (Elementwise, Cast, Bitcast)


def fused_values(graph: Graph) -> set[Value]:
    """A value is fused if all of its readers end up in one loop, and that loop meets each element once."""
    users = graph.users()
    fused: set[Value] = set()
    loop_of: dict[Value, Hashable] = {}

    square_masks: set[Value] = set()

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
            if _is_square_mask(value, users[value], square_masks):
                square_masks.add(value)
                fused.add(value)
            elif len(loops) == 1 and None not in loops:
                fused.add(value)
                loop_of[value] = loops.pop()
    return fused


def _is_square_mask(value: Value, users: list[Node | None], found: set[Value]) -> bool:
    """Packed attention reads only a thin band of its masks, so each layer computes that and none stores the whole."""

    def reads_as_mask(user: Node | None) -> bool:
        if user is not None and isinstance(user.op, PackedAttention):
            return value in user.inputs[3:5] and value.shape.count(user.inputs[0].shape[1]) == 2
        return user is not None and not found.isdisjoint(user.outputs) and value.shape[-2:] == user.output.shape[-2:]

    return bool(users) and all(map(reads_as_mask, users))
