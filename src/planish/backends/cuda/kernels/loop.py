"""The generic loop: any fused expression of elementwise and indexing operators, with a lane for each element.

for each block of elements, in the result's memory order:   an instance each
    split the flat index into one for each axis
    evaluate the expression, and store it
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from planish.backends.cuda.points import Point
from planish.backends.cuda.writing import StepWriter, block_for
from planish.ir import dims, records
from planish.ir.dims import Shape
from planish.ir.tensors import Accumulator, Buffer, Tensor, coalesce, memory_order

# Four warps, in which each thread has two 16-byte vectors of float32.
_BLOCK = 1024


@contextmanager
def everywhere(step: StepWriter, name: str, shape: Shape, most: int = _BLOCK) -> Iterator[Point]:
    """Write a kernel with a lane for each element, in row-major order."""
    size = dims.product(shape)
    block = block_for(size, most)
    with step.kernel(name, dims.ceildiv(size, block)) as k:
        yield Point(k, k.unravel(k.lanes(f"{k.instance} * {block}", block, size), shape))


@dataclass(frozen=True)
class Loop:
    name, kind = "loop", "loop"

    def emit(self, step: StepWriter, result: Tensor, *operands: Tensor) -> None:
        (result,), _ = coalesce([result], memory_order(range(result.rank), result.strides))
        with everywhere(step, "loop", result.shape) as point:
            point.write(result)


def finish(step: StepWriter, result: Tensor, made: Buffer, order: Sequence[int] | None = None) -> None:
    """Run an epilogue on what a library has made."""
    accumulator = Tensor.dense(made, result.shape, order).expr
    Loop().emit(step, records.replace(result, Accumulator, lambda _: accumulator))
