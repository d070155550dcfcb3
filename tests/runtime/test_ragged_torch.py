"""Ragged is held to torch.nested, torch.chunk and torch.split."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ragged_cases import assert_holds, batches, piece_lists, views

from planish.errors import InputError, UnsupportedError
from planish.interface.ragged import Ragged

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
many = settings(max_examples=100, deadline=None, derandomize=True)


def tensor(array):
    return torch.from_numpy(array.astype(np.float64)).to(getattr(torch, array.dtype.name))


def contents(pieces):
    return [(tuple(piece.shape), piece.tolist()) for piece in pieces]


def address(piece):
    return piece.ctypes.data if isinstance(piece, np.ndarray) else piece.data_ptr()


def assert_shares(ragged, nested):
    assert contents(ragged) == contents(nested.unbind())
    assert str(nested.dtype) == f"torch.{ragged.dtype}"
    assert all(address(ours) == address(theirs) for ours, theirs in zip(ragged, nested.unbind()) if ours.size)


@many
@given(views(batches()), st.sampled_from([None, torch.strided]))
def test_to_torch_and_back_share_the_buffer(case, layout):
    ragged, pieces = case
    nested = ragged.to_torch(layout=layout)
    back = Ragged.from_torch(nested)
    assert_holds(back, pieces)
    assert back.dtype == ragged.dtype
    if pieces:
        assert_shares(ragged, nested)
        assert_shares(back, nested)


@many
@given(views(batches()), st.sampled_from([None, torch.strided, torch.jagged]))
def test_torch_computes_with_the_result(case, layout):
    ragged, pieces = case
    if layout == torch.jagged and (ragged.ndim == 1 or ragged.shape.count(None) > 1):
        with pytest.raises(InputError, match="does not fit the jagged layout"):
            ragged.to_torch(layout=layout)
    elif any(piece.size for piece in pieces):
        nested = ragged.to_torch(layout=layout)
        assert layout in (None, nested.layout)
        assert contents((nested * 2).unbind()) == contents(tensor(piece) * 2 for piece in pieces)
        if ragged.ndim > 1 and (nested.layout == torch.strided or nested.is_contiguous()):
            assert nested.contiguous().to_padded_tensor(1).tolist() == ragged.to_padded(1).tolist()


@many
@given(piece_lists(), st.booleans())
def test_from_strided(pieces, transpose):
    nested = torch.nested.nested_tensor(list(map(tensor, pieces)))
    if transpose and nested.dim() > 2:
        nested, pieces = nested.transpose(1, -1), [piece.swapaxes(0, -1) for piece in pieces]
    assert_holds(Ragged.from_torch(nested), pieces)
    assert_shares(Ragged.from_torch(nested), nested)


@many
@given(views(batches()), st.data())
def test_chunk_and_split_follow_torch(case, data):
    ragged, pieces = case
    dim, n = data.draw(st.integers(0, ragged.ndim - 1)), data.draw(st.integers(1, 7))
    for name in ["chunk", "split"] if ragged.shape[dim] is not None else ["chunk"]:
        parts, cut = getattr(ragged, name)(n, dim), getattr(torch, name)
        if ragged.shape[dim] is None:
            assert len(parts) == n
        else:
            assert [part.shape[dim] for part in parts] == list(map(len, cut(torch.empty(ragged.shape[dim]), n)))
        for at, piece in enumerate(pieces if dim else []):
            want = contents(cut(tensor(piece), n, dim - 1))
            assert contents(part[at] for part in parts[: len(want)]) == want
            assert all(part[at].shape[dim - 1] == 0 for part in parts[len(want) :])


def jagged(values, offsets=(0, 2, 2, 7), lengths=None):
    lengths = lengths and torch.tensor(lengths)
    return torch.nested.nested_tensor_from_jagged(values, torch.tensor(offsets, dtype=torch.int32), lengths)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e5m2, torch.bool])
@pytest.mark.parametrize(
    "nest",
    [
        jagged,
        lambda values: jagged(values, (1, 3, 4, 7), (1, 0, 2)),
        lambda values: jagged(values).transpose(1, 2),
        lambda values: jagged(values).chunk(2, -1)[1],
        lambda values: torch.nested.narrow(values, 1, torch.arange(7) % 2, torch.arange(7) % 3, layout=torch.jagged),
    ],
)
def test_jagged_tensors_come_and_go_without_a_copy(nest, dtype):
    nested = nest(torch.arange(7 * 3 * 4).reshape(7, 3, 4).to(dtype))
    ragged = Ragged.from_torch(nested)
    assert_shares(ragged, nested)
    assert ragged.to_torch().layout == torch.jagged
    assert_shares(ragged, ragged.to_torch())


def test_views_of_strided_tensors_and_gradients():
    nested = torch.nested.nested_tensor([torch.rand(2, 3, 4), torch.rand(5, 1, 4)], requires_grad=True)
    for view in nested.chunk(2, -1)[1], nested.select(3, 1), nested.transpose(1, 2):
        assert_shares(Ragged.from_torch(view), view)
    learned = jagged(torch.rand(7, 2, requires_grad=True))
    assert_shares(Ragged.from_torch(learned), learned)


def test_the_layout_is_jagged_where_that_needs_no_copy():
    ragged = Ragged([np.ones((2, 3)), np.ones((4, 3))])
    assert ragged.to_torch().is_contiguous()
    assert ragged.to_torch().offsets().tolist() == [0, 2, 6]
    assert ragged[::-1].to_torch().layout == torch.strided
    assert ragged[:0].to_torch().shape[::2] == (0, 3)


@pytest.mark.parametrize("values", [np.frombuffer(bytes(range(3)), np.uint8), np.arange(3, dtype=">f4")])
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_memory_that_torch_cannot_share_is_copied(values, layout):
    nested = Ragged.from_offsets(values, [0, 1, 3]).to_torch(layout=layout)
    assert [piece.tolist() for piece in nested.unbind()] == [[0], [1, 2]]
    assert not np.shares_memory(nested.unbind()[0].numpy(), values)


def test_bad_input_is_named():
    with pytest.raises(InputError, match="not a plain Tensor"):
        Ragged.from_torch(torch.ones(2, 3))
    with pytest.raises(InputError, match=r"piece 1 .* start 2 and length 7, .* 0 to 7"):
        Ragged.from_torch(jagged(torch.ones(7), (0, 2, 9)))
    with pytest.raises(InputError, match="not 'jagged'"):
        Ragged([[1]]).to_torch(layout="jagged")
    with pytest.raises(UnsupportedError, match="int4"):
        Ragged([np.ones(2, ml_dtypes.int4)]).to_torch()
