import itertools
import math
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from torch_frontend.eager import DYNAMIC, assert_same, built, check, exported, rand

import planish


def test_splits_of_a_dynamic_axis():
    def model(x, y):
        n = y.shape[0]
        parts = x.split([n, x.shape[0] - n]), x.split([x.shape[0]]), x.tensor_split(3), x.tensor_split([1, n])
        return parts, x.chunk(2), x.chunk(4, 1), x.split(4, -1), x.unbind(1), x.narrow(0, -n, n)

    check(model, (rand(9, 6), rand(3)), (rand(12, 6), rand(5)), also=[(rand(15, 6), rand(4))])


def test_sections_that_do_not_add_up_show_their_numbers():
    def model(x, sections):
        return x.split(sections.tolist())

    engine = check(model, (rand(5), torch.tensor([2, 3])), also=[(rand(5), torch.tensor([0, 5]))])
    with pytest.raises(planish.InputError, match=r"5\).* = 2, and \w+ = 4"):
        engine(rand(5), torch.tensor([2, 4]))


def test_slices_at_every_size():
    def model(x):
        y = x.clone()
        y[1::2], y[-1, :2], y[5:] = 7, x[0, 1:], -1
        return y, x[:2], x[-3:], x[1:-1:2], x[20:], x[-1], x.flip(0), x.roll(2, 0), F.pad(x, (1, -1, 2, 0), value=3)

    check(model, (rand(9, 3),), (rand(11, 3),), also=[(rand(n, 3),) for n in (8, 10, 16)])


def test_a_size_of_one_is_taken_unless_it_changes_a_rank():
    engine = built(exported(lambda x: (x[:2] + x[-1]).softmax(0), (rand(4, 3),), {0: DYNAMIC}))
    assert_same(engine(rand(1, 3)), torch.ones(1, 3))
    with pytest.raises(planish.InputError, match="squeezed"):
        built(exported(lambda x: x.squeeze(), (rand(4, 1),), {0: DYNAMIC}))(rand(1, 1))


@pytest.mark.parametrize(
    ("mode", "axes"),
    [("nearest", 2), ("nearest-exact", 2), ("nearest", 3), ("linear", 1), ("bilinear", 2), ("bicubic", 2), ("area", 2)],
)
def test_interpolate(mode, axes):
    settings = [{}] if mode.startswith(("nearest", "area")) else [{}, {"align_corners": True}]
    settings += [{"antialias": True}] * mode.startswith("bi")

    def model(x, like):
        sizes = [{"size": like.shape}, {"scale_factor": 1.1}, {"scale_factor": 0.7, "recompute_scale_factor": True}]
        return [F.interpolate(x, mode=mode, **a, **b) for a, b in zip(sizes[::-1], itertools.cycle(settings))]

    pairs = [((12, 21, 5), (5, 30, 3)), ((14, 6, 7), (46, 6, 8)), ((5, 26, 4), (5, 22, 9))]
    arguments = [(rand(1 + n % 2, 2, *a[:axes]), rand(*b[:axes])) for n, (a, b) in enumerate(pairs)]
    check(model, *arguments[:2], also=arguments[2:], tolerance=1e-4)


