"""`precision=`, `tolerance=` and `keep_f32=`, as users meet them."""

import math

import numpy as np
import onnx
import pytest
from engines import graph_of, tensor
from onnx import numpy_helper
from tiny_encoder import PACKABLE, encoder

import planish
from planish.codegen import Trial
from planish.numerics import relative_error
from planish.ops import Elementwise, Softmax
from planish.precision.search import hazards_of
from planish.system.processor import this_processor
from planish.tuning.tuner import Tuner

WIDTH = 256


def model_of(body, outputs="y", inputs="", **weights):
    header = '<ir_version: 10, opset_import: ["" : 21]>'
    model = onnx.parser.parse_model(f"{header} case (float[n, {WIDTH}] x {inputs}) => ({outputs}) {{ {body} }}")
    rng = np.random.default_rng(0)
    for name, scale in weights.items():
        array = rng.normal(size=(WIDTH, WIDTH)) * scale / math.sqrt(WIDTH)
        model.graph.initializer.append(numpy_helper.from_array(array.astype(np.float32), name))
    return model


# Whatever the quiet layer gets wrong hardly shows.
BODY = '["block/loud"] a = MatMul(x, u)  t = Tanh(a)  ["block/quiet"] b = MatMul(t, v)  y = Add(t, b)'
TWO_LAYERS = model_of(BODY, u=1, v=0.01)


def feeds(count, seed=0, **further):
    rng = np.random.default_rng(seed)
    return [{"x": rng.normal(size=(40, WIDTH)).astype(np.float32), **further} for _ in range(count)]


def compiled(model=TWO_LAYERS, **options):
    return planish.compile(model, tune="off", **options)


def types_of(engine):
    return [step.dtype.name for step in engine.steps if step.name == "matmul"]


@pytest.fixture(scope="module")
def error_on():
    exact = compiled()
    return lambda engine, given: max(relative_error(engine.run(x)["y"], exact.run(x)["y"]) for x in given)


@pytest.mark.parametrize(("precision", "name"), [("bf16", "bfloat16"), ("f16", "float16"), ("int8", "int8")])
def test_the_error_is_measured_and_saved(precision, name, error_on, tmp_path):
    engine = compiled(precision=precision, samples=feeds(2), tolerance=0.05)
    assert types_of(engine) == [name] * 2
    assert engine.accuracy == {"y": pytest.approx(error_on(engine, feeds(2)), rel=0.01)}
    engine.save(tmp_path / "engine")
    rebuilt = planish.load(tmp_path / "engine", rebuild=True)
    assert (rebuilt.accuracy, types_of(rebuilt)) == (engine.accuracy, types_of(engine))


def test_auto_takes_samples_whose_median_sizes_do_not_fit_the_weights():
    model = model_of("rows = Flatten(pictures)  y = MatMul(rows, u)", inputs=", float[n, h, w] pictures", u=1)
    samples = [{**feed, "pictures": feed["x"].reshape(40, height, -1)} for feed, height in zip(feeds(2), (8, 32))]
    engine = compiled(model, precision="auto", samples=samples)
    assert types_of(engine) != ["float32"] and 0 < engine.accuracy["y"] <= 1e-2


def test_nothing_is_claimed_that_was_not_measured():
    assert compiled(samples=feeds(1), tolerance=0).accuracy == compiled(precision="int8").accuracy == {}


def test_a_missed_tolerance_names_the_layers_and_pinning_them_helps():
    options = {"precision": "int8", "samples": feeds(2), "tolerance": 1e-3}
    with pytest.raises(planish.AccuracyError, match=r"output 'y' .* 0\.001\. .*: 'block/loud' .*; 'block/quiet'"):
        compiled(**options)
    assert types_of(compiled(**options, keep_f32=["*/l?ud"])) == ["float32", "int8"]


def test_auto_spends_the_tolerance_where_it_costs_least(error_on):
    engine = compiled(precision="auto", samples=feeds(4), tolerance=2e-3)
    loud, quiet = types_of(engine)
    assert loud != "int8" == quiet
    assert 0 < engine.accuracy["y"] <= 2e-3
    assert error_on(engine, feeds(5, seed=1)) <= 2e-3


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4-bf16", "aarch64-dotprod"])
def test_by_rule_bytes_are_the_fastest_on_every_kind_of_processor(target):
    assert types_of(compiled(precision="auto", samples=feeds(2), tolerance=0.5, target=target)) == ["int8"] * 2


