"""Matmul and convolution, which are one kernel: a convolution's rows are pixels, and each has several taps."""

from dataclasses import dataclass

from planish.backends.cpu.kernels.registry import chooses_for, working_dtype
from planish.backends.cpu.kernels.tile import Strips, Tile
from planish.backends.cpu.kernels.window import choose_depthwise
from planish.backends.cpu.language import (
    Int,
    Kernel,
    Lanes,
    Pointer,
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
from planish.ir import dims
from planish.ir.graph import Node
from planish.ir.program import Packing
from planish.ir.tensors import Load, Position, Tensor, coalesce, dense_strides
from planish.ir.types import BOOL, I32, I64, INTEGERS, DType
from planish.lowering.backend import AsDense, AsView, Choice, Need
from planish.lowering.layouts import channels_last
from planish.ops import Constant, Conv, MatMul, Slide
from planish.ops.views import fixed
from planish.runtime.system import CACHE_LINE

# An input with so few channels is read where it lies, whatever its layout.
_FEW_CHANNELS = 4


@dataclass(frozen=True)
class Problem:
    """result[*batch, *rows, column] = the sum over taps and depth of left * right.

    `left` is [*batch, *rows, depth]. Under a window, its last row axes are the input's own and not the result's.
    `right` is [*batch, panels, taps * depth, width] if it is packed, and else [*batch, taps * depth, columns].
    """

    result: Tensor
    left: Tensor
    right: Tensor
    batch_axes: int
    window: tuple[Slide, ...] = ()


@dataclass(frozen=True)
class MatMulKernel:
    tile: Tile
    packed: bool

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        left, right = operands
        *outer, rows, _ = result.shape
        matrix_axes = 3 if self.packed else 2
        left = left.broadcast((*outer, rows, left.shape[-1]))
        right = right.broadcast((*outer, *right.shape[-matrix_axes:]))
        # Along an axis on which the right operand stays the same, the left one only has more rows.
        batch = [axis for axis in range(len(outer)) if right.strides[axis] != 0]
        order = [*batch, *(axis for axis in range(result.rank) if axis not in batch)]
        right = right.transpose([*batch, *range(len(outer), right.rank)])
        problem = Problem(result.transpose(order), left.transpose(order), right, len(batch))
        _Contraction(k, self.tile, self.packed, problem).emit()


@dataclass(frozen=True)
class ConvKernel:
    tile: Tile
    packed: bool
    op: Conv

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        x, weights = operands
        groups = self.op.groups

        def by_group(tensor: Tensor) -> Tensor:
            return tensor.split(1, groups).transpose([1, 0, *range(3, tensor.rank + 1), 2])

        if not self.packed:
            depth = dims.product(weights.shape[1:])
            position = Position((depth * (weights.shape[0] // groups), 1, depth), weights.load.position.offset)
            weights = Tensor((groups, depth, weights.shape[0] // groups), Load(weights.load.buffer, position))
        problem = Problem(by_group(result), by_group(x), weights, 1, self.op.window)
        _Contraction(k, self.tile, self.packed, problem).emit()


class _Contraction:
    """A task is one panel times one block of rows. A block's table of addresses serves all of its panels."""

    def __init__(self, k: Kernel, tile: Tile, packed: bool, problem: Problem) -> None:
        self.k, self.tile, self.packed, self.problem = k, tile, packed, problem
        result, left, split = problem.result, problem.left, problem.batch_axes
        self.batch = k.dims(result.shape[:split])
        self.row_shape = k.dims(result.shape[split:-1])
        self.columns, self.depth = k.dims([result.shape[-1], left.shape[-1]])
        self.depth_stride = 1 if left.shape[-1] == 1 else k.dim(left.strides[-1])
        self.taps = times([slide.taps for slide in problem.window])
        self.first_spatial = left.rank - 1 - len(problem.window)
        self.pads = [not _stays_inside(*pair) for pair in zip(problem.window, left.shape[self.first_spatial :])]
        groups = [*([axis] for axis in range(split)), range(split, result.rank - 1), [result.rank - 1]]
        (self.result,), _ = coalesce([result], *groups)

    def emit(self) -> None:
        k, tile = self.k, self.tile
        rows, panel_depth = times(self.row_shape), self.taps * self.depth
        strips = Strips.of(rows, tile.rows)
        # If all panels fit in the second-level cache, it is the rows that arrive from far away, and else the panels.
        resident = panel_depth * self.columns * tile.dtype.itemsize <= k.target.l2_bytes // 2
        strips_per_block = select(resident, 8 if self.packed else 32, self.strips_that_fit())
        blocks = Strips.of(strips.count, strips_per_block)
        panels = ceil_div(self.columns, tile.width)

        self.table_stride = round_up(strips_per_block * tile.rows, k.target.lanes(I64))
        self.table = k.scratch(I64, self.taps * self.table_stride)
        self.corners = [k.scratch(I64, self.table_stride) for _ in range(len(self.pads) + 1)]
        self.zeros = k.scratch(tile.dtype, self.depth * self.depth_stride + 1 if any(self.pads) else 0)
        self.own_panel = k.scratch(tile.dtype, 0 if self.packed else tile.panel_size(panel_depth))
        sums = k.scratch(tile.dtype, tile.rows * tile.width)

        tasks = [*self.batch, blocks.count, panels]
        cycles = (panel_depth + 16) * (rows // blocks.count + 4) * tile.vectors // 2
        for start, stop in k.parallel(times(tasks), cycles):
            if any(self.pads):
                for d in k.loop(self.depth):
                    self.zeros[d * self.depth_stride] = 0
            for (*batch, block), first_panel, last_panel in k.runs(tasks, start, stop):
                first_strip, last_strip = blocks.start(block), blocks.start(block + 1)
                first_row = strips.start(first_strip)
                block_rows = strips.start(last_strip) - first_row
                self.fill_table(batch, first_row, first_row + block_rows)
                next_pass = select(resident, block_rows, 0), select(resident, 0, tile.width)
                share = ceil_div(panel_depth * tile.width, last_strip - first_strip)
                for panel in k.loop(last_panel, first_panel):
                    weights = self.panel(batch, panel, panel_depth)
                    following = weights + panel_depth * tile.width
                    for strip in k.loop(last_strip, first_strip):
                        top, bottom = strips.start(strip), strips.start(strip + 1)
                        if self.problem.left.strides[-1] == 1:
                            with k.when(k.value(resident, BOOL)):
                                self.prefetch_rows(top - first_row, bottom - first_row, block_rows, panel, panels)
                        tile.multiply(
                            k,
                            rows=bottom - top,
                            table=self.table + (top - first_row),
                            table_stride=self.table_stride,
                            taps=self.taps,
                            depth=self.depth,
                            depth_stride=self.depth_stride,
                            panels=weights,
                            out=sums,
                            out_stride=tile.width,
                            upcoming=following + (strip - first_strip) * share if self.packed else None,
                            upcoming_share=last_strip - first_strip,
                        )
                        self.finish_tile(sums, batch, top, bottom, panel, *next_pass)

    def strips_that_fit(self) -> Int:
        """A block's rows should stay in the second-level cache while the panels stream past them."""
        row_bytes = self.depth * self.tile.dtype.itemsize * smaller(self.taps, 2) + self.taps * 8
        return smaller(larger(self.k.target.l2_bytes // 2 // (row_bytes * self.tile.rows), 11), 48)

    def prefetch_rows(self, top: Int, bottom: Int, rows_ahead: Int, turn: Int, turns: Int) -> None:
        """One share of what the same rows of a later block will read. `top` and `bottom` count within the block."""
        k, window, per_line = self.k, self.problem.window, CACHE_LINE // self.tile.dtype.itemsize
        ahead = rows_ahead * k.dim(self.problem.left.strides[-2]) * (window[-1].stride if window else 1)
        # The other taps see what earlier rows have brought in.
        leading = [min(slide.stride, slide.taps) for slide in window]
        for back in k.grid(leading):
            tap = self.taps - 1 - dot(back, k.dims(dense_strides(tuple(slide.taps for slide in window))))
            for d in k.loop(self.depth, turn * per_line, turns * per_line):
                for row in k.loop(bottom, top):
                    (Pointer.at(self.table[tap * self.table_stride + row], self.tile.dtype) + (ahead + d)).prefetch()

    def fill_table(self, batch: list[Int], first_row: Int, last_row: Int) -> None:
        k, left, window, size = self.k, self.problem.left, self.problem.window, self.tile.dtype.itemsize
        strides, split = k.dims(left.strides[:-1]), self.first_spatial
        addresses, *corners = self.corners if window else [self.table]
        place = k.variable(0)
        for row in k.walk(self.row_shape, first_row, last_row):
            index = [*batch, *row]
            index[split:] = [i * s.stride - k.dim(s.before) for i, s in zip(index[split:], window)]
            addresses[place.value] = (k.start_of(left) + dot(index, strides)).address
            for corner, i, pads in zip(corners, index[split:], self.pads):
                if pads:
                    corner[place.value] = i
            place.value = place.value + 1
        if not window:
            return
        line, width = k.variable(0), k.target.lanes(I64)
        for tap in k.grid([slide.taps for slide in window]):
            shifts = [t * slide.dilation for t, slide in zip(tap, window)]
            for i in k.loop(last_row - first_row, step=width):
                lanes = Lanes(i, width)
                address = addresses[lanes] + dot(shifts, strides[split:]) * size
                for corner, shift, extent, pads in zip(corners, shifts, k.dims(left.shape[split:]), self.pads):
                    if pads:
                        at = corner[lanes] + shift
                        address = select((at >= 0) & (at < extent), address, self.zeros.address)
                (self.table + line.value)[lanes] = address
            line.value = line.value + self.table_stride

    def panel(self, batch: list[Int], panel: Int, depth: Int) -> Pointer:
        k, right, width = self.k, self.problem.right, self.tile.width
        matrix = k.start_of(right) + dot(batch, k.dims(right.strides[: len(batch)]))
        if self.packed:
            return matrix + panel * depth * width
        depth_stride, column_stride = k.dims(right.strides[-2:])
        source, columns = matrix + panel * width * column_stride, self.columns - panel * width
        self.tile.pack(k, self.own_panel, source, depth, depth_stride, columns, column_stride)
        return self.own_panel

    def finish_tile(
        self, sums: Pointer, batch: list[Int], top: Int, bottom: Int, panel: Int, down: Int, right: Int
    ) -> None:
        """The epilogue runs on the tile while it is in the first-level cache, with all registers to itself.

        It prefetches its own memory that many rows down and columns to the right.
        """
        k, tile = self.k, self.tile
        line = k.variable((sums + -panel * tile.width).address)
        for row in k.walk(k.dims(self.result.shape[len(batch) : -1]), top, bottom):
            for lanes in k.vectors_between(panel, panel + 1, tile.width, self.columns):
                core = Pointer.at(line.value, tile.dtype)[Lanes(lanes.start, lanes.width)]
                Point(k, [*batch, *row], lanes).write(self.result, core)
            for column in range(0, tile.width, CACHE_LINE // tile.dtype.itemsize):
                prefetch(k, self.result, [*batch, *row[:-1], row[-1] + down, panel * tile.width + column + right])
            line.value = line.value + tile.width * tile.dtype.itemsize


def _stays_inside(slide: Slide, size: dims.Dim) -> bool:
    return slide.before == 0 and dims.provably(size - 1 - slide.last_tap)


def _tile(target: Target, dtype: DType, columns: dims.Dim) -> Tile:
    return Tile.for_target(target, I32 if dtype in INTEGERS and dtype.itemsize < 4 else working_dtype(dtype), columns)


@chooses_for(MatMul)
def _matmul(op: MatMul, node: Node, target: Target) -> Choice:
    left, right = node.inputs
    tile = _tile(target, left.dtype, right.shape[-1])
    need: Need = AsView(tile.dtype)
    if packed := isinstance(right.op, Constant):
        need = Packing(tile.dtype, fixed(right.shape), tuple(range(right.rank)), tile.width, right.rank - 2)
    return Choice(MatMulKernel(tile, packed), (AsView(tile.dtype, left.rank - 1), need), tile.dtype)


@chooses_for(Conv)
def _conv(op: Conv, node: Node, target: Target) -> Choice:
    x, weights = node.inputs
    outputs, depth, *taps = weights.shape
    if depth == 1 and outputs == op.groups > 1:
        return choose_depthwise(op, node)
    tile = _tile(target, x.dtype, outputs // op.groups)
    need: Need = AsDense(tile.dtype, channels_last(weights.rank))
    if packed := isinstance(weights.op, Constant):
        shape = fixed((op.groups, outputs // op.groups, depth, dims.product(taps)))
        need = Packing(tile.dtype, shape, (0, 3, 2, 1), tile.width, 1)
    in_place = x.node is None and dims.provably(_FEW_CHANNELS - x.shape[1])
    return Choice(ConvKernel(tile, packed, op), (AsView(tile.dtype, None if in_place else 1), need), tile.dtype)
