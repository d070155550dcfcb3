"""Pooling and depthwise convolution, by the direct method, in vectors of channels.

for each group of neighbouring pixels:                  shared between the threads
    for each vector of channels:
        for each tap: combine it into each pixel's accumulator
    epilogue on each pixel
"""

from dataclasses import dataclass

from planish.backends.cpu.elementwise import apply
from planish.backends.cpu.kernels.chains import is_deep
from planish.backends.cpu.kernels.registry import Setting, candidates_for, working_dtype
from planish.backends.cpu.language import (
    Int,
    Kernel,
    Lanes,
    Pointer,
    Variable,
    ceil_div,
    dot,
    fma,
    larger,
    round_up,
    select,
    smaller,
    times,
)
from planish.backends.cpu.points import Point
from planish.ir.dims import Dim
from planish.ir.graph import Node
from planish.ir.tensors import Tensor
from planish.ir.types import F32, F64
from planish.ir.variants import Layout
from planish.lowering.candidates import AsDense, AsView, Candidate, Choice
from planish.lowering.layouts import channels_last
from planish.ops import Conv, Pool, WindowAxis
from planish.ops.reductions import Combiner, identity

# Neighbouring pixels that share each weight, and whose sums hide each other's latency.
_PIXELS = 4
# A row of up to this many taps is unrolled.
_UNROLLED_TAPS = 7
# The epilogue costs about as much as this many taps.
_EPILOGUE_TAPS = 8


@dataclass(frozen=True)
class WindowKernel:
    """With a second operand, each tap is weighted."""

    combiner: Combiner
    window: tuple[WindowAxis, ...]

    name = "window"

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        order = channels_last(result.rank)
        Sweep(k, self, result.transpose(order), operands[0].transpose(order), *operands[1:]).emit()


