"""The generic loop: any fused expression of elementwise and indexing operators."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from planish.backends.cuda.points import Point
from planish.backends.cuda.writing import Script, block_for
from planish.ir import dims, records
from planish.ir.dims import Shape
from planish.ir.tensors import Accumulator, Buffer, Tensor, coalesce, memory_order

# Four warps, in which each thread has two 16-byte vectors of float32.
BLOCK = 1024


@contextmanager
def everywhere(script: Script, name: str, shape: Shape, most: int = BLOCK) -> Iterator[Point]:
    """A kernel with a lane for each element, in row-major order."""
    size = dims.product(shape)
    block = block_for(size, most)
    with script.kernel(name, dims.ceildiv(size, block)) as k:
        yield Point(k, k.unravel(k.lanes(f"{k.program} * {block}", block, size), shape))


@dataclass(frozen=True)
class Loop:
    """Follows the order in which the result lies in memory."""

    def emit(self, script: Script, result: Tensor, *operands: Tensor) -> None:
        (result,), _ = coalesce([result], memory_order(range(result.rank), result.strides))
        with everywhere(script, "loop", result.shape) as point:
            point.write(result)


def finish(script: Script, result: Tensor, made: Buffer, order: Sequence[int] | None = None) -> None:
    """Run an epilogue on what a library has made."""
    core = Tensor.dense(made, result.shape, order).expr
    Loop().emit(script, records.replace(result, Accumulator, lambda _: core))
