import numpy as np
import pytest
from frontends.harness import INT64_MAX, assert_same, check, feed_for, outputs_of, parse

import planish
from planish.frontends.onnx import import_onnx
from planish.ops import If, While


def if_(results, condition, then, otherwise):
    """Each branch is its nodes, whose results are named t and e."""
    return (
        f"{results} = If({condition}) <then_branch = a () => (t) {{ {then} }}, "
        f"else_branch = b () => (e) {{ {otherwise} }}>\n"
    )


def loop(results, operands, state, body, outputs):
    return f"{results} = Loop({operands}) <body = b (int64 i, bool c, {state}) => ({outputs}) {{ {body} }}>\n"


def regions_in(model):
    return [type(node.op) for node in import_onnx(model).walk() if node.regions]


def test_branches_read_outer_values_and_differ_in_size():
    body = if_("z", "c", "t = Concat<axis=0>(x, x)", "e = Relu(x)") + "y = Add(z, z)"
    model = parse("bool[1] c, float[n, 3] x", body)
    check(model, ([1], (2, 3)), ([0], (2, 3)), ([1], (0, 3)))
    assert planish.compile(model).outputs[0].shape[1] == 3


def test_a_known_condition_leaves_no_branch():
    body = "n = Size(x) c = Greater(n, one)" + if_("y", "c", "t = Relu(x)", "e = Neg(x)")
    model = parse("float[2] x", body, constants="int64 one = {1}")
    check(model, [(2,)])
    assert regions_in(model) == []


def test_a_branch_that_cannot_be_built_stops_only_the_runs_that_take_it():
    model = parse("bool c, float[2] x, float[3] z", if_("y", "c", '["{0}"] t = Add(x, z)', "e = Neg(x)"))
    assert_same(outputs_of(model, False, [1, 2], (3,)), [np.float32([-1, -2])])
    with pytest.raises(planish.InputError, match=r"input 'c'.*'\{0\}'.*\(2,\) and \(3,\) do not broadcast"):
        outputs_of(model, True, (2,), (3,))


def test_a_malformed_branch_is_refused_when_building():
    with pytest.raises(planish.ModelError, match="'missing' is used before"):
        planish.compile(parse("bool c, float[2] x", if_("y", "c", "t = Neg(missing)", "e = Neg(x)")))


@pytest.mark.parametrize("reader", ["Identity(z)", "Softmax(z)", "Shape(z)", "ReduceSum<keepdims=0>(z)", "Add(z, x)"])
def test_branches_that_differ_in_rank(reader):
    squeeze = "s = Shape<start=1, end=2>(x) c = Equal(s, one)" + if_("z", "c", "t = Squeeze(x, one)", "e = Identity(x)")
    check(
        parse("float[n, m, 3] x", f"{squeeze} y = {reader}", constants="int64[1] one = {1}"), [(2, 1, 3)], [(2, 2, 3)]
    )


def test_a_reader_that_takes_only_one_rank_settles_it():
    body = if_("z", "c", "t = Flatten(x)", "e = Identity(x)") + "y = Transpose<perm=[1, 0]>(z)"
    model = parse("bool c, float[n, 2, 3] x", body)
    check(model, (True, (4, 2, 3)), oracle="reference")
    assert planish.compile(model).outputs[0].shape == (6, "n")
    with pytest.raises(planish.InputError, match="not an order"):
        outputs_of(model, False, (4, 2, 3))


def test_a_loop_swaps_its_state_and_ends_by_count_by_condition_or_at_once():
    body = "p = Add(b, x) q = Identity(a) seen = Identity(a) d = Less(i, stop)"
    model = parse(
        "int64 m, bool go, int64 stop, float[2] x, float[2] z",
        loop("y, w, all", "m, go, x, z", "float[2] a, float[2] b", body, "d, p, q, float[2] seen"),
        "y, w, all",
    )
    ends = [(3, True, 9), (INT64_MAX, True, 2), (0, True, 9), (-1, True, 9), (5, False, 9), (300, True, 999)]
    check(model, *[(*end, (2,), (2,)) for end in ends])


def test_sizes_that_change_between_rounds():
    body = "p = Concat<axis=1>(a, x) q = Identity(a) r = Neg(k) d = Identity(c)"
    model = parse("int64 m, float[2, n] x", loop("y, z, w", 'm, "", x, x, x', "a, b, k", body, "d, p, q, r"), "y, z, w")
    check(model, (0, (2, 3)), (1, (2, 3)), (4, (2, 1)), (2, (2, 0)))
    assert planish.compile(model).outputs[2].shape == (2, "n")


def test_what_is_collected_may_get_its_shape_inside_the_loop_but_must_keep_it():
    body = "row = Gather(a, i) s = NonZero(row) b = Identity(a) d = Identity(c)"
    model = parse("int64 m, float[n, 3] x", loop("z, y", 'm, "", x', "a", body, "d, b, s"))
    check(model, (2, [[1, 0, 1], [0, 1, 1]]))
    with pytest.raises(planish.InputError, match="an axis of 2 is followed by one of 1"):
        outputs_of(model, 2, [[1, 0, 1], [0, 0, 1]])


