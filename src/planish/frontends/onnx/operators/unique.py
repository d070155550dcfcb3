"""Unique, by sorting: equal slices become neighbours, and the first of each run stands for the rest."""

from collections.abc import Sequence

from planish.frontends.onnx.registry import onnx_op
from planish.frontends.shared.basics import is_nan, pick
from planish.frontends.shared.picking import true_positions
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Value
from planish.ir.types import I64, STRING
from planish.ops import ArgSort, Scan, Scatter, strings
from planish.ops.build import apply, axis_of, cast, concat, gather, iota, move_axis, reduce, reshape, sliced
from planish.ops.folding import sizes
from planish.ops.regions import for_each


def _lexical_order(rows: Value) -> Value:
    """A stable sort by each column in turn, from the last to the first."""
    count, width = rows.shape
    if width == 1:
        return ArgSort(0)(pick(rows, 1, 0))

    def refine(turn: Dim, order: Value) -> Sequence[Value]:
        keys = gather(pick(rows, 1, width - 1 - turn), 0, order)
        return [gather(order, 0, ArgSort(0)(keys))]

    return for_each(width, [iota(count)], refine)[0]


def _inverse(order: Value) -> Value:
    return Scatter(0)(order, iota(order.shape[0]), order)


@onnx_op("Unique", since=11)
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> tuple[Value, Value, Value, Value]:
    x, axis = (reshape(x, [x.type.size]), 0) if axis is None else (x, axis_of(axis, x.rank))
    count, keys = x.shape[axis], move_axis(strings.RankStrings()(x) if x.dtype == STRING else x, axis, 0)
    rows = reshape(keys, (count, dims.product(keys.shape[1:])))
    order = _lexical_order(rows)
    this, last = (gather(rows, 0, index) for index in (order, gather(order, 0, iota(count) - 1)))
    same = reduce("min", apply("eq", this, last) | (is_nan(this) & is_nan(last)), [1], keep_axes=False)
    opens = ~same | apply("eq", iota(count), 0)
    starts = true_positions(opens)
    firsts, groups = gather(order, 0, starts), gather(Scan("add", 0)(cast(opens, I64)) - 1, 0, _inverse(order))
    counts = sliced(concat([starts, sizes([count])], 0), 0, 1, starts.shape[0]) - starts
    if not sorted:
        arrival = ArgSort(0)(firsts)
        firsts, counts = gather(firsts, 0, arrival), gather(counts, 0, arrival)
        groups = gather(_inverse(arrival), 0, groups)
    return gather(x, axis, firsts), firsts, groups, counts
