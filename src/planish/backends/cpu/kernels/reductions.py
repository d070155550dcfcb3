"""Reductions, softmax, norms and scans: kernels that sweep along some axes, once or several times.

A line is the elements that share their other indices. Vectors lie along it, or across several lines, whichever is
contiguous.

    for each line, or vector of lines:                      shared between the threads
        for each sweep that the operator needs:
            for each vector: read it, and combine it or write its result
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from planish.backends.cpu.elementwise import apply, exp_of_negative
from planish.backends.cpu.halves import widen
from planish.backends.cpu.kernels.registry import candidates_for, working_dtype
from planish.backends.cpu.language import (
    Int,
    Kernel,
    Lanes,
    Pointer,
    Val,
    Variable,
    ceil_div,
    dot,
    fma,
    larger,
    select,
    smaller,
    times,
)
from planish.backends.cpu.points import Point, cycles
from planish.backends.cpu.targets import Target
from planish.backends.reductions import line_axes, lister_of
from planish.ir import dims, records
from planish.ir.tensors import Load, Tensor
from planish.ir.types import F32, F64
from planish.ops import Normalize, Reduce, Scan, Softmax
from planish.ops.reductions import Combiner, identity

# Vectors that are accumulated side by side, so that an addition need not wait for the one before it.
_CHAINS = 4
# A float32 sum drifts, and stalls at 2**24 times its terms. After this many it is carried over into a float64.
_TERMS_PER_CARRY = 256
# A softmax's powers are all raised by this many bits, so that those which end as denormals are not lost on the way.
_LIFT = 26
# So many of them stay in cache for the last sweep. A longer line computes them again.
_KEPT_POWERS = 1 << 16
# How far ahead lines that lie side by side are fetched.
_STEPS_AHEAD = 12
# What a line costs however short it is, in cycles.
_LINE_CYCLES = 20


@dataclass
class Line:
    """The elements that share their other indices; or, with `across`, a vector of such lines side by side."""

    k: Kernel
    x: Tensor
    result: Tensor
    kept: list[Int]
    across: Lanes | None
    sizes: list[Int]
    width: int

    def points(self) -> Iterator[Point]:
        if self.across:
            for index in self.k.grid(self.sizes):
                self.prefetch([*self.kept, self.across.start, *index[:-1], index[-1] + _STEPS_AHEAD])
                yield Point(self.k, [*self.kept, *index], self.across, len(self.kept))
        else:
            for index in self.k.grid(self.sizes[:-1]):
                for lanes in self.k.vectors(self.sizes[-1], self.width):
                    yield Point(self.k, [*self.kept, *index], lanes)

    def prefetch(self, index: list[Int]) -> None:
        """No processor foresees steps of a page or so."""
        for load in dict.fromkeys(records.find(self.x.expr, Load)):
            strides, size = load.position.strides, load.dtype.itemsize
            if (
                strides[len(self.kept)] == 1
                and not load.position.lookups
                and not dims.provably(2047 - strides[-1] * size)
            ):
                start = self.k.start_of(Tensor(self.x.shape, load)) + dot(index, self.k.dims(strides))
                for lane in range(0, self.width + 1, 64 // size):
                    (start + lane).prefetch()

    def first_point(self) -> Point:
        zeros = [0] * (len(self.sizes) - (not self.across))
        return Point(self.k, [*self.kept, *zeros], self.across or Lanes(0, 1), len(self.kept) if self.across else None)

    def read(self, point: Point) -> Val:
        return widen(point.read(self.x))

    def reduce(self, combiner: Combiner, term: Callable[[Val], Val] = lambda x: x) -> Val:
        return self.reduce_all(combiner, [term])[0]

    def reduce_all(self, combiner: Combiner, terms: Sequence[Callable[[Val], Val]]) -> list[Val]:
        """Several reductions in one sweep."""
        dtype = working_dtype(self.x.dtype)
        nothing = identity(combiner, dtype)
        totals = [self.k.variable(nothing, dtype, self.width) for _ in terms]
        # A NaN is noted apart, so that each comparison waits only for the one before it.
        has_extremes = combiner in ("min", "max") and dtype in (F32, F64)
        nans = [self.k.variable(0, dtype, self.width) for _ in terms]
        combine = (larger if combiner == "max" else smaller) if has_extremes else partial(apply, combiner)
        points = self.carrying(totals) if (combiner, dtype) == ("add", F32) and self.may_be_long else self.points()
        for point in points:
            for total, nan, term in zip(totals, nans, terms):
                value = term(self.read(point))
                value = value if self.across else point.lanes.where(value, nothing)
                total.value = combine(total.value, value)
                if has_extremes:
                    nan.value = select(value.differs(value), value, nan.value)
        results = [x.value if self.across else x.value.fold(combine) for x in totals]
        if has_extremes:
            flags = [nan.value.differs(0) for nan in nans]
            return [select(flag if self.across else flag.any(), math.nan, x) for flag, x in zip(flags, results)]
        return results

    @property
    def vectors(self) -> Int:
        return times([*self.sizes[:-1], self.sizes[-1] if self.across else ceil_div(self.sizes[-1], self.width)])

    @property
    def may_be_long(self) -> bool:
        return isinstance(terms := self.vectors, Val) or terms > _TERMS_PER_CARRY

    def carrying(self, totals: Sequence[Variable]) -> Iterator[Point]:
        """The points, for float32 sums whose error must not grow with their number."""
        carries, count = [self.k.variable(0, F64, self.width) for _ in totals], self.k.variable(0)
        for point in self.points():
            yield point
            count.value = count.value + 1
            with self.k.when(count.value.equals(_TERMS_PER_CARRY)):
                count.value = 0
                for carried, total in zip(carries, totals):
                    carried.value, total.value = carried.value + total.value.to(F64), 0
        for carried, total in zip(carries, totals):
            total.value = (carried.value + total.value.to(F64)).to(F32)

    def means(self, *terms: Callable[[Val], Val]) -> list[Val]:
        return [total / self.k.value(times(self.sizes)).to(total.dtype) for total in self.reduce_all("add", terms)]


def lines(k: Kernel, x: Tensor, result: Tensor, axes: Sequence[int], in_order: bool = False) -> Iterator[Line]:
    """Every line, in parallel. Vectors lie along whichever axis is contiguous in the operand, unless `in_order`."""
    x, result, kept_count, is_strided = line_axes(x, result, axes)
    # Lines that would leave a vector mostly empty lie side by side too.
    is_short = dims.provably(k.target.lanes(F32) // 4 - x.shape[-1])
    across = is_strided or (is_short and not dims.provably(x.shape[-1] - x.shape[kept_count - 1]))
    kept, sizes = k.dims(x.shape[:kept_count]), k.dims(x.shape[kept_count:])
    width = _width(k.target, x.shape[kept_count - 1 if across else -1], is_strided) if across or not in_order else 1
    cost = times(sizes) * (cycles(x) + cycles(result)) * max(width // k.target.lanes(F32), 1) + _LINE_CYCLES
    if across:
        shape = [*kept[:-1], ceil_div(kept[-1], width)]
        for start, stop in k.parallel(times(shape), cost):
            for index, first, last in k.runs(shape, start, stop):
                for lanes in k.vectors_between(first, last, width, kept[-1]):
                    yield Line(k, x, result, index, lanes, sizes, width)
    else:
        for start, stop in k.parallel(times(kept), cost // width + _LINE_CYCLES):
            for index in k.walk(kept, start, stop):
                yield Line(k, x, result, index, None, sizes, width)


def _width(target: Target, size: dims.Dim, is_strided: bool) -> int:
    """Lines side by side are wide unless they are known to be few, since each step may be to another page."""
    wide = target.lanes(F32) * _CHAINS
    is_wide = size % wide == 0 or size > 8 * wide if isinstance(size, int) else is_strided
    return wide if is_wide else target.lanes(F32)


@dataclass(frozen=True)
class ReduceKernel:
    op: Reduce

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        for line in lines(k, operands[0], result, self.op.axes):
            line.first_point().write(line.result, line.reduce(self.op.combiner))


@dataclass(frozen=True)
class SoftmaxKernel:
    op: Softmax

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        powers = k.scratch(working_dtype(operands[0].dtype), _KEPT_POWERS + _CHAINS * k.target.lanes(F32))
        for line in lines(k, operands[0], result, [self.op.axis]):
            self.emit_line(line, powers)

    def emit_line(self, line: Line, powers: Pointer) -> None:
        peak, count = line.reduce("max"), line.k.variable(0)

        def next_place() -> Lanes:
            count.value = (at := count.value) + line.width
            return Lanes(smaller(at, _KEPT_POWERS), line.width)

        def keep_power(x: Val) -> Val:
            powers[next_place()] = power = exp_of_negative(x - peak, _LIFT)
            return power

        scale = 1 / line.reduce("add", keep_power)
        count.value = 0
        for are_kept in line.k.either(line.vectors * line.width <= _KEPT_POWERS):
            for point in line.points():
                power = powers[next_place()] if are_kept else exp_of_negative(line.read(point) - peak, _LIFT)
                point.write(line.result, power * scale)


@dataclass(frozen=True)
class NormalizeKernel:
    """The corrected two-pass algorithm: a second sweep finds the variance, and what rounding has left of the mean.

    A line whose squares leave the range of its type is measured once more, multiplied by a power of two.
    """

    op: Normalize

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        for line in lines(k, operands[0], result, range(self.op.axis, result.rank)):
            self.emit_line(line)

    def emit_line(self, line: Line) -> None:
        k, dtype = line.k, working_dtype(line.x.dtype)
        rescue = self.op.rescue(dtype)
        factor, mean, rest, variance = (k.variable(x, dtype, line.width if line.across else 1) for x in (1, 0, 0, 0))

        def centred(x: Val) -> Val:
            return fma(x, factor.value, -mean.value)

        with k.repeat() as go_on_while:
            if self.op.centres:
                (mean.value,) = line.means(lambda x: x * factor.value)
                rest.value, squares = line.means(centred, lambda x: centred(x) * centred(x))
            else:
                (squares,) = line.means(lambda x: centred(x) * centred(x))
            variance.value = larger(squares - rest.value * rest.value, 0)
            better = select(
                squares < math.inf, select(squares < rescue.least, rescue.grow, factor.value), rescue.shrink
            )
            go_on_while(factor.value.equals(1).fold(Val.__and__) & better.differs(1).fold(Val.__or__))
            factor.value = better
        epsilon = select(factor.value.equals(1), k.value(self.op.epsilon, dtype), rescue.epsilon)
        scale = 1 / apply("sqrt", variance.value + epsilon)
        for point in line.points():
            point.write(line.result, (centred(line.read(point)) - rest.value) * scale)


@dataclass(frozen=True)
class ScanKernel:
    op: Scan

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        dtype = working_dtype(operands[0].dtype)
        wide = F64 if (self.op.combiner, dtype) == ("add", F32) else dtype  # or a long sum would drift
        for line in lines(k, operands[0], result, [self.op.axis], in_order=True):
            total = k.variable(identity(self.op.combiner, wide), wide, line.width)
            for point in line.points():
                total.value = apply(self.op.combiner, total.value, line.read(point).to(wide))
                point.write(line.result, total.value.to(dtype))


candidates_for(Reduce)(lister_of(ReduceKernel))
candidates_for(Softmax)(lister_of(SoftmaxKernel))
candidates_for(Normalize)(lister_of(NormalizeKernel))
candidates_for(Scan)(lister_of(ScanKernel))
