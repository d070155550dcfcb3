"""Which axes of a value count rows and tokens, and where an operator's axis map leads them in its operands."""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from typing import NamedTuple, TypeAlias

import numpy as np

from planish import ops
from planish.ir import dims
from planish.ir.axes import Link
from planish.ir.dims import Dim, Shape
from planish.ir.graph import Node, Value
from planish.ops.folding import array_of
from planish.ops.windows import WindowAxis

IN_REGION = "is a branch or a loop, which works on padded values"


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
    """Give some axes a role. A fixed size of 1 gets none, so that there is one way to say each thing."""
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


def resized(shape: Shape, axes: Axes, sizes: Mapping[Role | None, Dim]) -> tuple[Shape, Axes]:
    """The shape and the axes that a value has with other numbers of rows or tokens."""
    new = tuple(tuple(Part(role, sizes.get(role, size)) for role, size in parts) for parts in axes)
    return tuple(dims.product(p.size for p in parts) if parts else size for size, parts in zip(shape, new)), new


def operand_axes(node: Node, axes: Axes) -> list[Axes]:
    """The axes of the operands, if the result at a token needs them only at that token. Raises Blocked otherwise."""
    match node.op:
        case ops.Reshape():
            return [_regrouped(node.output.shape, axes, node.inputs[0].shape)]
        case ops.Slice(axis, 0, _, 1) if len(axes[axis]) == 1:  # the first positions keep their numbers
            return [(*axes[:axis], (Part(axes[axis][0].role, node.inputs[0].shape[axis]),), *axes[axis + 1 :])]
        case ops.Conv(window) if all(map(_is_one_tap, window, node.inputs[0].shape[2:])) and not axes[1]:
            return [axes, no_roles(node.inputs[1].rank)]
        case ops.Gather() if own := along_own_token(node, axes):
            return own
    if not node.axis_map:
        raise Blocked(IN_REGION if node.regions else "has no form that works on single tokens")
    if any(axes[axis] for axis in node.axis_map.mixed):
        if isinstance(node.op, ops.Windowed):
            raise Blocked("slides a window over the positions, padded ones included")
        if node.op.arithmetic == "copies":
            raise Blocked("moves tokens to other positions")
        raise Blocked("works along the tokens or the rows, padding included")
    return [linked_axes(x.shape, own, node.output.shape, axes) for x, own in zip(node.inputs, node.axis_map.operands)]


def counts(x: Value) -> Dim | None:
    """The number of a value's elements, if they are 0, 1, 2 and so on."""
    source = x.operands[0] if isinstance(x.op, ops.Reshape) else x
    if (array := array_of(source)) is not None:
        return array.size if np.array_equal(array.ravel(), np.arange(array.size)) else None
    return source.op.size if isinstance(source.op, ops.Iota) else None


def counted_axes(node: Node) -> list[Link]:
    """For each axis of a gather's table, the axis of the result that runs along it, be it through an index."""
    assert isinstance(node.op, ops.Gather) and node.axis_map
    (table, *indices), links = node.inputs, list(node.axis_map.operands[0])
    for axis, (index, own) in enumerate(zip(indices, node.axis_map.operands[1:]), node.op.axis):
        if (size := table.shape[axis]) in index.shape and counts(index) == size:
            link = own[index.shape.index(size)]
            links[axis] = link if isinstance(link, int) and node.output.shape[link] == size else None
    return links


def along_own_token(node: Node, axes: Axes) -> list[Axes] | None:
    """The axes of a gather's operands, if each token or each key picks among its own features."""
    assert node.axis_map
    links = counted_axes(node), *node.axis_map.operands[1:]
    operands = [linked_axes(x.shape, own, node.output.shape, axes) for x, own in zip(node.inputs, links)]
    found = [part.role for parts in operands[0] for part in parts if part.role]
    is_one_token = len(set(found) - {Role.ROW}) == 1 and len(set(found)) == len(found)
    return operands if is_one_token else None


def _is_one_tap(axis: WindowAxis, size: Dim) -> bool:
    return (axis.taps, axis.stride, axis.before, axis.outputs) == (1, 1, 0, size)


def linked_axes(shape: Shape, links: Sequence[Link], to: Shape, axes: Axes) -> Axes:
    """The axes of an operand that runs along, or broadcasts to, those of a result of the shape `to`."""

    def parts_of(size: Dim, link: Link) -> tuple[Part, ...]:
        if not isinstance(link, int) or size == 1:
            return ()
        if not axes[link] or size == to[link]:
            return axes[link]
        if len(axes[link]) == 1 and dims.never_broadcasts(size, to[link]):
            return (Part(axes[link][0].role, size),)
        raise Blocked(f"has an operand whose size {size} may or may not be {to[link]}")

    return tuple(map(parts_of, shape, links))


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
