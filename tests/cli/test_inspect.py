import json
import os
import platform
import re
import shutil
import subprocess
from collections import defaultdict
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx
import pytest
from cli.harness import WEIGHTS, fail, save_model, succeed
from engines import HOST
from frontends.harness import parse
from onnx import TensorProto, helper

import planish
from planish import pipeline
from planish.cli.inspecting import flow
from planish.cli.inspecting.drawing import lanes_of
from planish.cli.inspecting.report import Vertex

OTHER = "aarch64" if platform.machine() == "x86_64" else "x86-64"
HOSTILE = '</script></style><img src=x onerror="document.title=1337">[bold]{0}%s\x1b[2J\n\'"&amp;'
SHOWN = HOSTILE.replace("\x1b", r"\x1b").replace("\n", r"\n")
DIAMOND = """
    [top] a = Softmax(x)  [left] b = Softmax<axis = 0>(a)  [right] c = MatMul(a, a)
    [product] d = MatMul(b, c)  [end] y = Add(d, a)"""


def save(body, outputs="y", inputs="float[4, 4] x", **options):
    onnx.save(parse(inputs, body, outputs, **options), "m.onnx")
    return "m.onnx"


def save_hostile():
    x, y, node = (f"{role}{HOSTILE}" for role in "xyn")
    nodes = [
        helper.make_node("MatMul", [x, "w"], ["h"], node),
        helper.make_node("Gather", ["h", "i"], [y], f"{node}2"),
    ]
    inputs = {x: (TensorProto.FLOAT, [HOSTILE, 4]), "i": (TensorProto.INT64, [2])}
    return save_model("m.onnx", nodes, inputs, [y], {"w": WEIGHTS})


def report(*arguments):
    return json.loads(succeed("inspect", *arguments, "--json"))


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, wanted):
        return [attributes for tag, attributes in self.tags if tag == wanted]


def page_of(*arguments):
    succeed("inspect", *arguments, "--html", "page.html")
    return Page(Path("page.html").read_text())


def test_every_obstacle_is_listed_with_the_host_steps_behind_it():
    body = """
        [one] a = local.Mystery(x)  [two] b = local.Mystery(a)  [three] c = local.Mystery(b)
        [four] d = local.Mystery(c)  [complex] e = Cast<to = 14>(x)  [again] f = Cast<to = 15>(x)
        [behind] u = Det(d)  [det] t = Det(z)  flag = Constant<value = bool {1}>()
        [branch] y = If(flag) <then_branch = yes () => (p) { [inner] p = local.Riddle(x) },
                               else_branch = no () => (q) { q = Neg(x) }>
        [source] g = local.Nothing()  [blind] h = Relu(g)"""
    found = report(save(body, "y, e, f, u, t, h", "float[4, 4] x, float[2, 2] z"))
    assert not found["supported"] and found["operators"]["local.Mystery"] == 4
    refused = {each["node"]: each["reason"] for each in found["unsupported"]}
    assert set(refused) == {"one", "two", "three", "four", "complex", "again", "inner", "source"}
    assert "complex64" in refused["complex"] and "complex128" in refused["again"]
    assert {name for step in found["host_steps"] for name in step["nodes"]} == {"behind", "det"}
    assert found["unchecked"] == ["blind"]
    assert all(name in succeed("inspect", "m.onnx") and name in page_of("m.onnx").text for name in ("four", "behind"))


def test_a_wrong_option_is_an_error_and_no_finding():
    assert "['z']" in fail("inspect", "model.onnx", "--shapes", "z:1x4")
    assert "'z80'" in fail("inspect", "model.onnx", "--target", "z80")
    assert "would destroy" in fail("inspect", "model.onnx", "--html", "model.onnx")


def test_a_supported_model_shows_its_host_steps():
    found = report(save("[det] y = Det(x)"))
    assert found["supported"] and found["host_steps"] == [{"name": "determinant", "nodes": ["det"]}]


def test_an_engine_for_other_processors_is_described_without_a_rebuild(monkeypatch):
    succeed("build", "model.onnx", "-o", "engine", "--target", OTHER, "--target", "sm_90", "--dims", "n:1:5:9")
    monkeypatch.delattr(pipeline, "run")
    found = report("engine")
    assert (found["targets"], found["target"], found["runs_here"]) == ([OTHER, "sm_90"], OTHER, False)
    assert found["inputs"] == [
        {"name": "x", "dtype": "float32", "shape": ["n", 4], "kind": "tensor", "optional": False}
    ]
    assert found["sizes"] == {"n": 5} and found["memory"]["weight_bytes"] >= WEIGHTS.nbytes
    assert [step["where"] for step in report("engine", "--target", "sm_90")["steps"]] == ["gpu"]
    assert "not timed" in page_of("engine").text
    assert "Its targets are" in fail("inspect", "engine", "--target", "x86-64-v4")
    assert "--precision cannot change it" in fail("inspect", "engine", "--int8")


@pytest.mark.parametrize("name", ["int8", "control", "lists"])
def test_engines_of_earlier_releases_are_described(name):
    assert "Another release" in succeed("inspect", Path(__file__).parents[1] / f"runtime/stored/format1/{name}.engine")


