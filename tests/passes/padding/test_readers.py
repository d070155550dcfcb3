import numpy as np
import pytest
from engines import graph_of, tensor
from passes.padding.harness import (
    IDS,
    MASK,
    MASKS,
    UNEVEN,
    WIDTH,
    additive,
    assert_packed,
    by_token,
    check,
    dense,
    embed,
    encode,
    kept_under,
    products_with_weights,
    small,
)

from planish.errors import InputError
from planish.ir.types import BOOL, F16, F32, I64
from planish.ops import ArgSort, Conv, WindowAxis
from planish.ops.build import (
    apply,
    broadcast,
    cast,
    gather,
    iota,
    matmul,
    reduce,
    reshape,
    sliced,
    transpose,
    where,
)
from planish.ops.folding import constant
from planish.ops.interpreter import interpret
from planish.passes import optimize
from planish.passes.padding import would_gain


def with_head(head):
    return lambda mask, ids: head(encode(ids, additive(mask)), mask)


def mean(x, mask):
    weights = broadcast(by_token(mask, x.dtype), x.shape)
    return reduce("add", x * weights, [1], False) / apply("max", reduce("add", weights, [1], False), 1e-3)


def last_real(mask):
    return reduce("add", cast(cast(mask, BOOL), I64), [1], False) - 1


def flat(x):
    return reshape(x, (x.shape[0] * x.shape[1], WIDTH))


def elements(x, mask):
    batch = x.shape[0]
    index = broadcast(reshape(last_real(mask), (batch, 1, 1)), (batch, 1, WIDTH))
    return gather(x, 0, iota(batch, 2), index, iota(WIDTH))


def convolve(x):
    return transpose(
        Conv((WindowAxis(3, 1, 1, 1, x.shape[1]),))(transpose(x, (0, 2, 1)), small(WIDTH, WIDTH, 3)), (0, 2, 1)
    )


POOLS = {
    "mean": mean,
    "sum of everything": lambda x, m: reduce("add", x * by_token(m), [0, 1, 2]),
    "flat sum": lambda x, m: reduce("add", flat(x * by_token(m)), [0]),
    "channels first": lambda x, m: reduce("add", transpose(x * by_token(m), (2, 1, 0)), [1]),
    "max": lambda x, m: reduce("max", where(by_token(m, BOOL), x, -np.inf), [1]),
    "max with zeros": lambda x, m: reduce("max", (x - 9) * by_token(m), [1]),
    "sum with a filler": lambda x, m: reduce("add", where(by_token(m, BOOL), x, 2.0), [1]),
    "product": lambda x, m: matmul(transpose(by_token(m), (0, 2, 1)), x),
    "fed back": lambda x, m: dense(x * dense(reshape(mean(x, m), (x.shape[0], 1, WIDTH)), seed=7), seed=8),
}
PICKS = {
    "first": lambda x, m: dense(sliced(x, 1, 0, 1), seed=9),
    "last": lambda x, m: sliced(x, 1, x.shape[1] - 1, 1),
    "listed": lambda x, m: gather(x, 1, constant([[0, -1], [-1, 0]])),
    "clamped": lambda x, m: gather(x, 1, constant([-2, 70]), clamps=True),
    "last real": lambda x, m: gather(x, 0, iota(x.shape[0]), last_real(m)),
    "flat": lambda x, m: gather(flat(x), 0, iota(x.shape[0]) * x.shape[1] + apply("max", last_real(m), 0)),
    "elements": elements,
    "tokens first": lambda x, m: sliced(transpose(x, (1, 0, 2)), 0, 0, 1),
    "tokens last": lambda x, m: gather(transpose(x, (2, 0, 1)), 2, constant([0, 0, -1])),
}
MIXERS = {
    "mean": (lambda x, m: reduce("add", x, [1]), "(Reduce) reduces over the tokens"),
    "inverted": (lambda x, m: reduce("add", x * (1 - by_token(m)), [1]), "(Reduce) reduces over the tokens"),
    "over the batch": (lambda x, m: reduce("add", x, [0]), "but is float32[1, t, 8]"),
    "all but one": (lambda x, m: sliced(x, 1, 1, x.shape[1] - 1), "utput 'y0' does not begin with the batch"),
    "mirrored": (lambda x, m: sliced(x, 1, x.shape[1] - 1, x.shape[1], -1), "(Slice) moves tokens"),
    "convolution": (lambda x, m: convolve(x), "(Conv) slides a window"),
    "best": (
        lambda x, m: gather(x, 0, iota(x.shape[0], 2), sliced(ArgSort(1)(sliced(x, 2, 0, 1)), 1, 0, 1)),
        "(Gather) picks positions that depend on all of them",
    ),
}


