import numpy as np
import pytest
from passes.harness import B, T, assert_becomes, assert_stays, graph_of, numbers, tensor, weights

from planish.errors import InputError
from planish.ir.types import F16, F32
from planish.ops import Conv, MatMul, WindowAxis
from planish.ops.build import apply, concat, matmul, reshape, sliced, transpose
from planish.ops.folding import constant
from planish.ops.interpreter import interpret
from planish.passes import optimize

IMAGE, ROWS = tensor(B, 4, 4), tensor(B, T, 4)
conv = Conv((WindowAxis(3, 1, 1, 1, 4),), groups=2)


def test_batch_norm_goes_into_the_convolution():
    w, (bias, scale, shift) = numbers(4, 2, 3), (numbers(4, 1, seed=seed) for seed in range(3))
    assert_becomes(
        lambda x: (conv(x, constant(w)) + constant(bias)) * constant(scale) + constant(shift),
        lambda x: conv(x, constant(w * scale[..., None])) + constant(bias * scale + shift),
        IMAGE,
    )


def test_a_column_scale_goes_into_the_matrix():
    assert_becomes(
        lambda x: matmul(x, weights(4, 5)) / weights(5), lambda x: matmul(x, weights(4, 5) / weights(5)), ROWS
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: conv(x, weights(4, 2, 3)) * weights(4),
        lambda x: conv(x, weights(4, 2, 3)) * weights(4, 1, 1, 1),
        lambda x: [y := conv(x, weights(4, 2, 3)), y * weights(4, 1)],
        lambda x: [conv(x, weights(4, 2, 3)) * weights(4, 1), conv(-x, weights(4, 2, 3))],
        lambda x: conv(x, weights(4, 2, 3)) * np.inf,
        lambda x: conv(x, weights(4, 2, 3) * 1e20) * 1e20,
        lambda x: conv(x, weights(4, 2, 3) * 1e-30) * 1e-30,
        lambda x: matmul(x, weights(4, 4)) * weights(4, 1),
        lambda x: 2 / matmul(x, weights(4, 4)),
        lambda x: matmul(x, weights(4, 4)) + 12582912 + -12582912,
    ],
    ids=["width", "new axis", "output", "shared", "inf", "overflow", "underflow", "rows", "divisor", "rounding"],
)
def test_other_scales_stay(function):
    assert_stays(function, IMAGE)


def test_rounding_by_a_repeated_huge_number_stays():
    huge = np.full(4, 12582912, F32)
    assert_stays(lambda x: matmul(x, weights(4, 4)) + constant(huge) + constant(-huge), IMAGE)


def project(x, seed, width=6):
    return matmul(x, weights(4, width, seed=seed)) + weights(width, seed=seed)


def heads(x):
    return reshape(x, (B, T, 2, x.shape[2] // 2))


def test_siblings_become_slices_of_one_product():
    def merged(x):
        matrix = concat([weights(4, 6, seed=1), weights(4, 2), weights(4, 4, seed=3)], 1)
        y = matmul(x, matrix) + concat([weights(6, seed=1), constant([0, 0], F32), weights(4, seed=3)], 0)
        return [heads(sliced(y, 2, start, size)) for start, size in [(0, 6), (6, 2), (8, 4)]]

    assert_becomes(
        lambda x: [heads(project(x, 1)), heads(matmul(x, weights(4, 2))), heads(project(x, 3, 4))], merged, ROWS
    )


def test_siblings_keep_their_epilogues():
    assert_stays(lambda x: apply("sigmoid", project(x, 1)) * project(x, 2), ROWS)
    assert_stays(lambda x: [project(x, 1), project(x, 2)], ROWS)
    assert_stays(lambda x: [heads(project(x, 1)), heads(project(-x, 2))], ROWS)


def test_narrow_siblings_keep_their_wide_sums():
    def function(x):
        return [transpose(MatMul(F32)(x, constant(numbers(3, n), F16)), (1, 0)) for n in (2, 4)]

    assert_stays(function, tensor(5, 3))


def test_siblings_that_disagree_on_the_depth_are_left_to_their_checks():
    graph = graph_of(lambda x: [transpose(matmul(x, weights(n, 2)), (1, 0)) for n in (3, 4)], tensor(B, T))
    with pytest.raises(InputError, match="cannot multiply"):
        interpret(optimize(graph), {"x0": numbers(2, 3)})
