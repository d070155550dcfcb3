"""Ragged batches into and out of engines."""

import pickle
import re

import numpy as np
import onnx
import pytest
from tiny_encoder import LEAKING, PACKABLE, encoder

import planish
from planish import Ragged

ROWS = [[3, 1, 4, 1, 5], [9], [2, 6, 5]]


def assert_like_each_row_alone(engine, plain):
    outputs = engine.run({"ids": Ragged(ROWS)})
    assert list(outputs) == ["hidden", "first"]
    assert outputs["hidden"].shape == (3, None, 8)
    for row, hidden, first in zip(ROWS, outputs["hidden"], outputs["first"], strict=True):
        alone = plain.run({"ids": [row], "mask": [[1] * len(row)]})
        np.testing.assert_allclose(hidden, alone["hidden"][0], atol=1e-5, strict=True)
        np.testing.assert_allclose(first, alone["first"][0], atol=1e-5, strict=True)


@pytest.fixture(scope="module")
def engine():
    return planish.compile(encoder(PACKABLE), ragged="mask", samples=[{"ids": Ragged(ROWS)}])


@pytest.mark.filterwarnings("error")
def test_ragged_in_and_out_also_after_saving(engine, tmp_path):
    plain = planish.compile(encoder(PACKABLE))
    assert (engine.inputs, engine.outputs) == (plain.inputs, plain.outputs)
    engine.save(tmp_path / "engine")
    for each in (engine, pickle.loads(pickle.dumps(engine)), planish.load(tmp_path / "engine", rebuild=True)):
        assert_like_each_row_alone(each, plain)


def test_a_bad_token_is_blamed_on_its_own_input_alone(engine):
    for feed in {"ids": Ragged([[1, 999], [2]])}, {"ids": [[1, 999]], "mask": [[1, 1]]}:
        with pytest.raises(planish.InputError, match="index 999, from input 'ids', is outside"):
            engine.run(feed)


def test_a_model_of_fixed_length_takes_shorter_rows():
    engine = planish.compile(encoder(PACKABLE), ragged="mask", shapes={"ids": ("b", 16), "mask": ("b", 16)})
    assert_like_each_row_alone(engine, planish.compile(encoder(PACKABLE)))


def test_padded_in_and_out(engine):
    feed = {"ids": [[3, 1, 4], [7, 7, 9], [7, 7, 7]], "mask": [[1, 1, 1], [0, 0, 1], [0, 0, 0]]}
    got, want = engine.run(feed), planish.compile(encoder(PACKABLE)).run(feed)
    np.testing.assert_allclose(got["hidden"], want["hidden"] * np.array(feed["mask"])[..., None], atol=1e-5)
    np.testing.assert_allclose(got["first"], want["first"], atol=1e-5)


def test_an_empty_row_and_an_empty_batch(engine):
    assert engine.run({"ids": Ragged([[1, 2], [], [3]])})["hidden"].sizes.tolist() == [[2, 8], [0, 8], [1, 8]]
    assert len(engine.run({"ids": Ragged(ROWS)[:0]})["hidden"]) == 0


def test_where_padding_has_a_say_the_build_tells_and_ragged_rows_get_none():
    plain = planish.compile(encoder(LEAKING))
    with pytest.warns(UserWarning, match="'leak'"):
        engine = planish.compile(encoder(LEAKING), ragged="mask")
    assert_like_each_row_alone(engine, plain)
    feed = {"ids": [[3, 1, 4], [9, 7, 7]], "mask": [[1, 1, 1], [1, 0, 0]]}
    want = plain.run(feed)["hidden"] * np.array(feed["mask"])[..., None]
    np.testing.assert_allclose(engine.run(feed)["hidden"], want, atol=1e-5)


