import numpy as np
import pytest
from engines import check, engine_of, random, step_names, tensor, weights

from planish.ir.types import BF16, F16, F64, I8, I32, I64, U64
from planish.ops import Conv, Pool, WindowAxis
from planish.ops.build import apply, matmul, sliced, transpose

ROWS = [{"m": m} for m in (0, 1, 2, 5, 6, 7, 13, 49, 300)]


@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (3, 7), (37, 65), (64, 128), (2100, 70), (20, 40), (20, 104)])
def test_matmul_by_weights_with_an_epilogue(depth, columns, target):
    def function(x, residual):
        return apply("max", matmul(x, weights(depth, columns)) + weights(columns), 0) + residual

    engine = check(function, tensor("m", depth), tensor("m", columns), sizes=ROWS, target=target)
    assert step_names(engine) == ["matvec" if columns == 1 else "matmul"]


@pytest.mark.parametrize("flipped", [False, True])
def test_matmul_of_two_inputs(flipped, target):
    def function(a, b):
        return matmul(a, transpose(b, (0, 2, 1)) if flipped else b)

    shapes = [(1, 1, 1, 1), (2, 7, 9, 17), (3, 20, 33, 64), (2, 3, 0, 5), (0, 3, 4, 5), (1, 70, 130, 67)]
    right = tensor("b", "n", "k") if flipped else tensor("b", "k", "n")
    check(function, tensor("b", "m", "k"), right, sizes=[dict(zip("bmkn", s)) for s in shapes], target=target)


def test_batch_axes_broadcast():
    sizes = [{"a": 2, "b": 2}, {"a": 1, "b": 3}, {"a": 3, "b": 1}]
    check(matmul, tensor("a", 4, 1, 5, 6), tensor("b", 1, 3, 6, 7), sizes=sizes)
    check(lambda x: matmul(x, weights(3, 1, 6, 20)), tensor("m", 1, 2, 5, 6), sizes=ROWS[:4])


def test_strided_operands():
    def function(a, b):
        return matmul(sliced(transpose(a, (1, 0, 2)), 1, 6, 4, -2), sliced(b, 1, 1, 19, 2))

    check(function, tensor(7, "m", 9), tensor(9, 40), sizes=ROWS[:5])


@pytest.mark.parametrize("dtype", [F16, BF16, F64, I8, I32, I64, U64], ids=str)
def test_matmul_in_other_types(dtype):
    def function(a, b):
        return [matmul(a, weights(11, 21, dtype=dtype)), matmul(a, b)]

    check(function, tensor("m", 11, dtype=dtype), tensor(11, 19, dtype=dtype), sizes=[{"m": 9}])


def test_a_nan_stays_in_its_row():
    x = random((13, 40))
    x[4, 7] = np.nan
    y = engine_of(lambda x: matmul(x, weights(40, 50)), tensor("m", 40)).run({"x0": x})["y0"]
    assert np.isnan(y).any(axis=1).tolist() == [row == 4 for row in range(13)]


