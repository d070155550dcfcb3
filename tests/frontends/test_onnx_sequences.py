import pickle

import numpy as np
import pytest
from frontends.harness import assert_same, check, feed_for, outputs_of, parse

import planish
from planish.frontends.onnx import import_onnx

X = "float[n, m] x"


@pytest.mark.parametrize("shape", ["n, m", "3, 4"])
@pytest.mark.parametrize("settings", ["axis=0", "axis=-1", "axis=1, keepdims=0"])
def test_split_into_single_slices(shape, settings):
    check(parse(f"float[{shape}] x", f"y = SplitToSequence<{settings}>(x)"), [(3, 4)])


def test_a_scalar_split_leaves_a_remainder_and_ignores_keepdims():
    model = parse(f"{X}, int64 s", "y = SplitToSequence<axis=1, keepdims=0>(x, s)")
    check(model, ((2, 7), 3), ((2, 2), 5), oracle="reference")
    assert outputs_of(model, (2, 0), 2) == [[]]
    assert [piece.shape for piece in outputs_of(model, (2, 3), 1)[0]] == [(2, 1)] * 3


@pytest.mark.parametrize(("producer", "shape"), [("", (2, 1)), ("pytorch", (2,))])
def test_only_pytorch_means_a_split_of_1_to_drop_the_axis(producer, shape):
    model = parse(X, "y = SplitToSequence<axis=1, keepdims=0>(x, one)", constants="int64 one = {1}")
    model.producer_name = producer
    assert [piece.shape for piece in outputs_of(model, (2, 3))[0]] == [shape] * 3


def test_a_list_of_equal_sizes_gives_pieces_of_a_known_size():
    body = "s = ConstantOfShape<value = int64[1] {1}>(count) y = SplitToSequence<keepdims=0>(x, s)"
    model = parse(f"{X}, int64[1] count", body)
    check(model, ((3, 2), [3]), oracle="reference")
    assert planish.compile(model).outputs[0].shape == (1, "m")
    with pytest.raises(planish.InputError, match="2 parts of 1 do not add up to the axis of 3"):
        outputs_of(model, (3, 2), [2])


@pytest.mark.parametrize("count", ["3", "k"])
def test_a_run_time_list_of_sizes_and_a_run_time_position(count):
    body = "y = SplitToSequence<axis=1, keepdims=0>(x, s) z = SequenceAt(y, p) w = SequenceLength(y)"
    model = parse(f"{X}, int32[{count}] s, int64 p", body, "y, z, w")
    runs = [((2, 5), [2, 0, 3], -1), ((2, 5), [2, 0, 3], 1), ((1, 3), [1, 1, 1], -3)]
    check(model, *runs, *[((2, 4), [4], 0)] * (count == "k"))


@pytest.mark.parametrize(
    ("split", "given", "message"),
    [
        ("int64", 0, "axis of 5 into parts of 0"),
        ("int64[2]", [6, -1], r"negative, but is \(6, -1\)"),
        ("int64[2]", [2, 2], r"\(2, 2\) do not add up to the axis of 5"),
        ("int64[k]", [6, -1], "negative, but holds -1"),
        ("int64[k]", [2, 2], "add up to 4, not to the axis of 5"),
        ("int64[k]", [2**63 - 1, 2**63 - 1, 7], "more than the axis of 5"),
    ],
)
def test_a_bad_split_shows_its_numbers(split, given, message):
    with pytest.raises(planish.InputError, match=message):
        outputs_of(parse(f"{X}, {split} s", "y = SplitToSequence(x, s)"), (5, 1), given)


def test_a_bad_constant_split_is_refused_when_building():
    with pytest.raises(planish.ModelError, match=r"\(2, 2\) do not add up to the axis of 5"):
        planish.compile(parse("float[5] x", "y = SplitToSequence(x, s)", constants="int64[2] s = {2, 2}"))


