import numpy as np
import pytest
from frontends.harness import check, outputs_of, parse


@pytest.mark.parametrize("name", ["Sum", "Prod", "Min", "Max", "Mean", "SumSquare", "L1", "L2", "LogSumExp"])
def test_reductions(name):
    check(parse("float[l, m, n] x", f"y = Reduce{name} <axes = [0, -1], keepdims = 0> (x)", opset=11), [(2, 3, 4)])
    check(parse("float[l, m, n] x", f"y = Reduce{name}(x, axes)", constants="int64[1] axes = {1}"), [(2, 3, 4)])
    check(parse("int32[m, n] x", f"y = Reduce{name}(x)"), [[[1, 7], [3, 2]]])


def test_no_axes_may_mean_none():
    model = parse("float[n] x", "y = ReduceSumSquare <noop_with_empty_axes = 1> (x)")
    assert outputs_of(model, [2, -3])[0].tolist() == [4, 9]


def test_log_sum_exp_survives_extremes():
    model = parse("float[m, n] x", "y = ReduceLogSumExp <axes = [1], keepdims = 0> (x)", opset=13)
    (y,) = outputs_of(model, [[1000, 1000], [-np.inf, -np.inf], [np.inf, 0]])
    np.testing.assert_allclose(y, [1000 + np.log(2), -np.inf, np.inf])


def test_a_half_precision_mean_does_not_overflow():
    assert outputs_of(parse("float16[n] x", "y = ReduceMean(x)"), [1000] * 100)[0] == 1000


@pytest.mark.parametrize("name", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("last", [0, 1])
def test_ties_in_searches(name, last):
    check(parse("int32[m, n] x", f"y = {name} <axis = -1, keepdims = 0, select_last_index = {last}> (x)"), [(6, 12)])


@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize("reverse", [0, 1])
def test_cumulative_sums(exclusive, reverse):
    body = f"y = CumSum <exclusive = {exclusive}, reverse = {reverse}> (x, axis)"
    check(parse("float[m, n] x", body, constants="int32 axis = {-1}"), [(2, 5)], [(2, 1)], [(2, 0)])


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_with_ties_and_a_run_time_k(largest):
    model = parse("int32[m, n] x, int64[1] k", f"y, i = TopK <axis = 0, largest = {largest}> (x, k)", "y, i")
    check(model, [(12, 3), [5]], [(4, 3), [4]], [(4, 3), [0]])


@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_flattens_only_in_old_opsets(name, opset):
    check(parse("float[l, m, n] x", f"y = {name} <axis = 1> (x) z = {name}(x)", "y, z", opset), [(2, 3, 4)])


@pytest.mark.parametrize(("a", "b"), [((3,), (3,)), ((3,), (2, 3, 4)), ((2, 4, 3), (3,)), ((2, 1, 4, 3), (5, 3, 2))])
def test_matmul(a, b):
    inputs = ", ".join(f"float[{', '.join('?' * len(shape))}] {name}" for name, shape in (("a", a), ("b", b)))
    check(parse(inputs, "y = MatMul(a, b)"), [a, b])


@pytest.mark.parametrize(("factors", "want"), [("alpha = 0.125, beta = 0.0", 12800), ("beta = -2.0", 2432)])
def test_gemm_in_half_precision_scales_before_it_rounds(factors, want):
    model = parse("float16[m, k] a, float16[1] c", f"y = Gemm <{factors}, transB = 1> (a, a, c)")
    assert outputs_of(model, np.full((1, 64), 40), [49984])[0].tolist() == [[want]]


def test_gemm():
    body = "y = Gemm <alpha = 0.5, beta = -2.0, transA = 1, transB = 1> (a, b, c)"
    check(
        parse("float[k, m] a, float[n, k] b, float[?, ?] c", body), [(3, 2), (4, 3), (1, 4)], [(3, 2), (4, 3), (2, 1)]
    )


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("ij,jk,kl", [(2, 3), (3, 4), (4, 5)]),
        ("...ij,...j->i...", [(2, 1, 3, 4), (1, 5, 4)]),
        ("iji,k->kj", [(3, 2, 3), (4,)]),
        ("ba, aC", [(2, 3), (3, 4)]),
        ("ij,ij->", [(2, 3), (2, 1)]),
        ("i,i,i->i", [(3,), (3,), (3,)]),
        ("ii", [(3, 3)]),
    ],
)
def test_einsum(equation, shapes):
    names = "abc"[: len(shapes)]
    inputs = ", ".join(f"float[{', '.join('?' * len(shape))}] {name}" for name, shape in zip(names, shapes))
    check(parse(inputs, f'y = Einsum <equation = "{equation}"> ({", ".join(names)})'), shapes, oracle="reference")


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("y = BatchNormalization <epsilon = 0.3> (x, gain, bias, bias, variance)", 9),
        ("y = InstanceNormalization(x, gain, bias)", 21),
        ("y = GroupNormalization <num_groups = 2> (x, gain, bias)", 21),
        ("s = Shape <start = 2> (x) g = Expand(gain, s) y = LayerNormalization <axis = 2> (x, g, g)", 21),
        ("a, b, c = LayerNormalization(x, gain) y = Sum(a, b, c)", 21),
        ("y = RMSNormalization(x, gain)", 23),
        ("y = LpNormalization <axis = 1, p = 1> (x)", 21),
        ("y = MeanVarianceNormalization(x)", 21),
        ("y = LRN <size = 3, alpha = 0.5> (x)", 21),
    ],
)
def test_norms(body, opset):
    inputs = "float[n, 4, h, 4] x, float[4] gain, float[4] bias, float[4] variance"
    check(parse(inputs, body, opset=opset), [(2, 4, 3, 4), (4,), (4,), [1, 2, 0.1, 0]])
