import numpy as np
import pytest
from engines import build
from passes.harness import B, S, T, assert_stays, nodes_of, optimized, tensor, weights

from planish.frontends.shared.resampling import AxisResize, Resampler
from planish.ir.types import F32
from planish.ops import Conv, WindowAxis
from planish.ops.build import apply, as_value, concat, gather, iota


def resized(x, mode, *sizes):
    resizes = [
        AxisResize(axis, x.shape[axis], size, as_value(size, F32), as_value(x.shape[axis], F32))
        for axis, size in enumerate(sizes, 2)
    ]
    return Resampler(mode, "half_pixel", "floor")(x, resizes)


def conv(x, taps=1, stride=1, groups=1):
    window = tuple(WindowAxis(taps, stride, 1, taps // 2, (size + stride - 1) // stride) for size in x.shape[2:])
    return Conv(window, groups)(x, weights(4, x.shape[1] // groups, *[taps] * len(window)))


def convolved_shapes(graph):
    return {node.inputs[0].shape for node in nodes_of(graph, Conv)}


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_the_channels_are_mixed_while_the_picture_is_small(mode):
    graph = optimized(lambda x: conv(resized(x, mode, 2 * T, 3 * S)), tensor(B, 16, T, S))
    assert convolved_shapes(graph) == {(B, 16, T, S)}


def test_each_piece_of_a_concat_meets_its_own_weights():
    def neck(coarser, before, coarse, after):
        return conv(concat([before, resized(coarse, "linear", 4 * T), after, resized(coarser, "nearest", 4 * T)], 1))

    graph = optimized(neck, tensor(B, 17, T), tensor(B, 3, 4 * T), tensor(B, 16, 2 * T), tensor(B, 2, 4 * T))
    assert convolved_shapes(graph) == {(B, 16, 2 * T), (B, 17, T), (B, 5, 4 * T)}


def test_a_no_data_pixel_does_not_reach_where_its_weight_is_zero():
    def function(x):
        resize = AxisResize(2, 4, 8, as_value(8, F32), as_value(4, F32))
        return conv(Resampler("linear", "asymmetric", "floor")(x, [resize]))

    x = np.ones((1, 16, 4), F32)
    x[..., 2] = np.finfo(F32).min
    graph = optimized(function, tensor(1, 16, 4))
    assert convolved_shapes(graph) == {(1, 16, 4)}
    assert np.abs(build(graph).run(dict.fromkeys(graph.input_names, x))[graph.output_names[0]][..., 2]).max() < 100


def doubled(x):
    return gather(x, 2, apply("div", iota(2 * T), 2), clamps=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: conv(doubled(x), taps=3),
        lambda x, y: conv(doubled(x), stride=2),
        lambda x, y: conv(doubled(x), groups=2),
        lambda x, y: conv(doubled(x) + 1),
        lambda x, y: conv(doubled(x) * weights(16, 1)),
        lambda x, y: conv(doubled(x) * doubled(x)),
        lambda x, y: conv(doubled(x) + doubled(y)),
        lambda x, y: conv(apply("abs", doubled(x))),
        lambda x, y: conv(gather(x, 1, apply("div", iota(32), 2), clamps=True)),
        lambda x, y: conv(gather(x, 2, iota(T // 2) * 2, clamps=True)),
    ],
)
def test_what_does_not_commute_or_does_not_grow_stays(function):
    assert_stays(function, tensor(B, 16, T), tensor(B, 16, T))
