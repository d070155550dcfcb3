"""Strategies that draw a Ragged beside the list of NumPy arrays that it must equal."""

import math
from itertools import pairwise

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

from planish.interface.ragged import Ragged

DTYPES = st.sampled_from([np.float32, np.int64, np.uint8, ml_dtypes.bfloat16])
SIZES = st.sampled_from([2, 3, 1, 5, 4, 0])


def assert_holds(ragged, pieces):
    assert len(ragged) == len(pieces)
    assert ragged.sizes.tolist() == [list(piece.shape) for piece in pieces]
    for got, want in zip(ragged.unbind(), pieces, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def numbered(shape, dtype, first=1):
    return np.arange(first, first + math.prod(shape)).astype(dtype).reshape(shape)


@st.composite
def piece_lists(draw):
    dtype, rank = draw(DTYPES), draw(st.sampled_from([2, 3, 1, 0]))
    extents = [draw(st.none() | SIZES) for _ in range(rank)]
    shapes = [[draw(SIZES) if extent is None else extent for extent in extents] for _ in range(draw(SIZES))]
    return [numbered(shape, dtype, 50 * at + 1) for at, shape in enumerate(shapes)]


@st.composite
def batches(draw):
    """From a list, or from rows that lie in memory in any order."""
    if draw(st.booleans()):
        pieces = draw(piece_lists())
        return Ragged(pieces), pieces
    boundaries = np.cumsum([0, *draw(st.lists(SIZES, max_size=5))])
    shape = [boundaries[-1], *draw(st.lists(SIZES, max_size=2))]
    steps = [draw(st.sampled_from([1, 1, 2, -1])) for _ in shape]
    whole = numbered([size * abs(step) for size, step in zip(shape, steps)], draw(DTYPES))
    values = whole.copy(draw(st.sampled_from("CF")))[tuple(slice(None, None, step) for step in steps)]
    pieces = [values[start:stop].copy() for start, stop in pairwise(boundaries)]
    return Ragged.from_offsets(values, boundaries), pieces


def cut(pieces, dim, part):
    """`part` turns a size into the slice of it that is kept."""
    if dim == 0:
        return pieces[part(len(pieces))]
    return [piece[(slice(None),) * (dim - 1) + (part(piece.shape[dim - 1]),)] for piece in pieces]


@st.composite
def view(draw, ragged, pieces):
    dim = draw(st.integers(-ragged.ndim, ragged.ndim - 1))
    kind = draw(st.sampled_from(["chunk", "slice"] + ["split"] * (ragged.shape[dim] is not None)))
    if kind == "slice":
        index = draw(st.slices(len(pieces)))
        return ragged[index], pieces[index]
    if kind == "split":
        size = ragged.shape[dim]
        cuts = [0, *sorted(draw(st.lists(st.integers(0, size), max_size=2))), size]
        at = draw(st.integers(0, len(cuts) - 2))
        return ragged.split(np.diff(cuts), dim)[at], cut(pieces, dim % ragged.ndim, lambda _: slice(*cuts[at : at + 2]))
    n = draw(st.sampled_from([2, 3, 4, 1]))
    parts = ragged.chunk(n, dim)
    at = draw(st.integers(0, len(parts) - 1))
    return parts[at], cut(pieces, dim % ragged.ndim, lambda size: slice(at * -(-size // n), (at + 1) * -(-size // n)))


@st.composite
def views(draw, cases):
    """Views of views, up to three deep."""
    case = draw(cases)
    for _ in range(draw(st.integers(0, 3))):
        case = draw(view(*case))
    return case
