"""Rows to integers, with one pass over memory.

for each row:                                               shared between the threads
    for each group of channels: centre, scale and rotate it in registers, and keep it in the first-level cache
    for int16: sum the squares
    for each group: round, and store the codes
"""

import math
from dataclasses import dataclass

from planish.backends.cpu.kernels.registry import Setting, candidates_for
from planish.backends.cpu.language import Kernel, Lanes, Val, fma, larger, select, times
from planish.backends.cpu.language.values import vector
from planish.ir.graph import Node
from planish.ir.tensors import Tensor
from planish.ir.types import F32, I16, I32
from planish.lowering.candidates import Candidate, OpaqueCall
from planish.ops import RoundRows
from planish.ops.rounding import LEAST_STEP, ROW_LENGTH
from planish.ops.views import fixed
from planish.system import CACHE_LINE

# Adding this rounds to an integer, and leaves that in the lowest bits.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
# Vectors that are taken side by side, so that no maximum or sum waits for the one before it.
_CHAINS = 4
# How many elements ahead the input is fetched. It is read in bursts, which the processor does not foresee.
_AHEAD = 2048
_CYCLES_PER_VECTOR, _CYCLES_PER_ROW = 8, 40


def nearest(x: Val, zero: int = 0) -> Val:
    """Round numbers below 2**22 to int32, and add `zero`."""
    return (x + (_ROUNDER + zero)).bits_as(I32) - _ROUNDER_BITS


def rotated(x: Val, size: int, lanes: int) -> Val:
    """Take the Hadamard transform of each `size` elements, of which a register holds `lanes`."""
    for step in (1 << level for level in range(size.bit_length() - 1)):
        partners = x.shuffle([lane ^ step for lane in range(x.width)])
        if step < lanes:
            x = fma(x, vector(x.body, [-1 if lane & step else 1 for lane in range(x.width)], F32), partners)
        else:  # whole registers are added and subtracted, which leaves the multipliers free
            x = (x + partners).shuffle([lane + x.width * bool(lane & step) for lane in range(x.width)], partners - x)
    return x


@dataclass(frozen=True)
class RoundRowsKernel:
    op: RoundRows

    name = "round"

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        op, lanes = self.op, k.target.lanes(F32)
        codes, steps, x, means, factors = (k.start_of(each) for each in (result, *operands))
        depth, filled = fixed((operands[-1].shape[0], result.shape[-1]))
        width = max(op.rotation, _CHAINS * lanes)
        kept = k.scratch(F32, filled + width)
        cycles = filled // lanes * _CYCLES_PER_VECTOR + _CYCLES_PER_ROW
        for start, stop in k.parallel(times(k.dims(result.shape[:-1])), cycles):
            for row in k.loop(stop, start):
                # As integers, magnitudes keep their order, and a NaN is the greatest.
                peaks = k.variable(0, I32, width)
                for at in k.vectors(depth, width):
                    for line in range(0, width, CACHE_LINE // F32.itemsize):
                        (x + (row * depth + at.start + (_AHEAD + line))).prefetch()
                    numbers = rotated(((x + row * depth)[at] - means[at]) * factors[at], op.rotation, lanes)
                    kept[Lanes(at.start, width)] = numbers
                    peaks.value = larger(peaks.value, abs(numbers).bits_as(I32))
                peak = peaks.value.fold(larger).bits_as(F32)
                step = peak / 127
                if op.dtype == I16:  # in units of the peak, where no square overflows
                    unit, squares = larger(peak, LEAST_STEP), k.variable(0, F32, width)
                    inverse = 1 / unit
                    for first in k.loop(depth, step=width):
                        part = kept[Lanes(first, width)] * inverse
                        squares.value = fma(part, part, squares.value)
                    step = squares.value.fold(Val.__add__).intrinsic("sqrt") / ROW_LENGTH * unit
                steps[row] = step = select(peak < math.inf, larger(step, LEAST_STEP), math.nan)
                inverse = 1 / step
                for at in k.vectors(filled, width):
                    (codes + row * filled)[at] = nearest(kept[Lanes(at.start, width)] * inverse, op.zero).to(op.dtype)


@candidates_for(RoundRows)
def _round_rows(op: RoundRows, node: Node, setting: Setting) -> list[Candidate]:
    return [Candidate(OpaqueCall(RoundRowsKernel(op)))]