@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize("settings", ["axis=-1, new_axis=1", "axis=0, new_axis=1", "axis=-1", "axis=0", "axis=1"])
def test_unbind_and_join(keepdims, settings):
    body = f"s = SplitToSequence<axis=1, keepdims={keepdims}>(x) y = ConcatFromSequence<{settings}>(s)"
    model = parse("float[n, m, k] x", body)
    check(model, [(2, 3, 4)], [(1, 2, 1)])
    assert not any(node.regions for node in import_onnx(model).nodes)


@pytest.mark.parametrize("settings", ["axis=0", "axis=1", "axis=1, new_axis=1"])
def test_join_pieces_of_any_number(settings):
    model = parse("seq(float[a, b]) s", f"y = ConcatFromSequence<{settings}>(s)")
    uneven = {"axis=0": [(2, 3), (0, 3), (1, 3)], "axis=1": [(2, 3), (2, 1)]}.get(settings, [(1, 2)])
    check(model, [[(2, 3)] * 3], [uneven])
    for pieces, message in [([], "is empty"), ([(2, 3), (3, 2)], r"\(2, 3\) and \(3, 2\)")]:
        with pytest.raises(planish.InputError, match=message):
            outputs_of(model, pieces)


def test_a_sequence_of_known_length_leaves_no_step():
    body = """s = SplitToSequence(x) t = SequenceInsert(s, z, one) u = SequenceErase(t) v = Identity(u)
        piece = SequenceAt(v, two) y = Relu(piece)"""
    model = parse("float[3, m] x, float[2] z", body, constants="int64 one = {1}, int64 two = {2}")
    check(model, [(3, 4), (2,)])
    assert len(planish.compile(model).steps) == 1


EDITS = "t = SequenceInsert(s, z, p) y = SequenceErase(t, q) w = SequenceAt(y, q) v = Neg(w)"


@pytest.mark.parametrize("source", ["SequenceConstruct(x, z, x)", "SplitToSequence(x)"])
def test_edits_at_run_time_positions_with_pieces_of_two_ranks(source):
    model = parse(f"{X}, float[2] z, int64 p, int64 q", f"s = {source} {EDITS}", "y, v")
    check(model, *[((3, 2), (2,), p, q) for p, q in [(0, 1), (3, 2), (-1, -2), (-3, 0)]])
    for p, q, message in [(4, 0, "4 is outside a sequence of 3"), (0, -5, "-5 is outside a sequence of 4")]:
        with pytest.raises(planish.InputError, match=message):
            outputs_of(model, (3, 2), (2,), p, q)


def test_a_run_time_position_in_a_list():
    body = "s = SequenceConstruct(x, z, x) piece = SequenceAt(s, p) y = Relu(piece)"
    check(parse(f"{X}, float[2, 2] z, int32 p", body), *[((3, 2), (2, 2), p) for p in (0, 1, -1)])


MAP = "y, w = SequenceMap(s, x) <body = b (float[a] p, float[1] q) => (float[a] r, int64[1] t) {r=Add(p,q) t=Shape(p)}>"


def test_map():
    check(parse("seq(float[a]) s, float[1] x", MAP, "y, w"), ([(2,), (0,), (5,)], (1,)), ([], (1,)))
    check(parse("float[1] x, float[n] z", f"s = SequenceConstruct(z, x) {MAP}", "y, w"), [(1,), (3,)])


def test_a_loop_reads_the_sequence_that_it_grows():
    body = """none = SequenceEmpty() y = Loop(m, "", none) <body = b (int64 i, bool c, s) => (d, longer) {
        later = Greater(i, zero)
        new = If(later) <then_branch = a () => (t) { l = SequenceAt(s, last) t = Concat<axis=0>(l, x) },
                         else_branch = b () => (e) { e = Identity(x) }>
        longer = SequenceInsert(s, new) d = Identity(c) }>"""
    model = parse("int64 m, float[2] x", body, constants="int64 zero = {0}, int64 last = {-1}")
    check(model, (0, (2,)), (1, (2,)), (40, (2,)))


