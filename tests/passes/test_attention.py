from functools import partial

import numpy as np
import pytest
from engines import build, check
from passes.harness import B, S, T, assert_becomes, graph_of, nodes_of, numbers, optimized, tensor

from planish.ir.dims import Symbol
from planish.ir.types import BOOL, F16, F32
from planish.ops import Attention, Constant, Softmax
from planish.ops.build import apply, broadcast, cast, gather, iota, matmul, reshape, transpose, where
from planish.ops.folding import constant
from planish.ops.interpreter import interpret
from planish.passes import optimize

LOWEST = float(np.finfo(F32).min)
QKV = tensor(B, T, 4, 3), tensor(B, S, 4, 3), tensor(B, S, 4, 2)
MASKS = tensor(B, 1, 1, S), tensor(B, 1, T, S, dtype=BOOL)


def swap(x):
    return transpose(x, (0, 2, 1, 3))


def product(q, k):
    return matmul(swap(q), transpose(k, (0, 2, 3, 1)))


def weigh(scores, v, after=lambda weights: weights, axis=3):
    return swap(matmul(after(Softmax(axis)(scores)), swap(v)))


def fused(q, k, v, bias=None, keep=None, scale=1.0, **options):
    bias, keep = constant(0, q.dtype) if bias is None else bias, constant(True) if keep is None else keep
    return Attention(scale, **options)(q, k, v, bias, keep)


def causal():
    return iota(S) <= iota(T, 1)


def zero_nan(weights):
    return where(~apply("eq", weights, weights), 0, weights)


@pytest.mark.parametrize(
    "scores",
    [
        lambda q, k: product(q, k) / 4,
        lambda q, k: 0.25 * product(q, k),
        lambda q, k: product(q * 0.25, k),
        lambda q, k: matmul(swap(q) * 0.5, transpose(k, (0, 2, 3, 1)) * 0.5),
        lambda q, k: matmul(swap(q), reshape(transpose(reshape(swap(k), (B * 4, S, 3)), (0, 2, 1)), (B, 4, 3, S)) / 4),
    ],
)
def test_the_scale_may_be_anywhere(scores):
    assert_becomes(lambda q, k, v: weigh(scores(q, k), v), lambda q, k, v: fused(q, k, v, scale=0.25), *QKV)


@pytest.mark.parametrize(
    "masked, options",
    [
        (lambda s, bias, keep: bias + s, lambda bias, keep: {"bias": bias}),
        (lambda s, bias, keep: s - bias, lambda bias, keep: {"bias": -bias}),
        (lambda s, bias, keep: s + broadcast(bias, s.shape), lambda bias, keep: {"bias": bias}),
        (lambda s, bias, keep: s + bias + bias * bias, lambda bias, keep: {"bias": bias + bias * bias}),
        (lambda s, bias, keep: s + where(keep, 0, LOWEST), lambda bias, keep: {"bias": where(keep, 0, LOWEST)}),
        (lambda s, bias, keep: where(keep, s, -np.inf), lambda bias, keep: {"keep": keep}),
        (lambda s, bias, keep: where(keep, LOWEST, s), lambda bias, keep: {"keep": ~keep, "fill": LOWEST}),
        (
            lambda s, bias, keep: where(causal(), where(keep, s + bias, -1e4), -1e4),
            lambda bias, keep: {"bias": bias, "keep": keep & reshape(causal(), (1, 1, T, S)), "fill": -1e4},
        ),
    ],
)
@pytest.mark.parametrize("guarded", [False, True])
def test_masks(masked, options, guarded):
    assert_becomes(
        lambda q, k, v, *masks: weigh(masked(product(q, k), *masks), v, *[zero_nan] * guarded),
        lambda q, k, v, *masks: fused(q, k, v, **options(*masks), zeroes_nan=guarded),
        *QKV,
        *MASKS,
    )


def test_heads_folded_into_the_batch():
    def spelled(q, k, v, bias, keep):
        q, k, v = (reshape(swap(x), (B * 4, x.shape[1], x.shape[3])) for x in (q, k, v))
        scores = reshape(matmul(q, transpose(k, (0, 2, 1))), (B, 4, T, S)) + bias
        return swap(reshape(matmul(Softmax(2)(reshape(scores, (B * 4, T, S))), v), (B, 4, T, 2)))

    assert_becomes(spelled, lambda q, k, v, bias, keep: fused(q, k, v, bias), *QKV, *MASKS)


def test_a_mask_folded_into_the_batch():
    def spelled(q, k, v, bias, keep):
        q, k, v = (reshape(swap(x), (B * 4, x.shape[1], x.shape[3])) for x in (q, k, v))
        scores = matmul(q, transpose(k, (0, 2, 1))) + reshape(broadcast(bias, (B, 4, 1, S)), (B * 4, 1, S))
        return swap(reshape(matmul(Softmax(2)(scores), v), (B, 4, T, 2)))

    assert_becomes(spelled, lambda q, k, v, bias, keep: fused(q, k, v, bias), *QKV, *MASKS)


