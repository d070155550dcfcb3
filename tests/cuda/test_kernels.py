import itertools

import numpy as np
import pytest
import rounded_rows
from cuda.harness import Built, built, check, window_for
from engines import awkward_values, graph_of, random, random_trees, step_names, tensor, weights

from planish.backends.choosing import find_device
from planish.backends.cuda.kernels.registry import Tactic
from planish.codegen import Build
from planish.errors import UnsupportedError
from planish.ir.types import BF16, BOOL, F16, F32, F64, FLOATS, I8, I32, I64, ORDERED, U8, U32, U64
from planish.ops import (
    ArgSort,
    Attention,
    BlockMatMul,
    Conv,
    MatMul,
    Normalize,
    PackedAttention,
    Pool,
    Scan,
    Scatter,
    Softmax,
)
from planish.ops.build import apply, cast, concat, gather, iota, matmul, reduce, reshape, sliced, transpose
from planish.ops.elementwise import FUNCTIONS
from planish.ops.folding import constant
from planish.ops.interpreter import interpret
from planish.tuning.problems import made_up, problem_of
from planish.tuning.trials import judge

pytestmark = pytest.mark.usefixtures("anywhere")


def assert_each_agrees(function, dtype, arrays, tolerance):
    engine, feed = built(function, *[tensor("n", dtype=dtype)] * len(arrays)), dict(zip(["x0", "x1"], arrays))
    got = engine.run(feed)
    for name, want in interpret(engine.graph, feed).items():
        assert got[name].dtype == want.dtype
        if want.dtype in FLOATS:
            np.testing.assert_allclose(got[name].astype(F64), want.astype(F64), tolerance, tolerance / 10, err_msg=name)
        else:
            np.testing.assert_array_equal(got[name], want, err_msg=name)


@pytest.mark.parametrize("dtype", [BOOL, U8, I32, F16, BF16, F32, F64], ids=str)
def test_every_function_on_awkward_values(dtype):
    def every_function(a, b):
        defined = {name: f for name, f in FUNCTIONS.items() if dtype in f.dtypes and name != "where"}
        return [apply(name, *[a, b][: function.arity]) for name, function in defined.items()]

    pairs = np.array(list(itertools.product(awkward_values(dtype), repeat=2)), dtype)
    assert_each_agrees(every_function, dtype, pairs.T, {F16: 1e-3, BF16: 8e-3, F32: 2e-6}.get(dtype, 1e-14))


@pytest.mark.parametrize("dtype", [BOOL, I8, U32, I64, U64, F16, BF16, F32, F64], ids=str)
def test_every_cast(dtype):
    assert_each_agrees(lambda x: [cast(x, other) for other in ORDERED], dtype, [awkward_values(dtype)], 0)


def test_views_and_sizes_that_turn_out_to_broadcast():
    def function(x, y):
        backwards = sliced(transpose(y, (1, 0)), 1, y.shape[0] - 1, y.shape[0], -1)
        total = x - backwards
        return concat([total + cast(iota(total.shape[1]), F32), total], 1)

    shapes = [(3, 19, 19, 3), (1, 19, 1, 3), (1, 1, 5, 0), (1, 1, 1, 1), (33, 35, 35, 33)]
    check(function, tensor("a", "b"), tensor("c", "d"), sizes=[dict(zip("abcd", shape)) for shape in shapes])


@pytest.mark.parametrize("clamps", [False, True])
def test_gathers_compose(clamps):
    def function(x, i, j):
        return gather(gather(x, 0, i * (1 + clamps), clamps=clamps), 2, j)

    types = tensor(10, 5, 12), tensor("n", dtype=I32), tensor(9, dtype=I64)
    check(function, *types, sizes=[{"n": n} for n in (0, 1, 40)])


@pytest.mark.parametrize(
    ("combine", "dtype"), [(None, F32), (None, BOOL), ("add", F32), ("add", F16), ("max", I64), ("mul", F32)], ids=str
)
@pytest.mark.parametrize("axis", [0, 1])
def test_scatter_with_repeated_indices(combine, dtype, axis):
    updates = tensor(*(("n", 19) if axis == 0 else (10, "n")), dtype=dtype)
    types = tensor(10, 19, dtype=dtype), updates, tensor("n", dtype=I64)
    check(Scatter(axis, combine), *types, sizes=[{"n": 0}, {"n": 14}])


