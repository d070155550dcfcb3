"""Winograd's method gives what the direct one does, whatever lies beside a window."""

import numpy as np
import pytest
from engines import (
    HOST,
    SCHEDULES,
    assert_close,
    candidates_of,
    engine_of,
    feed_of,
    graph_of,
    random,
    tensor,
    trial_of,
    weights,
)

from planish.ir.dims import Symbol
from planish.ir.types import F32
from planish.ops import Conv, WindowAxis
from planish.ops.build import apply, reshape
from planish.ops.folding import constant
from planish.ops.interpreter import interpret

MARKERS = [np.nan, np.inf, -3.4028235e38, 1e20, -9999]


def convolution(channels, outputs, taps, dilations, before):
    def function(x):
        window = tuple(
            WindowAxis(t, 1, d, b, size + 2 * b - (t - 1) * d)
            for t, d, b, size in zip(taps, dilations, before, x.shape[2:])
        )
        y = Conv(window)(x, weights(outputs, channels, *taps))
        return apply("max", y + reshape(weights(outputs), (outputs, *[1] * len(taps))), 0)

    return function


def trials(graph, target=HOST, threads=3):
    """One for each number of points that the graph's convolution may have."""
    (node,) = (node for node in graph.nodes if isinstance(node.op, Conv))
    by_method = {each.method: each for each in reversed(candidates_of(node, target)) if "Winograd" in each.method}
    assert by_method
    return [trial_of(graph, node, candidate, target, threads).runner for candidate in by_method.values()]


def assert_each_pixel_close(got, want):
    """To a share of its own greatest channel. Nothing is asked of one that may overflow on the way."""
    peaks = np.abs(want).max(axis=1, keepdims=True)
    assert np.array_equal(np.isnan(got) & (peaks < 1e37), np.zeros(got.shape, bool))
    assert not np.isfinite(got[np.isnan(want)]).any()
    with np.errstate(invalid="ignore"):
        assert not ((np.abs(got - want) > 1e-4 * peaks) & (peaks < 1e37)).any()


def check_points(function, type, sizes, target=HOST):
    """On plain data, and with each marker in a few places."""
    graph, rng = graph_of(function, type), np.random.default_rng(0)
    for trial in trials(graph, target):
        for x in (feed_of(graph, chosen)["x0"] for chosen in sizes):
            assert_close(trial.run([x])[0], interpret(graph, {"x0": x})["y0"])
            for marker in MARKERS:
                marked = np.where(rng.random(x.shape) < 0.03 / x.shape[1], np.float32(marker), x)
                assert_each_pixel_close(trial.run([marked])[0], interpret(graph, {"x0": marked})["y0"])


@pytest.mark.parametrize(
    ("channels", "outputs", "taps", "dilations", "before", "shapes"),
    [
        (19, 21, (3, 3), (1, 1), (1, 1), [(1, 1, 1), (2, 7, 9), (0, 4, 4), (1, 33, 30)]),
        (16, 150, (3, 3), (2, 3), (0, 4), [(1, 5, 3), (3, 12, 13)]),
        (16, 16, (5, 2), (1, 1), (2, 0), [(1, 9, 9)]),
        (16, 16, (1, 3), (1, 1), (0, 1), [(2, 3, 17)]),
        (16, 16, (3, 1), (1, 1), (1, 1), [(2, 11, 4)]),
        (17, 16, (7,), (3,), (9,), [(1, 1), (2, 200)]),
        (16, 40, (11,), (1,), (0,), [(1, 11), (1, 77)]),
        (24, 16, (2,), (1,), (1,), [(1, 30)]),
        (16, 16, (3, 3, 3), (1, 1, 1), (1, 1, 1), [(1, 3, 4, 5)]),
    ],
)
def test_windows(channels, outputs, taps, dilations, before, shapes):
    names = "nabc"[: len(taps) + 1]
    sizes = [dict(zip(names, shape)) for shape in shapes]
    function = convolution(channels, outputs, taps, dilations, before)
    check_points(function, tensor("n", channels, *names[1:]), sizes)


