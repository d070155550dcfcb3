"""Rounding the weights of one product to 4 or 8 bits, with a scale for each block of the depth."""

from dataclasses import dataclass

import numpy as np

from planish.ir.types import F32, F64, U8, Array
from planish.ops import BlockMatMul
from planish.passes.quantization.fitting import Feedback, balancing, inverse, turned

ROTATION = 64
# Shorter blocks cost prompts time and gain next to nothing, since the rotation has left no outliers.
_LONGEST_BLOCK = 256
# Of the mean energy of a channel.
_DAMPING = 0.1
# The same with the rows of first tokens, so that the factorisation holds where only those vary.
_LEAST_DAMPING = 1e-8
# With 4 bits it pays to cut the largest weights off. These shares of a block's extreme are tried.
_REACHES = (1.0, 0.92, 0.84, 0.76, 0.68)
_COLUMNS_AT_ONCE = 4096


@dataclass(frozen=True)
class RoundedWeights:
    """x @ weights is about op((x - mean) * factors, codes, scales, zeros) + bias, with x filled up with zeros."""

    op: BlockMatMul
    mean: Array
    factors: Array
    codes: Array
    scales: Array
    zeros: Array
    bias: Array


def rounded_weights(weights: Array, rows: Array, is_first: Array, bits: int) -> RoundedWeights:
    """The rows of a text's first token are often huge, and so do not count as usual."""
    usual = rows[~is_first].astype(F32)
    mean = usual.mean(0, dtype=F64).astype(F32)
    factors = balancing(weights, usual - mean)

    seen = turned((rows.astype(F32) - mean) * factors, ROTATION).astype(F64)
    depth, half = seen.shape[1], 1 << bits - 1
    block = max(size for size in range(ROTATION, _LONGEST_BLOCK + 1, ROTATION) if depth % size == 0)
    energies = np.einsum("ij,ij->i", seen, seen)
    damping = (_DAMPING * energies[~is_first].sum() + _LEAST_DAMPING * energies.sum()) / depth + 1e-30
    feedback = Feedback.of(seen, damping)

    codes, scales = [], []
    for start in range(0, weights.shape[1], _COLUMNS_AT_ONCE):
        columns = weights[:, start : start + _COLUMNS_AT_ONCE].T
        part = np.ascontiguousarray(turned(columns / (factors * ROTATION), ROTATION).T)
        scales.append(_scales(part.reshape(-1, block, part.shape[1]), bits))
        own = feedback.rounded(part, scales[-1], -half, half - 1).view(U8) + np.uint8(half)
        codes.append(own[0::2] | own[1::2] << 4 if bits == 4 else own)
    op, joined = BlockMatMul(bits, block, rounds_rows=True, rotation=ROTATION), np.concatenate(scales, 1)
    zeros = np.full(joined.shape, half, U8)
    return RoundedWeights(op, mean, factors, np.concatenate(codes, 1), joined, zeros, mean @ weights)


def _scales(blocks: Array, bits: int) -> Array:
    """Choose one for each block and column. Its sign gives the extreme weight the side that has one more code."""
    half, high, low = 1 << bits - 1, blocks.max(1), blocks.min(1)
    whole = np.where(high > -low, high, low) / -np.float32(half - 0.5)
    best, least = whole, np.full_like(whole, np.inf)
    for reach in _REACHES if bits == 4 else ():
        exact = blocks * inverse(whole * reach)[:, None]
        exact -= np.rint(exact).clip(-half, half - 1)
        error = np.einsum("ijk,ijk->ik", exact, exact) * reach**2
        best, least = np.where(error < least, whole * reach, best), np.minimum(error, least)
    return np.asarray(best, F32)
