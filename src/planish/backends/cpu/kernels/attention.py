"""Attention, a head at a time: its keys and values are packed once, and a strip of scores never leaves the cache."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from planish.backends.cpu.elementwise import exp_of_negative
from planish.backends.cpu.kernels.dots import Dot
from planish.backends.cpu.kernels.registry import chooses_for, working_dtype
from planish.backends.cpu.kernels.tile import Repeats, Strips, Tile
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
    round_up,
    select,
    smaller,
    times,
)
from planish.backends.cpu.points import Point
from planish.backends.cpu.targets import Target
from planish.ir.dims import Dim
from planish.ir.graph import Node
from planish.ir.tensors import Tensor
from planish.ir.types import BOOL, I64
from planish.lowering.backend import AsExpression, AsView, Choice
from planish.ops import Attention, PackedAttention

# A task with fewer strips of queries than this spends too much of its time on packing.
_LEAST_STRIPS = 8


@dataclass(frozen=True)
class AttentionKernel:
    tile: Tile
    op: Attention
    longest: Dim | None = None  # given for packed sequences, whose boundaries are then the last operand

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        q, values, boundaries = operands[0], operands[2], operands[5:]
        batch, queries, heads, depth = k.dims(q.shape)
        _, tokens, _, value_width = k.dims(values.shape)
        all_tokens = tokens
        if self.longest is not None:
            batch, most_tokens = k.dim(boundaries[0].shape[0] - 1), smaller(k.dim(self.longest), tokens)
            queries = tokens = ceil_div(all_tokens, larger(batch, 1))  # on average
        head = _Head(k, self.tile, self.op, result, operands[:5], tokens if self.longest is None else most_tokens)

        # A head is cut into several tasks only if the threads would otherwise have too few to share.
        most_cuts = queries // (_LEAST_STRIPS * self.tile.rows)
        cuts = larger(smaller(ceil_div(4 * k.threads, larger(batch, 1) * heads), most_cuts), 1)
        cycles = (queries // cuts + 8) * tokens * (depth + value_width + 32) // (2 * self.tile.lanes)
        # Sequences differ in length and heads do not, so packed ones are shared out by head.
        tasks = [heads, batch, cuts] if boundaries else [batch, heads, cuts]
        for start, stop in k.parallel(times(tasks), cycles + 200):
            for (outer, inner), first, last in k.runs(tasks, start, stop):
                if boundaries:
                    ends = k.start_of(boundaries[0]) + inner
                    begin = smaller(larger(ends[0], 0), all_tokens)
                    length = smaller(smaller(ends[1], all_tokens) - begin, most_tokens)
                    with k.when(length > 0):
                        head.emit(_Task(0, outer, begin, length, length), first, last, cuts)
                else:
                    head.emit(_Task(outer, inner, 0, queries, tokens), first, last, cuts)


@dataclass(frozen=True)
class _Task:
    batch: Int
    head: Int
    start: Int  # of both the queries and the keys
    queries: Int
    tokens: Int


class _Head:
    def __init__(
        self, k: Kernel, tile: Tile, op: Attention, result: Tensor, operands: Sequence[Tensor], most_tokens: Int
    ) -> None:
        self.k, self.tile, self.op, self.result = k, tile, op, result
        self.q, self.keys, self.values, *masks = operands
        batch, queries, heads, depth = self.q.shape
        self.bias, self.keep = (mask.broadcast((batch, heads, queries, self.keys.shape[1])) for mask in masks)
        self.depth, self.value_width = k.dims([depth, self.values.shape[3]])
        self.heads_per_key = k.dim(heads // self.keys.shape[2])
        self.score_stride, self.sum_stride = round_up(most_tokens, tile.width), round_up(self.value_width, tile.width)

        self.packed_keys = k.scratch(tile.dtype, self.score_stride // tile.width * tile.panel_size(self.depth))
        self.packed_values = k.scratch(tile.dtype, self.sum_stride // tile.width * tile.panel_size(most_tokens))
        self.scores = k.scratch(tile.dtype, tile.rows * self.score_stride)
        self.sums = k.scratch(tile.dtype, tile.rows * self.sum_stride)
        self.scales = k.scratch(tile.dtype, tile.rows)
        self.table = k.scratch(I64, tile.rows)

    def emit(self, task: _Task, first_cut: Int, last_cut: Int, cuts: Int) -> None:
        self.task, self.tokens = task, task.tokens
        self.pack(task.batch, task.head // self.heads_per_key)
        strips = Strips.of(task.queries, self.tile.rows)
        for strip in self.k.loop(last_cut * strips.count // cuts, first_cut * strips.count // cuts):
            top = strips.start(strip)
            self.emit_strip(task.batch, task.head, task.start + top, strips.start(strip + 1) - top)

    def pack(self, batch: Int, head: Int) -> None:
        k, width = self.k, self.tile.width
        keys, values = (self.row_of(x, batch, self.task.start, head) for x in (self.keys, self.values))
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
        self.multiply(rows, self.depth, self.packed_keys, self.tokens, self.scores, self.score_stride)
        for row in k.loop(rows):
            scores = self.scores + row * self.score_stride
            self.table[row], self.scales[row] = scores.address, self.mask(scores, [batch, head, top + row])
        for row in k.loop(rows):
            self.scales[row] = self.exponentiate(self.scores + row * self.score_stride, self.scales[row])
        self.multiply(rows, self.tokens, self.packed_values, self.value_width, self.sums, self.sum_stride)
        for row in k.loop(rows):
            for lanes in k.vectors(self.value_width, tile.lanes):
                core = (self.sums + row * self.sum_stride)[Lanes(lanes.start, lanes.width)] * self.scales[row]
                Point(k, [batch, top + row, head], lanes).write(self.result, core)

    def multiply(self, rows: Int, depth: Int, panels: Pointer, columns: Int, out: Pointer, stride: Int) -> None:
        count = ceil_div(columns, self.tile.width)
        self.tile.multiply(
            self.k,
            rows=rows,
            table=self.table,
            depth=depth,
            panels=panels,
            repeats=Repeats(count, 0, depth * self.tile.width, self.tile.width),
            out=out,
            out_stride=stride,
        )

    def mask(self, scores: Pointer, row: list[Int]) -> Val:
        """Scale and mask a row, fill it up with minus infinity, and give its greatest score."""
        k, width = self.k, self.step
        peak = k.variable(-math.inf, self.tile.dtype, width)
        for lanes in k.vectors(self.tokens, width):
            point, whole = Point(k, row, replace(lanes, start=self.task.start + lanes.start)), Lanes(lanes.start, width)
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


def _choose(op: Attention, node: Node, target: Target, longest: Dim | None = None) -> Choice:
    dtype, value_width = working_dtype(node.output.dtype), node.output.shape[-1]
    tile = Tile.for_target(target, Dot.plain(dtype), value_width)
    needs = AsView(dtype, 3), AsView(dtype), AsView(dtype, 3), AsExpression(dtype), AsExpression(BOOL), AsView(I64, 0)
    return Choice(AttentionKernel(tile, op, longest), needs[: len(node.inputs)], dtype)


chooses_for(Attention)(_choose)


@chooses_for(PackedAttention)
def _packed(op: PackedAttention, node: Node, target: Target) -> Choice:
    return _choose(op.attention, node, target, op.longest)
