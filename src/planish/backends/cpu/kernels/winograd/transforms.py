"""The transforms of Winograd's minimal filtering along one axis, derived from its points of interpolation.

`outputs` results of `taps` taps take `points` products: inverse(forward(inputs) * (weight_matrix @ weights)).
The points are 0, pairs of opposite numbers, and infinity. A pair shares its even and its odd sums.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from planish.backends.cpu.language import Val, fma

# The positive member of each pair. With six points, these give half the rounding error of the usual 1 and 2.
_PAIRS = {1: (), 4: (1.0,), 6: (0.75, 1.5), 8: (0.5, 1.0, 2.0)}


@dataclass(frozen=True)
class Transform:
    points: int  # 1 for an axis with one tap, which is left as it is
    taps: int

    @property
    def outputs(self) -> int:
        return self.points - self.taps + 1

    @property
    def _finite(self) -> list[float]:
        return [0.0, *(sign * point for point in _PAIRS[self.points] for sign in (1, -1))]

    def _others(self, point: float | None) -> list[float]:
        return [other for other in self._finite if other != point]

    def weight_matrix(self) -> list[list[float]]:
        rows = [
            [point**tap / float(np.prod([point - other for other in self._others(point)])) for tap in range(self.taps)]
            for point in self._finite
        ]
        return rows if self.points == 1 else [*rows, [float(tap == self.taps - 1) for tap in range(self.taps)]]

    def forward(self, inputs: Sequence[Val]) -> list[Val]:
        if self.points == 1:
            return list(inputs)

        def factors(point: float | None) -> list[float]:
            """Of the polynomial that is zero at all other points, from its lowest power on."""
            return [float(factor) for factor in np.poly(self._others(point))[::-1]]

        results = [_combination(factors(0.0), inputs)]
        for point in _PAIRS[self.points]:
            even, odd = (_combination(factors(point)[parity::2], inputs[parity::2]) for parity in (0, 1))
            results += [even + odd, even - odd]
        return [*results, _combination(factors(None), inputs)]

    def inverse(self, products: Sequence[Val]) -> list[Val]:
        if self.points == 1:
            return list(products)
        at_zero, *paired, at_infinity = products
        pairs = list(zip(paired[::2], paired[1::2]))
        by_parity = [a + b for a, b in pairs], [a - b for a, b in pairs]
        results = [
            _combination([point**power for point in _PAIRS[self.points]], by_parity[power % 2])
            for power in range(self.outputs)
        ]
        results[0] += at_zero
        results[-1] += at_infinity
        return results


@dataclass(frozen=True)
class Strided:
    """A window with a stride is the sum of so many plain ones, each over its own phase of the inputs and taps.

    Their points alternate as their inputs do.
    """

    phase: Transform  # of those with the most taps; any with a single tap take plain products
    taps: int
    stride: int

    @property
    def outputs(self) -> int:
        return self.phase.outputs

    @property
    def points(self) -> int:
        return sum(self.outputs if self._is_single(start) else self.phase.points for start in range(self.stride))

    def _is_single(self, start: int) -> bool:
        return start + self.stride >= self.taps

    def weight_matrix(self) -> list[list[float]]:
        matrix = np.zeros((self.points, self.taps))
        for start in range(self.stride):
            own = matrix[start :: self.stride, start :: self.stride]
            own[...] = 1 if self._is_single(start) else np.array(self.phase.weight_matrix())[:, : own.shape[1]]
        return [[float(factor) for factor in row] for row in matrix]

    def forward(self, inputs: Sequence[Val]) -> list[Val]:
        results = list(inputs)
        for start in range(self.stride):
            if not self._is_single(start):
                results[start :: self.stride] = self.phase.forward(inputs[start :: self.stride])
        return results

    def inverse(self, products: Sequence[Val]) -> list[Val]:
        phases = [products[start :: self.stride] for start in range(self.stride)]
        parts = [own if self._is_single(start) else self.phase.inverse(own) for start, own in enumerate(phases)]
        return [sum(others, first) for first, *others in zip(*parts)]


def _combination(factors: Sequence[float], values: Sequence[Val]) -> Val:
    """A factor of 1 goes first, which saves a multiplication."""
    (factor, value), *others = sorted((term for term in zip(factors, values) if term[0]), key=lambda term: term[0] != 1)
    total = value if factor == 1 else value * factor
    for factor, value in others:
        total = total + value if factor == 1 else total - value if factor == -1 else fma(value, factor, total)
    return total
