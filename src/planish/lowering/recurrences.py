"""A counted loop whose rows never meet, such as a recurrent cell, becomes one kernel that runs all its rounds.

The body is lowered as any other. What is looked at here is its instructions: they must be products by weights and
elementwise loops, each of which reads from the others only its own row. How the model spells the cell does not matter.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

from planish.ir import dims, records
from planish.ir.dims import Dim, Polynomial, Shape, Symbol
from planish.ir.graph import Node
from planish.ir.program import Allocate, Block, Require, SetSizes, buffers_of
from planish.ir.schedule import Schedule, Work
from planish.ir.tensors import Buffer, Literal, Load, Store, Tensor
from planish.ir.types import I64
from planish.lowering.candidates import ROUND
from planish.lowering.epilogues import fuse_epilogues
from planish.lowering.placement import Destination, Placement
from planish.ops import Constant, MatMul, While
from planish.ops.counted import Counted, counted, least_over


class _Unsuited(Exception):
    """The loop must launch its steps one by one."""


def _expect(condition: object) -> None:
    if not condition:
        raise _Unsuited


def emit_recurrence(
    here: Placement, node: Node, body: Block, state: Sequence[Buffer], following: Mapping[Buffer, Destination]
) -> bool:
    """Emit a loop as one kernel, if it suits. `following` has where the body writes each part of the state."""
    if not (here.generic.recurrence and (loop := counted(node))):
        return False
    try:
        recurrence = _Recurrence(here, node, loop, body, state, following)
    except _Unsuited:
        return False
    recurrence.emit()
    return True


class _Recurrence:
    """Making one checks that the loop suits, and changes nothing."""

    def __init__(
        self,
        here: Placement,
        node: Node,
        loop: Counted,
        body: Block,
        state: Sequence[Buffer],
        following: Mapping[Buffer, Destination],
    ) -> None:
        assert isinstance(node.op, While)
        self.here, self.node, self.loop, self.state, self.following = here, node, loop, state, following
        _expect(all(isinstance(each, Allocate | Require | Work) for each in body) and state[0] in following)
        # The sizes that change are the round and the lengths of the stacks, which are multiples of it.
        self.per_round: dict[Symbol, Dim] = {loop.round: 1}
        self.stacks: dict[Buffer, Dim] = {}
        for buffer, first, old, new in zip(state, node.inputs, node.op.body.inputs, node.op.body.outputs):
            if buffer in following and following[buffer].extends:
                _expect(first.shape == (0,) and (length := dims.as_atom(old.shape[0])) in node.op.symbols)
                assert isinstance(length, Symbol)
                self.stacks[buffer] = self.per_round[length] = new.shape[0] - old.shape[0]
        _expect(self.per_round.keys() == set(node.op.symbols) and self.is_steady(*self.per_round.values()))
        self.checks = [self.check_ahead(each) for each in body if isinstance(each, Require)]

        fused = Schedule([], [each.buffer for each in following.values()], {}, body)
        fuse_epilogues(fused, here.generic)
        flag, self.pairs = following[state[0]].buffer, dict[Buffer, Buffer]()
        works = [each for each in fused.body if isinstance(each, Work) and _target(each) != flag]
        products = [work for work in works if work.kernel != here.generic.loop]
        _expect(products and all(map(_is_by_weights, products)) and {flag, state[0]}.isdisjoint(_touched(works)))
        # No signal stops the kernel, so the rounds must be no more than there is memory for.
        _expect(any(size != 0 for size in self.stacks.values()) or loop.round in records.symbols_in(tuple(works)))
        self.rows = dims.product(products[0].results[0].shape[:-1])
        _expect(self.rows != 0 and self.is_steady(self.rows))
        works = _without_masks([self.by_rows(work) for work in works], fused.outputs)

        shapes = {each.buffer: each.shape for each in fused.body if isinstance(each, Allocate)}
        shapes |= {buffer: (size,) for buffer, size in self.stacks.items()}
        self.widths = {_target(work): self.width(shapes[_target(work)]) for work in works}
        for buffer, y in list(zip(state, node.outputs))[1:]:
            if buffer in following and buffer not in self.stacks and 0 not in y.shape:
                self.pairs[following[buffer].buffer], self.widths[buffer] = buffer, self.width(y.shape)
        for work in works:
            self.expect_own_rows(work)
        strands = _strands([self.in_any_round(work) for work in works])
        if not (whole := here.generic.recurrence and here.generic.recurrence(strands, loop.rounds)):
            raise _Unsuited
        self.whole, self.works = whole, [work for strand in strands for work in strand]

    def is_steady(self, *sizes: Dim) -> bool:
        return self.per_round.keys().isdisjoint(dims.symbols(*sizes))

    def at(self, round: Dim, size: Dim) -> Dim:
        return dims.substitute(size, {symbol: round * step for symbol, step in self.per_round.items()})

    def width(self, shape: Shape) -> int:
        width = dims.exact_quotient(dims.product(shape), self.rows)
        if not isinstance(width, int) or width <= 0:
            raise _Unsuited
        return width

    def check_ahead(self, check: Require) -> Require:
        """Make one check of a check in each round. Its message is that of the first or the last round."""
        loop, condition = self.loop, self.at(self.loop.round.dim, check.condition)
        if (least := least_over(condition, loop)) is None:
            raise _Unsuited
        failing = dims.select(self.at(0, condition), loop.rounds - 1, 0)
        details = records.replace(check.details, Polynomial, partial(self.at, failing))
        return replace(check, condition=dims.either(least, -loop.rounds), details=details)

    def by_rows(self, work: Work) -> Work:
        """Give a step's result, and a product's left operand, the shape [rows, columns]."""

        def matrix(x: Tensor) -> Tensor:
            if (reshaped := x.reshape((self.rows, self.width(x.shape)))) is None:
                raise _Unsuited
            return reshaped

        if work.node:
            _expect(dims.product(work.results[0].shape[:-1]) == self.rows == dims.product(work.operands[0].shape[:-1]))
        return replace(work, operands=tuple(map(matrix, work.operands[:1])), results=(matrix(work.results[0]),))

    def expect_own_rows(self, work: Work) -> None:
        for x in (*work.operands, *work.results):
            for load in (load for load in records.find(x, Load) if load.buffer in self.widths):
                (down, across), width = load.position.strides, self.widths[load.buffer]
                first = load.position.offset
                if load.buffer in self.stacks:
                    _expect(load is work.results[0].load)
                    first = self.at(0, first)
                _expect((down == width or self.rows == 1) and not load.position.lookups)
                for column in (first, first + across * (x.shape[1] - 1)):
                    _expect(isinstance(column, int) and 0 <= column < width)

    def in_any_round(self, work: Work) -> Work:
        """Spell a step's places by `ROUND`. The state and the next one are the halves of a buffer, in turns."""

        def in_turns(load: Load) -> Load:
            is_next = load.buffer in self.pairs
            if not (is_next or load.buffer in self.pairs.values()):
                return load
            offset = load.position.offset + (ROUND.dim + is_next) % 2 * self.rows * self.widths[load.buffer]
            return Load(self.pairs.get(load.buffer, load.buffer), replace(load.position, offset=offset))

        tensors = records.replace((work.operands, work.results), Polynomial, partial(self.at, ROUND.dim))
        operands, results = records.replace(tensors, Load, in_turns)
        return replace(work, operands=operands, results=results)

    def emit(self) -> None:
        here, node, rounds = self.here, self.node, self.loop.rounds
        here.block += [check for check in self.checks if not dims.provably(check.condition)]
        for buffer, first, y in zip(self.state, node.inputs, node.outputs):
            if buffer in self.pairs.values():
                both = here.allocate(buffer, (2, *y.shape))
                start, last = (both.slice(0, half, 1).transpose(range(1, both.rank)) for half in (0, rounds % 2))
                here.write(first, start, node.sources)
                here.tensors[y] = last
            elif buffer == self.state[0]:
                here.tensors[y] = Tensor((), Literal(y.dtype, bytes(1)))
            else:
                whole = here.allocate(buffer, tuple(self.at(rounds, size) for size in y.shape))
                if buffer not in self.following:
                    here.write(first, whole, node.sources)
                here.tensors[y] = Tensor.dense(buffer, y.shape)
        for buffer in dict.fromkeys(map(_target, self.works)):
            if buffer not in self.state:
                here.allocate(buffer, (self.rows, self.widths[buffer]))

        (kernel, weights, counters), works = self.whole, self.works
        operands = [*(x for work in works for x in work.operands), *map(here.weight, weights)]
        if counters:
            operands.append(here.allocate(Buffer(I64), (counters,)))
            here.launch(here.generic.loop, (), operands[-1], Literal(I64, bytes(I64.itemsize)), node.sources)
        sources = tuple(dict.fromkeys(name for work in works for name in work.sources))
        operations = rounds * dims.total(work.node.operations for work in works if work.node)
        results = tuple(work.results[0] for work in works)
        here.block.append(Work(kernel, tuple(operands), results, sources, operations=operations))
        here.block.append(SetSizes(tuple(self.per_round), tuple(rounds * step for step in self.per_round.values())))


