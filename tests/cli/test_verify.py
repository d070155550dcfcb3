"""Faults are put into kernels and passes, and must be found."""

import json
import shlex
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from cli.harness import WEIGHTS, fail, planish, save_copies, save_matmul, succeed
from frontends.harness import parse
from onnx import numpy_helper
from tiny_encoder import PACKABLE, encoder

from planish.backends.cpu import elementwise
from planish.ops.plugins import PLUGINS
from planish.passes import horizontal_fusion, ragged_ports, scales

CHAIN = """
    [first] a = MatMul(x, w)  [shift] b = Add(a, x)  [rectify] c = Relu(b)
    [shape] s = Shape(x)  [again] d = Reshape(c, s)  [second] e = MatMul(d, v)  [squash] f = Tanh(e)
    [third] g = MatMul(f, u)  [join] h = Add(g, c)  [share] y = Softmax(h)  [aside] z = Neg(b)"""
PLUGIN = """
import numpy as np
import planish.plugin as trtp

@trtp.register("local::Twice")
def describe(x: trtp.TensorDesc) -> trtp.TensorDesc:
    return x.like()

@trtp.impl("local::Twice")
def compute(x, outputs):
    np.asarray(outputs[0])[...] = 2 * np.asarray(x)
"""


def save(body, outputs="y", inputs="float[n, 4] x", **saving):
    model, random = parse(inputs, body, outputs), np.random.default_rng(0)
    for name, shape in {"w": (4, 4), "v": (4, 4), "u": (4, 4), "gain": (4,)}.items():
        model.graph.initializer.append(numpy_helper.from_array(random.normal(0, 0.5, shape).astype(np.float32), name))
    onnx.save(model, "m.onnx", **saving)
    return "m.onnx"


def mismatch(*arguments):
    status, out, err = planish("verify", *arguments, "--json")
    assert (status, err) == (3, "")
    return json.loads(out)


def check_reproduction(report, nodes):
    """It is valid ONNX, and its own command blames the same node."""
    case = report["reproduction"]
    assert case["nodes"] == nodes
    onnx.checker.check_model(case["model"])
    assert mismatch(*shlex.split(case["command"])[2:])["divergence"]["nodes"] == report["divergence"]["nodes"]


@pytest.fixture
def wrong_tanh(monkeypatch):
    right = elementwise._APPROXIMATED["tanh", np.dtype("f")]
    monkeypatch.setenv("PLANISH_CACHE", "off")  # which may hold the right engine
    monkeypatch.setitem(elementwise._APPROXIMATED, ("tanh", np.dtype("f")), lambda x: right(x) * 1.05)


@pytest.mark.parametrize("against", ["reference", "onnxruntime"])
def test_a_right_engine_matches(against):
    assert "Match in 2 outputs" in succeed("verify", save(CHAIN, "y, z"), "--against", against, "--tune", "off")


@pytest.mark.parametrize("against", ["reference", "onnxruntime"])
def test_a_wrong_kernel_is_named_and_cut_out(against, wrong_tanh):
    model = save(CHAIN, "y, z", save_as_external_data=True, size_threshold=0)
    report = mismatch(model, "--against", against, "--tune", "off", "-o", "small.onnx")
    assert [(each["name"], each["match"]) for each in report["outputs"]] == [("y", False), ("z", True)]
    found = report["divergence"]
    assert (found["nodes"], found["operator"], found["error"]) == (["squash"], "Tanh", pytest.approx(0.05, rel=1e-3))
    check_reproduction(report, ["squash"])


def test_a_fault_that_exposing_values_would_hide(monkeypatch):
    """The scale is folded into the weights only while nothing else reads the product."""
    right = scales.constant
    monkeypatch.setattr(scales, "constant", lambda array: right(array * 2))
    body = "[before] a = Relu(x)  [product] b = MatMul(a, w)  [scale] c = Mul(b, gain)  [after] y = Sigmoid(c)"
    succeed("verify", save(body, "y, a, b, c"), "--tune", "off")
    report = mismatch(save(body), "--tune", "off", "-o", "small.onnx")
    assert report["divergence"]["nodes"] == ["scale"]
    check_reproduction(report, ["product", "scale"])


def test_a_fault_that_needs_another_output(monkeypatch):
    right = horizontal_fusion.sliced
    monkeypatch.setattr(horizontal_fusion, "sliced", lambda x, axis, start, size: right(x, axis, 0, size))
    body = """[a] a = Relu(x)  [left] l = MatMul(a, w)  [right] r = MatMul(a, v)  [y] y = Transpose(l)
        [turn] b = Transpose(r)  [end] z = Neg(b)  [far] t = Abs(x)"""
    report = mismatch(save(body, "y, z, t"), "--tune", "off", "-o", "small.onnx")
    assert report["divergence"]["nodes"] == ["turn"]
    check_reproduction(report, ["left", "right", "y", "turn"])


def test_a_lowered_precision_has_its_own_tolerance():
    options = [save("[a] a = Abs(x)  [product] b = MatMul(a, w)  y = Neg(b)"), "--bf16", "--tune", "off"]
    assert "tolerance 0.05" in succeed("verify", *options)
    report = mismatch(*options, "--tolerance", 1e-6, "-o", "small.onnx")
    assert "--precision bf16" in report["reproduction"]["command"]
    check_reproduction(report, ["product"])


