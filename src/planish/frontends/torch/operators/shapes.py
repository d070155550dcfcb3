"""Operators that keep every element, and arrange or repeat them."""

from collections.abc import Sequence

from planish.errors import UnsupportedError
from planish.frontends.shared.basics import flip, with_axis, without_axes
from planish.frontends.shared.cutting import missing_size, tile
from planish.frontends.torch.operators.common import Dims, axes_in, untransposed
from planish.frontends.torch.registry import Site, aten
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Value
from planish.ir.types import BOOL, DType
from planish.ops import Bitcast, Scatter
from planish.ops.build import axis_of, broadcast, cast, concat, gather, iota, move_axis, reshape, settled, transpose
from planish.ops.checks import require
from planish.ops.folding import sizes


@aten("view _unsafe_view view_copy")
def view(x: Value, shape: Dims) -> Value:
    return reshape(x, (missing_size(x.shape, shape) if size == -1 else size for size in shape))


@aten("view.dtype")
def view_as_type(x: Value, _: object, *, result: DType) -> Value:
    if x.dtype.itemsize != result.itemsize or BOOL in (x.dtype, result):
        raise UnsupportedError(f"it reads {x.dtype} as {result}")
    return Bitcast(result)(x)


aten("permute")(transpose)
aten("unsqueeze")(with_axis)


@aten("squeeze squeeze.dim squeeze.dims")
def squeeze(x: Value, axes: int | Sequence[int] | None = None, *, site: Site) -> Value:
    """The axes that went when the program was traced must go, and the others must stay."""
    traced = site.node.args[0].meta["val"].shape
    chosen = [] if axes == [] else axes_in(x, axes)
    gone = [axis for axis in chosen if str(traced[axis]) == "1"]
    for axis in chosen:
        is_one = dims.equal(x.shape[axis], 1)
        message = "whether axis {} of {} is squeezed was settled by the export, since ranks are fixed"
        require(is_one if axis in gone else dims.negation(is_one), message, axis, x.shape)
    return without_axes(x, gone)


@aten("expand")
def expand(x: Value, shape: Dims, *, implicit: bool = False) -> Value:
    return broadcast(x, (x.shape[axis] if size == -1 else size for axis, size in enumerate(shape, -len(shape))))


@aten("repeat")
def repeat(x: Value, counts: Dims) -> Value:
    return tile(reshape(x, (*[1] * (len(counts) - x.rank), *x.shape)), sizes(list(counts)))


@aten("cat")
def cat(pieces: Sequence[Value], axis: int, *, result: DType) -> Value:
    """An empty vector may stand beside tensors of any shape."""
    kept = [cast(x, result) for x in pieces if x.shape != (0,)]
    return concat(kept, axis) if kept else pieces[0]


@aten("flip")
def flip_axes(x: Value, axes: Sequence[int]) -> Value:
    for axis in axes_in(x, axes) if axes else ():
        x = flip(x, axis)
    return x


def diagonal_indices(x: Value, offset: Dim, first: int, second: int) -> tuple[list[int], Value, Value]:
    """An order that puts the two axes last, and the rows and columns of the diagonal."""
    first, second = axis_of(first, x.rank), axis_of(second, x.rank)
    row, column = dims.maximum(-offset, 0), dims.maximum(offset, 0)
    steps = iota(settled(dims.maximum(dims.minimum(x.shape[first] - row, x.shape[second] - column), 0)))
    others = [axis for axis in range(x.rank) if axis not in (first, second)]
    return [*others, first, second], steps + row, steps + column


@aten("diagonal")
def diagonal(x: Value, offset: Dim, first: int, second: int) -> Value:
    order, rows, columns = diagonal_indices(x, offset, first, second)
    return gather(transpose(x, order), -2, rows, columns, clamps=True)


@aten("diagonal_scatter")
def diagonal_scatter(x: Value, source: Value, offset: Dim, first: int, second: int) -> Value:
    order, rows, columns = diagonal_indices(x, offset, first, second)
    written = Scatter(x.rank - 2)(transpose(x, order), cast(source, x.dtype), rows, columns)
    return untransposed(written, order)


@aten("unfold unfold_copy")
def unfold(x: Value, axis: int, size: Dim, step: Dim) -> Value:
    if not x.rank:
        return broadcast(x, [size])
    axis = axis_of(axis, x.rank)
    require(x.shape[axis] - size, "a window of {} does not fit an axis of {}", size, x.shape[axis])
    starts = iota((x.shape[axis] - size) // step + 1, 1) * step
    return move_axis(gather(x, axis, starts + iota(size), clamps=True), axis + 1, -1)
