"""Calling an executable's native code, and serving it when it returns for something that only Python can do."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from planish.errors import InputError, PlanishError
from planish.ir import dims, records
from planish.ir.dims import Polynomial, Symbol
from planish.ir.types import Array
from planish.runtime import system
from planish.runtime.executable import Executable
from planish.runtime.feeds import bind_sizes
from planish.runtime.frame import Status, Word
from planish.runtime.linker import link
from planish.runtime.pool import Pool

_REMEMBERED_SHAPES = 256
# Slots start this much further into their pages, one after another, or they would all fight over the same cache sets.
_STAGGER = 17 * system.CACHE_LINE


@dataclass
class _Sizes:
    """What follows from the shapes of a feed."""

    words: list[tuple[int, int]]
    # Learnt in the first run, for each output whose shape does not depend on data. Later runs need not stop for it.
    output_shapes: dict[int, tuple[int, ...]] = field(default_factory=dict)


class _Context:
    """A frame and its memory. Each run has one to itself."""

    def __init__(self, size: int) -> None:
        self.frame = (ctypes.c_int64 * size)()
        self.address = ctypes.addressof(self.frame)
        self.memory: dict[int, Array] = {}  # by address, since loops exchange the memory of slots


class Driver:
    def __init__(self, executable: Executable, weights: Sequence[Array], pool: Pool, threads: int) -> None:
        self.inputs, self.outputs, self.layout = executable.inputs, executable.outputs, executable.layout
        self.checks, self.faults = executable.checks, executable.faults
        self.weights, self.pool, self.threads = weights, pool, threads
        self._library = link(executable.code, "run")
        self._entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(self._library["run"])
        self._input_words = [self.layout.address(slot) for slot in range(len(self.inputs))]
        self._output_words = [self.layout.address(len(self.inputs) + i) for i in range(len(self.outputs))]
        self._given = records.symbols_in(self.inputs)
        self._sizes: dict[tuple[tuple[int, ...], ...], _Sizes] = {}
        self._idle: list[_Context] = []

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        shapes = tuple([array.shape for array in arrays])
        sizes = self._sizes.get(shapes) or self._bind(shapes)
        if self.pool.threads < self.threads:
            self.pool.grow(self.threads)
        try:
            context = self._idle.pop()
        except IndexError:
            context = self._new_context()
        try:
            frame = context.frame
            frame[Word.RESUME] = frame[Word.FAULT] = 0
            for word, size in sizes.words:
                frame[word] = size
            for word, array in zip(self._input_words, arrays):
                frame[word] = system.address_of(array)
            outputs: dict[int, Array] = {}
            for number, word in enumerate(self._output_words):
                frame[word + 1] = -1
                if (shape := sizes.output_shapes.get(number)) is not None:
                    outputs[number] = self._new_output(context, number, shape)
            while status := self._entry(context.address):
                self._serve(Status(status), context, sizes, outputs, shapes)
            return [outputs[number] for number in range(len(outputs))]
        except MemoryError:
            raise PlanishError(
                f"there is not enough memory for a run on inputs of the shapes {', '.join(map(str, shapes))}: "
                f"one buffer needs {context.frame[Word.AMOUNT]:,} bytes or more."
            ) from None
        finally:
            self._idle.append(context)

    def _bind(self, shapes: tuple[tuple[int, ...], ...]) -> _Sizes:
        sizes = _Sizes([(self.layout.symbol(s), size) for s, size in bind_sizes(self.inputs, shapes).items()])
        if len(self._sizes) >= _REMEMBERED_SHAPES:
            self._sizes.clear()
        self._sizes[shapes] = sizes
        return sizes

    def _new_context(self) -> _Context:
        context = _Context(self.layout.size)
        frame = context.frame
        frame[Word.LAUNCH], frame[Word.POOL], frame[Word.THREADS] = self.pool.launch, self.pool.address, self.threads
        for slot, weight in enumerate(self.weights, len(self.inputs) + len(self.outputs)):
            frame[self.layout.address(slot)] = system.address_of(weight)
        return context

    def _new_output(self, context: _Context, number: int, shape: tuple[int, ...]) -> Array:
        try:
            array = np.empty(shape, self.outputs[number][1].dtype)
        except ValueError:  # too large for NumPy to count
            raise MemoryError from None
        word = self._output_words[number]
        context.frame[word], context.frame[word + 1] = system.address_of(array), array.nbytes
        return array

    def _serve(
        self,
        status: Status,
        context: _Context,
        sizes: _Sizes,
        outputs: dict[int, Array],
        shapes: Sequence[tuple[int, ...]],
    ) -> None:
        frame = context.frame
        subject, amount = frame[Word.SUBJECT], frame[Word.AMOUNT]
        match status:
            case Status.NEEDS_MEMORY if (number := subject - len(self.inputs)) < len(self.outputs):
                declared, known = self.outputs[number][1].shape, self._symbols(context)
                shape = tuple(dims.evaluate(size, known) for size in declared)
                outputs[number] = self._new_output(context, number, shape)
                if dims.symbols(*declared) <= self._given:
                    sizes.output_shapes[number] = shape
            case Status.NEEDS_MEMORY:
                self._grow(context, self.layout.address(subject), amount, 1, subject % 64 * _STAGGER)
            case Status.NEEDS_SCRATCH:
                self._grow(context, Word.SCRATCH, amount, self.threads, 0)
            case Status.FAILED_CHECK | Status.BAD_INDEX:
                raise self._failure(status, context, shapes)

    def _grow(self, context: _Context, word: int, needed: int, copies: int, stagger: int) -> None:
        """`word` holds an address, and the next word its capacity. What was there is lost."""
        frame = context.frame
        # Sizes that creep up, as in a decoder, should not cost an allocation each.
        capacity = max(needed, frame[word + 1] * 5 // 4)
        capacity += -capacity % (2 * system.CACHE_LINE)
        frame[word + 1] = 0
        context.memory.pop(frame[word], None)
        frame[word] = 0
        memory = system.allocate(capacity * copies + stagger)[stagger:]
        context.memory[system.address_of(memory)] = memory
        frame[word], frame[word + 1] = system.address_of(memory), capacity

    def _symbols(self, context: _Context) -> dict[Symbol, int]:
        return {symbol: context.frame[self.layout.symbol(symbol)] for symbol in self.layout.symbols}

    def _failure(self, status: Status, context: _Context, shapes: Sequence[tuple[int, ...]]) -> InputError:
        frame, known = context.frame, self._symbols(context)
        if status == Status.BAD_INDEX:
            fault = self.faults[frame[Word.FAULT] - 1]
            origin = f", from input {' or '.join(map(repr, fault.inputs))}," if fault.inputs else ""
            size = dims.evaluate(fault.size, known)
            return InputError(
                f"index {frame[Word.AMOUNT]}{origin} is outside an axis of size {size}{_at(fault.sources)}."
            )
        check = self.checks[frame[Word.SUBJECT]]
        details = records.replace(check.details, Polynomial, lambda dim: dims.evaluate(dim, known))
        blamed = [
            f"input {name!r} has shape {shape}"
            for (name, wanted), shape in zip(self.inputs, shapes)
            if dims.symbols(*wanted.shape) & dims.symbols(check.condition)
        ]
        blamed += [f"input {name!r} holds values" for name in check.inputs]
        cause = f"{' and '.join(blamed)}, which the model cannot take: " if blamed else ""
        return InputError(f"{cause}{check.message.format(*details)}{_at(check.sources)}.")


def _at(sources: Sequence[str]) -> str:
    return f" (at node {sources[0]!r})" if sources else ""
