"""Which weights may be paired, and the powers of two that even them out."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from planish.backends.cpu.kernels.paired.tile import GROUP, TRIPLES
from planish.ir.types import F32, F64, Array, DType

# A weight this far below the others is a gap. Gaps may shield an output from an input of any size, as in a filter bank
# or a selection, and pairing would not. So only the few are allowed that training leaves: a share of all weights, and
# a share of exact zeros in any one line, unless that line has died away by this factor.
_GAP, _MOST_GAPS, _MOST_ZEROS, _DEAD = 2.0**-12, 0.1, 0.5, 2.0**40
# Weights with so few bits in common may be counting, and a plain product of whole numbers is exact.
_FIXED_BITS = 12
# Sizes are evened out within this factor. Larger weights are left to the plain product.
_MOST_FACTOR, _MOST_SIZE = 2.0**80, 2.0**20
# So many weights at a time stay in the cache from one pass to the next.
_PIECE = 1 << 17
# About so many depths, or columns, tell of the others.
_SAMPLED = 64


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
    if _is_fixed_point(weights) or _has_counting_column(weights):
        return None
    with np.errstate(all="ignore"):
        relative = np.sum([_relative_sizes(piece) for piece in _pieces(weights)], axis=0, dtype=F64)
        if not 0 < relative.max() < np.inf:
            return None
        # Random signs keep x0 x1 and w0 w1 from piling up, as they would for inputs that are all positive.
        signs = np.where(np.random.PCG64(0).random_raw(len(weights)) & 1, F32.type(1), F32.type(-1))
        depths = _factors(relative.max(), relative) * signs
        live, finite = np.abs(depths) < _DEAD, applied(depths)[:, None]
        found = [_measure(piece * finite, live) for piece in _pieces(weights)]
        sizes, crossed, gaps = (np.concatenate(each) for each in zip(*found))
        if not sizes.max() < _MOST_SIZE:
            return None
        unit = 2.0 ** max(np.ceil(np.log2(sizes.max())), 0)
        columns, live_columns = _factors(unit, sizes), sizes * _DEAD > sizes.max()
    if gaps[live_columns].mean() > _MOST_GAPS or _has_hollow_line(weights, live, live_columns):
        return None
    return Balance(depths, columns, float(unit), (crossed * applied(columns).astype(F64) ** 2).astype(F32))


def _has_hollow_line(weights: Array, depths: Array, columns: Array) -> bool:
    if not (zeros := weights == 0).any():
        return False
    zeros = zeros[depths][:, columns]
    return any(zeros.mean(axis=axis).max() > _MOST_ZEROS for axis in range(2))


def crossed_sums(weights: Array, dtype: DType) -> Array:
    """For each column, the sum of w0 w1 over its pairs."""
    groups = weights[: len(weights) // GROUP * GROUP].reshape(-1, GROUP, weights.shape[1])
    firsts, seconds = (groups[:, side : 3 * TRIPLES : 3] for side in range(2))
    return np.asarray(np.einsum("gtc,gtc->c", firsts, seconds, dtype=dtype))


def applied(factors: Array) -> Array:
    return np.where(np.isfinite(factors), factors, 1)


def _is_fixed_point(weights: Array) -> bool:
    sample = weights[:: len(weights) // _SAMPLED | 1, :: weights.shape[1] // _SAMPLED | 1]
    steps = np.ldexp(sample, _FIXED_BITS - np.frexp(np.abs(sample).max())[1])
    return bool((steps == np.rint(steps)).all())


def _has_counting_column(weights: Array) -> bool:
    """Any one of whole numbers counts, since it may be another layer's that has been merged with these."""
    suspects = weights[:, weights[0] == np.rint(weights[0])]
    return bool(suspects[:, (suspects == np.rint(suspects)).all(axis=0)].any())


def _pieces(weights: Array) -> Iterator[Array]:
    step = max(_PIECE // len(weights), GROUP)
    return (weights[:, start : start + step] for start in range(0, weights.shape[1], step))


def _relative_sizes(piece: Array) -> Array:
    """For each depth, the sum of its weights' shares of their columns."""
    sizes = np.abs(piece)
    totals = np.maximum(sizes.sum(axis=0), 1 / _MOST_FACTOR)
    return np.asarray(np.einsum("dc,c->d", sizes, 1 / totals))


def _measure(piece: Array, live: Array) -> tuple[Array, Array, Array]:
    """For each column its root mean square, its w0 w1 and its share of gaps."""
    sizes = np.sqrt(np.einsum("dc,dc->c", piece, piece).astype(F64) / len(piece))
    if (faint := sizes < 2.0**-50).any():  # their squares have underflowed
        sizes[faint] = np.sqrt(np.mean(piece[:, faint].astype(F64) ** 2, axis=0))
    sample = piece[np.flatnonzero(live)[:: len(piece) // _SAMPLED | 1]]
    return sizes, crossed_sums(piece, F64), (np.abs(sample) < sizes * _GAP).mean(axis=0)


def _factors(wanted: float, sizes: Array) -> Array:
    powers = np.minimum(np.exp2(np.rint(np.log2(wanted / sizes))), _MOST_FACTOR)
    return np.where(sizes > 0, powers, np.inf).astype(F32)
