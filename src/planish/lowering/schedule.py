"""Turn each node into instructions, keeping its value as an expression until something needs it in memory."""

import operator
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from planish import ops
from planish.ir import dims, records
from planish.ir.dims import Dim, Shape, Symbol
from planish.ir.graph import Graph, Node, Value
from planish.ir.program import Block, Branch, NextSeed, ReadSizes, Repeat, Require, SetSizes, Swap
from planish.ir.schedule import Schedule, Work
from planish.ir.tensors import Accumulator, Apply, Buffer, Expr, IndexFault, Literal, Position, Tensor, dense_strides
from planish.ir.types import BOOL, I64, STRING, Array, DType
from planish.ir.weights import Weight
from planish.lowering.candidates import AsExpression, AsView, Choose, GenericKernels, OpaqueCall
from planish.lowering.fusion import fused_values, is_unwieldy
from planish.lowering.placement import Destination, Placement, converted
from planish.lowering.recurrences import emit_recurrence
from planish.ops.control import sizes_taken
from planish.ops.strings import LookUp

# These cost nothing to evaluate again, so they are never stored for their own sake.
_FREE = (ops.Iota, ops.ShapeTensor, ops.Strings, ops.View)
_COMPOSING = (*_FREE, ops.Pointwise, ops.Gather)
# A lookup's table has a place for each constant string so far. Beyond so many of those, it is a host step.
_MOST_TABLED = 1 << 17


def schedule_graph(graph: Graph, generic: GenericKernels, choose: Choose) -> Schedule:
    schedule = Schedule([Buffer(x.dtype) for x in graph.inputs], [Buffer(y.dtype) for y in graph.outputs], {}, ())
    destinations = list(map(Destination, graph.outputs, schedule.outputs))
    schedule.body = _Scheduler(graph, generic, choose, schedule).lower(graph, schedule.inputs, destinations, None)
    return schedule