def test_types_are_promoted_as_in_eager():
    def model(f, i, b, u, h):
        wide = f.double().sum()
        return [
            [
                i / 2,
                i * 0.5,
                f + wide,
                i + wide,
                b + b,
                b * f,
                u + 200,
                u * -1,
                h * 1e5 / 1e4,
                h + f,
                i.sqrt(),
                b.sum(),
            ],
            [i // -2, i % -3, f // 0.3, f % -0.7, torch.div(i, 2, rounding_mode="trunc"), 2 ** i.abs(), u.cumsum(0)],
            [i > 0.5, u == i, f == 0.1, b > i, torch.where(b, i, 0.5), torch.cat([i, f]), i.clamp(max=1.5), ~b, ~i],
            [(f * 50).to(torch.int8), f.bool(), b & (i > 0), i << 2, torch.maximum(b, ~b), f.masked_fill(b, -math.inf)],
        ]

    f, i = torch.tensor([0.1, -2.5, 0.0, 1.9]), torch.tensor([3, -5, 0, 1], dtype=torch.int32)
    check(model, (f, i, i > 0, torch.tensor([3, 251, 100, 0], dtype=torch.uint8), f.bfloat16()))


def test_indexing_and_sizes_from_data():
    def model(x, i):
        y, mask = x.clone(), x > 0
        y[mask] = -y[mask]
        y[i, :, i] += 1
        found = (
            x[i, :, i],
            x[:, i, i],
            x[..., i],
            x[mask[:, 0, 0]],
            x[:, mask[0]],
            mask.nonzero(),
            x.masked_select(mask),
        )
        counts = i.abs()
        return y, found, torch.arange(counts.sum().item()), i.repeat_interleave(counts), x.sum().item() > 0

    i = torch.tensor([-1, 0, 2])
    check(model, (rand(4, 3, 4), i), (rand(5, 3, 4), i[:2]), also=[(-rand(3, 3, 4).abs(), i)])


def test_positions_from_data():
    def model(x, i):
        a, b = i.tolist()
        return x[a] + 1, x[a:b] * 2, x[:, b:].sum(1)

    x = rand(5, 4)
    check(model, (x, torch.tensor([1, 3])), also=[(x, torch.tensor(pair)) for pair in [(-2, 9), (3, 1), (0, -1)]])


def test_special_functions():
    ends = torch.tensor([0, -1, -7, 1, 2, 1e-30, -1e-30, 1e30, math.inf, -math.inf, math.nan])
    x = torch.cat([ends, torch.linspace(-9.01, 9, 200)])
    gamma, tail = built(lambda x: (x.lgamma(), x.erfc()), (x,), fallback=False)(x)
    assert_same(gamma, x.lgamma(), 1e-6)
    torch.testing.assert_close(tail, x.erfc(), rtol=1e-5, atol=1e-37, equal_nan=True)


def test_empty_tensors():
    def model(x, w):
        joined = torch.cat([torch.empty(0), x, w.T])
        return x.sum(0), x.mean(0), x @ w, x.T @ x, x.softmax(0), joined, x.any(), x.sort(0), F.layer_norm(x, [3])

    check(model, (rand(0, 3), rand(3, 2)))


def test_attention():
    def model(q, k, keep):
        attend, v = F.scaled_dot_product_attention, k.flip(-1)
        shared = k[:, :1], v[:, :1]
        return [
            attend(q, k, v, is_causal=True, enable_gqa=True),
            attend(q, k, v, keep, scale=0.3, enable_gqa=True),
            attend(q, *shared, torch.where(keep, 0.5, -math.inf)),
            attend(q[:, 0], k[:, 0], v[:, 0], keep),
            attend(q[0, 0], k[0, 0], v[0, 0]),
        ]

    def arguments(batch, queries, keys):
        keep = rand(queries, keys) > 0
        keep[0] = False
        return rand(batch, 4, queries, 8), rand(batch, 2, keys, 8), keep

    engine = check(model, arguments(2, 3, 5), arguments(3, 6, 4), also=[arguments(1, 1, 1)])
    assert sum("attention" in step.name for step in engine.steps) == 5


def test_windows_and_norms():
    nn = torch.nn
    module = nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(4), nn.PReLU()),
        *(nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), nn.InstanceNorm2d(6, affine=True), nn.Hardswish()),
        *(nn.MaxPool2d(3, 2, 1), nn.GroupNorm(2, 6), nn.AvgPool2d(2, 1, 1, count_include_pad=False)),
        *(nn.AdaptiveAvgPool2d((5, 4)), nn.AdaptiveMaxPool2d(3), nn.Flatten(), nn.RMSNorm(54), nn.Dropout()),
    ).eval()
    module[1].running_mean.normal_()
    check(module, (rand(2, 2, 9, 12),), (rand(3, 2, 11, 8),), also=[(rand(1, 2, 14, 14),)], tolerance=1e-4)