def window_for(x, taps, stride=1, dilation=1, before=0, after=0):
    reach = (taps - 1) * dilation + 1
    return tuple(
        WindowAxis(taps, stride, dilation, before, (n + before + after - reach) // stride + 1) for n in x.shape[2:]
    )


PICTURES = [dict(zip("nhw", s)) for s in [(1, 7, 7), (2, 9, 23), (0, 8, 8), (1, 40, 37)]]
WINDOWS = [(1,), (1, 2), (3, 1, 1, 1, 1), (3, 2, 1, 0, 1), (3, 1, 2, 2, 2), (5, 3, 1, 4, 6), (2, 2, 1, -1, 0)]


@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize(("channels", "outputs", "groups"), [(3, 20, 1), (18, 33, 3), (19, 19, 19), (20, 20, 5)])
def test_convolution_windows(window, channels, outputs, groups):
    def function(x):
        kernel = weights(outputs, channels // groups, window[0], window[0])
        return Conv(window_for(x, *window), groups)(x, kernel) + weights(outputs, 1, 1)

    check(function, tensor("n", channels, "h", "w"), sizes=PICTURES)


@pytest.mark.parametrize(
    ("channels", "outputs", "groups"), [(16, 70, 1), (4, 8, 4), (32, 32, 32), (24, 24, 3), (6, 6, 3), (1, 1, 1)]
)
@pytest.mark.parametrize("constant", [True, False])
def test_convolution_schedules(channels, outputs, groups, constant, target):
    shape = outputs, channels // groups, 3, 3

    def function(x, kernel):
        return Conv(window_for(x, 3, 1, 1, 1, 1), groups)(x, weights(*shape) if constant else kernel)

    check(function, tensor("n", channels, "h", "w"), tensor(*shape), sizes=PICTURES, target=target)


@pytest.mark.parametrize(("channels", "window"), [(64, (1, 1, 1, 0, 0)), (37, (3, 2, 2, 2, 1))], ids=str)
def test_a_convolution_with_one_output(channels, window, target):
    def function(x):
        kernel = weights(1, channels, window[0], window[0])
        return apply("tanh", Conv(window_for(x, *window))(x, kernel) + 1)

    assert "thin" in step_names(check(function, tensor("n", channels, "h", "w"), sizes=PICTURES, target=target))


def test_few_outputs_from_weights_that_are_an_input(target):
    def function(x, kernel):
        return Conv(window_for(x, 9, 1, 1, 4, 4))(x, kernel)

    engine = check(function, tensor("n", 48, "w"), tensor(2, 48, 9), sizes=PICTURES, target=target)
    assert ("thin" in step_names(engine)) == (target.vector_bytes > 16)


@pytest.mark.parametrize(("down", "across"), [((3, 2, 2), (2, 1, 1)), ((1, 1, 1), (7, 3, 1)), ((9, 1, 1), (1, 1, 1))])
def test_a_depthwise_window_slides_over_an_image_that_outgrows_the_cache(down, across):
    def function(x):
        window = window_for(x, *down, 2, 1)[0], window_for(x, *across, 4, 5)[1]
        return Conv(window, 40)(x, weights(40, 1, down[0], across[0]))

    check(function, tensor(1, 40, "h", "w"), sizes=[{"h": 6, "w": 1}, {"h": 71, "w": 101}])


def test_a_nan_stays_in_its_group():
    x = random((1, 16, 3, 3))
    x[0, 5] = np.nan
    check(lambda x: Conv(window_for(x, 3, 1, 1, 1, 1), 4)(x, weights(16, 4, 3, 3)), tensor(*x.shape), feeds=[[x]])


def test_a_convolution_of_nothing_but_padding():
    def function(x):
        return Conv(window_for(x, 3, 1, 1, 2, 2))(x, weights(20, 3, 3, 3)) + 1

    check(function, tensor("n", 3, "h", "w"), sizes=[*PICTURES, {"n": 9, "h": 0, "w": 5}])


@pytest.mark.parametrize("spatial", [("w",), (5, "h", "w")], ids=len)
@pytest.mark.parametrize("groups", [1, 6])
def test_convolution_in_one_and_three_axes(spatial, groups):
    def function(x):
        return Conv(window_for(x, 3, 2, 1, 1, 1), groups)(x, weights(6, 6 // groups, *[3] * len(spatial)))

    check(function, tensor("n", 6, *spatial), sizes=PICTURES[:3])


@pytest.mark.parametrize("window", [(3, 2, 1, 1, 1), (2, 1, 3, 0, 2), (9, 2, 1, 4, 4)], ids=str)
def test_pooling(window, target):
    def function(x):
        return [Pool(combiner, window_for(x, *window))(x) for combiner in ("max", "add")]

    check(function, tensor("n", 21, "h", "w"), sizes=PICTURES, target=target)


def test_max_pooling_keeps_nan_and_integers():
    x = random((1, 9, 6, 20))
    x[0, 3, 2, 11] = np.nan
    check(lambda x: Pool("max", window_for(x, 3, 1, 1, 1, 1))(x), tensor(*x.shape), feeds=[[x]])
    check(lambda x: Pool("max", window_for(x, 3, 1, 1, 1, 1))(x), tensor(*x.shape, dtype=I8))
