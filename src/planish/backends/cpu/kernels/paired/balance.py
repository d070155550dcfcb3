"""The powers of two that even out a matrix of weights."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from planish.backends.cpu.kernels.paired.structure import has_structure
from planish.backends.cpu.kernels.paired.tile import GROUP, TRIPLES
from planish.ir.types import F32, F64, Array, DType
from planish.ops.products import random_signs

# Sizes are evened out within this factor. Larger weights are left to the plain product.
_MOST_FACTOR, _MOST_SIZE = 2.0**80, 2.0**20
# So many weights at a time stay in the cache from one pass to the next.
_PIECE = 1 << 17


@dataclass(frozen=True)
class Balance:
    """The weights are multiplied by their depth's and their column's factor, and then have about the size `unit`.

    No factor is below 1, so no bit is lost. One of infinity marks a line of zeros.
    """

    depths: Array
    columns: Array
    unit: float
    crossed: Array  # for each column, the sum of w0 w1 over its pairs


def balance_of(weights: Array) -> Balance | None:
    """For [depth, columns]. None if they are not dense and ordinary."""
    with np.errstate(all="ignore"):
        relative = np.sum([_relative_sizes(piece) for piece in _pieces(weights)], axis=0, dtype=F64)
        if not 0 < relative.max() < np.inf:
            return None
        # Random signs keep x0 x1 and w0 w1 from piling up, as they would for inputs that are all positive.
        depths = _factors(relative.max(), relative) * random_signs(len(weights))
        pieces = (piece * applied(depths)[:, None] for piece in _pieces(weights))
        sizes, crossed = map(np.concatenate, zip(*((_sizes(piece), crossed_sums(piece, F64)) for piece in pieces)))
        if not sizes.max() < _MOST_SIZE or has_structure(weights, relative, sizes):
            return None
        unit = 2.0 ** max(np.ceil(np.log2(sizes.max())), 0)
        columns = _factors(unit, sizes)
    return Balance(depths, columns, float(unit), (crossed * applied(columns).astype(F64) ** 2).astype(F32))


def crossed_sums(weights: Array, dtype: DType) -> Array:
    """For each column, the sum of w0 w1 over its pairs."""
    groups = weights[: len(weights) // GROUP * GROUP].reshape(-1, GROUP, weights.shape[1])
    firsts, seconds = (groups[:, side : 3 * TRIPLES : 3] for side in range(2))
    return np.asarray(np.einsum("gtc,gtc->c", firsts, seconds, dtype=dtype))


def applied(factors: Array) -> Array:
    return np.where(np.isfinite(factors), factors, 1)


def _pieces(weights: Array) -> Iterator[Array]:
    step = max(_PIECE // len(weights), GROUP)
    return (weights[:, start : start + step] for start in range(0, weights.shape[1], step))


def _relative_sizes(piece: Array) -> Array:
    """For each depth, the sum of its weights' shares of their columns."""
    sizes = np.abs(piece)
    totals = np.maximum(sizes.sum(axis=0), 1 / _MOST_FACTOR)
    return np.asarray(np.einsum("dc,c->d", sizes, 1 / totals))


def _sizes(piece: Array) -> Array:
    """The root mean square of each column."""
    sizes = np.sqrt(np.einsum("dc,dc->c", piece, piece).astype(F64) / len(piece))
    if (faint := sizes < 2.0**-50).any():  # their squares have underflowed
        sizes[faint] = np.sqrt(np.mean(piece[:, faint].astype(F64) ** 2, axis=0))
    return np.asarray(sizes)


def _factors(wanted: float, sizes: Array) -> Array:
    powers = np.minimum(np.exp2(np.rint(np.log2(wanted / sizes))), _MOST_FACTOR)
    return np.where(sizes > 0, powers, np.inf).astype(F32)
