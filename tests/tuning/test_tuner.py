"""The tuner's decisions, on a bench whose clock the test sets."""

import dataclasses
import sqlite3
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from engines import HOST, assert_close, feed_of, finished, graph_of, tensor, weights

from planish.backends.cpu.device import CpuDevice
from planish.codegen import Build, Trial
from planish.ir.dims import Symbol
from planish.ir.types import F32, I64, U8
from planish.ops import Attention, BlockMatMul, Conv, WindowAxis
from planish.ops.build import cast, dims_of, matmul, reduce, sliced
from planish.ops.folding import constant
from planish.ops.interpreter import interpret
from planish.options import BuildOptions
from planish.tuning import trials, tuner
from planish.tuning.cache import TimingCache
from planish.tuning.problems import problem_of
from planish.tuning.tuner import Tuner

ROWS = {Symbol("m"): 200}
# Paired products have other numbers for their tactics.
PLAIN = dataclasses.replace(HOST, has_adders=False)


class Bench:
    """Runs the real kernels, but each tactic takes as long as `seconds` says, and may be spoilt."""

    def __init__(self, seconds, wrong=(), failing=()):
        self.table, self.wrong, self.failing, self.timed = seconds, wrong, failing, []

    def start(self, build):
        trial = Trial(build)
        ((node, variant),) = build.tuning.variants.items()
        if variant.tactic in self.failing:
            raise RuntimeError("no room")

        def run(arrays):
            (y,) = trial.runner.run(arrays)
            y.flat[7] += 10.0 * (variant.tactic in self.wrong)
            return [y]

        def seconds(arrays, conversions):
            self.timed.append(node.output.shape)
            seconds = self.table.get(variant.tactic, 1.0)
            return seconds() if callable(seconds) else seconds

        return SimpleNamespace(runner=SimpleNamespace(run=run), seconds=seconds)


def two_layers():
    return graph_of(lambda x: matmul(matmul(x, weights(512, 512)), weights(512, 512, seed=2)), tensor("m", 512))


def tactics(bench, path, graph=None, scope="here", feeds=()):
    build = Build(graph or two_layers(), CpuDevice(PLAIN, 1), BuildOptions(tune="quick"), ROWS, feeds=feeds)
    with patch.object(trials, "Trial", bench.start):
        return [variant.tactic for variant in Tuner(build, TimingCache(path, scope)).choose().variants.values()]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "timings"


def test_the_fastest_wins_and_equal_layers_are_timed_once(path):
    bench = Bench({1: 0.9})
    assert tactics(bench, path) == [1, 1]
    assert set(bench.timed) == {(200, 512)}


def test_a_challenger_must_win_by_more_than_the_noise(path):
    rng = np.random.default_rng(0)
    assert tactics(Bench({1: 0.995}), path) == [0, 0]
    assert tactics(Bench({1: lambda: 0.98 * np.exp(rng.normal() / 4)}), path, scope="noisy") == [0, 0]


@pytest.mark.parametrize(("fault", "message"), [("wrong", "differs from the first candidate"), ("failing", "no room")])
def test_a_bad_candidate_is_dropped_with_a_warning_that_the_cache_repeats(path, fault, message):
    for bench in (Bench({1: 0.1}, **{fault: [1]}), Bench({})):
        with pytest.warns(UserWarning, match=f"tactic 1 .* is dropped.*{message}"):
            assert tactics(bench, path) == [0, 0]


def test_a_warm_cache_times_nothing_unless_the_machine_differs(path):
    assert tactics(Bench({1: 0.5}), path) == [1, 1]
    assert tactics(again := Bench({}), path) == [1, 1] and not again.timed
    assert tactics(elsewhere := Bench({}), path, scope="there") == [0, 0] and elsewhere.timed


def uneven_layers():
    return graph_of(lambda x: matmul(matmul(x, weights(512, 1024)), weights(1024, 256)), tensor("m", 512))


