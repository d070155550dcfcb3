"""Each way to run a layer in fewer bits: its usual error, and the inputs that could break it."""

import numpy as np
import pytest
from engines import assert_close, build, graph_of, random, tensor

from planish.ir.types import BF16, BOOL, F16, F32, I8, I16, I64
from planish.ir.verify import verify
from planish.numerics import relative_error
from planish.ops import Attention, Conv, MatMul, WindowAxis
from planish.ops.build import apply, matmul
from planish.ops.folding import constant
from planish.ops.interpreter import interpret
from planish.ops.products import FastProducts
from planish.passes.quantization.integers import Seen
from planish.passes.quantization.layers import Quantizer, modes_for

ERRORS = {"f16": 5e-4, "int16": 8e-4, "bf16": 4e-3, "int8": 2e-2}
SHORTS = FastProducts(short_rate=2)
OTHERS = FastProducts((F16, BF16), I8, short_rate=2)


def dense(weights):
    return graph_of(lambda x: matmul(x, constant(weights, F32)), tensor("rows", weights.shape[-2]))


def convolution(groups=1):
    window = (WindowAxis(3, 1, 1, 1, 6), WindowAxis(3, 2, 1, 1, 4))
    return graph_of(lambda x: Conv(window, groups)(x, constant(random((6, 8 // groups, 3, 3)))), tensor("n", 8, 6, 7))


def pointwise(stride=1, before=0, outputs=7):
    window = (WindowAxis(1, stride, 1, 0, 6 // stride), WindowAxis(1, stride, 1, before, outputs))
    return graph_of(lambda x: Conv(window)(x, constant(random((6, 8, 1, 1)))), tensor("n", 8, 6, 7))


def lowered(graph, mode, products=SHORTS, seen=None, checked=True):
    """`seen` is an input to calibrate on."""
    mix = {node: mode for node in graph.nodes if mode in modes_for(node, products, lowers_attention=True)}
    fitted = {}
    if seen is not None:
        rows = np.moveaxis(seen, 1, -1).reshape(-1, seen.shape[1])
        fitted = dict.fromkeys(mix, Seen(rows, checked))
    result = Quantizer(products, fitted).apply(graph, mix)
    verify(result)
    assert mix
    return result


def results(graph, mode, x, **options):
    """Those of the lowered graph's engine, and the right ones."""
    return build(lowered(graph, mode, **options)).run({"x0": x})["y0"], interpret(graph, {"x0": x})["y0"]


@pytest.mark.parametrize("products", [SHORTS, OTHERS])
@pytest.mark.parametrize("mode", ERRORS)
def test_usual_errors(mode, products):
    for graph, shape in [(dense(random((150, 20))), (9, 150)), (convolution(groups=2), (2, 8, 6, 7))]:
        assert 0 < relative_error(*results(graph, mode, random(shape), products=products)) < ERRORS[mode]


@pytest.mark.parametrize("mode", ["int16", "int8"])
def test_each_row_has_its_own_scale_and_its_own_faults(mode):
    sizes = np.array([1, 1e-30, 1e30, 1e-22, 0, 1, 1, 1], F32)
    x = random((8, 70)) * sizes[:, None]
    x[5, 3], x[6, 69] = np.nan, -np.inf
    got, wanted = results(dense(random((70, 20))), mode, x)
    assert max(relative_error(got[row], wanted[row]) for row in (0, 1, 2, 3, 4, 7)) < ERRORS[mode]
    assert np.isnan(got[5:7]).all()


@pytest.mark.parametrize("mode", ["int16", "int8"])
def test_each_picture_has_its_own_scale_and_its_own_faults(mode):
    x = random((4, 8, 6, 7)) * np.array([1e-25, 1e25, 0, 1], F32).reshape(4, 1, 1, 1)
    x[3, 2, 1, 1] = np.nan
    got, wanted = results(convolution(), mode, x)
    assert max(map(relative_error, got[:3], wanted[:3])) < ERRORS[mode]
    assert relative_error(got[3], wanted[3]) < ERRORS[mode]  # with NaN in the same places


@pytest.mark.parametrize("mode", ERRORS)
def test_columns_of_any_size(mode):
    weights = random((70, 5)) * np.array([1, 1e-9, 1e9, 0, 1e-25], F32)
    got, wanted = results(dense(weights), mode, random((30, 70)))
    assert max(map(relative_error, got.T, wanted.T)) < ERRORS[mode]


@pytest.mark.parametrize("depth", [1, 2, 5, 4099])
def test_sums_of_shorts_cannot_overflow(depth):
    """They are greatest where a row is parallel to a column."""
    weights = np.stack([np.ones(depth), -np.ones(depth), np.eye(1, depth)[0], random((depth,))], axis=1).astype(F32)
    graph = dense(weights)
    (product,) = (node for node in lowered(graph, "int16").nodes if isinstance(node.op, MatMul))
    assert [x.dtype for x in product.inputs] == [I16, I16]
    got, wanted = results(graph, "int16", weights.T.copy())
    lengths = np.linalg.norm(weights, axis=0)
    assert (np.abs(got - wanted) <= 2e-3 * np.outer(lengths, lengths)).all()


def test_windows_of_shorts_cannot_overflow():
    graph = graph_of(
        lambda x: Conv((WindowAxis(9, 1, 1, 4, 12),))(x, constant(np.ones((2, 8, 9), F32))), tensor(1, 8, 12)
    )
    assert_close(*results(graph, "int16", np.ones((1, 8, 12), F32)), tolerance=1e-3)


def test_smoothing_tames_outlier_channels():
    x, weights = random((200, 64)), random((64, 20))
    x[:, 3], x[:, 9] = x[:, 3] + 100, x[:, 9] * 50
    weights[[3, 9]] /= 50
    plain, smoothed = (relative_error(*results(dense(weights), "int8", x[100:], seen=seen)) for seen in (None, x[:100]))
    assert smoothed < plain / 3


def test_a_channel_that_was_quiet_in_the_samples_may_speak():
    x = random((200, 64))
    x[:100, 5] = 0
    assert relative_error(*results(dense(random((64, 20))), "int8", x[100:], seen=x[:100])) < ERRORS["int8"]


@pytest.mark.parametrize("products", [SHORTS, OTHERS])
def test_a_calibrated_convolution_takes_what_its_samples_never_held(products):
    seen, x = np.abs(random((3, 8, 6, 7))), random((3, 8, 6, 7), seed=1) * np.float32([1, 30, 1]).reshape(3, 1, 1, 1)
    x[2, 1, 4, 4] = np.nan
    got, wanted = results(convolution(), "int8", x, seen=seen, products=products)
    assert max(map(relative_error, got, wanted)) < ERRORS["int8"]


def test_pictures_after_a_relu_have_twice_the_steps():
    x, weights = np.abs(random((3, 16, 40))), np.sign(random((20, 16, 3)))
    conv = Conv((WindowAxis(3, 1, 1, 1, 40),))
    rectified = graph_of(lambda x: conv(apply("max", x, 0), constant(weights)), tensor(3, 16, 40))
    plain = graph_of(lambda x: conv(x, constant(weights)), tensor(3, 16, 40))
    assert relative_error(*results(rectified, "int8", x)) < 0.6 * relative_error(*results(plain, "int8", x))


@pytest.mark.parametrize("mode", ["int16", "int8"])
@pytest.mark.parametrize("window", [(1, 0, 7), (2, 0, 4), (1, 1, 8), (1, 0, 8)])
def test_windows_of_one_pixel(mode, window):
    """Those that reach into the padding must give zero there, whatever the mean pixel is."""
    seen, x = random((4, 8, 6, 7)) + 1, random((2, 8, 6, 7), seed=1) + 1
    assert relative_error(*results(pointwise(*window), mode, x, seen=seen)) < ERRORS[mode]


def test_such_windows_have_a_scale_for_each_pixel():
    x = random((1, 8, 6, 7))
    x[..., 0] *= 1e6
    got, wanted = results(pointwise(), "int8", x)
    assert relative_error(got[..., 1:], wanted[..., 1:]) < ERRORS["int8"]


@pytest.mark.parametrize("mode", ["int16", "int8"])
def test_a_stack_of_matrices(mode):
    assert relative_error(*results(dense(random((2, 70, 20))), mode, random((9, 70)))) < ERRORS[mode]


@pytest.mark.parametrize("depth", [256, 250])
def test_outliers_do_no_harm_without_samples(depth):
    x, weights = random((50, depth)), random((depth, 20))
    x[np.arange(50), np.arange(50) * 5] = 20
    assert relative_error(*results(dense(weights), "int8", x)) < 0.012


def test_weights_make_up_for_each_other_only_if_that_is_checked():
    x, graph = random((600, 12)) @ random((12, 128), seed=1), dense(random((128, 40)))
    plain, compensated = (
        relative_error(*results(graph, "int8", x[300:], seen=x[:300], checked=checked)) for checked in (False, True)
    )
    assert compensated < 0.85 * plain


def test_a_convolution_loses_nothing_of_the_mean_pixel():
    conv = Conv((WindowAxis(3, 1, 1, 0, 498),))
    graph = graph_of(lambda x: conv(x, constant(random((20, 16, 3)))), tensor(1, 16, 500))
    seen, x = (random((1, 16, 500), seed=seed) + 3 for seed in (1, 2))
    plain, fitted = (
        relative_error(*(y.mean(2) for y in results(graph, "int8", x, seen=given))) for given in (None, seen)
    )
    assert fitted < plain / 4


def test_weights_that_are_not_finite_are_no_layer():
    weights = random((9, 9))
    weights[2, 2] = -np.inf
    assert not any(modes_for(node, SHORTS, lowers_attention=False) for node in dense(weights).nodes)


@pytest.mark.parametrize(("mode", "half"), [("f16", F16), ("bf16", BF16)])
def test_huge_masks_do_no_harm_to_attention_in_halves(mode, half):
    lowest, heads = float(np.finfo(F32).min), tensor(3, 4, 2, 8)
    graph = graph_of(Attention(0.3, lowest), heads, heads, heads, tensor(3, 1, 1, 4), tensor(3, 1, 1, 4, dtype=BOOL))
    feed = {f"x{i}": random(heads.shape, seed=i) for i in range(3)}
    feed["x3"] = np.array([[0, 0, lowest, -np.inf], [lowest] * 4, [0] * 4], F32).reshape(3, 1, 1, 4)
    feed["x4"] = np.array([1, 1, 0], I64).repeat(4).astype(BOOL).reshape(3, 1, 1, 4)
    halved = lowered(graph, mode, OTHERS)
    assert [node.inputs[0].dtype for node in halved.nodes if isinstance(node.op, Attention)] == [half]
    for got in (interpret(halved, feed), build(halved).run(feed)):
        assert relative_error(got["y0"], interpret(graph, feed)["y0"]) < 3 * ERRORS[mode]
