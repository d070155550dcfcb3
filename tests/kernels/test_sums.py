"""Deep sums, flat and huge lines, and denormals."""

import numpy as np
import pytest
from engines import SCHEDULES, check, check_variants, random, tensor, weights

from planish.ir.types import BF16, BOOL, F32, F64
from planish.ops import Attention, Conv, MatMul, Normalize, Pool, Softmax, WindowAxis
from planish.ops.build import apply, matmul, transpose
from planish.ops.folding import constant

DEEP = 300_001
# One chain of so many equal terms is off by 1e-3.
EXACT = 1e-5


def tenths(*shape):
    return np.full(shape, 0.1, F32)


def test_a_matmul_of_any_depth():
    feeds = [(tenths(7, k), tenths(k, 19)) for k in (0, 5, 512 * 17, DEEP)]
    check(matmul, tensor("m", "k"), tensor("k", 19), feeds=feeds, tolerance=EXACT)


@pytest.mark.parametrize(("dtype", "schedule"), [(F32, "x86-64"), (BF16, "x86-64-v4-bf16")])
def test_every_plan_of_a_deep_matmul_gives_the_same_bits(dtype, schedule):
    def function(x):
        return MatMul(F32)(x, weights(9001, 40, dtype=dtype))

    first, *others = check_variants(function, tensor(13, 9001, dtype=dtype), target=SCHEDULES[schedule]).values()
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize(
    ("outputs", "channels", "taps", "groups"),
    [(9, 3, DEEP // 3, 1), (9, 40_000, 7, 1), (9, 700, 400, 1), (1, 4000, 70, 1), (2, 1, DEEP, 2)],
)
def test_a_deep_convolution(outputs, channels, taps, groups):
    def function(x):
        return Conv((WindowAxis(taps, 1, 1, 1, 4),), groups)(x, constant(tenths(outputs, channels, taps)))

    shape = 1, channels * groups, taps + 1
    check(function, tensor(*shape), feeds=[(tenths(*shape),), (random(shape),)], tolerance=EXACT)


def test_a_long_pool():
    function = Pool("add", (WindowAxis(DEEP, 1, 1, 0, 2),))
    check(function, tensor(1, 2, DEEP + 1), feeds=[(tenths(1, 2, DEEP + 1),)], tolerance=EXACT)


def test_attention_over_many_keys():
    def function(q, k, v):
        return Attention(1)(q, k, v, constant(0, F32), constant(True, BOOL))

    def feed(keys):
        scores = np.full((1, keys, 1, 1), -2.3, F32)
        scores[:, 0] = 0
        return np.ones((1, 7, 1, 1)), scores, tenths(1, keys, 1, 3)

    types = tensor(1, 7, 1, 1), tensor(1, "k", 1, 1), tensor(1, "k", 1, 3)
    check(function, *types, feeds=[feed(keys) for keys in (3, 8193, DEEP)], tolerance=EXACT)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("epsilon", [0, 1e-12])
@pytest.mark.parametrize("centres", [True, False])
def test_norms_of_flat_huge_and_tiny_lines(dtype, epsilon, centres):
    limits, noise = np.finfo(dtype), random((769,), dtype)
    scales = [1, limits.max / 8, limits.max**0.55, *([limits.tiny * 1e8, limits.tiny**0.55] * (epsilon == 0))]
    levels = [0.1, -77.7, 1e9 / 3, -limits.max / 3] * (epsilon > 0 or not centres)
    rows = np.array([noise * dtype.type(x) for x in scales] + [np.full(769, x, dtype) for x in levels])
    usual = (noise - noise.mean()) / noise.std() if centres else noise / np.sqrt(np.mean(noise**2))
    want = np.array([usual] * len(scales) + [np.full(769, 0 if centres else np.sign(x)) for x in levels])
    normalize = Normalize(1, epsilon, centres)
    along = check(normalize, tensor("n", 769, dtype=dtype), sizes=[{"n": 2}]).run({"x0": rows})["y0"]
    across = check(lambda x: normalize(transpose(x, (1, 0))), tensor(769, "n", dtype=dtype), sizes=[{"n": 2}])
    for got in along, across.run({"x0": rows.T})["y0"]:
        np.testing.assert_allclose(got, want, atol=1e-5)


def test_a_norm_of_a_line_far_from_zero():
    check(Normalize(1, 1e-5), tensor(2, 500), feeds=[(random((2, 500)) + 1e6,)], tolerance=1e-6)


@pytest.mark.parametrize(("a", "b"), [(1e-20, 1e-20), (1e-39, 1e38), (1e38, 1e-39)])
def test_products_keep_denormals(a, b):
    def function(x):
        product = matmul(x, constant(np.full((2, 2), b, F32)))
        return product, apply("log", product)

    check(function, tensor(1, 2), feeds=[(np.full((1, 2), a),)], tolerance=1e-4)


def test_a_softmax_keeps_denormals():
    check(lambda x: apply("log", Softmax(1)(x)), tensor(1, 4), feeds=[([[0, -90, -95, -200]],)], tolerance=1e-4)
