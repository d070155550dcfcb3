"""The stages of a build, and the ways to look between them."""

import pytest
from frontends.harness import parse

import planish
from planish import pipeline
from planish.ir.verify import InvalidGraph
from planish.serialization.engine_file import EngineFile

NORM = """m = ReduceMean <axes = [1]> (x)  d = Sub(x, m)  s = Mul(d, d)  v = ReduceMean <axes = [1]> (s)
    e = Add(v, epsilon)  r = Sqrt(e)  y = Div(d, r)"""
MODEL = parse("float[n, 8] x", NORM, opset=17, constants="float epsilon = {0.1}")


def test_each_stage_is_dumped(monkeypatch, tmp_path):
    monkeypatch.setenv("PLANISH_DUMP", str(tmp_path))
    planish.compile(MODEL)
    dumped = [path.stem.partition("-")[2] for path in sorted(tmp_path.glob("*.txt"))]
    assert [name for name in dumped if name != "program"] == ["imported", *pipeline.STAGES]


def test_a_build_can_stop_after_any_stage(monkeypatch):
    for stage, is_recognised in ("simplify", False), ("recognise", True):
        monkeypatch.setenv("PLANISH_STOP_AFTER", stage)
        assert (len(planish.compile(MODEL).steps) == 1) == is_recognised
    monkeypatch.setenv("PLANISH_STOP_AFTER", "simplfy")
    with pytest.raises(planish.PlanishError, match="names no stage: 'simplfy'"):
        planish.compile(MODEL)


def test_a_stage_that_breaks_the_graph_is_caught(monkeypatch):
    def backwards(build):
        build.graph.nodes.reverse()
        return build

    monkeypatch.setenv("PLANISH_VERIFY", "1")
    monkeypatch.setitem(pipeline.STAGES, "simplify", backwards)
    with pytest.raises(InvalidGraph, match="before it is made"):
        planish.compile(MODEL)


def test_the_options_are_saved_and_outlast_a_rebuild(tmp_path):
    options = {"shapes": {"x": ["rows", 8]}, "dims": {"rows": [1, 2, 9]}, "precision": "f16", "tune": "full"}
    planish.compile(MODEL, **options).save(tmp_path / "a")
    planish.load(tmp_path / "a", rebuild=True).save(tmp_path / "b")
    assert options.items() <= EngineFile.open(tmp_path / "b").options.as_json().items()
