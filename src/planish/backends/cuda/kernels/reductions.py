"""Kernels that sweep along some axes, once or several times: reductions, softmax, norms and scans."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from planish.backends.cuda.elementwise import apply, convert
from planish.backends.cuda.kernels.registry import candidates_for
from planish.backends.cuda.points import Point
from planish.backends.cuda.writing import Index, Kernel, Script, block_for, literal, working_dtype
from planish.ir import dims
from planish.ir.graph import Node
from planish.ir.tensors import Tensor, coalesce, memory_order
from planish.ir.types import F32, F64, FLOATS, I32, I64, U64, DType
from planish.lowering.candidates import AsExpression, AsView, Candidate, Choice
from planish.ops import Normalize, Reduce, Scan, Softmax
from planish.ops.reductions import Combiner, identity

# A line of up to this many elements stays in registers between its sweeps.
_LONGEST_HELD = 4096
_TILE = 1024
# Where the lines' own elements lie far apart, this many lines side by side fill a 128-byte transaction.
_SIDE_BY_SIDE = 32
# A float32 sum drifts. A lane that may add more terms than this adds them in float64.
_MOST_NARROW_TERMS = 256


def fold(k: Kernel, combiner: Combiner, x: str, dtype: DType) -> str:
    """Combine a tile's columns into one. NaN wins, as it does not in Triton's own minimum and maximum."""
    total = k.let(f"tl.reduce({x}, 1, combine_{combiner})[:, None]")
    if dtype not in FLOATS or combiner in ("add", "mul"):
        return total
    spoilt = k.let(f"tl.reduce(tl.where({x} != {x}, {x}, {literal(0, dtype)}), 1, combine_add)[:, None]")
    return k.let(f"tl.where({spoilt} != {spoilt}, {spoilt}, {total})")


class Lines:
    """A tile whose rows are lines: the elements that share their other indices."""

    def __init__(self, k: Kernel, x: Tensor, result: Tensor, kept_axes: int, tile: tuple[int, int]) -> None:
        self.k, self.x, self.result, self.tile = k, x, result, tile
        kept, self.sizes = x.shape[:kept_axes], x.shape[kept_axes:]
        self.length = dims.product(self.sizes)
        self.kept = k.unravel(k.lanes(f"{k.program} * {tile[0]}", tile[0], dims.product(kept), "[:, None]"), kept)
        self.dtype = working_dtype(x.dtype)
        self._held = self._point("0") if isinstance(self.length, int) and 0 < self.length <= tile[1] else None

    @contextmanager
    def sweep(self) -> Iterator[tuple[Point, str]]:
        """Each piece of the lines in turn, and its values."""
        if self._held:
            yield self._held, self._held.read(self.x, self.dtype)
            return
        with self.k.loop(self.k.size(self.length), self.tile[1]) as start:
            point = self._point(start)
            yield point, point.read(self.x, self.dtype)

    def summing_dtype(self, combiner: Combiner) -> DType:
        """Triton combines nothing narrower than 32 bits, and integers wrap alike in any width."""
        if self.dtype not in FLOATS:
            return self.dtype if self.dtype in (I32, U64) else I32 if self.dtype.itemsize < 4 else I64
        is_long = not dims.provably(_MOST_NARROW_TERMS * self.tile[1] - self.length)
        return F64 if combiner == "add" and is_long else self.dtype

    def terms(self, point: Point, x: str, combiner: Combiner) -> str:
        """A whole tile, in which masked lanes change nothing."""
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
def lines(script: Script, name: str, x: Tensor, result: Tensor, axes: Sequence[int]) -> Iterator[Lines]:
    strides = max((p.strides for p in x.positions or result.positions), key=lambda s: sum(d != 0 for d in s))
    order = memory_order([axis for axis in range(x.rank) if x.shape[axis] != 1], strides)
    groups = [a for a in order if a not in axes], [a for a in order if a in axes]
    (x, result), (kept_axes, _) = coalesce([x, result.broadcast(x.shape)], *groups)
    count, length = dims.product(x.shape[:kept_axes]), dims.product(x.shape[kept_axes:])
    if order and order[-1] not in axes:
        columns = block_for(length, _TILE // block_for(count, _SIDE_BY_SIDE))
    else:
        columns = block_for(length, _LONGEST_HELD if isinstance(length, int) else _TILE // 2)
    rows = block_for(count, max(_TILE // columns, 1))
    with script.kernel(name, dims.ceildiv(count, rows), warps=8 if columns > _TILE else 4) as k:
        yield Lines(k, x, result, kept_axes, (rows, columns))


def exponential(x: str, dtype: DType) -> str:
    """Of a number that is at most 0, where the hardware's approximation is good enough."""
    return f"tl.exp({x})" if dtype == F32 else f"libdevice.exp({x})"


