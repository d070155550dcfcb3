"""The proof that attention gives padded keys no weight, and the rows for which it does not hold."""

import math
from collections.abc import Mapping
from contextlib import suppress
from enum import Flag, auto
from typing import TypeAlias

from planish import ops
from planish.ir.axes import ending_at
from planish.ir.dims import Dim
from planish.ir.graph import Node, Value
from planish.ir.types import FLOATS, INTEGERS
from planish.ops import Attention
from planish.passes.padding.axes import Axes, Blocked, Role, axes_of, keys_as_tokens, linked_axes
from planish.passes.padding.ranges import Range, Ranges, anything, applied, converted, followed, hull
from planish.passes.padding.tokens import leading_axes
from planish.passes.patterns import scalar_of

# Models mask with -1e4 or less, and rely on scores that lie much closer together than that.
LEAST_GAP = 9e3
PADDED = Range(0, 0)
_MOST_STEPS = 12  # from a product to the bias that it is a term of

Masks: TypeAlias = tuple[tuple[Value, Axes], ...]


class WholeRows(Flag):
    """The rows that keep their padding, since a query that sees no real key spreads its weight over padded ones."""

    NONE = 0
    WITH_ODD_VALUES = auto()  # the mask holds something besides 0 and 1
    WHEN_EMPTY = auto()  # a position is read in a row without real tokens
    WHEN_PADDING_IS_READ = auto()
    ALL_EMPTY = auto()  # other queries attend to a row without real tokens


def attention_axes(node: Node, axes: Axes, mask: Value) -> list[Axes]:
    """The axes of attention's operands, with keys packed like queries. That needs the proof of `whole_rows`."""
    q, k, v = node.inputs[:3]
    if axes != leading_axes(node.output) or any(x.shape[:2] != mask.shape for x in (q, k, v)):
        raise Blocked(f"is attention of {q.shape[:2]} queries to {k.shape[:2]} keys, but the mask is {mask.shape}")
    return [*map(leading_axes, (q, k, v)), *(own for _, own in masks_of(node, {2: Role.TOKEN, 3: Role.KEY}))]


def masks_of(node: Node, places: Mapping[int, Role]) -> Masks:
    """The bias and the flags with their axes, given the roles of the queries' and the keys' axis of the scores."""
    q, k, _, *masks = node.inputs
    scores = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    axes = axes_of(scores, {0: Role.ROW, **places})
    return tuple((x, linked_axes(x.shape, ending_at(4, x.rank), scores, axes)) for x in masks)


def whole_rows(op: Attention, masks: Masks, width: Dim, mask: Value) -> WholeRows:
    """Prove that `masks`, the bias and the flags, shut out padded keys in all rows but some. Raises Blocked if not."""

    def offsets(query: Range, key: Range | None) -> Range:
        """What is added to a score or put in its place. With no key given, the query itself is the key."""
        ranges = Ranges(mask, {Role.TOKEN: query, Role.KEY: key or query})
        added, flags = ((x, axes if key else keys_as_tokens(axes)) for x, axes in masks)
        bias, keep = _offsets(*added, ranges, width), ranges.of(*flags)
        fill = Range(op.fill, op.fill)
        return hull([bias, fill] if keep.point is None else [bias if keep.point else fill])

    def prove(*real: Range) -> WholeRows:
        any_query = hull([PADDED, *real])
        ceiling = offsets(any_query, PADDED).high
        if ceiling == -math.inf:
            return WholeRows.NONE
        if all(offsets(any_query, key).low - ceiling >= LEAST_GAP for key in real):
            return WholeRows.WHEN_EMPTY
        ceiling = max(offsets(query, PADDED).high for query in real)
        if ceiling == -math.inf or all(offsets(query, None).low - ceiling >= LEAST_GAP for query in real):
            return WholeRows.WHEN_PADDING_IS_READ
        if ceiling > -LEAST_GAP:
            raise Blocked("is attention whose masks do not provably shut out the padded keys")
        raise Blocked("is attention that may mask every real key of a query, which would then attend to padded ones")

    limits = anything(mask.dtype)
    if mask.dtype in INTEGERS:
        with suppress(Blocked):
            return prove(Range(1, limits.high), *([Range(limits.low, -1)] if limits.low else []))
    return prove(Range(1, 1)) | (WholeRows.NONE if limits == Range(0, 1) else WholeRows.WITH_ODD_VALUES)


def _offsets(bias: Value, axes: Axes, ranges: Ranges, width: Dim) -> Range:
    """The range of a bias without those terms that are scores themselves: products over a head's `width`.

    Disentangled and relative attention multiply queries or keys by positions, and a mask outweighs that too.
    """

    def of(x: Value, own: Axes, steps: int) -> Range:
        if not x.node or not has_scores(x, steps):
            return ranges.of(x, own)
        if isinstance(x.op, ops.MatMul):
            return Range(0, 0)
        terms = _terms(x)
        found = [of(y, its, (steps - 1) * (y in terms)) for y, its in zip(x.operands, followed(x.node, own))]
        if isinstance(x.op, ops.Cast):
            return converted(found[0], x.operands[0].dtype, x.dtype) or anything(x.dtype)
        if isinstance(x.op, ops.Elementwise):
            return applied(x.op.function, x.dtype, found) or anything(x.dtype)
        return hull(each for each, y in zip(found, x.operands) if y in terms)

    def has_scores(x: Value, steps: int) -> bool:
        if steps and isinstance(x.op, ops.MatMul):
            return x.operands[0].shape[-1] == width
        return steps > 0 and any(has_scores(y, steps - 1) for y in _terms(x))

    return of(bias, axes, _MOST_STEPS)


def _terms(x: Value) -> tuple[Value, ...]:
    """The operands whose elements a value adds up or passes on, and does not magnify."""
    match x.op:
        case ops.View() | ops.Concat() | ops.Elementwise("add" | "sub" | "neg"):
            return x.operands
        case ops.Gather():
            return x.operands[:1]
        case ops.Cast(dtype) if {dtype, x.operands[0].dtype} <= {*FLOATS}:
            return x.operands
        case ops.Elementwise("where"):
            return x.operands[1:]
        case ops.Elementwise("mul"):
            return tuple(a for a, b in (x.operands, x.operands[::-1]) if abs(scalar_of(b) or math.inf) <= 1)
        case ops.Elementwise("div") if abs(scalar_of(x.operands[1]) or 0) >= 1:
            return x.operands[:1]
    return ()
