"""The forms of --input and -o, and trtexec's flags."""

import io
import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from cli.harness import WEIGHTS, X, fail, succeed
from frontends.harness import parse

from planish import load
from planish.cli.arrays import read_feed
from planish.cli.building import Building

TEXT = json.dumps({"x": X.astype(int).tolist()})


@pytest.fixture
def pair(folder):
    onnx.save(
        parse("int64[batch, tokens] ids, int64[batch, tokens] mask, float[?] gain", "y = Mul(ids, mask)"), "pair.onnx"
    )
    return Path("pair.onnx")


def test_each_form_gives_the_same_feed(monkeypatch):
    np.save("x.npy", X)
    np.save("a=b.npy", np.asfortranarray(X.astype(">f4")))
    Path("in.json").write_text(TEXT)
    Path("windows.json").write_text(TEXT, "utf-16")
    Path("bare.json").write_text(str(X.tolist()), "utf-8-sig")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TEXT.encode())))
    succeed("build", "model.onnx", "-o", "engine", "--samples", "x.npy", "--tune", "off")
    for source in ["x.npy", "x=x.npy", "a=b.npy", "in.json", "windows.json", "bare.json", "x=bare.json", TEXT, "-"]:
        succeed("run", "engine", "-i", source, "-o", "y.npy")
        np.testing.assert_array_equal(np.load("y.npy")["y"], X @ WEIGHTS, strict=True)


def test_later_sources_add_and_override(pair):
    feed = read_feed(
        ['{"ids": [[1]], "mask": [[1]]}', "mask=[[0.0]]", "gain=[0.5, -0.0, 1e30, 9007199254740993.0]"], pair
    )
    assert repr(feed) == repr({"ids": [[1]], "mask": [[0]], "gain": [0.5, -0.0, 1e30, 2**53 + 1]})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("[[1]]", "NAME=FILE.npy"),
        ("ids=in.npz", "holds arrays by name"),
        ('{"ids": [[1]], "ids": [[2]]}', "'ids' twice"),
        ('{"ids": [[1,]]}', "line 1 column"),
        ("[" * 100_000, "cannot read"),
        ('{"ids": [[1.5]], "mask": [[1]], "gain": []}', "'ids'"),
        ('{"ids": [[1], [1, 2]], "mask": [[1]], "gain": []}', "row [0] has 1, but row [1] has 2"),
        ('{"ids": [[1]], "mask": [[1]], "gain": [null]}', "one has null"),
        ('{"ids": [[1, "n/a"]]}', 'has 1 and "n/a"'),
        ('{"ids": [[1]], "mask": [[1]], "gain": ["1,5"]}', "'gain' holds text, such as '1,5'"),
        ('{"ids": [[1]], "mask": [[1]], "gain": [1e39]}', "1e+39, which is outside float32"),
        ('{"gain": [1e999]}', "'1e999' is too large"),
        ("empty", "it is empty"),
        ('{"ids": [[1]]}\n{"ids": [[2]]}', "JSON Lines"),
        ("table", "CSV"),
        ("lr=0.1/typo.json", "cannot read 'lr=0.1/typo.json'"),
    ],
    ids=range(16),
)
def test_a_doubtful_input_is_refused(pair, source, message):
    Path("empty").write_text("\n", "utf-8-sig")
    Path("table").write_text("1,2\n3,4\n")
    assert message in fail("run", pair, "-i", source, "-o", "out.npz")


def test_json_holds_sequences_strings_and_absent_optionals():
    inputs = "seq(float[?]) s, string[1] t, optional(float[1]) o"
    onnx.save(parse(inputs, "a = Identity(s)  b = Identity(t)  c = Identity(o)", "a, b, c"), "m.onnx")
    succeed("run", "m.onnx", "-i", '{"s": [[1], [2, 3]], "t": ["größe"], "o": null}', "-o", "out.json")
    assert json.loads(Path("out.json").read_text()) == {"a": [[1], [2, 3]], "b": ["größe"], "c": None}


def profile(least, usual, most):
    return Building(min_shapes=[least], opt_shapes=[usual], max_shapes=[most])


def test_trtexecs_ranges_keep_the_models_names(pair):
    options = profile(*(f"ids:{n}x8,mask:{n}x8,gain:{n + 1}" for n in (1, 2, 4))).options(pair)
    assert options == {
        "shapes": {"ids": ("batch", 8), "mask": ("batch", 8), "gain": ("gain_0",)},
        "dims": {"batch": (1, 2, 4), "gain_0": (2, 3, 5)},
    }
    assert Building(opt_shapes=["gain:3"]).options(pair) == {"shapes": {"gain": (3,)}}


def test_trtexecs_command_line_builds():
    succeed("build", "model.onnx", "-o", "e", "--minShapes=x:1x4", "--optShapes=x:1x4", "--maxShapes=x:1x4", "--fp16")
    assert load("e").inputs[0].shape == (1, 4)
    succeed("build", "model.onnx", "-o", "e", "--minShapes", "x:3x4", "--optShapes", "x:4x4", "--maxShapes", "x:8x4")
    assert "built for 3..8" in fail("run", "e", "-i", "in.npz", "-o", "out.npz")
    assert "built already" in fail("bench", "e", "--optShapes", "x:4x4")


@pytest.mark.parametrize(
    ("flags", "precision"), [("fp16", "f16"), ("bf16", "bf16"), ("int8", "int8"), ("int8 fp16", "int8")]
)
def test_trtexecs_precisions(flags, precision):
    assert Building(**dict.fromkeys(flags.split(), True)).options(Path("model.onnx")) == {"precision": precision}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--minShapes x:1x4 --optShapes x:2x4", "give all of"),
        ("--minShapes x:3x4 --optShapes x:2x4 --maxShapes x:4x4", "min <= opt <= max"),
        ("--minShapes x:1 --optShapes x:2x4 --maxShapes x:4x4", "min <= opt <= max"),
        ("--minShapes z:1x4 --optShapes x:2x4 --maxShapes x:4x4", "'z' is missing"),
        ("--optShapes z:1x4", "['z']"),
        ("--optShapes x:nx4", "must be numbers"),
        ("--fp16 --bf16", "exclude each other"),
        ("--int8 --precision f32", "exclude each other"),
    ],
)
def test_contradictions_are_named(flags, message):
    assert message in fail("build", "model.onnx", "-o", "engine", *flags.split())