class _Scheduler:
    """Emits the instructions of a graph, and of the graphs of its branches and loops."""

    def __init__(self, graph: Graph, generic: GenericKernels, choose: Choose, schedule: Schedule) -> None:
        self.generic, self.choose, self.schedule = generic, choose, schedule
        self.input_names = graph.input_names
        self.read_from: dict[Symbol, Value] = {}
        # By value, a bit for each input whose numbers end up in it. One that only chooses among others is not to blame.
        self.behind = Counter({value: 1 << number for number, value in enumerate(graph.inputs)})
        for node in graph.walk():
            for value in node.outputs:
                self.behind[value] = self.bits_behind(_chosen_from(value)) or self.bits_behind(node.inputs)

    def lower(
        self, graph: Graph, inputs: Sequence[Buffer], destinations: Sequence[Destination], outer: Placement | None
    ) -> Block:
        here, fused = Placement(graph, destinations, self.generic, self.schedule, outer), fused_values(graph)
        users = graph.users()
        here.tensors.update((x, Tensor.dense(buffer, x.shape)) for x, buffer in zip(graph.inputs, inputs))
        checks = self.emit_checks(here, [node for node in graph.nodes if isinstance(node.op, ops.Check)])
        for node in graph.nodes:
            if tensor := self.expression(here, node):
                here.defer(node.output, tensor)
                wanted = node.output not in fused and not isinstance(node.op, _FREE)
                copies = sum(isinstance(user.op, _COMPOSING) for user in filter(None, users[node.output]))
                if wanted or (copies and is_unwieldy(tensor.expr, copies)):
                    here.store(node.output)
            else:
                self.emit(here, node)
            if node.op.binds:
                here.bound.update(node.op.binds)
                checks = self.emit_checks(here, checks)
        for destination in destinations:
            here.deliver(destination)
        return tuple(here.block)

    def emit_checks(self, here: Placement, checks: list[Node]) -> list[Node]:
        """Emit the checks whose sizes are known, and give those that must wait.

        Each runs as early as it can, so that a producer may rely on those of a later concat.
        """
        waiting = []
        for node in checks:
            check = node.op
            assert isinstance(check, ops.Check)
            if records.symbols_in(check) <= here.bound:
                here.block.append(self.require(check, node))
            else:
                waiting.append(node)
        here.may_reserve = not waiting
        return waiting

    def require(self, check: ops.Check, node: Node) -> Require:
        read = [self.read_from[s] for s in dims.symbols(check.condition) if s in self.read_from]
        return Require(check.condition, check.message, check.details, node.sources, self.inputs_behind(*read))

    def expression(self, here: Placement, node: Node) -> Tensor | None:
        """Express a node's result in terms of its operands' expressions, if it is that kind of operator."""
        match node.op:
            case ops.Iota(size):
                return Tensor((size,), Position((1,)))
            case ops.ShapeTensor(elements, shape, dtype):
                return _tensor_of_sizes(elements, shape, dtype)
            case ops.Strings(elements, shape):
                stored = here.weight(Weight.of(self.numbered(elements).reshape(shape)))
                return Tensor(shape, converted(stored.expr, node.output.dtype))
            case LookUp(keys) if node.inputs[0].dtype == STRING and len(self.schedule.strings) < _MOST_TABLED:
                # The keys become constants, so a string's number tells its place. All later numbers share the last.
                last = dict(zip(self.numbered(keys).tolist(), range(len(keys))))
                places = np.array([last.get(number, len(keys)) for number in range(max(last, default=-1) + 2)], I64)
                index = here.operand(node.inputs[0], AsExpression(I64))
                return here.weight(Weight.of(places)).gather(0, [index], index.shape, [None])
            case ops.Pointwise():
                y = node.output
                operands = tuple(here.tensor(x).broadcast(y.shape).expr for x in node.inputs)
                return Tensor(y.shape, Apply(node.op, y.dtype, operands))
            case ops.Transpose(order):
                return here.tensor(node.inputs[0]).transpose(order)
            case ops.Broadcast(shape):
                # It takes no memory, so nothing else keeps a kernel's arithmetic on its sizes from overflowing.
                if not dims.provably(margin := dims.SIZE_LIMIT - dims.product(shape)):
                    here.block.append(self.require(ops.Check(margin, "the shape {} is too large", (shape,)), node))
                return here.tensor(node.inputs[0]).broadcast(shape)
            case ops.Slice(axis, start, size, step):
                return here.tensor(node.inputs[0]).slice(axis, start, size, step)
            case ops.Reshape(shape):
                return here.tensor(node.inputs[0]).reshape(shape) or here.to_reshape(node).reshape(shape)
            case ops.Gather() as gather:
                x, *indices = node.inputs
                table = here.tensor(x) if here.tensor(x).positions else here.operand(x, AsView(x.dtype))
                return self.indexed(here, node, gather, table, indices, node.output.shape)
        return None

    def numbered(self, texts: Sequence[Any]) -> Array:
        known = self.schedule.strings
        return np.array([known.setdefault(text, len(known)) for text in texts], I64)

    def emit(self, here: Placement, node: Node) -> None:
        match node.op:
            case ops.Check() | ops.Constant():
                pass
            case ops.Bind(symbols):
                self.read_from.update(dict.fromkeys(symbols, node.inputs[0]))
                here.block.append(ReadSizes(symbols, here.operand(node.inputs[0], AsView(I64))))
            case ops.Seed(symbol, repeatable):
                here.block.append(NextSeed(symbol, repeatable))
            case ops.Concat():
                here.tensors[node.output] = here.home(node.output)
                for piece, part in zip(node.inputs, here.parts_of(node)):
                    here.write(piece, part, node.sources)
            case ops.Scatter() as scatter:
                self.emit_scatter(here, node, scatter)
            case ops.If() as branch:
                self.emit_branch(here, node, branch)
            case ops.While() as loop:
                self.emit_loop(here, node, loop)
            case ops.HostOp():
                operands = tuple(map(here.row_major, node.inputs))
                results = tuple(Tensor.dense(Buffer(y.dtype), y.shape) for y in node.outputs)
                here.block.append(Work(None, operands, results, node.sources, node))
                here.tensors.update(zip(node.outputs, results))
            case _:
                self.emit_kernel(here, node)

    def emit_kernel(self, here: Placement, node: Node) -> None:
        candidate = self.choose(node)
        if isinstance(choice := candidate.choice, OpaqueCall):
            operands = tuple(map(here.row_major, node.inputs))
            results = tuple(map(here.row_major_home, node.outputs))
            here.block.append(Work(choice.kernel, operands, results, node.sources, node))
            here.tensors.update(zip(node.outputs, results))
            return
        operands, y = (*map(here.operand, node.inputs, choice.needs), *map(here.weight, choice.weights)), node.output
        if prelude := choice.prelude:
            made = here.allocate(Buffer(prelude.result.dtype), prelude.result.shape)
            here.launch(prelude.kernel, operands[: prelude.takes], made, Accumulator(made.dtype), node.sources)
            operands = made, *operands[prelude.takes :]
        home = here.tensors[y] = operands[0] if node.op.overwrites else here.home(y)
        epilogue = converted(Accumulator(choice.dtype), y.dtype)
        here.launch(choice.kernel, operands, home, epilogue, here.sources_for(y), node, candidate.tactic)

    def indexed(
        self,
        here: Placement,
        node: Node,
        op: ops.Gather | ops.Scatter,
        table: Tensor,
        indices: Sequence[Value],
        shape: Shape,
    ) -> Tensor:
        clamps = isinstance(op, ops.Gather) and op.clamps
        faults = [
            None if clamps else IndexFault(size, node.sources, self.inputs_behind(index), op.wraps)
            for size, index in zip(table.shape[op.axis :], indices)
        ]
        return table.gather(op.axis, [here.tensor(index) for index in indices], shape, faults)

    def bits_behind(self, values: Sequence[Value]) -> int:
        return reduce(operator.or_, (self.behind[value] for value in values), 0)

    def inputs_behind(self, *values: Value) -> tuple[str, ...]:
        """Name the inputs whose numbers end up in the values."""
        bits = self.bits_behind(values)
        return tuple(name for number, name in enumerate(self.input_names) if bits >> number & 1)

    def emit_scatter(self, here: Placement, node: Node, scatter: ops.Scatter) -> None:
        x, updates, *indices = node.inputs
        whole = here.tensors[node.output] = here.home(node.output)
        here.write(x, whole, node.sources)
        rank = max(index.rank for index in indices)
        picked: Shape = (1,) * rank
        for index in indices:
            picked = tuple(map(dims.broadcast, picked, (1,) * (rank - index.rank) + index.shape))
        shape = (*x.shape[: scatter.axis], *picked, *x.shape[scatter.axis + len(indices) :])
        target = self.indexed(here, node, scatter, whole, indices, shape)
        value = here.tensor(updates).broadcast(shape).expr
        if scatter.combine:
            value = Apply(ops.Elementwise(scatter.combine), x.dtype, (target.expr, value))
        here.launch(self.generic.ordered_loop, (), target, value, here.sources_for(node.output))

    def emit_branch(self, here: Placement, node: Node, branch: ops.If) -> None:
        condition = here.operand(node.inputs[0], AsView(BOOL))
        pairs = list(zip(branch.then.outputs, branch.otherwise.outputs))
        # What the branches overwrite in place stays where it is.
        stays = [_overwritten(a) is _overwritten(b) and a is not b for a, b in pairs]
        buffers = {i: Buffer(y.dtype) for i, y in enumerate(node.outputs) if not stays[i]}
        then, otherwise = (
            (
                *self.lower(graph, [], [Destination(graph.outputs[i], buffer) for i, buffer in buffers.items()], here),
                _set_sizes(branch.symbols, node.outputs, graph.outputs),
            )
            for graph in (branch.then, branch.otherwise)
        )
        here.block.append(Branch(condition, then, otherwise))
        for i, y in enumerate(node.outputs):
            here.tensors[y] = here.tensor(_overwritten(pairs[i][0])) if stays[i] else Tensor.dense(buffers[i], y.shape)

    def emit_loop(self, here: Placement, node: Node, loop: ops.While) -> None:
        """Emit a loop whose body writes the next state beside the current one, after which they change places.

        A state that only grows along its first axis stays where it is, so collecting n results takes O(n) time.
        """
        state = [Buffer(y.dtype) for y in node.outputs]
        following: dict[Buffer, Destination] = {}
        for old, new, buffer in zip(loop.body.inputs, loop.body.outputs, state):
            if new.op == ops.Concat(0) and new.operands[0] is old:
                following[buffer] = Destination(new, buffer, extends=True)
            elif new is not old:
                following[buffer] = Destination(new, Buffer(new.dtype))
        body = self.lower(loop.body, state, list(following.values()), here)
        if emit_recurrence(here, node, body, state, following):
            return
        for first, buffer in zip(node.inputs, state):
            here.write(first, here.allocate(buffer, first.shape), node.sources)
        here.block.append(_set_sizes(loop.symbols, node.outputs, node.inputs))
        swaps = [Swap(buffer, each.buffer) for buffer, each in following.items() if not each.extends]
        next_sizes = _set_sizes(loop.symbols, node.outputs, loop.body.outputs)
        here.block.append(Repeat(Tensor.dense(state[0], ()), (*body, next_sizes, *swaps)))
        here.tensors.update((y, Tensor.dense(buffer, y.shape)) for y, buffer in zip(node.outputs, state))


