import itertools
import math

import numpy as np
import pytest
from passes.harness import B, T, assert_becomes, assert_stays, graph_of, nodes_of, optimized, tensor, weights

from planish.ir import dims
from planish.ir.types import F64
from planish.ops import Elementwise, Normalize, Reshape
from planish.ops.build import apply, reduce
from planish.ops.interpreter import interpret
from planish.passes import optimize

X = tensor(B, 5, 5)


def mean(x, axes=(2,), count=None):
    return reduce("add", x, axes) / (dims.product(x.shape[axis] for axis in axes) if count is None else count)


def spread(x, axes=(2,), count=None):
    return apply("sqrt", mean(apply("pow", x, 2), axes, count) + 0.01)


@pytest.mark.parametrize("axes, x", [((2,), X), ((1, 2), X), ((1, 2), tensor(B, 3, T))])
def test_layer_norm(axes, x):
    assert_becomes(lambda x: (x - mean(x, axes)) / spread(x - mean(x, axes), axes), Normalize(axes[0], 0.01), x)


@pytest.mark.parametrize(
    "spelled",
    [
        lambda x: x / spread(x) * weights(5),
        lambda x: 1 / spread(x) * x * weights(5),
        lambda x: weights(5) * x / spread(x),
        lambda x: x * apply("pow", 0.01 + mean(x * x), -0.5) * weights(5),
    ],
)
def test_rms_norm(spelled):
    assert_becomes(spelled, lambda x: Normalize(2, 0.01, centres=False)(x) * weights(5), X)


@pytest.mark.parametrize(
    "lookalike",
    [
        lambda x: x / spread(x, axes=(1,)),
        lambda x: x / spread(x, count=4),
        lambda x: x / spread(-x),
        lambda x: x / (apply("sqrt", mean(x * x)) + 0.01),
        lambda x: x / apply("sqrt", reduce("max", x * x, [2]) / 5 + 0.01),
        lambda x: x / apply("sqrt", reduce("add", x * x, [2], keep_axes=False) / 5 + 0.01),
    ],
    ids=["middle axis", "unbiased", "another value", "epsilon outside", "maximum", "dropped axis"],
)
def test_no_norm(lookalike):
    assert not nodes_of(optimized(lookalike, tensor(5, 5, 5)), Normalize)


@pytest.mark.parametrize("centre", [lambda x: mean(x, (1, 2)), lambda x: mean(x, count=4), lambda x: mean(-x)])
def test_another_centre_is_not_part_of_the_norm(centre):
    assert_becomes(
        lambda x: (x - centre(x)) / spread(x - centre(x)), lambda x: Normalize(2, 0.01, False)(x - centre(x)), X
    )


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("scaled", [lambda x: x / math.sqrt(2), lambda x: math.sqrt(0.5) * x])
def test_gelu_in_every_order(order, scaled):
    def spelled(x):
        a, b, c = ([x, 0.5, apply("erf", scaled(x)) + 1][i] for i in order)
        return a * b * c

    assert_becomes(spelled, lambda x: apply("gelu", x), X)


@pytest.mark.parametrize(
    "lookalike",
    [
        lambda x: x * 0.5 * (1 + apply("erf", x / 1.414)),
        lambda x: x * 0.5 * (1 + apply("erf", x * math.sqrt(2))),
        lambda x: x * 0.6 * (1 + apply("erf", x / math.sqrt(2))),
        lambda x: x * 0.5 * (1 - apply("erf", x / math.sqrt(2))),
        lambda x: -x * 0.5 * (1 + apply("erf", x / math.sqrt(2))),
        lambda x: x * 0.5 * (1 + apply("tanh", 0.7978846 * (x + 0.044715 * (x * x * x)))),
    ],
)
def test_no_gelu(lookalike):
    assert_stays(lookalike, X)


@pytest.mark.parametrize(
    ("average", "type"),
    [
        (mean, tensor(B, 3, T)),
        (lambda x: mean(x, (0, 2)), X),
        (lambda x: reduce("add", x, [1], keep_axes=False) * 0.2, X),
        (lambda x: 0.2 * reduce("add", x, [1]), X),
    ],
)
def test_a_variance_from_moments_does_not_cancel(average, type):
    def variance(x):
        return average(x * x) - apply("pow", average(x), 2)

    optimized(variance, type)
    x = np.random.default_rng(0).normal(100, 0.01, (5, type.shape[1], 5)).astype(np.float32)
    got = interpret(optimize(graph_of(variance, type)), {"x0": x})["y0"]
    exact = interpret(graph_of(variance, tensor(*type.shape, dtype=F64)), {"x0": x.astype(float)})["y0"]
    np.testing.assert_allclose(got, exact, rtol=1e-3)


@pytest.mark.parametrize(
    ("second", "first"),
    [
        (lambda x: mean(x * x, count=7), lambda x: mean(x, count=7)),
        (lambda x: mean(x * x), lambda x: reduce("add", x, [2]) * 0.3),
        (lambda x: mean(x * x), lambda x: mean(apply("abs", x))),
        (lambda x: mean(x * apply("abs", x)), mean),
        (
            lambda x: reduce("add", x * x, [1], keep_axes=False) / 5,
            lambda x: reduce("add", x, [2], keep_axes=False) / 5,
        ),
    ],
)
def test_other_moments_are_no_variance(second, first):
    (y,) = optimized(lambda x: second(x) - first(x) * first(x), X).outputs
    while isinstance(y.op, Reshape):
        (y,) = y.operands
    assert y.op == Elementwise("sub")
