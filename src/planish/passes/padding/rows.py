"""What a model repeats for each row of the batch, such as a table of positions, is computed for one."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from planish import ops
from planish.ir.graph import Value
from planish.passes.padding.axes import Axes, Blocked, Role, operand_axes, resized, roles

_DEEPEST = 16


def repeated(x: Value, axes: Axes, depth: int = _DEEPEST) -> list[Value]:
    """The values without rows that a value is made of, if that is all there is to it. Otherwise nothing."""
    if not roles(axes):
        return [x]
    if depth and x.node and isinstance(x.op, ops.View | ops.Pointwise | ops.MatMul) and roles(axes) == {Role.ROW}:
        with suppress(Blocked):
            found = [repeated(y, own, depth - 1) for y, own in zip(x.operands, operand_axes(x.node, axes))]
            cuts_rows = isinstance(x.op, ops.Slice) and axes[x.op.axis]
            return [y for own in found for y in own] if all(found) and not cuts_rows else []
    return []


def one_row(x: Value, axes: Axes, padded: Mapping[Value, Value]) -> Value:
    """Build a `repeated` value for a batch of one."""
    if not roles(axes):
        return padded[x]
    assert x.node
    op = x.node.op
    if isinstance(op, ops.Reshape | ops.Broadcast):
        op = replace(op, shape=resized(x.shape, axes, {Role.ROW: 1})[0])
    return op(*(one_row(y, own, padded) for y, own in zip(x.operands, operand_axes(x.node, axes))))