def test_the_last_update_wins_among_several_instances():
    check(Scatter(0), tensor(10), tensor(3000), tensor(3000, dtype=I64))


LINES = [dict(zip("abc", s)) for s in [(1, 1, 1), (2, 5, 3), (2, 0, 3)]]


@pytest.mark.parametrize("axis", [1, 2])
def test_lines(axis):
    def function(x):
        totals = reduce("add", x * x, [axis]) / 3, reduce("max", x, [0, axis])
        return [*totals, Softmax(axis)(x), Normalize(axis, 1e-5)(x), Scan("add", axis)(x)]

    check(
        function,
        tensor("a", "b", "c"),
        sizes=[*LINES, {"a": 1, "b": 35 if axis == 1 else 1, "c": 2 if axis == 1 else 520}],
    )


@pytest.mark.parametrize("dtype", [BOOL, U8, I64, U64, F16, F64], ids=str)
def test_lines_in_other_types(dtype):
    def function(x):
        combiners = ["min", "max"] + ["add", "mul"] * (dtype != BOOL)
        return [y for combiner in combiners for y in (reduce(combiner, x, [0]), Scan(combiner, 1)(x))]

    check(function, tensor(3, 5, dtype=dtype))


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"), [((2, "n"), 1, F32), (("n", 3), 0, F32), (("n",), 0, I32)], ids=str
)
def test_a_few_long_lines_are_shared_between_instances(shape, axis, dtype, monkeypatch):
    def function(x):
        floats = [Softmax(axis)(x), Normalize(x.rank - 1 if axis else 0, 1e-5)(x)] if dtype == F32 else []
        return [reduce("add", x, [axis]) + 1, reduce("max", x, [axis]), Scan("add", axis)(x), *floats]

    monkeypatch.setattr("planish.backends.cuda.kernels.reductions._LEAST_PART", 64 if shape != ("n", 3) else 192)
    engine = check(function, tensor(*shape, dtype=dtype), sizes=[{"n": n} for n in (2100 if axis else 1100, 0)])
    launches = {step.name: len(code.launches) for step, code in zip(engine.steps, engine.executable.code.steps)}
    assert launches == {"reduce": 2, "scan": 2} | ({"softmax": 3, "normalize": 5} if dtype == F32 else {})


def test_a_result_that_is_wanted_in_two_types_is_stored_twice_by_one_kernel():
    def function(x):
        y = Normalize(2, 1e-5)(x)
        return MatMul(F32)(cast(y, F16), weights(24, 24, dtype=F16)) + y

    engine = check(function, tensor(2, "n", 24), sizes=[{"n": 3}, {"n": 0}], tolerance=2e-3)
    assert [(step.name, step.dtype) for step in engine.steps] == [("normalize", F32), ("matmul", F16)]


def test_a_conversion_of_what_a_scatter_has_changed_stays_behind_it():
    def function(x, i):
        y = Scatter(0)(x * 2, constant(5, F32), i)
        return MatMul(F32)(cast(y, F16), weights(4, 4, dtype=F16)) + y

    check(function, tensor(10, 4), tensor(2, dtype=I64), tolerance=2e-3)


def test_layer_norm_is_one_step_and_survives_a_large_mean():
    def function(x):
        return Normalize(1, 1e-12)(x) * weights(384) + weights(384, seed=2)

    engine = check(function, tensor("a", 384), feeds=[[random((5, 384)) + 1000]], tolerance=2e-4)
    assert step_names(engine) == ["normalize"]


def test_norms_of_flat_and_huge_lines():
    rows = [np.full(99, 0.1), np.full(99, -1e38), np.linspace(-1e30, 3e30, 99), np.linspace(1e6, 1e6 + 9, 99)]
    check(Normalize(1, 1e-12), tensor(4, 99), feeds=[[rows]])


def test_a_deep_sum_is_cut_into_chains():
    feeds = [[np.full((2, k), 0.1), np.full((k, 3), 0.1)] for k in (0, 1030, 20_000)]
    check(matmul, tensor(2, "k"), tensor("k", 3), feeds=feeds, tolerance=2e-6)


def test_nan_and_infinities_in_lines():
    x = random((5, 7))
    x[0, 6], x[1, 2], x[2], x[3, :4] = np.nan, np.inf, -np.inf, -np.inf

    def function(x):
        return [Softmax(1)(x), reduce("max", x, [1]), reduce("min", x, [0]), Scan("max", 0)(x)]

    check(function, tensor(5, 7), feeds=[[x]])


