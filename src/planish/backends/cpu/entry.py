"""A program's entry point: the whole run, size arithmetic included, as one native function.

It keeps nothing but the frame from one instruction to the next. So it can return to ask for memory, and be called
again to carry on where it stopped.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from planish.backends.cpu.kernels.registry import Generator
from planish.backends.cpu.language import Function, Int, Kernel, Library, Pointer, Val, larger, select, smaller, times
from planish.backends.cpu.language.kernels import Scalar, emit_dim
from planish.backends.cpu.pool import is_due
from planish.backends.cpu.runtime.frame import FrameLayout, Status, Word
from planish.backends.cpu.systems import system_calls
from planish.ir import dims, records
from planish.ir.dims import Atom, Dim, Shape
from planish.ir.program import (
    Allocate,
    Block,
    Branch,
    CallHost,
    Instruction,
    Launch,
    NextSeed,
    ReadSizes,
    Repeat,
    Require,
    SetSizes,
    Swap,
)
from planish.ir.schedule import Lowered
from planish.ir.tensors import Buffer, IndexFault, Literal, Load, Tensor
from planish.ir.types import BOOL, F64, FLOATS, I64, INTEGERS, DType
from planish.ops.views import fixed

# A run returns to Python so often, so that Ctrl-C can end it. Each time, its threads wait for the last of their chunks.
_NANOSECONDS_PER_YIELD = 100_000_000
# No buffer can be this large, and a few such numbers can still be added.
_SATURATED = 2**58


def _saturating_product(factors: Sequence[Int]) -> Int:
    """Multiply sizes, which may come from data, so that an overflow does not look small to a check or an allocation."""
    known, varying = math.prod(x for x in factors if isinstance(x, int)), [x for x in factors if isinstance(x, Val)]
    known = min(max(known, -_SATURATED), _SATURATED)
    exact = times([known, *varying])
    if not varying or (len(varying) == 1 and abs(known) == 1):
        return exact
    estimate = varying[0].to(F64) * known * times([x.to(F64) for x in varying[1:]])
    product: Int = select(abs(estimate) < _SATURATED, exact, select(estimate < 0, -_SATURATED, _SATURATED))
    return product


def _may_be_learnt(literal: Literal) -> bool:
    """Whether a number may be a weight. In a kernel's text it would reach the cache, and fit only one model."""
    if literal.dtype not in (*FLOATS, *INTEGERS):
        return False
    value = float(np.frombuffer(literal.bits, literal.dtype)[0])
    return math.isfinite(value) and not (math.frexp(value)[0] * 16).is_integer()


def evaluated(sizes: Sequence[Dim], frame: Pointer, layout: FrameLayout) -> list[Int]:
    """Compute dimensions from a frame's symbols."""
    known: dict[Dim | Atom, Int] = {}
    return [emit_dim(size, lambda s: frame[layout.symbol(s)], known, _saturating_product) for size in sizes]


def _emit_describe(library: Library, layout: FrameLayout) -> None:
    """describe(frame) sets the outputs' sizes. Those are right whose symbols have been bound."""
    f = Function(library, "describe", 1, exported=True, effort="none")
    frame = Pointer.at(f.parameters[0], I64)
    for size, value in zip(layout.output_sizes, evaluated(layout.output_sizes, frame, layout)):
        frame[layout.output_size(size)] = value
    f.finish()


