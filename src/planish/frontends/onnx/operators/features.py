"""The operators of ai.onnx.ml that prepare features."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from planish.frontends.onnx.registry import onnx_op
from planish.frontends.shared.basics import Ints, expect_choice, expect_rank, is_nan
from planish.ir.graph import Value
from planish.ir.types import F32, FLOATS, I64, NUMBERS, STRING, Array, DType
from planish.ops.build import apply, cast, gather, iota, reduce, reshape, where
from planish.ops.checks import expect, expect_dtype, require_broadcastable
from planish.ops.folding import constant

_DOMAIN = "ai.onnx.ml"


@onnx_op("Binarizer", domain=_DOMAIN)
def binarizer(x: Value, *, threshold: float = 0.0) -> Value:
    expect_dtype(NUMBERS, x.type)
    return cast((x if x.dtype in FLOATS else cast(x, F32)) > threshold, x.dtype)


@onnx_op("ArrayFeatureExtractor", domain=_DOMAIN)
def array_feature_extractor(x: Value, indices: Value) -> Value:
    expect_rank("the input", x, 1)
    rows = reshape(x, (1, *x.shape)) if x.rank == 1 else x
    return gather(rows, -1, reshape(indices, [indices.type.size]), wraps=False)


@onnx_op("Scaler", domain=_DOMAIN)
def scaler(x: Value, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)) -> Value:
    for numbers in (offset, scale):
        require_broadcastable((len(numbers),), x.shape)
    x = x if x.dtype in FLOATS else cast(x, F32)
    return cast((x - constant(offset, x.dtype)) * constant(scale, x.dtype), F32)


@onnx_op("Normalizer", domain=_DOMAIN)
def normalizer(x: Value, *, norm: str = "MAX") -> Value:
    expect_choice("norm", norm, ("MAX", "L1", "L2"))
    x = cast(x, F32)
    if norm == "L2":
        divisor = apply("sqrt", reduce("add", x * x, [-1]))
    else:
        divisor = reduce("max", x, [-1]) if norm == "MAX" else reduce("add", apply("abs", x), [-1])
    return where(apply("eq", divisor, 0), x, x / divisor)


def _given(name: str, forms: Mapping[DType | None, Any]) -> Array:
    arrays = [np.asarray(data, dtype).reshape(-1) for dtype, data in forms.items() if data is not None]
    expect(len(arrays) == 1, f"the {name} must be given in one form, not in {len(arrays)}")
    return arrays[0]


@onnx_op("LabelEncoder", since=2, domain=_DOMAIN)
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
    keys = constant(_given("keys", {F32: keys_floats, I64: keys_int64s, STRING: keys_strings, None: keys_tensor}))
    values = _given("values", {F32: values_floats, I64: values_int64s, STRING: values_strings, None: values_tensor})
    plain = default_string if values.dtype == STRING else default_float if values.dtype in FLOATS else default_int64
    default = np.asarray(plain if default_tensor is None else default_tensor).astype(values.dtype).reshape(-1)
    expect(keys.shape == values.shape and default.size == 1, "there must be one value for each key, and one default")
    column = reshape(x, (*x.shape, 1))
    hits = apply("eq", column, keys)
    if x.dtype in FLOATS:
        hits = hits | (is_nan(column) & is_nan(keys))
    last = reduce("max", where(hits, iota(len(values)) + 1, 0), [-1], keep_axes=False)
    return gather(constant(np.concatenate([default, values])), 0, last, clamps=True)
