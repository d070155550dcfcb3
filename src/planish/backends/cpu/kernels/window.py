"""Windows that keep their channels apart: pooling and depthwise convolution, in vectors of channels."""

from dataclasses import dataclass

from planish.backends.cpu.elementwise import apply
from planish.backends.cpu.kernels.registry import tunes, working_dtype
from planish.backends.cpu.language import Int, Kernel, Lanes, Variable, ceil_div, dot, fma, larger, smaller, times
from planish.backends.cpu.points import Point
from planish.backends.cpu.targets import Target
from planish.ir.dims import Dim
from planish.ir.graph import Node
from planish.ir.tensors import Tensor
from planish.ir.types import F32
from planish.ir.variants import Variant
from planish.lowering.backend import AsDense, AsView, Choice
from planish.lowering.layouts import channels_last
from planish.ops import Conv, Pool, Slide
from planish.ops.reductions import Combiner, identity
from planish.tuning.combinations import AutoTuneCombination

# Neighbouring pixels that share each weight, and whose sums hide each other's latency.
_PIXELS = 4
# A row of up to this many taps is unrolled.
_UNROLLED_TAPS = 7


@dataclass(frozen=True)
class WindowKernel:
    """With a second operand, each tap is weighted."""

    combiner: Combiner
    window: tuple[Slide, ...]

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        order = channels_last(result.rank)
        _Sweep(k, self, result.transpose(order), operands[0].transpose(order), *operands[1:]).emit()


class _Sweep:
    def __init__(
        self, k: Kernel, kernel: WindowKernel, result: Tensor, x: Tensor, weights: Tensor | None = None
    ) -> None:
        self.k, self.combiner, self.window = k, kernel.combiner, kernel.window
        self.result, self.x, self.weights = result, x, weights
        *self.pixels, self.channels = k.dims(result.shape)
        self.width = k.target.lanes(F32) * (2 if result.shape[-1] % (2 * k.target.lanes(F32)) == 0 else 1)

    def emit(self) -> None:
        k, slide = self.k, self.window[-1]
        before, extent = k.dim(slide.before), k.dim(self.x.shape[-2])
        # Along the last axis, these are the outputs whose windows meet no padding.
        inner_start = ceil_div(larger(before, 0), slide.stride)
        inner_stop = larger(extent + before - (slide.taps - 1) * slide.dilation + slide.stride - 1, 0) // slide.stride
        cycles = (times([s.taps for s in self.window]) + 8) * ceil_div(self.channels, k.target.lanes(F32))
        for start, stop in k.parallel(times(self.pixels), cycles):
            for row, first, last in k.runs(self.pixels, start, stop):
                column = k.variable(first)
                with k.repeat() as go_on_while:
                    at = column.value
                    go_on_while(at < last)
                    for inside in k.either((at >= inner_start) & (at + _PIXELS <= smaller(last, inner_stop))):
                        count = _PIXELS if inside else 1
                        for lanes in k.vectors(self.channels, self.width):
                            self.emit_pixels([*row, at], count, lanes, inside)
                        column.value = at + count

    def emit_pixels(self, pixel: list[Int], count: int, lanes: Lanes, inside: bool) -> None:
        k, x = self.k, self.x
        batch, *place = pixel
        corner = [i * slide.stride - k.dim(slide.before) for i, slide in zip(place, self.window)]
        totals = [k.variable(identity(self.combiner, x.dtype), x.dtype, lanes.width) for _ in range(count)]

        def visit(tap: list[Int]) -> None:
            axis = len(tap)
            if axis == len(self.window):
                return self.accumulate(totals, batch, corner, tap, lanes)
            slide = self.window[axis]
            if inside and axis == len(self.window) - 1:
                taps = range(slide.taps) if slide.taps <= _UNROLLED_TAPS else k.loop(slide.taps)
            else:
                first, last = self.taps_inside(slide, corner[axis], x.shape[axis + 1])
                taps = k.loop(last, first)
            for t in taps:
                visit([*tap, t])

        visit([])
        for offset, total in enumerate(totals):
            Point(k, [*pixel[:-1], pixel[-1] + offset], lanes).write(self.result, total.value)

    def taps_inside(self, slide: Slide, corner: Int, extent: Dim) -> tuple[Int, Int]:
        first = ceil_div(larger(-corner, 0), slide.dilation)
        return first, smaller(ceil_div(larger(self.k.dim(extent) - corner, 0), slide.dilation), slide.taps)

    def accumulate(self, totals: list[Variable], batch: Int, corner: list[Int], tap: list[Int], lanes: Lanes) -> None:
        k, weights = self.k, self.weights
        index = [c + t * slide.dilation for c, t, slide in zip(corner, tap, self.window)]
        strides = k.dims(self.x.strides[:-1])
        first = k.start_of(self.x) + dot([batch, *index], strides)
        weight = (k.start_of(weights) + dot(tap, k.dims(weights.strides[2:])))[lanes] if weights else None
        for offset, total in enumerate(totals):
            seen = (first + offset * self.window[-1].stride * strides[-1])[lanes]
            total.value = apply(self.combiner, total.value, seen) if weight is None else fma(seen, weight, total.value)


def channels_last_offers(op: Conv | Pool, node: Node, target: Target) -> list[AutoTuneCombination]:
    """There is no choice, but the neighbours' choices count on the layout."""
    last = "DHWC" if node.output.rank == 5 else "HWC"
    return [AutoTuneCombination(None, ", ".join([last, *["LINEAR"] * (len(node.inputs) - 1), last]))]


def choose_depthwise(op: Conv, node: Node) -> Choice:
    dtype, rank = working_dtype(node.output.dtype), node.output.rank
    return Choice(WindowKernel("add", op.window), (AsView(dtype, 1), AsDense(dtype, (*range(1, rank), 0))), dtype)


@tunes(Pool, channels_last_offers)
def _pool(op: Pool, node: Node, target: Target, variant: Variant | None) -> Choice:
    dtype = working_dtype(node.output.dtype)
    return Choice(WindowKernel(op.combiner, op.window), (AsView(dtype, 1),), dtype)