@pytest.mark.parametrize(("target", "name"), [("x86-64-v4-vnni", "int16"), ("x86-64-v4", "float16")])
def test_by_rule_shorts_need_an_instruction_that_pays(target, name):
    model = model_of("y = MatMul(x, u)", u=1)
    assert types_of(compiled(model, precision="auto", samples=feeds(2), tolerance=2e-3, target=target)) == [name]


def test_auto_falls_back_on_float32(error_on):
    engine = compiled(precision="auto", samples=feeds(1), tolerance=1e-9)
    assert (types_of(engine), engine.accuracy, error_on(engine, feeds(1))) == (["float32"] * 2, {"y": 0}, 0)


def test_auto_keeps_only_what_is_timed_faster(monkeypatch):
    monkeypatch.setattr(Tuner, "race", lambda self, graphs: [1.0, *[1.1] * (len(graphs) - 1)])
    assert (
        types_of(planish.compile(TWO_LAYERS, precision="auto", samples=feeds(2), tolerance=1, tune="quick"))
        == ["float32"] * 2
    )


def test_by_default_auto_times_nothing(monkeypatch):
    monkeypatch.setattr(Tuner, "__init__", None)
    assert types_of(planish.compile(TWO_LAYERS, precision="auto", samples=feeds(2), tolerance=1)) == ["int8"] * 2


@pytest.mark.parametrize(("winograd", "stays"), [(0.4, True), (0.9, False)])
def test_a_narrow_convolution_must_beat_the_best_float32_one(winograd, stays, monkeypatch, tmp_path):
    def seconds(trial, arrays, conversions):
        if any(step.name == "winograd" for step in trial.steps):
            return winograd
        return 0.6 if any(step.name == "conv" and step.dtype != np.float32 for step in trial.steps) else 1

    monkeypatch.setattr(Trial, "seconds", seconds)
    rng, header = np.random.default_rng(0), '<ir_version: 10, opset_import: ["" : 21]>'
    model = onnx.parser.parse_model(f"{header} case (float[1, 64, 48, 48] x) => (y) {{ a = Relu(x)  y = Conv(a, w) }}")
    model.graph.initializer.append(numpy_helper.from_array(rng.normal(size=(64, 64, 3, 3)).astype(np.float32), "w"))
    samples = [{"x": rng.normal(size=(1, 64, 48, 48)).astype(np.float32)}] * 2
    engine = planish.compile(
        model, precision="auto", samples=samples, tolerance=1, tune="quick", timing_cache=tmp_path / "cache"
    )
    products = [(step.name, step.dtype == np.float32) for step in engine.steps if step.name in ("conv", "winograd")]
    assert products == [("winograd", True) if stays else ("conv", False)]


def test_a_sample_that_was_held_back_has_the_last_word(error_on):
    samples = feeds(4)
    samples[-1]["x"][:, 0] = 300  # which leaves bytes nothing for the other channels
    assert types_of(compiled(precision="auto", samples=samples[:3], tolerance=0.03)) == ["int8"] * 2
    engine = compiled(precision="auto", samples=samples, tolerance=0.03)
    assert "float32" not in types_of(engine)
    assert error_on(engine, samples) <= 0.03


def narrow_feeds(count, seed=0):
    """Their rows hardly differ, so that whatever is fitted to them looks all but exact."""
    return [{"x": feeds(1, seed=9)[0]["x"][0] + 0.02 * feed["x"]} for feed in feeds(count, seed) * 2]


def test_auto_keeps_its_tolerance_on_inputs_unlike_the_samples(error_on):
    samples = narrow_feeds(3)
    assert compiled(precision="int8", samples=samples).accuracy["y"] < 1e-3
    assert error_on(compiled(precision="auto", samples=samples, tolerance=4e-3), feeds(2, seed=1)) < 4e-3


@pytest.mark.parametrize("count", [1, 2])
def test_the_reported_error_is_that_of_unseen_inputs(count, error_on):
    samples = [{"x": np.concatenate([feed["x"] for feed in feeds(2, seed)])} for seed in range(count)]
    engine = compiled(precision="int8", samples=samples)
    assert engine.accuracy["y"] == pytest.approx(error_on(engine, feeds(1, seed=7)), rel=0.1)


