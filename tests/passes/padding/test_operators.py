from dataclasses import replace

import numpy as np
import pytest
from engines import graph_of, tensor
from passes.padding.harness import (
    IDS,
    MASK,
    UNEVEN,
    WIDTH,
    additive,
    assert_packed,
    attend,
    check,
    dense,
    embed,
    encode,
    feed_for,
    products_with_weights,
    small,
    unpadded,
)

from planish.errors import InputError, ModelError
from planish.ir.graph import builder
from planish.ir.types import BOOL, F32, I8, I32, I64, STRING
from planish.ops import ArgSort, Bitcast, Conv, MatMul, Normalize, Scan, Softmax, WindowAxis
from planish.ops.build import (
    apply,
    broadcast,
    cast,
    concat,
    dims_of,
    gather,
    iota,
    matmul,
    reduce,
    reshape,
    sliced,
    transpose,
)
from planish.ops.checks import require
from planish.ops.folding import constant
from planish.ops.interpreter import interpret
from planish.ops.regions import branch, for_each
from planish.passes.padding import remove_padding


def through(shape, function):
    return lambda x, mask: reshape(function(reshape(x, shape(*x.shape[:2]))), x.shape)


def turned(order, function):
    return lambda x, mask: transpose(function(transpose(x, order)), np.argsort(order).tolist())


