"""Gathers and scatters, and what is made of them."""

from planish.errors import UnsupportedError
from planish.frontends.onnx.registry import onnx_op
from planish.frontends.shared.basics import (
    along,
    expect_choice,
    expect_rank,
    modulo,
    one_size,
    pick,
    position_in,
    refuse_any,
    with_axis,
)
from planish.frontends.shared.picking import element_indices, gather_elements, non_zero, true_positions
from planish.ir import dims
from planish.ir.graph import Value
from planish.ir.types import BOOL, F64, FLOATS, I64, INTEGERS, NUMBERS, U64
from planish.ops import Scatter
from planish.ops.build import apply, axis_of, cast, full, gather, iota, known_dims, reshape, sliced, where
from planish.ops.checks import expect, expect_dtype, require_equal
from planish.ops.folding import constant
from planish.ops.reductions import Combiner

_REDUCTIONS: dict[str, Combiner | None] = {"none": None, "add": "add", "mul": "mul", "min": "min", "max": "max"}
onnx_op("GatherElements")(gather_elements)
onnx_op("NonZero")(non_zero)


@onnx_op("Gather")
def gather_(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = axis_of(axis, x.rank)
    if indices.rank == 0 and indices.dtype in INTEGERS and (index := known_dims(indices)[0]) is not None:
        return pick(x, axis, position_in(index, x.shape[axis]))  # a view, which costs nothing
    return gather(x, axis, indices)


def _coordinates(indices: Value) -> list[Value]:
    """Split indices along their last axis, which holds one coordinate for each indexed axis."""
    expect_rank("the indices", indices, 1)
    depth = indices.shape[-1]
    if not isinstance(depth, int):
        raise UnsupportedError(f"the last size of the indices decides a rank, so it must be fixed, but is {depth}")
    return [pick(indices, -1, axis) for axis in range(depth)]


@onnx_op("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    coordinates = _coordinates(indices)
    expect(0 <= batch_dims < min(x.rank, indices.rank), f"batch_dims={batch_dims} leaves nothing to index")
    for a, b in zip(x.shape[:batch_dims], indices.shape):
        require_equal(a, b, "the data {} and the indices {} differ in their batch axes", x.shape, indices.shape)
    batch = [iota(indices.shape[axis], indices.rank - 2 - axis) for axis in range(batch_dims)]
    return gather(x, 0, *batch, *coordinates)


@onnx_op("Scatter")
@onnx_op("ScatterElements")
def scatter_elements(x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none") -> Value:
    return _scatter(x, updates, element_indices(x, indices, axis), reduction)


@onnx_op("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    if coordinates := _coordinates(indices):
        return _scatter(x, updates, coordinates, reduction)
    # An index without coordinates stands for the whole tensor.
    zeros = full(indices.shape[:-1], 0, I64)
    return reshape(_scatter(reshape(x, (1, *x.shape)), updates, [zeros], reduction), x.shape)


def _scatter(x: Value, updates: Value, indices: list[Value], reduction: str) -> Value:
    expect_choice("reduction", reduction, [*_REDUCTIONS, "mean"])
    if reduction != "mean":
        return Scatter(0, _REDUCTIONS[reduction])(x, updates, *indices)
    dtype = expect_dtype(NUMBERS, x.type, updates.type)
    wide = F64 if dtype in FLOATS else U64 if dtype == U64 else I64  # so that the sum does not overflow
    sums = Scatter(0, "add")(cast(x, wide), cast(updates, wide), *indices)
    counts = Scatter(0, "add")(full(x.shape, 1, wide), constant(1, wide), *indices)
    return cast((sums if dtype in FLOATS else sums - modulo(sums, counts)) / counts, dtype)


@onnx_op("TensorScatter")
def tensor_scatter(
    cache: Value, update: Value, write_indices: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    expect_choice("mode", mode, ("linear", "circular"))
    axis = axis_of(axis, cache.rank)
    expect(axis > 0 and update.rank == cache.rank, f"cannot write {update.type} into axis {axis} of {cache.type}")
    at = iota(update.shape[axis])
    if write_indices is not None:
        at = at + along(write_indices, 0, axis + 1)
    if mode == "circular":
        at = apply("rem", at, cache.shape[axis])
    members = (iota(cache.shape[outer], axis - outer) for outer in range(axis))
    return Scatter(0, wraps=False)(cache, update, *members, at)


@onnx_op("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    expect(condition.dtype == BOOL and condition.rank == 1, f"the condition must be flags, but is {condition.type}")
    if axis is None:
        x, axis = reshape(x, [x.type.size]), 0
    length = dims.minimum(condition.shape[0], x.shape[axis_of(axis, x.rank)])
    return gather(x, axis, true_positions(sliced(condition, 0, 0, length)), clamps=True)


@onnx_op("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    expect(values.shape == (2,), f"the values must be a pair, but are {values.type}")
    axis = axis_of(axis, indices.rank + 1)
    classes = one_size("depth", cast(depth, I64))
    hot = with_axis(cast(indices, I64), axis)
    hot = where(hot < 0, hot + classes, hot)
    return where(apply("eq", hot, iota(classes, indices.rank - axis)), pick(values, 0, 1), pick(values, 0, 0))


@onnx_op("ReverseSequence")
def reverse_sequence(x: Value, sequence_lens: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    expect_rank("the input", x, 2)
    expect({batch_axis, time_axis} == {0, 1}, "batch_axis and time_axis must be 0 and 1")
    require_equal(sequence_lens.type.size, x.shape[batch_axis], "there are {} lengths for a batch of {}")
    batch, time = iota(x.shape[batch_axis], 1 - batch_axis), iota(x.shape[time_axis], 1 - time_axis)
    lengths = along(cast(sequence_lens, I64), batch_axis, 2)
    refuse_any(lengths < 0, "sequence_lens must not be negative")
    time = where(time < lengths, lengths - 1 - time, time)
    return gather(x, 0, *((time, batch) if batch_axis else (batch, time)))
