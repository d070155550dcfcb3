import mmap

import numpy as np
import onnx
import pytest
from frontends.harness import check, outputs_of, parse, run
from onnx import TensorProto, helper, numpy_helper

import planish
from planish.errors import ModelError, UnsupportedError
from planish.frontends.onnx import import_onnx
from planish.ir import dims
from planish.ops.folding import array_of

PAIR = parse("float[batch, 3] a, float[batch, ?] b", "y = Concat <axis = 1> (a, b)")


def input_shapes(graph):
    return [tuple(size if isinstance(size, int) else dims.as_atom(size).name for size in x.shape) for x in graph.inputs]


def test_unnamed_dimensions_are_independent_and_collide_with_nothing():
    model = parse("float[1, 1, 1, 1, 1, 1, 1] x", "y = Relu(x)")
    sizes = model.graph.input[0].type.tensor_type.shape.dim
    sizes[0].Clear()
    sizes[1].dim_value = -1
    for size, name in zip(sizes[2:], ["", "?", "x_0", "#0", "16*h"]):
        size.dim_param = name
    assert input_shapes(import_onnx(model)) == [("_x_0", "x_1", "x_2", "x_3", "x_0", "_#0", "16*h")]


def test_shapes_fix_free_and_rename():
    assert input_shapes(import_onnx(PAIR, shapes={"a": ("n", "width")})) == [("n", "width"), ("batch", "b_1")]
    assert input_shapes(import_onnx(PAIR, shapes={"b": (np.int64(2), 5)})) == [("batch", 3), (2, 5)]


def test_dims_give_bounds():
    assert dims.bounds(import_onnx(PAIR, dims={"batch": (1, 8, 64)}).outputs[0].shape[0]) == (1, 64)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"c": (1,)}}, r"mentions \['c'\], but the model's inputs are \['a', 'b'\]"),
        ({"shapes": {"a": (1,)}}, "has 1 axes, but the input has 2"),
        ({"shapes": {"a": (-1, 3)}}, "names and sizes of 0 or more"),
        ({"shapes": {"a": "nc"}}, "names and sizes of 0 or more"),
        ({"shapes": [(1, 3)]}, "must be a dict"),
        ({"dims": {"tokens": (1, 2, 3)}}, r"named dimensions are \['batch', 'b_1'\]"),
        ({"dims": {"batch": (1, 8)}}, "three sizes"),
        ({"dims": {"batch": (4, 2, 8)}}, "least <= usual <= most"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ModelError, match=message):
        import_onnx(PAIR, **options)


def test_an_unknown_rank_needs_shapes():
    model = parse("float[] x", "y = Relu(x)")
    with pytest.raises(ModelError, match="how many axes input 'x' has"):
        import_onnx(model)
    assert input_shapes(import_onnx(model, shapes={"x": ("n", 2)})) == [("n", 2)]


def test_initializers_among_the_inputs_are_constants():
    model = parse("float[2] w, float[n, 2] x", "y = Add(x, w)", "y, w, x", constants="float[2] w = {1, 2}")
    assert import_onnx(model).input_names == ["x"]
    check(model, [(3, 2)])


def test_stored_shapes_are_not_trusted():
    assert outputs_of(parse("float[n] x", "y = Relu(x)", "float[7] y"), [1, -1])[0].tolist() == [1, 0]


def test_sparse_initializers():
    model = parse("float[2, 2] x", "y = Add(x, w)")
    values, indices = numpy_helper.from_array(np.float32([5, 7]), "w"), numpy_helper.from_array(np.int64([1, 2]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 2]))
    assert outputs_of(model, np.ones((2, 2)))[0].tolist() == [[1, 6], [8, 1]]


def test_nodes_remember_their_sources_and_dead_ones_go():
    graph = import_onnx(parse("float[n] x", "[first] a = Exp(x) unused = Sin(x) y = Neg(a)"))
    assert [node.sources for node in graph.nodes] == [("first",), ("Neg_2",)]


def function(text):
    return f'<domain: "local", opset_import: ["" : 21, "local" : 1]> {text}'


