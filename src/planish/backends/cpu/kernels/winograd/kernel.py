"""Winograd's minimal filtering, after Lavin and Gray: a patch of outputs takes one product for each point.

A dilated axis is so many interleaved plain ones, and a strided one their sum. A long window on one axis is cut into
pieces, which lengthen the depth. All of a block's data stays in the second-level cache.

    for each block of patches and range of panels:          shared between the threads
        for each patch: transform its inputs, and ask the guard whether it is fit
        for each panel of output channels:
            for each point: products = inputs @ weights     by the microkernel
            for each patch:
                transform its products back, or if it is not fit convolve it directly
                epilogue on its outputs
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from planish.backends.cpu.kernels.microkernel import Strips, Tile
from planish.backends.cpu.kernels.winograd.guard import Guard
from planish.backends.cpu.kernels.winograd.transforms import Strided, Transform
from planish.backends.cpu.language import (
    Int,
    Kernel,
    Lanes,
    Pointer,
    Val,
    ceil_div,
    dot,
    larger,
    round_up,
    select,
    smaller,
    times,
)
from planish.backends.cpu.points import Point, prefetch
from planish.ir.tensors import Tensor, dense_strides
from planish.ir.types import BOOL, F32, I64
from planish.lowering.layouts import channels_last
from planish.ops import WindowAxis
from planish.ops.views import fixed
from planish.system import CACHE_LINE

# Threads that share a block each transform its inputs again, which so many columns each make up for.
_LEAST_COLUMNS = 64
# A block is cut until each thread has this many tasks. The transforms cost about as much as so much more depth.
_TASKS_PER_THREAD, _TRANSFORM_DEPTH = 3, 32
_LINE = CACHE_LINE // F32.itemsize

Extent = TypeVar("Extent", int, Int)


@dataclass(frozen=True)
class WinogradKernel:
    tile: Tile
    window: tuple[WindowAxis, ...]
    transforms: tuple[Transform | Strided, ...]
    strips: int

    name, kind = "winograd", "gemm"

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        k.body.effort = "light"  # its transforms are unrolled, and its products are the microkernel's
        order = channels_last(result.rank)
        _Patches(k, self, result.transpose(order), operands[0].transpose(order), *operands[1:]).emit()


def patches_along(extent: Extent, slide: WindowAxis, transform: Transform | Strided) -> Extent:
    span = transform.outputs * slide.dilation
    return (extent + (span - 1)) // span * slide.dilation


class _Patches:
    """Both `inputs` and `products` are [points, patches, channels]; the products are those of one panel."""

    def __init__(self, k: Kernel, kernel: WinogradKernel, result: Tensor, x: Tensor, *weights: Tensor) -> None:
        self.k, self.tile, self.window, self.transforms = k, kernel.tile, kernel.window, kernel.transforms
        self.result, self.x, self.strips = result, x, kernel.strips
        self.plain_weights, self.weights, self.channel_scales = map(k.start_of, weights)
        self.channels, self.columns = fixed((x.shape[-1], result.shape[-1]))
        self.pieces = -(-self.window[0].taps // self.transforms[0].taps)
        self.points = [transform.points for transform in self.transforms]
        self.point_strides = fixed(dense_strides(tuple(self.points)))
        self.extents = k.dims(result.shape[1:-1])
        self.patches = [k.dim(result.shape[0]), *map(patches_along, self.extents, self.window, self.transforms)]

    def emit(self) -> None:
        k, tile, points = self.k, self.tile, math.prod(self.points)
        most_rows, self.depth = self.strips * tile.rows, self.pieces * self.channels
        self.row = round_up(self.depth, tile.lanes) + tile.lanes * (self.channels % tile.lanes > 0)
        # An odd number of lines from point to point, or they would all fall into the same sets of the cache.
        self.input_stride = (ceil_div(most_rows * self.row, _LINE) | 1) * _LINE
        self.product_stride = (ceil_div(most_rows * tile.width, _LINE) | 1) * _LINE
        self.inputs, self.products = (
            k.scratch(F32, points * self.input_stride),
            k.scratch(F32, points * self.product_stride),
        )
        self.zeros, self.table = k.scratch(F32, self.row), k.scratch(I64, tile.rows)
        self.origins = k.scratch(I64, 2 * most_rows * len(self.patches))
        taps = [slide.taps for slide in self.window]
        self.fit, self.direct_table = k.scratch(BOOL, most_rows), k.scratch(I64, math.prod(taps) * tile.rows)
        taps[0] -= (self.pieces - 1) * self.transforms[0].taps  # those that every piece has
        self.guard = Guard(k, self.channel_scales, self.points, taps, [slide.stride for slide in self.window])

        total, panels = times(self.patches), ceil_div(self.columns, tile.width)
        strips = Strips.of(total, tile.rows)
        blocks = Strips.of(strips.count, self.strips)
        wanted = select(k.threads > 1, ceil_div(_TASKS_PER_THREAD * k.threads, blocks.count), 1)
        cuts = smaller(wanted, max(self.columns // _LEAST_COLUMNS, 1))
        cycles = points * (self.depth + _TRANSFORM_DEPTH) * (total // blocks.count) * panels * tile.vectors // 2 // cuts
        for start, stop in k.parallel(blocks.count * cuts, cycles):
            for at in k.loop(self.row, step=tile.lanes):
                self.zeros[Lanes(at, tile.lanes)] = 0
            for row in range(tile.rows):
                self.table[row] = (self.inputs + row * self.row).address
            for (block,), first_cut, last_cut in k.runs([blocks.count, cuts], start, stop):
                first, last = (strips.start(blocks.start(block + side)) for side in (0, 1))
                ahead = smaller(total - last, most_rows)
                self.locate(first, last + ahead)
                any_fit = self.transform_inputs(last - first)
                for panel in k.loop(last_cut * panels // cuts, first_cut * panels // cuts):
                    with k.when(any_fit):
                        self.multiply(panel, last - first, ahead)
                    for number in k.loop(last - first):
                        self.finish_patch(number, panel)

    def locate(self, first: Int, last: Int) -> None:
        place = self.k.variable(0)
        for batch, *patch in self.k.walk(self.patches, first, last):
            origin = [
                index // slide.dilation * (slide.dilation * transform.outputs) + index % slide.dilation
                for index, slide, transform in zip(patch, self.window, self.transforms)
            ]
            for index in batch, *origin:
                self.origins[place.value], place.value = index, place.value + 1

    def transform_inputs(self, count: Int) -> Val:
        """Also finds which patches are fit for the method, and gives whether any is."""
        k = self.k
        any_fit = k.variable(False, BOOL)
        for number in k.loop(count):
            batch, *origin = self.origin(number)
            for piece in k.loop(self.pieces):
                corner = self.corner(origin)
                corner[0] += piece * (self.transforms[0].taps * self.window[0].dilation)
                self.transform_patch(batch, corner, piece, self.inputs + (number * self.row + piece * self.channels))
            self.fit[number] = is_fit = self.guard.passes(self.outputs_inside(origin))
            any_fit.value = any_fit.value | is_fit
        return any_fit.value

    def corner(self, output: Sequence[Int]) -> list[Int]:
        """The index of the first input in an output's window."""
        return [index * slide.stride - self.k.dim(slide.before) for index, slide in zip(output, self.window)]

    def pixel(self, batch: Int, corner: Sequence[Int], steps: Sequence[Int]) -> Pointer:
        """The channels of the input that lies so many taps from a corner. In the padding they are zeros."""
        k, index = self.k, [c + step * slide.dilation for c, step, slide in zip(corner, steps, self.window)]
        inside = k.value(True, BOOL)
        for i, extent in zip(index, k.dims(self.x.shape[1:-1])):
            inside &= (k.value(i) >= 0) & (k.value(i) < extent)
        pixel = k.start_of(self.x) + dot([batch, *index], k.dims(self.x.strides[:-1]))
        return Pointer.at(select(inside, pixel.address, self.zeros.address), F32)

    def transform_patch(self, batch: Int, corner: list[Int], piece: Int, place: Pointer) -> None:
        """The last axis is transformed on the way in, and the others where they then lie."""
        k, lanes = self.k, self.tile.lanes
        for outer in k.grid(self.points[:-1]):
            sources = [self.pixel(batch, corner, [*outer, point]) for point in range(self.points[-1])]
            line = place + dot(outer, self.point_strides[:-1]) * self.input_stride
            for part in k.vectors(self.channels, lanes):
                for point, value in enumerate(self.transforms[-1].forward([source[part] for source in sources])):
                    (line + point * self.input_stride)[Lanes(part.start, lanes)] = value
            self.guard.weigh(sources, self.channels, outer, piece)
        for axis, transform in enumerate(self.transforms[:-1]):
            self.in_place(place, self.input_stride, self.channels, self.points, axis, transform.forward)

    def in_place(
        self,
        place: Pointer,
        stride: Int,
        width: int,
        shape: list[int],
        axis: int,
        change: Callable[[Sequence[Val]], list[Val]],
    ) -> None:
        """Change each line of a patch's points along one axis."""
        k, lanes, step = self.k, self.tile.lanes, self.point_strides[axis] * stride
        for index in k.grid([*shape[:axis], 1, *shape[axis + 1 :]]) if shape[axis] > 1 else ():
            line = place + dot(index, self.point_strides) * stride
            for at in k.loop(width, step=lanes):
                for point, value in enumerate(change([line[Lanes(at + i * step, lanes)] for i in range(shape[axis])])):
                    line[Lanes(at + point * step, lanes)] = value

    def multiply(self, panel: Int, rows: Int, ahead: Int) -> None:
        """Meanwhile, what the next block's `ahead` patches need for this panel is fetched, a share at each point."""
        k, size, points = self.k, self.depth * self.tile.width, math.prod(self.points)
        for point in k.loop(points):
            for number in k.loop((point + 1) * ahead // points, point * ahead // points):
                self.prefetch_patch(rows + number, panel)
            weights = self.weights + (panel * points + point) * size
            self.tile.multiply_strips(
                k,
                rows,
                self.row,
                table=self.table,
                left_offset=point * self.input_stride,
                depth=self.depth,
                panels=weights,
                out=self.products + point * self.product_stride,
                upcoming=weights + 2 * size,
            )

    def origin(self, number: Int) -> list[Int]:
        """The index of a patch's first output."""
        return [self.origins[number * len(self.patches) + axis] for axis in range(len(self.patches))]

    def prefetch_patch(self, number: Int, panel: Int) -> None:
        """Of its inputs, only the last ones, which no earlier patch has."""
        k, width, (batch, *origin) = self.k, self.tile.width, self.origin(number)
        reach = [(slide.taps - 1) * slide.dilation - k.dim(slide.before) for slide in self.window]
        share = round_up(ceil_div(self.channels * width, self.columns), _LINE)
        for index in k.grid([transform.outputs for transform in self.transforms]):
            pixel = self.output_at(origin, index)
            for column in range(0, width, _LINE):
                prefetch(k, self.result, [batch, *pixel, panel * width + column])
            for channel in k.loop(smaller((panel + 1) * share, self.channels), panel * share, _LINE):
                for back in itertools.product(*(range(slide.stride) for slide in self.window)):
                    place = (i * s.stride + (far - b) for i, s, far, b in zip(pixel, self.window, reach, back))
                    prefetch(k, self.x, [batch, *place, channel])

    def outputs_inside(self, origin: Sequence[Int]) -> list[Int]:
        """How many outputs a patch has along each axis. At the far edges they are fewer."""
        return [
            smaller(ceil_div(larger(extent - start, 0), slide.dilation), transform.outputs)
            for extent, start, slide, transform in zip(self.extents, origin, self.window, self.transforms)
        ]

    def output_at(self, origin: Sequence[Int], index: Sequence[Int]) -> list[Int]:
        return [start + i * slide.dilation for start, i, slide in zip(origin, index, self.window)]

    def finish_patch(self, number: Int, panel: Int) -> None:
        k, width = self.k, self.tile.width
        place, (batch, *origin) = self.products + number * width, self.origin(number)
        inside = self.outputs_inside(origin)
        for is_fit in k.either(self.fit[number]):
            if is_fit:
                self.transform_products(place)
            else:
                self.convolve_directly(place, panel, batch, origin, inside)
        for index in k.grid(inside):
            core = (place + dot(index, self.point_strides) * self.product_stride)[Lanes(0, width)]
            for lanes in k.vectors_between(panel, panel + 1, width, self.columns):
                Point(k, [batch, *self.output_at(origin, index)], lanes).write(self.result, core)

    def transform_products(self, place: Pointer) -> None:
        shape = list(self.points)
        for axis, transform in enumerate(self.transforms):
            self.in_place(place, self.product_stride, self.tile.width, shape, axis, transform.inverse)
            shape[axis] = transform.outputs

    def convolve_directly(self, place: Pointer, panel: Int, batch: Int, origin: list[Int], inside: list[Int]) -> None:
        """A tile for each line of outputs. It leaves them where the inverse transform would."""
        k, tile, taps = self.k, self.tile, [slide.taps for slide in self.window]
        for outer in k.grid(inside[:-1]):
            for first in k.loop(inside[-1], step=tile.rows):
                rows = smaller(inside[-1] - first, tile.rows)
                for row in k.loop(rows):
                    corner, entry = self.corner(self.output_at(origin, [*outer, first + row])), k.variable(row)
                    for tap in k.grid(taps):
                        self.direct_table[entry.value] = self.pixel(batch, corner, tap).address
                        entry.value = entry.value + tile.rows
                tile.multiply(
                    k,
                    rows=rows,
                    table=self.direct_table,
                    table_stride=tile.rows,
                    taps=math.prod(taps),
                    depth=self.channels,
                    panels=self.plain_weights + panel * (math.prod(taps) * self.channels * tile.width),
                    out=place + dot([*outer, first], self.point_strides) * self.product_stride,
                    out_stride=self.product_stride,
                )
