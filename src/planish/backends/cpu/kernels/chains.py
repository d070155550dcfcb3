"""Deep float32 sums, which are cut into short chains whose totals are carried in float64.

The error of one chain grows with its length, and with terms of one sign it reaches a percent at a million. Where the
cuts fall depends only on the number of terms, so it is the same for every tactic and any number of threads.
"""

from dataclasses import dataclass

from planish.backends.cpu.language import Function, Int, Lanes, Pointer, Val
from planish.ir.types import F32, F64
from planish.ops.products import LONGEST_CHAIN

# The terms in each chain of a deep sum. Carrying a tile costs about as much as twenty of them.
CHAIN = 512


def is_deep(terms: Int) -> Val | bool:
    return terms > LONGEST_CHAIN


@dataclass(frozen=True)
class Carry:
    """The running totals of `count` sums, which is a whole number of vectors."""

    f: Function
    totals: Pointer
    count: Int

    def clear(self) -> None:
        for at in self.f.loop(self.count, step=self._width):
            self.totals[Lanes(at, self._width)] = 0

    def add(self, sums: Pointer) -> None:
        for at in self.f.loop(self.count, step=self._width):
            lanes = Lanes(at, self._width)
            self.totals[lanes] = self.totals[lanes] + sums[lanes].to(F64)

    def deliver(self, out: Pointer, start: Int, count: Int) -> None:
        for at in self.f.loop(count, step=self._width):
            out[Lanes(at, self._width)] = self.totals[Lanes(start + at, self._width)].to(out.dtype)

    @property
    def _width(self) -> int:
        return self.f.target.lanes(F32)
