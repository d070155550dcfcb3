"""Where the values of one graph are: still an expression, or stored, and if so in which buffer and layout."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from planish.ir import records
from planish.ir.dims import Dim, Shape, Symbol
from planish.ir.graph import Graph, Node, Value
from planish.ir.program import Allocate, Instruction
from planish.ir.schedule import Schedule, Work
from planish.ir.tensors import Apply, Buffer, Expr, Literal, Store, Tensor, dense_strides, inverse
from planish.ir.types import DType
from planish.ir.weights import Packing, Weight
from planish.lowering.candidates import AsDense, AsExpression, AsView, GenericKernels, Need
from planish.lowering.layouts import channels_last, channels_last_values, has_many_channels, keeps_channels
from planish.ops import Cast, Concat, Constant, Windowed


@dataclass(frozen=True)
class Destination:
    """A dense, row-major buffer for one of a graph's outputs. If it `extends`, the output begins with its contents."""

    value: Value
    buffer: Buffer
    extends: bool = False


class Placement:
    """Keeps track of one graph's values, and collects the instructions that store them."""

    def __init__(
        self,
        graph: Graph,
        destinations: Sequence[Destination],
        generic: GenericKernels,
        schedule: Schedule,
        outer: Placement | None,
    ) -> None:
        self.generic, self.schedule = generic, schedule
        self.block: list[Instruction] = []
        self.tensors: dict[Value, Tensor] = dict(outer.tensors) if outer else {}
        self.bound: set[Symbol] = {*graph.input_symbols, *(outer.bound if outer else ())}
        self._users, self._channels_last = graph.users(), channels_last_values(graph)
        bindings = accumulate((len(node.op.binds) for node in graph.nodes), initial=0)
        self._bindings_before = dict(zip(graph.nodes, bindings))
        self._destinations = {destination.value: destination for destination in reversed(destinations)}
        self._sources: dict[Value, tuple[str, ...]] = {}  # of the work that a value's expression still holds
        self._homes: dict[Value, Tensor] = {}
        self._parts: dict[Node, list[Tensor]] = {}
        self._copies: dict[tuple[Value, Need], Tensor] = {}
        self.may_reserve = False  # whether the checks have run that the outputs' sizes rely on
        self._is_outermost = outer is None
        self._unreserved = {} if outer else {each: records.symbols_in(each.value.type) for each in destinations}

    def tensor(self, value: Value) -> Tensor:
        if value not in self.tensors:
            assert isinstance(value.op, Constant)
            array = value.op.payload.array
            if array.size == 1:
                return Tensor(value.shape, Literal(value.dtype, array.tobytes()))
            return self.weight(Weight(value.op.payload, Packing(value.dtype, array.shape, tuple(range(array.ndim)))))
        return self.tensors[value]

    def defer(self, value: Value, tensor: Tensor) -> None:
        self.tensors[value], self._sources[value] = tensor, self.sources_for(value)

    def sources_for(self, value: Value) -> tuple[str, ...]:
        """Name the model's nodes whose work is done when this value is computed."""
        assert value.node
        return (*(name for x in value.operands for name in self._sources.get(x, ())), *value.node.sources)

    def operand(self, value: Value, need: Need) -> Tensor:
        """Give a value in the form that a kernel needs, through a copy if it must be."""
        if isinstance(need, Packing):
            assert isinstance(value.op, Constant)
            return self.weight(Weight(value.op.payload, need))
        if isinstance(need, AsExpression):
            return Tensor(value.shape, converted(self.tensor(value).expr, need.dtype))
        order = self._order(value, need)
        if isinstance(value.op, Constant):
            packing = Packing(need.dtype, value.op.payload.array.shape, order)
            return self.weight(Weight(value.op.payload, packing)).transpose(inverse(order))
        if _satisfies(self.tensor(value), need):
            return self.tensor(value)
        if (value, need) not in self._copies:
            self._copies[value, need] = self.allocate(Buffer(need.dtype), value.shape, order)
            self.write(value, self._copies[value, need])
            self._sources.pop(value, None)
        return self._copies[value, need]

    def row_major(self, value: Value) -> Tensor:
        return self.operand(value, AsDense(value.dtype, tuple(range(value.rank))))

    def to_reshape(self, reshape: Node) -> Tensor:
        """Give a reshape's operand in a layout for which strides can express it."""
        (x,) = reshape.inputs
        if keeps_channels(reshape) and reshape.output in self._channels_last:
            return self.operand(x, AsDense(x.dtype, channels_last(x.rank)))
        return self.row_major(x)

    def home(self, value: Value) -> Tensor:
        """Find the memory for a value: in its output, in its part of a concat, or else in a buffer of its own."""
        inside: list[tuple[Value, Node]] = []  # not by recursion, since a concat may grow a piece at a time
        while value not in self._homes:
            if destination := self._own_destination(value):
                self._homes[value] = self._open(destination)
            elif concat := self._enclosing_concat(value):
                inside.append((value, concat))
                value = concat.output
            else:
                self._homes[value] = self.allocate(Buffer(value.dtype), value.shape, self._order(value))
        for value, concat in reversed(inside):
            self._homes[value] = self.parts_of(concat)[concat.inputs.index(value)]
        return self._homes[value]

    def row_major_home(self, value: Value) -> Tensor:
        return self.home(value) if self._own_destination(value) else self.allocate(Buffer(value.dtype), value.shape)

    def parts_of(self, concat: Node) -> list[Tensor]:
        """Cut a concat's memory into parts. Each has its piece's own spelling of the sizes, which checks make equal."""
        assert isinstance(concat.op, Concat)
        if concat not in self._parts:
            whole, axis = self.home(concat.output), concat.op.axis
            starts: Iterable[Dim] = accumulate((piece.shape[axis] for piece in concat.inputs), initial=0)
            self._parts[concat] = [
                Tensor(piece.shape, whole.slice(axis, start, piece.shape[axis]).expr)
                for piece, start in zip(concat.inputs, starts)
            ]
        return self._parts[concat]

    def store(self, value: Value) -> None:
        self.write(value, self.home(value))
        self.tensors[value] = self.home(value)
        self._sources.pop(value, None)

    def deliver(self, destination: Destination) -> None:
        home = self._homes.get(destination.value)
        self.write(
            destination.value, home if home and home.load.buffer == destination.buffer else self._open(destination)
        )

    def allocate(self, buffer: Buffer, shape: Shape, order: Sequence[int] | None = None) -> Tensor:
        self.block.append(Allocate(buffer, shape))
        return Tensor.dense(buffer, shape, order)

    def write(self, value: Value, place: Tensor, sources: tuple[str, ...] = ()) -> None:
        tensor = self.tensor(value)
        if tensor != place:
            all_sources = (*self._sources.get(value, ()), *sources)
            self.launch(self.generic.loop, (), place, converted(tensor.expr, place.dtype), all_sources)

    def launch(
        self,
        kernel: Hashable,
        operands: tuple[Tensor, ...],
        place: Tensor,
        value: Expr,
        sources: tuple[str, ...],
        node: Node | None = None,
        tactic: int = 0,
    ) -> None:
        if self.may_reserve:  # so that an output too large for memory is refused before the work that leads to it
            for destination in [each for each, symbols in self._unreserved.items() if symbols <= self.bound]:
                self._open(destination)
        if 0 not in place.shape:
            result = Tensor(place.shape, Store(place.load, value))
            self.block.append(Work(kernel, operands, (result,), tuple(dict.fromkeys(sources)), node, tactic))

    def weight(self, weight: Weight) -> Tensor:
        buffer = self.schedule.weights.setdefault(weight, Buffer(weight.packing.dtype))
        return Tensor.dense(buffer, weight.packing.packed_shape)

    def _order(self, value: Value, need: AsView | AsDense | None = None) -> tuple[int, ...]:
        if isinstance(need, AsDense):
            return need.order
        order = channels_last(value.rank) if value in self._channels_last else range(value.rank)
        return tuple(sorted(order, key=lambda axis: need is not None and axis == need.unit_axis))

    def _own_destination(self, value: Value) -> Destination | None:
        """Find the output in which a value can be stored without harm to its readers."""
        destination = self._destinations.get(value)
        if not destination or destination.extends or value not in self._channels_last:
            return destination
        is_scattered = self.generic.transposes and isinstance(value.op, Windowed) and has_many_channels(value.shape)
        return None if is_scattered or any(self._users[value]) else destination

    def _enclosing_concat(self, value: Value) -> Node | None:
        """Find a concat to store a value in. With no symbol bound in between, its sizes are known and checked."""
        assert value.node
        for user in filter(None, self._users[value]):
            if isinstance(user.op, Concat) and self._bindings_before[user] == self._bindings_before[value.node]:
                return user
        return None

    def _open(self, destination: Destination) -> Tensor:
        if not self._is_outermost or self._unreserved.pop(destination, None) is not None:
            self.block.append(Allocate(destination.buffer, destination.value.shape, keeps=destination.extends))
        return Tensor.dense(destination.buffer, destination.value.shape)


def converted(expr: Expr, dtype: DType) -> Expr:
    return expr if expr.dtype == dtype else Apply(Cast(dtype), dtype, (expr,))


def _satisfies(tensor: Tensor, need: AsView | AsDense) -> bool:
    if not tensor.is_view or tensor.dtype != need.dtype:
        return False
    if isinstance(need, AsView):
        return need.unit_axis is None or 1 in (tensor.strides[need.unit_axis], tensor.shape[need.unit_axis])
    wanted = dense_strides(tensor.shape, need.order)
    return all(size == 1 or a == b for size, a, b in zip(tensor.shape, tensor.strides, wanted))