def test_an_engine_alone_is_searched_in_its_own_graph(wrong_tanh):
    succeed("build", save(CHAIN), "-o", "engine", "--tune", "off")
    status, out, _ = planish("verify", "engine")
    assert status == 3 and "engine's own graph" in out and "The first node that diverges is 'squash' (tanh)" in out
    assert "--model" in fail("verify", "engine", "-o", "small.onnx")
    assert "--model" in fail("verify", "engine", "--against", "onnxruntime")


def test_an_engine_of_another_model_blames_no_node():
    succeed("build", "model.onnx", "-o", "engine", "--tune", "off")
    succeed("verify", "engine", "--model", "model.onnx", "--shapes", "x:3x4")
    report = mismatch("engine", "--model", save_matmul("other.onnx", 2 * WEIGHTS))
    assert report["divergence"] is None and "another model" in report["note"]
    renamed = save_copies("renamed.onnx", ["y"], input="z")
    assert "inputs are ['x'], but those of 'renamed.onnx' are ['z']" in fail("verify", "engine", "--model", renamed)


def test_every_sample_counts(monkeypatch):
    monkeypatch.setitem(elementwise._DIRECT, "abs", lambda x: x)
    samples = ["--samples", '{"x": [[1, 2, 3, 4]]}', "--samples", '{"x": [[1, -2, 3, 4]]}']
    (output,) = mismatch(save("y = Abs(x)"), *samples)["outputs"]
    assert output["feed"] == 1 and "element [0, 1] is -2, not 2" in output["detail"]


def test_padding_does_not_count_but_real_tokens_do(request):
    onnx.save(encoder("[product] p = MatMul(mixed, weights)  [squash] hidden = Tanh(p)"), "text.onnx")
    options = ["text.onnx", "--ragged", "mask", "--against", "onnxruntime", "--tune", "off", "--dims", "t:1:6:9"]
    succeed("verify", *options)
    request.getfixturevalue("wrong_tanh")
    assert mismatch(*options)["divergence"]["nodes"] == ["squash"]


def test_a_fault_in_removing_the_padding(monkeypatch):
    right = ragged_ports.sliced
    monkeypatch.setattr(ragged_ports, "sliced", lambda x, *rest: right(x * 2 if x.rank == 3 else x, *rest))
    onnx.save(encoder(PACKABLE), "text.onnx")
    report = mismatch("text.onnx", "--ragged", "mask", "--tune", "off", "--dims", "t:1:6:9", "-o", "small.onnx")
    assert "--ragged mask" in report["reproduction"]["command"]
    mismatch(*shlex.split(report["reproduction"]["command"])[2:])


@pytest.mark.parametrize("against", ["reference", "onnxruntime"])
def test_sequences_integers_nan_and_empty_outputs_match(against):
    body = "s = SplitToSequence(x)  i = ArgMax(x)  l = Log(x)  never = Less(x, x)  e = NonZero(never)"
    out = succeed("verify", save(body, "s, i, l, e"), "--against", against, "-i", "[[1, 0, -1, 2]]", "--tune", "off")
    assert "Match in 4 outputs" in out and "int64[2, 0]" in out


def test_a_sequence_stays_with_its_maker(wrong_tanh):
    body = """[a] a = Neg(x)  [split] s = SplitToSequence(a)  zero = Constant<value_int = 0>()
        [map] t = SequenceMap<body = each (float[1, 4] p) => (float[1, 4] q) { q = Tanh(p) }>(s)
        y = SequenceAt(t, zero)"""
    report = mismatch(save(body), "--tune", "off", "-o", "small.onnx")
    assert report["divergence"]["nodes"] == ["map"] and report["reproduction"]["nodes"] == ["split", "map"]


def test_a_pytorch_program(request):
    torch = pytest.importorskip("torch")

    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.ones(()))

        def forward(self, x):
            self.count += 1
            return {"y": torch.tanh(x * self.count).sum(1), "size": 3}

    torch.export.save(torch.export.export(Counting(), (torch.ones(2, 4),)), "m.pt2")
    succeed("verify", "m.pt2", "--against", "torch", "--tune", "off", "--threads", torch.get_num_threads())
    request.getfixturevalue("wrong_tanh")
    assert mismatch("m.pt2", "--tune", "off")["divergence"]["operator"] == "tanh"


def test_a_plugin_is_compared_with_its_python_function():
    Path("twice.py").write_text(PLUGIN)
    with mock.patch.dict(PLUGINS):
        succeed("verify", save("a = Neg(x)  y = local.Twice(a)"), "--plugin", "twice.py", "--tune", "off")


def test_what_cannot_be_compared_is_an_error():
    assert "random numbers" in fail("verify", save("[noise] y = RandomNormalLike(x)"))
    assert "The choices are" in fail("verify", "model.onnx", "--against", "abacus")
    assert "--tolerance" in fail("verify", "model.onnx", "--tolerance", "nan")
    assert "would destroy" in fail("verify", "model.onnx", "-i", "in.npz", "-o", "in.onnx")
    assert "would destroy" in fail("verify", "model.onnx", "-o", "model.onnx")
    assert not Path("in.onnx").exists()