def test_an_error_that_many_softmaxes_follow_counts_more():
    def function(x):
        aside, y = x * 2, x * 3
        for _ in range(10):
            y = Softmax(0)(y)
        return aside, y * 4

    graph = graph_of(function, tensor(5))
    hazards = hazards_of(graph)
    assert [hazards[node] for node in graph.nodes if isinstance(node.op, Elementwise)] == [1, 3, 1]


def test_samples_of_zeros_prove_nothing():
    zeros = {"x": np.zeros((40, WIDTH), np.float32)}
    assert types_of(compiled(precision="auto", samples=[zeros] * 2)) == ["float32"] * 2


@pytest.mark.parametrize(
    ("body", "other"),
    [
        ('["idle"] b = MatMul(z, v)  y = Concat <axis = 0> (a, b)', np.ones((0, WIDTH), "f")),
        ('["idle"] b = MatMul(z, u)  y = Add(a, b)', np.zeros((40, WIDTH), "f")),
        ('["idle"] b = MatMul(a, v)  g = Mul(b, z)  y = Add(a, g)', np.zeros((40, WIDTH), "f")),
    ],
)
def test_a_layer_that_the_samples_do_not_test_stays_float32_beside_one_that_they_do(body, other):
    model = model_of(f'["busy"] a = MatMul(x, u)  {body}', inputs=f", float[m, {WIDTH}] z", u=1, v=1)
    engine = compiled(model, precision="auto", samples=feeds(2, z=other), tolerance=0.1)
    types = {step.nodes: step.dtype.name for step in engine.steps if step.name == "matmul"}
    assert {"idle" in nodes: name for nodes, name in types.items()} == {False: "int8", True: "float32"}


