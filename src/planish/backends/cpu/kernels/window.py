"""Pooling, and convolution that is depthwise or in small groups, by the direct method, in vectors of channels.

for each band of rows and group of neighbouring pixels:     shared between the threads
    for each vector of channels, and each row:
        for each input under the windows: combine it into the accumulators of the pixels that see it
        epilogue on each pixel
"""

import itertools
from dataclasses import dataclass

from planish.backends.cpu.elementwise import apply
from planish.backends.cpu.kernels.chains import is_deep
from planish.backends.cpu.kernels.few_channels import choose_few_channels, has_few_channels
from planish.backends.cpu.kernels.registry import Setting, candidates_for, working_dtype
from planish.backends.cpu.kernels.sliding import SlidingKernel, can_slide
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
from planish.backends.cpu.points import Point, prefetch
from planish.backends.cpu.targets import Target
from planish.ir.graph import Node
from planish.ir.tensors import Tensor
from planish.ir.types import F32, F64
from planish.ir.variants import Layout
from planish.lowering.candidates import AsDense, AsView, Candidate, Choice
from planish.lowering.layouts import channels_last
from planish.ops import Conv, Pool, WindowAxis
from planish.ops.reductions import Combiner, identity
from planish.ops.views import fixed

# At most so many neighbouring pixels share their inputs and weights, and their sums hide each other's latency.
_PIXELS = 8
# The rows of a band meet the same inputs again, while those are in the first-level cache.
_BAND = 4
# A row of up to this many taps is unrolled.
_UNROLLED_TAPS = 7
# The epilogue costs about as much as this many taps.
_EPILOGUE_TAPS = 8


@dataclass(frozen=True)
class WindowKernel:
    """With a second operand, each tap is weighted."""

    combiner: Combiner
    window: tuple[WindowAxis, ...]
    group: int = 1  # so many neighbouring channels all see each other

    name = "window"

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        order = channels_last(result.rank)
        Sweep(k, self, result.transpose(order), operands[0].transpose(order), *operands[1:]).emit()