def test_branches_and_loops():
    def model(x, limit):
        y = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * 2, (x,))
        y = torch.cond(x.shape[0] > 3, lambda y: y + 1, lambda y: y - 1, (y,))
        return torch.while_loop(lambda i, y: i < limit, lambda i, y: (i + 1, y * 1.5), (torch.tensor(0), y))

    engine = built(model, (rand(2, 3), torch.tensor(1)), (rand(5, 3), torch.tensor(1)), fallback=False)
    for x, limit in [(rand(5, 3).abs(), 3), (-rand(2, 3).abs(), 0)]:
        y = (x.sin() if x.sum() > 0 else x * 2) + (1 if len(x) > 3 else -1)
        assert_same(engine(x, torch.tensor(limit)), (torch.tensor(limit), y * 1.5**limit))


def test_integers_that_differ_between_samples_are_inputs():
    def model(x, n):
        return x[:n] * n, torch.ones(n // 2) / n, n * 0.5

    check(model, (rand(9), 4), (rand(9), 7), also=[(rand(9), 6)])


def test_random_numbers_are_fresh_and_independent():
    engine = built(lambda x: (torch.rand_like(x), torch.rand_like(x), F.dropout(x, 0.25)), (torch.ones(4000),))
    (a, b, kept), (again, *_) = engine(torch.ones(4000)), engine(torch.ones(4000))
    assert not a.equal(b) and not a.equal(again) and abs(a.mean() - 0.5) < 0.05
    assert abs(kept.mean() - 1) < 0.1 and kept.max() == pytest.approx(4 / 3)


def test_equal_seeds_give_equal_numbers_and_an_engine_draws_without_torch(monkeypatch):
    torch.manual_seed(3)
    engine, x = built(lambda x: x + torch.randn_like(x), (torch.zeros(8),)), torch.zeros(8)
    first, second = engine(x), engine(x)
    torch.manual_seed(3)
    again = pickle.loads(pickle.dumps(engine))
    assert_same([again(x), torch.from_numpy(engine.run({"x": x.numpy()})["output"])], [first, second])
    assert not first.equal(second)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert engine(x.numpy()).tolist() != engine(x.numpy()).tolist()


def test_products_in_half_precision_are_scaled_before_they_are_rounded():
    def model(a, c):
        return [
            torch.baddbmm(c, a, a.mT, beta=0, alpha=0.125),
            torch.addbmm(c, a, a.mT, alpha=0.1),
            torch.addmm(c, a[0], a[0].T, beta=0, alpha=1e-8),
            torch.addmv(c[0], a[0], a[0, 0], alpha=0.1),
        ]

    check(model, (torch.full((2, 3, 64), 40).half(), rand(3, 3).half()), tolerance=1e-3)


@pytest.mark.parametrize("axes", [2, 3])
def test_the_nearest_pixel_of_a_reflection_between_two(axes):
    def model(x, grid):
        return [F.grid_sample(x, grid, "nearest", "reflection", aligned) for aligned in (False, True)]

    grid = torch.randint(-20, 21, (1, *[7] * axes, axes), generator=torch.Generator().manual_seed(0)) / 4
    check(model, (rand(1, 2, *(4, 5, 1)[:axes]), grid))


def test_a_max_pool_points_at_its_first_peak_but_its_last_nan():
    x = torch.tensor([[[2.0, 2.0, 1.0, torch.nan, 5.0, torch.nan]]])
    check(lambda x: torch.nn.functional.max_pool1d(x, 3, return_indices=True)[1], (x,))


@pytest.mark.filterwarnings("ignore:these operators")
def test_where_eager_s_kernels_have_ways_of_their_own():
    def model(x, labels):
        last = x.contiguous(memory_format=torch.channels_last)
        nearest = [F.interpolate(y, scale_factor=(1.2, 1.6)) for y in (x, last, x[..., :5])]
        column = F.interpolate(x, size=(3, 1), mode="bilinear", antialias=True)
        return nearest, column, F.multilabel_margin_loss(x[0, 0, 0, :3], labels)

    check(model, (rand(1, 4, 4, 90), torch.tensor([1, -1, 2])), fallback=True)
