"""Dynamic quantisation, whose range is each row's own once the padding is gone."""

import numpy as np
import pytest
from engines import HOST, assert_close, build, tensor
from passes.padding.harness import IDS, MASK, UNEVEN, WIDTH, additive, attend, check, embed, feed_for, unpadded

from planish.frontends.onnx.operators.quantization import dynamic_quantize_linear, mat_mul_integer
from planish.ir.types import F32, I8, I64
from planish.ops import MatMul
from planish.ops.build import cast, reduce, sliced, transpose
from planish.ops.folding import constant
from planish.ops.interpreter import interpret
from planish.ops.products import FastProducts
from planish.passes import optimize
from planish.passes.quantization.stored import use_stored_types


def quantized(x, seed=0, columns=WIDTH):
    codes, scale, zero = dynamic_quantize_linear(x)
    weights = np.random.default_rng(seed).integers(-127, 128, (x.shape[-1], columns)).astype(I8)
    scales = constant(np.linspace(0.004, 0.008, columns, dtype=F32))
    return cast(mat_mul_integer(codes, constant(weights), zero), F32) * (scale * scales)


def encoder(mask, ids):
    return quantized(attend(quantized(embed(ids)), additive(mask)), 1, 256)


def time_major(mask, ids):
    return transpose(quantized(transpose(embed(ids), (1, 0, 2)), 0, 256), (1, 0, 2))


@pytest.mark.parametrize("function", [encoder, time_major])
def test_each_row_gives_what_it_gives_alone(function):
    graph, result = unpadded(function)
    assert result.ignores_padding and len(result.notes) == 1 and "each row's range" in result.notes[0]
    packed = use_stored_types(optimize(result.graph), FastProducts())
    assert any(isinstance(node.op, MatMul) and node.inputs[1].dtype == I8 for node in packed.nodes)
    feed = feed_for(graph, UNEVEN)
    got, real = build(packed, HOST).run(feed)["y0"], feed["x0"] != 0
    assert not got[~real].any()
    for row in np.flatnonzero(real.any(1)):
        alone = interpret(graph, {name: x[row, real[row]][None] for name, x in feed.items()})["y0"]
        assert_close(got[row, real[row]], alone[0], 1e-5)


def test_sizes_may_be_fixed():
    types = [tensor(1, WIDTH, dtype=I64)] * 2
    (graph, _), (_, result) = unpadded(encoder), unpadded(encoder, *types)
    feed = feed_for(graph, [[1] * 5 + [0] * 3])
    alone = interpret(graph, {name: x[:, :5] for name, x in feed.items()})["y0"]
    assert_close(interpret(result.graph, feed)["y0"][:, :5], alone, 1e-5)


def test_a_padded_position_that_is_read_lies_within_the_range():
    graph, result = unpadded(lambda mask, ids: sliced(quantized(embed(ids)), 1, 0, 1))
    feed = feed_for(graph, UNEVEN)
    assert result.packed
    np.testing.assert_allclose(interpret(result.graph, feed)["y0"], interpret(graph, feed)["y0"], atol=0.02)


@pytest.mark.parametrize(
    "function",
    [
        lambda mask, ids: reduce("add", encoder(mask, ids), [1]),
        lambda mask, ids: (encoder(mask, ids), dynamic_quantize_linear(embed(ids))[1]),
        lambda mask, ids: attend(embed(ids) / reduce("max", embed(ids), [0, 1, 2]), additive(mask)),
    ],
    ids=["padding is summed", "a scale is an output", "nothing is rounded"],
)
def test_other_ranges_stay_those_of_the_padded_batch(function):
    result = check(function, MASK, IDS, masks=[UNEVEN])
    assert not any("each row's range" in note for note in result.notes)