@pytest.mark.parametrize(
    "ending",
    [
        "last = Constant<value_int = -1>()  z = Gather<axis = 1>(mixed, last)  w = Unsqueeze(z, second)",
        "size = Shape<start = 1>(ids)  w = Cast<to = 1>(size)",
        "z = ReduceMean(flags, second)  w = Unsqueeze(z, second)",
        "z = Cast<to = 1>(ids)  least = ReduceMin(z, second)  w = Unsqueeze(least, second)",
        "last = Constant<value_int = -1>()  z = Gather<axis = 1>(flags, last)  w = Unsqueeze(z, middle)",
        "two = Constant<value_ints = [2]>()  axis = Constant<value_int = 1>()  "
        "z = CumSum<reverse = 1>(gaps, axis)  w = Unsqueeze(z, two)",
    ],
)
def test_a_ragged_row_does_not_depend_on_the_longest_beside_it(ending):
    model = encoder(f"{ending}  hidden = Add(mixed, w)")
    assert_like_each_row_alone(planish.compile(model, ragged="mask"), planish.compile(model))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("names", [("n", "m"), ("b", "m"), ("", "")])
def test_sizes_with_other_names_or_none_are_tied_to_the_mask(names):
    model = encoder(PACKABLE)
    for dim, name in zip(model.graph.input[0].type.tensor_type.shape.dim, names):
        dim.dim_param = name
    engine = planish.compile(model, ragged="mask", samples=[{"ids": [[1, 2]], "mask": [[1, 0]]}])
    assert [port.shape for port in engine.inputs] == [("b", "t")] * 2
    for each in (engine, pickle.loads(pickle.dumps(engine))):
        assert_like_each_row_alone(each, planish.compile(model))
    with pytest.raises(planish.InputError, match="so t = 1, but"):
        engine.run({"ids": [[1, 2]], "mask": [[1]]})


@pytest.mark.filterwarnings("error")
def test_a_mask_that_is_reshaped_to_the_batch_of_the_ids_is_tied():
    model = encoder(PACKABLE)
    model.graph.input[1].name = "given"
    viewed = """g () => () {
        n = Shape<end = 1>(ids)  rest = Constant<value_ints = [-1]>()  to = Concat<axis = 0>(n, rest)
        mask = Reshape(given, to)
    }"""
    for node in reversed(onnx.parser.parse_graph(viewed).node):
        model.graph.node.insert(0, node)
    engine = planish.compile(model, ragged="given", shapes={"ids": ("n", "m")})
    assert_like_each_row_alone(engine, planish.compile(encoder(PACKABLE)))


def test_an_engine_without_token_inputs_says_so():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]>
        unmasked (int64[n, m] ids, bool[b, t] mask) => (y) { y = Neg(ids) }""")
    with pytest.warns(UserWarning, match="No padding could be removed"):
        engine = planish.compile(model, ragged="mask")
    with pytest.raises(planish.InputError, match="none is known to have the sizes of 'mask'"):
        engine.run({"ids": Ragged(ROWS)})


def test_a_tie_keeps_the_range_of_a_size():
    engine = planish.compile(encoder(PACKABLE), ragged="mask", shapes={"ids": ("n", "m")}, dims={"m": (1, 2, 4)})
    with pytest.raises(planish.InputError, match=re.escape("built for 1..4")):
        engine.run({"ids": Ragged(ROWS)})


@pytest.mark.filterwarnings("ignore")
def test_the_queries_of_a_decoder_are_not_tied_to_the_mask():
    model = encoder("asked = Gather(table, questions)  hidden = MatMul(asked, keys)")
    model.graph.input.append(onnx.helper.make_tensor_value_info("questions", onnx.TensorProto.INT64, ["b", "q"]))
    feed = {"ids": [[1, 2, 3]], "mask": [[1, 1, 0]], "questions": [[4, 5, 6, 7]]}
    got, want = (planish.compile(model, ragged=mask).run(feed)["hidden"] for mask in ("mask", None))
    np.testing.assert_allclose(got, want, atol=1e-5)


def test_a_width_that_equals_the_fixed_length_is_not_zeroed():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]>
        pool (float[b, 2, 3] x, bool[b, 2] mask) => (y) <int64[1] tokens = {1}, float[3, 2] w = {1, 1, 1, 1, 1, 1}> {
            total = ReduceSum<keepdims = 0>(x, tokens)
            y = MatMul(total, w)
        }""")
    with pytest.warns(UserWarning, match="No padding could be removed"):
        engine = planish.compile(model, ragged="mask")
    assert engine.run({"x": np.ones((1, 2, 3), np.float32), "mask": [[True, False]]})["y"].tolist() == [[6, 6]]


