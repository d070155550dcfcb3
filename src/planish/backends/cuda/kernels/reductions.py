"""Reductions, softmax, norms and scans: kernels that sweep along some axes, once or several times.

A line is the elements that share their other indices. A short one is read once, and stays in registers.

    for each tile of lines:                                     an instance each
        for each sweep that the operator needs:
            for each piece of the lines: read it, and combine it lane by lane or write its result
            fold the lanes
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from planish.backends.cuda.elementwise import apply, convert
from planish.backends.cuda.kernels.registry import candidates_for
from planish.backends.cuda.points import Point
from planish.backends.cuda.writing import WARPS, Index, KernelWriter, StepWriter, block_for, literal
from planish.backends.reductions import line_axes, lister_of
from planish.ir import dims
from planish.ir.tensors import Tensor
from planish.ir.types import F32, F64, FLOATS, I32, I64, U64, DType, working_dtype
from planish.ops import Normalize, Reduce, Scan, Softmax
from planish.ops.reductions import Combiner, identity

# A line of up to this many elements stays in registers between its sweeps.
_LONGEST_HELD = 4096
# The elements of a tile, as in the generic loop. A longer line gets twice the warps.
_TILE = 1024
# A line of unknown length may be short, so its pieces are half a tile.
_UNKNOWN_PIECE = _TILE // 2
# Where the lines' own elements lie far apart, this many lines side by side fill a 128-byte transaction.
_SIDE_BY_SIDE = 32
# A float32 sum drifts. A lane that may add more terms than this adds them in float64.
_MOST_F32_TERMS = 256


def fold(k: KernelWriter, combiner: Combiner, x: str, dtype: DType) -> str:
    """Combine a tile's columns into one. NaN wins, as it does not in Triton's own minimum and maximum."""
    total = k.let(f"tl.reduce({x}, 1, combine_{combiner})[:, None]")
    if dtype not in FLOATS or combiner in ("add", "mul"):
        return total
    spoilt = k.let(f"tl.reduce(tl.where({x} != {x}, {x}, {literal(0, dtype)}), 1, combine_add)[:, None]")
    return k.let(f"tl.where({spoilt} != {spoilt}, {spoilt}, {total})")


class Lines:
    """A tile whose rows are lines."""

    def __init__(self, k: KernelWriter, x: Tensor, result: Tensor, kept_axes: int, tile: tuple[int, int]) -> None:
        self.k, self.x, self.result, self.tile = k, x, result, tile
        kept, self.sizes = x.shape[:kept_axes], x.shape[kept_axes:]
        self.length = dims.product(self.sizes)
        self.kept = k.unravel(k.lanes(f"{k.instance} * {tile[0]}", tile[0], dims.product(kept), "[:, None]"), kept)
        self.dtype = working_dtype(x.dtype)
        self._held = self._point("0") if isinstance(self.length, int) and 0 < self.length <= tile[1] else None

    @contextmanager
    def sweep(self) -> Iterator[tuple[Point, str]]:
        """Go through the pieces of the lines, each with its values."""
        if self._held:
            yield self._held, self._held.read(self.x, self.dtype)
            return
        with self.k.loop(self.k.size(self.length), self.tile[1]) as start:
            point = self._point(start)
            yield point, point.read(self.x, self.dtype)

    def summing_dtype(self, combiner: Combiner) -> DType:
        """Choose the type to combine in. Triton takes none below 32 bits, and integers wrap alike in any width."""
        if self.dtype not in FLOATS:
            return self.dtype if self.dtype in (I32, U64) else I32 if self.dtype.itemsize < 4 else I64
        is_long = not dims.provably(_MOST_F32_TERMS * self.tile[1] - self.length)
        return F64 if combiner == "add" and is_long else self.dtype

    def terms(self, point: Point, x: str, combiner: Combiner) -> str:
        """Spread a piece over a whole tile, in which masked lanes change nothing."""
        k, wide = self.k, self.summing_dtype(combiner)
        nothing = k.filled(self.tile, identity(combiner, self.dtype), wide)
        return k.let(f"tl.where({point.everywhere.mask}, {convert(k, x, self.dtype, wide)}, {nothing})")

    def reduce(self, combiner: Combiner, term: Callable[[str], str] = str) -> str:
        k, wide = self.k, self.summing_dtype(combiner)
        total = k.filled(self.tile, identity(combiner, self.dtype), wide)
        with self.sweep() as (point, x):
            k.do(f"{total} = {apply(k, combiner, wide, total, self.terms(point, k.let(term(x)), combiner))}")
        return convert(k, fold(k, combiner, total, wide), wide, self.dtype)

    def mean(self, term: Callable[[str], str] = str) -> str:
        count = convert(self.k, self.k.number(self.length), I64, self.dtype)
        return apply(self.k, "div", self.dtype, self.reduce("add", term), count)

    def _point(self, start: str) -> Point:
        along = self.k.lanes(start, self.tile[1], self.length, "[None, :]")
        return Point(self.k, [*self.kept, *self.k.unravel(along, self.sizes)])


@contextmanager
def lines(step: StepWriter, name: str, x: Tensor, result: Tensor, axes: Sequence[int]) -> Iterator[Lines]:
    """Write a kernel whose instances each take a tile of lines."""
    x, result, kept_axes, across = line_axes(x, result, axes)
    count, length = dims.product(x.shape[:kept_axes]), dims.product(x.shape[kept_axes:])
    if across:
        columns = block_for(length, _TILE // block_for(count, _SIDE_BY_SIDE))
    else:
        columns = block_for(length, _LONGEST_HELD if isinstance(length, int) else _UNKNOWN_PIECE)
    rows = block_for(count, max(_TILE // columns, 1))
    with step.kernel(name, dims.ceildiv(count, rows), warps=2 * WARPS if columns > _TILE else WARPS) as k:
        yield Lines(k, x, result, kept_axes, (rows, columns))


def exponential(x: str, dtype: DType) -> str:
    """Raise e to a number that is at most 0, where the hardware's approximation is good enough."""
    return f"tl.exp({x})" if dtype == F32 else f"libdevice.exp({x})"


