"""Gathers and scatters, and the operators whose sizes depend on data.

A negative index counts from the end only in subscripts, `take`, `put` and `index_fill`. Elsewhere eager refuses it.
"""

from collections.abc import Sequence

from planish.errors import UnsupportedError
from planish.frontends.shared.basics import along, floored_quotient, pick, refuse_any, widen, with_axis
from planish.frontends.shared.picking import (
    element_indices,
    gather_elements,
    insertion_points,
    non_zero,
    true_positions,
)
from planish.frontends.torch.operators.common import Dims, Operand, filled, lifted, untransposed
from planish.frontends.torch.operators.elementwise import scaled
from planish.frontends.torch.registry import aten
from planish.frontends.torch.scalars import Scalar
from planish.frontends.torch.tensors import converted, promoted
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Value
from planish.ir.types import BOOL, F64, FLOATS, I64, U8
from planish.ops import Scan, Scatter
from planish.ops.build import (
    apply,
    axis_of,
    broadcast,
    cast,
    concat,
    dims_of,
    gather,
    iota,
    reduce,
    reshape,
    sliced,
    transpose,
    where,
)
from planish.ops.checks import broadcast_shapes, require, require_equal
from planish.ops.reductions import Combiner, identity

aten("embedding")(lambda table, indices, *_: gather(table, 0, indices, wraps=False))
aten("index_select")(lambda x, axis, indices: gather(lifted(x), axis, lifted(indices), wraps=False))


@aten("gather")
def gather_(x: Value, axis: int, indices: Value) -> Value:
    if indices.type.size == 0:
        return filled(indices.shape, 0, x.dtype)
    return gather_elements(lifted(x), lifted(indices), axis=axis, wraps=False)


@aten("one_hot")
def one_hot(indices: Value, classes: Dim) -> Value:
    """The lookup changes nothing, but refuses a class that there is not."""
    if classes == -1:
        raise UnsupportedError("the number of classes depends on data")
    return apply("eq", with_axis(gather(iota(classes), 0, indices, wraps=False), -1), iota(classes))


@aten("nonzero")
def nonzero(x: Value) -> Value:
    return transpose(non_zero(x), (1, 0))


def _subscript(x: Value, given: Sequence[Value | None]) -> tuple[list[int], int, list[Value]]:
    """An order of the axes in which the indexed ones are neighbours, the first of those, and their indices."""
    indices: list[Value | None] = []
    for index in given:
        if index is None or index.dtype not in (BOOL, U8):
            indices.append(index)
            continue
        if not index.rank:
            raise UnsupportedError("it is indexed by a single flag")
        for a, b in zip(index.shape, x.shape[len(indices) :]):
            require_equal(a, b, "a mask of the shape {} does not fit a tensor of {}", index.shape, x.shape)
        indices += [pick(non_zero(index), 0, axis) for axis in range(index.rank)]
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    present = [index for index in indices if index is not None]
    if axes[-1] - axes[0] < len(axes):
        return list(range(x.rank)), axes[0], present
    return [*axes, *(axis for axis in range(x.rank) if axis not in axes)], 0, present


@aten("index.Tensor _unsafe_index.Tensor")
def index(x: Value, given: Sequence[Value | None]) -> Value:
    order, axis, indices = _subscript(x, given)
    return gather(transpose(x, order), axis, *indices)


def _scattered(
    x: Value, axis: int, combine: Combiner | None, updates: Value, indices: Sequence[Value], wraps: bool = True
) -> Value:
    if x.dtype == BOOL and combine in ("add", "mul"):
        combine = "max" if combine == "add" else "min"
    updates = cast(updates, x.dtype)
    if combine in ("add", "mul"):
        x, updates = widen(x), widen(updates)
    return Scatter(axis, combine, wraps)(x, updates, *indices)


@aten("index_put _unsafe_index_put")
def index_put(x: Value, given: Sequence[Value | None], values: Value, accumulate: bool) -> Value:
    if len(present := [index for index in given if index is not None]) == 1 and values.type.size == 1:
        mask, first = present[0], list(given).index(present[0])
        if mask.dtype == BOOL and not accumulate:
            mask = reshape(mask, (*x.shape[first : first + mask.rank], *[1] * (x.rank - first - mask.rank)))
            return where(mask, cast(reshape(values, ()), x.dtype), x)
    order, axis, indices = _subscript(x, given)
    rank = x.rank - len(indices) + max(index.rank for index in indices)
    values = reshape(values, values.shape[max(values.rank - rank, 0) :])  # leading axes of size 1 may be spare
    written = _scattered(transpose(x, order), axis, "add" if accumulate else None, values, indices)
    return untransposed(written, order)


