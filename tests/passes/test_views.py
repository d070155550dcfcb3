import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from passes.harness import B, S, T, assert_becomes, assert_stays, graph_of, nodes_of, optimized, tensor, weights

from planish.errors import InputError
from planish.ir import dims
from planish.ir.types import BOOL, F32, I64
from planish.ops import Conv, Gather, WindowAxis
from planish.ops.build import broadcast, cast, concat, gather, iota, matmul, reshape, sliced, transpose
from planish.ops.folding import constant
from planish.ops.interpreter import interpret
from planish.passes import optimize


def test_reshapes_merge():
    assert_becomes(lambda x: reshape(reshape(x, (B * 2, 3)), (B, 3, 2)), lambda x: reshape(x, (B, 3, 2)), tensor(B, 6))


def test_transpositions_merge():
    assert_becomes(
        lambda x: transpose(transpose(x, (1, 2, 0)), (0, 2, 1)), lambda x: transpose(x, (1, 0, 2)), tensor(B, T, 5)
    )


def test_transposition_between_a_merge_and_a_split():
    assert_becomes(
        lambda k: reshape(transpose(reshape(k, (B * 2, T, 5)), (0, 2, 1)), (B, 2, 5, T)),
        lambda k: transpose(k, (0, 1, 3, 2)),
        tensor(B, 2, T, 5),
    )


def test_transpositions_around_a_reshape_that_cuts_across_axes_stay():
    assert_stays(lambda x: transpose(reshape(transpose(x, (1, 0)), (2, 3)), (1, 0)), tensor(2, 3))


def test_moving_an_axis_of_one_is_a_reshape():
    assert_becomes(lambda x: transpose(x, (1, 0, 2)), lambda x: reshape(x, (1, B, 4)), tensor(B, 1, 4))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.data())
def test_any_chain_of_views_keeps_its_meaning(data):
    factors = data.draw(st.lists(st.sampled_from([1, 2, 2, 3, B, T]), min_size=1, max_size=5))

    def regrouped():
        order = data.draw(st.permutations(factors))
        cuts = sorted(data.draw(st.lists(st.integers(0, len(order)), max_size=4)))
        return [dims.product(order[i:j]) for i, j in zip([0, *cuts], [*cuts, None])]

    def chain(x):
        for kind in data.draw(st.lists(st.sampled_from("rrrtttbsn"), min_size=2, max_size=7)):
            axis = data.draw(st.integers(0, x.rank - 1))
            if kind == "r" and x.type.size == dims.product(factors):
                x = reshape(x, regrouped())
            elif kind == "t":
                x = transpose(x, data.draw(st.permutations(range(x.rank))))
            elif kind == "b":
                x = broadcast(x, [2 if size == 1 and i == axis else size for i, size in enumerate(x.shape)])
                factors.extend([2] * (x.type.size != dims.product(factors)))
            elif kind == "s" and isinstance(size := x.shape[axis], int):
                x = sliced(x, axis, size - 1, math.ceil(size / 2), -2)
            elif kind == "n":
                x = -x
        return x

    optimized(chain, tensor(*factors))


def test_slices_of_one_axis_merge():
    assert_becomes(lambda x: sliced(sliced(x, 1, 8, 5, -2), 1, 1, 2, 3), lambda x: sliced(x, 1, 6, 2, -6), tensor(B, 9))
    assert_stays(lambda x: sliced(sliced(x, 0, 1, 2), 1, 1, 2), tensor(4, 4))


def test_a_slice_inside_one_piece_skips_the_concat():
    types = tensor(T), tensor(S)
    assert_becomes(lambda x, y: sliced(concat([x, y], 0), 0, T, S), lambda x, y: y, *types)
    assert_stays(lambda x, y: sliced(concat([x, y], 0), 0, 0, S), *types)


def test_adjacent_slices_rejoin():
    types = tensor(B, 6), tensor(B, 2)
    assert_becomes(
        lambda x, y: concat([sliced(x, 1, 0, 2), sliced(x, 1, 2, 4), y], 1), lambda x, y: concat([x, y], 1), *types
    )
    assert_stays(lambda x, y: concat([sliced(x, 1, 2, 4), sliced(x, 1, 0, 2), y], 1), *types)
    assert_stays(lambda x, y: concat([sliced(x, 1, 0, 2), sliced(x, 1, 3, 2), y], 1), *types)
    assert_stays(lambda x, y: concat([sliced(x, 1, 0, 2), sliced(x, 1, 2, 2)], 0), *types)


def test_nested_concats_flatten_unless_the_inner_one_is_needed():
    types = tensor(2, 2), tensor(2, 2), tensor(2, 4)
    assert_becomes(lambda x, y, z: concat([concat([x, y], 1), z], 1), lambda *all: concat(all, 1), *types)
    assert_stays(lambda x, y, z: concat([concat([x, y], 1), z], 0), *types)
    assert_stays(lambda x, y, z: [concat([concat([x, y], 1), z], 1), concat([x, y], 1)], *types)