def test_a_convolution_is_not_fitted_to_the_first_state():
    torch = pytest.importorskip("torch")

    class Accumulating(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = torch.nn.Conv1d(8, 8, 3, bias=False)
            self.register_buffer("total", torch.zeros(1, 8, 20))

        def forward(self, x):
            return self.conv(self.total.add_(x))

    torch.manual_seed(0)
    module, x = Accumulating().eval(), torch.randn(1, 8, 20)
    engine = compiled(module, precision="int8", samples=[(x,)])
    for _ in range(4):
        assert relative_error(engine(x).numpy(), module(x).detach().numpy()) < 0.02


LABELS_IN_A_BRANCH = """top = ReduceMax <keepdims = 0> (x)  low = ReduceMin <keepdims = 0> (x)  flag = Less(low, top)
    y = If (flag) <then_branch = most () => (a) { a = ArgMax <axis = 1> (s) },
        else_branch = least () => (b) { b = ArgMin <axis = 1> (s) }>"""


@pytest.mark.parametrize("labels", ["y = ArgMax <axis = 1> (s)", LABELS_IN_A_BRANCH])
def test_labels_are_held_by_the_scores_behind_them(labels):
    model = model_of(f"s = MatMul(x, u)  {labels}", u=1)
    samples = feeds(2)
    for sample in samples:  # no rounding could change these labels
        sample["x"] += 20 * numpy_helper.to_array(model.graph.initializer[0]).T[:40]
    engine = compiled(model, precision="auto", samples=samples, tolerance=2e-3)
    assert types_of(engine) not in (["int8"], ["float32"])
    assert engine.accuracy == {"y": 0}


def test_a_branch_that_no_sample_takes_stays_float32():
    body = """y = If (flag) <then_branch = taken () => (a) { ["taken"] a = MatMul(x, u) },
        else_branch = other () => (b) { ["other"] b = MatMul(x, v) }>"""
    model = model_of(body, inputs=", bool flag", u=1, v=1)
    engine = compiled(model, precision="auto", samples=feeds(2, flag=np.array(True)), tolerance=0.1)
    steps = {step.nodes[0]: step.dtype.name for step in engine.steps if step.name == "matmul"}
    assert steps == {"taken": "int8", "other": "float32"}
    with pytest.raises(planish.AccuracyError, match="nothing to 'other'\\."):
        compiled(model, precision="bf16", samples=feeds(1, flag=np.array(True)), tolerance=0.1)
    both = [*feeds(1, flag=np.array(True)), *feeds(1, flag=np.array(False))]
    assert 0 < compiled(model, precision="bf16", samples=both, tolerance=0.1).accuracy["y"] < 0.1


@pytest.mark.parametrize(("precision", "rows", "level"), [("int8", 0, 0), ("bf16", 3, 0), ("int8", 3, np.inf)])
def test_samples_that_are_empty_zero_or_infinite_vouch_for_nothing(precision, rows, level):
    options = {"precision": precision, "samples": [{"x": np.full((rows, WIDTH), level, np.float32)}]}
    assert compiled(**options).accuracy == {}
    with pytest.raises(planish.AccuracyError, match="only zeros or nothing to 'block/loud'; 'block/quiet'"):
        compiled(**options, tolerance=1e-6)


def test_errors_that_grow_in_a_loop_are_seen():
    body = """y = Loop(turns, "", x) <body = step (int64 i, bool go, h) => (go, next) {
        p = MatMul(h, u)  next = Tanh(p) }>"""
    model, samples = model_of(body, inputs=", int64 turns", u=2), feeds(2, turns=np.array(12))
    with pytest.warns(UserWarning, match="output 'y' has a relative error of 0.1"):
        assert compiled(model, precision="int8", samples=samples).accuracy["y"] > 0.04
    engine = compiled(model, precision="auto", samples=samples, tolerance=0.04)
    assert types_of(engine) not in (["int8"], ["float32"])
    assert engine.accuracy["y"] <= 0.04


def test_padded_and_ragged_samples():
    ids = planish.Ragged([[1, 2, 3, 4], [5], [6, 7]])
    samples = [{"ids": ids.to_padded(), "mask": np.sign(ids.to_padded())}, {"ids": ids}]
    options = {"precision": "int8", "samples": samples, "ragged": "mask"}
    engine = compiled(encoder(PACKABLE), **options)
    assert list(engine.accuracy) == ["hidden", "first"]
    assert 0 < engine.accuracy["hidden"] < 0.05
    assert not engine.run(samples[0])["hidden"][1, 1:].any()
    with pytest.raises(planish.AccuracyError):
        compiled(encoder(PACKABLE), tolerance=1e-5, **options)


def test_a_depth_that_the_model_leaves_open():
    engine = compiled(precision="int8", samples=feeds(2), shapes={"x": ("n", "depth")})
    assert 0 < engine.accuracy["y"] < 0.05
    with pytest.raises(planish.InputError):
        engine.run({"x": np.ones((3, 1), np.float32)})


def test_this_processor_measures_for_another():
    target = "x86-64-v3" if this_processor().architecture == "aarch64" else "aarch64"
    engine = compiled(precision="auto", samples=feeds(2), target=target)
    assert 0 < engine.accuracy["y"] <= 1e-2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "auto"}, '"auto" needs samples'),
        ({"precision": "bf16", "tolerance": 0.1}, "a tolerance needs samples"),
        ({"precision": "int8", "samples": [{"x": np.full((1, WIDTH), np.nan, "f")}]}, r"samples\[0\], input 'x' .*NaN"),
        ({"tolerance": -1}, "tolerance must be"),
        ({"tolerance": math.nan}, "tolerance must be"),
        ({"tolerance": "0.1"}, "tolerance must be"),
        ({"precision": "bf16", "keep_f32": ["loud"]}, "'loud', which matches no node"),
        ({"precision": "bf16", "keep_f32": [3]}, "keep_f32 must be a list"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(planish.PlanishError, match=message):
        compiled(**options)


@pytest.mark.parametrize(
    ("got", "wanted", "error"),
    [
        ([3.0, 5.0], [3.0, 4.0], 0.2),
        ([0.0], [0.0], 0),
        ([1e-9], [0.0], math.inf),
        ([math.nan, 1.0], [1.0, 1.0], math.inf),
        ([-math.inf, math.nan, 2.0], [-math.inf, math.nan, 1.0], 1),
        ([1.0], [math.inf], math.inf),
        ([7, 1000, 3, 4], [7, 1001, 3, 4], 0.25),
        ([1.0], [1.0, 1.0], math.inf),
        ([], [], 0),
    ],
)
def test_relative_errors(got, wanted, error):
    assert relative_error(np.array(got), np.array(wanted)) == pytest.approx(error)
