"""Sequences, optionals and strings, which an .npz file holds only in part."""

import numpy as np
import onnx
import pytest
from cli.harness import X, fail, succeed
from frontends.harness import parse

RUN = ["run", "m.onnx", "-i", "in.npz", "-o", "out.npz"]


def save(inputs, body, **feed):
    onnx.save(parse(inputs, body), "m.onnx")
    np.savez("in.npz", **feed)


@pytest.mark.parametrize(
    ("inputs", "body", "feed", "message"),
    [
        ("float[n, 4] x", "y = SplitToSequence(x)", {"x": X}, "output 'y' (sequence of float32[1, 4])"),
        ("string[1] x", "y = Identity(x)", {"x": ["a"]}, "output 'y' (string[1])"),
        ("optional(float[2]) x", "y = Identity(x)", {}, "output 'y'"),
        ("seq(float[4]) x", "y = SequenceLength(x)", {"x": X}, "input 'x' (sequence of float32[4])"),
    ],
)
def test_what_cannot_be_stored_is_named(inputs, body, feed, message):
    save(inputs, body, **feed)
    succeed("build", "m.onnx", "-o", "m.planish")
    assert message in fail("run", "m.planish", *RUN[2:])
    assert message in fail("bench", "m.onnx")


@pytest.mark.parametrize(
    ("inputs", "body", "feed", "want"),
    [
        ("string[2] x", "y = Equal(x, x)", {"x": ["a", "bc"]}, [True, True]),
        ("optional(float[2]) x", "y = OptionalHasElement(x)", {}, False),
    ],
)
def test_inputs_may_be_text_or_left_out(inputs, body, feed, want):
    save(inputs, body, **feed)
    succeed(*RUN)
    assert np.load("out.npz")["y"].tolist() == want


def test_an_array_is_not_taken_for_a_sequence():
    save("seq(float[4]) x", "y = SequenceLength(x)", x=X)
    assert "NumPy's files cannot hold input 'x' (sequence of float32[4])" in fail(*RUN)


def test_build_shows_the_kind_of_each_port():
    save("optional(seq(float[4])) x", "y = OptionalHasElement(x)")
    assert "x: optional sequence of float32[4]" in succeed("build", "m.onnx", "-o", "m.planish")
