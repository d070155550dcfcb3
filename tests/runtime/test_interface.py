"""What an engine's interface says, and what follows from it."""

import pickle
from dataclasses import replace

import numpy as np
import onnx
import pytest
from runtime.files import members
from tiny_encoder import PACKABLE, encoder

import planish
from planish import Ragged
from planish.frontends.onnx import import_onnx
from planish.interface.runnable import Runnable
from planish.ir.interface import BatchAxis
from planish.ir.verify import InvalidGraph, verify
from planish.ops.interpreter import interpret
from planish.options import BuildOptions


def parse(graph):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> g {graph}')


def interpreted(graph):
    return Runnable(graph.interface, lambda xs: list(interpret(graph, dict(zip(graph.input_names, xs))).values()))


@pytest.fixture(scope="module")
def ragged():
    options = {"ragged": "mask", "dims": {"t": (1, 6, 9)}, "target": ["x86-64", "aarch64"]}
    return planish.compile(encoder(PACKABLE), tune="off", threads=1, **options)


def test_ports_have_roles_and_ranges(ragged):
    interface = ragged.interface
    assert [port.role for port in interface.input_ports] == ["tokens", "mask", "parameter"]
    assert [port.role for port in interface.output_ports] == ["tokens", "plain", "kept", "packed"]
    assert ([x.name for x in ragged.inputs], [y.shape for y in ragged.outputs]) == (
        ["ids", "mask"],
        [("b", "t", 8), ("b", 8)],
    )
    ((tokens, usual),) = interface.usual_sizes
    assert (tokens.dim, tokens.low, usual, tokens.high) == (interface.mask.dims[1], 1, 6, 9)
    with pytest.raises(planish.InputError, match="there is no input '#ragged'"):
        ragged.run({"ids": [[1]], "mask": [[1]], "#ragged": [1]})


def test_an_engine_shows_its_options_graph_and_threads(ragged, tmp_path):
    ragged.save(tmp_path / "engine")
    assert ragged.file.size() == (tmp_path / "engine").stat().st_size
    assert [name for name, data in members(tmp_path / "engine").items() if b'"Port"' in data] == ["interface.json"]
    engine, feed = planish.load(tmp_path / "engine", threads=1), {"ids": Ragged([[1, 2], [3]])}
    assert engine.options.as_json() == BuildOptions(dims={"t": (1, 6, 9)}, ragged="mask", tune="off").as_json()
    want = interpreted(engine.graph).run(feed)["hidden"].values
    for threads in 1, 2:
        engine.threads = threads
        assert engine.threads == threads
        np.testing.assert_allclose(engine.run(feed)["hidden"].values, want, atol=1e-5)
    with pytest.raises(planish.PlanishError, match="threads must be"):
        engine.threads = 0


@pytest.mark.parametrize(
    ("body", "axis"),
    [
        ("y = Neg(a)", BatchAxis(("n",), ())),
        ("y = Add(a, b)", BatchAxis(("n", "m"), ())),
        ("t = Transpose(b)  y = MatMul(a, t)", BatchAxis(("n",), ("m",))),
        ("t = Transpose(a)  u = Concat<axis = 1>(t, t)  y = MatMul(a, u)", BatchAxis(("n",), ("n",))),
        ("y = Transpose(a)", None),
        ("y = Concat<axis = 0>(a, a)", None),
        ("t = NonZero(a)  y = Transpose(t)", None),
        ("y = ReduceSum<keepdims = 0>(a)", None),
    ],
)
def test_a_batch_axis_follows_from_the_dimensions(body, axis):
    (port,) = import_onnx(parse(f"(float[n, 2] a, float[m, 2] b) => (y) {{ {body} }}")).interface.outputs
    assert port.batch_axis == axis


def test_a_batch_is_known_whatever_its_sizes_are_called():
    model = parse("(float[n, t] a, float[m, t] b) => (y) { y = Add(a, b) }")
    graph = import_onnx(model, {"a": ("rows, all)", "t"), "b": ("broadcast(", "t")})
    rows = Ragged([np.float32([1, 2]), np.float32([3])])
    assert [row.tolist() for row in interpreted(graph).run({"a": rows, "b": rows})["y"]] == [[2, 4], [6]]


def test_a_port_may_have_the_name_of_another_ports_tensor():
    model = parse("(seq(float[k]) s, float[2] x) => (t, y) { t = SequenceInsert(s, x)  y = Neg(x) }")
    model.graph.input[1].name = model.graph.node[0].input[1] = model.graph.node[1].input[0] = "s (part 0)"
    model.graph.output[1].name = model.graph.node[1].output[0] = "t (part 0)"
    engine = pickle.loads(pickle.dumps(planish.compile(model, tune="off")))
    outputs = engine.run({"s": [[5.0]], "s (part 0)": [1.0, 2.0]})
    assert [piece.tolist() for piece in outputs["t"]] == [[5], [1, 2]] and outputs["t (part 0)"].tolist() == [-1, -2]


def test_tokens_in_a_sequence_are_not_lost_to_a_ragged_batch():
    model = encoder(f"{PACKABLE}  both = SequenceConstruct(hidden, mixed)")
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info("both"))
    outputs = planish.compile(model, ragged="mask", tune="off").run({"ids": Ragged([[1, 2], [3]])})
    assert list(outputs) == ["hidden", "first", "both"]
    for hidden, (same, _) in zip(outputs["hidden"], outputs["both"], strict=True):
        np.testing.assert_array_equal(same, hidden[None], strict=True)


def test_the_verifier_wants_a_port_for_each_input():
    graph = import_onnx(parse("(float[2] a, float[2] b) => (y) { y = Add(a, b) }"))
    graph.interface = replace(graph.interface, input_ports=graph.interface.input_ports[:1])
    with pytest.raises(InvalidGraph, match="ports do not name"):
        verify(graph)
