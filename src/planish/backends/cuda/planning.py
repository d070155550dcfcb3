"""From a program to a plan: the kernels' text, and their launches in stretches between the places that must wait."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from planish.backends.cuda import plan
from planish.backends.cuda.kernels.registry import Generator
from planish.backends.cuda.plan import GpuLaunch, GpuLibraryCall, GpuSource, GpuView, Order, Orders, Spare
from planish.backends.cuda.writing import Kernel, stored_dtype
from planish.ir import dims
from planish.ir import program as instructions
from planish.ir.dims import Dim, Shape
from planish.ir.program import Allocate, Block, CallKernel, Instruction, Launch, Program, Require, work_of
from planish.ir.tensors import Buffer, IndexFault, Tensor
from planish.ir.types import I64, DType
from planish.runtime.executable import HostCall

T = TypeVar("T")


@dataclass
class _Stretch:
    checks: list[int] = field(default_factory=list)
    allocations: list[tuple[int, Dim]] = field(default_factory=list)
    words: dict[int, Dim] = field(default_factory=dict)
    extents: dict[Dim, None] = field(default_factory=dict)
    work: list[GpuLaunch | GpuLibraryCall] = field(default_factory=list)


class Planner:
    """The `Script` of every step."""

    def __init__(self, program: Program) -> None:
        self.faults = Buffer(I64)
        self.checks: dict[Require, int] = {}
        self.index_faults: dict[IndexFault, int] = {}
        self.host_calls: list[HostCall] = []
        self._slot_count = max(program.slots.values(), default=-1) + 1 + Spare.COUNT
        self._slots = {**program.slots, self.faults: self._slot_count + Spare.FAULTS}
        self._steps = {id(step): number for number, step in enumerate(work_of(program))}
        self._sources: dict[GpuSource, int] = {}
        self._sizes: dict[Dim, int] = {}
        self._stretch, self._step = _Stretch(), 0
        self._library: tuple[str, tuple[float, ...], tuple[GpuView, ...], Buffer] | None = None
        body = self._block(program.body)
        self.plan = plan.GpuPlan(tuple(self._sources), self._slot_count, self._slot_count + len(self._sizes), body)

    @contextmanager
    def kernel(
        self,
        name: str,
        programs: Dim,
        warps: int = 4,
        stages: int = 1,
        grid: Shape | None = None,
        callee: plan.GpuFunction | None = None,
    ) -> Iterator[Kernel]:
        k, library, self._library = Kernel(self, programs), self._library, None
        if library:
            k.pointer(library[3])
        yield k
        source = _number(self._sources, k.source(name, warps, stages, callee))
        stretches = not isinstance(programs, int)
        launch = GpuLaunch(self._step, source, grid or (programs,), stretches, tuple(k.integers))
        self._stretch.work.append(GpuLibraryCall(self._step, *library[:3], launch) if library else launch)

    def scratch(self, dtype: DType, size: Dim) -> Buffer:
        buffer = self._spare(dtype, Spare.SCRATCH)
        self._stretch.allocations.append((self.slot(buffer), size * dtype.itemsize))
        return buffer

    def library(self, routine: str, settings: Sequence[float], operands: Sequence[Tensor], dtype: DType) -> Buffer:
        buffer = self._spare(dtype, Spare.NULL)
        self._library = routine, tuple(settings), tuple(map(self._view, operands)), buffer
        return buffer

    def slot(self, buffer: Buffer) -> int:
        return self._slots[buffer]

    def word(self, size: Dim) -> int:
        word = self._slot_count + _number(self._sizes, size)
        self._stretch.words[word] = size
        return word

    def counts_to(self, *sizes: Dim) -> None:
        self._stretch.extents.update(dict.fromkeys(sizes))

    def fault_number(self, fault: IndexFault) -> int:
        return _number(self.index_faults, fault)

    def _spare(self, dtype: DType, slot: int) -> Buffer:
        buffer = Buffer(dtype)
        self._slots[buffer] = self._slot_count + slot
        return buffer

    def _view(self, x: Tensor) -> GpuView:
        return GpuView(self.slot(x.load.buffer), x.load.position.offset, x.dtype, x.shape, x.strides)

    def _block(self, block: Block) -> Orders:
        orders: list[Order] = []
        for instruction in block:
            match instruction:
                case Require():
                    self._stretch.checks.append(_number(self.checks, instruction))
                case Allocate(buffer, shape):
                    size = dims.product(shape) * stored_dtype(buffer.dtype).itemsize
                    self._stretch.allocations.append((self.slot(buffer), size))
                case Launch(kernel=generator) | CallKernel(kernel=generator):
                    assert isinstance(generator, Generator)
                    self._step = self._steps[id(instruction)]
                    results = (instruction.result,) if isinstance(instruction, Launch) else instruction.results
                    generator.emit(self, *results, *instruction.operands)
                case _:
                    orders += [*self._close(), self._order(instruction)]
        return (*orders, *self._close())

    def _close(self) -> Orders:
        s, self._stretch = self._stretch, _Stretch()
        allocations = tuple(dict.fromkeys(s.allocations))
        stretch = plan.GpuStretch((*s.checks,), allocations, (*s.words.items(),), (*s.extents,), (*s.work,))
        return (stretch,) if s != _Stretch() else ()

    def _order(self, instruction: Instruction) -> Order:
        match instruction:
            case instructions.ReadSizes(symbols, view):
                return plan.GpuRead(symbols, self._view(view))
            case instructions.SetSizes(symbols, sizes):
                return plan.GpuSet(symbols, sizes)
            case instructions.DrawNumber(symbol, repeatable):
                return plan.GpuDraw(symbol, repeatable)
            case instructions.Swap(first, second):
                return plan.GpuSwap(self.slot(first), self.slot(second))
            case instructions.Branch(condition, then, otherwise):
                return plan.GpuBranch(self._view(condition), self._block(then), self._block(otherwise))
            case instructions.Repeat(condition, body):
                return plan.GpuRepeat(self._view(condition), self._block(body))
            case instructions.CallHost():
                given = tuple((self.slot(x.load.buffer), x.load.position.offset, x.type) for x in instruction.operands)
                made = tuple((self.slot(y.load.buffer), y.type) for y in instruction.results)
                self.host_calls.append(HostCall(instruction.op, given, made, instruction.sources))
                return plan.GpuHostStep(self._steps[id(instruction)], len(self.host_calls) - 1)
        raise AssertionError(f"{instruction} belongs in a stretch")


def _number(numbers: dict[T, int], item: T) -> int:
    return numbers.setdefault(item, len(numbers))
