"""A paired product is as good as a plain one, whatever the sizes of its rows, columns and depths."""

import numpy as np
import pytest
from engines import SCHEDULES, candidates_of, check_variants, engine_of, graph_of, random, tensor, weights

import planish
from planish.ir.types import F32, I16, I32
from planish.ops import Conv, MatMul, WindowAxis
from planish.ops.build import apply, matmul
from planish.ops.folding import constant

ZEN5 = SCHEDULES["x86-64-v4-zen5"]
DEPTH, COLUMNS = 200, 100


def is_paired(w):
    graph = graph_of(lambda x: matmul(x, constant(w.astype(F32))), tensor("m", len(w)))
    return candidates_of(graph.outputs[0].node, ZEN5)[0].method == "pairing"


def product_with(w, threads=2):
    assert is_paired(w)
    engine = engine_of(lambda x: matmul(x, constant(w)), tensor("m", len(w)), target=ZEN5, threads=threads)
    return lambda x: engine.run({"x0": x})["y0"]


def assert_as_exact_as_plain(got, x, w):
    """Each element, against the size of its own terms."""
    x, w = x.astype(np.float64), w.astype(np.float64)
    assert (np.abs(got - x @ w) <= 5e-7 * (np.abs(x) @ np.abs(w))).all()


def assert_same_bits(outputs):
    first, *others = outputs.values()
    assert others
    for other in others:
        np.testing.assert_equal(other, first)


@pytest.mark.parametrize(("depth", "columns"), [(93, 97), (800, 144)])
def test_every_blocking_of_a_matmul_gives_the_same_right_bits(depth, columns):
    def function(x):
        return apply("max", matmul(x, weights(depth, columns)) + weights(columns), 0)

    sizes = [{"m": m} for m in (1, 7, 29, 150)]
    assert_same_bits(check_variants(function, tensor(2, "m", depth), sizes=sizes, target=ZEN5))


