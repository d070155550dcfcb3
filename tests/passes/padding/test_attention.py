import numpy as np
import pytest
from engines import graph_of, program_of, tensor
from passes.padding.harness import (
    HEADS,
    IDS,
    LOWEST,
    MASK,
    MASKS,
    ODD,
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
    encode,
    kept_under,
    products_with_weights,
    small,
    unpadded,
)

from planish.ir import dims
from planish.ir.program import Allocate, walk
from planish.ir.types import BOOL, F16, F32, I32, I64, U8
from planish.ops import Attention, Scan, Softmax
from planish.ops.build import (
    apply,
    broadcast,
    cast,
    concat,
    gather,
    iota,
    matmul,
    move_axis,
    reshape,
    sliced,
    transpose,
)
from planish.ops.folding import constant
from planish.passes import optimize
from planish.passes.padding import would_gain


def distance(mask):
    return iota(mask.shape[1]) - iota(mask.shape[1], 1)


def causal(mask):
    return (distance(mask) <= 0) & cast(by_key(mask), BOOL)


def stored_causal(mask):
    length = mask.shape[1]
    table = sliced(sliced(constant(np.tri(8, dtype=bool)), 0, 0, length), 1, 0, length)
    return table & cast(by_key(mask), BOOL)


def relative(mask):
    buckets = apply("min", apply("abs", distance(mask)), 3) + cast(distance(mask) < 0, I64) * 4
    return move_axis(gather(small(8, HEADS), 0, buckets), 2, 0)


def through_flat_indices(mask, shift=0):
    batch, length = mask.shape
    index = iota(batch, 3) * length + iota(length) + shift
    return gather(reshape(mask, [batch * length]), 0, index)


def merged_with_heads(mask):
    batch, length = mask.shape
    merged = reshape(broadcast(additive(mask), (batch, HEADS, 1, length)), (batch * HEADS, 1, length))
    return reshape(merged + chosen(distance(mask) <= 0, -1e9), (batch, HEADS, length, length))


SLOPES = np.array([0.5, 0.25], F32).reshape(HEADS, 1, 1)
RIGHT_MASKS = {
    "lowest": lambda m: {"bias": additive(m)},
    "ten thousand": lambda m: {"bias": additive(m, -1e4)},
    "chosen": lambda m: {"bias": chosen(by_key(m))},
    "infinite": lambda m: {"bias": chosen(by_key(m), -np.inf), "zeroes_nan": True},
    "filled": lambda m: {"keep": ~apply("eq", by_key(m), 0), "fill": -1e9},
    "queries too": lambda m: {"bias": (1 - cast(by_key(m) * by_query(m), F32)) * -1e4},
    "causal": lambda m: {"bias": chosen(causal(m))},
    "causal from a table": lambda m: {"keep": stored_causal(m), "fill": -1e9},
    "window": lambda m: {"keep": causal(m) & (distance(m) > -2), "fill": LOWEST},
    "relative": lambda m: {"bias": relative(m) + additive(m, -1e4)},
    "slopes": lambda m: {"bias": cast(-apply("abs", distance(m)), F32) * constant(SLOPES) + additive(m, -1e4)},
    "counted slopes": lambda m: {"bias": cast(by_key(Scan("add", 1)(m)), F32) * constant(SLOPES) + chosen(causal(m))},
    "flat indices": lambda m: {"bias": chosen(through_flat_indices(m))},
    "merged with heads": lambda m: {"bias": merged_with_heads(m)},
}
WRONG_MASKS = {
    "none": lambda m: {},
    "only causal": lambda m: {"keep": distance(m) <= 0},
    "weak": lambda m: {"bias": additive(m, -10)},
    "weak fill": lambda m: {"keep": cast(by_key(m), BOOL), "fill": -5},
    "inverted": lambda m: {"bias": chosen(apply("eq", by_key(m), 0))},
    "on the queries": lambda m: {"bias": chosen(by_query(m))},
    "shifted": lambda m: {"bias": chosen(through_flat_indices(m, shift=-1))},
    "mirrored": lambda m: {"bias": additive(sliced(m, 1, m.shape[1] - 1, m.shape[1], -1))},
    "opened again": lambda m: {"bias": chosen(cast(by_key(m), BOOL) | apply("eq", iota(m.shape[1]), 0))},
    "without the diagonal": lambda m: {"bias": chosen(causal(m) & (distance(m) < 0))},
}


@pytest.mark.parametrize("masks", RIGHT_MASKS.values(), ids=RIGHT_MASKS)
def test_attention_that_shuts_out_padding_is_packed(masks):
    def function(mask, ids):
        x = encode(ids, **masks(mask))
        return x, sliced(x, 1, 0, 1), sliced(x, 1, x.shape[1] - 1, 1)

    # A huge bias for a value besides 0 and 1 swallows the scores, where rounding then decides.
    assert_packed(function, tolerance=2e-3)
    assert_packed(lambda mask, ids: encode(ids, **masks(mask)), masks=[UNEVEN, np.zeros((2, 0))])


@pytest.mark.parametrize("masks", WRONG_MASKS.values(), ids=WRONG_MASKS)
def test_attention_that_may_read_padding_stays_padded(masks):
    result = check(lambda mask, ids: dense(encode(ids, **masks(mask)), seed=9), masks=MASKS[:-1])
    assert len(result.notes) == 1 and "(Attention) is attention" in result.notes[0]
    assert products_with_weights(result.graph) == (1, 2)
    assert would_gain(unpadded(lambda mask, ids: dense(encode(ids, **masks(mask))))[0]) is None