def padded(x, axis, before, after, value=0.0):
    sides = [broadcast(constant(value, F32), (*x.shape[:axis], n, *x.shape[axis + 1 :])) for n in (before, after)]
    return concat([sides[0], x, sides[1]], axis)


def conv(x, before=(1, 0), channels=2):
    window = WindowAxis(3, 1, 1, before[0], T + 2), WindowAxis(2, 2, 1, before[1], 3)
    return Conv(window)(x, weights(4, channels, 3, 2))


def test_zero_padding_goes_into_the_window():
    x = tensor(B, 2, T, 4)
    assert_becomes(lambda x: conv(padded(padded(x, 2, 2, 1), 3, 1, 1)), lambda x: conv(x, (3, 1)), x)
    assert_stays(lambda x: conv(padded(x, 2, 2, 1, value=1.0)), x)
    assert_stays(lambda x: conv(padded(x, 1, 1, 1), channels=4), x)


def test_a_flattened_product_gets_its_axes_back():
    def flattened(x, bias):
        return reshape(matmul(reshape(x, (6, 4)), weights(4, 5)) + bias, (2, 3, 5))

    x = tensor(2, 3, 4)
    assert_becomes(
        lambda x: flattened(x, weights(1, 5)), lambda x: matmul(x, weights(4, 5)) + reshape(weights(1, 5), [5]), x
    )
    assert_stays(lambda x: flattened(x, weights(6, 1)), x)
    assert_stays(lambda x: flattened(x, weights(6, 5)), x)


def test_a_mask_is_computed_before_it_is_expanded():
    assert_becomes(
        lambda mask: (1 - cast(broadcast(mask, (B, 2, T, T)), F32)) * -1e4,
        lambda mask: broadcast((1 - cast(mask, F32)) * -1e4, (B, 2, T, T)),
        tensor(B, 1, 1, T, dtype=BOOL),
    )


def test_a_broadcast_that_its_reader_implies_goes():
    assert_becomes(lambda x, y: broadcast(x, (B, T)) + y, lambda x, y: x + y, tensor(T), tensor(B, T))


def test_a_broadcast_that_may_stretch_at_run_time_still_does():
    graph = optimize(graph_of(lambda x, y: broadcast(x, (2, T)) + y, tensor(1, S), tensor(T)))
    result = interpret(graph, {"x0": np.ones((1, 1), F32), "x1": np.arange(3, dtype=F32)})
    assert result["y0"].tolist() == [[1, 2, 3]] * 2


def test_a_gather_by_counting_is_a_view():
    assert_becomes(
        lambda x: gather(x, 0, broadcast(iota(B, 2), (B, 1, T)), broadcast(iota(T), (B, 1, T))),
        lambda x: reshape(x, (B, 1, T)),
        tensor(B, T),
    )
    assert_becomes(lambda x, _: gather(x, 0, iota(T) + 2), lambda x, _: sliced(x, 0, 2, T), tensor(9, 2), tensor(T))
    assert_becomes(lambda x: gather(x, 1, constant(-1)), lambda x: reshape(sliced(x, 1, 4, 1), [B]), tensor(B, 5))
    assert_becomes(
        lambda x, _: gather(x, 0, sliced(constant(np.arange(9)[None]), 1, 0, T)),
        lambda x, _: reshape(sliced(x, 0, 0, T), (1, T, 2)),
        tensor(9, 2),
        tensor(T),
    )


@pytest.mark.parametrize(
    "picked",
    [
        lambda x: gather(x, 0, iota(3), iota(3)),
        lambda x: gather(x, 0, iota(3), iota(3, 1)),
        lambda x: gather(x, 0, iota(3) + -1),
        lambda x: gather(x, 0, constant([0, 2])),
        lambda x: gather(x, 0, iota(T), clamps=True),
        lambda x: gather(x, 0, constant(-1), clamps=True),
    ],
    ids=["diagonal", "crossed", "wrapping", "uneven", "clamped", "clamped below"],
)
def test_other_gathers_stay(picked):
    assert len(nodes_of(optimized(lambda x, y: picked(x), tensor(3, 3), tensor(T)), Gather)) == 1


def test_counting_past_the_end_is_still_an_error():
    graph = optimize(graph_of(lambda x, ids: gather(x, 0, iota(T)), tensor(3), tensor(T, dtype=I64)))
    with pytest.raises(InputError):
        interpret(graph, {"x0": np.zeros(3, F32), "x1": np.zeros(4, I64)})


def test_a_long_chain_of_index_arithmetic_is_not_searched_to_its_end():
    def doubled(x):
        index = iota(3)
        for _ in range(60):
            index = index + index
        return gather(x, 0, index, clamps=True)

    assert nodes_of(optimized(doubled, tensor(5)), Gather)