def test_a_convolution_is_paired_across_its_taps():
    def function(x):
        window = WindowAxis(2, 2, 1, 1, x.shape[2] // 2 + 1), WindowAxis(2, 3, 2, 0, 3)
        return Conv(window)(x, weights(96, 32, 2, 2))

    outputs = check_variants(function, tensor(2, 32, "h", 9), sizes=[{"h": 2}, {"h": 21}], target=ZEN5)
    assert all(variant.tactic >= 20 for variant in outputs)
    assert_same_bits(outputs)


def test_rows_columns_and_depths_may_each_have_any_size():
    rng = np.random.default_rng(0)
    rows, depths, columns = (10 ** rng.uniform(-8, 8, size) for size in (40, DEPTH, COLUMNS))
    w = (random((DEPTH, COLUMNS)) * columns / depths[:, None] * 1e-12).astype(F32)
    x = (np.abs(random((40, DEPTH))) * rows[:, None] * depths).astype(F32)
    assert_as_exact_as_plain(product_with(w)(x), x, w)


def test_terms_of_one_sign_do_not_pile_up_errors():
    w, x = np.abs(random((4096, 96))) * np.where(random((4096, 1)) > 0, F32.type(1), -1), np.abs(random((9, 4096)))
    want = x.astype(np.float64) @ w
    assert np.linalg.norm(product_with(w)(x) - want) < 3e-6 * np.linalg.norm(want)


def test_odd_rows_get_what_a_plain_product_gives_and_leave_the_others_alone():
    w, x = random((DEPTH, COLUMNS)), random((30, DEPTH))
    w[5], w[:, 7] = 0, 0
    product, odd = product_with(w), x.copy()
    odd[0], odd[1], odd[2], odd[3, 5] = 0, x[1] * 1e-30, x[2] * 1e35, 3e38
    odd[4, 9], odd[5, 199], odd[6, 0], odd[7, 5] = np.inf, -np.inf, np.nan, np.inf
    got = product(odd)
    assert_as_exact_as_plain(got[:4], odd[:4], w)
    with np.errstate(invalid="ignore"):
        np.testing.assert_equal(got[4:8], (odd[4:8, :, None] * w).sum(axis=1))
    np.testing.assert_equal(got[8:], product(x)[8:])


def test_a_no_data_value_overflows_only_where_a_plain_product_does():
    w, x = random((DEPTH, COLUMNS)) / 50, random((3, DEPTH))
    x[0, 3], x[1, :5] = np.finfo(F32).min, np.finfo(F32).max
    assert_as_exact_as_plain(product_with(w)(x), x, w)


def test_a_row_has_the_same_bits_in_any_batch_and_with_any_threads():
    w, x = random((512, 192)), random((300, 512))
    whole, alone = product_with(w, threads=3)(x), product_with(w, threads=1)
    for rows in (1, 11, 300):
        np.testing.assert_equal(alone(x[-rows:]), whole[-rows:])


def with_column(column):
    return np.column_stack([random((DEPTH, COLUMNS)), column])


@pytest.mark.parametrize(
    "w",
    [
        np.triu(random((DEPTH, DEPTH))),
        np.exp(-((np.arange(DEPTH)[:, None] - 2.0 * np.arange(COLUMNS)) ** 2) / 50),
        np.rint(random((DEPTH, COLUMNS)) * 1e4),
        np.rint(random((DEPTH, COLUMNS)) * 30) / 128,
        with_column(np.arange(DEPTH) % 3 + 1),
        with_column(np.arange(DEPTH) == 3),
        with_column(np.arange(DEPTH) == 3).T,
        with_column(np.full(DEPTH, np.nan)),
        with_column(np.full(DEPTH, np.inf)),
        np.zeros((DEPTH, COLUMNS)),
        with_column(np.exp(-((np.arange(DEPTH) - 50.0) ** 2) / 50)),
        random((DEPTH, COLUMNS)) * (random((DEPTH, COLUMNS), seed=1) < 2),
        np.cos(np.outer(np.arange(2048), np.arange(COLUMNS)) * 0.0173) * np.hanning(2048)[:, None],
    ],
    ids=[
        "triangle",
        "filters",
        "whole",
        "fixed point",
        "counts",
        "picks one",
        "feeds one",
        "nan",
        "inf",
        "zeros",
        "one filter",
        "pruned",
        "waves",
    ],
)
def test_weights_whose_zeros_or_exactness_may_matter_are_not_paired(w):
    assert not is_paired(w)


def test_the_weights_are_saved_as_they_were_given(tmp_path):
    w = random((DEPTH, COLUMNS)) * np.logspace(-44, 2, COLUMNS, dtype=F32)
    assert is_paired(w)
    engine_of(lambda x: matmul(x, constant(w)), tensor("m", DEPTH), target=ZEN5).save(tmp_path / "engine")
    (saved,) = (node.op for node in planish.load(tmp_path / "engine").file.graph().graph.nodes if not node.inputs)
    assert saved.payload.array.tobytes() == w.tobytes()


@pytest.mark.parametrize(("depth", "columns"), [(190, 97), (1600, 144)])
def test_paired_integers_are_exact_whatever_the_rows_hold(depth, columns):
    rng = np.random.default_rng(0)
    w, x = (rng.integers(-16383, 16384, shape, I16) for shape in [(depth, columns), (40, depth)])
    x[3, 0], x[9, 1], x[11], x[39] = 32767, -32768, 16384, 16385
    engine = engine_of(lambda x: MatMul(I32)(x, constant(w)), tensor("m", depth, dtype=I16), target=ZEN5)
    assert engine.steps[0].tactic >= 20
    np.testing.assert_array_equal(engine.run({"x0": x})["y0"], (x.astype(np.int64) @ w).astype(I32))


def test_a_row_that_a_few_elements_outweigh_gets_a_plain_product():
    w, x = random((DEPTH, COLUMNS)), random((3, DEPTH))
    w[7, :20] *= 1e-3
    x[0], x[1, 7], x[2, 198] = np.arange(DEPTH) == 101, 1.7e9, 1e6
    got = product_with(w)(x)
    np.testing.assert_array_equal(got[0], w[101])
    assert_as_exact_as_plain(got, x, w)
