import itertools

import numpy as np
import pytest
from engines import awkward_values, build, check, engine_of, graph_of, tensor

from planish.ir.types import BF16, BOOL, F16, F32, F64, FLOATS, I8, I16, I32, I64, ORDERED, U8, U64
from planish.ops.build import apply, cast, concat, iota, reshape, sliced, transpose
from planish.ops.elementwise import FUNCTIONS
from planish.ops.interpreter import interpret


def assert_agrees(function, dtype, feed, tolerance):
    types = [tensor("n", dtype=dtype)] * len(feed)
    feed = {f"x{i}": x for i, x in enumerate(feed)}
    got, want = engine_of(function, *types).run(feed), interpret(graph_of(function, *types), feed)
    for name in want:
        assert got[name].dtype == want[name].dtype
        if want[name].dtype in FLOATS:
            wide = (y[name].astype(np.float64) for y in (got, want))
            np.testing.assert_allclose(*wide, rtol=tolerance, atol=tolerance / 10, err_msg=name)
        else:
            np.testing.assert_array_equal(got[name], want[name], err_msg=name)


@pytest.mark.parametrize("dtype", [BOOL, I8, U8, I32, I64, U64, F16, F32, F64], ids=str)
def test_every_function_on_awkward_values(dtype):
    def every_function(a, b):
        defined = {name: f for name, f in FUNCTIONS.items() if dtype in f.dtypes and name != "where"}
        return [apply(name, *[a, b][: function.arity]) for name, function in defined.items()]

    pairs = np.array(list(itertools.product(awkward_values(dtype), repeat=2)), dtype)
    assert_agrees(every_function, dtype, pairs.T, {F16: 1e-3, F32: 2e-6}.get(dtype, 1e-14))


@pytest.mark.parametrize("dtype", ORDERED, ids=str)
def test_every_cast(dtype):
    assert_agrees(lambda x: [cast(x, other) for other in ORDERED], dtype, [awkward_values(dtype)], 0)


def test_sizes_around_a_vector(target):
    sizes = [{"m": m, "n": n} for m in (0, 1, 3) for n in (0, 1, 7, 8, 9, 16, 17, 33)] + [{"m": 301, "n": 257}]
    types = tensor("m", "n"), tensor("n", "m"), tensor("m", 1)

    def function(x, y, z):
        return (x + transpose(y, (1, 0))) * z + cast(iota(x.shape[1]), F32)

    check(function, *types, sizes=sizes, target=target)


def test_a_size_that_turns_out_to_be_one_broadcasts(target):
    sizes = [dict(zip("abcd", s)) for s in [(3, 19, 3, 19), (1, 19, 3, 1), (3, 1, 1, 19), (1, 1, 0, 5), (1, 1, 1, 1)]]
    check(lambda x, y: x - y, tensor("a", "b"), tensor("c", "d"), sizes=sizes, target=target)


def test_a_power_of_one_half_is_no_root():
    graph, feed = graph_of(lambda x: apply("pow", x, 0.5), tensor(3)), {"x0": np.array([-np.inf, -0.0, 4], F32)}
    for outputs in (interpret(graph, feed), build(graph).run(feed)):
        assert outputs["y0"].tobytes() == np.array([np.inf, 0, 2], F32).tobytes()


@pytest.mark.parametrize(("wide", "narrow"), [(F32, BF16), (F32, U8), (I32, I16), (I64, I32)], ids=str)
def test_a_narrowed_tail_of_one_lane_spares_its_neighbour(wide, narrow):
    """Each row of 17 ends just before the next row of 16, which is written earlier."""
    types = tensor("n", 16, dtype=wide), tensor("n", 17, dtype=wide)
    feed = np.full((3, 16), 5), np.full((3, 17), 3)
    check(lambda a, b: concat([cast(a, narrow), cast(b, narrow)], 1), *types, feeds=[feed])


@pytest.mark.parametrize("dtype", [F32, I64, F16, BOOL], ids=str)
def test_operands_that_lie_across_the_rows(dtype, target):
    def function(x, y):
        return apply("max", transpose(x, (2, 1, 0)), transpose(y, (0, 2, 1)))

    sizes = [dict(zip("abc", s)) for s in [(1, 1, 1), (16, 2, 16), (17, 3, 15), (131, 1, 33), (5, 0, 2), (256, 2, 1)]]
    check(function, tensor("a", "b", "c", dtype=dtype), tensor("c", "a", "b", dtype=dtype), sizes=sizes, target=target)


@pytest.mark.parametrize("dtype", [F32, F64, U8], ids=str)
def test_small_strides(dtype, target):
    def function(x):
        steps = [sliced(x, 0, 0 if step > 0 else 149, 149 // abs(step) + 1, step) for step in (2, 3, 4, 5, -1, -3)]
        return steps + [transpose(reshape(x, (rows, 150 // rows)), (1, 0)) for rows in (2, 3, 50)]

    check(function, tensor(150, dtype=dtype), target=target)


def test_long_and_short_rows_meet_their_tiles_edges():
    sizes = [{"m": m, "n": n} for m, n in [(2, 1024), (3, 1025), (2, 2049), (65, 3), (129, 16), (33, 17)]]
    check(lambda x, y: x + y, tensor("m", "n"), tensor("n"), sizes=sizes)
