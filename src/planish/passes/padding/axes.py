"""Which axes of a value count rows and tokens, and what each operator makes of those axes in its operands."""

from collections.abc import Iterable, Mapping
from enum import Enum
from typing import NamedTuple, TypeAlias

from planish import ops
from planish.ir import dims
from planish.ir.dims import Dim, Shape
from planish.ir.graph import Node


class Role(Enum):
    ROW = "row"
    TOKEN = "token"
    KEY = "key"  # a second token of the same row, which only the masks of attention have


class Part(NamedTuple):
    role: Role | None
    size: Dim


# For each axis, the parts that were merged into it, outermost first. An axis without a role has none.
Axes: TypeAlias = tuple[tuple[Part, ...], ...]


class Blocked(Exception):
    """An operator cannot work on the kept tokens alone. The message completes the sentence "the node ..."."""


def axes_of(shape: Shape, places: Mapping[int, Role]) -> Axes:
    """A fixed size of 1 gets no role, so that there is one way to say each thing."""
    return tuple((Part(places[axis], size),) if axis in places and size != 1 else () for axis, size in enumerate(shape))


def no_roles(rank: int) -> Axes:
    return ((),) * rank


def roles(axes: Axes) -> set[Role]:
    return {part.role for parts in axes for part in parts if part.role}


def keys_as_tokens(axes: Axes) -> Axes:
    return tuple(tuple(Part(Role.TOKEN, p.size) if p.role is Role.KEY else p for p in parts) for parts in axes)


def remaining(axes: Axes) -> list[int]:
    """The axes that are left when the roles are taken out."""
    return [axis for axis, parts in enumerate(axes) if not parts or not all(part.role for part in parts)]


def remaining_shape(shape: Shape, axes: Axes) -> Shape:
    return tuple(
        dims.product(part.size for part in axes[axis] if not part.role) if axes[axis] else shape[axis]
        for axis in remaining(axes)
    )


def operand_axes(node: Node, axes: Axes) -> list[Axes]:
    """The axes of the operands, if the result at a token needs them only at that token. Raises Blocked otherwise."""
    op, shapes = node.op, [x.shape for x in node.inputs]
    match op:
        case ops.Elementwise() | ops.Cast() | ops.Bitcast() | ops.Broadcast():
            return [broadcast_axes(shape, node.output.shape, axes) for shape in shapes]
        case ops.Transpose(order):
            return [tuple(axes[order.index(axis)] for axis in range(len(axes)))]
        case ops.Reshape():
            return [_regrouped(node.output.shape, axes, shapes[0])]
        case ops.Slice(axis, 0, _, 1) if len(axes[axis]) == 1:
            return [(*axes[:axis], (Part(axes[axis][0].role, shapes[0][axis]),), *axes[axis + 1 :])]
        case ops.Slice(axis) | ops.Concat(axis):
            if axes[axis]:
                raise Blocked("moves tokens to other positions")
            return [broadcast_axes(shape, node.output.shape, axes) for shape in shapes]
        case ops.Scan(axis=axis) | ops.ArgSort(axis) | ops.Softmax(axis) | ops.Normalize(axis):
            if any(axes[axis:]) if isinstance(op, ops.Normalize) else axes[axis]:
                raise Blocked("works along the tokens or the rows, padding included")
            return [axes]
        case ops.Reduce():
            return [axes]
        case ops.Gather(axis):
            return _gathered(node, axis, axes)
        case ops.MatMul():
            return _multiplied(node, axes)
        case ops.Conv() | ops.Pool():
            raise Blocked("slides a window over the positions, padded ones included")
        case ops.If() | ops.While():
            raise Blocked("is a branch or a loop, which works on padded values")
    raise Blocked("has no form that works on single tokens")


def broadcast_axes(shape: Shape, to: Shape, axes: Axes) -> Axes:
    """The axes of an operand that broadcasts to a shape with the given ones."""
    result: list[tuple[Part, ...]] = []
    for size, wanted, parts in zip(reversed(shape), reversed(to), reversed(axes)):
        if not parts or size in (1, wanted):
            result.append(() if size == 1 else parts)
        elif len(parts) == 1 and dims.never_broadcasts(size, wanted):
            result.append((Part(parts[0].role, size),))
        else:
            raise Blocked(f"has an operand whose size {size} may or may not be {wanted}")
    return tuple(reversed(result))


def picked_axes(node: Node, axis: int) -> slice:
    """The axes of a gather's result that come from its indices."""
    return slice(axis, axis + max(index.rank for index in node.inputs[1:]))


def _gathered(node: Node, axis: int, axes: Axes) -> list[Axes]:
    picked, indices = picked_axes(node, axis), node.inputs[1:]
    table = (*axes[:axis], *no_roles(len(indices)), *axes[picked.stop :])
    if roles(table) and roles(axes[picked]):
        raise Blocked("picks other positions")
    return [table, *(broadcast_axes(index.shape, node.output.shape[picked], axes[picked]) for index in indices)]


def _multiplied(node: Node, axes: Axes) -> list[Axes]:
    a, b = (broadcast_axes(x.shape[:-2], node.output.shape[:-2], axes[:-2]) for x in node.inputs)
    operands = [(*a, axes[-2], ()), (*b, (), axes[-1])]
    if any(roles(own) == {Role.ROW} for own in operands):
        raise Blocked("multiplies whole rows of the batch, as attention does in a form that is not recognised")
    return operands


def _regrouped(shape: Shape, axes: Axes, to: Shape) -> Axes:
    """Deal the parts out to the axes of another shape. Only what has no role can be split."""
    pending = _joined(part for size, parts in zip(shape, axes) for part in parts or [Part(None, size)])
    result = []
    for wanted in to:
        dealt = []
        while wanted != 1 and pending:
            part = pending.pop(0)
            if (rest := dims.exact_quotient(wanted, part.size)) is not None:
                dealt.append(part)
                wanted = rest
            elif not part.role and (rest := dims.exact_quotient(part.size, wanted)) is not None:
                dealt.append(Part(None, wanted))
                pending.insert(0, Part(None, rest))
                wanted = 1
            else:
                break
        if wanted != 1:
            raise Blocked(f"regroups the tokens, from the shape {to} into {shape}")
        result.append(tuple(dealt) if any(part.role for part in dealt) else ())
    if pending:
        raise Blocked(f"regroups the tokens, from the shape {to} into {shape}")
    return tuple(result)


def _joined(parts: Iterable[Part]) -> list[Part]:
    result: list[Part] = []
    for part in parts:
        if result and not part.role and not result[-1].role:
            result[-1] = Part(None, result[-1].size * part.size)
        elif part.size != 1:
            result.append(part)
    return result
