import numpy as np
import pytest
from engines import check, check_variants, engine_of, random, step_names, tensor, weights

from planish.ir.types import BF16, BOOL, F16, F32, F64, I64
from planish.ops import Attention, PackedAttention
from planish.ops.build import gather, iota, reshape, transpose
from planish.ops.folding import constant

LENGTHS = [dict(zip("bqk", s)) for s in [(1, 1, 1), (2, 7, 17), (1, 16, 16), (2, 3, 0), (1, 0, 4), (1, 130, 67)]]


@pytest.mark.parametrize(("width", "value_width"), [(32, 32), (5, 3), (72, 80), (36, 36)])
def test_masked_attention_with_grouped_heads(width, value_width, target):
    def function(q, k, v, bias):
        return Attention(0.3)(q, k, v, bias, iota(k.shape[1]) <= iota(q.shape[1], 1))

    types = tensor("b", "q", 4, width), tensor("b", "k", 2, width), tensor("b", "k", 2, value_width)
    engine = check(function, *types, tensor("b", 1, 1, "k"), sizes=LENGTHS, target=target)
    assert step_names(engine).count("attention") == 1


@pytest.mark.parametrize("dtype", [F16, F32, F64], ids=str)
def test_operands_in_other_layouts_and_types(dtype):
    def function(q, k):
        q, k = transpose(q, (0, 2, 1, 3)), transpose(k, (0, 3, 1, 2))
        return Attention(0.5)(q, k, k, constant(0, dtype), constant(True))

    check(function, tensor("b", 3, "q", 8, dtype=dtype), tensor("b", 3, 8, "k", dtype=dtype), sizes=LENGTHS)


@pytest.mark.parametrize(("fill", "zeroes_nan"), [(-np.inf, False), (-np.inf, True), (-3e38, False), (-1e4, False)])
def test_rows_with_every_key_masked(fill, zeroes_nan):
    keep = random((9, 11), BOOL)
    keep[[0, 7]] = False

    def function(q, k, v, keep):
        return Attention(1.0, fill, zeroes_nan)(q, k, v, constant(0, F32), keep)

    feed = [random((2, 9, 2, 8)), random((2, 11, 2, 8)), random((2, 11, 2, 8), seed=1), keep]
    check(function, *(tensor(*x.shape, dtype=x.dtype) for x in feed), feeds=[feed])


def test_packed_sequences_with_a_mask_that_is_never_stored(target):
    def function(q, k, position, boundaries):
        distance = reshape(position, (position.shape[0], 1)) - position
        bias = gather(weights(4, 9), 1, distance + 4, clamps=True)
        for _ in range(2):
            q = PackedAttention(Attention(0.3), 140)(q, k, k, bias, distance >= 0, boundaries)
        return q

    def feed(*lengths):
        count, positions = sum(lengths), [i for length in lengths for i in range(length)]
        return [random((1, count, 4, 24)), random((1, count, 2, 24)), positions, np.cumsum([0, *lengths])]

    types = tensor(1, "n", 4, 24), tensor(1, "n", 2, 24), tensor("n", dtype=I64), tensor("b", dtype=I64)
    engine = check(function, *types, feeds=[feed(5, 0, 17, 1), feed(140), feed(), feed(0, 0)], target=target)
    assert step_names(engine) == ["attention"] * 2


def test_every_tactic_on_more_keys_than_are_met_at_once():
    def function(q, k, v):
        causal = iota(k.shape[1]) <= iota(q.shape[1], 1)
        return Attention(0.3)(q, k, v, constant(0, F32), causal)

    shape = tensor(1, "t", 2, 24)
    first, *others = check_variants(function, shape, shape, shape, sizes=[{"t": 1}, {"t": 45}, {"t": 600}]).values()
    assert len(others) > 3 and all(np.array_equal(a, b) for other in others for a, b in zip(first, other))


def test_the_rows_that_meet_a_masked_nan_do_not_depend_on_the_threads():
    def function(q, v):
        return Attention(0.3)(q, q, v, constant(0, F32), iota(1100) <= iota(1100, 1))

    feed, shape = {"x0": random((1, 1100, 1, 64)), "x1": random((1, 1100, 1, 64))}, tensor(1, 1100, 1, 64)
    feed["x1"][0, 900] = np.nan
    alone, shared = (engine_of(function, shape, shape, threads=threads).run(feed)["y0"] for threads in (1, 64))
    np.testing.assert_array_equal(alone, shared)


