"""Ragged is held to a plain list of NumPy arrays."""

import copy
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ragged_cases import assert_holds, batches, piece_lists, views

from planish.errors import InputError, PlanishError
from planish.interface.ragged import Ragged

many = settings(max_examples=100, deadline=None, derandomize=True)


def rows(*lengths):
    return Ragged([np.ones((length, 4), np.float32) for length in lengths])


@many
@given(views(batches()))
def test_attributes_describe_the_pieces(case):
    ragged, pieces = case
    assert_holds(ragged, pieces)
    assert ragged.sizes.shape == ragged.strides.shape == (len(pieces), ragged.ndim - 1)
    for at, piece in enumerate(pieces):
        np.testing.assert_array_equal(ragged[at], piece, strict=True)
        np.testing.assert_array_equal(ragged[np.int64(at - len(pieces))], piece, strict=True)
    if pieces:
        extents = list(zip(*(piece.shape for piece in pieces)))
        assert ragged.shape == (len(pieces), *(sizes[0] if len(set(sizes)) == 1 else None for sizes in extents))
        assert ragged.max_size == tuple(map(max, extents))


@many
@given(views(batches()))
def test_values_are_the_pieces_joined_or_else_the_buffer(case):
    ragged, pieces = case
    if None in ragged.shape[2:]:
        for piece, offset, strides in zip(pieces, ragged.offsets, ragged.strides):
            places = offset + np.tensordot(strides, np.indices(piece.shape), 1)
            np.testing.assert_array_equal(ragged.values[places], piece, strict=True)
    elif pieces:
        np.testing.assert_array_equal(ragged.values, np.concatenate(list(map(np.atleast_1d, pieces))), strict=True)


@many
@given(views(batches()))
def test_to_padded(case):
    ragged, pieces = case
    want = np.full((len(pieces), *ragged.max_size), 1, ragged.dtype)
    for at, piece in enumerate(pieces):
        want[(at, *map(slice, piece.shape))] = piece
    np.testing.assert_array_equal(ragged.to_padded(fill=1), want, strict=True)


@many
@given(batches(), st.data())
def test_a_write_through_a_view_reaches_the_parent_and_nothing_else(case, data):
    view, viewed = data.draw(views(st.just(case)))
    for piece in (*view, *viewed):
        piece[...] = 0
    assert_holds(*case)


@many
@given(views(batches()), st.sampled_from([lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy, Ragged]))
def test_copies_are_equal_and_their_own(case, duplicate):
    ragged, pieces = case
    twin = duplicate(ragged)
    assert_holds(twin, pieces)
    assert (twin.shape, twin.dtype) == (ragged.shape, ragged.dtype)
    for piece in twin:
        piece[...] = 0
    assert_holds(ragged, pieces)


@many
@given(piece_lists())
def test_a_list_is_copied_end_to_end(pieces):
    ragged = Ragged(piece.T for piece in pieces)
    assert ragged.values.ravel().tolist() == [item for piece in pieces for item in piece.T.ravel().tolist()]
    assert ragged.offsets.tolist() == [sum(piece.size for piece in pieces[:at]) for at in range(len(pieces))]
    assert not any(np.shares_memory(*pair) for pair in zip(ragged, pieces))


@many
@given(st.integers(0, 4), st.integers(0, 5), st.sampled_from([(), (0,), (3,), (2, 2)]), st.randoms())
def test_from_padded(batch, tokens, rest, random):
    rng = np.random.default_rng(random.getrandbits(32))
    padded, mask = rng.random((batch, tokens, *rest)), rng.random((batch, tokens)) < 0.6
    for dtype in bool, np.int64, np.float32:
        assert_holds(Ragged.from_padded(padded, mask.astype(dtype)), [row[real] for row, real in zip(padded, mask)])
    lengths = mask.sum(axis=1)
    for form in lengths.tolist(), lengths.astype(np.uint64):
        assert_holds(Ragged.from_padded(padded, form), [row[:length] for row, length in zip(padded, lengths)])


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
@pytest.mark.parametrize("arrange", [lambda x: x, np.transpose, lambda x: x[:, 1::2]])
def test_from_offsets_and_values_do_not_copy(arrange, dtype):
    values = arrange(np.arange(36).reshape(6, 6).astype(dtype))
    ragged = Ragged.from_offsets(values, np.array([0, 2, 2, 6], np.uint8))
    assert_holds(ragged, [values[:2], values[2:2], values[2:]])
    for view in ragged, ragged[1:], ragged.chunk(2, -1)[1]:
        assert np.shares_memory(view.values, values)


