"""Which patches Winograd's method may take.

Its transforms mix all inputs of a patch, so each output's error follows the patch's largest values, where the direct
method's follows only those of its own window. A patch passes if none of its windows is much quieter than the whole.
One with a NaN, an infinity or a no-data marker in a corner does not, and neither does the edge of a region of zeros.
"""

import math
from collections.abc import Sequence

import numpy as np

from planish.backends.cpu.language import Int, Kernel, Lanes, Pointer, Val, dot, fma, select, smaller
from planish.backends.cpu.language.values import lane_sums
from planish.ir.tensors import dense_strides
from planish.ir.types import F32, F64, Array
from planish.ops.views import fixed

# The mean energy of a patch's pixels may be this many times that in its quietest window. So an output's error can reach
# eight times what it is on even data.
_MOST_CONTRAST = 64
# Energies are float32. With the loudest channel scaled so, patches from 1e-20 to 1e14 are judged, and others fail.
_LOUDEST, _FAINTEST, _LEAST_ENERGY = 2.0**16, 2.0**-24, 2.0**-100


def channel_scales(weights: Array) -> Array:
    """How much each input channel counts: as much as the weights make of it, but enough to show an overflow."""
    by_channel = weights.reshape(*weights.shape[:2], -1)
    lengths = np.sqrt(np.einsum("oct,oct->c", by_channel, by_channel, dtype=F64))
    return np.asarray(np.maximum(lengths / lengths.max() * _LOUDEST, _FAINTEST), F32)


class Guard:
    """Keeps the energy, or sum of scaled squares, of each pixel of one patch. A vector holds a row of the last axis.

    Along each axis the patch has `points` pixels, and the window of output i has `taps` of them from i * stride on.
    """

    def __init__(
        self, k: Kernel, scales: Pointer, points: Sequence[int], taps: Sequence[int], strides: Sequence[int]
    ) -> None:
        self.k, self.scales, self.points, self.taps, self.strides = k, scales, points, taps, strides
        self.width = 1 << (points[-1] - 1).bit_length()
        self.row_strides = fixed(dense_strides((*points[:-1], self.width)))[:-1]
        self.energies = k.scratch(F32, math.prod(points[:-1]) * self.width)

    def weigh(self, pixels: Sequence[Pointer], channels: int, outer: Sequence[Int], piece: Int) -> None:
        """Find the energies of one row. The pieces of a long window lie on top of each other."""
        k, lanes = self.k, self.k.target.lanes(F32)
        row = [k.variable(0, F32, lanes) for _ in pixels]
        for part in k.vectors(channels, lanes):
            scale = self.scales[part]
            for energy, scaled in zip(row, [pixel[part] * scale for pixel in pixels]):
                energy.value = fma(scaled, scaled, energy.value)
        sums = lane_sums([energy.value for energy in row], self.width)
        self.energies[self._row(outer)] = sums + select(piece > 0, self.energies[self._row(outer)], 0)

    def passes(self, outputs: Sequence[Int]) -> Val:
        """Whether the patch that was last read is fit, given how many outputs it has along each axis."""
        k, width = self.k, self.width
        total, quietest = k.variable(0, F32, width), k.variable(math.inf, F32, width)
        for outer in k.grid(self.points[:-1]):
            total.value = total.value + self.energies[self._row(outer)]
        for output in k.grid(outputs[:-1]):
            corner = [i * stride for i, stride in zip(output, self.strides)]
            rows = [self._row([c + t for c, t in zip(corner, tap)]) for tap in np.ndindex(*self.taps[:-1])]
            columns = _total([self.energies[row] for row in rows])
            shifts = [[min(i * self.strides[-1] + t, width - 1) for i in range(width)] for t in range(self.taps[-1])]
            quietest.value = smaller(quietest.value, _total([columns.shuffle(shift) for shift in shifts]))
        whole, least = total.value.fold(Val.__add__), Lanes(0, width, outputs[-1]).where(quietest.value, math.inf)
        share = math.prod(self.taps) / math.prod(self.points) / _MOST_CONTRAST
        return (whole > _LEAST_ENERGY) & (whole < math.inf) & (whole * share <= least.fold(smaller))

    def _row(self, outer: Sequence[Int]) -> Lanes:
        return Lanes(dot(outer, self.row_strides), self.width)


def _total(terms: Sequence[Val]) -> Val:
    return sum(terms[1:], terms[0])
