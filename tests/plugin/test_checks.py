"""What the tuner's check of a plugin's tactics is made on."""

import time

import numpy as np
import pytest
from onnx import helper

import planish
import planish.plugin as trtp


@pytest.fixture(autouse=True)
def _clip_with_a_fast_tactic_that_is_right_only_for_small_numbers():
    @trtp.register("test::op")
    def describe(x: trtp.TensorDesc) -> trtp.TensorDesc:
        return x.like()

    @trtp.autotune("test::op")
    def offer(x, outputs):
        return [trtp.AutoTuneCombination(tactics=[1, 2])]

    @trtp.impl("test::op")
    def compute(x, outputs, tactic):
        time.sleep(0.01 * (tactic == 1))
        np.asarray(outputs[0])[...] = np.minimum(x, 10 if tactic == 1 else np.inf)


def test_a_verdict_from_other_data_does_not_count_and_a_rebuild_remembers(build, run, tmp_path):
    large, options = np.full(4, 50, np.float32), {"tune": "quick", "timing_cache": tmp_path / "timings"}
    assert build([4], **options).steps[0].tactic == 2
    with pytest.warns(UserWarning, match="tactic 2 .* differs"):
        build([4], samples=[{"x0": large}], **options).save(tmp_path / "engine")
    for rebuild in (False, True):
        assert run(planish.load(tmp_path / "engine", rebuild=rebuild), large).tolist() == [10] * 4


def test_each_of_several_equal_nodes_is_checked(model_of, run):
    nodes = [helper.make_node("op", [f"x{i}"], [f"y{i}"], domain="test") for i in range(2)]
    feed = {"x0": np.ones(4, np.float32), "x1": np.full(4, 50, np.float32)}
    with pytest.warns(UserWarning, match="tactic 2 .* differs"):
        engine = planish.compile(model_of(nodes, {"x0": [4], "x1": [4]}, ["y0", "y1"]), samples=[feed])
    assert engine.run(feed)["y1"].tolist() == [10] * 4


def test_a_tactic_that_goes_wrong_without_an_edit_is_dropped(build, run, tmp_path):
    @trtp.impl("test::op")
    def compute(x, outputs, tactic):
        time.sleep(0.01 * (tactic == 1))
        np.asarray(outputs[0])[...] = np.asarray(x) * (1 if tactic == 1 else float((tmp_path / "gain").read_text()))

    options = {"tune": "default", "timing_cache": tmp_path / "timings"}
    (tmp_path / "gain").write_text("1")
    assert build([4], **options).steps[0].tactic == 2
    (tmp_path / "gain").write_text("2")
    with pytest.warns(UserWarning, match="tactic 2 .* differs"):
        assert run(build([4], **options), np.ones(4, np.float32)).tolist() == [1] * 4
