"""Random operators."""

from onnx import TensorProto

from planish.frontends.onnx.reading import dtype_of
from planish.frontends.onnx.registry import onnx_op
from planish.frontends.shared.basics import Ints, expect_floats, integer, is_nan, scalar, widen
from planish.frontends.shared.picking import insertion_points
from planish.frontends.shared.random import between, normal, uniform
from planish.ir.dims import Shape
from planish.ir.graph import Value
from planish.ir.types import BOOL, F64, I32, I64, DType
from planish.ops import Scan
from planish.ops.build import apply, cast, full, known_dims, reduce, sliced, where
from planish.ops.checks import expect, require
from planish.ops.folding import constant


def _listed(shape: Ints) -> Shape:
    expect(min(shape, default=0) >= 0, f"the shape {list(shape)} has a negative size")
    return tuple(shape)


def _like(x: Value, dtype: int | None) -> DType:
    return x.dtype if dtype is None else dtype_of(dtype)


@onnx_op("RandomUniform")
def random_uniform(
    *, shape: Ints, dtype: int = TensorProto.FLOAT, high: float = 1.0, low: float = 0.0, seed: float | None = None
) -> Value:
    return between(_listed(shape), dtype_of(dtype), low, high, seed)


@onnx_op("RandomUniformLike")
def random_uniform_like(
    x: Value, *, dtype: int | None = None, high: float = 1.0, low: float = 0.0, seed: float | None = None
) -> Value:
    return between(x.shape, _like(x, dtype), low, high, seed)


@onnx_op("RandomNormal")
def random_normal(
    *, shape: Ints, dtype: int = TensorProto.FLOAT, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Value:
    return normal(_listed(shape), dtype_of(dtype), mean, scale, seed)


@onnx_op("RandomNormalLike")
def random_normal_like(
    x: Value, *, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Value:
    return normal(x.shape, _like(x, dtype), mean, scale, seed)


@onnx_op("Bernoulli")
def bernoulli(x: Value, *, dtype: int | None = None, seed: float | None = None) -> Value:
    expect_floats(x)
    return cast(uniform(x.shape, x.dtype, seed) < widen(x), _like(x, dtype))


@onnx_op("Multinomial")
def multinomial(x: Value, *, dtype: int = TensorProto.INT32, sample_size: int = 1, seed: float | None = None) -> Value:
    expect_floats(x)
    expect(x.rank == 2, f"the logits must be [batch, classes], but are {x.type}")
    expect(dtype_of(dtype) in (I32, I64), f"the result must be int32 or int64, not {dtype_of(dtype)}")
    batch, classes = x.shape
    require(classes - 1, "there is no class to draw in logits of shape {}", x.shape)
    cumulative = Scan("add", 1)(cast(apply("exp", widen(x) - reduce("max", widen(x), [1])), F64))
    marks = uniform((batch, *_listed([sample_size])), F64, seed) * sliced(cumulative, 1, classes - 1, 1)
    return cast(where(is_nan(marks), 0, insertion_points(cumulative, marks, right=True)), dtype_of(dtype))


@onnx_op("Dropout", since=7)
def dropout_7(x: Value, *, ratio: float = 0.5) -> tuple[Value, Value]:
    return x, full(x.shape, 1, x.dtype)


@onnx_op("Dropout", since=10)
def dropout_10(x: Value, *, ratio: float = 0.5) -> tuple[Value, Value]:
    return x, full(x.shape, True, BOOL)


@onnx_op("Dropout", since=12)
def dropout_12(
    x: Value, ratio: Value | None = None, training_mode: Value | None = None, *, seed: int | None = None
) -> tuple[Value, Value]:
    if training_mode is None or known_dims(training := cast(scalar("training_mode", training_mode), BOOL)) == [0]:
        return dropout_10(x)
    expect_floats(x)
    wide = widen(x)
    share = where(training, constant(0.5, wide.dtype) if ratio is None else cast(scalar("ratio", ratio), wide.dtype), 0)
    require(integer("ratio", cast((share >= 0) & (share < 1), I64)) - 1, "ratio must be at least 0 and under 1")
    kept = uniform(x.shape, x.dtype, seed) >= share
    return cast(wide * cast(kept, wide.dtype) / (1 - share), x.dtype), kept
