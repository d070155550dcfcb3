"""Biases that multiply queries or keys by relative positions, and attention between tokens and something else."""

import numpy as np
import pytest
from engines import HOST, assert_close, build, program_of, tensor
from passes.padding.harness import (
    HEADS,
    IDS,
    LOWEST,
    MASK,
    MASKS,
    UNEVEN,
    WIDTH,
    additive,
    assert_packed,
    attend,
    by_key,
    by_query,
    check,
    chosen,
    dense,
    embed,
    feed_for,
    kept_under,
    products_with_weights,
    small,
    unpadded,
)

from planish.ir import dims
from planish.ir.program import Allocate, walk
from planish.ir.types import BOOL, F32, I64
from planish.ops import Attention, Conv, Elementwise, PackedAttention
from planish.ops.build import (
    apply,
    broadcast,
    cast,
    concat,
    full,
    gather,
    iota,
    matmul,
    move_axis,
    reshape,
    sliced,
    transpose,
)
from planish.ops.folding import constant
from planish.ops.interpreter import interpret
from planish.ops.windows import WindowAxis
from planish.passes import optimize
from planish.passes.padding.distances import tabulate_distances

DEPTH, BUCKETS = WIDTH // HEADS, 7
FILLED = MASKS[:-1]
LONG = [[1] * 40, [1] * 19 + [0] * 21, [0] * 5 + [1] * 35, [1, 1, 0] * 13 + [1], [0] * 40]


def heads(x, seed):
    return reshape(dense(x, seed), (*x.shape[:2], HEADS, DEPTH))


def clipped(length):
    return apply("min", apply("max", iota(length, 1) - iota(length) + 3, 0), BUCKETS - 1)


def logarithmic(length, sign=1):
    distance = iota(length, 1) - iota(length) if sign > 0 else iota(length) - iota(length, 1)
    far = cast(apply("log", cast(apply("abs", distance), F32) + 1.5), I64)
    return apply("min", far, 2) + cast(distance < 0, I64) * 3


def by_bucket(x, buckets=clipped, own=iota):
    """Each token meets a table that is repeated for each row, and picks from that for each other token."""
    batch, length = x.shape[:2]
    x = reshape(move_axis(x, 2, 1), (batch * HEADS, length, DEPTH))
    table = reshape(
        broadcast(small(HEADS, DEPTH, BUCKETS), (batch, HEADS, DEPTH, BUCKETS)), (batch * HEADS, DEPTH, BUCKETS)
    )
    picked = gather(matmul(x, table), 0, iota(batch * HEADS, 2), reshape(own(length), (length, 1)), buckets(length))
    return reshape(picked, (batch, HEADS, length, length))


def disentangled(q, k, **options):
    return (by_bucket(q, **options) + transpose(by_bucket(k, **options), (0, 1, 3, 2))) / 2


def by_pair(q, k):
    """A vector for each pair of positions, which both the query and the key meet."""
    batch, length = q.shape[:2]
    vectors = gather(small(BUCKETS, DEPTH), 0, clipped(length))
    a, b = (
        reshape(
            matmul(reshape(move_axis(x, 1, 0), (length, batch * HEADS, DEPTH)), transpose(vectors, order)),
            (length, batch, HEADS, length),
        )
        for x, order in [(q, (0, 2, 1)), (k, (1, 2, 0))]
    )
    return transpose(a, (1, 2, 0, 3)) + transpose(b, (1, 2, 3, 0))


def shifted(q, k, dropped=1, start=0):
    batch, length = q.shape[:2]
    positions = apply("sin", cast(iota(2 * length - 1), F32) * small(HEADS, DEPTH, 1))
    scores = concat([full((batch, HEADS, length, 1), 0, F32), matmul(move_axis(q, 2, 1), positions)], 3)
    scores = sliced(reshape(scores, (batch, HEADS, 2 * length, length)), 2, dropped, 2 * length - 1)
    return sliced(reshape(scores, (batch, HEADS, length, 2 * length - 1)), 3, start, length)


def encoder(term, hide):
    def function(mask, ids):
        x = embed(ids)
        for seed in (0, 3):
            q, k, v = (heads(x, seed + i) for i in range(3))
            bias, keep = hide(mask, term(q, k))
            x += reshape(Attention(0.5, LOWEST)(q, k, v, bias, keep), x.shape)
        return x, sliced(x, 1, 0, 1), sliced(x, 1, x.shape[1] - 1, 1)

    return function


def hide_keys(mask, bias):
    return bias + chosen(by_key(mask), -1e4), constant(True)


def hide_queries_too(mask, bias):
    return bias, cast(by_key(mask) * by_query(mask), BOOL)


def hide_all_but_itself(mask, bias):
    return bias, cast(by_key(mask), BOOL) | apply("eq", iota(mask.shape[1]), iota(mask.shape[1], 1))


@pytest.mark.parametrize("hide", [hide_keys, hide_queries_too, hide_all_but_itself])
@pytest.mark.parametrize("term", [disentangled, by_pair, shifted])
def test_products_with_positions_are_packed(term, hide):
    result = assert_packed(encoder(term, hide), masks=FILLED)
    assert sum(isinstance(node.op, PackedAttention) for node in result.graph.nodes) == 2


