"""Which weights have a structure that a plain product respects and a paired one would blur.

Trained weights look random, and for those both round alike. Designed ones may shield an output from an input of any
size, or give exact sums. They may also have been merged with a trained sibling, so every line is looked at.
"""

import numpy as np

from planish.ir.types import F64, Array

# A weight this far below the others of its lines is a gap, as in a filter bank, a selection or a pruned matrix.
_GAP = 2.0**-12
# The share that is allowed in all, which is ten times that of normal numbers, and in any one line.
_MOST_GAPS, _MOST_GAPS_IN_LINE = 0.003, 0.5
# A line that is so much smaller than the largest has died in training, and its weights are noise.
_DEAD = 2.0**-40
# Weights that have so few bits between them are in fixed point.
_FIXED_BITS = 12
# The mean magnitude over the root mean square: 0.80 if normal, 0.87 if uniform, and 0.90 for the waves of a Fourier or
# cosine transform, whose plain sums stay small on the way.
_MOST_EVEN = 0.885
# About so many depths tell of a column, and columns of a depth.
_SAMPLED = 64


def has_structure(weights: Array, depth_sizes: Array, column_sizes: Array) -> bool:
    """For [depth, columns], whose magnitudes are about the products of those sizes."""
    depths, columns = (np.flatnonzero(sizes > sizes.max() * _DEAD) for sizes in (depth_sizes, column_sizes))
    some_depths, some_columns = (lines[:: len(lines) // _SAMPLED | 1] for lines in (depths, columns))

    def evened(depths: Array, columns: Array) -> Array:
        usual = np.outer(depth_sizes[depths], column_sizes[columns])
        return np.asarray(np.abs(weights[np.ix_(depths, columns)]) / usual)

    by_column, by_depth = evened(some_depths, columns), evened(depths, some_columns)
    size = np.sqrt(np.square(by_column, dtype=F64).mean())
    gaps = (by_column < size * _GAP).mean(axis=0), (by_depth < size * _GAP).mean(axis=1)
    if gaps[0].mean() > _MOST_GAPS or max(map(np.max, gaps)) > _MOST_GAPS_IN_LINE:
        return True
    evenness = by_depth.mean(axis=0) / np.sqrt(np.square(by_depth).mean(axis=0))
    sample = weights[np.ix_(some_depths, some_columns)]
    return np.median(evenness) > _MOST_EVEN or _is_fixed_point(sample) or _counts(weights)


def _is_fixed_point(sample: Array) -> bool:
    steps = np.ldexp(sample, _FIXED_BITS - np.frexp(np.abs(sample).max())[1])
    return bool((steps == np.rint(steps)).all())


def _counts(weights: Array) -> bool:
    """Whether any column has only whole numbers, and not only zeros."""
    suspects = weights[:, weights[0] == np.rint(weights[0])]
    return bool(suspects[:, (suspects == np.rint(suspects)).all(axis=0)].any())