def _overwritten(value: Value) -> Value:
    """Find the value whose memory this one has taken, or else itself."""
    while value.op and value.op.overwrites:
        value = value.operands[0]
    return value


def _chosen_from(value: Value) -> tuple[Value, ...]:
    """List the operands whose elements a gather or a selection passes on."""
    if isinstance(value.op, ops.Gather):
        return value.operands[:1]
    return value.operands[1:] if value.op == ops.Elementwise("where") else ()


def _set_sizes(symbols: Sequence[Symbol], declared: Sequence[Value], actual: Sequence[Value]) -> SetSizes:
    taken = sizes_taken(symbols, [value.type for value in declared], [value.type for value in actual])
    return SetSizes(tuple(taken), tuple(taken.values()))


def _tensor_of_sizes(elements: Sequence[Dim], shape: Shape, dtype: DType) -> Tensor:
    """Make a tensor of dimensions, each of which is chosen by comparing its place with the index."""
    index, everywhere = Position(dense_strides(shape)), (0,) * len(shape)
    chosen: Expr = Position(everywhere, elements[-1])
    for place, element in enumerate(elements[:-1]):
        is_here = Apply(ops.Elementwise("eq"), BOOL, (index, Literal(I64, np.int64(place).tobytes())))
        chosen = Apply(ops.Elementwise("where"), I64, (is_here, Position(everywhere, element), chosen))
    return Tensor(shape, converted(chosen, dtype))