def test_local_functions():
    functions = function("Leak <slope: float = 0.5> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }")
    functions += function("Two (a, low) => (y) { b = local.Leak(a) c = local.Leak <slope = 3.0> (b) y = Clip(c, low) }")
    model = parse("float[n] x", "y = local.Two(x)", functions=functions)
    assert outputs_of(model, [-2, 4])[0].tolist() == [-3, 4]


def test_a_function_that_calls_itself():
    with pytest.raises(ModelError, match="'Again' calls itself"):
        import_onnx(parse("float x", "y = local.Again(x)", functions=function("Again (a) => (b) {b = local.Again(a)}")))


def test_a_body_that_onnx_tailors_to_the_node():
    model = parse("float[n, 5] x, int64[n] labels", "y = SoftmaxCrossEntropyLoss <ignore_index = 1> (x, labels)")
    check(model, [(3, 5), [4, 1, 0]])


def test_all_unsupported_operators_are_listed_at_once():
    body = """[one] a = local.Odd(x) [two] b = local.Odd(undefined) c = local.Wrap(b)
              y = local.Odd <g = inner () => (z) { [deep] z = local.Nested(x) }> (c)"""
    with pytest.raises(UnsupportedError) as caught:
        import_onnx(parse("float x", body, functions=function("Wrap (a) => (b) { b = Unheard(a) }")))
    assert str(caught.value).splitlines()[1:] == [
        "  local.Odd: 3 nodes ('one', 'two', 'Odd_3')",
        "  Unheard: 1 node ('Unheard_0')",
        "  local.Nested: 1 node ('deep')",
    ]


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("[sum] y = Add(x, z)", ModelError, r"node 'sum' \(Add\): the value 'z' is used before"),
        ("z = Relu(x)", ModelError, "the value 'y' is used before"),
        ("y = Relu(x) y = Neg(x)", ModelError, "'y' is defined twice"),
        ("y = Add(x)", ModelError, "the operand 'b' is missing"),
        ("y = Relu(x, x)", ModelError, "2 operands, but at most 1"),
        ("y, z = Relu(x)", ModelError, "2 outputs, but only 1"),
        ("y = Concat(x, x)", ModelError, "the attribute 'axis' is missing"),
        ('y = Softmax <axis = "last"> (x)', ModelError, "'axis' must be of type INT, not STRING"),
        ("y = Softmax <axis = 2> (x)", ModelError, "axis 2 is out of range for 2 axes"),
        ('y = Gelu <approximate = "{}"> (x)', ModelError, "approximate is '{}', but must be one of none, tanh"),
        ("y = MatMul(x, x)", ModelError, r"'MatMul_0' \(MatMul\): cannot multiply matrices of shapes \(2, 3\) and"),
        ("y = Add(x, i)", ModelError, "float32 and int64"),
        ("y = Shrink <slope = 1.0> (x)", ModelError, "slope"),
        ("y = Relu <slope = 1.0> (x)", UnsupportedError, "the attribute 'slope' is not supported"),
        ("y = Unsqueeze(x, i)", UnsupportedError, "axes must be constant"),
        ("y = Cast <to = 14> (x)", UnsupportedError, "complex64"),
    ],
)
def test_malformed_graphs(body, error, message):
    with pytest.raises(error, match=message):
        import_onnx(parse("float[2, 3] x, int64[1] i", body))


def test_an_opset_from_the_future():
    with pytest.raises(UnsupportedError, match="opset 999"):
        import_onnx(parse("float x", "y = Relu(x)", opset=999))


@pytest.mark.parametrize("data", [b"", b"a text, not a model", PAIR.SerializeToString()[:40]])
def test_what_is_not_a_model(data, tmp_path):
    (tmp_path / "model.onnx").write_bytes(data)
    for source in (data, tmp_path / "model.onnx"):
        with pytest.raises(ModelError, match="not an ONNX model"):
            import_onnx(source)


def test_a_missing_file(tmp_path):
    with pytest.raises(ModelError, match=r"cannot read the model .*absent\.onnx"):
        import_onnx(tmp_path / "absent.onnx")


