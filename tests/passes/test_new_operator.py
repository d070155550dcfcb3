"""An operator that no pass has heard of takes part in all of them, by what it says of itself."""

from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import pytest
from engines import HOST, assert_close, feed_of, finished, graph_of, tensor, weights
from passes.padding.harness import UNEVEN, WIDTH, assert_packed, by_token, check, dense, embed, products_with_weights

from planish.backends.cpu.device import CpuDevice
from planish.backends.cpu.kernels.reductions import lines
from planish.backends.cpu.kernels.registry import candidates_for, working_dtype
from planish.codegen import Build
from planish.ir.axes import AxisMap
from planish.ir.dims import Symbol
from planish.ir.graph import Op
from planish.ir.types import F16, F32
from planish.lowering.candidates import AsExpression, AsView, Candidate, Choice
from planish.lowering.layouts import channels_last_values
from planish.ops import Conv, WindowAxis
from planish.ops.build import matmul, reshape, sliced, transpose
from planish.ops.elementwise import widened
from planish.ops.interpreter import interpret
from planish.options import BuildOptions
from planish.passes.halves import widen_halves
from planish.passes.slice_hoisting import hoist_slices
from planish.tuning import trials
from planish.tuning.problems import problem_of


@dataclass(frozen=True)
class DecayingSum(Op, wire_name="DecayingSum of a test"):
    """y[i] = decay * y[i - 1] + x[i]"""

    axis: int
    decay: float = 0.5

    arithmetic = "rounds"

    def axis_map(self, node):
        return AxisMap.aligned(node, mixed=[self.axis])

    def operations(self, node):
        return 2 * node.output.type.size

    def infer(self, x):
        return x

    def reference(self, x):
        y = np.moveaxis(widened(x), self.axis, 0).copy()
        for i in range(1, len(y)):
            y[i] += self.decay * y[i - 1]
        return np.moveaxis(y, 0, self.axis).astype(x.dtype)


@dataclass(frozen=True)
class DecayingSumKernel:
    op: DecayingSum

    def emit(self, k, result, x):
        for line in lines(k, x, result, [self.op.axis], in_order=True):
            total = k.variable(0, working_dtype(x.dtype), line.width)
            for point in line.points():
                total.value = total.value * self.op.decay + line.read(point)
                point.write(line.result, total.value)


@candidates_for(DecayingSum)
def _candidates(op, node, setting):
    dtype = node.output.dtype
    for tactic, need in enumerate([AsExpression(dtype), AsView(dtype, op.axis)]):
        yield Candidate(Choice(DecayingSumKernel(op), (need,), working_dtype(dtype)), tactic, is_promising=True)


def only_sum(graph):
    (node,) = (node for node in graph.nodes if isinstance(node.op, DecayingSum))
    return node


def by_head(x):
    heads = transpose(reshape(x, (*x.shape[:2], 2, 4)), (2, 0, 1, 3))
    merged = DecayingSum(1)(reshape(heads, (2 * x.shape[0] * x.shape[1], 4)))
    return reshape(transpose(reshape(merged, heads.shape), (1, 2, 0, 3)), x.shape)


@pytest.mark.parametrize("function", [DecayingSum(2), by_head], ids=["plain", "by head"])
def test_its_padding_is_removed(function):
    result = assert_packed(lambda mask, ids: dense(function(dense(embed(ids))), seed=2), compiled=True)
    assert result.ignores_padding
    assert [symbol.origin for symbol in only_sum(result.graph).output.type.size.symbols] == ["data"]


def test_along_the_tokens_it_stays_padded_and_is_named():
    result = check(lambda mask, ids: dense(DecayingSum(1)(dense(embed(ids))), seed=2), masks=[UNEVEN])
    assert "(DecayingSum) works along the tokens" in result.notes[0] and not result.ignores_padding
    assert products_with_weights(result.graph) == (1, 1)


def test_padding_has_a_say_even_if_it_only_sums_the_mask():
    result = check(lambda mask, ids: dense(embed(ids)) * DecayingSum(1)(by_token(mask)), masks=[UNEVEN])
    assert result.packed and not result.ignores_padding


@pytest.mark.parametrize(("axis", "shape"), [(0, (2, WIDTH)), (1, (5, WIDTH))], ids=["across", "along"])
def test_a_slice_is_hoisted_through_it_unless_it_cuts_the_sum(axis, shape):
    before = graph_of(lambda x: sliced(DecayingSum(1)(matmul(x, weights(3, WIDTH))), axis, 3, 2), tensor(5, 3))
    after, feed = hoist_slices(before), feed_of(before, {})
    assert only_sum(after).inputs[0].shape == shape
    assert_close(interpret(after, feed)["y0"], interpret(before, feed)["y0"])


def test_it_passes_a_layout_on():
    graph = graph_of(lambda x: DecayingSum(2)(Conv((WindowAxis(1, 1, 1, 0, 5),))(x, weights(4, 4, 1))), tensor(1, 4, 5))
    assert only_sum(graph).output in channels_last_values(graph)


def test_its_halves_are_widened():
    graph = widen_halves(graph_of(lambda x: DecayingSum(0)(x * x) / x, tensor(4, dtype=F16)), ())
    assert only_sum(graph).output.dtype == F32
    assert interpret(graph, {"x0": np.full(4, 512, F16)})["y0"].tolist() == [512, 768, 896, 960]


def test_it_is_cut_down_and_tuned(tmp_path):
    graph, sizes = graph_of(DecayingSum(0), tensor(64, "n")), {Symbol("n"): 1 << 20}
    problem = problem_of(only_sum(graph), sizes, 10**9)
    assert (problem.node.output.shape, problem.scale) == ((64, 1 << 15), 32)
    build = Build(
        graph, CpuDevice(HOST, 1), BuildOptions(tune="quick"), usual_sizes=sizes, timing_cache=tmp_path / "timings"
    )
    with patch.object(trials, "race", lambda rivals, seconds: [2.0, 1.0]):
        engine = finished(build)
    assert [step.tactic for step in engine.steps if step.name != "loop"] == [1]
    feed = feed_of(graph, {"n": 19})
    assert_close(engine.run(feed)["y0"], interpret(graph, feed)["y0"])
