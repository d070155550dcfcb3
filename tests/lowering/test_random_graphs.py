"""Whole graphs, drawn at random, through the passes and the back end, against the reference.

PLANISH_RANDOM_GRAPHS sets how many.
"""

import os

import numpy as np
from engines import SCHEDULES, assert_close, build, feed_of, graph_of, tensor, weights
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from planish.ir import dims
from planish.ir.types import F32
from planish.ir.verify import verify
from planish.ops import Conv, Normalize, Pool, Scan, Scatter, Slide, Softmax
from planish.ops.build import (
    apply,
    broadcast,
    cast,
    concat,
    gather,
    iota,
    matmul,
    move_axis,
    narrow,
    reduce,
    reshape,
    transpose,
    where,
)
from planish.ops.interpreter import interpret
from planish.passes import optimize


def grow(rng, values):
    """One more value, made of earlier ones. Every step is smooth, so that rounding cannot flip a result."""
    x = rng.choice(values[-3:] if rng.random() < 0.7 else values)
    twin = rng.choice([y for y in values if y.shape == x.shape])
    axis, seed = rng.randrange(x.rank), len(values)
    size, before, after = x.shape[axis], x.shape[:axis], x.shape[axis + 1 :]
    is_picture = x.rank in (3, 4) and isinstance(x.shape[1], int) and 0 < x.shape[1] < 50
    taps, stride = rng.choice([1, 2, 3]), rng.choice([1, 2])
    window = tuple(Slide(taps, stride, 1, taps // 2, dims.ceildiv(n, stride)) for n in x.shape[2:])
    match rng.randrange(21):
        case 0 | 1:
            return apply(rng.choice(["add", "sub", "mul", "max"]), x, twin)
        case 2:
            return apply(rng.choice(["tanh", "sigmoid", "gelu", "abs"]), x)
        case 3 if isinstance(size, int):
            return apply(rng.choice(["add", "mul"]), x, weights(size, *[1] * len(after), seed=seed))
        case 4:
            return transpose(x, rng.sample(range(x.rank), x.rank))
        case 5 if after:
            return reshape(x, (*before, size * after[0], *after[1:]))
        case 6 if x.rank < 5:
            part = next(n for n in (4, 3, 2, 1) if dims.exact_quotient(size, n) is not None)
            return reshape(x, (*before, *rng.sample([size // part, part], 2), *after))
        case 7:
            start, count, step = rng.choice([(0, size // 2, 1), (size // 2, size - size // 2, 1), (size - 1, size, -1)])
            return narrow(x, axis, start, count, step)
        case 8:
            return narrow(x, axis, 0, (size + 1) // 2, 2)
        case 9 | 10:
            fitting = [y for y in values if (y.rank, y.shape[:axis], y.shape[axis + 1 :]) == (x.rank, before, after)]
            return concat(rng.sample([x, rng.choice(fitting)], 2), axis)
        case 11:
            total = reduce("add", x, {axis, rng.randrange(x.rank)}) / 8
            return rng.choice([total, x - total, broadcast(total, x.shape)])
        case 12:
            return rng.choice([Softmax(axis), Normalize(axis, 0.5), Scan("add", axis)])(x)
        case 13 | 14 if x.rank > 1 and isinstance(x.shape[-1], int):
            return matmul(x, weights(x.shape[-1], rng.choice([1, 6, 16, 20]), seed=seed)) / 4
        case 15 if x.rank > 1:
            return matmul(x, move_axis(twin, -1, -2)) / 8
        case 16 | 17 if is_picture:
            groups, outputs = rng.choice([(1, 4), (1, 18), (x.shape[1], x.shape[1])])
            return Conv(window, groups)(x, weights(outputs, x.shape[1] // groups, *[taps] * len(window), seed=seed)) / 4
        case 18 if is_picture:
            return Pool(rng.choice(["max", "add"]), window)(x)
        case 19:
            return gather(x, axis, iota(2 * size) / 2 - rng.choice([0, 1]), clamps=rng.random() < 0.5)
        case 20:
            return Scatter(axis, rng.choice([None, "add"]))(x, twin, iota(size) / 2)
    position = iota(size, len(after))
    return where(position < size // 2, x, twin + cast(position, F32) / 16)


@settings(
    max_examples=int(os.environ.get("PLANISH_RANDOM_GRAPHS", "100")),
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.randoms(use_true_random=True))
def test_random_graphs(rng):
    sizes = [{name: rng.choice(choices) for name in "ab"} for choices in ([2, 3, 9], [0, 1, 4], [1, 5, 17])]

    def function(*inputs):
        values = list(inputs)
        for _ in range(rng.randint(2, 12)):
            value = grow(rng, values)
            if dims.evaluate(value.type.size, dict.fromkeys(dims.symbols(*value.shape), 17)) < 200_000:
                values.append(value)
        return [values[-1], *rng.sample(values, rng.randint(0, 2))]

    shape = [rng.choice(["a", "b", 1, 3, 8, 12]) for _ in range(rng.randint(1, 4))]
    graph = graph_of(function, tensor(*shape), tensor(*shape))
    optimized = optimize(graph, lambda name, result: verify(result)) if rng.random() < 0.5 else graph
    engine = build(optimized, rng.choice(SCHEDULES), threads=2)
    for feed in (feed_of(graph, chosen) for chosen in sizes):
        got, want = engine.run(feed), interpret(graph, feed)
        for name in want:
            # Differences of nearly equal numbers are judged by the size of those numbers, which is about 1.
            assert_close(np.append(got[name], F32.type(1)), np.append(want[name], F32.type(1)), 1e-4)
            assert got[name].shape == want[name].shape
