"""All rounds of a loop whose rows never meet, such as a recurrent cell's.

    for each strand, group of rows and share of the columns:    shared between the threads
        for each round:
            for each phase:                                     usually one
                run its steps on this share: products by weights, and elementwise work
                wait for the other shares

Strands, such as the directions of an LSTM, and groups of rows never wait for each other. Columns are shared out only
where those are too few, or the weights too large for one core's cache. A thread then keeps its own columns of every
gate from round to round. It also takes any share that nobody has begun, so it never waits for a thread that is absent.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import gcd
from typing import Any, NamedTuple

from planish.backends.cpu.kernels.chains import is_deep
from planish.backends.cpu.kernels.dot_instructions import Dot
from planish.backends.cpu.kernels.matmul import dot_for
from planish.backends.cpu.kernels.microkernel import Tile
from planish.backends.cpu.language import (
    Function,
    Int,
    Kernel,
    Lanes,
    Library,
    Pointer,
    Variable,
    ceil_div,
    clamp,
    larger,
    select,
    smaller,
)
from planish.backends.cpu.points import Point, cycles
from planish.backends.cpu.pool import wait_while
from planish.backends.cpu.targets import Target
from planish.ir import dims, records
from planish.ir.dims import Dim
from planish.ir.schedule import Work
from planish.ir.tensors import Accumulator, Buffer, Load, Tensor
from planish.ir.types import BOOL, F32, I64
from planish.ir.weights import Packing, Weight
from planish.lowering.candidates import ROUND, WholeLoop
from planish.ops import Constant
from planish.ops.views import fixed
from planish.system import CACHE_LINE

# The rows of a group, whose state and sums should stay in cache, and the fewest that are worth a thread.
_MOST_ROWS, _LEAST_ROWS = 64, 2
# Passing the state between cores costs each round about a thousand cycles.
_LEAST_CYCLES_PER_SHARE = 2000
# Each share has a counter, two cache lines from the next since those are fetched in pairs.
_MOST_SHARES, _COUNTER_WORDS = 64, 16
# A gate's last panel may leave one column in so many empty.
_WASTE = 12
# The vectors that a lone row sums side by side, so that no multiply-add waits for the one before it.
_ROW_SUMS = 8


@dataclass(frozen=True)
class _Step:
    """A step of the body. Its columns are `gates` times `units`, and threads share out the units in blocks."""

    gates: int
    units: int
    block: int
    tile: Tile | None  # of a product, whose panels are the blocks
    waits: bool = False  # since it reads what other shares have just written


class _Bound(NamedTuple):
    """A step with its tensors: the result, and a product's left operand and its panels."""

    step: _Step
    result: Tensor
    operands: Sequence[Tensor]


