import numpy as np
import pytest
from engines import HOST, awkward_values, check, random, step_names, tensor, weights

from planish.backends.cpu.targets import TARGETS
from planish.ir.types import BOOL, F16, F32, F64, I32, I64, U8, U64
from planish.ops import ArgSort, Normalize, Scan, Softmax
from planish.ops.build import reduce, transpose

SIZES = [dict(zip("abc", s)) for s in [(1, 1, 1), (2, 3, 17), (5, 33, 8), (2, 0, 3), (3, 4, 0), (9, 70, 100)]]
RUNNABLE = [HOST, *(TARGETS[name] for name in ("x86-64-v3", "x86-64") if TARGETS[name].runs_here)]
CUBE = tensor("a", "b", "c")


@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 2), (1, 2), (0, 1, 2)], ids=str)
def test_reductions(axes, target):
    check(lambda x: [reduce("add", x * x, axes) / 3, reduce("max", x, axes)], CUBE, sizes=SIZES, target=target)


@pytest.mark.parametrize("dtype", [BOOL, U8, I32, I64, F16, F64], ids=str)
def test_reductions_in_other_types(dtype):
    combiners = ["min", "max"] + ["add", "mul"] * (dtype != BOOL)

    def function(x):
        return [reduce(combiner, x, [axis]) for combiner in combiners for axis in (0, 1)]

    check(function, tensor("a", "c", dtype=dtype), sizes=SIZES[:5])


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_softmax_norms_and_scans(axis, target):
    def function(x):
        return [Softmax(axis)(x), Normalize(axis, 1e-5)(x), Normalize(axis, 1e-3, False)(x), Scan("add", axis)(x)]

    check(function, CUBE, sizes=SIZES, target=target)


def test_operands_that_are_not_row_major():
    def function(x):
        x = transpose(x, (2, 0, 1))
        return [Softmax(0)(x), Normalize(1, 1e-5)(x), Scan("max", 0)(x), reduce("min", x, [0, 1])]

    check(function, CUBE, sizes=SIZES)


def test_layer_norm_is_one_step_and_survives_a_large_mean():
    def function(x):
        return Normalize(1, 1e-12)(x) * weights(384) + weights(384, seed=2)

    engine = check(function, tensor("a", 384), feeds=[[random((5, 384)) + 1000]], tolerance=2e-4)
    assert step_names(engine) == ["normalize"]


def test_nan_and_infinities():
    x = random((5, 19))
    x[0, 18], x[1, 2], x[2], x[3, :9] = np.nan, np.inf, -np.inf, -np.inf
    check(lambda x: [Softmax(1)(x), reduce("max", x, [1]), reduce("min", x, [0])], tensor(5, 19), feeds=[[x]])


@pytest.mark.parametrize("dtype", [I64, F32, F16], ids=str)
def test_sorting_is_stable(dtype):
    def function(x):
        return [ArgSort(axis, descending)(x) for axis in (1, 2) for descending in (False, True)]

    check(function, tensor("a", "b", "c", dtype=dtype), sizes=SIZES)
    if dtype != I64:
        check(function, tensor(1, 2, 4, dtype=dtype), feeds=[[[[[1, np.nan, 1, -np.inf], [np.nan, np.nan, 0, 5]]]]])


@pytest.mark.parametrize("count", [1, 7, 150])
def test_the_first_few_are_those_of_a_whole_sort(count):
    def function(x):
        return [ArgSort(axis, descending, count)(x) for axis in (0, 1) for descending in (False, True)]

    ties = np.random.default_rng(0).choice([np.nan, -np.inf, -0.0, *range(40)], (150, 170))
    check(function, tensor("a", "b"), feeds=[[ties], [ties[:count, :count]]])


@pytest.mark.parametrize("shape", [(3_000_001,), (400_003, 3)], ids=str)
def test_long_sums_do_not_drift(shape):
    def function(x):
        return [reduce("add", x, [0]), Scan("add", 0)(x), Normalize(0, 0, centres=False)(x)]

    for type in (tensor(*shape), tensor("a", *shape[1:])):
        check(function, type, feeds=[[np.full(shape, 0.1)]], tolerance=1e-5)


@pytest.mark.parametrize("dtype", [F32, F64, I32, U64, BOOL], ids=str)
@pytest.mark.parametrize("target", RUNNABLE, ids=lambda target: target.name)
def test_selecting_from_long_lines_in_any_order(dtype, target):
    def function(x, counter):
        return [ArgSort(1, descending, counter.shape[0])(x) for descending in (False, True)]

    rng = np.random.default_rng(0)
    drawn, edges = random((3001,), dtype), np.array(awkward_values(dtype), dtype)
    lines = [drawn, np.sort(drawn), np.sort(drawn)[::-1], rng.choice(edges, 3001), rng.choice(drawn[:3], 3001)]
    lines += [np.full(3001, edge) for edge in edges]
    feeds = [[lines, np.zeros(count)] for count in (0, 1, 17, 190, 1400, 3001)]
    check(function, tensor("a", "b", dtype=dtype), tensor("k"), feeds=feeds, target=target)


def test_short_lines_lie_side_by_side(target):
    def function(x):
        return [reduce("add", x, [1]), reduce("max", x, [1]), Softmax(1)(x), Normalize(1, 1e-5)(x), Scan("add", 1)(x)]

    x = random((37, 2))
    x[3, 1], x[36, 0] = np.nan, np.nan
    check(function, tensor("a", 2), feeds=[[x], [x[:1]]], target=target)


def test_a_softmax_too_long_to_keep_its_powers():
    sizes = [{"a": a, "b": b} for a, b in [(2, 65536), (2, 65537), (4097, 3), (1025, 65)]]
    check(lambda x: [Softmax(0)(x), Softmax(1)(x)], tensor("a", "b"), sizes=sizes)
