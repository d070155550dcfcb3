import ctypes

import numpy as np
import pytest
from engines import HOST, SCHEDULES, check_variants, engine_of, feed_of, graph_of, tensor, weights

from planish.backends.cpu import CpuDevice
from planish.backends.cpu.kernels.contraction import PLANS
from planish.backends.cpu.kernels.dots import Dot
from planish.backends.cpu.kernels.winograd import SCHEMES
from planish.backends.cpu.targets import TARGETS
from planish.ir.types import F32, I8, I32, U8
from planish.ir.variants import Variant
from planish.ops import Conv, MatMul, Slide
from planish.ops.build import apply, matmul, reshape
from planish.ops.folding import constant
from planish.workshop import Workshop


def test_every_plan_of_a_matmul_gives_the_same_bits():
    def function(x, residual):
        return apply("max", matmul(x, weights(1700, 381)), 0) + residual

    offered, types = set(), (tensor("m", 1700), tensor("m", 381))
    for target in SCHEDULES["x86-64-v3"], SCHEDULES["x86-64-v4"]:
        outputs = check_variants(function, *types, sizes=[{"m": 1}, {"m": 215}], target=target)
        offered |= {variant.tactic for variant in outputs}
        first, *others = (np.concatenate(results) for results in outputs.values())
        assert all(np.array_equal(first, other) for other in others)
    assert offered == set(PLANS)


@pytest.mark.parametrize(
    ("target", "tactic", "depth", "columns", "rows", "width"),
    [
        ("x86-64-v4", 0, 768, 768, 8, 48),
        ("x86-64-v4", 0, 768, 256, 8, 32),  # 48 would leave too much of the last tile empty
        ("x86-64-v4", 0, 3072, 768, 8, 32),  # a panel would fill half of the cache
        ("x86-64-v4", 3, 3072, 768, 8, 48),  # but a part of it does not
        ("x86-64-v4", 0, 768, 16, 8, 16),
        ("x86-64-v4", 9, 768, 768, 6, 64),
        ("x86-64-v4-bf16", 0, 3072, 768, 6, 64),
        ("x86-64-v3", 0, 3072, 768, 6, 16),
    ],
)
def test_a_slow_cache_gets_narrow_tiles(target, tactic, depth, columns, rows, width):
    tile = PLANS[tactic].tile(TARGETS[target], Dot.plain(F32), depth, columns, packed=True)
    assert (tile.rows, tile.width) == (rows, width)


def test_bytes_with_their_depth_in_parts():
    def function(x):
        return MatMul(I32)(x, weights(3300, 40, dtype=I8))

    assert check_variants(function, tensor(20, 3300, dtype=U8), wanted=lambda v: PLANS[v.tactic].depth_bytes)


def convolution(channels, outputs, taps, dilations, before):
    def function(x):
        window = tuple(
            Slide(t, 1, d, b, size + 2 * b - (t - 1) * d) for t, d, b, size in zip(taps, dilations, before, x.shape[2:])
        )
        y = Conv(window)(x, weights(outputs, channels, *taps))
        return apply("max", y + reshape(weights(outputs), (outputs, *[1] * len(taps))), 0)

    return function


def is_usual_winograd(variant):
    return variant.tactic in SCHEMES and SCHEMES[variant.tactic].strips == 4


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
def test_winograd(channels, outputs, taps, dilations, before, shapes):
    names = "nabc"[: len(taps) + 1]
    sizes = [dict(zip(names, shape)) for shape in shapes]
    function = convolution(channels, outputs, taps, dilations, before)
    assert check_variants(function, tensor("n", channels, *names[1:]), sizes=sizes, wanted=is_usual_winograd)


@pytest.mark.parametrize(
    ("taps", "strides", "shapes"),
    [
        ((3, 3), (2, 2), [(1, 1, 2), (2, 13, 24)]),
        ((4, 3), (2, 1), [(1, 15, 6)]),
        ((5,), (2,), [(1, 3), (2, 61)]),
    ],
)
def test_winograd_with_strides(taps, strides, shapes):
    def function(x):
        slides = (Slide(t, s, 1, t // 2, (size + s - 1) // s) for t, s, size in zip(taps, strides, x.shape[2:]))
        return Conv(tuple(slides))(x, weights(21, 19, *taps))

    names = "nab"[: len(taps) + 1]
    sizes = [dict(zip(names, shape)) for shape in shapes]
    assert check_variants(function, tensor("n", 19, *names[1:]), sizes=sizes, wanted=is_usual_winograd)


@pytest.mark.parametrize("schedule", [SCHEDULES["x86-64-v4"], SCHEDULES["x86-64"]])
def test_every_variant_of_a_convolution(schedule):
    function = convolution(20, 48, (3, 3), (1, 1), (1, 1))
    outputs = check_variants(function, tensor(2, 20, 41, 38), target=schedule)
    assert {variant.layouts[0] for variant in outputs} == {"HWC", "LINEAR"}
    assert len({variant.tactic for variant in outputs} & set(SCHEMES)) == 8


def test_no_result_depends_on_the_threads():
    graph = graph_of(convolution(16, 200, (3, 3), (1, 1), (1, 1)), tensor(1, 16, 21, 19))
    (node,) = (node for node in graph.nodes if isinstance(node.op, Conv))
    arrays = list(feed_of(graph, {}).values())
    for tactic in (0, 106):
        chosen = {node: Variant((F32,) * 3, ("HWC", "LINEAR", "HWC"), tactic)}
        alone, shared = (Workshop(CpuDevice(HOST, n), {}).start(graph, chosen).run(arrays)[0] for n in (1, 64))
        np.testing.assert_array_equal(alone, shared)


def test_a_filter_of_few_channels_stays_exact():
    outputs = check_variants(convolution(3, 16, (3, 3), (1, 1), (1, 1)), tensor(1, 3, 9, 9))
    assert {variant.tactic for variant in outputs}.isdisjoint(SCHEMES)


def test_products_flush_denormals_only_where_that_is_harmless_and_leave_the_flags_alone():
    denormal = np.full((1, 1), 1e-40, np.float32)
    identity = np.eye(1, 2, dtype=np.float32)
    plain = engine_of(lambda x: matmul(x, constant(identity)), tensor(1, 1), threads=1)
    assert plain.run({"x0": denormal})["y0"][0, 0] == 0
    assert ctypes.c_float(1e-40).value > 0 and (denormal * 2).item() > 0
    logarithm = engine_of(lambda x: apply("log", matmul(x, constant(identity))), tensor(1, 1), threads=1)
    assert logarithm.run({"x0": denormal})["y0"][0, 0] == pytest.approx(np.log(1e-40), 1e-4)
