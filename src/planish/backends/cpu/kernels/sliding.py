"""Depthwise convolution with so few taps that their weights stay in registers, while the window slides along a row.

for each band of rows and piece of its width:           shared between the threads
    for each vector of channels:
        load the weights
        for each row and pixel:
            read the columns that enter the window, and add them to the sums of all pixels that see them
            epilogue on the sum that is complete
"""

from dataclasses import dataclass
from itertools import pairwise

from planish.backends.cpu.kernels.microkernel import Strips
from planish.backends.cpu.language import Int, Kernel, Lanes, Pointer, Val, ceil_div, dot, fma, select, times
from planish.backends.cpu.points import Point, prefetch
from planish.ir.tensors import Tensor
from planish.ir.types import F32
from planish.lowering.layouts import channels_last
from planish.ops import WindowAxis

# With more, sharing a weight among neighbouring pixels is as quick.
_MOST_TAPS = 9
# The rows of a band meet the same inputs again. An image that outgrows the cache has low bands, and prefetches.
_BAND, _LOW_BAND = 4, 2
# Each piece of a row begins with a few columns that give no result.
_PIECE = 32
# The epilogue costs about as much as this many taps.
_EPILOGUE_TAPS = 8


def can_slide(window: tuple[WindowAxis, ...]) -> bool:
    if len(window) != 2:
        return False
    down, across = window
    return down.taps * across.taps <= _MOST_TAPS and across.dilation == 1 and across.stride <= across.taps


@dataclass(frozen=True)
class SlidingKernel:
    down: WindowAxis
    across: WindowAxis

    name = "window"

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        order = channels_last(result.rank)
        _Slide(k, self, result.transpose(order), operands[0].transpose(order), operands[1]).emit()


class _Slide:
    def __init__(self, k: Kernel, kernel: SlidingKernel, result: Tensor, x: Tensor, weights: Tensor) -> None:
        self.k, self.down, self.across = k, kernel.down, kernel.across
        self.result, self.x, self.weights = result, x, weights
        self.is_large = times(k.dims(x.shape)) * F32.itemsize > k.target.l2_bytes
        self.zeros = k.scratch(F32, k.target.lanes(F32))

    def emit(self) -> None:
        k, down, across, lanes = self.k, self.down, self.across, self.k.target.lanes(F32)
        batches, height, width, channels = k.dims(self.result.shape)
        bands, pieces = ceil_div(height, select(self.is_large, _LOW_BAND, _BAND)), Strips.of(width, _PIECE)
        tasks, vectors = [batches, bands, pieces.count], height // bands * pieces.least * ceil_div(channels, lanes)
        for start, stop in k.parallel(times(tasks), vectors * (down.taps * across.taps + _EPILOGUE_TAPS) // 2):
            self.zeros[Lanes(0, lanes)] = 0
            for batch, band, piece in k.walk(tasks, start, stop):
                top, bottom = (edge * height // bands for edge in (band, band + 1))
                for part in k.vectors(channels, lanes):
                    by_column = [[self.weight(i, j)[part] for i in range(down.taps)] for j in range(across.taps)]
                    for row in k.loop(bottom, top):
                        self.emit_row(by_column, batch, row, pieces.start(piece), pieces.start(piece + 1), part)

    def weight(self, *tap: int) -> Pointer:
        return self.k.start_of(self.weights) + dot(tap, self.k.dims(self.weights.strides[2:]))

    def emit_row(self, weights: list[list[Val]], batch: Int, row: Int, first: Int, last: Int, part: Lanes) -> None:
        k, down, across = self.k, self.down, self.across
        (height, width), (*strides, step) = k.dims(self.x.shape[1:3]), k.dims(self.x.strides[:3])
        lines = []  # each with its step from pixel to pixel, which is 0 in the padding
        for tap in range(down.taps):
            at = row * down.stride + (tap * down.dilation - k.dim(down.before))
            line, exists = k.start_of(self.x) + (dot([batch, at], strides) + part.start), k.is_within(at, height)
            lines.append((Pointer.at(select(exists, line.address, self.zeros.address), F32), select(exists, step, 0)))
        sums = [k.variable(0, F32, part.width) for _ in range(-(-across.taps // across.stride))]
        for pixel in k.loop(last, first - (len(sums) - 1)):
            for tap in range(across.taps - across.stride, across.taps):
                column = pixel * across.stride + (tap - k.dim(across.before))
                with k.when(k.is_within(column, width)):
                    seen = [line[Lanes(column * pitch, part.width, part.count)] for line, pitch in lines]
                    for total, factors in zip(sums, weights[tap :: -across.stride]):
                        for value, factor in zip(seen, factors):
                            total.value = fma(value, factor, total.value)
                    for _ in k.provided(self.is_large):
                        for line, pitch in lines[-down.stride :]:
                            (line + (column * pitch + _LOW_BAND * down.stride * strides[1])).prefetch()
            with k.when(k.value(pixel) >= first):
                Point(k, [batch, row, pixel], part).write(self.result, sums[0].value)
                for _ in k.provided(self.is_large):
                    prefetch(k, self.result, [batch, row + _LOW_BAND, pixel, part.start])
            for total, following in pairwise(sums):
                total.value = following.value
            sums[-1].value = 0