def test_a_build_that_ran_out_of_time_is_repeated_and_not_continued(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(tuner.EFFORTS, "quick", dataclasses.replace(tuner.EFFORTS["quick"], seconds_in_all=0))
        assert tactics(Bench({1: 0.5}), path, uneven_layers()) == [0, 0]
    assert tactics(again := Bench({1: 0.5}), path, uneven_layers()) == [0, 0] and not again.timed


def test_an_interrupt_keeps_what_was_measured(path):
    def until_the_second_layer():
        if first.timed[-1] == (200, 256):
            raise KeyboardInterrupt
        return 0.5

    with pytest.raises(KeyboardInterrupt):
        tactics(first := Bench({1: until_the_second_layer}), path, uneven_layers())
    assert tactics(second := Bench({1: 0.5}), path, uneven_layers()) == [1, 1]
    assert set(second.timed) == {(200, 256)}


def test_sizes_that_depend_on_data_come_from_a_sample(path):
    def function(x, flags):
        (count,) = dims_of(reduce("add", cast(flags, I64), [0]), 0)
        return matmul(sliced(x, 0, 0, count), weights(512, 512))

    graph = graph_of(function, tensor("m", 512), tensor("m", dtype=bool))
    feed = {"x0": np.zeros((300, 512), np.float32), "x1": np.arange(300) < 234}
    tactics(bench := Bench({}), path, graph, feeds=[feed])
    assert set(bench.timed) == {(234, 512)}


def test_foreign_and_damaged_caches_are_misses_and_are_left_alone(path, tmp_path):
    with sqlite3.connect(path) as database:
        database.execute("CREATE TABLE customers (name)")
    (text := tmp_path / "notes").write_text("my notes " * 100)
    for other in (path, text, tmp_path, text / "below"):
        before = other.read_bytes() if other.is_file() else None
        cache = TimingCache(other, "here")
        assert cache.get("a") is None and cache.put("a", [1.0]) == cache.get("a") == [1.0]
        assert before == (other.read_bytes() if other.is_file() else None)


def test_a_changed_row_is_a_miss_and_our_own_damaged_file_is_replaced(tmp_path, monkeypatch):
    TimingCache(None, "here", folder=tmp_path).put("a", [1.0])
    with sqlite3.connect(file := tmp_path / "timings.sqlite") as database:
        database.execute("UPDATE timings SET verdict = '[2.0]'")
    assert TimingCache(None, "here", folder=tmp_path).get("a") is None
    file.write_bytes(b"rubbish" * 1000)
    TimingCache(None, "here", folder=tmp_path).put("a", [3.0])
    assert TimingCache(None, "here", folder=tmp_path).get("a") == [3.0]


def test_concurrent_builds_share_a_cache(path):
    with ThreadPoolExecutor(8) as builds:
        list(builds.map(lambda n: TimingCache(path, "here").put(str(n), [n]), range(40)))
    assert [TimingCache(path, "here").get(str(n)) for n in range(40)] == [[n] for n in range(40)]


def test_a_really_tuned_engine_is_right_and_the_same_file_with_a_warm_cache(path, tmp_path, capsys):
    def function(x):
        return Conv(tuple(WindowAxis(3, 1, 1, 1, size) for size in x.shape[2:]))(x, weights(16, 16, 3, 3))

    graph, sizes = graph_of(function, tensor(1, 16, "h", 24)), {Symbol("h"): 20}
    with warnings.catch_warnings(action="error"), pytest.MonkeyPatch.context() as patch:
        patch.setitem(tuner.EFFORTS, "full", dataclasses.replace(tuner.EFFORTS["full"], seconds_per_variant=0))
        for name in "ab":
            engine = finished(Build(graph, CpuDevice(PLAIN, 2), BuildOptions(tune="full"), sizes, (), path))
            engine.save(tmp_path / name)
            assert ("Tuning 1 of 1" in capsys.readouterr().err) == (name == "a")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    feed = feed_of(graph, {"h": 37})
    assert_close(engine.run(feed)["y0"], interpret(graph, feed)["y0"])


def in_blocks(x, columns):
    def table(rows, dtype):
        return constant(np.broadcast_to(dtype.type(1), (rows, columns)))

    depth = x.shape[-1]
    return BlockMatMul(4, 32)(x, table(depth // 2, U8), table(depth // 32, F32), table(depth // 32, U8))


@pytest.mark.parametrize(
    ("function", "types"),
    [
        (lambda x: in_blocks(x, 1024), [tensor(8, 512, 1024)]),
        (lambda x: in_blocks(x, 11008), [tensor(1, 4096)]),
        (lambda x: Attention(1.0)(x, x, x, constant(0, x.dtype), constant(True)), [tensor(1, 16384, 8, 8)]),
        (matmul, [tensor(64, 12, 512, 64), tensor(64, 1, 64, 512)]),
        (lambda x: matmul(x, constant(np.broadcast_to(np.float32(1), (768, 250_000)))), [tensor(1, 768)]),
        (
            lambda x: Conv((WindowAxis(3, 1, 1, 1, 4), WindowAxis(3, 1, 1, 1, 10**6)))(x, weights(32, 32, 3, 3)),
            [tensor(3, 32, 4, 10**6)],
        ),
    ],
)
def test_huge_nodes_are_cut_down(function, types):
    node = graph_of(function, *types).nodes[-1]
    problem = problem_of(node, {}, 10**9)
    assert problem.operations <= 10**9 and problem.elements < 10**7
    assert problem.operations * problem.scale == pytest.approx(node.operations)


def test_a_convolution_that_is_mostly_padding_is_tried_whole():
    graph = graph_of(lambda x: Conv((WindowAxis(3, 1, 512, 1024, 1124),))(x, weights(64, 64, 3)), tensor(1, 64, 100))
    assert problem_of(graph.nodes[-1], {}, 10**7).scale == 1
    assert problem_of(graph.nodes[-1], {}, 10**6) is None
