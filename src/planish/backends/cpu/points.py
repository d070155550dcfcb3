"""Evaluating tensor expressions at a place in a kernel's loops, a vector at a time."""

from collections.abc import Iterator, Sequence

from planish.backends.cpu.elementwise import emit_elementwise
from planish.backends.cpu.language import Int, Kernel, Lanes, Pointer, Val, dot, larger, select, smaller
from planish.backends.cpu.language.kernels import Scalar
from planish.backends.cpu.language.special import can_permute, permuted
from planish.backends.cpu.language.values import from_bits
from planish.ir import dims, records
from planish.ir.dims import Dim
from planish.ir.tensors import Accumulator, Apply, Expr, Literal, Load, Lookup, Position, Store, Tensor
from planish.ir.types import I32, I64, U64


class Point:
    """An index for every axis but one, and the lanes along that one. What is the same in all lanes stays a scalar."""

    def __init__(self, k: Kernel, others: Sequence[Int], lanes: Lanes, axis: int | None = None) -> None:
        self.k, self.lanes, self.axis = k, lanes, len(others) if axis is None else axis
        self.index = [*others[: self.axis], lanes.start, *others[self.axis :]]
        self._known: dict[int, Val] = {}
        self._core: Val | None = None
        self._starts: dict[Position, Int] = {}
        self.staged: dict[Load, Val] = {}  # what the kernel has fetched for these loads in a way of its own

    def read(self, tensor: Tensor) -> Val:
        return self._evaluate(tensor.expr).spread(self.lanes.width)

    def write(self, result: Tensor, core: Val | None = None) -> None:
        """Run a kernel's epilogue on what it has computed here, and store that."""
        assert isinstance(result.expr, Store)
        self._core = core
        value, target = self._evaluate(result.expr.value), result.expr.target
        start, stride, scattered = self._locate(target.position)
        memory = self.k.memory(target.buffer) + start
        if scattered is None and (stride == 1 or self.lanes.width == 1):
            memory[self._from_zero] = value
        elif scattered is None:
            memory.store_strided(self.k.dim(stride), value, self.lanes)
        else:
            memory.scatter(self._offsets(stride, scattered), value, self.lanes)

    def either_neighbours(self, position: Position) -> Iterator[bool]:
        """Branch on whether lookups happen to put the lanes side by side. If so, that memory is accessed as a whole."""
        start, stride, scattered = self._locate(position)
        offsets = self._offsets(stride, scattered)
        gaps = self.lanes.where(offsets - self.lanes.steps(self.k.body) - offsets.lane(0), 0)
        self._starts[position] = start + offsets.lane(0)
        yield from self.k.either(~gaps.differs(0).any())

    @property
    def _from_zero(self) -> Lanes:
        return Lanes(0, self.lanes.width, self.lanes.count)

    def _evaluate(self, expr: Expr) -> Val:
        if id(expr) not in self._known:
            self._known[id(expr)] = self._emit(expr)
        return self._known[id(expr)]

    def _emit(self, expr: Expr | Scalar) -> Val:
        match expr:
            case Literal(dtype, bits):
                return from_bits(self.k.body, bits, dtype)
            case Scalar():
                return self.k.scalar(expr)
            case Apply(op, dtype, operands):
                return emit_elementwise(op, dtype, *map(self._evaluate, operands))
            case Load() if self.staged and expr in self.staged:
                return self.staged[expr]
            case Load():
                return self._load(expr)
            case Position():
                start, stride, scattered = self._locate(expr)
                return (
                    self.k.value(start)
                    if stride == 0 and scattered is None
                    else start + self._offsets(stride, scattered)
                )
            case Accumulator() if self._core is not None:
                return self._core
        raise AssertionError(f"cannot evaluate {expr}")

    def _load(self, load: Load) -> Val:
        start, stride, scattered = self._locate(load.position)
        memory = self.k.memory(load.buffer) + start
        if scattered is not None:
            return self._gather(memory, self._offsets(stride, scattered), load.position)
        if stride == 0 or self.lanes.width == 1:
            return memory[0]
        if stride == 1:
            return memory[self._from_zero]
        step = self.k.dim(stride)
        low, high = dims.bounds(stride)
        if not isinstance(step, Val) or low < -1 or high > 1:
            return memory.strided(step, self.lanes)
        # A size that may be broadcast: its stride turns out to be 0 or 1, and the branch is always guessed right.
        result = self.k.variable(memory[0], width=self.lanes.width)
        with self.k.when(step.differs(0)):
            for forwards in self.k.either(step.equals(1)):
                result.value = memory[self._from_zero] if forwards else memory.strided(-1, self.lanes)
        return result.value

    def _gather(self, memory: Pointer, offsets: Val, position: Position) -> Val:
        """A resize picks many neighbours along one axis, and these are then shuffled out of one vector."""
        moving = [(x.stride, x.fault) for x in position.lookups if self._evaluate(x.index).width > 1]
        if moving != [(1, None)] or not can_permute(memory, offsets):
            return memory.gather(offsets)
        first, width = offsets.lane(0), offsets.width
        span = (offsets.lane(width - 1) - first).to(U64)
        result = self.k.variable(0, memory.dtype, width)
        for is_near in self.k.either((span < width) & ~((offsets - first).to(U64) > span).any()):
            near = Lanes(first, width, span.to(I64) + 1)
            result.value = permuted(memory[near], (offsets - first).to(I32)) if is_near else memory.gather(offsets)
        return result.value

    def _locate(self, position: Position) -> tuple[Int, Dim, Val | None]:
        """Where the first lane is, the stride from lane to lane, and what lookups add to each lane."""
        if self._starts and position in self._starts:
            return self._starts[position], 1, None
        start = dot(self.index, self.k.dims(position.strides)) + self.k.dim(position.offset)
        scattered = None
        for lookup in position.lookups:
            offset = self._valid_index(lookup) * self.k.dim(lookup.stride)
            if offset.width == 1:
                start = start + offset
            else:
                scattered = offset if scattered is None else scattered + offset
        return start, position.strides[self.axis], scattered

    def _offsets(self, stride: Dim, scattered: Val | None) -> Val:
        evenly = self.lanes.steps(self.k.body) * self.k.dim(stride)
        return evenly if scattered is None else evenly + scattered

    def _valid_index(self, lookup: Lookup) -> Val:
        index, size = self._evaluate(lookup.index).to(I64), self.k.dim(lookup.size)
        if lookup.fault is None:
            return smaller(larger(index, 0), size - 1)
        outside = (index < (-size if lookup.fault.wraps else 0)) | (index >= size)
        offending = select(outside, index, 0)
        if index.width > 1:
            offending = self.lanes.where(offending, 0)
        with self.k.when(offending.differs(0).any()):
            self.k.report(lookup.fault, offending.fold(lambda a, b: select(a.differs(0), a, b)))
        valid: Val = select(outside, 0, select(index < 0, index + size, index) if lookup.fault.wraps else index)
        return valid


def prefetch(k: Kernel, tensor: Tensor, index: Sequence[Int], near: bool = False) -> None:
    """Of the memory that an expression streams through along its last two axes. The index need not be valid."""
    for load in dict.fromkeys(records.find(tensor.expr, Load)):
        *_, row_stride, column_stride = strides = load.position.strides
        if column_stride == 1 and row_stride != 0 and not load.position.lookups:
            (k.start_of(Tensor(tensor.shape, load)) + dot(index, k.dims(strides))).prefetch(near)


def cycles(tensor: Tensor) -> int:
    """Roughly what one vector of an expression costs. It only decides how finely work is shared out."""
    return 2 + 2 * len(tensor.positions) + sum(1 for _ in records.find(tensor.expr, Apply)) * 2