def test_branches_give_sequences_of_different_lengths():
    body = """y = If(c) <then_branch = a () => (t) { t = SequenceConstruct(x, x) },
                         else_branch = b () => (e) { e = SplitToSequence(x) }> z = ConcatFromSequence<axis=0>(y)"""
    check(parse(f"bool c, {X}", body, "y, z"), (True, (3, 2)), (False, (3, 2)))


OPTIONAL = parse(
    "optional(float[n]) x, float[2] z, optional(seq(int64[k])) s",
    """c = OptionalHasElement(x) w = Identity(s)
    y = If(c) <then_branch = a () => (t) { g = OptionalGetElement(x) h = Neg(g) t = Optional(h) },
               else_branch = b () => (e) { e = Optional<type = float[n]>() }>""",
    "y, w, c",
)


def test_optionals_at_the_door():
    engine, z = planish.compile(OPTIONAL), np.ones(2, np.float32)
    assert_same(list(engine.run({"z": z}).values()), [None, None, np.array(False)])
    assert_same(list(engine.run({"z": z, "x": z, "s": []}).values()), [-z, [], np.array(True)])
    assert_same(engine.run({"z": z, "x": None, "s": [[1, 2]]})["w"], [np.array([1, 2])])
    ports = [(port.name, port.kind, port.optional, port.shape) for port in engine.inputs]
    assert ports == [("x", "tensor", True, ("n",)), ("z", "tensor", False, (2,)), ("s", "sequence", True, ("k",))]


def test_an_empty_optional_has_no_element():
    with pytest.raises(planish.InputError, match="input 'x': the optional is empty"):
        outputs_of(parse("optional(float[2]) x", "y = OptionalGetElement(x)"), None)


def test_the_door_survives_saving(tmp_path):
    feed = feed_for(OPTIONAL, (3,), (2,), [(1,), (4,)])
    engine = planish.compile(OPTIONAL, samples=[feed])
    engine.save(path := tmp_path / "engine")
    for other in (planish.load(path), planish.load(path, rebuild=True), pickle.loads(pickle.dumps(engine))):
        assert (other.inputs, other.outputs) == (engine.inputs, engine.outputs)
        assert_same(list(other.run(feed).values()), [-feed["x"], feed["s"], np.array(True)])


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"p": 0}, r"'s' is missing(.|\n)*'s' list of float32\[n, 2\]"),
        ({"s": np.zeros((1, 1, 2), np.float32), "p": 0}, "'s' is a ndarray, but the model takes a list"),
        ({"s": [np.zeros((1, 2))], "p": 0}, r"'s\[0\]' has dtype float64"),
        ({"s": [[[1, 2]], [[1, 2, 3]]], "p": 0}, r"'s\[1\]' has shape \(1, 3\)"),
        ({"s": [[1, 2]], "p": 0}, r"'s\[0\]' has shape \(2,\)"),
        ({"s": [[[1, 2]]], "p": 1}, "take input 's' with the values of input 'p': position 1 is outside"),
    ],
)
def test_a_bad_sequence_is_named(feed, message):
    with pytest.raises(planish.InputError, match=message):
        planish.compile(parse("seq(float[n, 2]) s, int64 p", "y = SequenceAt(s, p)")).run(feed)


def test_only_a_kernel_needs_the_rank_of_a_piece():
    check(parse("seq(float[]) s, int64 p", "y = SequenceAt(s, p)"), ([(2, 3), ()], 0), ([(2, 3), ()], 1))
    model = parse("seq(float[]) s, int64 p", "x = SequenceAt(s, p) y = Neg(x)")
    with pytest.raises(planish.UnsupportedError, match="shapes="):
        planish.compile(model)
    assert planish.compile(model, shapes={"s": ("n",)}).run({"s": [[1, 2]], "p": 0})["y"].tolist() == [-1, -2]


def test_sequences_of_strings():
    model = parse("seq(string[n]) s, string[1] x", "y = SequenceInsert(s, x)")
    pieces = planish.compile(model).run({"s": [["a", "b"]], "x": ["c"]})["y"]
    assert [piece.tolist() for piece in pieces] == [["a", "b"], ["c"]]
