"""Transposing a tile in registers, for an operand whose neighbours in memory lie in different rows of the result."""

import numpy as np

from planish.backends.cpu.language import Function, Lanes, Library, Pointer, Val, smaller
from planish.backends.cpu.language.memory import NEAR_STRIDE
from planish.ir import dims, records
from planish.ir.tensors import Load, Tensor
from planish.ir.types import F32, DType


def crossing_loads(result: Tensor, width: int) -> list[Load]:
    """Find the loads that are contiguous along the last axis but one, and far from that along the last."""
    if dims.provably(width // 4 - result.shape[-2]):
        return []

    def crosses(load: Load) -> bool:
        *_, down, across = load.position.strides
        low, high = dims.bounds(across)
        return down == 1 and max(-low, high) > NEAR_STRIDE and not load.position.lookups

    return list(dict.fromkeys(load for load in records.find(result, Load) if load != result.load and crosses(load)))


def transposer(library: Library, dtype: DType, pitch: int) -> Function:
    """f(source, stride, rows, columns, tile) sets tile[r * pitch + c] = source[c * stride + r].

    There is at most a vector of rows. It fills whole squares, with copies of the last column and with zeros.
    """
    bits, width = np.dtype(f"u{dtype.itemsize}"), library.target.lanes(F32)

    def generate() -> Function:
        f = Function(library, "transpose", 5, effort="light")
        address, stride, rows, columns, target = f.parameters
        source, tile = Pointer.at(address, bits), Pointer.at(target, bits)
        for is_whole in f.either(rows.equals(width)):
            for left in f.loop(columns, 0, width):
                starts = (smaller(left + i, columns - 1) * stride for i in range(width))
                square = [source[Lanes(start, width, None if is_whole else rows)] for start in starts]
                for row, line in enumerate(_transposed(square)):
                    tile[Lanes(row * pitch + left, width)] = line
        f.finish()
        return f

    return library.shared(("transpose", bits, pitch), generate)


def _transposed(square: list[Val]) -> list[Val]:
    """Each round swaps the two corners off the diagonal in every block, and the next has blocks of half the size."""
    width = len(square)
    for half in (width >> level for level in range(1, width.bit_length())):
        upper = [lane + (width - half) * bool(lane & half) for lane in range(width)]
        for row in (row for row in range(width) if not row & half):
            a, b = square[row], square[row + half]
            square[row], square[row + half] = a.shuffle(upper, b), a.shuffle([lane + half for lane in upper], b)
    return square