@pytest.mark.parametrize("values", [np.broadcast_to(np.arange(3), (4, 3)), np.frombuffer(bytes(4), np.uint8)])
def test_read_only_values_stay_so(values):
    ragged = Ragged.from_offsets(values, [0, 1, 4])
    assert_holds(ragged, [values[:1], values[1:]])
    assert not ragged[1].flags.writeable


def test_chunk_counts():
    assert [part.shape for part in rows(1, 5).chunk(3, -1)] == [(2, None, 2)] * 2
    assert [part.sizes[:, 0].tolist() for part in rows(1, 5).chunk(4, 1)] == [[1, 2], [0, 2], [0, 1], [0, 0]]
    assert [part.shape for part in rows(1, 5).split([4], 2)] == [(2, None, 4)]


def test_an_empty_batch_keeps_what_is_known():
    values = np.zeros((0, 4), np.int8)
    for empty in Ragged.from_offsets(values, [0]), Ragged.from_padded(np.zeros((0, 7, 4), np.int8), []):
        assert (empty.shape, empty.max_size, empty.dtype) == ((0, None, 4), (0, 4), np.int8)
        assert (empty.values.shape, empty.to_padded().shape) == ((0, 4), (0, 0, 4))
        assert [part.shape for part in empty.split(3, 2)] == [(0, None, 3), (0, None, 1)]
    assert rows(1, 2)[:0].shape == (0, None, 4)
    assert Ragged(values).shape == (0, 4)
    assert (Ragged([]).shape, Ragged([]).dtype, Ragged([]).to_padded().shape) == ((0,), np.float32, (0,))


def test_an_empty_list_takes_the_dtype_of_the_other_pieces():
    np.testing.assert_array_equal(Ragged([[], [7, 8], [9]]).to_padded(-1), [[-1, -1], [7, 8], [9, -1]], strict=True)


@pytest.mark.parametrize("name", ["sizes", "strides", "offsets"])
def test_the_layout_cannot_be_changed(name):
    ragged = rows(2, 3)
    table = getattr(ragged, name)
    with pytest.raises(ValueError, match="read-only"):
        table[0] = 99
    with pytest.raises(ValueError, match="WRITEABLE"):
        table.flags.writeable = True
    with pytest.raises(AttributeError):
        setattr(ragged, name, table)


def test_a_pickled_view_leaves_the_rest_of_the_buffer_behind():
    assert len(pickle.dumps(rows(1, 10_000)[:1])) < 1000


def test_repr():
    assert repr(rows(2, 5)) == "Ragged(shape=(2, None, 4), dtype=float32, sizes=[(2, 4), (5, 4)])"
    assert repr(rows(*range(1000))).endswith("(5, 4), ...])")


@pytest.mark.parametrize("fill", [0.1, -np.inf, np.nan, 3])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.complex64])
def test_a_fill_is_rounded(dtype, fill):
    padded = Ragged([np.ones(0, dtype), np.ones(1, dtype)]).to_padded(fill)
    assert padded[0].tobytes() == np.array(fill).astype(dtype).tobytes()


