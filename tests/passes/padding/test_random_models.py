"""Text models drawn at random, some of which let padding in: with `ragged=`, real tokens must come out the same.

PLANISH_RANDOM_GRAPHS sets how many.
"""

import os
import random

import numpy as np
import pytest
from engines import HOST, assert_close, build, graph_of, tensor, weights

from planish import Ragged
from planish.ir.types import F32, I64
from planish.ops import Attention, Conv, Normalize, Reduce, Scan, Softmax, WindowAxis
from planish.ops.build import apply, cast, concat, gather, iota, matmul, reduce, reshape, sliced, transpose, where
from planish.ops.folding import constant
from planish.ops.interpreter import interpret
from planish.passes import optimize
from planish.passes.ragged_ports import with_ragged_ports

WIDTH = 8


def attend(rng, x, flags):
    batch, tokens, _ = x.shape
    heads = reshape(x, (batch, tokens, 2, WIDTH // 2))
    keys, queries = reshape(flags, (batch, 1, 1, tokens)), reshape(flags, (batch, 1, tokens, 1))
    causal, yes, zero = iota(tokens) <= iota(tokens, 1), constant(True), constant(0, F32)
    bias, keep = rng.choice(
        [
            ((1 - keys) * -1e30, yes),
            ((1 - keys) * -1e30, causal),
            ((1 - keys * queries) * -1e30, yes),
            (zero, keys > 0),
            (cast(iota(tokens) - iota(tokens, 1), F32) / 8, (keys > 0) & causal),
            *rng.choice([[], [], [((1 - keys) * -3, yes), (zero, queries > 0), (zero, causal), (zero, keys <= 0)]]),
        ]
    )
    op = Attention(0.5, *rng.choice([(-1e30, False), (-np.inf, True)]))
    return reshape(op(heads, heads, heads, bias, keep), x.shape)


def layer(rng, x, flags, seed):
    batch, tokens, _ = x.shape
    real = reshape(flags, (batch, tokens, 1))
    source = rng.choice([x, x * real, x * real])
    match rng.randrange(16):
        case 0 | 1 | 2 | 3:
            return x + attend(rng, x, flags)
        case 4:
            return Normalize(rng.choice([2, 2, 2, 1]), 0.1)(x)
        case 5:
            return x + reduce("add", source, [rng.choice([1, 1, 2, 0])]) / 8
        case 6:
            return x + Scan("add", 1)(rng.choice([source, real])) / 8
        case 7:
            window = (WindowAxis(3, 1, 1, 1, tokens),)
            return transpose(Conv(window)(transpose(source, (0, 2, 1)), weights(WIDTH, WIDTH, 3)) / 4, (0, 2, 1))
        case 8:
            return x + sliced(source, 1, *rng.choice([(0, 1), (tokens - 1, 1), (tokens - 1, tokens, -1)]))
        case 9:
            return concat([sliced(x, 2, 4, 4), -sliced(source, 2, 0, 4)], 2) * apply("cos", cast(iota(tokens, 1), F32))
        case 10:
            return x * Softmax(rng.choice([1, 2]))(where(real > 0, x, rng.choice([-1e30, 0])))
        case 11:
            return x + reduce("max", where(real > 0, apply("tanh", x), rng.choice([-1e9, 0.5])), [1])
    return apply("tanh", matmul(source, weights(WIDTH, WIDTH, seed=seed)))


def model(rng, ids, mask):
    flags = cast(mask, F32)
    x = gather(weights(10, WIDTH), 0, ids)
    for seed in range(rng.randint(1, 5)):
        x = layer(rng, matmul(x, weights(WIDTH, WIDTH, seed=seed)) / 3, flags, seed)
    batch, tokens, _ = x.shape
    real = reshape(flags, (batch, tokens, 1))
    last = apply("max", reduce("add", mask, [1], keep_axes=False) - 1, 0)
    heads = [
        reduce("add", x * real, [1], keep_axes=False),
        reduce("add", x * (real + 1), [1], keep_axes=False),
        reshape(sliced(x, 1, rng.choice([0, tokens - 1]), 1), (batch, WIDTH)),
        gather(x, 0, iota(batch), last),
    ]
    return [x, *rng.sample(heads, rng.randint(0, 2))]


@pytest.mark.parametrize("seed", range(int(os.environ.get("PLANISH_RANDOM_GRAPHS", "60"))))
def test_random_text_models(seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    plain = graph_of(lambda *inputs: model(rng, *inputs), tensor("b", "t", dtype=I64), tensor("b", "t", dtype=I64))
    engine = build(optimize(with_ragged_ports(optimize(plain), "x1")[0]), HOST, threads=1)

    mask = np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 0, 0, 1, 1], [1, 0, 1, 0, 1], [0, 0, 0, 0, 0]])
    feed = {"x0": numbers.integers(0, 10, mask.shape), "x1": mask}
    got, want = engine.run(feed), interpret(plain, feed)
    want["y0"] = want["y0"] * mask[..., None].astype(F32)
    for name in want:
        assert_close(got[name], want[name], 1e-4, name)

    if any(node.op == Reduce("add", (0,)) for node in plain.nodes):
        return  # its rows depend on each other
    rows = [numbers.integers(0, 10, length) for length in (4, 1, 2)]
    got = engine.run({"x0": Ragged(rows)})
    for i, row in enumerate(rows):
        for name, alone in interpret(plain, {"x0": row[None], "x1": np.ones_like(row)[None]}).items():
            assert_close(got[name][i], alone[0], 1e-4, f"{name} of row {i}")