class Sweep:
    def __init__(
        self, k: Kernel, kernel: WindowKernel, result: Tensor, x: Tensor, weights: Tensor | None = None
    ) -> None:
        self.k, self.combiner, self.window, self.group = k, kernel.combiner, kernel.window, kernel.group
        self.result, self.x, self.weights = result, x, weights
        self.pixels, self.channels = k.dims(result.shape[:-1]), k.dim(x.shape[-1])
        is_long = (
            self.combiner == "add"
            and x.dtype == F32
            and is_deep(times([self.group, *(slide.taps for slide in self.window)]))
        )
        self.sums = F64 if is_long else x.dtype
        self.width, row = k.target.lanes(F32), self.pixels[-1]
        self.count = -(-row // -(-row // _PIXELS)) if isinstance(row, int) else _PIXELS

    def emit(self) -> None:
        k, dtype, count = self.k, self.x.dtype, self.count
        line = round_up(self.channels, self.width)
        self.totals, self.padding = k.scratch(dtype, count * self.width), k.scratch(dtype, line)
        band = _BAND if len(self.window) > 1 else 1
        groups = [*self.pixels[:-2], ceil_div(self.pixels[-2], band), ceil_div(self.pixels[-1], count)]
        taps = times([slide.taps for slide in self.window]) * self.group
        cycles = (taps + _EPILOGUE_TAPS) * band * count * line // self.width // 2
        for start, stop in k.parallel(times(groups), cycles):
            for at in k.loop(line, step=self.width):
                self.padding[Lanes(at, self.width)] = identity(self.combiner, dtype)
            for *outer, down, across in k.walk(groups, start, stop):
                for lanes in k.vectors(k.dim(self.result.shape[-1]), self.width):
                    for row in k.loop(smaller(self.pixels[-2] - down * band, band) if band > 1 else 1):
                        self.emit_group([*outer, down * band + row, across * count], lanes)

    def emit_group(self, index: list[Int], lanes: Lanes) -> None:
        """One vector of the pixels from `index` on."""
        k, slide, (batch, *place) = self.k, self.window[-1], index
        corner = [i * s.stride - k.dim(s.before) for i, s in zip(place, self.window)]
        first, reach = k.value(corner[-1]), (self.count - 1) * slide.stride + (slide.taps - 1) * slide.dilation
        for inside in k.either((first >= 0) & (first + reach < k.dim(self.x.shape[-2]))):
            self.compute(batch, corner, lanes, inside)
        for pixel in k.loop(smaller(self.pixels[-1] - place[-1], self.count)):
            *outer, column = *index[:-1], index[-1] + pixel
            Point(k, [*outer, column], lanes).write(self.result, self.totals[Lanes(pixel * self.width, self.width)])
            prefetch(k, self.result, [*outer, column + self.count, lanes.start])

    def compute(self, batch: Int, corner: list[Int], lanes: Lanes, inside: bool) -> None:
        """A vector of the results of neighbouring pixels."""
        totals = self.fresh_totals()
        self.combine(totals, batch, corner, lanes, inside)
        for pixel, total in enumerate(totals):
            self.totals[Lanes(pixel * self.width, self.width)] = total.value.to(self.totals.dtype)

    def fresh_totals(self) -> list[Variable]:
        return [self.k.variable(identity(self.combiner, self.sums), self.sums, self.width) for _ in range(self.count)]

    def combine(
        self, totals: list[Variable], batch: Int, corner: list[Int], lanes: Lanes, inside: bool, output: Int = 0
    ) -> None:
        """The windows of neighbouring pixels. If they are `inside`, they meet no padding along the last axis."""
        k, slide = self.k, self.window[-1]

        def visit(outer: list[Int]) -> None:
            axis = len(outer)
            if axis < len(self.window) - 1:
                for tap in k.loop(*self.taps_inside(axis, corner[axis], corner[axis])):
                    visit([*outer, tap])
            elif slide.taps <= _UNROLLED_TAPS:
                self.accumulate(totals, batch, corner, [*outer, 0], slide.taps, lanes, inside, output)
            else:
                for tap in k.loop(
                    *self.taps_inside(axis, corner[axis], corner[axis] + (self.count - 1) * slide.stride)
                ):
                    self.accumulate(totals, batch, corner, [*outer, tap], 1, lanes, inside, output)

        visit([])

    def taps_inside(self, axis: int, first_corner: Int, last_corner: Int) -> tuple[Int, Int]:
        """The stop and the start of the taps that are not padding for all of these windows."""
        slide, extent = self.window[axis], self.x.shape[axis + 1]
        start = ceil_div(larger(-last_corner, 0), slide.dilation)
        return smaller(ceil_div(larger(self.k.dim(extent) - first_corner, 0), slide.dilation), slide.taps), start

    def accumulate(
        self,
        totals: list[Variable],
        batch: Int,
        corner: list[Int],
        tap: list[Int],
        taps: int,
        lanes: Lanes,
        inside: bool,
        output: Int,
    ) -> None:
        """So many `taps` along the last axis, from `tap` on. Each input is read once."""
        k, slide, (*strides, step) = self.k, self.window[-1], self.k.dims(self.x.strides[:-1])
        *outer, first = (c + t * s.dilation for c, t, s in zip(corner, tap, self.window))
        row = k.start_of(self.x) + (dot([batch, *outer], strides) + first * step)
        uses = sorted((p * slide.stride + t * slide.dilation, p, t) for p in range(len(totals)) for t in range(taps))
        pixels = {column: row + column * step for column, _, _ in uses}
        for column, pixel in () if inside else pixels.items():
            exists = k.is_within(first + column, k.dim(self.x.shape[-2]))
            pixels[column] = Pointer.at(select(exists, pixel.address, self.padding.address), pixel.dtype)
        for member in range(self.group):
            weights = []
            if self.weights:
                steps = k.dims(self.weights.strides)
                start = k.start_of(self.weights) + dot([output, member, *tap], steps)
                weights = [(start + t * steps[-1])[lanes].to(self.sums) for t in range(taps)]
            for column, readers in itertools.groupby(uses, key=lambda use: use[0]):
                seen = pixels[column][lanes].to(self.sums)
                if self.group > 1:
                    seen = seen.shuffle([lane - lane % self.group + member for lane in range(self.width)])
                for _, p, t in readers:
                    old = totals[p].value
                    totals[p].value = fma(seen, weights[t], old) if weights else apply(self.combiner, old, seen)


def image_layouts(node: Node) -> tuple[Layout, ...]:
    """Channels last for a window's input and output, and LINEAR for its weights."""
    last = Layout.DHWC if node.output.rank == 5 else Layout.HWC
    return (last, *[Layout.LINEAR] * (len(node.inputs) - 1), last)


def has_small_groups(op: Conv, node: Node, target: Target) -> bool:
    """Whether each group has as many outputs as inputs, and several fit a vector."""
    outputs, group = node.inputs[1].shape[:2]
    if not (op.groups > 1 and isinstance(group, int) and group > 0 and outputs == op.groups * group):
        return False
    return group == 1 or (node.output.dtype == node.inputs[0].dtype == F32 and target.lanes(F32) % (2 * group) == 0)


def choose_window(op: Conv, node: Node) -> Choice:
    dtype, rank, (group,) = working_dtype(node.output.dtype), node.output.rank, fixed(node.inputs[1].shape[1:2])
    slides = dtype == F32 and group == 1 and can_slide(op.window)
    kernel = SlidingKernel(*op.window) if slides else WindowKernel("add", op.window, group)
    return Choice(kernel, (AsView(dtype, 1), AsDense(dtype, (*range(1, rank), 0))), dtype)


@candidates_for(Pool)
def _pool(op: Pool, node: Node, setting: Setting) -> list[Candidate]:
    if has_few_channels(op, node, setting.target):
        return [Candidate(choose_few_channels(op, node), 0, image_layouts(node))]
    dtype = working_dtype(node.output.dtype)
    return [Candidate(Choice(WindowKernel(op.combiner, op.window), (AsView(dtype, 1),), dtype), 0, image_layouts(node))]