@pytest.mark.parametrize("low", [-np.inf, np.finfo(np.float32).min, -1e30, -1e4])
def test_keys_are_left_out_only_where_they_cannot_count(low):
    q, k, v = (random((3, 70, 1, 8), seed=seed) for seed in range(3))
    bias = np.where(np.arange(70) < np.array([20, 0, 70])[:, None, None, None], 0, low) + np.zeros((70, 1))
    bias[0, 0, 9], bias[0, 0, 30, 69], bias[0, 0, 50, 60] = low, 0, np.nan
    types = [tensor(*x.shape) for x in (q, k, v, bias)]
    check(lambda *x: Attention(0.5)(*x, constant(True)), *types, feeds=[[q, k, v, bias]], tolerance=1e-3)


def test_zeroing_masked_rows_hides_no_nan():
    q, keep = random((1, 3, 1, 4)), np.array([[0, 0], [1, 1], [1, 0]], bool)
    q[0, 1, 0, 0] = np.nan

    def function(q, keep):
        return Attention(1.0, zeroes_masked=True)(q, weights(1, 2, 1, 4), weights(1, 2, 1, 4), constant(0, F32), keep)

    y = check(function, tensor(1, 3, 1, 4), tensor(3, 2, dtype=BOOL), feeds=[[q, keep]]).run({"x0": q, "x1": keep})[
        "y0"
    ]
    assert not y[0, 0].any() and np.isnan(y[0, 1]).all() and y[0, 2].all()


STEPS = [dict(zip("bqk", s)) for s in [(1, 1, 100), (2, 4, 33), (1, 5, 33), (1, 1, 0), (0, 1, 3)]]


@pytest.mark.parametrize("stored", [F32, F16, BF16], ids=str)
def test_capped_scores_of_a_cache_within_a_window(stored, target):
    def function(q, k, v):
        k, v = (transpose(x, (0, 2, 1, 3)) for x in (k, v))
        back = iota(q.shape[1], 1) + (k.shape[1] - q.shape[1]) - iota(k.shape[1])
        return Attention(0.7, cap=1.5)(q, k, v, constant(0, F32), (back >= 0) & (back < 20))

    types = tensor("b", "q", 10, 20), tensor("b", 2, "k", 20, dtype=stored), tensor("b", 2, "k", 70, dtype=stored)
    check(function, *types, sizes=STEPS, target=target)


def test_few_queries_give_the_same_bits_on_any_threads_and_in_any_company():
    def function(q, k, keep):
        return Attention(0.3)(q, k, k, constant(0, F32), keep)

    types = tensor(1, "q", 6, 32), tensor(1, 900, 1, 32), tensor("q", 900, dtype=BOOL)
    q, k, keep = (
        random((1, 3, 6, 32)),
        random((1, 900, 1, 32)),
        abs(np.arange(900) - np.array([[100], [500], [850]])) < 99,
    )
    alone, shared = (engine_of(function, *types, threads=threads) for threads in (1, 7))
    want = alone.run({"x0": q, "x1": k, "x2": keep})["y0"]
    np.testing.assert_array_equal(shared.run({"x0": q, "x1": k, "x2": keep})["y0"], want)
    np.testing.assert_array_equal(alone.run({"x0": q[:, 2:], "x1": k, "x2": keep[2:]})["y0"], want[:, 2:])


def test_one_query_meets_a_hidden_nan_among_the_values_but_not_among_the_keys():
    q, k, v = random((1, 1, 2, 8)), random((1, 70, 1, 8)), random((1, 70, 1, 8), seed=1)
    k[0, [3, 45]] = v[0, 3, 0, 5] = np.nan
    types = [tensor(*x.shape) for x in (q, k, v)]
    engine = check(lambda *x: Attention(0.5)(*x, constant(0, F32), iota(70) > 45), *types, feeds=[[q, k, v]])
    assert np.isnan(engine.run({"x0": q, "x1": k, "x2": v})["y0"]).sum() == 2