_COMBINERS: dict[str | None, Combiner | None] = {
    None: None, "add": "add", "sum": "add", "mean": "add", "multiply": "mul", "prod": "mul",
    "amin": "min", "amax": "max",
}  # fmt: skip


@aten("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def scatter(x: Value, axis: int, indices: Value, source: Operand, *, reduce: str | None = None) -> Value:
    if indices.type.size == 0:
        return x
    x, indices, source = lifted(x), lifted(indices), converted(source, x.dtype)
    for other, size in enumerate(indices.shape if source.rank else ()):
        source = sliced(source, other, 0, size)
    return _scattered(x, 0, _COMBINERS[reduce], source, element_indices(x, indices, axis), wraps=False)


aten("scatter_add")(lambda x, axis, indices, source: scatter(x, axis, indices, source, reduce="add"))


@aten("scatter_reduce.two")
def scatter_reduce(x: Value, axis: int, indices: Value, source: Value, reduce: str, *, include_self: bool) -> Value:
    if not include_self:
        x = scatter(x, axis, indices, identity(_COMBINERS[reduce] or "add", x.dtype))
    combined = scatter(x, axis, indices, source, reduce=reduce)
    if reduce != "mean":
        return combined
    counts = scatter(filled(x.shape, include_self, I64), axis, indices, 1, reduce="add")
    counts = apply("max", counts, 1)
    return (
        combined / cast(counts, combined.dtype) if x.dtype in FLOATS else floored_quotient(cast(combined, I64), counts)
    )


@aten("index_reduce")
def index_reduce(x: Value, axis: int, indices: Value, source: Value, reduce: str, *, include_self: bool) -> Value:
    source = lifted(source)
    spread = broadcast(along(indices, axis_of(axis, source.rank), source.rank), source.shape)
    return scatter_reduce(x, axis, spread, source, reduce, include_self=include_self)


def _rows_written(x: Value, axis: int, combine: Combiner | None, indices: Value, source: Value) -> Value:
    x, indices, source = lifted(x), lifted(indices), lifted(source)
    require_equal(indices.shape[0], source.shape[axis], "there are {} indices for {} slices")
    return _scattered(x, axis_of(axis, x.rank), combine, source, [indices], wraps=False)


@aten("index_add")
def index_add(x: Value, axis: int, indices: Value, source: Value, *, alpha: Scalar) -> Value:
    return _rows_written(x, axis, "add", indices, scaled(widen(source), alpha))


aten("index_copy")(lambda x, axis, indices, source: _rows_written(x, axis, None, indices, source))


@aten("index_fill.int_Scalar index_fill.int_Tensor")
def index_fill(x: Value, axis: int, indices: Value, fill: Operand) -> Value:
    return Scatter(axis_of(axis, lifted(x).rank))(lifted(x), converted(fill, x.dtype), lifted(indices))


@aten("max_unpool2d max_unpool3d")
def max_unpool(x: Value, indices: Value, lengths: Dims, *_: Dims) -> Value:
    outer = x.shape[: -len(lengths)]
    peaks, places = (reshape(y, (*outer, dims.product(x.shape[len(outer) :]))) for y in (x, indices))
    return reshape(scatter(filled((*outer, dims.product(lengths)), 0, x.dtype), -1, places, peaks), (*outer, *lengths))


def _flat(x: Value, shape: Sequence[Dim]) -> Value:
    return reshape(broadcast(x, shape), [dims.product(shape)])


@aten("masked_select")
def masked_select(x: Value, mask: Value) -> Value:
    shape = broadcast_shapes(x.shape, mask.shape)
    return gather(_flat(x, shape), 0, true_positions(_flat(mask, shape)), clamps=True)


@aten("masked_scatter")
def masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    shape = broadcast_shapes(x.shape, mask.shape)
    places, source = true_positions(_flat(mask, shape)), _flat(source, source.shape)
    (wanted,), (present,) = places.shape, source.shape
    require(present - wanted, "the mask selects {} places, but the source has {} elements", wanted, present)
    return reshape(Scatter(0)(_flat(x, shape), sliced(source, 0, 0, wanted), places), shape)


@aten("put")
def put(x: Value, indices: Value, source: Value, accumulate: bool) -> Value:
    flat, places, updates = (_flat(y, y.shape) for y in (x, indices, source))
    return reshape(_scattered(flat, 0, "add" if accumulate else None, updates, [places]), x.shape)


@aten("nonzero_static")
def nonzero_static(x: Value, *, size: Dim, fill_value: int) -> Value:
    return sliced(concat([nonzero(x), filled([size, x.rank], fill_value, I64)], 0), 0, 0, size)


def _owners(starts: Value, count: Dim) -> Value:
    """For each of so many elements, the last of the runs that start at or before it."""
    marks = Scatter(0, "add")(filled([count + 1], 0, I64), converted(1, I64), apply("min", cast(starts, I64), count))
    return sliced(Scan("add", 0)(marks), 0, 0, count) - 1


@aten("repeat_interleave.Tensor")
def repeat_interleave(counts: Value, *, output_size: Dim | None = None) -> Value:
    counts = cast(counts, I64)
    (least,) = dims_of(apply("min", reduce("min", counts, [0]), 0))
    require(least, "an element cannot be repeated {} times", least)
    (total,) = dims_of(reduce("add", counts, [0]), low=0)
    if output_size is not None:
        total = require_equal(output_size, total, "output_size is {}, but the repeats add up to {}")
    return _owners(Scan("add", 0)(counts) - counts, total)


def _check_offsets(offsets: Value, count: Dim, ends: bool) -> None:
    """With `ends`, no index may follow the last offset: only eager's fast sums leave those out."""
    at, before = iota(offsets.shape[0]), gather(offsets, 0, iota(offsets.shape[0]) - 1, clamps=True)
    wrong = (offsets < where(at > 0, before, 0)) | (offsets > where(at > 0, count, 0))
    if ends:
        wrong |= apply("eq", at, offsets.shape[0] - 1) & (offsets < count)
    refuse_any(wrong, f"the offsets must rise from 0 to {'' if ends else 'at most '}the number of indices, {{}}", count)


@aten("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    table: Value,
    indices: Value,
    offsets: Value,
    _: bool,
    mode: int,
    __: bool,
    weights: Value | None,
    include_last_offset: bool,
    padding: int,
) -> tuple[Value]:
    """The modes are sum, mean and max. What belongs to no bag goes to a spare one."""
    bags, width = offsets.shape[0] - include_last_offset, table.shape[1]
    _check_offsets(cast(offsets, I64), indices.shape[0], include_last_offset and (mode != 0 or table.dtype == F64))
    owners = where(apply("eq", indices, padding), bags, _owners(offsets, indices.shape[0]))
    rows = widen(gather(table, 0, indices, wraps=False))
    rows = rows if weights is None else rows * along(widen(weights), 0, 2)
    combiner: Combiner = "max" if mode == 2 else "add"
    totals = Scatter(0, combiner)(filled([bags + 1, width], identity(combiner, rows.dtype), rows.dtype), rows, owners)
    counts = Scatter(0, "add")(filled([bags + 1, 1], 0, I64), converted(1, I64), owners)
    totals = totals / cast(counts, rows.dtype) if mode == 1 else totals
    return (sliced(where(counts > 0, totals, 0), 0, 0, bags),)


@aten("searchsorted.Tensor searchsorted.Scalar")
def searchsorted(
    ordered: Value, x: Operand, *, right: bool, side: str | None, sorter: Value | None, out_int32: bool
) -> Value:
    dtype, length = promoted(ordered, x), ordered.shape[-1]
    ordered = cast(ordered if sorter is None else gather_elements(ordered, sorter, axis=-1, wraps=False), dtype)
    wanted, right = converted(x, dtype), right or side == "right"
    if length == 0:
        return filled(wanted.shape, 0, I64)
    return insertion_points(ordered, wanted, right)


@aten("bucketize.Tensor bucketize.Scalar")
def bucketize(x: Operand, boundaries: Value, *, right: bool, out_int32: bool) -> Value:
    return searchsorted(boundaries, x, right=right, side=None, sorter=None, out_int32=out_int32)