@pytest.mark.parametrize(
    "q, k, v, bias",
    [
        ((T, 3), (3, S), (S, 2), (S,)),
        ((B, T, 3), (B, 3, S), (B, S, 2), (B, 1, S)),
        ((1, 4, T, 3), (3, S), (B, 1, S, 2), (4, T, 1)),
        ((B, 2, 3, T, 3), (B, 2, 1, 3, S), (B, 2, 1, S, 2), (2, 1, T, S)),
        ((B, 1, 3), (B, 3, 1), (B, S, 2), (T, S)),
    ],
)
def test_any_rank_and_any_broadcast(q, k, v, bias):
    def spelled(q, k, v, bias):
        scores = matmul(q, k) + bias
        return matmul(Softmax(scores.rank - 1)(scores), v)

    assert nodes_of(optimized(spelled, *(tensor(*shape) for shape in (q, k, v, bias))), Attention)


def test_a_mask_with_sizes_of_its_own():
    mask = tensor(Symbol("rows").dim, 1, 1, Symbol("columns").dim)
    before = graph_of(lambda q, k, v, bias: weigh(product(q, k) + bias, v), *QKV, mask)
    after = optimize(before)
    assert nodes_of(after, Attention)
    rng = np.random.default_rng(0)
    for batch, rows, columns in [(2, 2, 5), (1, 3, 5), (2, 1, 1)]:
        shapes = (batch, 2, 4, 3), (batch, 5, 4, 3), (batch, 5, 4, 2), (rows, 1, 1, columns)
        feed = {f"x{i}": rng.normal(size=shape).astype(F32) for i, shape in enumerate(shapes)}
        np.testing.assert_allclose(interpret(after, feed)["y0"], interpret(before, feed)["y0"], atol=1e-5, strict=True)


def test_a_bias_may_be_scaled_with_the_product():
    assert_becomes(
        lambda q, k, v, bias: weigh((product(q, k) + bias) * 0.25, v),
        lambda q, k, v, bias: fused(q, k, v, bias * 0.25, scale=0.25),
        *QKV,
        MASKS[0],
    )


def repeated(x, axis):
    """Axis 2 repeats each head in place, and axis 1 repeats all of them in turn."""
    shape = [B, 2, 2, S, x.shape[3]]
    return swap(reshape(broadcast(reshape(swap(x), [*shape[:axis], 1, *shape[axis + 1 :]]), shape), (B, 4, *shape[3:])))


def test_grouped_heads_are_not_repeated():
    types = QKV[0], tensor(B, S, 2, 3), tensor(B, S, 2, 2)
    assert_becomes(lambda q, k, v: weigh(product(q, repeated(k, 2)), repeated(v, 2)), fused, *types)
    tiled = optimized(lambda q, k, v: weigh(product(q, repeated(k, 1)), repeated(v, 1)), *types)
    assert nodes_of(tiled, Attention)[0].inputs[1].shape[2] == 4


def test_a_softmax_in_float32_between_halves():
    assert_becomes(
        lambda q, k, v: weigh(cast(product(q, k), F32), v, lambda weights: cast(weights, F16)),
        fused,
        *(tensor(*x.shape, dtype=F16) for x in QKV),
        tolerance=1e-2,
    )


@pytest.mark.parametrize(
    "lookalike",
    [
        lambda s, v, bias, keep: weigh(s, v, axis=2),
        lambda s, v, bias, keep: weigh((s + bias) * 3, v),
        lambda s, v, bias, keep: weigh(bias - s, v),
        lambda s, v, bias, keep: weigh(s * bias, v),
        lambda s, v, bias, keep: weigh(2 / s, v),
        lambda s, v, bias, keep: weigh(where(keep, s, -5) + bias, v),
        lambda s, v, bias, keep: weigh(where(causal(), where(keep, s, -5), -7), v),
        lambda s, v, bias, keep: weigh(where(keep, s, bias), v),
        lambda s, v, bias, keep: weigh(reshape(reshape(s, (B, 4, S, T)) + transpose(bias, (0, 1, 3, 2)), s.shape), v),
        lambda s, v, bias, keep: weigh(cast(cast(s, F16), F32), v),
        lambda s, v, bias, keep: weigh(s, v, lambda p: cast(cast(p, F16), F32)),
        lambda s, v, bias, keep: weigh(s, v, lambda p: where(apply("eq", p, p), p, 1)),
        lambda s, v, bias, keep: [weigh(s, v), Softmax(3)(s)],
        lambda s, v, bias, keep: [weigh(s, v, zero_nan), Softmax(3)(s)],
        lambda s, v, bias, keep: [weigh(s + bias, v), s],
    ],
)
def test_lookalikes_stay_apart(lookalike):
    graph = optimized(lambda q, k, v, *masks: lookalike(product(q, k), v, *masks), *QKV, *MASKS)
    assert not nodes_of(graph, Attention)


