import numpy as np
import pytest
from engines import check, engine_of, random, step_names, tensor, weights

from planish import InputError
from planish.ir.types import I32, I64
from planish.ops import Scatter
from planish.ops.build import gather

SIZES = [{"n": n} for n in (0, 1, 9, 40)]


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("clamps", [False, True])
def test_gather(axis, clamps, target):
    def function(x, i):
        return gather(x, axis, i * (1 + clamps), clamps=clamps) * 2

    check(function, tensor(10, 11, 19), tensor("n", 3, dtype=I64), sizes=SIZES, target=target)


def test_gathers_compose_into_one_loop():
    def function(x, i, j):
        return gather(gather(x, 0, i), 2, j)

    engine = check(function, tensor(10, 5, 12), tensor("n", dtype=I32), tensor(9, dtype=I64), sizes=SIZES)
    assert step_names(engine) == ["loop"]


@pytest.mark.parametrize("combine", [None, "add", "max"])
@pytest.mark.parametrize("axis", [0, 1])
def test_scatter_with_repeated_indices(combine, axis):
    updates = tensor("n", 19) if axis == 0 else tensor(10, "n")
    check(Scatter(axis, combine), tensor(10, 19), updates, tensor("n", dtype=I64), sizes=SIZES)


@pytest.mark.parametrize("bad", [10, -11, 2**40, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("table", [(10,), (10, 24)], ids=len)
@pytest.mark.parametrize("writes", [False, True])
def test_an_index_out_of_range_is_reported(bad, table, writes):
    def function(i):
        return Scatter(0)(weights(*table), weights(*table[1:]), i) if writes else gather(weights(*table), 0, i)

    engine = engine_of(function, tensor("n", dtype=I64))
    good = random((21,), I64)
    before = engine.run({"x0": good})["y0"]
    with pytest.raises(InputError, match=f"index {bad}, from input 'x0', is outside an axis of size 10"):
        engine.run({"x0": np.append(good, bad)})
    np.testing.assert_array_equal(engine.run({"x0": good})["y0"], before)


def test_an_index_is_clamped_even_where_there_is_nothing_to_pick():
    check(lambda x, i: gather(x, 0, i, clamps=True), tensor("n", "n"), tensor(dtype=I64), sizes=SIZES)


def test_the_last_write_in_row_major_order_wins_however_the_indices_lie_in_memory():
    indices, updates = np.array([[1, 0], [0, 1]]), np.float32([[1, 2], [3, 4]])
    for order in "CF":
        result = Scatter(0).reference(np.zeros(2, np.float32), updates.copy(order), indices.copy(order))
        assert result.tolist() == [3, 4]


def test_indices_that_are_neighbours_or_nearly_so(target):
    def function(x, updates, at):
        return [gather(x, 0, at, clamps=True), Scatter(0)(x, updates, at), Scatter(0, "add")(x, updates, at)]

    ramp = np.arange(50)
    runs = [ramp, ramp // 3, ramp[::-1], ramp % 20, np.where(ramp == 5, 40, ramp), ramp - 50, np.minimum(ramp + 9, 49)]
    feeds = [[random((50,)), random((50,), seed=1), at] for at in runs]
    check(function, tensor("n"), tensor("m"), tensor("m", dtype=I64), feeds=feeds, target=target)
