"""Nodes whose padded result can be had exactly from packed values: pooling, picking positions, and masking."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from planish import ops
from planish.ir import dims
from planish.ir.graph import Node, Value
from planish.ir.tensors import inverse
from planish.ir.types import F32, HALVES
from planish.ops.build import apply, broadcast, cast, iota, reduce, reshape, transpose, where
from planish.ops.folding import constant
from planish.ops.reductions import Combiner, identity
from planish.passes.broadcasts import unexpanded
from planish.passes.padding.attention import PADDED, WholeRows, masks_of, whole_rows
from planish.passes.padding.axes import Axes, Blocked, Role, axes_of, remaining, resized, roles
from planish.passes.padding.packing import TokenPacking, arranged
from planish.passes.padding.ranges import Ranges
from planish.passes.padding.tokens import Tokens, leading_axes

Source: TypeAlias = tuple[Value, Axes]


@dataclass(frozen=True)
class Masking:
    """A value that is one number at all padded positions, such as x * mask."""

    sources: tuple[Source]
    fill: float

    def build(self, node: Node, packing: TokenPacking, packed: Sequence[Value], padded: Mapping[Value, Value]) -> Value:
        return packing.unpack(packed[0], node.output.shape, self.sources[0][1], self.fill)


@dataclass(frozen=True)
class Pooling:
    """A reduction over the tokens of what is one number at all padded positions."""

    sources: tuple[Source]
    fill: float

    def build(self, node: Node, packing: TokenPacking, packed: Sequence[Value], padded: Mapping[Value, Value]) -> Value:
        assert isinstance(node.op, ops.Reduce)
        ((x, axes),) = self.sources
        by_row = _combined_by_row(packing, node.op.combiner, packed[0], self.fill)
        return cast(node.op(arranged(by_row, *resized(x.shape, axes, {Role.TOKEN: 1}))), x.dtype)


@dataclass(frozen=True)
class Weighting:
    """Pooling spelled as a product along the tokens, in which one factor is 0 at padded positions."""

    sources: tuple[Source, Source]

    def build(self, node: Node, packing: TokenPacking, packed: Sequence[Value], padded: Mapping[Value, Value]) -> Value:
        _, m, n = node.output.shape
        a, b = (cast(x, F32) if x.dtype in HALVES else x for x in packed)
        products = reshape(a, (packing.count, m, 1)) * reshape(b, (packing.count, 1, n))
        return cast(_combined_by_row(packing, "add", products, 0), node.output.dtype)


@dataclass(frozen=True)
class Picking:
    """A slice or gather of a few positions, which are therefore kept whether they are real or not."""

    sources: tuple[Source]

    def flags(self, node: Node, mask: Value, padded: Mapping[Value, Value]) -> Value:
        """The positions that are read."""
        ((x, axes),) = self.sources
        indices, places = self._indices(node, padded), [axis for axis, parts in enumerate(axes) if parts]
        if isinstance(node.op, ops.Gather) and node.op.clamps:
            indices = {i: apply("max", apply("min", index, x.shape[i] - 1), 0) for i, index in indices.items()}
        nowhere = broadcast(constant(False), (x.shape[axis] for axis in places))
        flags = ops.Scatter(0)(nowhere, constant(True), *(indices[axis] for axis in places))
        return reshape(transpose(flags, self._row_first()), mask.shape)

    def build(self, node: Node, packing: TokenPacking, packed: Sequence[Value], padded: Mapping[Value, Value]) -> Value:
        ((x, axes),) = self.sources
        pick = replace(node.op, axis=0) if isinstance(node.op, ops.Gather) else ops.Gather(0)
        indices, places = self._indices(node, padded), [axis for axis, parts in enumerate(axes) if parts]
        order = self._row_first()
        slots = transpose(reshape(packing.slots, (x.shape[places[i]] for i in order)), order)
        slots = pick(slots, *(indices[axis] for axis in places))

        others = remaining(axes)
        indexed, whole = [axis for axis in others if axis in indices], [axis for axis in others if axis not in indices]
        table = transpose(packed[0], [0, *(1 + others.index(axis) for axis in (*indexed, *whole))])
        result = pick(table, slots, *(indices[axis] for axis in indexed))

        # The result has the rows if they were not indexed, then the picked axes, then the whole ones.
        given, picked = _indexed_axes(node)
        rows = [axis for axis in places if axis not in given]
        moved = [axis if axis < given.start else axis - len(given) + len(picked) for axis in (*rows, *whole)]
        placed = [*moved[: len(rows)], *picked, *moved[len(rows) :]]
        result = broadcast(result, (node.output.shape[axis] for axis in placed))
        return transpose(result, inverse(placed))

    def _row_first(self) -> list[int]:
        found = [parts[0].role for parts in self.sources[0][1] if parts]
        return sorted(range(len(found)), key=lambda i: found[i] is not Role.ROW)

    def _indices(self, node: Node, padded: Mapping[Value, Value]) -> dict[int, Value]:
        """The indices, by the axis that they index. The rows are counted through if the node leaves them alone."""
        ((x, axes),) = self.sources
        given, picked = _indexed_axes(node)
        if isinstance(node.op, ops.Slice):
            indices = {node.op.axis: iota(node.op.size) * node.op.step + node.op.start}
        else:
            indices = {axis: unexpanded(padded[index]) for axis, index in zip(given, node.inputs[1:])}
        rows = {axis: iota(x.shape[axis], len(picked)) for axis, parts in enumerate(axes) if parts}
        return rows | indices


@dataclass(frozen=True)
class Attending:
    """Attention of other queries to the tokens, as a decoder's is. Its masks hide the keys that were dropped."""

    sources: tuple[Source, Source]
    whole_rows: WholeRows

    def build(self, node: Node, packing: TokenPacking, packed: Sequence[Value], padded: Mapping[Value, Value]) -> Value:
        q, _, _, *masks = node.inputs
        k, v = (packing.spread(own, x.shape, axes) for own, (x, axes) in zip(packed, self.sources))
        return node.op(padded[q], k, v, *(padded[x] for x in masks))


