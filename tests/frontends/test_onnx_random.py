import math

import numpy as np
import pytest
from frontends.harness import outputs_of, parse, run

import planish

COUNT = 200_000


def assert_distributed(samples, cumulative):
    """Kolmogorov's test. A right generator fails it once in 10^10 runs."""
    ordered = np.sort(samples.astype(np.float64).ravel())
    assert np.abs(cumulative(ordered) - np.linspace(0, 1, ordered.size)).max() < 3.5 / math.sqrt(ordered.size)


def assert_unrelated(a, b):
    assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 7 / math.sqrt(a.size)


@pytest.mark.parametrize("dtype", ["float", "double"])
def test_distributions(dtype):
    body = "u = RandomUniformLike<low=-2.0, high=6.0>(x) z = RandomNormalLike<mean=3.0, scale=0.5>(x)"
    model = parse(f"{dtype}[n, 100] x", body, "u, z")
    uniform, normal = outputs_of(model, (COUNT // 100, 100))
    assert uniform.dtype == normal.dtype == {"float": np.float32, "double": np.float64}[dtype]
    assert_distributed(uniform, lambda x: (x + 2) / 8)
    assert_distributed(normal, np.vectorize(lambda x: math.erfc((3 - x) / 0.5 / math.sqrt(2)) / 2))
    assert np.isfinite(normal).all()
    for a, b in [(uniform, normal), (uniform[1:], uniform[:-1]), (normal[:, 1:], normal[:, :-1])]:
        assert_unrelated(a, b)


def test_rounding_to_half_precision_never_reaches_the_upper_end():
    (y,) = outputs_of(parse("", f"y = RandomUniform<shape=[{COUNT}], dtype=10>()"))
    assert y.dtype == np.float16 and y.min() >= 0 and y.max() < 1


def test_equal_nodes_and_later_runs_draw_anew():
    model = parse("", "a = RandomNormal<shape=[9000]>() b = RandomNormal<shape=[9000]>()", "a, b")
    (a, b), (again, _) = run(model, {}, {})
    for other in (b, again, run(model, {})[0][0]):
        assert_unrelated(a, other)


def test_a_seed_repeats_the_series_of_runs():
    first, second, other = (
        np.array(run(parse("", f"y = RandomUniform<shape=[9000], seed={seed}>()"), {}, {})) for seed in (1.0, 1.0, 1.5)
    )
    np.testing.assert_array_equal(first, second)
    assert_unrelated(first[0], first[1])
    assert_unrelated(first, other)


def test_bernoulli():
    (y,) = outputs_of(parse("float[n, 4] p", "y = Bernoulli<dtype=9>(p)"), np.tile([0, 0.1, 0.7, 1], (COUNT, 1)))
    assert y.dtype == bool and not y[:, 0].any() and y[:, 3].all()
    np.testing.assert_allclose(y.mean(0), [0, 0.1, 0.7, 1], atol=0.008)


def test_multinomial_takes_logits_and_never_draws_an_impossible_class():
    logits = [[-np.inf, 1000, 1000 + math.log(3), -np.inf], [0, 0, 0, 0]]
    (y,) = outputs_of(parse("float[b, c] x", f"y = Multinomial<sample_size={COUNT}>(x)"), logits)
    assert y.dtype == np.int32 and set(y[0].tolist()) == {1, 2}
    shares = [np.bincount(row, minlength=4) / COUNT for row in y]
    np.testing.assert_allclose(shares, [[0, 0.25, 0.75, 0], [0.25] * 4], atol=0.008)


def test_dropout_follows_its_run_time_mode():
    engine = planish.compile(
        parse("float[n] x, float ratio, bool training", "y, m = Dropout(x, ratio, training)", "y, m")
    )
    x = np.arange(COUNT, dtype=np.float32)
    y, mask = engine.run({"x": x, "ratio": 0.75, "training": True}).values()
    assert abs(mask.mean() - 0.25) < 0.008
    np.testing.assert_array_equal(y, x * mask * 4)
    y, mask = engine.run({"x": x, "ratio": 0.75, "training": False}).values()
    assert mask.all() and (y == x).all()
    with pytest.raises(planish.InputError, match="ratio must be"):
        engine.run({"x": x, "ratio": 1.0, "training": True})