def test_steps_are_the_engines_own_and_buffers_follow_the_sizes():
    succeed("build", save("a = Softmax(x)  y = Softmax<axis = 0>(a)", inputs="float[n, 10] x"), "-o", "engine")
    found = report("engine", "--shapes", "x:7x10")
    steps = [(step.name, list(step.nodes), step.tactic) for step in planish.load("engine").steps]
    assert [(step["name"], step["nodes"], step["tactic"]) for step in found["steps"]] == steps
    assert found["memory"]["buffer_bytes"] == 7 * 10 * 4
    assert report("engine", "-i", str([[0] * 10] * 3))["memory"]["buffer_bytes"] == 3 * 10 * 4
    assert "not an array" in fail("inspect", "engine", "-i", "[[1], [1, 2]]")


def reads_of(model):
    executable = planish.compile(model, tune="off").file.executable(HOST.name)
    vertices, steps = flow.vertices(executable.program(), executable.interface, {}), executable.program().steps
    labels = [each.name if each.step is None else "+".join(steps[each.step].nodes[:1]) for each in vertices]
    reads = defaultdict(set)
    for label, each in zip(labels, vertices):
        reads[label] |= {labels[row] for row in each.reads}
    return reads


def test_edges_follow_the_data():
    top = {"x": set(), "top": {"x"}, "right": {"top"}, "y": {"product"}}
    assert reads_of(save(DIAMOND)) == top | {"left": {"top"}, "product": {"left", "right", "top"}}


def test_a_slot_that_is_used_again_joins_no_steps():
    body = "[a] p = Softmax(x)  [b] q = Softmax<axis = 0>(p)  [c] r = Softmax(q)  [d] s = Det(r)  [e] y = Neg(s)"
    reads = reads_of(save(body, inputs="float[2, 4, 4] x"))
    assert reads == {"x": set(), "a": {"x"}, "b": {"a"}, "c": {"b"}, "d": {"c"}, "e": {"d"}, "y": {"e"}}


def test_what_follows_a_branch_reads_both_of_its_sides():
    body = """[branch] z = If(flag) <then_branch = yes () => (p) { [one] p = Softmax(x) },
                                    else_branch = no () => (q) { [other] q = Softmax<axis = 0>(x) }>
              [after] y = Softmax(z)"""
    reads = reads_of(save(body, inputs="float[4, 4] x, bool flag"))
    assert (reads["one"], reads["other"], reads["after"]) == ({"x", "flag"}, {"x", "flag"}, {"one", "other"})


def test_no_line_runs_through_a_dot():
    random = np.random.default_rng(0)
    reads = [tuple(set(random.integers(max(row - 9, 0), row, 2).tolist())) if row else () for row in range(300)]
    lanes = lanes_of([Vertex("step", "", reads=own) for own in reads])
    assert all(lanes[source] not in lanes[source + 1 : row] for row, own in enumerate(reads) for source in own)
    assert max(lanes) < 10


def test_the_page_has_each_step_with_its_time_and_fetches_nothing():
    body = """[loop] y = Loop(three, "", x) <body = round (int64 i, bool c, float[4, 4] s) => (bool d, float[4, 4] t) {
        d = Identity(c)  [square] t = MatMul(s, s) }>"""
    page = page_of(save(body, inputs="float[4, 4] x, int64 three"), "--tune", "off")
    steps = report("m.onnx", "--tune", "off")["steps"]
    assert len(page.all("circle")) == len(steps) == sum(each.get("class") == "time" for each in page.all("span"))
    assert "matmulloop" in page.text and page.all("path")
    addresses = [each[key] for _, each in page.tags for key in ("src", "href") if key in each]
    assert all(address.startswith(("#", "data:")) for address in addresses)
    assert not re.search(r"https?:|url\(|@import", Path("page.html").read_text())


def test_names_stay_text_on_the_page_and_in_json():
    page = page_of(save_hostile(), "--shapes", "i:2", "-i", '{"i": [0, 0]}', "-i", write_x())
    assert not page.all("img") and len(page.all("script")) == len(page.all("style")) == 1
    assert all(f"{role}{SHOWN}" in page.text for role in "xyn")
    text = succeed("inspect", "m.onnx", "--json")
    assert text.replace("\n", "").isprintable() and json.loads(text)["steps"][0]["nodes"] == [f"n{HOSTILE}"]


def write_x():
    Path("x.json").write_text(json.dumps({f"x{HOSTILE}": [[1, 2, 3, 4]]}))
    return "x.json"


@pytest.mark.parametrize("target", [OTHER, "sm_90"])
def test_names_never_reach_generated_code(target, monkeypatch):
    monkeypatch.setenv("PLANISH_DUMP", "dump")
    succeed("build", save_hostile(), "-o", "engine", "--target", target)
    code = [path.read_text() for path in Path("dump").iterdir() if path.suffix in (".ll", ".s", ".py")]
    assert code and not any("onerror" in text for text in code)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_in_a_browser_a_row_is_chosen_and_no_name_is_obeyed(folder):
    succeed("inspect", save_hostile(), "--html", "page.html", "-i", '{"i": [0, 0]}', "-i", write_x())
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --user-data-dir=profile" + " --no-sandbox" * (
        os.geteuid() == 0
    )
    command = ["chromium", *flags.split(), "--dump-dom", f"{(folder / 'page.html').as_uri()}#row1"]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    page = Page(dom)
    assert "<title>m.onnx - planish</title>" in dom and not page.all("img")
    assert [row["id"] for row in page.all("li") if "chosen" in row["class"]] == ["row1"]
    assert sum("lit" in path["class"] for path in page.all("path")) == 2
    assert f"n{SHOWN}" in Page(dom.partition('id="details"')[2]).text
