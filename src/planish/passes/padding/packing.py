"""Which positions are kept, and the ways between a padded value and a packed one.

A packed value has the kept tokens as its first axis, and then the axes that have no role. One that has a key
as well begins with two such axes, of which only the pairs within a row mean anything.
"""

from collections.abc import Sequence

import numpy as np

from planish.ir.dims import Dim, Shape, Symbol
from planish.ir.graph import Value, builder
from planish.ir.tensors import inverse
from planish.ir.types import BOOL, I64
from planish.ops import Bind, Scan, Scatter
from planish.ops.build import apply, cast, concat, full, gather, iota, reduce, reshape, sliced, transpose, where
from planish.ops.folding import constant
from planish.passes.padding.attention import WholeRows
from planish.passes.padding.axes import Axes, Part, Role, remaining_shape, roles


class TokenPacking:
    """The tables that lead between the positions of a padded batch and its `count` kept tokens, which is bound here.

    `read` has, for each reader of particular positions, the flags of those.
    """

    def __init__(self, mask: Value, read: Sequence[Value], whole: WholeRows, count: Symbol) -> None:
        self.batch, self.length = batch, length = mask.shape
        self.count, positions = count.dim, batch * length
        self.real = cast(mask, BOOL)
        self.kept = _kept(mask, self.real, read, whole)

        before = concat([constant([0], I64), Scan("add", 0)(reshape(cast(self.kept, I64), [positions]))], 0)
        builder().add(Bind((count,)), [sliced(before, 0, positions, 1)])
        self.boundaries = sliced(before, 0, 0, batch + 1, step=length)
        slots = sliced(before, 0, 0, positions)
        self.slots = reshape(slots, mask.shape)  # where a position is in a packed value, if it is kept

        # A dropped position has the slot of the next kept one, which is greater; or a spare one at the end.
        blank = full([self.count + 1], 0, I64)
        origins = sliced(Scatter(0, "max")(blank, iota(positions), slots), 0, 0, self.count)
        self.rows = origins / length
        self.tokens = origins - self.rows * length

    def lead(self, axes: Axes) -> Shape:
        return (self.count,) * (1 + (Role.KEY in roles(axes)))

    def pack(self, x: Value, axes: Axes) -> Value:
        indices = {Role.ROW: self.rows, Role.TOKEN: self.tokens}
        if Role.KEY in roles(axes):
            indices = {role: reshape(index, (self.count, 1)) for role, index in indices.items()}
            indices[Role.KEY] = self.tokens
        packed = gather(roles_first(x, axes), 0, *(indices[p.role] for own in axes for p in own if p.role), clamps=True)
        return reshape(packed, (*self.lead(axes), *remaining_shape(x.shape, axes)))

    def spread(self, packed: Value, shape: Shape, axes: Axes) -> Value:
        """Make a padded value that is right at the kept positions, and 0 elsewhere."""
        return self._placed(packed, self.kept, shape, axes, 0)

    def unpack(self, packed: Value, shape: Shape, axes: Axes, fill: float) -> Value:
        """Make a padded value, with `fill` at the padded positions, kept or not."""
        return self._placed(packed, self.real, shape, axes, fill)

    def _placed(self, packed: Value, flags: Value, shape: Shape, axes: Axes, fill: float) -> Value:
        flags = reshape(flags, (*flags.shape, *[1] * (packed.rank - 1)))
        filler = constant(np.full((), fill, packed.dtype))
        return arranged(where(flags, gather(packed, 0, self.slots, clamps=True), filler), shape, axes)


def roles_first(x: Value, axes: Axes) -> Value:
    """Give each part an axis of its own, and move those with a role to the front."""
    parts = _all_parts(x.shape, axes)
    order = sorted(range(len(parts)), key=lambda i: parts[i].role is None)
    return transpose(reshape(x, (part.size for part in parts)), order)


def rows_first(x: Value, axes: Axes) -> Value:
    """Give each part an axis of its own, in the order that `arranged` takes."""
    parts = _all_parts(x.shape, axes)
    return transpose(reshape(x, (part.size for part in parts)), _row_token_rest(parts))


def arranged(x: Value, shape: Shape, axes: Axes) -> Value:
    """Give a shape and its axes to a value that has the row, the token and the remaining axes in that order."""
    parts = _all_parts(shape, axes)
    order = _row_token_rest(parts)
    return reshape(transpose(reshape(x, (parts[i].size for i in order)), inverse(order)), shape)


def _row_token_rest(parts: Sequence[Part]) -> list[int]:
    return sorted(range(len(parts)), key=lambda i: [Role.ROW, Role.TOKEN, None].index(parts[i].role))


def _all_parts(shape: Sequence[Dim], axes: Axes) -> list[Part]:
    return [part for size, parts in zip(shape, axes) for part in parts or [Part(None, size)]]


def _kept(mask: Value, real: Value, read: Sequence[Value], whole: WholeRows) -> Value:
    """Flag the kept positions. An empty row keeps its first, so that there is always something to unpack from."""
    # The states of a row, of which the last one that any of its positions calls for counts.
    empty, only_padding_is_read, ordinary, needed_whole = (constant(rank, I64) for rank in range(4))
    kept, padded = real, only_padding_is_read if WholeRows.ALL_EMPTY in whole else empty
    when_read = needed_whole if WholeRows.WHEN_PADDING_IS_READ in whole else only_padding_is_read
    for flags in read:
        kept |= flags
        if whole & (WholeRows.WHEN_PADDING_IS_READ | WholeRows.WHEN_EMPTY):
            padded = where(flags, when_read, padded)
    unpadded = where(apply("eq", mask, 1), ordinary, needed_whole) if WholeRows.WITH_ODD_VALUES in whole else ordinary
    row = reduce("max", where(real, unpadded, padded), [1])
    leading = where(apply("eq", row, ordinary), 0, where(apply("eq", row, empty), 1, mask.shape[1]))
    return kept | (iota(mask.shape[1]) < leading)
