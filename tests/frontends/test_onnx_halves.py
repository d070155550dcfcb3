"""What lies between the nodes of a float16 model is float32, as in onnxruntime."""

import numpy as np
import onnx
import pytest
from engines import graph_of, tensor
from frontends.harness import check, outputs_of, parse

from planish.ir.types import F16, F32, HALVES
from planish.ops import MatMul
from planish.ops.build import concat, matmul
from planish.passes.halves import widen_halves

LARGE = np.random.default_rng(0).normal(size=(3, 40)) * 400


@pytest.mark.parametrize(
    "body",
    [
        """m = ReduceMean <axes = [0]> (x)  d = Sub(x, m)  s = Mul(d, d)  v = ReduceMean <axes = [0]> (s)
        r = Sqrt(v)  y = Div(d, r)""",
        "s = ReduceSumSquare <axes = [1]> (x)  r = Sqrt(s)  y = Div(x, r)",
        "t = Transpose(x)  g = MatMul(x, t)  p = MatMul(g, x)  n = ReduceL1(p)  y = Div(p, n)",
        "s = Mul(x, x)  t = Transpose(s)  c = Concat <axis = 0> (t, t)  m = ReduceMax <axes = [0]> (c)  y = Sqrt(m)",
    ],
)
def test_large_values_on_the_way(body):
    model = parse("float16[n, 40] x", body, opset=17)
    want = outputs_of(parse("float[n, 40] x", body, opset=17), LARGE.astype(F16))[0]
    np.testing.assert_allclose(outputs_of(model, LARGE)[0], want, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    ("operator", "x", "w"),
    [("Gemm", (3, 2), (2, 2)), ("Conv", (1, 2, 3), (2, 2, 1)), ("ConvTranspose", (1, 2, 3), (2, 2, 1))],
)
def test_a_product_gets_its_bias_before_it_rounds(operator, x, w):
    model = parse(f"float16{list(x)} x", f"y = {operator}(x, w, b)")
    for name, array in ("w", np.full(w, 200, F16)), ("b", np.full(2, -60000, F16)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    assert (outputs_of(model, np.full(x, 200))[0] == 20000).all()


@pytest.mark.parametrize("operator", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_a_fused_norm_of_a_sum_that_overflows(operator):
    model = parse("float16[1, 2, 8] x, float16[1, 2, 8] s, float16[8] g", f"y = com.microsoft.{operator}(x, s, g)")
    model.opset_import.add(domain="com.microsoft", version=1)
    x = 40000 + 4000 * np.random.default_rng(0).normal(size=(1, 2, 8))
    check(model, [x, x, np.ones(8)])


def test_a_cast_rounds_only_if_the_model_casts_straight_back():
    body = "h = Cast <to = 10> (x)  y = Cast <to = 1> (h)  d = Add(h, h)  m = ReduceMean(d)  z = Cast <to = 1> (m)"
    y, z = outputs_of(parse("float[n] x", body, "y, z"), [1.0001, 99999])
    assert y.tolist() == [1, np.inf] and z.tolist() == [100000]


@pytest.mark.parametrize("level", [10, 1e-4])
def test_a_norm_of_constants(level):
    body = "s = Mul(w, w)  t = ReduceSum(s)  r = Sqrt(t)  u = Div(w, r)  y = Mul(x, u)"
    model = parse("float16[1] x", body)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(900, level, F16), "w"))
    np.testing.assert_allclose(outputs_of(model, [1])[0], 1 / 30, rtol=1e-3)


def test_a_device_that_multiplies_halves_gets_them_and_a_cache_is_not_widened():
    def function(past, x, w):
        present = concat([past, x * x], 0)
        return present, matmul(present, w)

    types = tensor("p", 4, dtype=F16), tensor(1, 4, dtype=F16), tensor(4, 4, dtype=F16)
    graph = widen_halves(graph_of(function, *types), HALVES)
    (product,) = (node for node in graph.nodes if isinstance(node.op, MatMul))
    assert (product.inputs[0], product.output.dtype) == (graph.outputs[0], F32)
    assert graph.outputs[0].operands[0] is graph.inputs[0]
