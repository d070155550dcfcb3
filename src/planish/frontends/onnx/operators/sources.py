"""Constants, and tensors made from sizes."""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from planish.errors import UnsupportedError
from planish.frontends.onnx.flattening import Item, for_each_length
from planish.frontends.onnx.reading import dtype_of
from planish.frontends.onnx.registry import onnx_op
from planish.frontends.shared.basics import Ints, integer, positions, scalar, size_list, widen
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Value
from planish.ir.types import F32, F64, I64, INTEGERS, NUMBERS, STRING, Array
from planish.ops import Cast
from planish.ops.build import apply, broadcast, cast, dims_of, iota, known_dims, settled, where
from planish.ops.checks import expect, expect_dtype, require
from planish.ops.folding import SMALL, array_of, constant, sizes


@onnx_op("Constant")
def constant_(
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_string: str | None = None,
    value_strings: Sequence[str] | None = None,
) -> Value:
    forms = {
        None: (value, sparse_value),
        I64: (value_int, value_ints),
        F32: (value_float, value_floats),
        STRING: (value_string, value_strings),
    }
    given = [constant(data, dtype) for dtype, pair in forms.items() for data in pair if data is not None]
    expect(len(given) == 1, f"a constant needs one value, but has {len(given)}")
    return given[0]


@onnx_op("Shape")
def shape(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return sizes(x.shape[start:end])


@onnx_op("Size")
def size(x: Value) -> Value:
    return sizes(x.type.size)


@onnx_op("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Array | None = None) -> Item:
    fill = constant(0, F32) if value is None else scalar("value", constant(value))
    return for_each_length(shape, lambda shape: broadcast(fill, size_list("the shape", shape)))


@onnx_op("EyeLike")
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    expect(x.rank == 2, f"the input must be a matrix, but is {x.type}")
    return cast(apply("eq", positions(x, 1) - positions(x, 0), k), x.dtype if dtype is None else dtype_of(dtype))


@onnx_op("Range")
def range_(start: Value, limit: Value, delta: Value, *, stash_type: int = TensorProto.FLOAT) -> Value:
    if dtype_of(stash_type) != F32:
        raise UnsupportedError(f"stash_type={stash_type}; half-precision ranges are always computed in float32")
    dtype = expect_dtype(NUMBERS, start.type, limit.type, delta.type)
    start, limit, delta = scalar("start", start), scalar("limit", limit), scalar("delta", delta)
    require(integer("delta", cast(~apply("eq", delta, 0), I64)) - 1, "the step of a range must not be 0")
    count = _range_length(start, limit, delta)
    # Short ranges are often lists of axes, which must be constants.
    steps = constant(np.arange(count), I64) if isinstance(count, int) and count <= SMALL else iota(count)
    steps = cast(steps, widen(start).dtype)
    steps = steps if _whole_number(delta) == 1 else steps * widen(delta)
    return cast(steps if _whole_number(start) == 0 else steps + widen(start), dtype)


def _range_length(start: Value, limit: Value, delta: Value) -> Dim:
    first, last, step = map(_whole_number, (start, limit, delta))
    if first is not None and last is not None and isinstance(step, int):
        return settled(dims.maximum(dims.ceildiv(last - first if step > 0 else first - last, abs(step)), 0))
    if start.dtype in INTEGERS:
        span, delta = cast(limit, I64) - cast(start, I64), cast(delta, I64)
        count = (span + where(delta > 0, delta - 1, delta + 1)) / delta
    else:
        count = apply("ceil", (cast(limit, F64) - cast(start, F64)) / cast(delta, F64))
    return dims_of(apply("max", cast(count, I64), 0), low=0)[0]


def _whole_number(x: Value) -> Dim | None:
    """A scalar as a dimension, also where it is a size that was cast to a float."""
    if x.dtype in INTEGERS:
        return known_dims(x)[0]
    if (array := array_of(x)) is not None:
        return int(array) if float(array).is_integer() else None
    if x.op in (Cast(F32), Cast(F64)) and x.operands[0].dtype in INTEGERS:
        return _whole_number(x.operands[0])
    return None
