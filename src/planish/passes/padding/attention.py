"""The proof that attention gives padded keys no weight, and the rows for which it does not hold."""

import math
from contextlib import suppress
from enum import Flag, auto

from planish.ir.axes import ending_at
from planish.ir.graph import Node, Value
from planish.ir.types import INTEGERS
from planish.ops import Attention
from planish.passes.padding.axes import Axes, Blocked, Role, axes_of, keys_as_tokens, linked_axes
from planish.passes.padding.ranges import Range, Ranges, anything, hull
from planish.passes.padding.tokens import leading_axes

# Models mask with -1e4 or less, and rely on scores that lie much closer together than that.
LEAST_GAP = 9e3
PADDED = Range(0, 0)


class WholeRows(Flag):
    """The rows that keep their padding, since a query that sees no real key spreads its weight over padded ones."""

    NONE = 0
    WITH_ODD_VALUES = auto()  # the mask holds something besides 0 and 1
    WHEN_EMPTY = auto()  # a position is read in a row without real tokens
    WHEN_PADDING_IS_READ = auto()


def attention_axes(node: Node, axes: Axes, mask: Value) -> list[Axes]:
    """The axes of attention's operands, with keys packed like queries. That needs the proof of `whole_rows`."""
    q, k, v, bias, keep = node.inputs
    if axes != leading_axes(node.output) or any(x.shape[:2] != mask.shape for x in (q, k, v)):
        raise Blocked(f"is attention of {q.shape[:2]} queries to {k.shape[:2]} keys, but the mask is {mask.shape}")
    scores = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    square = axes_of(scores, {0: Role.ROW, 2: Role.TOKEN, 3: Role.KEY})
    masks = (linked_axes(x.shape, ending_at(4, x.rank), scores, square) for x in (bias, keep))
    return [*map(leading_axes, (q, k, v)), *masks]


def whole_rows(op: Attention, masks: tuple[tuple[Value, Axes], ...], mask: Value) -> WholeRows:
    """Prove that `masks`, the bias and the flags, shut out padded keys in all rows but some. Raises Blocked if not."""

    def offsets(query: Range, key: Range | None) -> Range:
        """What is added to a score or put in its place. With no key given, the query itself is the key."""
        ranges = Ranges(mask, {Role.TOKEN: query, Role.KEY: key or query})
        bias, keep = (ranges.of(x, axes if key else keys_as_tokens(axes)) for x, axes in masks)
        fill = Range(op.fill, op.fill)
        return hull([bias, fill] if keep.point is None else [bias if keep.point else fill])

    def prove(*real: Range) -> WholeRows:
        any_query = hull([PADDED, *real])
        ceiling = offsets(any_query, PADDED).high
        if ceiling == -math.inf:
            return WholeRows.NONE
        if all(offsets(any_query, key).low - ceiling >= LEAST_GAP for key in real):
            return WholeRows.WHEN_EMPTY
        if all(offsets(query, None).low - ceiling >= LEAST_GAP for query in real):
            return WholeRows.WHEN_PADDING_IS_READ
        if ceiling > -LEAST_GAP:
            raise Blocked("is attention whose masks do not provably shut out the padded keys")
        raise Blocked("is attention that may mask every real key of a query, which would then attend to padded ones")

    limits = anything(mask.dtype)
    if mask.dtype in INTEGERS:
        with suppress(Blocked):
            return prove(Range(1, limits.high), *([Range(limits.low, -1)] if limits.low else []))
    return prove(Range(1, 1)) | (WholeRows.NONE if limits == Range(0, 1) else WholeRows.WITH_ODD_VALUES)
