import numpy as np
import pytest
from engines import (
    SCHEDULES,
    assert_close,
    candidates_of,
    check_variants,
    feed_of,
    graph_of,
    tensor,
    trial_of,
    weights,
)

from planish.backends.cpu.kernels.dot_instructions import Dot
from planish.backends.cpu.kernels.gemm import blockings_for
from planish.backends.cpu.targets import TARGETS
from planish.ir.types import F32, I8, I32, U8
from planish.ops import Attention, Conv, MatMul, WindowAxis
from planish.ops.build import apply, iota, matmul
from planish.ops.folding import constant
from planish.ops.interpreter import interpret


def test_every_plan_of_a_matmul_gives_the_same_bits():
    def function(x, residual):
        return apply("max", matmul(x, weights(1700, 381)), 0) + residual

    offered, types = set(), (tensor("m", 1700), tensor("m", 381))
    for target in SCHEDULES["x86-64-v3"], SCHEDULES["x86-64-v4"]:
        outputs = check_variants(function, *types, sizes=[{"m": 1}, {"m": 215}], target=target)
        offered |= {variant.tactic for variant in outputs}
        first, *others = (np.concatenate(results) for results in outputs.values())
        assert all(np.array_equal(first, other) for other in others)
    assert offered == set(range(11))


@pytest.mark.parametrize(
    ("target", "tactic", "depth", "columns", "rows", "width"),
    [
        ("x86-64-v4", 0, 768, 768, 8, 48),
        ("x86-64-v4", 0, 768, 256, 8, 32),  # 48 would leave too much of the last tile empty
        ("x86-64-v4", 10, 3072, 768, 8, 32),  # a panel would fill half of the cache
        ("x86-64-v4", 0, 3072, 768, 8, 48),  # but a part of it does not
        ("x86-64-v4", 0, 768, 16, 8, 16),
        ("x86-64-v4", 9, 768, 768, 6, 64),
        ("x86-64-v4-bf16", 0, 3072, 768, 8, 48),
        ("x86-64-v4-bf16", 0, 768, 256, 6, 64),
        ("x86-64-v3", 0, 3072, 768, 6, 16),
    ],
)
def test_a_tile_suits_its_cache_and_its_columns(target, tactic, depth, columns, rows, width):
    blocking = blockings_for(TARGETS[target], Dot.plain(F32), depth, 1, columns, prepacked=True)[tactic]
    tile = blocking.tile(TARGETS[target], Dot.plain(F32), depth, columns, prepacked=True)
    assert (tile.rows, tile.width) == (rows, width)


def test_bytes_with_their_depth_in_parts():
    def function(x):
        return MatMul(I32)(x, weights(3300, 40, dtype=I8))

    assert check_variants(function, tensor(20, 3300, dtype=U8), wanted=lambda v: v.tactic in (0, 3, 6, 7, 8))


@pytest.mark.parametrize("channels", [8, 20])
@pytest.mark.parametrize("schedule", [SCHEDULES["x86-64-v4"], SCHEDULES["x86-64"]])
def test_every_variant_of_a_convolution_gives_the_same_bits(schedule, channels):
    def function(x):
        return Conv((WindowAxis(3, 1, 1, 1, 41), WindowAxis(3, 1, 1, 1, 38)))(x, weights(48, channels, 3, 3))

    outputs = check_variants(function, tensor(2, channels, 41, 38), target=schedule)
    assert {variant.layouts[0] for variant in outputs} == {"HWC", "LINEAR"} or channels > 8
    assert {variant.tactic > 100 for variant in outputs} == {channels > 8}
    first, *others = outputs.values()
    assert len(others) >= 3 and all(np.array_equal(first, other) for other in others)


def test_every_plan_of_attention_gives_the_same_bits_where_a_masked_value_is_nan():
    def function(q, k, v):
        return Attention(0.25)(q, k, v, constant(0, F32), iota(100) <= iota(100, 1))

    graph = graph_of(function, *[tensor(2, 100, 1, 16)] * 3)
    feed = feed_of(graph, {})
    feed["x2"][0, 70, 0, 3] = np.nan
    (node,) = (node for node in graph.nodes if isinstance(node.op, Attention))
    first, *others = (trial_of(graph, node, candidate).run(feed)["y0"] for candidate in candidates_of(node))
    assert_close(first, interpret(graph, feed)["y0"])
    assert others and all(np.array_equal(first, other, equal_nan=True) for other in others)
