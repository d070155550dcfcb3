import numpy as np
import pytest
from engines import check, step_names, tensor, weights
from generated.guards import Guards

from planish.ir import dims
from planish.ops import Conv, Pool, WindowAxis
from planish.ops.build import apply

SIZES = [{"n": n, "h": h, "w": w} for n, h, w in [(2, 4, 37), (1, 3, 700), (1, 1, 1), (1, 2, 0), (0, 2, 5)]]
# Taps, stride, dilation, and the padding before and after.
SLIDES = [(9, 1, 1, 4, 4), (3, 2, 2, -1, 5), (2, 11, 1, 300, 0)]


def window_over(x, taps, stride, dilation, before, after):
    outputs = dims.maximum(x.shape[3] + before + after - (taps - 1) * dilation - 1 + stride, 0) // stride
    return WindowAxis(3, 1, 2, 2, x.shape[2]), WindowAxis(taps, stride, dilation, before, outputs)


@pytest.mark.parametrize(("combiner", "channels", "slide"), list(zip(["max", "add", "max"], [1, 2, 1], SLIDES)))
def test_pools(combiner, channels, slide, target):
    def model(x):
        return apply("neg", Pool(combiner, window_over(x, *slide))(x))

    with Guards().everywhere():
        engine = check(model, tensor("n", channels, "h", "w"), sizes=SIZES, target=target)
    assert ("rows" in step_names(engine)) == (4 * channels <= target.lanes(np.dtype(np.float32)))


@pytest.mark.parametrize(("channels", "slide"), list(zip([(1, 1, 1), (2, 2, 1), (2, 2, 2)], SLIDES)))
def test_convolutions(channels, slide):
    inputs, outputs, groups = channels

    def model(x):
        return Conv(window_over(x, *slide), groups)(apply("abs", x), weights(outputs, inputs // groups, 3, slide[0]))

    with Guards().everywhere():
        check(model, tensor("n", inputs, "h", "w"), sizes=SIZES)


def test_a_nan_reaches_only_the_windows_that_hold_it():
    x = np.arange(5.0 * 150).reshape(1, 1, 5, 150)
    x[0, 0, 0, 3] = x[0, 0, 4, 80] = np.nan
    check(lambda x: Pool("max", window_over(x, *SLIDES[0]))(x), tensor(*x.shape), feeds=[[x]])
