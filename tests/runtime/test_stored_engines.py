"""Engines that earlier releases saved, by tools/store_engines.py. They are never made again."""

import dataclasses
import json
import pickle
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from runtime import stored_plugins

import planish
from planish.ir import records
from planish.ir.dims import Symbol
from planish.ops.plugins import PLUGINS
from planish.serialization.engine_file import FORMAT, EngineFile

STORED = Path(__file__).parent / "stored"
WITH_RESULTS = [path for path in sorted(STORED.glob("*/*.engine")) if path.stem != "maps"]
pytestmark = pytest.mark.filterwarnings("ignore:this engine was built")


@pytest.fixture(autouse=True)
def _plugins():
    with patch.dict(PLUGINS):
        stored_plugins.register()
        yield


def test_every_format_has_engines():
    assert {path.parent.name for path in STORED.glob("*/*.engine")} == {f"format{n + 1}" for n in range(FORMAT)}


@pytest.mark.parametrize("path", WITH_RESULTS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_it_opens_and_gives_its_results(path):
    if path.stem == "fallback":
        pytest.importorskip("torch")
    engine = planish.load(path)
    feed, results = (dict(np.load(path.with_suffix(f".{part}.npz"))) for part in ("feed", "results"))
    feed |= {port.name: list(feed[port.name]) for port in engine.inputs if port.kind == "sequence"}
    outputs = engine.run(feed)
    assert list(outputs) == list(results)
    for name, want in results.items():
        np.testing.assert_allclose(outputs[name], want, rtol=1e-5, atol=1e-5, strict=True, err_msg=name)


@pytest.mark.parametrize("path", sorted(STORED.glob("*/*.generator")), ids=lambda path: path.stem)
def test_a_generator_opens_and_gives_its_logits(path):
    stored = np.load(path.with_suffix(".results.npz"))
    context = planish.generation.load(path).start(stored["source"].tolist() or None)
    # Where rows are rounded to bytes, another processor's last bit can move one by a step.
    np.testing.assert_allclose(context.extend(stored["ids"], all_logits=True), stored["logits"], atol=1e-2)


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_every_wire_name_and_field_that_a_release_wrote_is_still_known(number):
    """The stored engines hold only some of them."""
    for name, listed in json.loads((STORED / f"format{number}" / "vocabulary.json").read_text()).items():
        fields = {field.name: field for field in dataclasses.fields(records.STORED[name])}
        assert set(listed.split()) <= set(fields), name
        assert all(
            field.default is not dataclasses.MISSING for key, field in fields.items() if key not in listed.split()
        )


def test_a_pickle_whose_weights_were_packed_with_factors_gives_them_back():
    path = STORED / "format2" / "paired.engine"
    engines = pickle.loads(path.with_suffix(".pickle").read_bytes()), planish.load(path)
    unpacked, plain = ([node.op.payload.array for node in x.graph.nodes if not node.inputs] for x in engines)
    np.testing.assert_equal(unpacked, plain)
    assert plain[0].shape == (64, 128)


def test_a_module_is_still_called_as_it_was_and_goes_on_from_its_state():
    engine, ones = planish.load(STORED / "format1" / "state.engine"), np.ones((2, 3), np.float32)
    x, gain = np.load(STORED / "format1" / "state.feed.npz").values()
    result = engine(ones, gain=ones[0], mode="sum")
    np.testing.assert_allclose(result["total"], 2 * (2 * x.sum(0) * gain + 2), rtol=1e-6)
    np.testing.assert_equal(result["parts"], [ones + 1, ones - 1])


def test_maps_still_go_in_and_come_out():
    named, numbers = planish.load(STORED / "format2" / "maps.engine")({7: 2.0, 3: 0.5})
    assert (named, numbers.tolist()) == ([{"a": 0.5, "b": 2.0}], [["0.500000", "2.000000"]])


def test_symbols_of_the_first_format_know_their_origin():
    graph = EngineFile.open(STORED / "format1" / "control.engine").graph(None).graph
    bound = [symbol for node in graph.walk() for symbol in node.op.binds]
    assert bound and all(symbol == Symbol.from_data(symbol.serial, symbol.low, symbol.high) for symbol in bound)
    assert {symbol.origin for symbol in records.symbols_in(tuple(x.type for x in graph.inputs))} == {"input"}


def test_ragged_tokens_get_what_their_padded_rows_got():
    engine, want = planish.load(STORED / "format1" / "text.engine"), np.load(STORED / "format1" / "text.results.npz")
    feed = {"ids": planish.Ragged([[3, 1, 4], [9]])}
    got = engine.run(feed)
    np.testing.assert_allclose(got["hidden"].to_padded(), want["hidden"], atol=1e-5, strict=True)
    np.testing.assert_allclose(got["first"], want["first"], atol=1e-5, strict=True)
    assert max(step.calls for step in engine.profile(feed)) == 1


def test_a_pickle_opens_and_takes_a_batch_row_by_row():
    engine = pickle.loads((STORED / "format1" / "backwards.pickle").read_bytes())
    rows = engine.run({"x": planish.Ragged([np.float32([1, 2]), np.float32([4])])})["y"]
    assert [row.tolist() for row in rows] == [[3, 2], [4]]


def test_a_module_still_changes_its_argument():
    engine, total = planish.load(STORED / "format1" / "writes.engine"), np.ones((2, 3), np.float32)
    assert engine({"a": 2 * total, "b": [3 * total]}, total) == (42, None)
    np.testing.assert_equal(total, 7)


@pytest.mark.parametrize("name", sorted(path.name for path in STORED.glob("format1/*.engine")))
def test_a_migrated_interface_is_the_one_that_a_build_makes(name):
    def facts(format):
        interface = EngineFile.open(STORED / format / name).interface()
        ports = *interface.input_ports, *interface.output_ports
        return interface.signature.result, [
            (port.name, port.dtype, port.kind, port.optional, port.role, port.batch_axis, len(port.all_tensors))
            for port in ports
        ]

    assert facts("format1") == facts(f"format{FORMAT}")