@pytest.mark.parametrize("term", [disentangled, shifted])
def test_engines_store_no_such_product_for_pairs_of_tokens(term):
    result = assert_packed(encoder(term, hide_queries_too), masks=[UNEVEN, LONG, [[1]]], compiled=True)
    sizes = [dims.product(x.shape) for x in walk(program_of(optimize(result.graph)).body) if isinstance(x, Allocate)]
    kept, (batch, length) = next(iter(result.token_outputs.values())).shape[0], result.kept.shape
    assert all(
        dims.exact_quotient(size, pairs) is None for size in sizes for pairs in (kept * kept, batch * length * length)
    )


@pytest.mark.parametrize(
    "term",
    [
        lambda q, k: by_bucket(q, own=lambda length: -iota(length)),
        lambda q, k: shifted(q, k, dropped=0),
        lambda q, k: shifted(q, k, start=q.shape[1] - 1),
        lambda q, k: disentangled(q, k) * 1e5,
    ],
    ids=["other tokens", "into the row before", "into the next row", "outweighs the mask"],
)
def test_terms_through_which_padding_has_a_say_stay_padded(term):
    result = check(encoder(term, hide_keys), masks=[UNEVEN], tolerance=1e-2)
    assert result.notes and not result.ignores_padding


def test_a_key_that_is_open_beside_the_diagonal_is_not_shut_out():
    def hide(mask, bias):
        return bias, cast(by_key(mask), BOOL) | apply("eq", iota(mask.shape[1]) + 1, iota(mask.shape[1], 1))

    assert "do not provably shut out" in check(encoder(disentangled, hide), masks=[UNEVEN]).notes[0]


def test_a_bias_from_the_end_of_a_stored_table():
    def function(mask, ids):
        length = dims.minimum(mask.shape[1], 8)
        slopes = sliced(small(HEADS, 1, 8), 2, 8 - length, length)
        return attend(embed(ids), slopes, cast(by_key(mask), BOOL), zeroes_nan=True)

    assert_packed(function, masks=FILLED)


@pytest.mark.parametrize(
    "term",
    [
        lambda q, k: move_axis(gather(small(BUCKETS, HEADS), 0, logarithmic(q.shape[1])), 2, 0),
        lambda q, k: gather(small(BUCKETS), 0, logarithmic(q.shape[1], -1)),
        lambda q, k: disentangled(q, k, buckets=logarithmic),
    ],
    ids=["a bias for each head", "one bias", "disentangled"],
)
def test_buckets_are_worked_out_once_for_each_distance(term):
    graph, result = unpadded(encoder(term, hide_keys))
    tabulated = tabulate_distances(optimize(result.graph))
    assert {node.output.rank for node in tabulated.nodes if node.op == Elementwise("log")} == {1}
    engine = build(tabulated, HOST)
    for mask in [UNEVEN, LONG, [[1]]]:
        feed = feed_for(graph, mask)
        want = interpret(graph, feed)["y0"] * np.array(mask, F32)[..., None]
        assert_close(engine.run(feed)["y0"], want, 1e-4)


def cross(queries, keys, bias, **options):
    mixed = Attention(0.5, **options)(heads(queries, 4), heads(keys, 5), heads(keys, 6), bias, constant(True))
    return reshape(mixed, queries.shape)


@pytest.mark.parametrize("lowest", [-1e4, LOWEST, -np.inf])
def test_other_queries_attend_to_packed_tokens(lowest):
    def function(mask, ids, others):
        bias = chosen(by_key(mask), lowest)
        return cross(embed(others), attend(embed(ids), bias, zeroes_nan=True), bias, zeroes_nan=True)

    result = assert_packed(function, MASK, IDS, tensor("b", 3, dtype=I64), compiled=lowest == LOWEST)
    # Under a finite mask, the queries of an empty row weigh all its padding.
    assert kept_under(result, [[0, 1, 0], [0, 0, 0]]) == [[0, 1, 0], [1, 0, 0] if lowest == -np.inf else [1, 1, 1]]


def test_other_queries_that_see_padding_keep_it():
    def function(mask, ids, others):
        return cross(embed(others), attend(embed(ids), additive(mask)), additive(mask, -10))

    result = check(function, MASK, IDS, tensor("b", 3, dtype=I64), masks=[UNEVEN])
    assert not result.packed and "do not provably shut out" in result.notes[0]


def test_packed_tokens_attend_to_other_keys():
    def function(mask, ids, memory):
        return dense(cross(attend(embed(ids), additive(mask, -1e4)), memory, constant(0, F32)))

    assert_packed(function, MASK, IDS, tensor("b", 3, WIDTH), tolerance=2e-3)


def test_each_row_may_have_a_matrix_of_its_own():
    assert_packed(lambda mask, ids, own: dense(matmul(dense(embed(ids)), own)), MASK, IDS, tensor("b", WIDTH, WIDTH))


@pytest.mark.parametrize("taps, before, packed", [(1, 0, 2), (1, 1, 1), (3, 1, 1)])
def test_only_a_window_of_one_token_is_packed(taps, before, packed):
    def function(mask, ids):
        window = WindowAxis(taps, 1, 1, before, mask.shape[1])
        x = Conv((window,), groups=2)(move_axis(dense(embed(ids)), 2, 1), small(WIDTH, WIDTH // 2, taps))
        return dense(move_axis(x, 1, 2), seed=2)

    assert products_with_weights(check(function, compiled=packed == 2).graph) == (packed, 2 - packed)
