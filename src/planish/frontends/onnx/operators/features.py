"""The operators of ai.onnx.ml that prepare features."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from planish.frontends.onnx.operators.lookups import places_among
from planish.frontends.onnx.operators.scores import ML, class_labels
from planish.frontends.onnx.registry import onnx_op
from planish.frontends.shared.basics import Ints, expect_choice, expect_rank, is_nan, refuse_any, with_axis
from planish.ir import dims
from planish.ir.graph import Value
from planish.ir.types import F32, FLOATS, I64, NUMBERS, STRING, Array, DType
from planish.ops.build import apply, cast, concat, full, gather, iota, reduce, reshape, sliced, where
from planish.ops.checks import expect, expect_dtype, require_broadcastable
from planish.ops.folding import constant


@onnx_op("Binarizer", domain=ML)
def binarizer(x: Value, *, threshold: float = 0.0) -> Value:
    expect_dtype(NUMBERS, x.type)
    return cast((x if x.dtype in FLOATS else cast(x, F32)) > threshold, x.dtype)


@onnx_op("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(x: Value, indices: Value) -> Value:
    expect_rank("the input", x, 1)
    rows = reshape(x, (1, *x.shape)) if x.rank == 1 else x
    return gather(rows, -1, reshape(indices, [indices.type.size]), wraps=False)


@onnx_op("Scaler", domain=ML)
def scaler(x: Value, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)) -> Value:
    for numbers in (offset, scale):
        require_broadcastable((len(numbers),), x.shape)
    x = x if x.dtype in FLOATS else cast(x, F32)
    return cast((x - constant(offset, x.dtype)) * constant(scale, x.dtype), F32)


@onnx_op("Normalizer", domain=ML)
def normalizer(x: Value, *, norm: str = "MAX") -> Value:
    expect_choice("norm", norm, ("MAX", "L1", "L2"))
    x = cast(x, F32)
    if norm == "L2":
        divisor = apply("sqrt", reduce("add", x * x, [-1]))
    else:
        divisor = reduce("max", x, [-1]) if norm == "MAX" else reduce("add", apply("abs", x), [-1])
    return where(apply("eq", divisor, 0), x, x / divisor)


@onnx_op("Imputer", domain=ML)
def imputer(
    x: Value,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    expect_dtype(NUMBERS, x.type)
    expect_rank("the input", x, 1)
    is_float = x.dtype in FLOATS
    values, replaced = (
        (imputed_value_floats, replaced_value_float) if is_float else (imputed_value_int64s, replaced_value_int64)
    )
    expect(bool(values), f"there are no imputed values for {x.dtype}")
    require_broadcastable((len(values),), x.shape)
    return where(is_nan(x) if replaced != replaced else apply("eq", x, replaced), constant(values, x.dtype), x)


@onnx_op("FeatureVectorizer", domain=ML)
def feature_vectorizer(*inputs: Value, inputdimensions: Ints) -> Value:
    expect(len(inputs) == len(inputdimensions), f"there are {len(inputdimensions)} sizes for {len(inputs)} inputs")
    pieces = []
    for x, size in zip(inputs, inputdimensions):
        expect_dtype(NUMBERS, x.type)
        expect_rank("an input", x, 1)
        expect(size >= 0, f"a size is {size}")
        rows, width = (1, x.shape[0]) if x.rank == 1 else (x.shape[0], dims.product(x.shape[1:]))
        kept = dims.minimum(width, size)
        pieces += [cast(sliced(reshape(x, (rows, width)), 1, 0, kept), F32), full((rows, size - kept), 0, F32)]
    return concat([piece for piece in pieces if piece.shape[1] != 0] or pieces, 1)


def _mapped(x: Value, keys: Array, values: Array, default: Any) -> Value:
    fallback = np.asarray(default).astype(values.dtype).reshape(-1)
    expect(keys.shape == values.shape and fallback.size == 1, "there must be one value for each key, and one default")
    return gather(constant(np.concatenate([values, fallback])), 0, places_among(keys, x), clamps=True)


@onnx_op("OneHotEncoder", domain=ML)
def one_hot_encoder(x: Value, *, cats_int64s: Ints = (), cats_strings: Sequence[str] = (), zeros: int = 1) -> Value:
    categories = class_labels(cats_int64s, cats_strings)
    places = places_among(categories, x if x.dtype == STRING else cast(x, I64))
    if not zeros:
        refuse_any(apply("eq", places, len(categories)), "a value is in none of the categories")
    return cast(apply("eq", with_axis(places, -1), iota(len(categories))), F32)


@onnx_op("CategoryMapper", domain=ML)
def category_mapper(
    x: Value,
    *,
    cats_int64s: Ints,
    cats_strings: Sequence[str],
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Value:
    numbers, names = np.array(cats_int64s, I64), np.array(cats_strings, STRING)
    return (
        _mapped(x, names, numbers, default_int64) if x.dtype == STRING else _mapped(x, numbers, names, default_string)
    )


@onnx_op("LabelEncoder", domain=ML)
def numbering_label_encoder(
    x: Value, *, classes_strings: Sequence[str] = (), default_int64: int = -1, default_string: str = "_Unused"
) -> Value:
    return category_mapper(
        x,
        cats_int64s=range(len(classes_strings)),
        cats_strings=classes_strings,
        default_int64=default_int64,
        default_string=default_string,
    )


def _given(name: str, forms: Mapping[DType | None, Any]) -> Array:
    arrays = [np.asarray(data, dtype).reshape(-1) for dtype, data in forms.items() if data is not None]
    expect(len(arrays) == 1, f"the {name} must be given in one form, not in {len(arrays)}")
    return arrays[0]


@onnx_op("LabelEncoder", since=2, domain=ML)
def label_encoder(
    x: Value,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Array | None = None,
    keys_floats: Sequence[float] | None = None,
    keys_int64s: Ints | None = None,
    keys_strings: Sequence[str] | None = None,
    keys_tensor: Array | None = None,
    values_floats: Sequence[float] | None = None,
    values_int64s: Ints | None = None,
    values_strings: Sequence[str] | None = None,
    values_tensor: Array | None = None,
) -> Value:
    keys = _given("keys", {F32: keys_floats, I64: keys_int64s, STRING: keys_strings, None: keys_tensor})
    values = _given("values", {F32: values_floats, I64: values_int64s, STRING: values_strings, None: values_tensor})
    plain = default_string if values.dtype == STRING else default_float if values.dtype in FLOATS else default_int64
    return _mapped(x, keys, values, plain if default_tensor is None else default_tensor)