Reader: TypeAlias = Masking | Pooling | Weighting | Picking | Attending


def find_reader(node: Node, tokens: Tokens) -> Reader | None:
    """Recognise a node that can be served from packed values. Raises Blocked for a near miss."""

    def fill_of(x: Value, axes: Axes) -> float | None:
        return Ranges(tokens.mask, {Role.TOKEN: PADDED}).of(x, axes).point

    match node.op:
        case ops.Elementwise() if axes := tokens.axes_in(node.output):
            fill = fill_of(node.output, axes)
            return None if fill is None else Masking(((node.output, axes),), fill)
        case ops.Reduce(_, reduced) if axes := tokens.axes_in(node.inputs[0]):
            if Role.TOKEN in roles(tuple(axes[axis] for axis in reduced)):
                if (fill := fill_of(node.inputs[0], axes)) is None:
                    raise Blocked("reduces over the tokens, and the mask does not provably take the padded ones out")
                return Pooling(((node.inputs[0], axes),), fill)
        case ops.MatMul(None) if node.output.rank == 3 and 1 in node.output.shape[1:]:
            a, b = node.inputs
            if (a.shape[::2], b.shape[:2], a.rank, b.rank) == (tokens.mask.shape, tokens.mask.shape, 3, 3):
                left = a, axes_of(a.shape, {0: Role.ROW, 2: Role.TOKEN})
                right = b, axes_of(b.shape, {0: Role.ROW, 1: Role.TOKEN})
                return Weighting((left, right)) if 0 in (fill_of(*left), fill_of(*right)) else None
        case ops.Attention() if tokens.lead(node.inputs[1]) and not tokens.lead(node.inputs[0]):
            q, k, v = node.inputs[:3]
            whole = whole_rows(node.op, masks_of(node, {3: Role.KEY}), q.shape[3], tokens.mask)
            whole |= WholeRows.ALL_EMPTY if whole & ~WholeRows.WITH_ODD_VALUES else WholeRows.NONE
            return Attending(((k, leading_axes(k)), (v, leading_axes(v))), whole)
        case ops.Slice() | ops.Gather() if axes := tokens.axes_in(node.inputs[0]):
            if Role.TOKEN in roles(tuple(axes[axis] for axis in _indexed_axes(node)[0])):
                if not _picks_few(node, axes, tokens):
                    raise Blocked("reads most positions, padded ones included")
                return Picking(((node.inputs[0], axes),))
    return None


def _indexed_axes(node: Node) -> tuple[range, range]:
    """The axes that a slice or a gather indexes in its operand, and those that they become in its result."""
    assert isinstance(node.op, ops.Slice | ops.Gather)
    axis = node.op.axis
    if isinstance(node.op, ops.Slice):
        return range(axis, axis + 1), range(axis, axis + 1)
    return range(axis, axis + len(node.inputs) - 1), node.op.picked_axes(node)


def _picks_few(node: Node, axes: Axes, tokens: Tokens) -> bool:
    given, picked = _indexed_axes(node)
    shape = list(node.output.shape[picked.start : picked.stop])
    if isinstance(node.op, ops.Gather):
        index = next(index for axis, index in zip(given, node.inputs[1:]) if Role.TOKEN in roles((axes[axis],)))
        shape = list((index.operands[0] if isinstance(index.op, ops.Broadcast) else index).shape)
    if not isinstance(tokens.length, int):
        return dims.symbols(tokens.length).isdisjoint(dims.symbols(*shape))
    if tokens.batch in shape and any(Role.ROW in roles((axes[axis],)) for axis in given):
        shape.remove(tokens.batch)
    return dims.bounds(2 * dims.product(shape))[0] <= tokens.length


def _combined_by_row(packing: TokenPacking, combiner: Combiner, x: Value, fill: float) -> Value:
    """Reduce each row's packed tokens, with `fill` for each dropped position. Halves come back as float32."""
    x = cast(x, F32) if x.dtype in HALVES else x
    start = neutral = constant(np.full((), identity(combiner, x.dtype), x.dtype))
    if fill != identity(combiner, x.dtype):
        dropped = reduce(combiner, where(packing.kept, neutral, constant(np.full((), fill, x.dtype))), [1])
        start = reshape(dropped, (packing.batch, *[1] * (x.rank - 1)))
    return ops.Scatter(0, combiner)(broadcast(start, (packing.batch, *x.shape[1:])), x, packing.rows)
