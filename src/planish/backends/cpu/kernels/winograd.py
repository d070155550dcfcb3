"""Winograd's convolution: a patch of outputs takes one product per point, rather than one per output and tap.

A block of patches is transformed, multiplied and transformed back while it is in the second-level cache. A dilated
axis is so many interleaved plain ones, and a strided one their sum. A long window on one axis is cut into pieces, which
lengthen the depth.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from planish.backends.cpu.kernels.contraction import quickly
from planish.backends.cpu.kernels.cook_toom import Strided, Transform
from planish.backends.cpu.kernels.dots import Dot
from planish.backends.cpu.kernels.tile import Strips, Tile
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
from planish.backends.cpu.targets import Target
from planish.ir.graph import Node
from planish.ir.program import Packing
from planish.ir.tensors import Tensor, dense_strides
from planish.ir.types import BOOL, F32, I64
from planish.lowering.backend import AsView, Choice
from planish.lowering.layouts import channels_last
from planish.ops import Constant, Conv, Slide
from planish.ops.views import fixed
from planish.runtime.system import CACHE_LINE

# With fewer channels the transforms cost more than they save. Nor is a filter that counts pixels then made inexact.
_LEAST_CHANNELS = 16
_LEAST_SAVING = 1.3
# Each phase of a stride has its own points, and a patch must stay small.
_WIDEST_STRIDE = 2
# Threads that share a block each transform its inputs again, which so many columns each make up for.
_LEAST_COLUMNS = 64
_LINE = CACHE_LINE // F32.itemsize


@dataclass(frozen=True)
class Scheme:
    points: int  # on each axis
    strips: int  # of patches in a block


# By tactic.
SCHEMES = {
    100 * hundreds + points: Scheme(points, strips)
    for hundreds, strips in enumerate((4, 2, 8, 16), 1)
    for points in (4, 6, 8)
}


@dataclass(frozen=True)
class WinogradKernel:
    tile: Tile
    window: tuple[Slide, ...]
    transforms: tuple[Transform | Strided, ...]
    strips: int

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        order = channels_last(result.rank)
        _Patches(k, self, result.transpose(order), operands[0].transpose(order), operands[1]).emit()


class _Patches:
    """Both `inputs` and `products` are [points, patches, channels]; the products are those of one panel."""

    def __init__(self, k: Kernel, kernel: WinogradKernel, result: Tensor, x: Tensor, weights: Tensor) -> None:
        self.k, self.tile, self.window, self.transforms = k, kernel.tile, kernel.window, kernel.transforms
        self.result, self.x, self.weights, self.strips = result, x, weights, kernel.strips
        self.channels, self.columns = fixed((x.shape[-1], result.shape[-1]))
        self.pieces = -(-self.window[0].taps // self.transforms[0].taps)
        self.points = [transform.points for transform in self.transforms]
        self.point_strides = fixed(dense_strides(tuple(self.points)))
        self.extents = k.dims(result.shape[1:-1])
        spans = [transform.outputs * slide.dilation for transform, slide in zip(self.transforms, self.window)]
        counts = [
            ceil_div(extent, span) * slide.dilation for extent, span, slide in zip(self.extents, spans, self.window)
        ]
        self.patches = [k.dim(result.shape[0]), *counts]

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

        total, panels = times(self.patches), ceil_div(self.columns, tile.width)
        strips = Strips.of(total, tile.rows)
        blocks = Strips.of(strips.count, self.strips)
        wanted = select(k.threads > 1, ceil_div(3 * k.threads, blocks.count), 1)
        cuts = smaller(wanted, max(self.columns // _LEAST_COLUMNS, 1))
        cycles = points * (self.depth + 32) * (total // blocks.count) * panels * tile.vectors // 2 // cuts
        for start, stop in k.parallel(blocks.count * cuts, cycles):
            for at in k.loop(self.row, step=tile.lanes):
                self.zeros[Lanes(at, tile.lanes)] = 0
            for row in range(tile.rows):
                self.table[row] = (self.inputs + row * self.row).address
            with quickly(k, self.result):
                for (block,), first_cut, last_cut in k.runs([blocks.count, cuts], start, stop):
                    first, last = (strips.start(blocks.start(block + side)) for side in (0, 1))
                    ahead = smaller(total - last, most_rows)
                    self.locate(first, last + ahead)
                    self.transform_inputs(last - first)
                    for panel in k.loop(last_cut * panels // cuts, first_cut * panels // cuts):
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

    def transform_inputs(self, count: Int) -> None:
        k = self.k
        for number in k.loop(count):
            batch, *origin = self.origin(number)
            for piece in k.loop(self.pieces):
                corner = [index * slide.stride - k.dim(slide.before) for index, slide in zip(origin, self.window)]
                corner[0] += piece * (self.transforms[0].taps * self.window[0].dilation)
                self.transform_patch(batch, corner, self.inputs + (number * self.row + piece * self.channels))

    def transform_patch(self, batch: Int, corner: list[Int], place: Pointer) -> None:
        """The last axis is transformed on the way in, and the others where they then lie."""
        k, lanes = self.k, self.tile.lanes
        strides, extents = k.dims(self.x.strides[:-1]), k.dims(self.x.shape[1:-1])
        for outer in k.grid(self.points[:-1]):
            sources = []
            for point in range(self.points[-1]):
                index = [c + i * slide.dilation for c, i, slide in zip(corner, [*outer, point], self.window)]
                inside = k.value(True, BOOL)
                for i, extent in zip(index, extents):
                    inside &= (k.value(i) >= 0) & (k.value(i) < extent)
                pixel = k.start_of(self.x) + dot([batch, *index], strides)
                sources.append(Pointer.at(select(inside, pixel.address, self.zeros.address), F32))
            line = place + dot(outer, self.point_strides[:-1]) * self.input_stride
            for part in k.vectors(self.channels, lanes):
                for point, value in enumerate(self.transforms[-1].forward([source[part] for source in sources])):
                    (line + point * self.input_stride)[Lanes(part.start, lanes)] = value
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
            weights = k.start_of(self.weights) + (panel * points + point) * size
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
            pixel = [start + i * slide.dilation for start, i, slide in zip(origin, index, self.window)]
            for column in range(0, width, _LINE):
                prefetch(k, self.result, [batch, *pixel, panel * width + column])
            for channel in k.loop(smaller((panel + 1) * share, self.channels), panel * share, _LINE):
                for back in itertools.product(*(range(slide.stride) for slide in self.window)):
                    place = (i * s.stride + (far - b) for i, s, far, b in zip(pixel, self.window, reach, back))
                    prefetch(k, self.x, [batch, *place, channel])

    def finish_patch(self, number: Int, panel: Int) -> None:
        k, width = self.k, self.tile.width
        place, shape = self.products + number * width, list(self.points)
        for axis, transform in enumerate(self.transforms):
            self.in_place(place, self.product_stride, width, shape, axis, transform.inverse)
            shape[axis] = transform.outputs
        batch, *origin = self.origin(number)
        dilations = [slide.dilation for slide in self.window]
        inside = [
            smaller(ceil_div(larger(extent - start, 0), dilation), outputs)
            for extent, start, dilation, outputs in zip(self.extents, origin, dilations, shape)
        ]
        for index in k.grid(inside):
            pixel = [batch, *(start + i * dilation for start, i, dilation in zip(origin, index, dilations))]
            core = (place + dot(index, self.point_strides) * self.product_stride)[Lanes(0, width)]
            for lanes in k.vectors_between(panel, panel + 1, width, self.columns):
                Point(k, pixel, lanes).write(self.result, core)


def _transforms(window: Sequence[Slide], points: int) -> tuple[Transform | Strided, ...]:
    """For a single axis, with the length of piece that takes the fewest products."""
    if len(window) > 1 or window[0].stride > 1:
        phases = [Transform(points if slide.taps > 1 else 1, -(-slide.taps // slide.stride)) for slide in window]
        return tuple(Strided(x, s.taps, s.stride) if s.stride > 1 else x for x, s in zip(phases, window))
    choices = [(Transform(points, taps),) for taps in range(2, min(window[0].taps, points - 1) + 1)]
    return max(choices, key=lambda transforms: _saving(window, transforms))


def _saving(window: Sequence[Slide], transforms: Sequence[Transform | Strided]) -> float:
    if any(transform.outputs < 1 for transform in transforms):
        return 0
    pieces = -(-window[0].taps // transforms[0].taps)
    return math.prod(slide.taps * t.outputs / t.points for slide, t in zip(window, transforms)) / pieces


def winograd_tactics(op: Conv, node: Node) -> list[int]:
    """Those that suit a convolution, the most promising first. Lower precisions could not absorb the error."""
    x, weights = node.inputs
    if not isinstance(weights.op, Constant) or (x.dtype, weights.dtype, op.groups) != (F32, F32, 1):
        return []
    if min(fixed(weights.shape[:2])) < _LEAST_CHANNELS or x.shape[1] != weights.shape[1]:
        return []
    wide_axes = sum(slide.taps > 1 for slide in op.window)
    strided = [slide for slide in op.window if slide.stride > 1]
    if not wide_axes or any(s.stride > _WIDEST_STRIDE or s.taps <= s.stride or s.dilation > 1 for s in strided):
        return []
    # Rounding errors multiply from axis to axis, and with a stride so do the weights.
    order = {1: (8, 6, 4), 2: (4, 6) if strided else (6, 4)}.get(wide_axes, (4,))
    saving = [points for points in order if _saving(op.window, _transforms(op.window, points)) >= _LEAST_SAVING]
    tactics = [tactic for tactic, scheme in SCHEMES.items() if scheme.points in saving]
    # Along one axis there is little arithmetic to hide a large block's fetching, unless the weights are large.
    usual = 4 if wide_axes > 1 else 8 if math.prod(fixed(weights.shape[:2])) > 128 * 128 else 2
    return sorted(tactics, key=lambda tactic: (SCHEMES[tactic].strips != usual, saving.index(SCHEMES[tactic].points)))


def choose_winograd(op: Conv, node: Node, target: Target, scheme: Scheme) -> Choice:
    outputs, channels, *taps = fixed(node.inputs[1].shape)
    transforms, tile = _transforms(op.window, scheme.points), Tile.for_target(target, Dot.plain(F32), outputs)
    first, *others = (transform.weight_matrix() for transform in transforms)
    # Each point of the first axis has a row for each piece, which is zero outside that piece's own taps.
    length = transforms[0].taps
    spread = [
        ([0.0] * start + row + [0.0] * taps[0])[: taps[0]] for row in first for start in range(0, taps[0], length)
    ]
    mixes = tuple(tuple(map(tuple, matrix)) for matrix in (spread, *others))
    packing = Packing(F32, (outputs, channels, *taps), (*range(2, 2 + len(taps)), 1, 0), tile.width, mixes=mixes)
    return Choice(WinogradKernel(tile, op.window, transforms, scheme.strips), (AsView(F32, 1), packing), F32)
