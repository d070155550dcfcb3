import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from frontends.harness import parse

import planish


def floats(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def assert_same_runs(source, *feeds):
    ours, theirs = planish.InferenceSession(source), onnxruntime.InferenceSession(source)
    for feed in feeds:
        for got, want in zip(ours.run(None, feed), theirs.run(None, feed), strict=True):
            np.testing.assert_allclose(got, want, 1e-5, 1e-6, strict=True)


@pytest.fixture
def builds(monkeypatch):
    """The options of each build so far."""
    seen, compile = [], planish.compile
    monkeypatch.setattr("planish.compiler.compile", lambda model, **o: seen.append(o) or compile(model, **o))
    return seen


def test_code_for_onnxruntime_runs_unchanged(tmp_path, builds):
    inputs = "float[batch, ?, 3] x, int64 k, float[3] gain, seq(float[2]) list"
    outputs = "float[batch, tokens, ?] y, int64 z, seq(float[2]) same"
    model = parse(inputs, "y = Mul(x, gain) z = Neg(k) same = Identity(list)", outputs, 21, "float[3] gain = {1, 2, 3}")
    model.producer_name, model.doc_string, model.model_version = "maker", "What it does.", 7
    onnx.helper.set_model_props(model, {"labels": "a,b"})
    onnx.save(model, tmp_path / "model.onnx")

    def script(ort):
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_verbosity_level = 1, 0
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = ort.InferenceSession(
            tmp_path / "model.onnx", sess_options=options, providers=["CPUExecutionProvider"]
        )
        feed = {"x": floats(2, 4, 3), "k": np.array(5), "list": [floats(2)]}
        ports = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
        fields = "producer_name graph_name domain description graph_description version custom_metadata_map"
        return (
            [[(port.name, port.type, port.shape) for port in group] for group in ports],
            [getattr(session.get_modelmeta(), name) for name in fields.split()],
            [array.tolist() for array in session.run(["z", "y"], input_feed=feed, run_options=None)],
            session.get_providers(),
        )

    assert script(planish) == script(onnxruntime)
    assert [options["threads"] for options in builds] == [1]


def test_dimensions_of_one_name_are_untied_once_they_differ(builds):
    model = parse("float[b, n] x, float[b, n] past", "y = Concat <axis = 1> (past, x)")
    feeds = [{"x": floats(2, 3), "past": floats(2, length)} for length in (3, 5, 0, 3)]
    assert_same_runs(model.SerializeToString(), *feeds)
    assert [options["shapes"]["x"] for options in builds] == [["b", "n"], ["b", "x[1]"]]


def test_dimensions_of_one_name_that_can_never_be_equal():
    model = parse(
        "float[n, 1] x, float[n, 1] z",
        "longer = Concat <axis = 0> (x, one) y = Concat <axis = 1> (longer, z)",
        constants="float[1, 1] one = {1}",
    )
    assert_same_runs(model.SerializeToString(), {"x": floats(2, 1), "z": floats(3, 1)})


def test_a_feed_replaces_an_initializer_beside_external_data(tmp_path):
    model = parse("float[n] x, float[1] gain", "a = Mul(x, gain) y = Add(a, bias)", constants="float[1] gain = {2}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(floats(300), "bias"))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    x = floats(300)
    assert_same_runs(tmp_path / "model.onnx", {"x": x}, {"x": x, "gain": floats(1)}, {"x": x})


def test_ranks_and_axes_may_come_with_the_feed(builds):
    model = parse("float[] x, int64[1] back", "axes = Neg(back) y = ReduceSum <keepdims = 0> (x, axes)")
    cases = [((2, 3), 1), ((4, 5), 1), ((2, 3), 2), ((2, 3, 4), 2)]
    assert_same_runs(model.SerializeToString(), *({"x": floats(*shape), "back": np.array([n])} for shape, n in cases))
    assert len(builds) == 3


def test_mistakes_are_named(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(parse("float[n] a, float[n] b", "y = Add(a, b)"), path)
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = planish.InferenceSession(path, providers=[("CUDAExecutionProvider", {})])
    feed = {"a": floats(2), "b": floats(2)}
    for names, given, message in [
        (["z"], feed, "no output 'z'"),
        (None, {"a": floats(2)}, "'b' is missing"),
        (None, feed | {"c": floats(2)}, "no input 'c'"),
        (None, feed | {"b": floats(3)}, "do not broadcast"),
    ]:
        with pytest.raises(planish.InputError, match=message):
            session.run(names, given)


@pytest.mark.parametrize("small_bytes", [0, 1 << 20])
def test_a_session_outlives_its_files_and_their_links(tmp_path, monkeypatch, small_bytes):
    monkeypatch.setattr("planish.frontends.sources._SMALL_BYTES", small_bytes)
    model = parse("float[n] a, float[n] b, float gain", "y = Sum(a, b, gain, bias)", constants="float gain = {0}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([100]), "bias"))
    path, data = tmp_path / "model.onnx", tmp_path / "weights"
    onnx.save(model, path, save_as_external_data=True, location=data.name, size_threshold=0)
    data.symlink_to(data.rename(tmp_path / "blob"))
    session = planish.InferenceSession(path)
    onnx.save(parse("float[n] a, float[n] b", "y = Mean(a, b)"), path)
    data.write_bytes(b"")
    data.unlink()
    assert session.run(None, {"a": [1], "b": [2, 3], "gain": 10})[0].tolist() == [113, 114]


def test_a_model_in_a_file_in_memory_reaches_no_disk(monkeypatch):
    monkeypatch.setattr("planish.frontends.sources._SMALL_BYTES", 0)
    monkeypatch.setattr("tempfile.TemporaryFile", pytest.fail)
    with open(os.memfd_create("model"), "wb", buffering=0) as file:
        file.write(parse("float[n] a, float[n] b", "y = Add(a, b)").SerializeToString())
        session = planish.InferenceSession(f"/proc/self/fd/{file.fileno()}")
    assert session.run(None, {"a": [1], "b": [2, 3]})[0].tolist() == [3, 4]


def test_the_backend_runs_models_and_nodes():
    model, x = parse("float[n] x", "y = Neg(x) z = Abs(x)", "y, z"), floats(3)
    prepared = planish.backend.prepare(model)
    for inputs in (x, [x], {"x": x}):
        assert prepared.run(inputs)[0].tolist() == (-x).tolist()
    assert planish.backend.run_model(model, [x])["z"].tolist() == abs(x).tolist()
    node = onnx.helper.make_node("Unsqueeze", ["x", "where"], ["y"])
    assert planish.backend.run_node(node, [x, np.array([0, 2])]).y.shape == (1, 3, 1)
    assert planish.backend.supports_device("CPU") and not planish.backend.supports_device("CUDA:0")
    with pytest.raises(planish.InputError, match="2 values"):
        prepared.run([x, x])


def test_the_doors_load_on_first_use():
    script = "import sys, planish; assert 'onnx' not in sys.modules; planish.backend.prepare; from planish import *"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
    assert not hasattr(planish, "Variants")


def test_mistaken_calls_say_what_is_expected():
    model, x = parse("float[2] x", "out = Relu(x)", "out").SerializeToString(), floats(2)
    with pytest.raises(planish.PlanishError, match="providers="):
        planish.InferenceSession(model, ["CPUExecutionProvider"])
    session = planish.InferenceSession(model)
    for names, feed in [("out", {"x": x}), ({"x": x}, None)]:
        with pytest.raises(planish.InputError, match="a list of names or None"):
            session.run(names, feed)
    with pytest.raises(planish.InputError, match=r"feed has \['X'\], and the inputs are \['x'\]"):
        session.run(None, {"X": x})
    with pytest.raises(planish.PlanishError, match="no entry 'key'"):
        session.get_session_options().get_session_config_entry("key")


def test_providers_may_be_set_later():
    session = planish.InferenceSession(parse("float[2] x", "y = Relu(x)").SerializeToString())
    with pytest.warns(UserWarning, match=r"\['CUDAExecutionProvider'\]"):
        session.set_providers("CUDAExecutionProvider")
    assert session.get_provider_options() == {"CPUExecutionProvider": {}}