@pytest.mark.parametrize(
    ("taps", "strides", "shapes"),
    [
        ((3, 3), (2, 2), [(1, 1, 2), (2, 13, 24)]),
        ((4, 3), (2, 1), [(1, 15, 6)]),
        ((5,), (2,), [(1, 3), (2, 61)]),
    ],
)
def test_windows_with_strides(taps, strides, shapes):
    def function(x):
        slides = (WindowAxis(t, s, 1, t // 2, (size + s - 1) // s) for t, s, size in zip(taps, strides, x.shape[2:]))
        return Conv(tuple(slides))(x, weights(21, 19, *taps))

    names = "nab"[: len(taps) + 1]
    sizes = [dict(zip(names, shape)) for shape in shapes]
    check_points(function, tensor("n", 19, *names[1:]), sizes)


@pytest.mark.parametrize("schedule", ["x86-64-v4", "x86-64"])
def test_other_widths_of_vector(schedule):
    check_points(convolution(20, 70, (3, 3), (1, 1), (1, 1)), tensor(1, 20, 19, 22), [{}], SCHEDULES[schedule])


def plain(filters, before=1):
    def function(x):
        slides = (WindowAxis(taps, 1, 1, before, size) for taps, size in zip(filters.shape[2:], x.shape[2:]))
        return Conv(tuple(slides))(x, constant(filters))

    return function


@pytest.mark.parametrize("taps", [3, 7, 11])
def test_a_causal_convolution_is_blind_to_its_future(taps):
    graph = graph_of(plain(random((16, 16, taps)), before=taps - 1), tensor(1, 16, 40))
    x = random((1, 16, 40))
    want = interpret(graph, {"x0": x})["y0"]
    for trial in trials(graph):
        for now in range(15, 30):
            for marker in np.nan, -9999:
                marked = x.copy()
                marked[0, 5, now] = marker
                assert_close(trial.run([marked])[0][..., :now], want[..., :now])


def test_a_marker_is_found_beside_a_channel_of_another_scale():
    scales = np.float32([1e4] + [1] * 15).reshape(-1, 1, 1)
    graph = graph_of(plain(random((16, 16, 3, 3)) / scales), tensor(1, 16, 12, 12))
    x = random((1, 16, 12, 12)) * scales
    x[0, 7, 5, 6] = -32768
    for trial in trials(graph):
        assert_each_pixel_close(trial.run([x])[0], interpret(graph, {"x0": x})["y0"])


@pytest.mark.parametrize("level", [0, 1e-30, 1e36])
def test_regions_that_are_empty_faint_or_huge(level):
    graph = graph_of(plain(random((16, 16, 3, 3)) / 100), tensor(1, 16, 20, 20))
    x = random((1, 16, 20, 20))
    x[..., 7:, 5:] *= np.float32(level)
    for trial in trials(graph):
        assert_each_pixel_close(trial.run([x])[0], interpret(graph, {"x0": x})["y0"])


def test_ordinary_data_does_not_take_the_direct_way():
    function, type = plain(random((16, 16, 3, 3))), tensor(1, 16, 17, 17)
    graph, x = graph_of(function, type), random((1, 16, 17, 17))
    *_, trial = trials(graph)
    (node,) = (node for node in graph.nodes if isinstance(node.op, Conv))
    direct = trial_of(graph, node, next(each for each in candidates_of(node) if not each.method)).runner
    assert (trial.run([x])[0] != direct.run([x])[0]).any(axis=1).all()


def test_no_result_depends_on_the_threads():
    graph = graph_of(convolution(16, 200, (3, 3), (1, 1), (1, 1)), tensor(1, 16, 21, 19))
    x = random((1, 16, 21, 19))
    x[0, 3, 10, 10] = -9999
    for alone, shared in zip(trials(graph, threads=1), trials(graph, threads=64)):
        np.testing.assert_array_equal(alone.run([x]), shared.run([x]))


def takes_winograd(filters, side):
    graph = graph_of(plain(filters), tensor(1, filters.shape[1], "h", "h"))
    (node,) = (node for node in graph.nodes if isinstance(node.op, Conv))
    return "Winograd" in candidates_of(node, sizes={Symbol("h"): side})[0].method


def test_the_rule_goes_by_the_usual_size():
    filters = random((256, 256, 3, 3))
    assert takes_winograd(filters, 64) and not takes_winograd(filters, 3)


def test_few_channels_a_masked_window_and_wild_weights_stay_direct():
    filters = random((64, 64, 3, 3))
    assert takes_winograd(filters, 64)
    for other in filters[:, :3], filters * np.tri(3, dtype=F32), filters * np.float32(1e30), filters * np.nan:
        assert not takes_winograd(other, 64)


def test_an_engine_that_is_not_tuned_uses_it():
    assert "winograd" in [step.name for step in engine_of(plain(random((32, 32, 3, 3))), tensor(1, 32, 40, 40)).steps]