@dataclass(frozen=True)
class ReduceKernel:
    op: Reduce

    def emit(self, step: StepWriter, result: Tensor, *operands: Tensor) -> None:
        with lines(step, "reduce", operands[0], result, self.op.axes) as tile:
            total = tile.reduce(self.op.combiner)
            Point(tile.k, [*tile.kept, *[Index("0")] * len(tile.sizes)]).write(tile.result, total)


@dataclass(frozen=True)
class SoftmaxKernel:
    op: Softmax

    def emit(self, step: StepWriter, result: Tensor, *operands: Tensor) -> None:
        with lines(step, "softmax", operands[0], result, [self.op.axis]) as tile:
            peak = tile.reduce("max")
            total = tile.reduce("add", lambda x: exponential(f"{x} - {peak}", tile.dtype))
            with tile.sweep() as (point, x):
                point.write(tile.result, tile.k.let(f"{exponential(f'{x} - {peak}', tile.dtype)} / {total}"))


@dataclass(frozen=True)
class NormalizeKernel:
    """The corrected two-pass algorithm, on a line that is first multiplied by a power of two if it is far from 1."""

    op: Normalize

    def emit(self, step: StepWriter, result: Tensor, *operands: Tensor) -> None:
        with lines(step, "normalize", operands[0], result, range(self.op.axis, result.rank)) as tile:
            k, dtype = tile.k, tile.dtype
            rescue, one, zero = self.op.rescue(dtype), literal(1, dtype), literal(0, dtype)
            # Squares within 3/4 of the exponent's range leave room for their sum.
            peak, limit = tile.reduce("max", lambda x: f"tl.abs({x})"), 2.0 ** (np.finfo(dtype).maxexp * 3 // 8)
            if_small = f"tl.where({peak} < {literal(1 / limit, dtype)}, {literal(rescue.grow, dtype)}, {one})"
            factor = k.let(f"tl.where({peak} > {literal(limit, dtype)}, {literal(rescue.shrink, dtype)}, {if_small})")
            mean = rest = zero
            if self.op.centres:
                mean = tile.mean(lambda x: f"{x} * {factor}")
                rest = tile.mean(lambda x: f"{x} * {factor} - {mean}")

            def centered(x: str) -> str:
                return k.let(f"{x} * {factor} - {mean} - {rest}")

            variance = tile.mean(lambda x: "{0} * {0}".format(centered(x)))
            epsilon = (
                f"tl.where({factor} == {one}, {literal(self.op.epsilon, dtype)}, {literal(rescue.epsilon, dtype)})"
            )
            scale = apply(k, "div", dtype, one, apply(k, "sqrt", dtype, k.let(f"{variance} + {epsilon}")))
            with tile.sweep() as (point, x):
                point.write(tile.result, k.let(f"{centered(x)} * {scale}"))


@dataclass(frozen=True)
class ScanKernel:
    op: Scan

    def emit(self, step: StepWriter, result: Tensor, *operands: Tensor) -> None:
        combiner = self.op.combiner
        with lines(step, "scan", operands[0], result, [self.op.axis]) as tile:
            k, wide = tile.k, tile.summing_dtype(combiner)
            before = k.filled((tile.tile[0], 1), identity(combiner, tile.dtype), wide)
            with tile.sweep() as (point, x):
                terms = tile.terms(point, x, combiner)
                within = k.let(f"tl.associative_scan({terms}, 1, running_{combiner})")
                point.write(tile.result, convert(k, apply(k, combiner, wide, before, within), wide, tile.dtype))
                k.do(f"{before} = {apply(k, combiner, wide, before, fold(k, combiner, terms, wide))}")


candidates_for(Reduce)(lister_of(ReduceKernel))
candidates_for(Softmax)(lister_of(SoftmaxKernel))
candidates_for(Normalize)(lister_of(NormalizeKernel))
candidates_for(Scan)(lister_of(ScanKernel))
