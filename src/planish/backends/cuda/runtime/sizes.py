"""The sizes of one run, and all that follows from them for a stretch."""

from collections.abc import Sequence
from dataclasses import dataclass

from planish.backends.cuda.plan import GpuLaunch, GpuStretch
from planish.backends.cuda.runtime.machine import Grid
from planish.ir.dims import Evaluator

# Indices below this can be computed in 32 bits, with room for the lanes of a last tile and for sums of two.
NARROW_LIMIT = 2**30


@dataclass(frozen=True)
class Sized:
    """A stretch whose checks have passed."""

    sizes: Evaluator
    needs: dict[int, int]  # bytes, by slot
    words: list[int]
    wide: bool
    grids: tuple[Grid, ...]
    rounded_grids: tuple[Grid, ...]  # what a capture is made with, so that it serves a whole bucket of sizes

    @staticmethod
    def of(stretch: GpuStretch, launches: Sequence[GpuLaunch], sizes: Evaluator) -> "Sized":
        needs: dict[int, int] = {}
        for slot, size in stretch.allocations:
            needs[slot] = max(needs.get(slot, 0), sizes[size])
        words = [(sizes[size] + 2**63) % 2**64 - 2**63 for _, size in stretch.words]
        wide = any(abs(sizes[extent]) >= NARROW_LIMIT for extent in stretch.extents)
        grids = tuple([sizes.shape(launch.grid) for launch in launches])
        rounded = [(_rounded(*grid),) if launch.stretches else grid for launch, grid in zip(launches, grids)]
        return Sized(sizes, needs, words, wide, grids, tuple(rounded))


def _rounded(programs: int) -> int:
    """To a power of two. A program too many reads one word and ends."""
    return programs if not 1 < programs < NARROW_LIMIT else 1 << (programs - 1).bit_length()
