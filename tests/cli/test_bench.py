import math
import multiprocessing
import os
import re
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from cli.harness import WEIGHTS, fail, planish, save_copies, save_matmul, save_model, succeed
from onnx import TensorProto, helper

from planish import PlanishError
from planish.cli.made_inputs import make_feed
from planish.cli.timing import Timing, race, relative_error

AGAINST = ["--against", "onnxruntime", "--rounds", "1", "--threads", "1"]


def row(text, name):
    return [float(cell) for cell in re.search(rf"^{name} (.*)", text, re.MULTILINE)[1].split() if cell != "ms"]


def save_lookup(path, rows=2):
    nodes = [helper.make_node("Gather", ["table", "ids"], ["y"]), helper.make_node("Identity", ["pad_mask"], ["z"])]
    inputs = dict.fromkeys(["ids", "pad_mask"], (TensorProto.INT64, ["batch", "tokens"]))
    return save_model(path, nodes, inputs, ["y", "z"], {"table": WEIGHTS[:rows]})


def test_time_ratio_and_error_on_an_input_that_only_planish_would_widen():
    np.savez("ids.npz", ids=np.int32([[1, 0, 1]]), pad_mask=np.int32([[1, 1, 0]]))
    out = succeed("bench", save_lookup("lookup.onnx"), "-i", "ids.npz", *AGAINST)
    (ours, one), (theirs, ratio, error) = row(out, "planish"), row(out, "onnxruntime")
    assert "ids: int64[1, 3]" in out
    assert (one, error) == (1, 0) and ratio == pytest.approx(theirs / ours, rel=0.05, abs=0.01)
    assert not multiprocessing.active_children()


def test_an_engine_is_compared_with_the_model_that_is_given():
    succeed("build", "model.onnx", "-o", "engine")
    assert "--model" in fail("bench", "engine", *AGAINST)
    other = save_matmul("other.onnx", 2 * WEIGHTS)
    status, out, err = planish("bench", "engine", "--model", other, "--shapes", "x:5x4", *AGAINST)
    assert status == 0 and "x: float32[5, 4]" in out and row(out, "onnxruntime")[2] == 0.5
    assert err == "warning: planish and onnxruntime give different outputs.\n"


def test_alone():
    out = succeed("bench", "model.onnx", "--rounds", "1", "--samples", "in.npz")
    assert "x: float32[2, 4]" in out and len(row(out, "planish")) == 1


def test_rivals_that_cannot_run(monkeypatch):
    Path("text").write_text("Dear reader,")
    assert "onnxruntime failed: " in fail("bench", "model.onnx", "--model", "text", *AGAINST)
    assert "The choices are: onnxruntime" in fail("bench", "model.onnx", "--against", "onnxruntime,abacus")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install onnxruntime" in fail("bench", "model.onnx", *AGAINST)


def test_a_process_that_dies_is_reported():
    with pytest.raises(PlanishError, match="ran quitter ended with status 3"):
        race({"quitter": partial(os._exit, 3)}, [{}], rounds=1)


def test_made_inputs_that_do_not_fit_say_what_to_do():
    assert "--input" in fail("bench", save_lookup("lookup.onnx", rows=1))
    succeed("build", "model.onnx", "-o", "engine")
    assert "axis 1 must be 4" in fail("bench", "engine", "--shapes", "x:1x5")
    assert "3 axes" in fail("bench", "engine", "--shapes", "x:1x4x1")
    assert "['z']" in fail("bench", "engine", "--shapes", "z:1x4")
    assert "['m']" in fail("bench", "engine", "--dims", "m:1:2:3")


@pytest.mark.parametrize(
    ("built", "shapes", "dims", "shape"),
    [
        ([], {}, {}, (1, 128)),
        (["--dims", "batch:2:3:4"], {}, {}, (3, 128)),
        (["--dims", "batch:2:3:4"], {}, {"batch": (2, 4, 4)}, (4, 128)),
        ([], {"pad_mask": (5, 7)}, {"batch": (2, 4, 4)}, (5, 7)),
    ],
)
def test_made_ids_and_masks(built, shapes, dims, shape):
    succeed("build", save_lookup("lookup.onnx"), "-o", "engine", *built)
    feed = make_feed(Path("engine"), shapes, dims)
    assert feed["ids"].shape == shape and set(feed["ids"].flat) == {0, 1}
    np.testing.assert_array_equal(feed["pad_mask"], np.ones(shape, np.int64), strict=True)


@pytest.mark.parametrize(("declared", "shape"), [("nchw", (1, 3, 224, 224)), ("", ())])
def test_made_floats(declared, shape):
    succeed("build", save_copies("copy.onnx", ["y"], shape=list(declared)), "-o", "engine")
    x = make_feed(Path("engine"), {}, {})["x"]
    assert (x.shape, x.dtype) == (shape, np.float32) and x.min() > 0


@pytest.mark.parametrize(
    ("got", "want", "error"),
    [
        ([3, 5], [3, 4], 0.2),
        (np.uint8([3, 3]), np.uint8([3, 4]), 0.2),
        ([], [], 0),
        ([0], [0], 0),
        ([math.nan, -math.inf, 1], [math.nan, -math.inf, 2], 0.5),
        ([1], [0], math.inf),
        ([math.nan], [1], math.inf),
        ([1], [math.nan], math.inf),
        ([[1]], [1], math.inf),
    ],
)
def test_relative_error(got, want, error):
    assert relative_error(got, want) == error


def test_every_output_counts():
    truth = Timing([{"a": [1], "b": [2]}])
    assert Timing([{"a": [1], "b": [3]}]).error_from(truth) == 0.5
    assert Timing([{"a": [1]}]).error_from(truth) == math.inf
