"""Fitting the weights of one product to rows like those that it will meet, so that rounding does the least harm.

Three changes of basis leave the product as it is, and take the outliers from both of its factors: the mean row is taken
out, each channel's size is shared evenly between rows and weights, and groups of channels are rotated. Then weights are
rounded a channel at a time, and those still to come make up for each error as far as the rows allow (GPTQ).
"""

from dataclasses import dataclass

import numpy as np

from planish.ir.types import F32, F64, I8, Array
from planish.ops.products import hadamard

_CHANNELS_AT_ONCE = 64
_LEAST_SIZE = 1e-2


def balancing(weights: Array, rows: Array, least: float = _LEAST_SIZE) -> Array:
    """Find the factor for each channel of the rows that, with its weights divided by it, makes the two equally large.

    No channel of the rows counts as less than the share `least` of a usual one, since it may be loud on other inputs.
    """
    factors = np.sqrt(_sizes(weights.T, _LEAST_SIZE) / _sizes(rows, least))
    return np.asarray(factors / np.median(factors), F32)


def _sizes(x: Array, least: float) -> Array:
    """Measure each column. One that is nothing in the samples counts as usual."""
    sizes = np.sqrt(np.einsum("ij,ij->j", x, x, dtype=F64))
    is_live = sizes > 1e-6 * sizes.max()
    usual = np.median(sizes[is_live]) if is_live.any() else 1
    return np.where(is_live, np.maximum(sizes, least * usual), usual)


def turned(x: Array, rotation: int) -> Array:
    """Fill rows up with zeros, and multiply each `rotation` elements by a Hadamard matrix."""
    x = np.pad(x, [(0, 0), (0, -x.shape[1] % rotation)])
    return np.asarray(x.reshape(-1, rotation) @ hadamard(np.eye(rotation, dtype=F32), rotation)).reshape(x.shape)


def inverse(scales: Array) -> Array:
    return np.asarray(np.divide(1, scales, out=np.zeros_like(scales), where=np.abs(scales) > np.finfo(F32).tiny))


@dataclass(frozen=True)
class Feedback:
    """An order of the channels, the busiest first, and how much of each earlier one's error each should take on."""

    order: Array
    shares: Array

    @staticmethod
    def of(rows: Array, damping: float) -> "Feedback":
        """`damping` is added to each channel's energy. Samples are few, so correlations are believed only so far."""
        products = rows.T @ rows
        products[np.diag_indices_from(products)] += damping
        order = np.argsort(-products.diagonal(), kind="stable")
        lower = np.linalg.cholesky(products[np.ix_(order[::-1], order[::-1])])
        return Feedback(order, np.ascontiguousarray((lower / lower.diagonal())[::-1, ::-1].T, F32))

    def rounded(self, weights: Array, scales: Array, lowest: int, highest: int) -> Array:
        """Give int8 codes. Equal blocks of the weights' rows share a row of `scales`."""
        block, inverses = len(weights) // len(scales), inverse(scales)
        errors, codes = weights[self.order], np.empty(weights.shape, I8)
        for first in range(0, len(self.order), _CHANNELS_AT_ONCE):
            last = first + _CHANNELS_AT_ONCE
            wanted = errors[first:last] + self.shares[first:last, :first] @ errors[:first]
            for turn, channel in enumerate(self.order[first:last].tolist(), first):
                exact = wanted[turn - first] + self.shares[turn, first:turn] @ errors[first:turn]
                level = np.minimum(np.maximum(np.rint(exact * inverses[channel // block]), lowest), highest)
                errors[turn] -= level * scales[channel // block]
                codes[channel] = level
        return codes
