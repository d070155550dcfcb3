import numpy as np
import pytest
from frontends.harness import check, outputs_of, parse

from planish.frontends.onnx import import_onnx
from planish.ir import dims
from planish.ops.checks import Check

SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -1.5, 0.5, 2.5]


@pytest.mark.parametrize(
    "operator",
    [
        "Relu", "LeakyRelu <alpha = 0.3>", "Elu <alpha = 2.0>", "Selu", "Celu <alpha = 0.5>", "HardSigmoid",
        "Softplus", "Softsign", "Mish", "Gelu", 'Gelu <approximate = "tanh">', "ThresholdedRelu <alpha = 0.4>", "Sign",
        "Reciprocal", "Round", "Sigmoid", "Erf", "Shrink <bias = 0.2>", "Dropout", "Identity", "HardSwish",
    ],
)  # fmt: skip
def test_functions_of_one_operand(operator):
    check(parse("float[n] x", f"y = {operator}(x)"), [(17,)], [(0,)], [[-200, -20, 20, 200]])


@pytest.mark.parametrize("operator", ["Relu", "LeakyRelu", "Elu", "HardSigmoid", "Softplus", "Sign", "Gelu"])
def test_nan_comes_out_where_it_went_in(operator):
    (y,) = outputs_of(parse("float[n] x", f"y = {operator}(x)"), [1, np.nan, -1])
    assert np.isnan(y).tolist() == [False, True, False]


@pytest.mark.parametrize("operator", ["IsNaN", "IsInf", "IsInf <detect_negative = 0>", "IsInf <detect_positive = 0>"])
def test_special_values(operator):
    check(parse("float[n] x", f"y = {operator}(x)"), [SPECIAL])


@pytest.mark.parametrize("operator", ["Add", "Div", "Max", "Mean", "Greater", "LessOrEqual", "Equal"])
def test_either_dynamic_size_may_broadcast(operator):
    model = parse("float[m, 1] a, float[n, 3] b", f"y = {operator}(a, b)")
    check(model, [(4, 1), (4, 3)], [(1, 1), (4, 3)], [(4, 1), (1, 3)], [(1, 1), (0, 3)])


@pytest.mark.parametrize("operator", ["Div", "Mod", "Mod <fmod = 1>"])
def test_signs_in_integer_division(operator):
    check(parse("int32[n] a, int32[n] b", f"y = {operator}(a, b)"), [[7, -7, 7, -7, 8, -8], [4, 4, -4, -4, -4, 4]])
    body = f"n = Shape(x) d = Sub(n, five) y = {operator}(d, two)"
    check(parse("float[n] x", body, constants="int64 five = {5}, int64 two = {2}"), [(2,)], [(5,)], [(8,)])


@pytest.mark.parametrize(("base", "exponent"), [("float", "int64"), ("int32", "float"), ("int64", "int32")])
def test_powers_of_mixed_types(base, exponent):
    check(parse(f"{base}[n] a, {exponent}[n] b", "y = Pow(a, b)"), [[2, -3, 9], [5, 3, 0.5]])


def test_clip_in_both_forms():
    check(parse("float[n] x", "y = Clip <min = -0.5, max = 0.2> (x)", opset=7), [(9,)])
    check(parse("float[n] x, float high", 'y = Clip(x, "", high)'), [(9,), 0.3])
    check(parse("float[n] x, float low, float high", "y = Clip(x, low, high)"), [(9,), 1, -1], [SPECIAL, -1, 1])


def test_casts():
    body = "i = Cast <to = 6> (x) b = Cast <to = 9> (x) h = Cast <to = 10> (x) y = CastLike(b, x)"
    check(parse("float[n] x", body, "i, b, h, y"), [[-2.7, 0, 0.4, 1000.1]])


def test_no_formula_grows_with_the_number_of_unnamed_batches():
    def chain(count):
        inputs = ", ".join(f"float[?, 2] x{i}" for i in range(count))
        half = ", ".join(f"x{i}" for i in range(count // 2))
        adds = " ".join(f"t{i + 1} = Add(t{i}, x{i})" for i in range(count // 2, count))
        return parse(inputs, f"t{count // 2} = Sum({half}) {adds}", f"t{count}")

    graph = import_onnx(chain(40))
    assert max(len(dims.symbols(node.op.condition)) for node in graph.nodes if isinstance(node.op, Check)) <= 8
    (batch, _) = graph.interface.outputs[0].shape
    assert batch == f"broadcast({', '.join(sorted(f'x{i}_0' for i in range(40)))})"
    check(chain(9), [(1, 2)] * 8 + [(3, 2)], [(0, 2), (1, 2), (0, 2)] * 3)