@pytest.mark.parametrize("dtype", [BOOL, U32, U64, F16, F32], ids=str)
def test_sorting_is_stable(dtype):
    def function(x):
        return [
            ArgSort(1, True)(x),
            ArgSort(0)(sliced(x, 0, 2, 3, -1)),
            ArgSort(0, True, 2)(x),
            ArgSort(1, True, x.shape[1] // 2)(x),
        ]

    values = np.resize(awkward_values(dtype)[::-1], (3, 17))
    check(function, tensor(3, "n", dtype=dtype), feeds=[[values], [values[:, :0]]])


@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
def test_every_tactic_of_a_matmul_with_an_epilogue(dtype):
    def function(x, residual):
        product = MatMul(None if dtype == F32 else F32)(x, weights(37, 70, dtype=dtype))
        return cast(apply("max", product + weights(70), 0) + residual, dtype)

    types, sizes = (tensor(2, "m", 37, dtype=dtype), tensor("m", 70)), [{"m": 0}, {"m": 35}]
    assert step_names(check(function, *types, sizes=sizes, every_tactic=True)) == ["matmul"]


def test_every_tactic_of_a_matmul_of_strided_and_broadcast_inputs():
    def function(a, b):
        return matmul(sliced(a, 2, a.shape[2] - 1, a.shape[2], -1), transpose(b, (0, 2, 1)))

    sizes = [dict(zip("abmkn", s)) for s in [(2, 2, 7, 19, 17), (1, 2, 1, 1, 1), (2, 1, 3, 0, 5)]]
    check(function, tensor("a", "m", "k"), tensor("b", "n", "k"), sizes=sizes, every_tactic=True)


@pytest.mark.parametrize(
    ("a", "b", "sums"),
    [(F64, F64, None), (I8, I8, None), (U64, U64, None), (I8, I8, I32), (U8, I8, I32), (F32, F16, F32), (F16, I8, F32)],
    ids=str,
)
def test_matmul_in_other_types(a, b, sums):
    check(lambda x: MatMul(sums)(x, weights(35, 21, dtype=b)), tensor("m", 35, dtype=a), sizes=[{"m": 9}])


def test_halves_are_summed_in_float32():
    engine = built(MatMul(F32), tensor(1, 300, dtype=F16), tensor(300, 1, dtype=F16))
    assert engine.run({"x0": np.full((1, 300), 255, F16), "x1": np.full((300, 1), 255, F16)})["y0"] == 300 * 255**2


@pytest.mark.parametrize("bits", [4, 8])
def test_matmul_by_blocks_of_codes(bits):
    def function(x):
        codes, zeros = weights(5 * bits, 21, dtype=U8), weights(4, 21, dtype=U8, seed=2)
        return BlockMatMul(bits, 10)(x, codes, weights(4, 21), zeros)

    check(function, tensor(2, "m", 40), sizes=[{"m": 3}])


def test_tf32_is_a_tactic_only_of_a_search_that_measures_its_error():
    feed = {"x0": np.full((16, 32), 1 + 2**-15, F32), "x1": np.ones((32, 16), F32)}
    for rounds in (False, True):
        engine = built(matmul, tensor(16, 32), tensor(32, 16), tactic=Tactic.TF32, tf32=rounds)
        assert engine.run(feed)["y0"][0, 0] == (32 if rounds else 32 + 2**-10)


def test_the_tuner_allows_tf32_its_rounding():
    problem = problem_of(graph_of(matmul, tensor(16, 32), tensor(32, 16)).nodes[-1], {}, 10**9)
    build = Build(problem.graph, find_device("cuda", None, 1))
    lossy = [x.variant(problem.node) for x in build.device.backend.candidates(problem.node, {}) if x.is_lossy]
    assert judge(build, problem, lossy, [[made_up(x.type) for x in problem.graph.inputs]], 0) == [0.0]


PICTURES = [dict(zip("nhw", s)) for s in [(2, 5, 6), (0, 8, 8)]]


@pytest.mark.parametrize("window", [(1, 2), (3, 2, 1, 0, 1), (3, 1, 2, 2, 2), (2, 2, 1, -1, 0)], ids=str)
@pytest.mark.parametrize(("channels", "outputs", "groups"), [(3, 20, 1), (32, 10, 2), (5, 5, 5)])
def test_convolution_windows(window, channels, outputs, groups):
    def function(x):
        kernel = weights(outputs, channels // groups, window[0], window[0])
        return Conv(window_for(x, *window), groups)(x, kernel) + weights(outputs, 1, 1)

    check(function, tensor("n", channels, "h", "w"), sizes=PICTURES)


@pytest.mark.parametrize(
    ("spatial", "groups", "dtype"), [(("h", "w"), 1, F16), (("w",), 6, F32), ((1, "h", 1), 1, F32)]
)
def test_every_tactic_of_a_convolution(spatial, groups, dtype):
    def function(x, kernel):
        return cast(Conv(window_for(x, 3, 2, 1, 2, 2), groups, F32 if dtype == F16 else None)(x, kernel), dtype) + 1

    types = tensor("n", 6, *spatial, dtype=dtype), tensor(6, 6 // groups, *[3] * len(spatial), dtype=dtype)
    check(function, *types, sizes=[{"n": 1, "h": 3, "w": 4}, {"n": 1, "h": 0, "w": 0}], every_tactic=True)


@pytest.mark.parametrize("dtype", [F32, I8], ids=str)
def test_pooling(dtype):
    x = random((2, 3, 6, 7), dtype)
    x[0, 1, 2, 3] = np.nan if dtype == F32 else -128

    def function(x):
        return [Pool(combiner, window_for(x, 3, 2, 1, 1, 1))(x) for combiner in ("max", "add")]

    check(function, tensor("n", 3, "h", "w", dtype=dtype), feeds=[[x]])


@pytest.mark.parametrize(("width", "value_width", "dtype"), [(5, 3, F32), (72, 80, F32), (20, 8, F64), (16, 16, BF16)])
def test_causal_attention_with_grouped_heads(width, value_width, dtype):
    def function(q, k, v, bias):
        return Attention(0.3)(q, k, v, bias, iota(k.shape[1]) <= iota(q.shape[1], 1) + 30)

    shapes = ("b", "q", 2, width), ("b", "k", 1, width), ("b", "k", 1, value_width), ("b", 1, 1, "k")
    sizes = [dict(zip("bqk", s)) for s in [(1, 5, 37), (2, 3, 0), (1, 0, 4)]]
    check(function, *(tensor(*shape, dtype=dtype) for shape in shapes), sizes=sizes)


def test_attention_of_halves_keeps_a_huge_float32_mask():
    lowest = float(np.finfo(F32).min)
    bias = np.array([[0, 0, lowest, -np.inf], [lowest] * 4], F32).reshape(2, 1, 1, 4)
    heads = [random((2, 4, 1, 8), F16, seed) for seed in range(3)]
    types = [tensor(*x.shape, dtype=x.dtype) for x in (*heads, bias)]
    check(lambda *operands: Attention(0.3)(*operands, constant(True)), *types, feeds=[[*heads, bias]])


def test_float32_queries_meet_keys_and_values_in_halves():
    types = tensor(1, 3, 2, 8), *[tensor(1, 5, 2, 8, dtype=F16)] * 2
    check(lambda *operands: Attention(0.3)(*operands, constant(0, F32), constant(True)), *types)


def test_every_tactic_of_attention():
    def function(q, k):
        return Attention(0.5)(transpose(q, (0, 2, 1, 3)), k, k, constant(0, F16), constant(True)) * 2

    types, sizes = (tensor(1, 2, 35, 8, dtype=F16), tensor(1, "k", 1, 8, dtype=F16)), [{"k": 70}, {"k": 0}]
    check(function, *types, sizes=sizes, every_tactic=True)


@pytest.mark.parametrize("rule", [{}, {"zeroes_nan": True}, {"zeroes_masked": True}, {"fill": -3e38}])
def test_rows_with_masked_keys(rule):
    keep = random((9, 40), BOOL)
    keep[0], keep[1, :33] = False, False

    def function(q, k, v, keep):
        return Attention(1.0, **rule)(q, k, v, constant(0, F32), keep)

    feed = [random((1, 9, 1, 8)), random((1, 40, 1, 8)), random((1, 40, 1, 8), seed=1), keep]
    check(function, *(tensor(*x.shape, dtype=x.dtype) for x in feed), feeds=[feed])


@pytest.mark.parametrize("mask", ["flags", "finite fill", "infinite bias", "finite bias"])
def test_attention_skips_the_tiles_that_a_window_hides(mask):
    """The last query sees no key, and so under a finite mask gets the mean of all values."""
    query, key = np.arange(40)[:, None] * 4, np.arange(170)
    seen = (key <= query) & (key > query - 20) & (query < 156)

    def function(q, k, v, given):
        if "bias" in mask:
            return Attention(0.5, zeroes_masked=True)(q, k, v, given, constant(True))
        return Attention(0.5, -np.inf if mask == "flags" else -3e38, zeroes_masked=True)(
            q, k, v, constant(0, F32), given
        )

    given = np.where(seen, 0, -np.inf if mask == "infinite bias" else -3e38).astype(F32) if "bias" in mask else seen
    feed = [random((1, 40, 1, 8)), random((1, 170, 1, 8)), random((1, 170, 1, 8), seed=1), given]
    engine = check(function, *(tensor(*x.shape, dtype=x.dtype) for x in feed), feeds=[feed])
    feed[2][0, 130:] = np.nan  # which would spoil every query that visits its tile
    assert np.isfinite(engine.run({f"x{i}": x for i, x in enumerate(feed)})["y0"][0, :32]).all()


def test_packed_sequences_with_a_mask_that_is_never_stored():
    def function(q, k, position, boundaries):
        distance = reshape(position, (position.shape[0], 1)) - position
        bias = gather(weights(2, 9), 1, distance + 4, clamps=True)
        return PackedAttention(Attention(0.3), 80)(q, k, k, bias, distance >= 0, boundaries)

    def feed(*lengths):
        count, positions = sum(lengths), [i for length in lengths for i in range(length)]
        return [random((1, count, 2, 8)), random((1, count, 1, 8)), positions, np.cumsum([0, *lengths])]

    types = tensor(1, "n", 2, 8), tensor(1, "n", 1, 8), tensor("n", dtype=I64), tensor("b", dtype=I64)
    assert step_names(check(function, *types, feeds=[feed(5, 0, 35), feed(2, 70), feed(), feed(0, 0)])) == ["attention"]


def test_every_kind_of_kernel_with_wide_indices(monkeypatch):
    def function(x, i):
        y = Pool("max", window_for(x, 2))(Conv(window_for(x, 3, 1, 1, 1, 1))(x, weights(4, 2, 3, 3)))
        y = Scatter(1)(y, gather(Softmax(1)(y), 1, i), i + 1)
        return matmul(Attention(1.0)(y, y, y, constant(0, F32), constant(True)), weights(3, 5))

    monkeypatch.setattr("planish.backends.cuda.runtime.segments.INDEX32_LIMIT", 1)
    check(function, tensor("n", 2, 2, 4), tensor(2, dtype=I64), feeds=[[random((1, 2, 2, 4)), [2, -2]]])


def test_an_element_beyond_32_bits_is_found():
    import torch

    engine = built(
        lambda x, i: gather(reshape(x, (x.shape[0] * 4096,)), 0, i), tensor("n", 4096, dtype=U8), tensor(2, dtype=I64)
    )
    x = torch.empty((2**19 + 1, 4096), dtype=torch.uint8, device=engine.runner.machine.device)  # hardly touched
    x[-1, 5], x[0, 5] = 7, 9
    assert engine.run({"x0": x, "x1": np.array([2**31 + 5, 5])})["y0"].tolist() == [7, 9]


def test_trees_are_refused_by_name():
    with pytest.raises(UnsupportedError, match="DecisionTrees has no kernel for the device 'cuda'"):
        check(random_trees(4, F32), tensor(2, 4))


@pytest.mark.parametrize("stored", [F32, F16], ids=str)
def test_attention_with_a_soft_cap(stored):
    def function(q, k, bias):
        return Attention(0.7, cap=1.5)(q, k, k, bias, iota(37) <= iota(5, 1) + 30)

    check(function, tensor(1, 5, 2, 8), tensor(1, 37, 1, 8, dtype=stored), tensor(37))


@pytest.mark.parametrize(("op", "depth"), rounded_rows.CASES)
def test_rounding_rows(op, depth):
    rounded_rows.assert_rounds(Built(rounded_rows.rounding(op, depth)), depth)
