"""Operators that cut axes, write to a part of one, or lengthen them."""

from planish.frontends.shared.basics import from_front, pick, position_in, positions
from planish.frontends.shared.cutting import pad_from_within, pad_with, split_into
from planish.frontends.torch.operators.common import Dims
from planish.frontends.torch.registry import Site, aten
from planish.frontends.torch.scalars import Scalar
from planish.frontends.torch.tensors import converted
from planish.ir import dims
from planish.ir.dims import SIZE_LIMIT, Dim
from planish.ir.graph import Value
from planish.ops import Scatter
from planish.ops.build import axis_of, broadcast, cast, concat, iota, reshape, settled, sliced, where
from planish.ops.checks import require, require_equal


def extent(length: Dim, start: Dim | None, end: Dim | None, step: Dim) -> tuple[Dim, Dim]:
    """The first position and the size. Each bound is clamped on one side only: past the other the slice is empty."""

    def position(bound: Dim) -> Dim:
        if isinstance(bound, int) and abs(bound) >= SIZE_LIMIT:
            return length if bound > 0 else 0
        return from_front(bound, length)

    require(step - 1, "the step of a slice must be positive, but is {}", step)
    first = settled(dims.maximum(position(0 if start is None else start), 0))
    last = dims.minimum(position(SIZE_LIMIT if end is None else end), length)
    size = settled(dims.ceildiv(dims.maximum(last - first, 0), step))
    return 0 if size == 0 else first, size


@aten("slice.Tensor slice_copy.Tensor")
def slice_(x: Value, axis: int, start: Dim | None, end: Dim | None, step: Dim) -> Value:
    step = dims.minimum(step, SIZE_LIMIT)
    return sliced(x, axis, *extent(x.shape[axis], start, end, step), step)


@aten("select.int select_copy.int")
def select(x: Value, axis: int, index: Dim) -> Value:
    return pick(x, axis, position_in(index, x.shape[axis]))


def _with_part(x: Value, axis: int, first: Dim, part: Value) -> Value:
    end = first + part.shape[axis]
    pieces = [sliced(x, axis, 0, first), cast(part, x.dtype), sliced(x, axis, end, x.shape[axis] - end)]
    return reshape(concat([piece for piece in pieces if piece.shape[axis] != 0] or [x], axis), x.shape)


@aten("slice_scatter")
def slice_scatter(x: Value, source: Value, axis: int, start: Dim | None, end: Dim | None, step: Dim) -> Value:
    axis = axis_of(axis, x.rank)
    first, size = extent(x.shape[axis], start, end, step)
    source = broadcast(cast(source, x.dtype), dims.shape_with(x.shape, axis, size))
    if step == 1:
        return _with_part(x, axis, settled(dims.minimum(first, x.shape[axis])), source)
    return Scatter(axis)(x, source, iota(size) * step + first)


@aten("select_scatter")
def select_scatter(x: Value, source: Value, axis: int, index: Dim) -> Value:
    axis = axis_of(axis, x.rank)
    part = reshape(broadcast(source, dims.shape_with(x.shape, axis)), dims.shape_with(x.shape, axis, 1))
    return _with_part(x, axis, position_in(index, x.shape[axis]), part)


@aten("split_with_sizes unsafe_split_with_sizes split_with_sizes_copy")
def split_with_sizes(x: Value, sections: Dims, axis: int) -> tuple[Value, ...]:
    return split_into(x, axis_of(axis, x.rank), sections)


@aten("split.Tensor unsafe_split.Tensor split_copy.Tensor")
def split(x: Value, size: Dim, axis: int, *, site: Site) -> tuple[Value, ...]:
    """There are as many parts as there were when the program was traced."""
    count, length = len(site.node.meta["val"]), x.shape[axis]
    last = length - size * (count - 1)
    message = "the program was exported for {} parts, which an axis of {} in parts of {} does not give"
    fits = dims.both(size - last, last - (count > 1))
    require(dims.either(fits, dims.both(-length, -size)), message, count, length, size)
    return split_into(x, axis_of(axis, x.rank), [*[size] * (count - 1), last])


@aten("unbind.int unbind_copy.int")
def unbind(x: Value, axis: int, *, site: Site) -> list[Value]:
    count = len(site.node.meta["val"])
    require_equal(count, x.shape[axis], "the program was exported for {} parts, but the axis has {}")
    return [pick(x, axis, index) for index in range(count)]


def _pads(x: Value, pads: Dims) -> list[tuple[int, Dim, Dim]]:
    """They come in pairs, from the last axis backwards."""
    found = list(zip(reversed(range(x.rank)), pads[::2], pads[1::2]))
    for axis, before, after in found:
        message = "the pads {} and {} remove more than an axis of {}"
        require(x.shape[axis] + before + after, message, before, after, x.shape[axis])
    return [(axis, before, after) for axis, before, after in found if (before, after) != (0, 0)]


@aten("constant_pad_nd")
def constant_pad(x: Value, pads: Dims, fill: Scalar) -> Value:
    for axis, before, after in _pads(x, pads):
        x = pad_with(converted(fill, x.dtype), x, axis, before, after)
    return x


@aten("reflection_pad1d reflection_pad2d reflection_pad3d", "reflect")
@aten("replication_pad1d replication_pad2d replication_pad3d", "edge")
def _extended(mode: str, x: Value, pads: Dims) -> Value:
    """A negative pad cuts the result, so the other end may still repeat what it removes."""
    for axis, before, after in _pads(x, pads):
        length, more = x.shape[axis], [settled(dims.maximum(pad, 0)) for pad in (before, after)]
        if mode == "reflect":
            require(length - 1 - dims.maximum(*more), "cannot reflect {} and {} of {} elements", *more, length)
        x = sliced(pad_from_within(x, axis, more[0], more[1], mode), axis, more[0] - before, length + before + after)
    return x


aten("tril")(lambda x, offset: where(positions(x, -1) - positions(x, -2) <= offset, x, 0))
aten("triu")(lambda x, offset: where(positions(x, -1) - positions(x, -2) >= offset, x, 0))