def save_with_external_weights(folder, **entries):
    model = parse("float[3] x", "y = Add(x, w)", "y, w")
    weights = model.graph.initializer.add(name="w", dims=[3], data_type=TensorProto.FLOAT)
    weights.data_location = TensorProto.EXTERNAL
    for key, value in ({"location": "weights.bin", "offset": 4} | entries).items():
        weights.external_data.add(key=key, value=str(value))
    folder.mkdir()
    (folder / "weights.bin").write_bytes(np.arange(4, dtype=np.float32).tobytes())
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize("has_room", [True, False])
def test_large_external_data_is_mapped_from_a_private_copy(tmp_path, monkeypatch, has_room):
    monkeypatch.setattr("planish.frontends.sources._SMALL_BYTES", 8)
    monkeypatch.setattr("planish.frontends.sources.lies_on_disk", lambda _: True)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path if has_room else tmp_path / "absent"))
    owner = weights = array_of(import_onnx(save_with_external_weights(tmp_path / "model")).outputs[1])
    while isinstance(owner, np.ndarray):
        owner = owner.base
    assert isinstance(getattr(owner, "obj", owner), mmap.mmap) == has_room
    (tmp_path / "model" / "weights.bin").write_bytes(bytes(16))
    assert weights.tolist() == [1, 2, 3]


def test_external_data_lies_beside_the_link(tmp_path):
    stored = save_with_external_weights(tmp_path / "blobs")
    for name, blob in (("model.onnx", "1"), ("weights.bin", "2")):
        (tmp_path / name).symlink_to((stored.parent / name).rename(stored.parent / blob))
    assert run(str(tmp_path / "model.onnx"), {"x": np.ones(3, np.float32)})[0][0].tolist() == [2, 3, 4]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "../model/weights.bin"}, "outside the model's folder"),
        ({"location": "{folder}/weights.bin"}, "outside the model's folder"),
        ({"location": "absent.bin"}, "no such file"),
        ({"offset": "8"}, "bytes 8 to 20 of 'weights.bin', which has 16"),
        ({"offset": "-4"}, "bytes -4 to 8"),
        ({"length": "400"}, "bytes 4 to 404"),
        ({"length": "8"}, "needs 12 bytes, but has 8"),
        ({"length": "many"}, "many"),
    ],
)
def test_bad_external_data(entries, message, tmp_path):
    entries = {key: value.format(folder=tmp_path / "model") for key, value in entries.items()}
    with pytest.raises(ModelError, match=f"tensor 'w'.*{message}"):
        import_onnx(save_with_external_weights(tmp_path / "model", **entries))


def test_external_data_needs_a_path(tmp_path):
    with pytest.raises(ModelError, match="only when the model is a path"):
        import_onnx(onnx.load(save_with_external_weights(tmp_path / "model"), load_external_data=False))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "a path, bytes or an onnx.ModelProto, not NoneType"),
        (type("Module", (), {"state_dict": dict})(), "torch.onnx.export"),
        ("hf://owner/repo/model.onnx", "Only the command"),
        (b"PK\x03\x04\x14\x00", "planish.load"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "web page"),
    ],
)
def test_what_is_taken_for_a_model_is_told_apart(source, message):
    with pytest.raises(ModelError, match=message):
        import_onnx(source)


def test_nodes_may_come_in_any_order_but_not_in_a_cycle():
    header = '<ir_version: 10, opset_import: ["" : 21]> g (float[2] x, bool c) => (float[2] y)'
    branch = "g () => (float[2] z) { z = Neg(b) }"
    nodes = f"y = If<then_branch = {branch}, else_branch = {branch}>(c) b = Add(a, a) a = Abs(x)"
    engine = planish.compile(onnx.parser.parse_model(f"{header} {{ {nodes} }}"))
    assert engine.run({"x": [1.0, -2.0], "c": True})["y"].tolist() == [-2, -4]
    with pytest.raises(planish.ModelError, match="before anything defines it"):
        planish.compile(onnx.parser.parse_model(f"{header} {{ y = Neg(a) a = Add(x, y) }}"))