def test_if_nothing_can_be_packed_the_build_says_so():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]>
        backwards (float[b, t] x, bool[b, t] mask) => (y) <int64 one = {1}> { y = CumSum<reverse = 1>(x, one) }""")
    with pytest.warns(UserWarning, match="No padding could be removed with ragged='mask'"):
        engine = planish.compile(model, ragged="mask")
    assert engine.run({"x": [[1, 2, 4]], "mask": [[True, True, False]]})["y"].tolist() == [[7, 6, 0]]
    assert [row.tolist() for row in engine.run({"x": Ragged([np.float32([1, 2]), np.float32([4])])})["y"]] == [
        [3, 2],
        [4],
    ]


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"ids": Ragged(ROWS), "mask": [[1]]}, "'mask' must be left out"),
        ({"tokens": Ragged(ROWS)}, "input 'ids' is missing; there is no input 'tokens'"),
        ({"ids": Ragged([[1.5], [2.5, 3]])}, "input 'ids' has dtype float64"),
        ({"ids": Ragged([[1], [2, 30]])}, "index 30, from input 'ids'"),
        ({"ids": Ragged([np.ones((1, 2), int), np.ones((1, 3), int)])}, "only its tokens, axis 1, may be uneven"),
    ],
)
def test_a_bad_ragged_feed(engine, feed, message):
    with pytest.raises(planish.InputError, match=re.escape(message)):
        engine.run(feed)


PICTURES = """
    <ir_version: 10, opset_import: ["" : 21]>
    pictures (float[%s, 2, h, w] x, float[%s, 1, 1, 1] gain, float[2, 1, 1] shift) => (y, pooled) {
        scaled = Mul(x, gain)
        y = Add(scaled, shift)
        pooled = GlobalMaxPool(y)
    }"""


@pytest.mark.parametrize("batch", ["n", 1])
def test_any_engine_takes_pictures_piece_by_piece(batch):
    engine = planish.compile(onnx.parser.parse_model(PICTURES % (batch, batch)))
    rng = np.random.default_rng(0)
    pieces = [rng.random((2, h, w), np.float32) for h, w in [(3, 4), (1, 9), (5, 2)]]
    gain, shift = rng.random((3, 1, 1, 1), np.float32), rng.random((2, 1, 1), np.float32)
    outputs = engine.run({"x": Ragged(pieces), "gain": gain, "shift": shift})
    assert (outputs["y"].shape, outputs["pooled"].shape) == ((3, 2, None, None), (3, 2, 1, 1))
    for piece, factor, y, pooled in zip(pieces, gain, outputs["y"], outputs["pooled"], strict=True):
        np.testing.assert_array_equal(y, piece * factor + shift)
        np.testing.assert_array_equal(pooled, y.max((1, 2), keepdims=True))
    empty = engine.run({"x": Ragged(pieces)[:0], "gain": gain[:0], "shift": shift})
    assert (len(empty["y"]), empty["pooled"].shape) == (0, (0, 2, 1, 1))


@pytest.mark.parametrize(
    ("batches", "gains", "channels", "message"),
    [
        ((4, 4), 2, 2, "cannot take a batch of one"),
        (("n", "n"), 3, 2, "input 'x' has a batch of 2, but input 'gain' has one of 3"),
        (("n", "m"), 2, 2, "cannot tell whether input 'gain' has a row for each piece"),
        (("n", "n"), 2, 3, "in piece 1 of the batch, input 'x' has shape (1, 3, 1, 1)"),
    ],
)
def test_a_bad_batch_of_pictures(batches, gains, channels, message):
    engine = planish.compile(onnx.parser.parse_model(PICTURES % batches))
    x = Ragged([np.ones((2, 2, 2), np.float32), np.ones((channels, 1, 1), np.float32)])
    with pytest.raises(planish.InputError, match=re.escape(message)):
        engine.run({"x": x, "gain": np.ones((gains, 1, 1, 1), np.float32), "shift": np.ones((2, 1, 1), np.float32)})
