from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import pytest
from onnx import numpy_helper

import planish.plugin as trtp
from planish import PluginError


def unannotated(x): ...
def late_input(n: int, x: trtp.TensorDesc): ...
def odd_attribute(x: trtp.TensorDesc, table: dict): ...
def unknown_name(x: trtp.TensorDesc, n: Missing): ...  # noqa: F821
def reserved(x: trtp.TensorDesc, tactic: int): ...
def starred(*xs: trtp.TensorDesc): ...
def wrong_result(x: trtp.TensorDesc) -> int: ...


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (unannotated, "no annotation for 'x'"),
        (late_input, "inputs first"),
        (odd_attribute, "annotation dict for 'table'"),
        (unknown_name, "annotation Missing for 'n'"),
        (reserved, "named 'tactic'"),
        (starred, "must name each"),
        (wrong_result, "must return a TensorDesc"),
        (3, "must be a function"),
    ],
)
def test_a_bad_declaration_is_refused_at_once(function, message):
    with pytest.raises(PluginError, match=f"@register of 'test::op' .*{message}"):
        trtp.register("test::op")(function)


def declaration(a: trtp.TensorDesc, b: trtp.TensorDesc, n: int, pads: npt.NDArray[np.int32]) -> trtp.TensorDesc: ...
def takes_descs(a: trtp.TensorDesc, b, outputs): ...
def takes_float(a, b, n: float, outputs): ...
def takes_other_array(a, b, pads: npt.NDArray[np.float32], outputs): ...
def takes_one_output(a, b, outputs: trtp.Tensor): ...


@pytest.mark.parametrize(
    ("decorator", "function", "message"),
    [
        (trtp.impl, lambda a, outputs: None, "has 'outputs' where 'b' belongs"),
        (trtp.impl, lambda b, a, outputs: None, "has 'b' where 'a' belongs"),
        (trtp.impl, lambda a, b, n: None, "lacks the parameter 'outputs'"),
        (trtp.impl, lambda a, b, m, outputs: None, "'m', which is no attribute"),
        (trtp.impl, takes_descs, "gets a Tensor for 'a'"),
        (trtp.impl, takes_float, "gets int for 'n'"),
        (trtp.impl, takes_other_array, "an array of int32 for 'pads'"),
        (trtp.impl, takes_one_output, "a tuple of Tensor for 'outputs'"),
        (trtp.autotune, lambda a, b, outputs, stream: None, "'stream', which is no attribute"),
        (trtp.aot_impl, lambda a, b, outputs: None, "has 'a' where 'k' belongs"),
    ],
)
def test_other_functions_must_fit_the_declaration(decorator, function, message):
    trtp.register("test::op")(declaration)
    with pytest.raises(PluginError, match=message):
        decorator("test::op")(function)


def test_names_are_checked():
    with pytest.raises(PluginError, match="namespace::name"):
        trtp.register("op")
    with pytest.raises(PluginError, match="@register must come first"):
        trtp.impl("test::other")(lambda x, outputs: None)


def test_attributes_arrive_as_they_are_annotated(build, run):
    from planish.plugin import TensorDesc as LocalName

    seen = {}

    @trtp.register("test::op")
    def _(
        x: LocalName, i: int, f: float, b: bool, s: str, raw: bytes, pads: npt.NDArray[np.int32], table: np.ndarray,
        words: list[str], steps: Sequence[float], spare: int | None = None, default: float = 2,
    ) -> trtp.TensorDesc:  # fmt: skip
        return x.like()

    @trtp.impl("test::op")
    def _(x, i, f, b, s, raw, pads: np.ndarray, table, words, steps, spare, default, outputs: tuple[trtp.Tensor]):
        seen.update(scalars=(i, f, b, s, raw, words, steps, spare, default), pads=pads, table=table)

    table = np.eye(2, dtype=np.float16)
    given = {"i": -3, "f": 1, "b": 1, "s": "é{}", "raw": b"\xff\0", "pads": [1, 2], "words": ["a"], "steps": [0.5]}
    run(build([1], attributes={**given, "table": numpy_helper.from_array(table)}), np.ones(1, np.float32))
    assert repr(seen["scalars"]) == repr((-3, 1.0, True, "é{}", b"\xff\0", ["a"], (0.5,), None, 2.0))
    np.testing.assert_array_equal(seen["pads"], np.array([1, 2], np.int32), strict=True)
    np.testing.assert_array_equal(seen["table"], table, strict=True)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"pads": [1]}, "needs the attribute 'n'"),
        ({"n": 1.5, "pads": [1]}, "takes int for 'n', not 1.5"),
        ({"n": [1], "pads": [1]}, "takes int for 'n'"),
        ({"n": 1, "pads": [2**40]}, "takes an array of int32 for 'pads'"),
        ({"n": 1, "pads": "a"}, "takes an array of int32 for 'pads'"),
        ({"n": 1, "pads": [1], "m": 1}, "has no attribute 'm'"),
    ],
)
def test_a_node_must_fit_the_declaration(build, attributes, message):
    trtp.register("test::op")(declaration)
    trtp.impl("test::op")(lambda a, b, outputs: None)
    with pytest.raises(PluginError, match=f"node 'the_node'.*{message}"):
        build([1], [1], attributes=attributes)
