import math

import ml_dtypes
import numpy as np
import pytest
from engines import SCHEDULES, assert_close, engine_of, random, tensor

import planish.plugin as trtp
from planish import InputError, PluginError
from planish.frontends.plugins import apply_plugin


def declare(kernel, rule=lambda x: x.like(), *offers):
    @trtp.register("test::op")
    def _(x: trtp.TensorDesc):
        return rule(x)

    trtp.aot_impl("test::op")(kernel)
    if offers:
        trtp.autotune("test::op")(lambda x, outputs: [trtp.AutoTuneCombination(*offer) for offer in offers])


def softmax(k, x, outputs):
    width = x.shape[-1]
    x, y, kept = x.reshape(-1, width), outputs[0].reshape(-1, width), k.scratch(width)
    for row in k.parallel(x.shape[0]):
        top, total, along = k.accumulator("max"), k.accumulator(), k.vectors(width)
        for i in along:
            top.add(x[row, i])
        for i in along:
            kept[i] = k.exp(x[row, i] - top.value)
            total.add(kept[i])
        for i in along:
            y[row, i] = kept[i] / total.value


@pytest.mark.parametrize("target", SCHEDULES.values(), ids=list(SCHEDULES))
def test_rows_of_every_length_at_every_vector_width(run, target):
    declare(softmax)
    engine = engine_of(lambda x: apply_plugin("test::op", [x], {}), tensor("a", "b", "n"), target=target, threads=3)
    assert (engine.steps[0].name, engine.steps[0].where) == ("test::op", "native")
    for shape in [(1, 1, 1), (2, 3, 16), (2, 1, 17), (0, 2, 3), (2, 2, 0), (40, 9, 203)]:
        x = random(shape) - 20
        assert_close(run(engine, x), np.exp(x) / np.exp(x).sum(-1, keepdims=True))


FLOAT_CASES = [
    lambda k, x: 1 - x * 2 + x / 3 - 1 / (x**2 + 1) + abs(-x) ** 1.5 + 2**x,
    lambda k, x: k.exp(x) + k.tanh(x) + k.sin(x) * k.cos(x) + k.log(abs(x) + 1) + k.sqrt(abs(x)),
    lambda k, x: k.sigmoid(x) + k.erf(x),
    lambda k, x: k.floor(x) + 10 * k.ceil(x) + 100 * k.round(x),
    lambda k, x: k.select((x > 0) & ~(x >= 1) | (x == -1), k.maximum(x, 0.5), k.minimum(0, x)),
    lambda k, x: k.cast(x * 3, np.int32) / 2 + (x < 0) + k.cast(x, np.float16) * np.float32(2),
]
INTEGER_CASES = [
    lambda k, x: x // 4 + 10 * (x % 4) + 100 * (x // -3) + 1000 * (x % -3),
    lambda k, x: 7 // x + 10 * (-7 % x),
    lambda k, x: (x << 2) ^ (x >> 1) & 5 | ~x,
    lambda k, x: x**3 - abs(x) + (x != 0) + k.maximum(x, 2),
]


class InNumPy:
    select, cast = staticmethod(np.where), staticmethod(lambda x, dtype: x.astype(dtype))
    sigmoid, erf = staticmethod(lambda x: 1 / (1 + np.exp(-x))), staticmethod(np.vectorize(math.erf))

    def __getattr__(self, name):
        return getattr(np, name)


@pytest.mark.parametrize("vectors", [False, True])
@pytest.mark.parametrize(("dtype", "cases"), [(np.float32, FLOAT_CASES), (np.int32, INTEGER_CASES)])
def test_arithmetic_is_numpys(build, run, vectors, dtype, cases):
    def kernel(k, x, outputs):
        for i in k.parallel(x.shape[0], vectors=vectors):
            for y, case in zip(outputs, cases):
                y[i] = case(k, x[i])

    declare(kernel, lambda x: [x.like() for _ in cases])
    x = random((2003,), np.dtype(dtype))
    for got, case in zip(run(build((dtype, ["n"]), outputs=len(cases)), x), cases):
        with np.errstate(divide="ignore"):
            assert_close(got, case(InNumPy(), x).astype(dtype))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64, np.uint8, np.int64, bool])
def test_vectors_that_are_strided_reversed_or_shifted(build, run, dtype):
    def kernel(k, x, outputs):
        rows, columns = x.shape
        for row in k.parallel(rows):
            for i in k.vectors(columns):
                outputs[0][i, row] = x[row, columns - 1 - i]
            outputs[1][row, 0] = x[row, -1]
            for i in k.vectors(1, columns):
                outputs[1][row, i] = x[row, i - 1]

    declare(kernel, lambda x: (trtp.from_shape_expr(x.shape_expr[::-1], x.dtype), x.like()))
    engine = build((dtype, ["a", "b"]), outputs=2)
    for shape in [(1, 1), (3, 17), (5, 38)]:
        x = random(shape, np.dtype(dtype))
        turned, rolled = run(engine, x)
        np.testing.assert_array_equal(turned, x[:, ::-1].T)
        np.testing.assert_array_equal(rolled, np.roll(x, 1, 1))