def rotary(x, mask):
    angles = cast(iota(x.shape[1], 1), F32) * small(WIDTH // 2)
    angles = concat([angles, angles], 1)
    rotated = concat([-sliced(x, 2, WIDTH // 2, WIDTH // 2), sliced(x, 2, 0, WIDTH // 2)], 2)
    return x * apply("cos", angles) + rotated * apply("sin", angles)


def by_head(x, mask):
    heads = transpose(reshape(x, (*x.shape[:2], 2, 4)), (0, 2, 1, 3))
    return reshape(transpose(matmul(heads, small(2, 4, 4)), (0, 2, 1, 3)), x.shape)


ALONG_FEATURES = {
    "norms": lambda x, m: Normalize(2, 1e-5)(x) + Softmax(2)(x) + Scan("add", 2)(x) - reduce("max", x, [2]),
    "sort": lambda x, m: cast(ArgSort(2)(x), F32),
    "bits": lambda x, m: Bitcast(F32)(Bitcast(np.dtype("int32"))(x) & -256),
    "listed features": lambda x, m: gather(x, 2, constant([7, 0, 0, 1, 5, 3, 2, -1])),
    "sliced positions": lambda x, m: x + sliced(small(16, WIDTH), 0, 2, x.shape[1]),
    "counted positions": lambda x, m: x + gather(small(16, WIDTH), 0, Scan("add", 1)(m) * m),
    "table by column": lambda x, m: x + transpose(gather(small(WIDTH, 4), 1, m), (1, 2, 0)),
    "by row": lambda x, m: x * cast(iota(x.shape[0], 2), F32),
    "joined with a row": lambda x, m: sliced(concat([x, broadcast(small(3), (*m.shape, 3))], 2), 2, 2, WIDTH),
    "rotary": rotary,
    "by head": by_head,
    "flat": through(lambda b, t: (b * t, WIDTH), lambda x: Normalize(1, 1e-5)(dense(x, 5))),
    "flat with heads": through(lambda b, t: (b * t * 2, 4), Softmax(1)),
    "matrices": through(lambda b, t: (b, t, 2, 4), lambda x: matmul(matmul(x, transpose(x, (0, 1, 3, 2))), x)),
    "convolution within a token": through(
        lambda b, t: (b * t, 2, 4), lambda x: Conv((WindowAxis(3, 1, 1, 1, 4),))(x, small(2, 2, 3))
    ),
    "tokens first": turned((1, 0, 2), lambda x: Softmax(2)(dense(x, 5))),
    "tokens last": turned((0, 2, 1), lambda x: Softmax(1)(matmul(small(WIDTH, WIDTH), x))),
}
ALONG_TOKENS = {
    "Scan": lambda x, m: Scan("add", 1)(x),
    "Softmax": lambda x, m: Softmax(0)(x),
    "Normalize": lambda x, m: Normalize(1, 1e-5)(x),
    "Concat": lambda x, m: concat([sliced(x, 1, 1, x.shape[1] - 1), sliced(x, 1, 0, 1)], 1),
    "Gather": lambda x, m: gather(x, 1, iota(x.shape[1]) / 2),
    "Reshape": lambda x, m: transpose(reshape(x, (x.shape[0], WIDTH, x.shape[1])), (0, 2, 1)),
}


def between_products(function):
    def model(mask, ids):
        x = dense(embed(ids))
        with builder().standing_for("the middle"):
            x = function(x, mask)
        return dense(x, seed=2)

    return model


@pytest.mark.parametrize("function", ALONG_FEATURES.values(), ids=ALONG_FEATURES)
def test_work_on_single_tokens_is_packed(function):
    assert_packed(between_products(function))


@pytest.mark.parametrize("kind", ALONG_TOKENS)
def test_work_along_the_tokens_is_named_and_stays_padded(kind):
    result = check(between_products(ALONG_TOKENS[kind]), masks=[UNEVEN])
    assert [note.split(")")[0] for note in result.notes] == [f"Node 'the middle' ({kind}"]
    assert products_with_weights(result.graph) == (1, 1)


@pytest.mark.parametrize("shape", [(6, 6), (1, 6), ("b", 6), (6, "t"), (1, "t"), (WIDTH, WIDTH), ("b", WIDTH)], ids=str)
def test_fixed_sizes_are_not_taken_for_one_another(shape):
    def function(mask, ids):
        x = encode(ids, additive(mask))
        pooled = reduce("add", x * cast(reshape(mask, (*mask.shape, 1)), F32), [1], False)
        return x, dense(pooled, seed=9), reshape(sliced(x, 1, 0, 1), pooled.shape)

    sizes = [size if isinstance(size, int) else 6 for size in shape]
    masks = [np.resize(np.roll(UNEVEN, -shift, 0), sizes) for shift in (1, 2, 3)]
    result = assert_packed(function, *[tensor(*shape, dtype=I64)] * 2, masks=masks)
    assert list(result.token_outputs) == ["y0"]


def test_branches_loops_and_sizes_from_data_go_on_working():
    def function(mask, ids, flag):
        x = embed(ids)
        (x,) = branch(flag, lambda: [dense(x)], lambda: [-x])
        (x,) = for_each(3, [x], lambda i, x: [x * 0.5 + 1])
        (count,) = dims_of(reduce("max", mask, [0, 1]), 0, 5)
        require(7 - mask.shape[1], "too long")
        return attend(x + count, additive(mask)), iota(count)

    result = check(function, MASK, IDS, tensor(dtype=BOOL), compiled=True, masks=[UNEVEN, [[0]]])
    assert len(result.notes) == 1 and "(While) is a branch or a loop" in result.notes[0]
    assert products_with_weights(result.graph) == (1, 1)
    with pytest.raises(InputError, match="too long"):
        interpret(result.graph, feed_for(result.graph, np.ones((1, 8))))


def test_a_branch_keeps_what_it_reads_padded():
    def function(mask, ids, flag):
        x = encode(ids, additive(mask))
        return branch(flag, lambda: [reduce("add", x, [1])], lambda: [reduce("max", x, [1])])

    result = check(function, MASK, IDS, tensor(dtype=BOOL))
    assert not result.packed and "(If) is a branch or a loop" in result.notes[0]


def test_token_outputs_hold_the_kept_positions_in_order():
    graph, result = unpadded(lambda mask, ids: [encode(ids, additive(mask)), ids, reduce("add", mask, [1])])
    assert (result.token_inputs, list(result.token_outputs)) == (["x0", "x1"], ["y0", "y1"])
    ragged = replace(result.graph, outputs=[*result.token_outputs.values(), result.kept])
    feed = feed_for(graph, [row for row in UNEVEN if any(row)])
    (states, ids, kept), want = interpret(ragged, feed).values(), interpret(graph, feed)
    np.testing.assert_array_equal(kept, feed["x0"] != 0)
    np.testing.assert_array_equal(ids, feed["x1"][kept])
    np.testing.assert_allclose(states, want["y0"][kept], atol=1e-5)


@pytest.mark.parametrize(
    ("types", "note"),
    [
        ((MASK, tensor("n", "m", dtype=I64)), "only if their first two sizes have the names of those of 'x0'"),
        ((tensor(3, 1, dtype=I64),) * 2, "leaves nothing to pack"),
        ((tensor(3, 4, dtype=I64), tensor(5, dtype=I64)), "No output is computed token by token"),
    ],
)
def test_it_says_why_nothing_is_packed(types, note):
    _, result = unpadded(lambda mask, ids: dense(embed(ids)), *types)
    assert (result.packed, result.kept, result.token_outputs) == (False, None, {})
    assert note in result.notes[-1]


def test_bad_masks_are_refused():
    graph = graph_of(lambda x, text: x, tensor("b", "t", 1), tensor("b", "t", dtype=STRING))
    with pytest.raises(ModelError, match=r"'mask' is not one of the model's inputs, which are \['x0', 'x1'\]"):
        remove_padding(graph, "mask")
    for name in graph.input_names:
        with pytest.raises(ModelError, match=r"must be \[batch, tokens\]"):
            remove_padding(graph, name)


def test_narrow_products_keep_their_wide_sums():
    def function(mask, ids):
        x, product = cast(embed(ids) * 100, I8), MatMul(I32)
        flags = cast(reshape(mask, (mask.shape[0], 1, mask.shape[1])), I8) * 100
        return [product(x, cast(small(WIDTH, WIDTH) * 100, I8)), product(flags, cast(dense(embed(ids)) * 9, I8))]

    assert check(function).packed