def _target(work: Work) -> Buffer:
    return work.results[0].load.buffer


def _touched(works: Sequence[Work]) -> set[Buffer]:
    return {buffer for work in works for buffer in buffers_of(work)}


def _is_by_weights(work: Work) -> bool:
    if not (work.node and isinstance(work.node.op, MatMul)):
        return False
    weights = work.node.inputs[1]
    return isinstance(weights.op, Constant) and weights.rank == 2 and 0 not in weights.shape


def _without_masks(works: list[Work], kept: Collection[Buffer]) -> list[Work]:
    """Let their readers compute the values that have one number for a row, such as whether it has ended.

    Threads that share out the columns would otherwise wait for the one that stores it.
    """
    for place, work in enumerate(works):
        (mask,), buffer, others = work.results, _target(work), [*works[:place], *works[place + 1 :]]
        if mask.shape[1] != 1 or work.node or buffer in kept or buffer in map(_target, others):
            continue
        assert isinstance(mask.expr, Store)
        spread = Tensor(mask.shape, mask.load).slice(1, 0, 1, 0).expr
        value = Tensor(mask.shape, mask.expr.value).slice(1, 0, 1, 0).expr
        inlined = [
            replace(x, results=records.replace(x.results, Load, lambda load: value if load == spread else load))  # noqa: B023
            for x in others
        ]
        if buffer not in _touched(inlined):
            return _without_masks(inlined, kept)
    return works


def _strands(works: Sequence[Work]) -> list[list[Work]]:
    """Group the steps, in their order, so that no group touches what another writes."""
    written, groups = set(map(_target, works)), list[set[Buffer]]()
    for work in works:
        own = _touched([work]) & written
        joined = own.union(*(group for group in groups if group & own))
        groups = [*(group for group in groups if not group & own), joined]
    return [[work for work in works if _target(work) in group] for group in groups]