class Sweep:
    def __init__(
        self, k: Kernel, kernel: WindowKernel, result: Tensor, x: Tensor, weights: Tensor | None = None
    ) -> None:
        self.k, self.combiner, self.window = k, kernel.combiner, kernel.window
        self.result, self.x, self.weights = result, x, weights
        self.pixels, self.channels = k.dims(result.shape[:-1]), k.dim(x.shape[-1])
        is_long = self.combiner == "add" and x.dtype == F32 and is_deep(times([slide.taps for slide in self.window]))
        self.sums = F64 if is_long else x.dtype
        self.width = k.target.lanes(F32) * (2 if x.shape[-1] % (2 * k.target.lanes(F32)) == 0 else 1)

    def emit(self) -> None:
        k, slide, dtype = self.k, self.window[-1], self.x.dtype
        count = min(self.pixels[-1], _PIXELS) if isinstance(self.pixels[-1], int) else _PIXELS
        line = round_up(self.channels, self.width)
        totals, self.padding = k.scratch(dtype, count * line), k.scratch(dtype, line)
        groups = [*self.pixels[:-1], ceil_div(self.pixels[-1], count)]
        reach = (count - 1) * slide.stride + (slide.taps - 1) * slide.dilation
        cycles = (
            (times([s.taps for s in self.window]) + _EPILOGUE_TAPS)
            * count
            * ceil_div(self.channels, k.target.lanes(F32))
        )
        for start, stop in k.parallel(times(groups), cycles):
            for at in k.loop(line, step=self.width):
                self.padding[Lanes(at, self.width)] = identity(self.combiner, dtype)
            for batch, *place in k.walk(groups, start, stop):
                place[-1] *= count
                corner = [i * s.stride - k.dim(s.before) for i, s in zip(place, self.window)]
                first = k.value(corner[-1])
                for inside in k.either((first >= 0) & (first + reach < k.dim(self.x.shape[-2]))):
                    self.compute(totals, line, batch, corner, count, inside)
                for pixel in k.loop(smaller(self.pixels[-1] - place[-1], count)):
                    for lanes in k.vectors(k.dim(self.result.shape[-1]), self.width):
                        core = totals[Lanes(pixel * line + lanes.start, self.width)]
                        Point(k, [batch, *place[:-1], place[-1] + pixel], lanes).write(self.result, core)

    def compute(self, out: Pointer, line: Int, batch: Int, corner: list[Int], count: int, inside: bool) -> None:
        """The results of neighbouring pixels, a line apart."""
        for lanes in self.k.vectors(self.channels, self.width):
            totals = self.fresh_totals(count)
            self.combine(totals, batch, corner, lanes, inside)
            for offset, total in enumerate(totals):
                out[Lanes(offset * line + lanes.start, self.width)] = total.value.to(out.dtype)

    def fresh_totals(self, count: int) -> list[Variable]:
        return [self.k.variable(identity(self.combiner, self.sums), self.sums, self.width) for _ in range(count)]

    def combine(
        self, totals: list[Variable], batch: Int, corner: list[Int], lanes: Lanes, inside: bool, output: Int = 0
    ) -> None:
        """The windows of neighbouring pixels. If they are `inside`, they meet no padding along the last axis."""
        k, x, count = self.k, self.x, len(totals)

        def visit(tap: list[Int]) -> None:
            axis = len(tap)
            if axis == len(self.window):
                return self.accumulate(totals, batch, corner, tap, lanes, inside, output)
            slide = self.window[axis]
            if axis < len(self.window) - 1:
                taps = k.loop(*self.taps_inside(slide, corner[axis], corner[axis], x.shape[axis + 1]))
            elif slide.taps > _UNROLLED_TAPS:
                last_corner = corner[axis] + (count - 1) * slide.stride
                taps = k.loop(*self.taps_inside(slide, corner[axis], last_corner, x.shape[axis + 1]))
            else:
                taps = iter(range(slide.taps))
            for t in taps:
                visit([*tap, t])

        visit([])

    def taps_inside(self, slide: WindowAxis, first_corner: Int, last_corner: Int, extent: Dim) -> tuple[Int, Int]:
        """The stop and the start of the taps that are not padding for all of these windows."""
        start = ceil_div(larger(-last_corner, 0), slide.dilation)
        return smaller(ceil_div(larger(self.k.dim(extent) - first_corner, 0), slide.dilation), slide.taps), start

    def accumulate(
        self,
        totals: list[Variable],
        batch: Int,
        corner: list[Int],
        tap: list[Int],
        lanes: Lanes,
        inside: bool,
        output: Int,
    ) -> None:
        k, weights, slide = self.k, self.weights, self.window[-1]
        *outer, _ = (c + t * s.dilation for c, t, s in zip(corner, tap, self.window))
        *strides, step = k.dims(self.x.strides[:-1])
        row = k.start_of(self.x) + dot([batch, *outer], strides)
        weight = (k.start_of(weights) + dot([output, 0, *tap], k.dims(weights.strides)))[lanes] if weights else None
        for offset, total in enumerate(totals):
            column = k.value(corner[-1] + (tap[-1] * slide.dilation + offset * slide.stride))
            pixel = row + column * step
            if not inside:
                exists = (column >= 0) & (column < k.dim(self.x.shape[-2]))
                pixel = Pointer.at(select(exists, pixel.address, self.padding.address), pixel.dtype)
            seen, old = pixel[lanes].to(self.sums), total.value
            total.value = apply(self.combiner, old, seen) if weight is None else fma(seen, weight.to(self.sums), old)


def image_layouts(node: Node) -> tuple[Layout, ...]:
    """Channels last for a window's input and output, and LINEAR for its weights."""
    last = Layout.DHWC if node.output.rank == 5 else Layout.HWC
    return (last, *[Layout.LINEAR] * (len(node.inputs) - 1), last)


def choose_depthwise(op: Conv, node: Node) -> Choice:
    dtype, rank = working_dtype(node.output.dtype), node.output.rank
    return Choice(WindowKernel("add", op.window), (AsView(dtype, 1), AsDense(dtype, (*range(1, rank), 0))), dtype)


@candidates_for(Pool)
def _pool(op: Pool, node: Node, setting: Setting) -> list[Candidate]:
    dtype = working_dtype(node.output.dtype)
    return [Candidate(Choice(WindowKernel(op.combiner, op.window), (AsView(dtype, 1),), dtype), 0, image_layouts(node))]