def test_nested_loops_and_branches():
    step = "more = Less(j, i)" + if_("grown", "more", "t = Concat<axis=0>(u, x)", "e = Neg(u)") + "f = Identity(k)"
    inner = f'p = Loop(m, "", a) <body = g (int64 j, bool k, u) => (f, grown) {{ {step} }}> d = Identity(c)'
    model = parse("int64 m, float[n] x", loop("y", 'm, "", x', "a", inner, "d, p"))
    check(model, (0, (2,)), (1, (2,)), (4, (3,)))
    assert regions_in(model) == [If, While, While]


def test_a_short_loop_is_unrolled_where_ranks_change():
    body = loop("y", 'three, "", x', "a", "p = Unsqueeze(a, zero) d = Identity(c)", "d, p")
    model = parse("float[n] x", body, constants="int64 three = {3}, int64[1] zero = {0}")
    assert outputs_of(model, (2,))[0].shape == (1, 1, 1, 2)
    assert regions_in(model) == []


def test_a_body_that_cannot_be_built_allows_zero_trips():
    body = loop("y", 'm, "", x', "a", "p = Add(a, z) d = Identity(c)", "d, p")
    model = parse("int64 m, float[2] x, float[3] z", body)
    assert_same(outputs_of(model, 0, [1, 2], (3,)), [np.float32([1, 2])])
    with pytest.raises(planish.InputError, match="do not broadcast"):
        outputs_of(model, 1, (2,), (3,))


SCAN_BODY = "body = b (s, p, q) => (t, u, v) { r = Mul(p, q) t = Add(s, r) u = Identity(t) v = Neg(p) }"


def test_scan_along_any_axis_in_any_direction():
    settings = (
        "num_scan_inputs=2, scan_input_axes=[1, -1], scan_input_directions=[1, 0], "
        "scan_output_axes=[-1, 0], scan_output_directions=[0, 1]"
    )
    model = parse(
        "float[n] h, float[n, k] x, float[n, m] z", f"y, a, b = Scan<{settings}, {SCAN_BODY}>(h, x, z)", "y, a, b"
    )
    check(model, [(2,), (2, 3), (2, 3)], [(1,), (1, 1), (1, 1)])
    assert [y.shape for y in outputs_of(model, (2,), (2, 0), (2, 0))] == [(2,), (2, 0), (0, 2)]
    with pytest.raises(planish.InputError, match="axes of 3 and 4"):
        outputs_of(model, (2,), (2, 3), (2, 4))


def test_the_old_scan_has_a_batch_with_lengths():
    body = f"y, a, b = Scan<num_scan_inputs=2, directions=[1, 0], {SCAN_BODY}>(lengths, h, x, x)"
    model = parse("int64[n] lengths, float[n, 2] h, float[n, k, 2] x", body, "y, a, b", opset=8)
    check(model, ([3, 1], (2, 2), (2, 3, 2)))
    with pytest.raises(planish.InputError, match=r"holds 4, outside 0\.\.3"):
        planish.compile(model).run(feed_for(model, [4], (1, 2), (1, 3, 2)))


def test_the_shape_of_a_result_of_two_ranks_shapes_others():
    body = f"""
        {if_("z", "c", "t = Squeeze(x, axis)", "e = Identity(x)")}
        like = Shape(z) zeros = ConstantOfShape(like) spread = Expand(level, like) again = Reshape(x, like)"""
    inputs = "bool c, float[b, n, t] x, float[1] level"
    model = parse(inputs, body, "zeros, spread, again", constants="int64[1] axis = {1}")
    check(model, [True, (2, 1, 3), (1,)], [False, (2, 4, 3), (1,)])


@pytest.mark.parametrize("pieces", ["x, z", "z, x"])
def test_a_placeholder_for_nothing_need_not_fit_a_concat(pieces):
    body = f"{if_('z', 'c', 't = Identity(more)', 'e = Identity(none)')} y = Concat <axis = 0> ({pieces})"
    model = parse("bool c, float[n, 4] x, float[m, k] more", body, constants="float[0, 0] none = {}")
    check(model, [True, (2, 4), (3, 4)], [False, (2, 4), (3, 4)], [True, (2, 4), (0, 7)])
    with pytest.raises(planish.InputError, match="cannot concatenate"):
        outputs_of(model, True, (2, 4), (2, 6))


@pytest.mark.parametrize(("state", "result"), [("total", "next"), ("sum", "total")])
def test_a_bodys_own_names_do_not_order_the_nodes_around_it(state, result):
    body = f"""
        total = Scan <num_scan_inputs = 1, body = b (float[3] {state}, float[3] row) => (float[3] {result}) {{
            {result} = Add({state}, row) }}> (zeros, negated)
        y = Abs(total) negated = Neg(x)"""
    model = parse("float[t, 3] x", body, constants="float[3] zeros = {0, 0, 0}")
    np.testing.assert_array_equal(outputs_of(model, [[1, 2, 3], [4, 5, -6]])[0], [5, 7, 3])