@pytest.mark.parametrize("layout", ["LINEAR", "HWC", "HWC8"])
def test_indices_are_the_models_own_in_every_layout(build, run, layout):
    def sums_down(k, x, outputs):
        channels, height, width = x.shape
        for w, c in k.parallel(width, channels, vectors=True):
            total = k.variable(0.0, like=c)
            for h in k.loop(height - 1, -1, -1):
                total.value += x[c, h, w] * c / height
                outputs[0][c, h, w] = total.value

    declare(sums_down, lambda x: x.like(), ("FP32, FP32", layout))
    x = random((19, 4, 3))
    want = (x * np.arange(19, dtype=np.float32)[:, None, None] / 4)[:, ::-1].cumsum(1)[:, ::-1]
    assert_close(run(build(["c", "h", "w"]), x), want)
    assert_close(run(build([19, 4, 3]), x), want)


def test_blocks_of_channels_are_indexed_as_they_lie(build, run):
    def kernel(k, x, outputs):
        for block, h, w, c in k.parallel((x.shape[0] + 3) // 4, *x.shape[1:], 4, vectors=True):
            outputs[0][block, h, w, c] = x[block, h, w, c] + block * 4 + c

    declare(kernel, lambda x: x.like(), ("FP32, FP32", "CHW4"))
    x = random((6, 2, 3))
    assert_close(run(build(["c", 2, "w"]), x), x + np.arange(6, dtype=np.float32)[:, None, None])


@pytest.mark.parametrize("vectors", [False, True])
def test_a_bad_index_stops_the_run_and_not_the_process(build, run, vectors):
    def kernel(k, x, outputs):
        for i in k.parallel(x.shape[0], vectors=vectors):
            outputs[0][i + x[0]] = x[x[i]]

    declare(kernel)
    engine = build((np.int64, ["n"]))
    for x, culprit in [([0, 1 << 40, 1], 1 << 40), ([0, -1, 1], -1), ([1, 1, 1], 3)]:
        with pytest.raises(InputError, match=f"index {culprit} is outside an axis of size 3 .*the_node"):
            run(engine, np.array(x))
    assert run(engine, np.array([0, 2, 1])).tolist() == [0, 1, 2]


def running_total_in_python(k, x, y):
    total = 0.0
    for i in k.loop(x.shape[0]):
        y[i] = total = total + x[i]


def used_after_its_loop(k, x, y):
    for i in k.loop(x.shape[0]):
        last = x[i]
    y[0] = last


def leaves_a_loop(k, x, y):
    for i in k.loop(x.shape[0]):
        y[i] = 0
        break


def shares_a_variable(k, x, y):
    count = k.variable(0)
    for _ in k.parallel(x.shape[0]):
        count.value += 1


def writes_outside(k, x, y):
    y[0] = 0
    for i in k.parallel(x.shape[0]):
        y[i] += 1


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (running_total_in_python, "after the end of the loop round"),
        (used_after_its_loop, "after the end of the loop round"),
        (leaves_a_loop, "left by break"),
        (shares_a_variable, "all threads at once"),
        (writes_outside, "outside k.parallel"),
        (lambda k, x, y: None, "never writes output 0"),
        (lambda k, x, y: x.__setitem__(0, 1), "read-only"),
        (lambda k, x, y: x[0, 0], "takes 1 indices, not 2"),
        (lambda k, x, y: x[x[0]], "an index is an integer"),
        (lambda k, x, y: x[1:], "an index is an integer"),
        (lambda k, x, y: list(x), "cannot be iterated"),
        (lambda k, x, y: x + 1, "unsupported operand"),
        (lambda k, x, y: x.reshape(-1, 2), "cannot be reshaped"),
        (lambda k, x, y: max(x[0], 1), "k.maximum"),
        (lambda k, x, y: range(x.shape[0]), "k.loop in place of range"),
        (lambda k, x, y: math.exp(x[0]), "functions of k"),
        (lambda k, x, y: x[0] & 1, "takes integers"),
        (lambda k, x, y: x[0] + k.variable(0.0), r"say \.value"),
        (lambda k, x, y: k.variable(0.5, np.int32), "k.cast"),
        (lambda k, x, y: k.cast(x[0], np.int8) + 300, "300 does not fit int8"),
        (lambda k, x, y: k.scratch(k.cast(x[0], np.int64)), "from the shapes alone"),
        (lambda k, x, y: k.scratch(4)[4], "index 4 is outside"),
        (lambda k, x, y: list(k.loop(0, 9, x.shape[0])), "step is an int"),
        (lambda k, x, y: k.accumulator("mean"), "not a 'mean'"),
        (lambda k, x, y: [i for _ in k.loop(3) for i in k.parallel(3)], "comes once"),
        (lambda k, x, y: [i + j for i in k.vectors(99) for j in k.vectors(99)], "two loops"),
        (lambda k, x, y: [y.__setitem__(0, x[i]) for i in k.vectors(99)], "room for one number"),
        (lambda k, x, y: [k.when(x[i] > 0).__enter__() for i in k.vectors(99)], "k.select"),
    ],
)
def test_misuse_is_explained(build, body, message):
    declare(lambda k, x, outputs: body(k, x, outputs[0]) and None)
    with pytest.raises(PluginError, match=message) as caught:
        build(["n"])
    assert "the @aot_impl of 'test::op'" in str(caught.value)


def test_the_kernel_is_preferred_unless_a_node_says_otherwise(build):
    declare(softmax)
    trtp.impl("test::op")(lambda x, outputs: None)
    assert build([4]).steps[0].where == "native"
    assert build([4], attributes={"aot": 0}).steps[0].where == "host"
    declare(softmax, lambda x: x.aliased())
    with pytest.raises(PluginError, match="aliased output"):
        build([4])
