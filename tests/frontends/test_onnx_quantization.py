import ml_dtypes
import numpy as np
import onnx
import pytest
from frontends.harness import check, outputs_of, parse
from onnx import TensorProto, helper, numpy_helper

import planish

SMALL_FLOATS = [
    "FLOAT8E4M3FN",
    "FLOAT8E4M3FNUZ",
    "FLOAT8E5M2",
    "FLOAT8E5M2FNUZ",
    "FLOAT4E2M1",
    "FLOAT6E2M3",
    "FLOAT6E3M2",
]


@pytest.mark.parametrize("name", SMALL_FLOATS)
def test_small_floats_round_at_and_around_every_tie(name):
    code = TensorProto.DataType.Value(name)
    dtype = helper.tensor_dtype_to_np_dtype(code)
    numbers = np.unique(np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32))
    numbers = numbers[np.isfinite(numbers)]
    beyond = 2 * numbers[-1] - numbers[-2]
    numbers = np.array([-beyond, *numbers, beyond])
    ties = (numbers[1:] + numbers[:-1]) / 2
    special = [np.nan, np.inf, -np.inf, -0.0, 1e-45, -1e-30, 3e38]
    x = np.concatenate([numbers, ties, np.nextafter(ties, 0), np.nextafter(ties, ties * 2), special], dtype=np.float32)
    body = f"a = Cast <to = {code}> (x) b = Cast <to = {code}, saturate = 0> (x) c = Cast <to = 1> (b)"
    a, b, c = outputs_of(parse("float[n] x", body, "a, b, c", 28), x)
    assert a.tobytes() == np.clip(x, numbers[1], numbers[-2]).astype(dtype).tobytes()
    assert b.tobytes() == x.astype(dtype).tobytes()
    np.testing.assert_array_equal(c, b.astype(np.float32))


def test_a_double_rounds_once():
    (y,) = outputs_of(parse("double[n] x", "y = Cast <to = 17> (x)"), [17, 17 + 1e-9])
    assert y.astype(float).tolist() == [16, 18]


@pytest.mark.parametrize(
    ("attributes", "codes"),
    [
        ("", [0, 0, 127, 128, 128, 254, 254, 255]),
        (', round_mode = "down"', [0, 0, 127, 127, 127, 254, 254, 255]),
        (', round_mode = "nearest", saturate = 0', [255, 0, 127, 127, 128, 255, 255, 255]),
    ],
)
def test_powers_of_two(attributes, codes):
    model = parse("float[n] x", f"y = Cast <to = 24 {attributes}> (x)", opset=24)
    (y,) = outputs_of(model, [0, 2.0**-127, 1, 1.25, 1.5, 3e38, np.inf, np.nan])
    assert y.view(np.uint8).tolist() == codes


@pytest.mark.parametrize("name", ["INT4", "UINT4", "INT2", "UINT2"])
def test_small_integers_wrap(name):
    body = f"q = Cast <to = {TensorProto.DataType.Value(name)}> (x) y = Cast <to = 6> (q)"
    check(parse("int32[n] x", body, opset=25), [np.arange(-20, 20)], oracle="reference")


def test_floats_round_toward_zero_and_wrap_to_small_integers():
    (y,) = outputs_of(parse("float[n] x", "y = Cast <to = 22> (x)"), [-9, -8.5, -0.5, 2.6, 7.5, 8, np.nan])
    assert y.astype(int).tolist() == [7, -8, 0, 2, 7, -8, 0]


def test_packed_external_data(tmp_path):
    weights = np.arange(-8, 7).reshape(3, 5).astype(ml_dtypes.int4)
    model = parse("float s", "y = DequantizeLinear(w, s)")
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    y = planish.compile(tmp_path / "model.onnx").run({"s": np.array(2, np.float32)})["y"]
    np.testing.assert_array_equal(y, weights.astype(np.float32) * 2)


@pytest.mark.parametrize(
    ("parameters", "attributes", "shapes"),
    [
        ("", "axis = 1", [((3, 5), ()), ((0, 5), ())]),
        ("[m]", "axis = 0", [((3, 5), (3,)), ((1, 17), (1,))]),
        ("[n]", "axis = -1", [((3, 5), (5,))]),
        ("[m, k]", "axis = 1, block_size = 4", [((3, 8), (3, 2)), ((2, 9), (2, 3))]),
    ],
)
def test_there_and_back(parameters, attributes, shapes):
    body = f"q = QuantizeLinear <{attributes}> (x, s, z) y = DequantizeLinear <{attributes}> (q, s, z)"
    model, rng = (
        parse(f"float[m, n] x, float{parameters} s, int8{parameters} z", body, "q, y"),
        np.random.default_rng(0),
    )
    check(model, *([rng.integers(-300, 300, x) / 4, rng.choice([0.25, 0.5, 0.3], s), s] for x, s in shapes))


def test_whole_blocks_of_four_bits():
    body = """q = QuantizeLinear <axis = 0, block_size = 2, output_dtype = 22> (x, s)
        y = DequantizeLinear <axis = 0, block_size = 2> (q, s)"""
    check(parse("float[6, n] x, float[3, n] s", body), [(6, 5), (3, 5)], oracle="reference")


def test_scales_must_fit_the_blocks():
    model = parse("int8[2, 8] x, float[2, 3] s", "y = DequantizeLinear <block_size = 4> (x, s)")
    with pytest.raises(planish.ModelError, match="in blocks of 4"):
        planish.compile(model)


def test_dynamic_quantization():
    model = parse("float[m, n] x", "y, s, z = DynamicQuantizeLinear(x)", "y, s, z")
    check(model, [(5, 33)], [[[0, 0]]], [[[1, 2.5]]], [[[-3, -1]]])


def test_integer_products_are_exact():
    model = parse("uint8[b, m, k] x, uint8[k, n] w, uint8 p, uint8[n] q", "y = MatMulInteger(x, w, p, q)")
    check(model, [(2, 3, 5), (5, 7), 3, (7,)], [np.full((1, 1, 1001), 255), np.full((1001, 2), 255), 0, [0, 2]])


def test_zero_points_of_rows():
    model = parse("int8[2, 2] x, int8[2, 2] w, int8[2] p", "y = MatMulInteger(x, w, p)")
    assert outputs_of(model, [[5, 6], [7, 8]], np.eye(2), [1, 2])[0].tolist() == [[4, 5], [5, 6]]


def test_quantized_product():
    constants = "float s = {0.5}, float[3] t = {0.5, 0.25, 1.0}, int8 z = {1}, int8[3] p = {0, 0, 0}"
    model = parse("int8[m, 9] x, int8[9, 3] w", "y = QLinearMatMul(x, s, z, w, t, p, s, z)", constants=constants)
    check(model, [(20, 9), (9, 3)])


def test_quantized_convolutions():
    body = """y = QLinearConv <pads = [1, 0, 2, 1], group = 2> (x, s, z, w, t, z, s, z, b)
        sums = ConvInteger <pads = [1, 0, 2, 1], group = 2, strides = [2, 1]> (x, w, z, z)"""
    constants = "float s = {0.5}, float[2] t = {0.001, 0.0003}, uint8 z = {101}"
    model = parse("uint8[1, 4, h, v] x, uint8[2, 2, 3, 3] w, int32[2] b", body, "y, sums", constants=constants)
    check(model, [(1, 4, 5, 6), (2, 2, 3, 3), [900, -4000]])
