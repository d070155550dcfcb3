"""The operators of ai.onnx.ml that take or give maps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from planish.errors import ModelError
from planish.frontends.onnx.flattening import as_tensor
from planish.frontends.onnx.maps import Map, Maps
from planish.frontends.onnx.operators.lookups import places_among
from planish.frontends.onnx.operators.scores import ML, as_rows, class_labels
from planish.frontends.onnx.registry import onnx_op
from planish.frontends.shared.basics import Ints, expect_choice, refuse_any, with_axis
from planish.ir.graph import Value
from planish.ir.types import F32, F64, I64, STRING
from planish.ops import Scatter, strings
from planish.ops.build import apply, cast, concat, full, gather, iota, sliced
from planish.ops.checks import expect, require_equal
from planish.ops.folding import constant


def _as_map(item: Any) -> Map:
    if not isinstance(item, Map):
        raise ModelError("the input must be a map")
    return item


def _spread(values: Value, places: Value, size: int, filler: Value) -> Value:
    """Put values at their places in a vector. Those at `size` are dropped."""
    sources = Scatter(0)(full([size + 1], 0, I64), iota(values.shape[0]) + 1, places)
    return gather(concat([filler, values], 0), 0, sliced(sources, 0, 0, size), clamps=True)


@onnx_op("ZipMap", domain=ML, tensors_only=False)
def zip_map(x: Any, *, classlabels_int64s: Ints = (), classlabels_strings: Sequence[str] = ()) -> Maps:
    labels, rows = class_labels(classlabels_int64s, classlabels_strings), as_rows(as_tensor("the input", x), F32)
    require_equal(rows.shape[1], len(labels), "there are {} scores for {} labels")
    # onnxruntime's dicts are in the order of their keys.
    keys, columns = zip(*sorted({label: column for column, label in enumerate(labels.tolist())}.items()))
    is_in_order = columns == tuple(range(len(labels)))
    return Maps(keys, rows if is_in_order else gather(rows, 1, constant(columns, I64)))


@onnx_op("DictVectorizer", domain=ML, tensors_only=False)
def dict_vectorizer(x: Any, *, int64_vocabulary: Ints = (), string_vocabulary: Sequence[str] = ()) -> Value:
    given, vocabulary = _as_map(x), class_labels(int64_vocabulary, string_vocabulary)
    words, columns = np.unique(vocabulary, return_inverse=True)
    filler = constant([""] if given.values.dtype == STRING else [0], given.values.dtype)
    spread = _spread(given.values, places_among(words, given.keys), len(words), filler)
    return with_axis(gather(spread, 0, constant(columns, I64)), 0)


@onnx_op("CastMap", domain=ML, tensors_only=False)
def cast_map(x: Any, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> Value:
    dtypes = {"TO_FLOAT": F32, "TO_INT64": I64, "TO_STRING": STRING}
    expect_choice("cast_to", cast_to, dtypes)
    expect_choice("map_form", map_form, ("DENSE", "SPARSE"))
    keys, values, dtype = _as_map(x).keys, _as_map(x).values, dtypes[cast_to]
    expect(keys.dtype == I64, "the map's keys must be integers")
    # The spellings of numbers, and of the filler, are onnxruntime's.
    if values.dtype == STRING != dtype:
        values = strings.ParseNumbers(F64 if dtype == F32 else I64)(values)
    elif dtype == STRING != values.dtype:
        values = strings.FormatNumbers(decimals=6)(cast(values, F64))
    values = values if dtype == STRING else cast(values, dtype)
    if map_form == "SPARSE":
        expect(max_map > 0, f"max_map must be positive, but is {max_map}")
        refuse_any(keys < 0, "a key of the map is negative")
        filler = constant(["0.f"] if dtype == STRING else [0], dtype)
        values = _spread(values, apply("min", keys, max_map), max_map, filler)
    return with_axis(values, 0)
