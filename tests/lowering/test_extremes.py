"""Graphs that are very deep or wide, and sizes that misbehave."""

import numpy as np
import pytest
from engines import check, engine_of, graph_of, step_names, tensor, weights

from planish import InputError, PlanishError
from planish.ir.types import F32, I32, I64
from planish.ops import Attention, Scan
from planish.ops.build import apply, broadcast, cast, concat, dims_of, gather, iota, known_dims, matmul, reshape, sliced
from planish.ops.folding import constant, sizes


def chain(x, length, step):
    for _ in range(length):
        x = step(x)
    return x


def test_a_long_chain_of_arithmetic():
    check(lambda x: chain(x, 701, lambda y: -y), tensor(5))


def test_a_long_chain_of_indices():
    check(lambda table, i: chain(i, 200, lambda j: gather(table, 0, j)), tensor(10, dtype=I64), tensor(7, dtype=I64))


@pytest.mark.parametrize("length, step", [(600, lambda y: y + 1), (40, lambda y: apply("max", y, -y))])
def test_an_epilogue_does_not_grow_without_end(length, step):
    check(lambda x: chain(matmul(x, weights(5, 5)), length, step), tensor(3, 5))


def test_a_concat_that_grows_a_piece_at_a_time_copies_each_once():
    engine = check(lambda x: chain(x, 600, lambda y: concat([y, x], 0)), tensor(2))
    assert step_names(engine) == ["loop"] * 601


def test_nothing_is_written_into_a_concat_whose_sizes_wait_for_a_check():
    def function(x, length, filler):
        first = Scan("add", 0)(x)
        rest = sliced(broadcast(filler, dims_of(length, 0, 100)), 0, 0, 8 - x.shape[0])
        return concat([first, rest], 0)

    types = tensor("n"), tensor(1, dtype=I64), tensor(1)
    check(function, *types, feeds=[[[1, 2, 3], [5], [9]]])
    with pytest.raises(InputError, match="do not lie in an axis of 5"):
        engine_of(function, *types).run({"x0": np.ones(4_000_000, F32), "x1": [5], "x2": [9]})


def test_arithmetic_on_sizes_wraps_like_any_other():
    def function(x):
        (n,) = x.shape
        return [
            sizes([n], I32) * 1000003 * 1000003 / 7,
            sizes([n, 2**63 - 1]) + 1,
            cast(sizes([n, 2**32 + 5]), I32) / 2,
        ]

    got = engine_of(function, tensor("n")).run({"x0": np.ones(3, F32)})
    assert [y.tolist() for y in got.values()] == [[3 * 1000003**2 % 2**32 // 7], [4, -(2**63)], [1, 2]]


def test_a_formula_of_sizes_does_not_grow_without_end():
    def step(size):
        return size - size / 3 + 40

    got = engine_of(lambda x: chain(sizes(x.shape), 40, step), tensor("n")).run({"x0": np.ones(9, F32)})
    assert got["y0"].tolist() == [chain(9, 40, lambda size: size - size // 3 + 40)]


def test_a_list_of_sizes_that_grows_a_piece_at_a_time():
    def function(x):
        assert known_dims(chain(constant([7]), 1200, lambda y: concat([y, x], 0))) == [7, *[None] * 1200]
        return x

    graph_of(function, tensor(1, dtype=I64))


def test_two_counts_that_overflow_are_not_equal():
    def function(x, given):
        columns, rows = dims_of(given, 0)
        table = reshape(x + iota(columns), (rows, columns))
        return sliced(sliced(table, 0, rows - 1, 1), 1, 0, 1)

    engine = engine_of(function, tensor("n", 1, dtype=I64), tensor(2, dtype=I64))
    x = np.arange(2048).reshape(-1, 1)
    assert engine.run({"x0": x, "x1": [3, 2048]})["y0"].tolist() == [[2047]]
    with pytest.raises(InputError, match="cannot reshape"):
        engine.run({"x0": x, "x1": [2**48, 2**45]})


def test_a_broadcast_cannot_overflow_a_kernels_scratch():
    def function(q, tokens):
        k = broadcast(q, (1, *dims_of(tokens, 0), 1, q.shape[3]))
        return Attention(0.5)(q, k, k, constant(0, F32), constant(True))

    engine = engine_of(function, tensor(1, 1, 1, "width"), tensor(1, dtype=I64))
    q = np.ones((1, 1, 1, 4096), F32)
    np.testing.assert_array_equal(engine.run({"x0": q, "x1": [4]})["y0"], q)
    with pytest.raises(InputError, match=r"values of input 'x1'.* is too large"):
        engine.run({"x0": q, "x1": [2**48]})


def test_a_size_that_is_divided_by_zero_is_the_same_in_python_and_in_native_code():
    def function(x):
        quotient = 6 // x.shape[0]
        return [sizes([quotient]), iota(quotient + 1)]

    check(function, tensor("n"), sizes=[{"n": 4}, {"n": 0}])


@pytest.mark.parametrize("dtype, factor", [(I32, 1103515245), (I64, 6364136223846793005)])
def test_a_hash_of_a_size_wraps_though_its_factor_fits(dtype, factor):
    engine = engine_of(lambda x: sizes(x.shape, dtype) * factor / 7, tensor("n"))
    wrapped = int((np.array([4], dtype) * factor)[0])
    assert engine.run({"x0": np.zeros(4, F32)})["y0"].tolist() == [wrapped // 7]


def test_an_output_that_no_memory_holds_is_refused_before_any_work():
    def outer_sum(table, indices, x):
        return reshape(Scan("add", 0)(gather(table, 0, indices)), (1, 1, 1, 1)) + x * reshape(x, (x.shape[0], 1, 1, 1))

    engine = engine_of(outer_sum, tensor(3), tensor(1, dtype=I64), tensor("n"))
    with pytest.raises(PlanishError, match="not enough memory"):  # and not the index, which the first kernel meets
        engine.run({"x0": [1, 2, 3], "x1": [7], "x2": np.zeros(2**23, np.float32)})
