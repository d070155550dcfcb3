"""The generic loop, which evaluates any fused expression of elementwise and indexing operators.

for each row and vector of the result, in the order of its memory: evaluate and store
"""

from dataclasses import dataclass

from planish.backends.cpu.language import Kernel, ceil_div, times
from planish.backends.cpu.points import Point, cycles
from planish.ir import dims
from planish.ir.tensors import Tensor, coalesce, memory_order
from planish.ir.types import F32


@dataclass(frozen=True)
class Loop:
    """Follows the order in which the result lies in memory."""

    name, kind = "loop", "loop"

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        width = k.target.lanes(F32)
        (result,), _ = coalesce([result], memory_order(range(result.rank), result.strides))
        *outer, inner = result.shape
        if outer and dims.provably(width // 4 - inner) and not dims.provably(inner - outer[-1]):
            # Mostly empty vectors are worse than strided ones.
            result = result.transpose([*range(result.rank - 2), result.rank - 1, result.rank - 2])
        *rows, columns = k.dims(result.shape)
        vectors = ceil_div(columns, width)
        for start, stop in k.parallel(times(rows) * vectors, cycles(result)):
            for row, first, last in k.runs([*rows, vectors], start, stop):
                for lanes in k.vectors_between(first, last, width, columns):
                    Point(k, row, lanes).write(result)


@dataclass(frozen=True)
class OrderedLoop:
    """One thread, in row-major order. Only a last axis on which no index depends is done in vectors."""

    name = "orderedloop"

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        (result,), _ = coalesce([result], range(result.rank))
        target = Tensor(result.shape, result.load)
        independent = target.strides[-1] == 1 and all(p.strides[-1] == 0 for p in target.positions[1:])
        *rows, columns = k.dims(result.shape)
        for _ in k.parallel(1, times([*rows, columns]) * cycles(result)):
            for row in k.grid(rows):
                for lanes in k.vectors(columns, k.target.lanes(F32) if independent else 1):
                    Point(k, row, lanes).write(result)
