"""Where eager rounds, and where it keeps more range or precision than its result has."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch_frontend.eager import check, rand


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_number_meets_halves_as_in_eager(dtype):
    def model(x, number):
        rounded = x - 0.3, 0.3 - x, x + 2049, x % 0.3, 0.3 // x, number * x, x + number
        return rounded, x * 0.3, x / number, x // 0.3, torch.div(x, 0.3, rounding_mode="trunc"), F.leaky_relu(x, 0.3)

    x = torch.cat([torch.arange(-8, 9) * 0.3, rand(47)]).to(dtype)
    check(model, (x, torch.tensor(0.3)), tolerance=0)


def test_a_bias_is_added_to_halves_before_they_are_rounded():
    def model(x, bias):
        rows, pictures, filters = x[0], x[None, :, :, None], x[:, :, None, None]
        return [
            F.linear(x, x, bias),
            torch.addmv(bias, x, rows),
            torch.addbmm(bias, x[:, :, None], x[:, None] / 2),
            F.conv2d(pictures, filters, bias),
            F.conv2d(pictures, filters[:, :1] * 2, bias, groups=2),
        ]

    x, bias = torch.full((2, 2), 200).half(), torch.full((2,), -60000).half()
    assert check(model, (x, bias), tolerance=0)(x, bias)[0].unique().tolist() == [20000]


def test_long_sums_of_halves_are_float32_inside():
    def model(x, places):
        return x[:1, :2].scatter_add(1, places, x), torch._weight_norm(x * 300, x[:, :1])

    check(model, (torch.ones(1, 4000).half(), torch.zeros(1, 4000, dtype=torch.long)), tolerance=1e-4)


def test_factors_are_not_read_with_alpha_0():
    def model(bias, a):
        stack = a.expand(2, -1, -1)
        products = torch.addmm(bias, a, a, alpha=0), torch.addmv(bias, a, a[0], alpha=0, beta=2)
        return products, torch.baddbmm(bias, stack, stack, alpha=0)

    check(model, (rand(40), torch.full((40, 40), math.nan)))


def test_statistics_overflow_no_sooner_than_in_eager():
    def model(x):
        there_and_back = torch.cat([x[0, :2], 1 / x[0, :2]]).cumprod(0)[-1]
        return x.std(1), torch.std_mean(x), (x / 2e3).var(1), x[:, :1].norm(dim=1), there_and_back

    check(model, (rand(2, 64) * 1e22,), also=[(torch.full((2, 64), 2.0**127),)])


def test_a_layer_norm_that_is_spelled_with_var_is_one_step():
    def model(x):
        return (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True, correction=0) + 1e-5).sqrt()

    assert [step.name for step in check(model, (rand(3, 8),), (rand(4, 9),)).steps] == ["normalize"]


def test_autocast_reaches_the_products_within_composite_operators():
    def model(a, b):
        with torch.autocast("cpu", torch.bfloat16):
            inside = torch.einsum("ij,kj->ik", a, b), torch.inner(a, b), torch.linalg.multi_dot([a, b.T, b])
            inside += (torch.bilinear(a, a, b[:4].expand(2, 4, 4), b[0, :2]),)
            with torch.autocast("cpu", enabled=False):
                exempt = torch.einsum("ij,kj->ik", a, b)
        return inside, exempt, torch.tensordot(a, b.T, 1)

    check(model, (rand(3, 4), rand(5, 4)), tolerance=2e-3)