PADDED = np.zeros((2, 3))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Ragged(3), "not from int"),
        (lambda: Ragged([np.ones(2), np.ones((2, 3))]), r"piece 0 has shape \(2,\), piece 1 \(2, 3\)"),
        (lambda: Ragged([np.ones(2), np.ones(0, np.int8)]), "piece 0 is float64, piece 1 int8"),
        (lambda: Ragged([[[1], [2, 3]]]), "cannot read piece 0"),
        (lambda: Ragged([["a"]]), "numbers or booleans"),
        (lambda: Ragged([None]), "numbers or booleans"),
        (lambda: Ragged.from_offsets(np.ones(5), [0, 4, 2, 5]), "boundary 1 is 4 and then 2"),
        (lambda: Ragged.from_offsets(np.ones(5), np.array([0, 6, 5], np.uint8)), "is 6 and then 5"),
        (lambda: Ragged.from_offsets(np.ones(5), [0, 6]), "0 to 6, but .* 0 to 5"),
        (lambda: Ragged.from_offsets(np.ones(5), [0, 2]), "0 to 2, but .* 0 to 5"),
        (lambda: Ragged.from_offsets(np.ones(5), [2, 5]), "2 to 5, but .* 0 to 5"),
        (lambda: Ragged.from_offsets(np.ones(5), []), r"boundaries \(0,\)"),
        (lambda: Ragged.from_offsets(np.ones(5), [0, 2.5, 5]), "integers, not float64"),
        (lambda: Ragged.from_offsets(1.0, [0]), r"values have shape \(\)"),
        (lambda: Ragged.from_padded(PADDED, [1, 4]), "length 1 is 4, .* 0 to 3"),
        (lambda: Ragged.from_padded(PADDED, [-1, 2]), "length 0 is -1"),
        (lambda: Ragged.from_padded(PADDED, [True, False]), "integers, not bool"),
        (lambda: Ragged.from_padded(PADDED, np.ones((2, 4))), r"\(2, 3\) or .* \(2,\), not \(2, 4\)"),
        (lambda: Ragged.from_padded(PADDED, [[0, 0, 0], [0, 0, -np.inf]]), r"-inf at \(1, 2\)"),
        (lambda: Ragged.from_padded(np.ones(2), [1, 1]), r"shape \(2,\)"),
        (lambda: rows(2, 5).split([1, 2], 2), r"\[1, 2\] add up to 3, .* size 4"),
        (lambda: rows(2, 5).split([], 2), r"sections \[\]"),
        (lambda: rows(2, 5).split([5, -1], 2), r"sections \[5, -1\]"),
        (lambda: rows(2, 5).split(0, 2), "size 0"),
        (lambda: rows(2, 5).split(1.5, 2), "not float"),
        (lambda: rows(2, 5).split(1, 1), "uneven, with sizes from 2 to 5"),
        (lambda: rows(2, 5).chunk(0, 1), "0 chunks"),
        (lambda: rows(2, 5).chunk(2, 3), "dimension 3 .* -3 to 2"),
        (lambda: rows(2, 5).split(2, -4), "dimension -4 .* -3 to 2"),
        (lambda: rows(2, 5)[-3], "index -3 .* batch of 2"),
        (lambda: rows(2, 5)[0, 1], "not tuple"),
        (lambda: rows(2, 5)[::0], "step cannot be zero"),
        (lambda: np.asarray(rows(2, 2)), "to_padded"),
        (lambda: Ragged([np.ones(1, np.uint8)]).to_padded(-1), "uint8 can hold, not -1"),
        (lambda: Ragged([[1]]).to_padded(0.5), "not 0.5"),
        (lambda: Ragged([[1]]).to_padded(np.nan), "not nan"),
        (lambda: Ragged([np.ones(1, np.float16)]).to_padded(-1e9), "float16 can hold"),
        (lambda: rows(2, 5).to_padded([1, 2, 3, 4]), "one number"),
    ],
)
def test_bad_input_is_named(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()


def test_an_index_out_of_range_is_also_what_python_expects():
    with pytest.raises(IndexError) as caught:
        rows(1)[1]
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), PlanishError)


def test_only_the_conversions_need_torch():
    script = """if True:
        import sys
        from planish.interface.ragged import Ragged
        batch = Ragged([[1], [2, 3]])
        assert "torch" not in sys.modules
        sys.modules["torch"] = None
        batch.to_torch()
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert "UnsupportedError: nested tensors need PyTorch" in result.stderr
