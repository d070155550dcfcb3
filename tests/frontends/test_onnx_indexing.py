import numpy as np
import pytest
from frontends.harness import check, outputs_of, parse

from planish.errors import InputError


def test_gathers():
    check(parse("float[m, n] x, int64[a, b] i", "y = Gather <axis = 1> (x, i)"), [(2, 5), (3, 2)], [(2, 5), (0, 2)])
    check(parse("float[m, n] x", "y = Gather <axis = 1> (x, i)", constants="int64 i = {-2}"), [(2, 5)], [(1, 2)])
    check(parse("float[m, n] x, int32[a, b] i", "y = GatherElements <axis = -1> (x, i)"), [(3, 5), (2, 7)])
    check(parse("float[l, m, n] x, int64[a, 2] i", "y = GatherND(x, i)"), [(5, 6, 2), (3, 2)])
    check(parse("float[b, m, n] x, int64[b, k, 1] i", "y = GatherND <batch_dims = 1> (x, i)"), [(2, 5, 3), (2, 4, 1)])


def test_a_constant_index_is_checked_against_a_dynamic_axis():
    with pytest.raises(InputError, match="index -3 is outside an axis of size 2"):
        outputs_of(parse("float[n] x", "y = Gather(x, i)", constants="int64 i = {-3}"), (2,))


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "min", "max"])
def test_scatters(reduction):
    second = 1 if reduction == "none" else -1
    body = f'y = ScatterElements <axis = 1, reduction = "{reduction}"> (x, i, u)'
    check(parse("float[m, n] x, int64[a, b] i, float[a, b] u", body), [(3, 4), [[3, second], [0, 2]], (2, 2)])
    body = f'y = ScatterND <reduction = "{reduction}"> (x, i, u)'
    check(parse("float[m, n] x, int64[k, 1] i, float[k, n] u", body), [(4, 2), [[3], [second]], (2, 2)])


def test_scattered_integer_means_round_down_and_do_not_overflow():
    model = parse("int8[n] x, int64[k] i, int8[k] u", 'y = ScatterElements <reduction = "mean"> (x, i, u)')
    assert outputs_of(model, [100, -1, 5], [0, 0, 1], [110, 121, -2])[0].tolist() == [110, -2, 5]


def test_counts_that_depend_on_data():
    check(parse("int32[l, m, n] x", "y = NonZero(x)"), [(2, 3, 4)], [np.zeros((2, 1, 2))], [(2, 0, 2)])
    model = parse("float[m, n] x, bool[k] c", "y = Compress <axis = 1> (x, c) z = Compress(x, c)", "y, z")
    check(model, [(2, 4), [1, 0, 1]], [(2, 4), [0, 0, 0, 0]])


def test_one_hot():
    model = parse("int64[m, n] i, int64 depth, float[2] values", "y = OneHot <axis = 1> (i, depth, values)")
    check(model, [(2, 5), 3, [-1, 2]])


@pytest.mark.parametrize("axes", ["batch_axis = 0, time_axis = 1", "batch_axis = 1, time_axis = 0"])
def test_reverse_sequence(axes):
    check(parse("float[a, b, 2] x, int64[k] n", f"y = ReverseSequence <{axes}> (x, n)"), [(3, 3, 2), [1, 3, 2]])
