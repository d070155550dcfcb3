"""Whether the cheap work that stays padded would notice padding that is added at the end of a row."""

from planish import ops
from planish.ir import dims
from planish.ir.graph import Graph, Node, Value
from planish.ops.reductions import identity
from planish.passes.padding.attention import LEAST_GAP, PADDED
from planish.passes.padding.axes import Role, no_roles
from planish.passes.padding.plan import PaddingPlan
from planish.passes.padding.ranges import Ranges
from planish.passes.padding.readers import Pooling


def notices_padding(graph: Graph, plan: PaddingPlan) -> bool:
    """Whether a row may give other results in a longer batch. A model of a fixed length has no longer one."""
    length = dims.symbols(plan.tokens.length)
    counted: set[Value] = set()  # made from the padded length
    for node in graph.nodes if length else ():
        if node in plan.padded and _reaches_padding(node, plan):
            return True
        if isinstance(pooling := plan.readers.get(node), Pooling) and not _is_neutral(node, pooling.fill):
            return True
        if isinstance(node.op, ops.ShapeTensor) and not length.isdisjoint(node.op.symbols_read):
            counted.add(node.output)
        # An index into padded tokens needs their number only to find the row.
        addresses = isinstance(node.op, ops.Gather) and all(map(plan.tokens.are_in, (node.inputs[0], node.output)))
        if not counted.isdisjoint(node.inputs[:1] if addresses else node.reads()):
            counted.update(node.outputs)
    return not counted.isdisjoint(graph.outputs)


def _is_neutral(node: Node, fill: float) -> bool:
    """Whether the fill leaves a reduction as it is. For a maximum, as for attention, a very low number does."""
    assert isinstance(node.op, ops.Reduce)
    outweighed = {"max": fill <= -LEAST_GAP, "min": fill >= LEAST_GAP}.get(node.op.combiner, False)
    return outweighed or fill == identity(node.op.combiner, node.output.dtype)


def _reaches_padding(node: Node, plan: PaddingPlan) -> bool:
    tokens = plan.tokens
    length, ranges = dims.symbols(tokens.length), Ranges(tokens.mask, {Role.TOKEN: PADDED})

    def along(*axes: int) -> bool:
        return not length.isdisjoint(dims.symbols(*(node.inputs[0].shape[axis] for axis in axes)))

    match node.op:
        case ops.Slice(axis, start, _, step):
            return not length.isdisjoint(dims.symbols(start)) or (along(axis) and (start, step) != (0, 1))
        case ops.Gather(axis) if along(axis) and not tokens.are_in(node.output):
            return ranges.of(node.inputs[1], no_roles(node.inputs[1].rank)).point != 0
        # What only searches for a position to pick shows in the kept positions if it ends up in the padding.
        case ops.Reduce(combiner, axes) if along(*axes) and node not in plan.early:
            x = node.inputs[0]
            own = tokens.axes_in(x)
            return own is None or ranges.of(x, own).point != identity(combiner, x.dtype)
        case ops.ArgSort(axis) if node not in plan.early:
            return along(axis)
    return False
