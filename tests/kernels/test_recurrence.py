"""Loops that run as one kernel, and near misses that must not."""

import numpy as np
import pytest
from engines import SCHEDULES, assert_close, check, engine_of, feed_of, graph_of, random, step_names, tensor
from generated.guards import Guards

import planish
from planish.frontends.shared.basics import flip, pick
from planish.ir.types import F16, F32, F64, I64
from planish.ops import MatMul
from planish.ops.build import apply, concat, gather, matmul, reduce, reshape, sliced, where
from planish.ops.folding import constant
from planish.ops.interpreter import interpret
from planish.ops.regions import for_each

SIZES = [{"t": t, "b": b} for t, b in [(5, 1), (4, 3), (3, 19), (2, 70), (1, 2), (0, 2), (3, 0)]]


def times(x, columns, seed=0, dtype=None):
    depth = x.shape[-1]
    weights = constant((random((depth, columns), seed=seed) / depth**0.5).astype(dtype or x.dtype))
    return MatMul(F32)(x, weights) if dtype else matmul(x, weights)


def gates(x, count):
    return [sliced(x, -1, i * x.shape[-1] // count, x.shape[-1] // count) for i in range(count)]


def lstm(x, h, c, seed=0):
    i, f, g, o = gates(times(h, 4 * x.shape[-1], seed) + 0.3, 4)
    c = apply("sigmoid", f) * c + apply("sigmoid", i + x) * apply("tanh", g)
    return apply("sigmoid", o) * apply("tanh", c), c


def gru(x, h, c):
    update, reset = gates(apply("sigmoid", times(h, 2 * x.shape[-1])), 2)
    return update * h + (1 - update) * apply("tanh", times(reset * h, x.shape[-1]) + x), c


def joined(x, h, c):
    return apply("tanh", times(concat([x, h], 1), x.shape[-1])), h


def mirrored(x, h, c):
    sums = times(h, x.shape[-1]) + x
    return apply("tanh", flip(sums, 1) + sums), flip(c, 1) + h


def shifted(x, h, c):
    sums = times(h, 2 * x.shape[-1])
    return apply("tanh", sliced(sums, 1, 5, x.shape[-1]) + x), c + gates(sums, 2)[1]


def narrow(x, h, c):
    return apply("tanh", times(h, x.shape[-1], dtype=F16) + x), c


def scanned(cell):
    def model(xs, h):
        def one_round(t, *state):
            h, c = cell(pick(xs, 0, t), *state)
            return h, c, h

        return for_each(xs.shape[0], [h, h * 2], one_round)

    return model


def types(width, dtype=F32):
    return tensor("t", "b", width, dtype=dtype), tensor("b", width, dtype=dtype)


@pytest.mark.parametrize(
    ("cell", "width"),
    [(lstm, 5), (lstm, 128), (lstm, 150), (gru, 192), (joined, 200), (mirrored, 260), (shifted, 192), (narrow, 40)],
)
def test_a_cell_is_one_kernel_whose_bits_do_not_depend_on_the_threads(cell, width):
    engine = check(scanned(cell), *types(width), sizes=SIZES)
    assert step_names(engine).count("recurrence") == 1 and "matmul" not in step_names(engine)
    for sizes in [{"t": 60, "b": 1}, {"t": 9, "b": 5}]:
        feed, results = feed_of(engine.graph, sizes), []
        for engine.threads in (1, 2, 3, 7):
            results.append([y.tobytes() for y in engine.run(feed).values()])
        assert all(each == results[0] for each in results)


@pytest.mark.parametrize("target", ["x86-64-v4", "x86-64-v3", "x86-64", "aarch64"])
def test_every_schedule_stays_within_its_buffers(target):
    with Guards().everywhere():
        check(scanned(lstm), *types(94), sizes=SIZES, target=SCHEDULES[target])


def test_doubles_and_fixed_sizes():
    for rows in (1, 3):
        engine = check(scanned(lstm), tensor(4, rows, 70, dtype=F64), tensor(rows, 70, dtype=F64), tolerance=1e-12)
        assert "recurrence" in step_names(engine)


def test_two_directions_with_lengths_share_a_kernel():
    def model(xs, h, lengths):
        def one_round(t, *state):
            new = []
            for way, time in enumerate([t, xs.shape[0] - 1 - t]):
                old = state[2 * way : 2 * way + 2]
                new += [where(lengths > time, a, b) for a, b in zip(lstm(pick(xs, 0, time), *old, way), old)]
            return *new, new[0], new[2]

        return for_each(xs.shape[0], [h] * 4, one_round)

    engine = check(model, *types(128), tensor("b", 1, dtype=I64), sizes=SIZES)
    assert step_names(engine).count("recurrence") == 1
    engine.threads, feed = 4, feed_of(engine.graph, {"t": 8, "b": 1}) | {"x2": np.int64([[6]])}
    for got, want in zip(engine.run(feed).values(), interpret(engine.graph, feed).values()):
        assert_close(got, want)


@pytest.mark.parametrize(
    "mix",
    [
        lambda y: flip(y, 0),
        lambda y: y + sliced(y, 0, 0, 1),
        lambda y: y - reduce("max", y, [1]),
        lambda y: gather(y, 0, constant(np.int64([1, 2, 3, 0]))),
        lambda y: y + reshape(sliced(reshape(y, (32,)), 0, 4, 8), (1, 8)),
    ],
)
def test_rows_that_meet_keep_their_steps(mix):
    def cell(x, h, c):
        return apply("tanh", mix(times(h, 8) + x)), c

    assert "recurrence" not in step_names(check(scanned(cell), tensor("t", 4, 8), tensor(4, 8), sizes=[{"t": 3}]))


def test_the_checks_of_all_rounds_are_made_ahead():
    def model(xs, h, count):
        return for_each(count.shape[0], [h], lambda t, h: [times(h, 8) + pick(xs, 0, t + 1)])

    graph = graph_of(model, *types(8), tensor("n"))
    engine = check(model, *types(8), tensor("n"), sizes=[{"t": 4, "b": 2, "n": 3}, {"t": 0, "b": 2, "n": 0}])
    assert "recurrence" in step_names(engine)
    with pytest.raises(planish.InputError, match="from 4 in steps of 1 do not lie in an axis of 4"):
        engine.run(feed_of(graph, {"t": 4, "b": 2, "n": 4}))


def test_a_bad_index_in_a_round_is_refused():
    def model(tokens, h):
        table = constant(random((5, 8)))
        return for_each(tokens.shape[0], [h], lambda t, h: [times(h, 8) + gather(table, 0, pick(tokens, 0, t))])

    engine = engine_of(model, tensor("t", "b", dtype=I64), tensor("b", 8))
    assert "recurrence" in step_names(engine)
    with pytest.raises(planish.InputError, match="7"):
        engine.run({"x0": np.int64([[0, 1], [7, 2], [3, 4]]), "x1": random((2, 8))})


def test_a_loop_that_memory_does_not_bound_stays_interruptible():
    engine = engine_of(lambda h, n: for_each(n.shape[0], [h], lambda _, h: [times(h, 8)]), tensor(2, 8), tensor("n", 0))
    assert "recurrence" not in step_names(engine)