def whole_loop(target: Target, strands: Sequence[Sequence[Work]], rounds: Dim) -> WholeLoop | None:
    planned, weights = tuple(_steps(target, strand) for strand in strands), []
    for strand, steps in zip(strands, planned):
        for work, step in zip(strand, steps):
            if work.node and step.tile:
                right, dot = work.node.inputs[1], step.tile.dot
                assert isinstance(right.op, Constant)
                if not _suits(work, dot):
                    return None
                shape = fixed((right.shape[0], step.gates, step.units))
                weights.append(Weight(right.op.payload, Packing(dot.right, shape, (1, 0, 2), step.block, 1, dot.group)))
    size = sum(weight.packing.packed_bytes for weight in weights) // len(strands)
    most_shares = min(_MOST_SHARES, max(-(-each.units // each.block) for steps in planned for each in steps))
    if size < 2 * _LEAST_CYCLES_PER_SHARE * target.vector_bytes:
        most_shares = 1
    kernel = RecurrenceKernel(planned, rounds, size, most_shares)
    return WholeLoop(kernel, tuple(weights), _MOST_SHARES * _COUNTER_WORDS if most_shares > 1 else 0)


def _suits(product: Work, dot: Dot) -> bool:
    """Whether the kernel that was chosen for a product takes and gives what a tile does."""
    (left,), sums = product.operands, {each.dtype for each in records.find(product.results, Accumulator)}
    return (left.dtype, sums) == (dot.left, {dot.sums}) and 1 in (left.strides[1], left.shape[1])


def _steps(target: Target, strand: Sequence[Work]) -> tuple[_Step, ...]:
    """Cut each step into gates as wide as the narrowest one, unless whole panels for each would waste much."""
    widths = fixed(tuple(work.results[0].shape[1] for work in strand))
    common, steps, written = gcd(*widths), [], dict[Buffer, _Step]()
    fits = -common % _block(target, common) <= common // _WASTE
    for work, width in zip(strand, widths):
        units, tile = common if fits else width, None
        if work.node:
            dot = dot_for(work.node, target)
            tile = Tile.for_target(target, dot, units, _block(target, units) // target.lanes(F32))
        step = _Step(width // units, units, tile.width if tile else _block(target, units), tile)
        crossing = [load for load in records.find(work.results, Load) if not _keeps_units(load, step, written)]
        if any(load.buffer in written for load in [*crossing, *records.find(work.operands, Load)]):
            step, written = replace(step, waits=True), {}
        steps.append(step)
        # A result that begins within a gate is made of other units than those that its readers take it for.
        is_aligned = _keeps_units(load := work.results[0].load, step, {load.buffer: step})
        written[load.buffer] = step if is_aligned else replace(step, units=0)
    return tuple(steps)


def _block(target: Target, units: int) -> int:
    """The width of the panels: the target's own, unless a narrower one leaves fewer columns empty."""
    widths = [vectors * target.lanes(F32) for vectors in range(target.tile_vectors, 1, -1)]
    return min(widths, key=lambda width: max(-units % width, units // _WASTE))


def _keeps_units(load: Load, step: _Step, written: dict[Buffer, _Step]) -> bool:
    """Whether each share of a step meets only what the same share has written."""
    writer = written.get(load.buffer)
    if writer is None or (writer.units, writer.block) != (step.units, step.block) or load.position.strides[1] != 1:
        return False
    return all(factor % step.units == 0 for _, factor in dims.terms(load.position.offset))


@dataclass(frozen=True)
class RecurrenceKernel:
    """Its results are those of all steps. Its operands are the left ones, the panels, and the shares' counters."""

    strands: tuple[tuple[_Step, ...], ...]
    rounds: Dim
    weight_bytes: int  # of a strand
    most_shares: int

    name, kind = "recurrence", "gemm"

    def emit(self, k: Kernel, *tensors: Tensor) -> None:
        steps = [step for strand in self.strands for step in strand]
        products = sum(step.tile is not None for step in steps)
        results, rest = iter(tensors), tensors[len(steps) :]
        pairs = zip(rest[:products], rest[products:])
        strands = [[_Bound(x, next(results), next(pairs) if x.tile else ()) for x in each] for each in self.strands]
        rows, rounds = k.dims([tensors[0].shape[0], self.rounds])

        # A lone row is bound by the cache, and two rows are multiplied in the same time.
        elementwise = sum(cycles(x.result) * x.step.gates * x.step.units for x in strands[0]) // k.target.lanes(F32)
        groups = self.groups(k, rows)
        per_round = ceil_div(rows, groups * 2) * (self.weight_bytes // k.target.vector_bytes + elementwise)
        shares: Int = 1
        if self.most_shares > 1:
            spare = smaller(k.threads, _MOST_SHARES) // (len(strands) * groups)
            shares = clamp(smaller(spare, per_round // _LEAST_CYCLES_PER_SHARE), 1, self.most_shares)

        tiles = [step.tile for step in steps if step.tile]
        most_rows = clamp(rows, _ROW_SUMS, _MOST_ROWS)
        table = k.scratch(I64, max(tile.rows for tile in tiles))
        sums = k.scratch(I64, most_rows * max(tile.width * tile.dtype.itemsize for tile in tiles) // I64.itemsize)
        tasks = [len(strands), groups, shares]
        for start, stop in k.parallel(len(strands) * groups * shares, rounds * per_round // shares):
            for number, group, share in k.walk(tasks, start, stop):
                top = group * rows // groups
                counters = k.start_of(tensors[-1]) + (number * groups + group) * shares * _COUNTER_WORDS
                task = _Task(k, top, (group + 1) * rows // groups - top, share, shares, counters, table, sums)
                for chosen in k.cases(k.value(number), range(len(strands))):
                    task.run(strands[chosen], rounds)

    def groups(self, k: Kernel, rows: Int) -> Int:
        """As many as keep the threads evenly busy, after weights that crowd a core's cache have been shared out."""
        threads, fewest = larger(k.threads // len(self.strands), 1), ceil_div(rows, _MOST_ROWS)
        shares = clamp(threads // fewest, 1, self.most_shares) if self.weight_bytes > k.target.l2_bytes // 2 else 1
        at_once = threads // shares
        groups: Int = larger(smaller(ceil_div(fewest, at_once) * at_once, rows // _LEAST_ROWS), fewest)
        return groups


@dataclass(frozen=True)
class _Task:
    k: Kernel
    top: Int
    rows: Int
    share: Int
    shares: Int
    counters: Pointer  # twice the phases that each share has finished, and one more while it is being worked on
    table: Pointer
    sums: Pointer

    def run(self, strand: Sequence[_Bound], rounds: Int) -> None:
        k, phases = self.k, list[list[_Bound]]()
        for bound in strand:
            if bound.step.waits or not phases:
                phases.append([])
            phases[-1].append(bound)
        holds_own = k.variable(k.value(self.shares).equals(1))
        for round in k.loop(rounds):
            with k.binding(ROUND, k.value(round)):
                for number, phase in enumerate(phases):
                    for share in self.claimed(round * len(phases) + number, holds_own):
                        for bound in phase:
                            blocks = ceil_div(bound.step.units, bound.step.block)
                            first, last = (edge * blocks // self.shares for edge in (share, share + 1))
                            if bound.step.tile:
                                self.multiply(bound, first, last, round)
                            else:
                                self.evaluate(bound, first, last)

    def claimed(self, phase: Int, holds_own: Variable) -> Iterator[Int]:
        """This task's own share, and then others that nobody has begun. Afterwards all of them are done.

        Finishing its own share claims that of the next phase, which saves fetching the counter from the other cores.
        A thread that offers its core to others lets go of that claim, so that they need not wait for it to come back.
        """
        k, shares = self.k, self.shares
        if isinstance(shares, int):
            yield 0
            return
        for turn in k.loop(self.share + shares, self.share):
            share, is_own = select(turn < shares, turn, turn - shares), k.value(turn).equals(self.share)
            counter, is_mine = self.counters + share * _COUNTER_WORDS, k.variable(is_own & holds_own.value)
            with k.when(~is_mine.value), k.when(counter.atomic_load().equals(2 * phase)):
                is_mine.value = counter.compare_exchange(2 * phase, 2 * phase + 1)
            with k.when(is_mine.value):
                yield share
                with k.when(shares > 1):
                    counter.exchange(2 * phase + 2 + is_own.to(I64))
                    holds_own.value = holds_own.value | is_own

        def let_go() -> None:
            with k.when(holds_own.value):
                (self.counters + self.share * _COUNTER_WORDS).exchange(2 * phase + 2)
                holds_own.value = False

        with k.when(shares > 1):
            for share in k.loop(shares):
                counter = self.counters + share * _COUNTER_WORDS
                wait_while(k, lambda: counter.atomic_load() < 2 * phase + 2, when_polite=let_go)  # noqa: B023

    def evaluate(self, bound: _Bound, first: Int, last: Int) -> None:
        k, step, width = self.k, bound.step, self.k.target.lanes(F32)
        per_block, result = step.block // width, bound.result.split(1, step.gates)
        with k.when(k.value(first < last, BOOL)):
            for row in k.loop(self.top + self.rows, self.top):
                for gate in k.loop(step.gates):
                    for lanes in k.vectors_between(first * per_block, last * per_block, width, step.units):
                        Point(k, [row, gate], lanes).write(result)

    def multiply(self, bound: _Bound, first: Int, last: Int, round: Int) -> None:
        """Every other round takes the panels backwards, and so begins with those that are still in cache."""
        k, step, tile, (left, right) = self.k, bound.step, bound.step.tile, bound.operands
        assert tile
        result, sums = bound.result.split(1, step.gates), self.sums.viewed_as(tile.dtype)
        depth, row_stride, gate_stride, panel_stride = k.dims([left.shape[1], left.strides[0], *right.strides[:2]])
        for place in range(tile.rows):
            self.table[place] = (k.start_of(left) + (self.top + place) * row_stride).address
        count, is_backwards = (last - first) * step.gates, k.value(round & 1).differs(0)

        def panel_at(turn: Int) -> tuple[Int, Int, Pointer]:
            number = select(is_backwards, count - 1 - turn, turn)
            gate, block = number % step.gates, first + number // step.gates
            return gate, block, k.start_of(right) + (gate * gate_stride + block * panel_stride)

        together = _panels_together(tile, depth)
        is_lone = together > 1 and k.value(self.rows).equals(1)
        for turn in k.loop(count):
            gate, block, panel = panel_at(turn)
            for lone in k.either(is_lone):
                if lone:
                    with k.when(k.value(turn % together).equals(0)):
                        panels = [panel_at(smaller(turn + ahead, count - 1))[2] for ahead in range(together)]
                        k.call(_row_routine(k.library, tile, together), self.table[0], depth, sums, *panels)
                    continue
                common: dict[str, Any] = {"table": self.table, "depth": depth, "panels": panel, "out": sums}
                for is_one_strip in k.either(self.rows <= tile.rows):
                    if is_one_strip:
                        tile.multiply(k, rows=self.rows, out_stride=tile.width, **common)
                    else:
                        upcoming = panel_at(smaller(turn + 1, count - 1))[2]
                        tile.multiply_strips(k, self.rows, row_stride, upcoming=upcoming, **common)
            own = sums + select(is_lone, turn % together, 0) * tile.width
            for row in k.loop(self.rows):
                for lanes in k.vectors_between(block, block + 1, tile.width, step.units):
                    core = own[Lanes(row * tile.width, tile.width)]
                    Point(k, [self.top + row, gate], lanes).write(result, core)


def _panels_together(tile: Tile, depth: Int) -> int:
    """How many panels a lone row takes at once. Three lines of a cache in each step are all that it can deliver."""
    is_plain = tile.dot.group == 1 and is_deep(depth) is False
    return _ROW_SUMS // tile.vectors if is_plain and tile.width * tile.dtype.itemsize < 3 * CACHE_LINE else 1


def _row_routine(library: Library, tile: Tile, count: int) -> Function:
    """Multiply one row by several panels, with the same sums as the tile's."""

    def generate() -> Function:
        f = Function(library, "row", 3 + count, effort="light")
        row, depth, out, *panels = f.parameters
        sums = [[f.variable(0, tile.dtype, tile.lanes) for _ in range(tile.vectors)] for _ in panels]
        for d in f.loop(depth):
            for own, panel in zip(sums, panels):
                left, right = Pointer.at(row, tile.dot.left) + d, Pointer.at(panel, tile.dot.right) + d * tile.width
                tile.dot.step([own], [left], right, 1)
        for place, total in enumerate(total for own in sums for total in own):
            Pointer.at(out, tile.dtype)[Lanes(place * tile.lanes, tile.lanes)] = total.value
        f.finish()
        return f

    return library.shared((_row_routine, tile), generate)