@dataclass(frozen=True)
class ReduceKernel:
    op: Reduce

    def emit(self, script: Script, result: Tensor, *operands: Tensor) -> None:
        with lines(script, "reduce", operands[0], result, self.op.axes) as tile:
            total = tile.reduce(self.op.combiner)
            Point(tile.k, [*tile.kept, *[Index("0")] * len(tile.sizes)]).write(tile.result, total)


@dataclass(frozen=True)
class SoftmaxKernel:
    op: Softmax

    def emit(self, script: Script, result: Tensor, *operands: Tensor) -> None:
        with lines(script, "softmax", operands[0], result, [self.op.axis]) as tile:
            peak = tile.reduce("max")
            total = tile.reduce("add", lambda x: exponential(f"{x} - {peak}", tile.dtype))
            with tile.sweep() as (point, x):
                point.write(tile.result, tile.k.let(f"{exponential(f'{x} - {peak}', tile.dtype)} / {total}"))


@dataclass(frozen=True)
class NormalizeKernel:
    """The corrected two-pass algorithm, on a line that is first multiplied by a power of two if it is far from 1."""

    op: Normalize

    def emit(self, script: Script, result: Tensor, *operands: Tensor) -> None:
        with lines(script, "normalize", operands[0], result, range(self.op.axis, result.rank)) as tile:
            k, dtype = tile.k, tile.dtype
            rescue, one, zero = self.op.rescue(dtype), literal(1, dtype), literal(0, dtype)
            peak, limit = tile.reduce("max", lambda x: f"tl.abs({x})"), 2.0 ** (np.finfo(dtype).maxexp * 3 // 8)
            if_small = f"tl.where({peak} < {literal(1 / limit, dtype)}, {literal(rescue.grow, dtype)}, {one})"
            factor = k.let(f"tl.where({peak} > {literal(limit, dtype)}, {literal(rescue.shrink, dtype)}, {if_small})")
            mean = rest = zero
            if self.op.centres:
                mean = tile.mean(lambda x: f"{x} * {factor}")
                rest = tile.mean(lambda x: f"{x} * {factor} - {mean}")

            def centred(x: str) -> str:
                return k.let(f"{x} * {factor} - {mean} - {rest}")

            variance = tile.mean(lambda x: "{0} * {0}".format(centred(x)))
            epsilon = (
                f"tl.where({factor} == {one}, {literal(self.op.epsilon, dtype)}, {literal(rescue.epsilon, dtype)})"
            )
            scale = apply(k, "div", dtype, one, apply(k, "sqrt", dtype, k.let(f"{variance} + {epsilon}")))
            with tile.sweep() as (point, x):
                point.write(tile.result, k.let(f"{centred(x)} * {scale}"))


@dataclass(frozen=True)
class ScanKernel:
    op: Scan

    def emit(self, script: Script, result: Tensor, *operands: Tensor) -> None:
        combiner = self.op.combiner
        with lines(script, "scan", operands[0], result, [self.op.axis]) as tile:
            k, wide = tile.k, tile.summing_dtype(combiner)
            before = k.filled((tile.tile[0], 1), identity(combiner, tile.dtype), wide)
            with tile.sweep() as (point, x):
                terms = tile.terms(point, x, combiner)
                within = k.let(f"tl.associative_scan({terms}, 1, running_{combiner})")
                point.write(tile.result, convert(k, apply(k, combiner, wide, before, within), wide, tile.dtype))
                k.do(f"{before} = {apply(k, combiner, wide, before, fold(k, combiner, terms, wide))}")


@candidates_for(Reduce)
def _reduce(op: Reduce, node: Node) -> list[Candidate]:
    return [Candidate(Choice(ReduceKernel(op), (AsExpression(node.output.dtype),), working_dtype(node.output.dtype)))]


@candidates_for(Softmax)
def _softmax(op: Softmax, node: Node) -> list[Candidate]:
    return [Candidate(Choice(SoftmaxKernel(op), (AsView(node.output.dtype),), working_dtype(node.output.dtype)))]


@candidates_for(Normalize)
def _normalize(op: Normalize, node: Node) -> list[Candidate]:
    return [Candidate(Choice(NormalizeKernel(op), (AsView(node.output.dtype),), working_dtype(node.output.dtype)))]


@candidates_for(Scan)
def _scan(op: Scan, node: Node) -> list[Candidate]:
    return [Candidate(Choice(ScanKernel(op), (AsExpression(node.output.dtype),), working_dtype(node.output.dtype)))]
