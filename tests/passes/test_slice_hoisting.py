import numpy as np
import pytest
from engines import assert_close, feed_of, graph_of, tensor, weights

from planish.ir.types import I64
from planish.ir.verify import verify
from planish.ops import Attention, MatMul, Normalize, Softmax
from planish.ops.build import apply, gather, iota, matmul, reshape, sliced
from planish.ops.folding import constant
from planish.ops.interpreter import interpret
from planish.passes.slice_hoisting import hoist_slices


def layer(x):
    batch, tokens, width = x.shape
    q, k, v = (reshape(matmul(x, weights(8, 8, seed=seed)), (batch, tokens, 2, 4)) for seed in range(3))
    mixed = Attention(0.5)(q, k, v, constant(0, x.dtype), iota(tokens) <= iota(tokens, 1))
    x = x + matmul(reshape(mixed, (batch, tokens, width)), weights(8, 8, seed=4))
    hidden = apply("gelu", matmul(Normalize(2, 1e-5, True)(x), weights(8, 16)) + weights(16))
    return x + matmul(hidden, weights(16, 8))


def product_shapes(function, *types):
    before = graph_of(function, *types)
    after = hoist_slices(before)
    verify(after)
    for sizes in ({"b": 2, "t": 5}, {"b": 1, "t": 1}, {"b": 0, "t": 3}):
        feed = {name: x % sizes["t"] if x.dtype == I64 else x for name, x in feed_of(before, sizes).items()}
        for got, want in zip(interpret(after, feed).values(), interpret(before, feed).values()):
            assert_close(got, want)
    return [tuple(map(str, n.output.shape[:3])) for n in after.nodes if isinstance(n.op, MatMul | Attention)]


@pytest.mark.parametrize("last", [False, True])
def test_a_head_on_one_token_needs_all_tokens_only_for_keys_and_values(last):
    shapes = product_shapes(lambda x: sliced(layer(x), 1, (x.shape[1] - 1) * last, 1), tensor("b", "t", 8))
    assert sorted(shape[1] for shape in shapes) == ["1"] * 5 + ["t"] * 2


def test_a_gather_of_one_token_per_row():
    def function(x, places):
        return gather(matmul(x, weights(8, 8)) * 2, 0, reshape(places, places.shape[:1]))

    assert product_shapes(function, tensor("t", 8), tensor("b", 1, dtype=I64)) == [("b", "8")]


def test_one_row_of_a_batch_needs_no_other():
    shapes = product_shapes(lambda x: sliced(layer(x), 0, 2, 1), tensor(4, "t", 8))
    assert {shape[0] for shape in shapes} == {"1"}


def test_columns_that_nobody_reads():
    assert product_shapes(lambda x: sliced(matmul(x, weights(8, 9)) + weights(9), 1, 7, 3, -2), tensor("t", 8)) == [
        ("t", "3")
    ]


@pytest.mark.parametrize(
    "head",
    [
        lambda y: [sliced(y, 0, 0, 1), y],
        lambda y: [sliced(y, 0, 0, 1), sliced(y, 0, y.shape[0] - 1, 1)],
        lambda y: sliced(Softmax(0)(y), 0, 0, 1),
        lambda y: sliced(reshape(y, (y.shape[0] * 2, 4)), 0, 0, 1),
        lambda y: gather(y, 0, constant(np.zeros(50, I64))),
    ],
    ids=["read whole", "read twice", "mixed", "regrouped", "enlarged"],
)
def test_what_stays(head):
    assert product_shapes(lambda x: head(matmul(x, weights(8, 8))), tensor("t", 8)) == [("t", "8")]
