"""Walk the graph, keeping each value as an expression until something needs it in memory."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from planish.ir import dims, records
from planish.ir.dims import Dim, Shape, Symbol
from planish.ir.graph import Graph, Node, Value
from planish.ir.payload import Payload
from planish.ir.program import (
    Allocate,
    Block,
    Branch,
    Instruction,
    Launch,
    Packing,
    Program,
    ReadSizes,
    Repeat,
    Require,
    SetSizes,
    Swap,
    Weight,
)
from planish.ir.tensors import (
    Apply,
    Buffer,
    Core,
    Expr,
    IndexFault,
    Literal,
    Load,
    Position,
    Store,
    Tensor,
    inverse,
)
from planish.ir.types import BOOL, I64, DType
from planish.lowering.backend import AsDense, AsExpression, AsView, Backend, Need
from planish.lowering.fusion import fused_values
from planish.lowering.layouts import channels_last, channels_last_values
from planish.ops import (
    Bind,
    Bitcast,
    Broadcast,
    Cast,
    Check,
    Concat,
    Constant,
    Elementwise,
    Gather,
    If,
    Iota,
    Reshape,
    Scatter,
    Sizes,
    Slice,
    Transpose,
    While,
)
from planish.ops.control import sizes_taken

# An expression is stored once it has this many parts, counted as a tree. That bounds code size and build time.
_LARGEST_EXPRESSION = 300


def schedule(graph: Graph, backend: Backend) -> Program:
    program = Program([Buffer(x.dtype) for x in graph.inputs], [Buffer(y.dtype) for y in graph.outputs], {}, ())
    region = _Region(graph, backend, program, None)
    program.body = region.lower(program.inputs, program.outputs)
    return program


class _Region:
    """Lowers one graph, the outermost or a nested one, into one block."""

    def __init__(self, graph: Graph, backend: Backend, program: Program, outer: _Region | None) -> None:
        self.graph, self.backend, self.program = graph, backend, program
        self.users, self.fused, self.channels_last = graph.users(), fused_values(graph), channels_last_values(graph)
        self.block: list[Instruction] = []
        self.tensors: dict[Value, Tensor] = dict(outer.tensors) if outer else {}
        self.input_names: dict[Value, str] = outer.input_names if outer else dict(zip(graph.inputs, graph.input_names))
        self.bound = set(outer.bound) if outer else set()
        self.bound |= records.symbols_in(tuple(value.type for value in graph.inputs))
        self.read_from: dict[Symbol, Value] = outer.read_from if outer else {}
        self.checks = [node for node in graph.nodes if isinstance(node.op, Check)]
        self.sources: dict[Value, tuple[str, ...]] = {}  # of the work that a value's expression still holds
        self.homes: dict[Value, Tensor] = {}
        self.copies: dict[tuple[Value, Need], Tensor] = {}
        self.outputs: dict[Value, Buffer] = {}

    def lower(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer | None]) -> Block:
        """Inputs and outputs are dense and row-major. An output without a buffer is not written."""
        self.tensors.update((x, Tensor.dense(buffer, x.shape)) for x, buffer in zip(self.graph.inputs, inputs))
        wanted = [(y, buffer) for y, buffer in zip(self.graph.outputs, outputs) if buffer]
        self.outputs = dict(reversed(wanted))
        self.emit_checks()
        for node in self.graph.nodes:
            self.lower_node(node)
            if node.op.binds:
                self.bound.update(node.op.binds)
                self.emit_checks()
        for y, buffer in wanted:
            home = self.homes.get(y)
            self.write(y, home if home and home.load.buffer is buffer else self.allocate(buffer, y.shape))
        return tuple(self.block)

    def emit_checks(self) -> None:
        """Each check runs as soon as its sizes are known, so that a producer may rely on those of a later concat."""
        for node in [node for node in self.checks if records.symbols_in(node.op) <= self.bound]:
            assert isinstance(node.op, Check)
            self.checks.remove(node)
            inputs = self.inputs_behind(*(self.read_from.get(s) for s in dims.symbols(node.op.condition)))
            self.block.append(Require(node.op.condition, node.op.message, node.op.details, node.sources, inputs))

    def lower_node(self, node: Node) -> None:
        match node.op:
            case Check() | Constant():
                pass
            case Bind(symbols):
                self.read_from.update(dict.fromkeys(symbols, node.inputs[0]))
                self.block.append(ReadSizes(symbols, self.operand(node.inputs[0], AsView(I64))))
            case If() as branch:
                self.lower_branch(node, branch)
            case While() as loop:
                self.lower_loop(node, loop)
            case Concat(axis):
                whole = self.home(node.output)
                for piece, part in zip(node.inputs, _parts(whole, axis, node.inputs)):
                    self.write(piece, part, node.sources)
                self.tensors[node.output] = whole
            case Scatter() as scatter:
                self.lower_scatter(node, scatter)
            case _ if tensor := self.expression(node):
                y = node.output
                self.tensors[y] = tensor
                self.sources[y] = (*(name for x in node.inputs for name in self.sources.get(x, ())), *node.sources)
                computes = not isinstance(node.op, Iota | Sizes | Reshape | Transpose | Slice | Broadcast)
                if (computes and y not in self.fused) or _tree_size(tensor.expr, {}) > _LARGEST_EXPRESSION:
                    self.store(y, self.home(y))
            case _:
                choice = self.backend.choose(node)
                operands = tuple(map(self.operand, node.inputs, choice.needs))
                y = node.output
                fused_in = (name for x in node.inputs for name in self.sources.get(x, ()))
                self.tensors[y] = self.home(y)
                epilogue = _converted(Core(choice.dtype), y.dtype)
                self.launch(choice.kernel, operands, self.tensors[y], epilogue, (*fused_in, *node.sources))

    def expression(self, node: Node) -> Tensor | None:
        """The node's result in terms of its operands' expressions, if it is that kind of operator."""
        y = node.output
        match node.op:
            case Iota(size):
                return Tensor((size,), Position((1,)))
            case Sizes(elements):
                return _tensor_of_sizes(elements, y.shape, y.dtype)
            case Elementwise() | Cast() | Bitcast():
                operands = tuple(self.tensor(x).broadcast(y.shape).expr for x in node.inputs)
                return Tensor(y.shape, Apply(node.op, y.dtype, operands))
            case Transpose(order):
                return self.tensor(node.inputs[0]).transpose(order)
            case Broadcast(shape):
                return self.tensor(node.inputs[0]).broadcast(shape)
            case Slice(axis, start, size, step):
                return self.tensor(node.inputs[0]).slice(axis, start, size, step)
            case Reshape(shape):
                x = node.inputs[0]
                row_major = AsDense(x.dtype, tuple(range(x.rank)))
                return self.tensor(x).reshape(shape) or self.operand(x, row_major).reshape(shape)
            case Gather(axis, clamps):
                x, *indices = node.inputs
                table = self.tensor(x) if self.tensor(x).positions else self.operand(x, AsView(x.dtype))
                return self.indexed(node, table, axis, indices, y.shape, clamps)
        return None

    def indexed(
        self, node: Node, table: Tensor, axis: int, indices: Sequence[Value], shape: Shape, clamps: bool = False
    ) -> Tensor:
        faults = [
            None if clamps else IndexFault(size, node.sources, self.inputs_behind(index))
            for size, index in zip(table.shape[axis:], indices)
        ]
        return table.gather(axis, [self.tensor(index) for index in indices], shape, faults)

    def inputs_behind(self, *values: Value | None) -> tuple[str, ...]:
        pending = [value for value in values if value is not None]
        seen = set(pending)
        while pending:
            new = set(pending.pop().operands) - seen
            seen |= new
            pending += new
        return tuple(name for value, name in self.input_names.items() if value in seen)

    def lower_scatter(self, node: Node, scatter: Scatter) -> None:
        x, updates, *indices = node.inputs
        whole = self.tensors[node.output] = self.home(node.output)
        self.write(x, whole, node.sources)
        rank = max(index.rank for index in indices)
        picked: Shape = (1,) * rank
        for index in indices:
            picked = tuple(map(dims.broadcast, picked, (1,) * (rank - index.rank) + index.shape))
        shape = (*x.shape[: scatter.axis], *picked, *x.shape[scatter.axis + len(indices) :])
        target = self.indexed(node, whole, scatter.axis, indices, shape)
        value = self.tensor(updates).broadcast(shape).expr
        if scatter.combine:
            value = Apply(Elementwise(scatter.combine), x.dtype, (target.expr, value))
        self.launch(self.backend.ordered_loop, (), target, value, node.sources)

    def lower_branch(self, node: Node, branch: If) -> None:
        condition = self.operand(node.inputs[0], AsView(BOOL))
        buffers = [Buffer(y.dtype) for y in node.outputs]
        then, otherwise = (
            (*self.nested(graph, [], buffers), _set_sizes(branch.symbols, node.outputs, graph.outputs))
            for graph in (branch.then, branch.otherwise)
        )
        self.block.append(Branch(condition, then, otherwise))
        self.tensors.update((y, Tensor.dense(buffer, y.shape)) for y, buffer in zip(node.outputs, buffers))

    def lower_loop(self, node: Node, loop: While) -> None:
        """The body reads one set of buffers and writes another; then they change places."""
        state = [Buffer(y.dtype) for y in node.outputs]
        for first, buffer in zip(node.inputs, state):
            self.write(first, self.allocate(buffer, first.shape), node.sources)
        self.block.append(_set_sizes(loop.symbols, node.outputs, node.inputs))
        following = [None if new is old else Buffer(old.dtype) for old, new in zip(loop.body.inputs, loop.body.outputs)]
        body = (
            *self.nested(loop.body, state, following),
            _set_sizes(loop.symbols, node.outputs, loop.body.outputs),
            *(Swap(old, new) for old, new in zip(state, following) if new),
        )
        self.block.append(Repeat(Tensor.dense(state[0], ()), body))
        self.tensors.update((y, Tensor.dense(buffer, y.shape)) for y, buffer in zip(node.outputs, state))

    def nested(self, graph: Graph, inputs: Sequence[Buffer], outputs: Sequence[Buffer | None]) -> Block:
        return _Region(graph, self.backend, self.program, self).lower(inputs, outputs)

    def tensor(self, value: Value) -> Tensor:
        if value not in self.tensors:
            assert isinstance(value.op, Constant)
            array = value.op.payload.array
            if array.size == 1:
                return Tensor(value.shape, Literal(value.dtype, array.tobytes()))
            return self.weight(value.op.payload, Packing(value.dtype, array.shape, tuple(range(array.ndim))))
        return self.tensors[value]

    def weight(self, payload: Payload, packing: Packing) -> Tensor:
        buffer = self.program.weights.setdefault(Weight(payload, packing), Buffer(packing.dtype))
        return Tensor.dense(buffer, packing.packed_shape)

    def operand(self, value: Value, need: Need) -> Tensor:
        """The value in the form that a kernel needs, through a copy if it must be."""
        if isinstance(need, Packing):
            assert isinstance(value.op, Constant)
            return self.weight(value.op.payload, need)
        if isinstance(need, AsExpression):
            return Tensor(value.shape, _converted(self.tensor(value).expr, need.dtype))
        order = self.order_for(value, need)
        if isinstance(value.op, Constant):
            packing = Packing(need.dtype, value.op.payload.array.shape, order)
            return self.weight(value.op.payload, packing).transpose(inverse(order))
        if _satisfies(self.tensor(value), need):
            return self.tensor(value)
        if (value, need) not in self.copies:
            self.copies[value, need] = self.allocate(Buffer(need.dtype), value.shape, order)
            self.write(value, self.copies[value, need])
            self.sources.pop(value, None)
        return self.copies[value, need]

    def order_for(self, value: Value, need: AsView | AsDense | None = None) -> tuple[int, ...]:
        if isinstance(need, AsDense):
            return need.order
        order = channels_last(value.rank) if value in self.channels_last else range(value.rank)
        return tuple(sorted(order, key=lambda axis: need is not None and axis == need.unit_axis))

    def home(self, value: Value) -> Tensor:
        """Where a value is stored: in its output, in its part of a concat, or else in a buffer of its own."""
        if value not in self.homes:
            self.homes[value] = self.find_home(value)
        return self.homes[value]

    def find_home(self, value: Value) -> Tensor:
        users = self.users[value]
        if value in self.outputs and (value not in self.channels_last or not any(users)):
            return self.allocate(self.outputs[value], value.shape)
        for user in filter(None, users):
            if isinstance(user.op, Concat) and records.symbols_in(tuple(x.type for x in user.inputs)) <= self.bound:
                return _parts(self.home(user.output), user.op.axis, user.inputs)[user.inputs.index(value)]
        return self.allocate(Buffer(value.dtype), value.shape, self.order_for(value))

    def allocate(self, buffer: Buffer, shape: Shape, order: Sequence[int] | None = None) -> Tensor:
        self.block.append(Allocate(buffer, shape))
        return Tensor.dense(buffer, shape, order)

    def store(self, value: Value, place: Tensor) -> None:
        self.write(value, place)
        self.tensors[value] = place
        self.sources.pop(value, None)

    def write(self, value: Value, place: Tensor, sources: tuple[str, ...] = ()) -> None:
        tensor = self.tensor(value)
        if tensor != place:
            all_sources = (*self.sources.get(value, ()), *sources)
            self.launch(self.backend.loop, (), place, _converted(tensor.expr, place.dtype), all_sources)

    def launch(
        self, kernel: Hashable, operands: tuple[Tensor, ...], place: Tensor, value: Expr, sources: tuple[str, ...]
    ) -> None:
        if 0 not in place.shape:
            result = Tensor(place.shape, Store(place.load, value))
            self.block.append(Launch(kernel, operands, result, tuple(dict.fromkeys(sources))))


def _parts(whole: Tensor, axis: int, pieces: Sequence[Value]) -> list[Tensor]:
    """Each part has its piece's own spelling of the sizes, which checks make equal to the whole's."""
    parts = []
    start: Dim = 0
    for piece in pieces:
        parts.append(Tensor(piece.shape, whole.slice(axis, start, piece.shape[axis]).expr))
        start += piece.shape[axis]
    return parts


def _set_sizes(symbols: Sequence[Symbol], declared: Sequence[Value], actual: Sequence[Value]) -> SetSizes:
    taken = sizes_taken(symbols, [value.type for value in declared], [value.type for value in actual])
    return SetSizes(tuple(taken), tuple(taken.values()))


def _satisfies(tensor: Tensor, need: AsView | AsDense) -> bool:
    if not tensor.is_view or tensor.dtype != need.dtype:
        return False
    if isinstance(need, AsView):
        return need.unit_axis is None or 1 in (tensor.strides[need.unit_axis], tensor.shape[need.unit_axis])
    wanted = Tensor.dense(tensor.load.buffer, tensor.shape, need.order).strides
    return all(size == 1 or a == b for size, a, b in zip(tensor.shape, tensor.strides, wanted))


def _converted(expr: Expr, dtype: DType) -> Expr:
    return expr if expr.dtype == dtype else Apply(Cast(dtype), dtype, (expr,))


def _tensor_of_sizes(elements: Sequence[Dim], shape: Shape, dtype: DType) -> Tensor:
    """Each element is chosen by comparing its place with the index."""
    *others, expr = [Position((0,) * len(shape), element) for element in elements]
    chosen: Expr = expr
    for place, element in enumerate(others):
        index = Tensor.dense(Buffer(I64), shape).load.position
        here = Apply(Elementwise("eq"), BOOL, (index, Literal(I64, np.int64(place).tobytes())))
        chosen = Apply(Elementwise("where"), I64, (here, element, chosen))
    return Tensor(shape, _converted(chosen, dtype))


def _tree_size(expr: Expr, known: dict[int, int]) -> int:
    if id(expr) not in known:
        match expr:
            case Apply(operands=parts):
                pass
            case Position(lookups=lookups) | Load(position=Position(lookups=lookups)):
                parts = tuple(lookup.index for lookup in lookups)
            case _:
                parts = ()
        known[id(expr)] = 1 + sum(_tree_size(part, known) for part in parts)
    return known[id(expr)]
