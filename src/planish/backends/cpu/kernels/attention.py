"""Fused attention with a plain two-pass softmax. A block of scores never leaves the cache.

for each batch, head and range of queries:              shared between the threads
    pack the head's keys and values into panels
    for each block of queries:
        find the last key that the mask leaves in sight
        scores = queries @ keys                         by the microkernel
        for each row: scale, mask and find the peak; then exponentiate and add up
        sums = scores @ values                          by the microkernel
        epilogue on sums / the row's total

A run with only a few queries takes the way of `few_queries.py` instead.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from planish.backends.cpu.halves import WideningPointer, widen
from planish.backends.cpu.kernels.chains import CHAIN, Carry, is_deep
from planish.backends.cpu.kernels.dot_instructions import Dot
from planish.backends.cpu.kernels.few_queries import MOST_QUERIES, FewQueries
from planish.backends.cpu.kernels.microkernel import Repeats, Strips, Tile
from planish.backends.cpu.kernels.registry import Setting, candidates_for, working_dtype
from planish.backends.cpu.kernels.scores import Scores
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
from planish.ir.dims import Dim
from planish.ir.graph import Node
from planish.ir.tensors import Tensor
from planish.ir.types import BOOL, F64, I64
from planish.lowering.candidates import AsExpression, AsView, Candidate, Choice
from planish.ops import Attention, PackedAttention
from planish.ops.products import LONGEST_CHAIN
from planish.system import CACHE_LINE

# A task with fewer strips of queries than this spends too much of its time on packing.
_LEAST_STRIPS = 8
# A run stops only between two tasks, so each has about this many queries at most.
_MOST_QUERIES = 1024
# Keys whose panels stay in cache while each strip of a block of queries meets them. A multiple of every tile's width.
_KEYS_AT_ONCE = 384
# A key that a mask lowers by this much has a weight of exactly zero, beside any that it lowers by a tenth as much.
_MASKED = -1e30
# A head's keys and values that outgrow the cache are fetched once for this many strips of queries.
_STRIPS_FROM_AFAR = 4
# Packing a key costs as much as so many queries, a score's softmax as so much depth, and a task so many cycles.
_PACKING_QUERIES, _SOFTMAX_DEPTH, _TASK_CYCLES = 8, 32, 200


@dataclass(frozen=True)
class QueryBlocking:
    strips: int = 0  # in a block of queries; 0 for several only if a head's keys and values outgrow the cache
    half_width: bool = False  # half as wide a tile, which wastes less on short sequences
    tasks_per_thread: int = 4


# By tactic.
_BLOCKINGS = {
    0: QueryBlocking(),
    1: QueryBlocking(strips=4),
    2: QueryBlocking(half_width=True),
    3: QueryBlocking(strips=1),
    4: QueryBlocking(tasks_per_thread=1),
    5: QueryBlocking(strips=8),
}
_PROMISING = (1, 2)


@dataclass(frozen=True)
class AttentionKernel:
    tile: Tile
    blocking: QueryBlocking
    op: Attention
    longest: Dim | None = None  # given for packed sequences, whose boundaries are then the last operand

    name = "attention"

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        if self.longest is not None or not FewQueries.may_suit(*operands[:2]):
            self._emit_packing(k, result, operands)
            return
        few = FewQueries(k, self.op, result, operands)
        for is_few in k.either(few.queries <= MOST_QUERIES):
            if is_few:
                few.emit()
            else:
                self._emit_packing(k, result, operands)

    def _emit_packing(self, k: Kernel, result: Tensor, operands: Sequence[Tensor]) -> None:
        q, values, boundaries = operands[0], operands[2], operands[5:]
        batch, queries, heads, depth = k.dims(q.shape)
        _, tokens, _, value_width = k.dims(values.shape)
        all_tokens = tokens
        if self.longest is not None:
            batch, most_tokens = k.dim(boundaries[0].shape[0] - 1), smaller(k.dim(self.longest), tokens)
            average = ceil_div(all_tokens, larger(batch, 1))
            queries = tokens = select(most_tokens > 4 * _MOST_QUERIES, most_tokens, average)
        head = _Head(k, self, result, operands[:5], tokens if self.longest is None else most_tokens)

        # A head is cut into several tasks only if the threads would otherwise have too few to share, or if it is long.
        most_cuts = queries // (_LEAST_STRIPS * self.tile.rows)
        cuts = larger(
            smaller(ceil_div(self.blocking.tasks_per_thread * k.threads, larger(batch, 1) * heads), most_cuts), 1
        )
        cuts = larger(cuts, queries // _MOST_QUERIES)
        cycles = (queries // cuts + _PACKING_QUERIES) * tokens * (depth + value_width + _SOFTMAX_DEPTH)
        tasks = [batch, heads, cuts]
        for start, stop in k.parallel(times(tasks), cycles // (2 * self.tile.lanes) + _TASK_CYCLES):
            for (row, number), first, last in k.runs(tasks, start, stop):
                if not boundaries:
                    head.emit(_Task(row, number, 0, queries, tokens), first, last, cuts)
                    continue
                ends = k.start_of(boundaries[0]) + row
                begin = smaller(larger(ends[0], 0), all_tokens)
                length = smaller(smaller(ends[1], all_tokens) - begin, most_tokens)
                with k.when(length > 0):
                    head.emit(_Task(0, number, begin, length, length), first, last, cuts)


@dataclass(frozen=True)
class _Task:
    batch: Int
    head: Int
    start: Int  # of both the queries and the keys
    queries: Int
    tokens: Int


class _Head:
    def __init__(
        self, k: Kernel, kernel: AttentionKernel, result: Tensor, operands: Sequence[Tensor], most_tokens: Int
    ) -> None:
        tile = self.tile = kernel.tile
        self.k, self.op, self.result, self.softmax = k, kernel.op, result, Scores(k, kernel.op, operands)
        self.q, self.keys, self.values = operands[:3]
        heads, depth = self.q.shape[2:]
        self.depth, self.value_width = k.dims([depth, self.values.shape[3]])
        self.heads_per_key = k.dim(heads // self.keys.shape[2])
        self.score_stride = round_up(round_up(most_tokens, tile.width), self.softmax.step)
        self.sum_stride = round_up(self.value_width, tile.width)

        self.packed_keys = k.scratch(tile.dtype, ceil_div(most_tokens, tile.width) * tile.panel_size(self.depth))
        self.packed_values = k.scratch(tile.dtype, self.sum_stride // tile.width * tile.panel_size(most_tokens))
        outgrows = most_tokens * (self.depth + self.value_width) * tile.dtype.itemsize > k.target.l2_bytes // 2
        self.strips_per_block: Int = kernel.blocking.strips or select(outgrows, _STRIPS_FROM_AFAR, 1)
        rows = self.strips_per_block * tile.rows
        self.scores = k.scratch(tile.dtype, rows * self.score_stride)
        self.sums = k.scratch(tile.dtype, rows * self.sum_stride)
        self.carried = k.scratch(F64, rows * self.sum_stride)
        self.scales = k.scratch(tile.dtype, rows)
        self.query_table, self.score_table = k.scratch(I64, rows), k.scratch(I64, rows)

    def emit(self, task: _Task, first_cut: Int, last_cut: Int, cuts: Int) -> None:
        k, self.task, self.tokens = self.k, task, task.tokens
        self.pack(task.batch, task.head // self.heads_per_key)
        for row in k.loop(self.strips_per_block * self.tile.rows):
            self.score_table[row] = (self.scores + row * self.score_stride).address
        self.finite_from = k.variable(task.tokens)  # the first of the last tokens that are known to be finite
        self.strips = strips = Strips.of(task.queries, self.tile.rows)
        # Cuts fall between blocks, so that what a block skips does not depend on the number of threads.
        blocks = ceil_div(strips.count, self.strips_per_block)
        for block in k.loop(last_cut * blocks // cuts, first_cut * blocks // cuts):
            first = block * self.strips_per_block
            self.emit_block(first, smaller(first + self.strips_per_block, strips.count))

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
        row = self.k.start_of(x) + dot([batch, token, head], self.k.dims(x.strides[:3]))
        return WideningPointer(**vars(row))

    def emit_block(self, first_strip: Int, last_strip: Int) -> None:
        k, tile, (batch, head) = self.k, self.tile, (self.task.batch, self.task.head)
        top, rows = (
            self.task.start + self.strips.start(first_strip),
            self.strips.start(last_strip) - self.strips.start(first_strip),
        )
        for row in k.loop(rows):
            self.query_table[row] = self.row_of(self.q, batch, top + row, head).address
            self.prefetch(top + row, rows)
        seen = k.variable(self.keys_in_sight([batch, head], top, rows))
        with k.repeat() as go_on_while:
            keys, lowest = seen.value, k.variable(0, tile.dtype)
            for at, count, first, height in self.pieces(0, keys, first_strip, last_strip):
                tile.multiply(
                    k,
                    rows=height,
                    table=self.query_table + first,
                    depth=self.depth,
                    panels=self.packed_keys + at * self.depth,
                    out=self.scores + (first * self.score_stride + at),
                    out_stride=self.score_stride,
                    repeats=Repeats(ceil_div(count, tile.width), 0, self.depth * tile.width, tile.width),
                )
            for row in k.loop(rows):
                self.scales[row] = peak = self.softmax.mask(
                    self.scores + row * self.score_stride, [batch, head, top + row], self.task.start, keys
                )
                lowest.value = smaller(lowest.value, peak)
            # A row that is masked throughout weighs the keys that were left out like any others.
            go_on_while((lowest.value < _MASKED / 10) & (keys < self.tokens))
            seen.value = self.tokens
        keys = seen.value
        for row in k.loop(rows):
            self.scales[row] = self.softmax.exponentiate(self.scores + row * self.score_stride, self.scales[row], keys)
        self.weigh_values(keys, first_strip, last_strip, rows)
        for row in k.loop(rows):
            for lanes in k.vectors(self.value_width, tile.lanes):
                core = (self.sums + row * self.sum_stride)[Lanes(lanes.start, lanes.width)] * self.scales[row]
                Point(k, [batch, top + row, head], lanes).write(self.result, core)

    def weigh_values(self, keys: Int, first_strip: Int, last_strip: Int, rows: Int) -> None:
        k, tile, deep = self.k, self.tile, is_deep(self.tokens)
        carry, chain = Carry(k, self.carried, rows * self.sum_stride), select(deep, CHAIN, LONGEST_CHAIN)
        for _ in k.provided(deep):
            carry.clear()
        for start in k.loop(larger(keys, 1), step=chain):
            for at, count, first, height in self.pieces(start, smaller(start + chain, keys), first_strip, last_strip):
                tile.multiply(
                    k,
                    rows=height,
                    table=self.score_table + first,
                    left_offset=at,
                    depth=count,
                    resumes=at - start,
                    panels=self.packed_values + at * tile.width,
                    out=self.sums + first * self.sum_stride,
                    out_stride=self.sum_stride,
                    repeats=Repeats(ceil_div(self.value_width, tile.width), 0, self.tokens * tile.width, tile.width),
                )
            for _ in k.provided(deep):
                carry.add(self.sums)
        for _ in k.provided(deep):
            carry.deliver(self.sums, 0, carry.count)

    def pieces(self, start: Int, stop: Int, first_strip: Int, last_strip: Int) -> Iterator[tuple[Int, Int, Int, Int]]:
        """The first key and the number of keys, then the first row within the block and the number of rows."""
        for at in self.k.loop(larger(stop, 1), start, _KEYS_AT_ONCE):
            for strip in self.k.loop(last_strip, first_strip):
                top = self.strips.start(strip)
                first, height = top - self.strips.start(first_strip), self.strips.start(strip + 1) - top
                yield at, smaller(stop - at, _KEYS_AT_ONCE), first, height

    def prefetch(self, token: Int, rows: Int) -> None:
        """A head's rows lie far apart, where the processor does not look for them."""
        k, task, per_line = self.k, self.task, CACHE_LINE // self.tile.dtype.itemsize
        if self.softmax.bias.positions and all(position.strides[1] != 0 for position in self.softmax.bias.positions):
            for at in k.loop(self.tokens, step=per_line):  # a bias for each head is too large to stay in cache
                prefetch(k, self.softmax.bias, [task.batch, task.head, token + rows, task.start + at])
        next_head = task.head // self.heads_per_key + 1
        for at in k.loop(self.depth, step=per_line):
            (self.row_of(self.q, task.batch, token + rows, task.head) + at).prefetch()
            (self.row_of(self.keys, task.batch, token, next_head) + at).prefetch()
        for at in k.loop(self.value_width, step=per_line):
            (self.row_of(self.values, task.batch, token, next_head) + at).prefetch()
            (self.row_of(self.result, task.batch, token, task.head) + at).prefetch()

    def keys_in_sight(self, outer: list[Int], top: Int, rows: Int) -> Int:
        """How many keys come before those that are masked for all of these rows: under a causal mask, half."""
        k, width = self.k, self.softmax.step
        positions = [*self.softmax.bias.positions, *self.softmax.keep.positions]
        if all(position.strides[3] == 0 for position in positions):
            return self.tokens
        most = k.variable(0)
        for back in k.loop(rows if any(position.strides[2] != 0 for position in positions) else 1):
            end = k.variable(self.tokens)
            with k.repeat() as go_on_while:
                go_on_while(end.value > most.value)
                start = (end.value - 1) // width * width
                lanes = Lanes(self.task.start + start, width, end.value - start)
                point = Point(k, [*outer, top + rows - 1 - back], lanes)
                lowered = select(point.read(self.softmax.keep), point.read(self.softmax.bias), self.op.fill)
                go_on_while(lanes.where(lowered <= _MASKED, True).fold(Val.__and__))
                end.value = start
            most.value = larger(most.value, end.value)
        return larger(most.value, self.finite_tail(most.value))

    def finite_tail(self, wanted: Int) -> Val:
        """Where the tokens begin whose keys and values are all finite, looking back no further than `wanted`.

        Only those may be skipped: a weight of zero makes NaN of the others, whichever rows share a block.
        """
        k, task = self.k, self.task
        with k.repeat() as go_on_while:
            token = self.finite_from.value - 1
            go_on_while(token >= wanted)
            zeros = k.variable(0, self.tile.dtype, self.tile.lanes)
            for x in self.keys, self.values:
                index = [task.batch, task.start + token, task.head // self.heads_per_key]
                for lanes in k.vectors(k.dim(x.shape[3]), self.tile.lanes):
                    zeros.value = zeros.value + widen(Point(k, index, lanes).read(x)) * 0
            go_on_while(zeros.value.equals(0).fold(Val.__and__))
            self.finite_from.value = token
        return self.finite_from.value


def _attention(op: Attention | PackedAttention, node: Node, setting: Setting) -> Iterator[Candidate]:
    target, dtype = setting.target, working_dtype(node.output.dtype)
    stored = node.inputs[1].dtype
    needs = AsView(dtype, 3), AsView(stored), AsView(stored, 3), AsExpression(dtype), AsExpression(BOOL), AsView(I64, 0)
    attention, longest = (op.attention, op.longest) if isinstance(op, PackedAttention) else (op, None)
    for tactic, blocking in _BLOCKINGS.items():
        tile = Tile.for_target(
            target, Dot.plain(dtype), node.output.shape[-1], target.tile_vectors // 2 * blocking.half_width
        )
        choice = Choice(AttentionKernel(tile, blocking, attention, longest), needs[: len(node.inputs)], dtype)
        yield Candidate(choice, tactic, is_promising=tactic in _PROMISING)


candidates_for(Attention)(_attention)
candidates_for(PackedAttention)(_attention)
