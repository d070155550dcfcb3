"""The operators of onnxruntime's quantiser, against onnxruntime. It rounds in another order, so a tie may differ."""

import numpy as np
import onnxruntime
import pytest
from frontends.harness import parse
from onnx import helper

import planish

PICTURE = (2, 5, 7, 6)
OVERHANGING = "kernel_shape = [4, 3], strides = [2, 2], ceil_mode = 1"


def model_of(node, shapes, dtype):
    inputs = ", ".join(
        f"{dtype}[{', '.join(f'{name}{i}' for i in range(len(s)))}] {name}" for name, s in shapes.items()
    )
    zeros = {"za": 3, "zb": 100, "zy": 11}
    constants = [
        "float sa = {0.0213}, float sb = {0.0171}, float sy = {0.0317}, float small = {0.00390625}",
        "float[4] columns = {0.001, 0.002, 0.0007, 0.0003}, int32[4] bias = {700, -9000, 0, 31}",
        f"{dtype}[4] zeros = {{1, 0, 17, 64}}, bool[6] flags = {{1, 0, 0, 1, 1, 0}}",
        *(f"{dtype} {name} = {{{zero}}}" for name, zero in zeros.items()),
    ]
    model = parse(inputs, f"y = com.microsoft.{node}", constants=", ".join(constants))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(
    ("node", "shapes"),
    [
        ("QLinearAdd(a, sa, za, b, sb, zb, sy, zy)", {"a": PICTURE, "b": (5, 1, 6)}),
        ("QLinearMul(a, sa, za, b, sb, zb, sy, zy)", {"a": PICTURE, "b": (2, 5, 1, 1)}),
        ("QLinearSigmoid(a, sa, zb, small, zy)", {"a": PICTURE}),
        ("QLinearLeakyRelu <alpha = 0.2> (a, sa, zb, sy, zy)", {"a": PICTURE}),
        ("QLinearSoftmax <opset = 13, axis = 1> (a, sa, za, small, zy)", {"a": PICTURE}),
        ("QLinearSoftmax <opset = 12, axis = 2> (a, sa, za, small, zy)", {"a": PICTURE}),
        ("QLinearSoftmax <opset = 12> (a, sa, za, small, zy)", {"a": PICTURE}),
        ("QLinearGlobalAveragePool(a, sa, za, sb, zy)", {"a": PICTURE}),
        ("QLinearGlobalAveragePool <channels_last = 1> (a, sa, za, sb, zy)", {"a": PICTURE}),
        ("QLinearAveragePool <kernel_shape = [3, 2], pads = [1, 0, 1, 1]> (a, sa, za, sb, zy)", {"a": PICTURE}),
        (
            "QLinearAveragePool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], count_include_pad = 1,"
            " channels_last = 1> (a, sa, za, sb, zy)",
            {"a": PICTURE},
        ),
        *(
            (f"QLinearAveragePool <{OVERHANGING}, {more}> (a, sa, za, sb, zy)", {"a": PICTURE})
            for more in [
                "pads = [1, 0, 1, 0]",
                "count_include_pad = 1",
                "count_include_pad = 1, channels_last = 1, pads = [1, 1, 1, 0]",
            ]
        ),
        ("QLinearConcat <axis = -3> (sy, zy, a, sa, za, b, sy, zy)", {"a": PICTURE, "b": (2, 3, 7, 6)}),
        ("QLinearWhere(flags, a, sa, za, b, sb, zb, sy, zy)", {"a": PICTURE, "b": PICTURE}),
        ("QGemm <transB = 1> (a, sa, za, b, columns, zeros, bias, sy, zy)", {"a": (50, 9), "b": (4, 9)}),
        ("QGemm <transA = 1, alpha = 0.5> (a, sa, za, b, sb, zb, bias)", {"a": (9, 50), "b": (9, 4)}),
    ],
)
def test_against_onnxruntime(node, shapes, dtype):
    model, limits, rng = model_of(node, shapes, dtype), np.iinfo(dtype), np.random.default_rng(0)
    feed = {name: rng.integers(limits.min, limits.max, shape, dtype, endpoint=True) for name, shape in shapes.items()}
    (want,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    got = planish.compile(model, tune="off").run(feed)["y"]
    np.testing.assert_allclose(got, want, 1e-6, int(want.dtype.kind != "f"), strict=True)
    assert np.isclose(got, want).mean() > 0.98


def test_a_missing_zero_point_is_zero():
    model = model_of('QLinearAdd(a, sa, "", b, sa, "", sa)', {"a": (2,), "b": (2,)}, "int8")
    assert planish.compile(model).run({"a": [100, -3], "b": [100, 1]})["y"].tolist() == [127, -2]


def test_a_missing_scale_is_named():
    with pytest.raises(planish.ModelError, match=r"QLinearSigmoid.*'y_scale' is missing"):
        planish.compile(model_of("QLinearSigmoid(a, sa, za)", {"a": PICTURE}, "uint8"))