class Entry(Function):
    """The function `run`, which takes a frame and gives a `Status`."""

    def __init__(self, library: Library, lowered: Lowered) -> None:
        super().__init__(library, "run", 1, exported=True, effort="none")
        self.program, self.work = lowered.program, lowered.work
        output_sizes = tuple(dict.fromkeys(size for shape in lowered.output_shapes for size in shape))
        self.layout = FrameLayout(self.program.symbols, self.program.slots, output_sizes)
        self.check_numbers = {check: number for number, check in enumerate(self.program.checks)}
        self.faults: list[IndexFault] = []
        with self.body.in_prologue():
            self.frame = Pointer.at(self.parameters[0], I64)
        self.stand_ins: dict[tuple[int, DType], Buffer] = {}
        frame = self.frame
        with self.when(frame[Word.RESUME].equals(0)):
            frame[Word.FAULT] = frame[Word.DEADLINE] = frame[Word.MAY_BLOCK] = frame[Word.TICKETS_LEFT] = 0
        now = system_calls(self).now(coarse=True)
        frame[Word.DEADLINE] = larger(frame[Word.DEADLINE], now + _NANOSECONDS_PER_YIELD)
        with self.resumable(frame[Word.RESUME]) as self.marks:
            self.emit_block(self.program.body)
            self.finish(Status.DONE)
        _emit_describe(library, self.layout)

    def dim(self, dim: Dim) -> Int:
        return self.saturated((dim,))

    def saturated(self, factors: Shape) -> Int:
        """Multiply dimensions, by a function that every use of the same product shares."""

        def generate() -> Function:
            f = Function(self.library, "size", 1, effort="none")
            f.finish(_saturating_product(evaluated(factors, Pointer.at(f.parameters[0], I64), self.layout)))
            return f

        if not dims.symbols(*factors):
            return _saturating_product(fixed(factors))
        return self.call(self.library.shared(factors, generate), self.parameters[0])

    def margin(self, condition: Dim) -> Val:
        """Evaluate a condition. It also fails if a product saturates on the way, since two of those look equal."""

        def generate() -> Function:
            f = Function(self.library, "check", 1, effort="none")
            frame, overflows = Pointer.at(f.parameters[0], I64), f.variable(False, BOOL)

            def product(factors: Sequence[Int]) -> Int:
                result = _saturating_product(factors)
                known, *varying = factors
                # A size by itself is no product, and a saturated constant is a model's way to say "no limit".
                if isinstance(known, int) and abs(known) < _SATURATED and len(varying) + (abs(known) > 1) > 1:
                    overflows.value = overflows.value | abs(f.value(result)).equals(_SATURATED)
                return result

            margin = emit_dim(condition, lambda s: frame[self.layout.symbol(s)], {}, product)
            f.finish(select(overflows.value, -1, margin))
            return f

        return self.call(self.library.shared(condition, generate), self.parameters[0])

    def start_of(self, load: Load) -> Pointer:
        address = self.frame[self.layout.address(load.buffer.slot)]
        return Pointer.at(address, load.dtype) + self.dim(load.position.offset)

    def stop(self, status: Int, subject: Int = 0, resume: int = 0) -> None:
        self.frame[Word.SUBJECT], self.frame[Word.RESUME] = subject, resume
        self.finish(status)

    def emit_block(self, block: Block) -> None:
        for instruction in block:
            self.emit_instruction(instruction)

    def emit_instruction(self, instruction: Instruction) -> None:
        frame, layout = self.frame, self.layout
        match instruction:
            case Launch(step):
                self.emit_launch(step)
            case Allocate(buffer, shape, keeps):
                here, slot = self.marks.place(), buffer.slot
                size = self.saturated((buffer.dtype.itemsize, *shape))
                # An output has new memory in each run.
                is_output = slot < self.program.ports
                with self.when(frame[layout.capacity(slot) if is_output else layout.used(slot)] < size):
                    with self.when(frame[layout.capacity(slot)] < size):
                        frame[Word.AMOUNT] = size
                        self.stop(Status.NEEDS_MORE_MEMORY if keeps else Status.NEEDS_MEMORY, slot, here)
                    if not is_output:
                        frame[layout.used(slot)] = size
            case Require(condition):
                with self.when(self.margin(condition) < 0):
                    self.stop(Status.FAILED_CHECK, self.check_numbers[instruction])
            case ReadSizes(symbols, view):
                for i, symbol in enumerate(symbols):
                    size = self.start_of(view.load)[i * self.dim(view.strides[0])]
                    frame[layout.symbol(symbol)] = smaller(larger(size, symbol.low), symbol.high)
            case SetSizes(symbols, sizes):
                for symbol, value in zip(symbols, [self.dim(size) for size in sizes]):
                    frame[layout.symbol(symbol)] = value
            case NextSeed(symbol, repeatable):
                word = Word.REPEATABLE_SEED if repeatable else Word.FRESH_SEED
                frame[word] = frame[layout.symbol(symbol)] = frame[word] + 1
            case CallHost(step):
                self.stop(Status.HOST_STEP, step, resume=self.marks.next)
                self.marks.place()
            case Swap(first, second):
                for word_of in (layout.address, layout.capacity, layout.used):
                    a, b = word_of(first.slot), word_of(second.slot)
                    frame[a], frame[b] = frame[b], frame[a]
            case Branch(condition, then, otherwise):
                for holds in self.either(self.start_of(condition.load)[0]):
                    self.emit_block(then if holds else otherwise)
            case Repeat(condition, body):
                with self.repeat() as go_on_while:
                    here = self.marks.place()
                    go_on_while(self.start_of(condition.load)[0])
                    self.emit_block(body)
                    with self.when(is_due(self, frame)):
                        self.stop(Status.YIELD, resume=here)

    def emit_launch(self, step: int) -> None:
        """Call a step's kernel. Slots, fixed offsets and scalars go in a table, so that equal layers share one."""
        here, work = self.marks.place(), self.work[step]
        arguments: dict[tuple[Buffer, int], Buffer] = {}
        scalars: dict[bytes, int] = {}

        def as_argument(load: Load) -> Load:
            offset = load.position.offset
            fixed_part = dict(dims.terms(offset)).get((), 0)
            stand_in = self.stand_ins.setdefault((len(arguments), load.dtype), Buffer(load.dtype))
            stand_in = arguments.setdefault((load.buffer, fixed_part), stand_in)
            return Load(stand_in, replace(load.position, offset=offset - fixed_part))

        def as_scalar(literal: Literal) -> Literal | Scalar:
            return (
                Scalar(literal.dtype, scalars.setdefault(literal.bits, len(scalars)))
                if _may_be_learnt(literal)
                else literal
            )

        results, operands = records.replace(
            records.replace((work.results, work.operands), Load, as_argument), Literal, as_scalar
        )
        words = [word for buffer, offset in arguments for word in (self.layout.address(buffer.slot), offset)]
        table = self.table([*words, *(int.from_bytes(bits, "little", signed=True) for bits in scalars)])
        generator = work.kernel
        assert isinstance(generator, Generator)
        targets = {result.load.buffer for result in work.results}
        written = tuple(stand_in for (buffer, _), stand_in in arguments.items() if buffer in targets)
        kernel = self.library.shared(
            (generator, results, operands, written),
            lambda: self.generate(generator, list(arguments.values()), written, results, operands),
        )
        answer = self.call(self.frame[Word.LAUNCH], self.parameters[0], self.address_of(kernel), table, step)
        with self.when(answer < 0):
            self.stop(-answer, resume=here)
        if any(records.find(work, IndexFault)):
            with self.when(self.frame[Word.FAULT].differs(0)):
                self.stop(Status.BAD_INDEX)

    def generate(
        self,
        generator: Generator,
        arguments: list[Buffer],
        written: Sequence[Buffer],
        results: Sequence[Tensor],
        operands: Sequence[Tensor],
    ) -> Kernel:
        k = Kernel(self.library, type(generator).__name__, arguments, written, self.layout.symbol, self.fault_number)
        # No kernel need think about having nothing to write.
        with k.when(k.value(k.dim(sum((dims.product(result.shape) for result in results), 0))).equals(0)):
            k.finish(0)
        generator.emit(k, *results, *operands)
        k.finish()
        return k

    def fault_number(self, fault: IndexFault) -> int:
        if fault not in self.faults:
            self.faults.append(fault)
        return self.faults.index(fault)