def test_halves_that_are_widened_until_their_scores_are_scaled():
    def before(q, k, v, bias):
        scores = matmul(cast(swap(q), F32), cast(transpose(k, (0, 2, 3, 1)), F32))
        return weigh(cast(scores * 0.25 + cast(bias, F32), F16), v)

    types = (tensor(*x.shape, dtype=F16) for x in (*QKV, MASKS[0]))
    assert len(nodes_of(optimized(before, *types, tolerance=1e-2), Attention)) == 1


def widened_attention(adjust, q, k, v, *masks):
    scores = adjust(cast(matmul(q, k), F32), *(cast(mask, F32) for mask in masks))
    return matmul(cast(Softmax(1)(scores), F16), v)


@pytest.mark.parametrize(
    "adjust, is_recognised",
    [
        (lambda s, lowest, _: s + lowest, True),
        (lambda s, lowest, _: s * 32768, True),
        (lambda s, lowest, _: where(lowest < 0, -1e30, s), True),
        (lambda s, lowest, also: s + lowest + also, False),
    ],
    ids=["bias", "scale", "fill", "two biases"],
)
def test_scores_in_float32_may_leave_the_range_of_halves(adjust, is_recognised):
    arrays = [*(numbers(4, 4, seed=seed).astype(F16) for seed in range(3)), *[np.full((4, 4), -65504, F16)] * 2]
    graph = graph_of(partial(widened_attention, adjust), *[tensor(4, 4, dtype=F16)] * 5)
    after, feed = optimize(graph), dict(zip(graph.input_names, arrays))
    for got in (build(after).run(feed), interpret(after, feed)):
        np.testing.assert_allclose(got["y0"], interpret(graph, feed)["y0"], atol=2e-2, equal_nan=False)
    assert len(nodes_of(after, Attention)) == is_recognised


def test_attention_without_heads_is_empty():
    check(lambda q: Attention(1)(q, q, q, constant(0, F32), constant(True)), tensor(1, 2, 0, 4))


def test_a_soft_cap():
    def capped(q, k, v, bias):
        return weigh(apply("tanh", product(q, k) * 0.5 / 2) * 2 + bias, v)

    assert_becomes(capped, lambda q, k, v, bias: fused(q, k, v, bias, scale=0.5, cap=2.0), *QKV, MASKS[0])


@pytest.mark.parametrize(
    "scores",
    [
        lambda s, bias: apply("tanh", s + bias) * 2,
        lambda s, bias: apply("tanh", apply("tanh", s)),
        lambda s, bias: (apply("tanh", s) + bias) * 2,
    ],
)
def test_what_is_no_soft_cap(scores):
    graph = optimized(lambda q, k, v, bias: weigh(scores(product(q, k), bias), v), *QKV, MASKS[0])
    assert not nodes_of(graph, Attention)


def test_a_cap_may_be_negative():
    graph = optimized(lambda q, k, v: weigh(apply("tanh", product(q, k)) * -2, v), *QKV)
    assert [node.op.cap for node in nodes_of(graph, Attention)] == [-2]


def test_heads_are_shared_under_a_mask_that_names_its_keys_otherwise():
    def function(q, k, bias):
        repeated = broadcast(reshape(k, (B, 2, 1, S, 3)), (B, 2, 2, S, 3))
        k = swap(reshape(repeated, (B, 4, S, 3)))
        return weigh(product(q, k) + bias, k)

    graph = optimize(before := graph_of(function, QKV[0], tensor(B, 2, S, 3), tensor(B, 1, 1, Symbol("all").dim)))
    assert [x.shape[2] for x in nodes_of(graph, Attention)[0].inputs[:3]] == [4, 2, 2]
    feed = {"x0": numbers(2, 1, 4, 3), "x1": numbers(2, 2, 5, 3), "x2": numbers(2, 1, 1, 5)}
    np.testing.assert_allclose(build(graph).run(feed)["y0"], interpret(before, feed)["y0"], 1e-5, 1e-5)


def test_a_scale_for_each_head_goes_into_the_queries():
    def function(q, k, v):
        return weigh(product(q, k) * constant(np.array([0.5, 3, 10, -2], F32).reshape(4, 1, 1)), v)

    assert nodes_of(optimized(function, *QKV), Attention)


def test_scores_may_be_broadcast():
    def function(q, k, v):
        return weigh(broadcast(product(q, k), (2, 4, 5, 6)), v)

    assert nodes_of(optimized(function, tensor(2, 1, 4, 3), tensor(2, 6, 4, 3), tensor(2, 6, 4, 2)), Attention)


def test_a_bias_from_a_table_of_fixed_positions_is_looked_up_while_building():
    def function(q, k, v):
        bias = gather(constant(numbers(23, 4)), 0, iota(12) - iota(12, 1) + 11)
        return weigh(product(q, k) + transpose(bias, (2, 0, 1)), v)

    (node,) = nodes_of(optimized(function, *[tensor(B, 12, 4, 3)] * 3), Attention)
    assert isinstance(node.inputs[3].op, Constant)
