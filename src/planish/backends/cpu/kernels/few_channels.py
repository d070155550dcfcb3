"""Pooling and convolution with so few channels that vectors run along the width instead.

for each output channel, row and piece of its width:        shared between the threads
    a pool combines the rows under its window into one padded line, and then the line's taps
    a convolution copies each of those rows to the line, and adds its weighted taps
    epilogue on each vector
"""

from collections.abc import Iterator
from dataclasses import dataclass

from planish.backends.cpu.elementwise import apply
from planish.backends.cpu.kernels.chains import is_deep
from planish.backends.cpu.language import Int, Kernel, Lanes, Pointer, Val, ceil_div, dot, fma, larger, smaller, times
from planish.backends.cpu.points import Point, cycles
from planish.backends.cpu.targets import Target
from planish.ir import dims
from planish.ir.graph import Node
from planish.ir.tensors import Tensor
from planish.ir.types import BOOL, F32, working_dtype
from planish.lowering.candidates import AsView, Choice
from planish.ops import Conv, Pool, WindowAxis
from planish.ops.reductions import Combiner, identity

# The vectors of a piece, whose totals hide each other's latency.
_VECTORS = 8
# A piece's line must stay in the first-level cache.
_LONGEST_LINE = 4096


@dataclass(frozen=True)
class FewChannelsKernel:
    """With a second operand, each tap is weighted."""

    combiner: Combiner
    window: tuple[WindowAxis, ...]
    groups: int

    name = "rows"

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        (x, *weights), slide, width = operands, self.window[-1], k.target.lanes(F32)
        *rows, columns = k.dims(result.shape)
        vectors = ceil_div(columns, width)
        count = -(-vectors // -(-vectors // _VECTORS)) if isinstance(vectors, int) and vectors > 0 else _VECTORS
        span, nothing = _span(slide, count * width), identity(self.combiner, F32)
        line, kept = k.scratch(F32, span + width), k.scratch(F32, count * width)
        depth, tasks = k.dim(weights[0].shape[1]) if weights else 1, [*rows, ceil_div(vectors, count)]
        cost = count * (depth * times([axis.taps for axis in self.window]) + cycles(result))
        for start, stop in k.parallel(times(tasks), cost):
            for batch, output, *place, piece in k.walk(tasks, start, stop):
                first = piece * (count * width * slide.stride) - k.dim(slide.before)
                low = smaller(larger(-first, 0), span)
                inside = larger(smaller(k.dim(x.shape[-1]) - first, span) - low, 0)
                totals = [k.variable(nothing, F32, width) for _ in range(count)]
                for at in k.loop(span, step=width):
                    line[Lanes(at, width)] = nothing
                for member in k.loop(depth):
                    channel = output // (rows[1] // self.groups) * depth + member if weights else output
                    for taps, row in self._rows(k, x, place):
                        for lanes in k.vectors(inside, width):
                            there, part = line + low, Lanes(first + low + lanes.start, width, lanes.count)
                            seen = Point(k, [batch, channel, *row], part).read(x)
                            there[lanes] = seen if weights else apply(self.combiner, there[lanes], seen)
                        for tap in k.loop(slide.taps) if weights else ():
                            factor = k.start_of(weights[0])[
                                dot([output, member, *taps, tap], k.dims(weights[0].strides))
                            ]
                            for total, seen in zip(totals, self._taps(line + tap * slide.dilation, count, width)):
                                total.value = fma(seen, factor, total.value)
                for tap in () if weights else k.loop(slide.taps):
                    for total, seen in zip(totals, self._taps(line + tap * slide.dilation, count, width)):
                        total.value = apply(self.combiner, total.value, seen)
                for number, total in enumerate(totals):
                    kept[Lanes(number * width, width)] = total.value
                for lanes in k.vectors_between(piece * count, smaller((piece + 1) * count, vectors), width, columns):
                    core = kept[Lanes(lanes.start - piece * count * width, width)]
                    Point(k, [batch, output, *place], lanes).write(result, core)

    def _taps(self, line: Pointer, count: int, width: int) -> Iterator[Val]:
        """What one tap sees, for each vector of a piece."""
        stride = self.window[-1].stride
        return ((line + number * width * stride).strided(stride, Lanes(0, width)) for number in range(count))

    def _rows(self, k: Kernel, x: Tensor, place: list[Int]) -> Iterator[tuple[list[Int], list[Int]]]:
        """The taps along the other axes that meet no padding, each with its row of the input."""
        for taps in k.grid([axis.taps for axis in self.window[:-1]]):
            row = [i * s.stride + t * s.dilation - k.dim(s.before) for i, t, s in zip(place, taps, self.window)]
            exists = k.value(True, BOOL)
            for at, size in zip(row, k.dims(x.shape[2:])):
                exists = exists & k.is_within(at, size)
            with k.when(exists):
                yield taps, row


def _span(slide: WindowAxis, outputs: int) -> int:
    return (outputs - 1) * slide.stride + (slide.taps - 1) * slide.dilation + 1


def has_few_channels(op: Conv | Pool, node: Node, target: Target) -> bool:
    """Whether a quarter of a vector holds them all, and a row may fill a whole one."""
    x, y, lanes = node.inputs[0], node.output, target.lanes(F32)
    if not op.window or any(working_dtype(value.dtype) != F32 for value in (*node.inputs, y)):
        return False
    if not all(isinstance(count, int) and 0 < count <= lanes // 4 for count in (x.shape[1], y.shape[1])):
        return False
    if is_deep(dims.evaluate(x.shape[1], {}) * times([axis.taps for axis in op.window])):
        return False
    return _span(op.window[-1], _VECTORS * lanes) <= _LONGEST_LINE and not dims.provably(lanes - 1 - y.shape[-1])


def choose_few_channels(op: Conv | Pool, node: Node) -> Choice:
    combiner, groups = (op.combiner, 1) if isinstance(op, Pool) else ("add", op.groups)
    return Choice(FewChannelsKernel(combiner, op.window, groups), (AsView(F32),) * len(node.inputs), F32)
