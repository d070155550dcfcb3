"""Attention, a head at a time: its keys and values are packed once, and a strip of scores never leaves the cache."""

import math
from dataclasses import dataclass

from planish.backends.cpu.elementwise import exp_of_negative
from planish.backends.cpu.kernels.registry import chooses_for, working_dtype
from planish.backends.cpu.kernels.tile import Strips, Tile
from planish.backends.cpu.language import (
    Int,
    Kernel,
    Lanes,
    Pointer,
    Val,
    ceil_div,
    dot,
    fma,
    larger,
    select,
    smaller,
    times,
)
from planish.backends.cpu.points import Point
from planish.backends.cpu.targets import Target
from planish.ir.graph import Node
from planish.ir.tensors import Tensor
from planish.ir.types import BOOL, I64
from planish.lowering.backend import AsExpression, AsView, Choice
from planish.ops import Attention

# A task with fewer strips of queries than this spends too much of its time on packing.
_LEAST_STRIPS = 8


@dataclass(frozen=True)
class AttentionKernel:
    tile: Tile
    op: Attention

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        _Heads(k, self.tile, self.op, result, *operands).emit()


class _Heads:
    def __init__(
        self,
        k: Kernel,
        tile: Tile,
        op: Attention,
        result: Tensor,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        *masks: Tensor,
    ) -> None:
        self.k, self.tile, self.op, self.result, self.q, self.keys, self.values = k, tile, op, result, q, keys, values
        self.bias, self.keep = (mask.broadcast((q.shape[0], q.shape[2], q.shape[1], keys.shape[1])) for mask in masks)
        self.batch, self.queries, self.heads, self.depth = k.dims(q.shape)
        _, self.tokens, self.key_heads, self.value_width = k.dims(values.shape)
        self.key_panels, self.value_panels = ceil_div(self.tokens, tile.width), ceil_div(self.value_width, tile.width)
        self.score_stride, self.sum_stride = self.key_panels * tile.width, self.value_panels * tile.width

        self.packed_keys = k.scratch(tile.dtype, self.key_panels * tile.panel_size(self.depth))
        self.packed_values = k.scratch(tile.dtype, self.value_panels * tile.panel_size(self.tokens))
        self.scores = k.scratch(tile.dtype, tile.rows * self.score_stride)
        self.sums = k.scratch(tile.dtype, tile.rows * self.sum_stride)
        self.scales = k.scratch(tile.dtype, tile.rows)
        self.table = k.scratch(I64, tile.rows)

    def emit(self) -> None:
        k = self.k
        strips = Strips.of(self.queries, self.tile.rows)
        # A head is cut into several tasks only if the threads would otherwise have too few to share.
        cuts = larger(smaller(ceil_div(4 * k.threads, self.batch * self.heads), strips.count // _LEAST_STRIPS), 1)
        tasks = [self.batch, self.heads, cuts]
        cycles = (
            (self.queries // cuts + 8) * self.tokens * (self.depth + self.value_width + 32) // (2 * self.tile.lanes)
        )
        for start, stop in k.parallel(times(tasks), cycles + 200):
            for (batch, head), first, last in k.runs(tasks, start, stop):
                self.pack(batch, head // (self.heads // self.key_heads))
                for strip in k.loop(last * strips.count // cuts, first * strips.count // cuts):
                    top = strips.start(strip)
                    self.emit_strip(batch, head, top, strips.start(strip + 1) - top)

    def pack(self, batch: Int, head: Int) -> None:
        k, width = self.k, self.tile.width
        keys, values = (self.row_of(x, batch, 0, head) for x in (self.keys, self.values))
        key_stride, value_stride = k.dims([self.keys.strides[1], self.values.strides[1]])
        for at in k.loop(self.tokens, step=width):
            panel, source = self.packed_keys + at * self.depth, keys + at * key_stride
            self.tile.pack(k, panel, source, self.depth, k.dim(self.keys.strides[3]), self.tokens - at, key_stride)
        for at in k.loop(self.value_width, step=width):
            panel = self.packed_values + at * self.tokens
            self.tile.pack(k, panel, values + at, self.tokens, value_stride, self.value_width - at, 1)

    def row_of(self, x: Tensor, batch: Int, token: Int, head: Int) -> Pointer:
        return self.k.start_of(x) + dot([batch, token, head], self.k.dims(x.strides[:3]))

    def emit_strip(self, batch: Int, head: Int, top: Int, rows: Int) -> None:
        k, tile = self.k, self.tile
        for row in k.loop(rows):
            self.table[row] = self.row_of(self.q, batch, top + row, head).address
        tile.multiply(
            k, rows=rows, table=self.table, depth=self.depth, panels=self.packed_keys, panel_count=self.key_panels,
            out=self.scores, out_stride=self.score_stride,
        )  # fmt: skip
        for row in k.loop(rows):
            scores = self.scores + row * self.score_stride
            self.table[row], self.scales[row] = scores.address, self.mask(scores, [batch, head, top + row])
        for row in k.loop(rows):
            self.scales[row] = self.exponentiate(self.scores + row * self.score_stride, self.scales[row])
        tile.multiply(
            k, rows=rows, table=self.table, depth=self.tokens, panels=self.packed_values, panel_count=self.value_panels,
            out=self.sums, out_stride=self.sum_stride,
        )  # fmt: skip
        for row in k.loop(rows):
            for lanes in k.vectors(self.value_width, tile.lanes):
                core = (self.sums + row * self.sum_stride)[Lanes(lanes.start, lanes.width)] * self.scales[row]
                Point(k, [batch, top + row, head], lanes).write(self.result, core)

    def mask(self, scores: Pointer, row: list[Int]) -> Val:
        """Scale and mask a row, fill it up with minus infinity, and give its greatest score."""
        k, width = self.k, self.step
        peak = k.variable(-math.inf, self.tile.dtype, width)
        for lanes in k.vectors(self.tokens, width):
            point, whole = Point(k, row, lanes), Lanes(lanes.start, width)
            biased = fma(scores[whole], self.op.scale, point.read(self.bias))
            scores[whole] = score = lanes.where(select(point.read(self.keep), biased, self.op.fill), -math.inf)
            peak.value = larger(peak.value, score)  # a NaN is passed over here, and met again in the sum
        return peak.value.fold(larger)

    def exponentiate(self, scores: Pointer, peak: Val) -> Val:
        """Turn a row into weights, and give the factor that makes them add up to one."""
        k, width = self.k, self.step
        total = k.variable(0, self.tile.dtype, width)
        for at in k.loop(self.tokens, step=width):
            scores[Lanes(at, width)] = weight = exp_of_negative(scores[Lanes(at, width)] - peak)
            total.value = total.value + weight
        # The sum is at least 1, unless there is no key at all.
        scale = k.variable(1 / larger(total.value.fold(Val.__add__), 1))
        if self.op.zeroes_nan:
            with k.when(scale.value.differs(scale.value)):
                scale.value = 1
                for at in k.loop(self.tokens, step=width):
                    scores[Lanes(at, width)] = 0
        return scale.value

    @property
    def step(self) -> int:
        return min(2 * self.tile.lanes, self.tile.width)


@chooses_for(Attention)
def _attention(op: Attention, node: Node, target: Target) -> Choice:
    dtype = working_dtype(node.output.dtype)
    tile, value_width = Tile.for_target(target, dtype), node.output.shape[-1]
    needs = AsView(dtype, 3), AsView(dtype), AsView(dtype, 3), AsExpression(dtype), AsExpression(BOOL)
    return Choice(
        AttentionKernel(tile.narrowed_to(value_width) if isinstance(value_width, int) else tile, op), needs, dtype
    )