@pytest.mark.parametrize("name", ["lowest", "causal", "relative", "counted slopes"])
def test_engines_store_nothing_for_pairs_of_tokens(name):
    result = assert_packed(lambda mask, ids: encode(ids, **RIGHT_MASKS[name](mask)), compiled=True)
    program = program_of(optimize(result.graph))
    sizes = [dims.product(each.shape) for each in walk(program.body) if isinstance(each, Allocate)]
    kept = next(iter(result.token_outputs.values())).shape[0]
    batch, length = result.kept.shape
    assert [size for size in sizes if dims.exact_quotient(size, batch * length) not in (None, 1)] == [
        batch * length * WIDTH
    ]
    assert all(dims.exact_quotient(size, side * side) is None for size in sizes for side in (kept, length))


@pytest.mark.parametrize("shift, is_packed", [(0, True), (1, False)])
def test_flat_indices_that_an_exporter_has_folded(shift, is_packed):
    def function(mask, ids):
        index = constant(np.roll(np.arange(36), shift).reshape(6, 1, 1, 6))
        return encode(ids, chosen(gather(reshape(mask, [36]), 0, index)))

    assert (check(function, *[tensor(6, 6, dtype=I64)] * 2, masks=[UNEVEN]).notes == []) == is_packed


def test_a_bias_from_outside_may_be_anything_unless_padding_gets_minus_infinity():
    types = MASK, IDS, tensor("b", 1, "t", "t")
    result = check(lambda mask, ids, bias: encode(ids, bias + additive(mask)), *types, masks=[UNEVEN])
    assert "(Attention)" in result.notes[0]
    assert_packed(lambda mask, ids, bias: encode(ids, bias, cast(by_key(mask), BOOL), zeroes_nan=True), *types)


@pytest.mark.parametrize("dtype", [BOOL, U8, I32, F32, F16], ids=str)
def test_masks_of_any_type(dtype):
    masks = [UNEVEN, [[0.5, 0.25, 0, 0], [1, 3, 0, 0]]]
    types = tensor("b", "t", dtype=dtype), IDS
    assert_packed(lambda mask, ids: encode(ids, additive(mask, -1e4)), *types, masks=masks, tolerance=2e-3)


def test_only_rows_that_need_it_are_kept_whole():
    def kept(bias, mask, head=True):
        def function(mask, ids):
            x = encode(ids, bias(mask), zeroes_nan=True)
            return sliced(x, 1, 0, 1) if head else x

        return kept_under(unpadded(function)[1], mask)

    mask = [[1, 1, 0], [0, 0, 1], [0, 0, 0]]
    assert kept(additive, mask, head=False) == [[1, 1, 0], [0, 0, 1], [1, 0, 0]]
    assert kept(additive, mask) == [[1, 1, 0], [1, 0, 1], [1, 1, 1]]
    assert kept(lambda m: chosen(causal(m)), mask) == [[1, 1, 0], [1, 1, 1], [1, 1, 1]]
    assert kept(lambda m: chosen(causal(m), -np.inf), mask) == [[1, 1, 0], [1, 0, 1], [1, 0, 0]]
    assert kept(additive, ODD) == [[1, 1, 1, 1], [1, 1, 1, 1], [1, 1, 1, 0]]
    assert kept(lambda m: chosen(by_key(m)), ODD, head=False) == (np.array(ODD) != 0).tolist()


def test_attention_whose_weights_are_an_output_stays_padded():
    def function(mask, ids):
        x = dense(embed(ids))
        weights = Softmax(2)(matmul(x, transpose(x, (0, 2, 1))) + reshape(additive(mask), (x.shape[0], 1, x.shape[1])))
        return dense(matmul(weights, x), seed=2), weights

    result = check(function, masks=[UNEVEN])
    assert any("(MatMul) multiplies whole rows" in note for note in result.notes)
    assert products_with_weights(result.graph) == (1, 1)


def test_attention_to_the_tokens_among_other_keys_stays_padded():
    def function(mask, ids):
        x = reshape(dense(embed(ids)), (*ids.shape, HEADS, WIDTH // HEADS))
        memory = broadcast(small(3, HEADS, WIDTH // HEADS), (ids.shape[0], 3, HEADS, WIDTH // HEADS))
        keys = concat([memory, x], 1)
        return Attention(1.0)(x, keys, keys, constant(0, F32), constant(True))

    assert "but the mask is" in check(function, masks=[UNEVEN]).notes[0]


def test_the_mask_is_found_by_what_it_does():
    def function(ids, types, mask):
        return attend(embed(ids) + embed(types), additive(mask))

    assert would_gain(optimize(graph_of(function, IDS, IDS, MASK))) == "x2"
    assert would_gain(optimize(graph_of(lambda ids: attend(embed(ids), chosen(by_key(ids))), IDS))) == "x0"
    assert would_gain(optimize(graph_of(lambda ids, mask: dense(embed(ids) + embed(mask)), IDS, MASK))) is None
    assert would_gain(optimize(graph_of(dense, tensor("b", WIDTH)))) is None
