"""`planish.verify` from Python. tests/cli/test_verify.py has the many kinds of fault."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import planish
from planish.backends.cpu import elementwise
from planish.verify import check

TEXT = """
    <ir_version: 10, opset_import: ["" : 21]>
    chain (float[n, 4] x) => (y, z) { a = Abs(x)  b = Tanh(a)  y = Neg(b)  z = Neg(a) }"""
FEED = {"x": [[0.5, -1, 2, 0]]}


@pytest.fixture(scope="module")
def engine():
    return planish.compile(onnx.parser.parse_model(TEXT), tune="off")


@pytest.mark.parametrize("against", ["reference", "onnxruntime"])
@pytest.mark.parametrize("form", [lambda model: model, onnx.ModelProto.SerializeToString])
def test_a_right_engine_matches(engine, against, form):
    report = check(engine, form(onnx.parser.parse_model(TEXT)), [FEED, FEED], against=against)
    assert report and report.match and (report.tolerance, len(report.outcomes)) == (1e-4, 2)
    assert list(report.outputs) == ["y", "z"] and report.outputs["y"].error < 1e-6
    assert report.find_divergence() is None and report.reproduce() is None


def test_a_feed_is_made_of_the_sizes_that_are_asked_for(engine):
    assert check(engine, shapes={"x": (5, 4)}).worst.feed["x"].shape == (5, 4)


def test_a_fault_is_found_and_cut_out_and_the_model_left_as_it_was(monkeypatch):
    right, model = elementwise._APPROXIMATED["tanh", np.dtype("f")], onnx.parser.parse_model(TEXT)
    monkeypatch.setitem(elementwise._APPROXIMATED, ("tanh", np.dtype("f")), lambda x: right(x) * 1.05)
    report = check(planish.compile(model, tune="off"), model, [FEED])
    assert not report and [each.differs for each in report.outputs.values()] == [True, False]
    assert report.find_divergence().operator == "Tanh"
    case = report.reproduce()
    assert [node.op_type for node in case.model.graph.node] == ["Tanh"]
    assert not check(planish.compile(case.model, **case.options), case.model, [case.feed])
    assert model == onnx.parser.parse_model(TEXT)


@pytest.mark.filterwarnings("ignore:this engine was built")
def test_an_engines_state_is_left_alone():
    path = Path(__file__).parent / "runtime" / "stored" / "format1" / "state.engine"
    engine = planish.load(path)
    assert check(engine)
    got = engine.run(dict(np.load(path.with_suffix(".feed.npz"))))["total"]
    np.testing.assert_allclose(got, np.load(path.with_suffix(".results.npz"))["total"], rtol=1e-6)


def test_a_saved_engine_is_held_to_the_tolerance_that_it_was_built_with(tmp_path):
    options = {"precision": "auto", "tolerance": 0.2, "samples": [FEED], "tune": "off"}
    planish.compile(onnx.parser.parse_model(TEXT), **options).save(tmp_path / "engine")
    assert check(planish.load(tmp_path / "engine")).tolerance == 0.2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"engine": "model.onnx"}, "takes an engine, not a str"),
        ({"feeds": FEED}, "a list of feeds, not a dict"),
        ({"feeds": [{"z": 1}]}, "input 'x' is missing"),
        ({"against": "abacus"}, "The choices are"),
        ({"against": "onnxruntime"}, "needs an ONNX model"),
        ({"against": "torch"}, "needs a .pt2 file"),
        ({"tolerance": float("nan")}, "tolerance must be"),
        ({"shapes": {"z": (1,)}}, "shapes mentions"),
        ({"model": onnx.parser.parse_model(TEXT.replace("x)", "w)"))}, "those of the model are"),
    ],
)
def test_what_cannot_be_checked(engine, arguments, message):
    with pytest.raises(planish.PlanishError, match=message):
        check(**{"engine": engine} | arguments)


def test_an_engine_is_not_blamed_for_a_variance_that_cancels_in_the_model():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]>
        moments (float[n, 4] x) => (y) {
            squares = Mul(x, x)  second = ReduceMean(squares)  first = ReduceMean(x)
            shift = Mul(first, first)  y = Sub(second, shift)
        }""")
    assert check(planish.compile(model), model, [{"x": [[1000.1, 1000.2, 1000.4, 1000.3]]}])


@pytest.mark.parametrize("against", ["reference", "onnxruntime"])
def test_an_output_whose_rank_varies(against):
    text = '<ir_version: 10, opset_import: ["" : 21]> head (float[n, 2] x) => (y) { s = Squeeze(x)  y = Softmax(s) }'
    model = onnx.parser.parse_model(text)
    assert check(planish.compile(model), model, [{"x": [[1, 2]]}, {"x": [[1, 2], [4, 3]]}], against=against)