@pytest.mark.parametrize("head", POOLS.values(), ids=POOLS)
def test_masked_pooling_reads_the_packed_tokens(head):
    assert_packed(with_head(head), masks=[*MASKS, np.zeros((2, 0))])


@pytest.mark.parametrize("head", PICKS.values(), ids=PICKS)
def test_picked_positions_are_kept(head):
    assert_packed(with_head(head))


def test_heads_in_an_engine():
    heads = [POOLS["mean"], POOLS["max with zeros"], PICKS["first"], PICKS["elements"]]
    assert_packed(with_head(lambda x, mask: [x, *(head(x, mask) for head in heads)]), compiled=True)


@pytest.mark.parametrize(("head", "note"), MIXERS.values(), ids=MIXERS)
def test_what_mixes_in_padding_keeps_the_layers_before_it_padded(head, note):
    result = check(with_head(head), masks=[UNEVEN])
    assert any(note in each for each in result.notes), result.notes
    assert products_with_weights(result.graph) == (0, 2)


def test_a_token_output_is_zeroed_even_if_it_is_computed_padded():
    result = check(with_head(lambda x, mask: [x, reduce("add", x, [1]), dense(x, seed=9)]), compiled=True)
    assert list(result.token_outputs) == ["y0", "y2"]
    assert products_with_weights(result.graph) == (1, 2)


def test_layers_on_both_sides_of_a_masked_convolution_are_packed():
    result = check(with_head(lambda x, mask: dense(convolve(x * by_token(mask)), seed=9)))
    assert len(result.notes) == 1 and "(Conv)" in result.notes[0]
    assert products_with_weights(result.graph) == (3, 0)


def test_halves_are_pooled_in_float32():
    def function(mask, ids):
        return mean(dense(embed(ids * 0, F16)), mask)

    assert_packed(function, masks=[np.ones((1, 3000))])


def test_positions_from_an_input_are_kept_and_checked():
    def function(mask, ids, places):
        return gather(encode(ids, additive(mask)), 0, iota(ids.shape[0]), places - 4)

    result = assert_packed(function, MASK, IDS, tensor("b", dtype=I64), masks=[UNEVEN])
    with pytest.raises(InputError, match="index 5 is outside an axis of size 2"):
        interpret(result.graph, {"x0": np.ones((1, 2), I64), "x1": np.ones((1, 2), I64), "x2": np.array([9])})


def test_the_last_real_token_costs_nothing_extra():
    result = assert_packed(with_head(PICKS["last real"]), masks=[])
    assert kept_under(result, [[1, 1, 0, 0], [1, 0, 0, 0]]) == [[1, 1, 0, 0], [1, 0, 0, 0]]


def test_pooling_alone_is_a_gain():
    def function(mask, x):
        return mean(dense(x), mask)

    result = assert_packed(function, tensor("b", "t", dtype=F32), tensor("b", "t", WIDTH))
    assert would_gain(optimize(graph_of(function, MASK, tensor("b", "t", WIDTH)))) == "x0"
    assert result.token_inputs == ["x0", "x1"]
