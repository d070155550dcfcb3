"""Calling an executable's native code, and serving it when it returns for something that only Python can do."""

import copy
import ctypes
import itertools
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from planish import system
from planish.backends.cpu.runtime.context import Context
from planish.backends.cpu.runtime.frame import Status, Word
from planish.backends.cpu.runtime.host_calls import call_host, native_dtype
from planish.backends.cpu.runtime.interruption import Cancellation, call_aside, handles_signals
from planish.backends.cpu.runtime.linker import link
from planish.backends.cpu.runtime.pool import Pool
from planish.backends.cpu.runtime.roofline import Roofline
from planish.errors import PlanishError
from planish.interface.feeds import as_array, bind_sizes
from planish.ir import dims, records
from planish.ir.dims import Symbol
from planish.ir.types import I64, STRING, Array
from planish.runtime import idle
from planish.runtime.executable import Executable
from planish.runtime.refusals import Refusals
from planish.runtime.runner import StepTimes
from planish.runtime.seeds import fresh_seed
from planish.runtime.strings import StringTable

_REMEMBERED_SHAPES = 256
_NEVER = 2**63 - 1

Shapes = tuple[tuple[int, ...], ...]


@dataclass
class _Sizes:
    """What follows from the shapes of a feed."""

    shapes: Shapes
    words: list[tuple[int, int]]
    # Learnt in the first run, for each output whose shape does not depend on data. Later runs need not stop for it.
    output_shapes: dict[int, tuple[int, ...]] = field(default_factory=dict)


@dataclass
class _Stopwatch:
    table: Array  # nanoseconds and calls, by step
    sizes: dict[Symbol, int] = field(default_factory=dict)


class Driver:
    """The runner for the CPU."""

    accept = staticmethod(as_array)

    def __init__(
        self, executable: Executable, weights: Sequence[Array], pool: Pool, threads: int, limits: Callable[[], Roofline]
    ) -> None:
        # The executable itself is not kept: its weights may be a mapping of the model's file.
        self.inputs, self.outputs, self.layout = executable.inputs, executable.outputs, executable.layout
        self.checks, self.faults, self.host_calls = executable.checks, executable.faults, executable.host_calls
        self.weights, self.pool, self.threads, self._limits = weights, pool, threads, limits
        self._library = link(executable.code)
        self._entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(self._library["run"])
        self._input_words = [self.layout.address(slot) for slot in range(len(self.inputs))]
        self._output_words = [self.layout.address(len(self.inputs) + i) for i in range(len(self.outputs))]
        self._output_dtypes = [native_dtype(type.dtype) for _, type in self.outputs]
        self._refusals = Refusals(executable)
        self._given = records.symbols_in(self.inputs)
        self._has_strings = any(type.dtype == STRING for _, type in self.inputs + self.outputs)
        self._weight_bytes = sum(weight.nbytes for weight in weights)
        self._step_count = len(executable.steps)
        self._host_steps = [number for number, step in enumerate(executable.steps) if step.where == "host"]
        self._runs = itertools.count() if executable.draws else None
        self.seed: Callable[[], int] = fresh_seed
        self._sizes: dict[Shapes, _Sizes] = {}
        self._idle = idle.Idle[Context](on_host=True)

    def run(
        self, arrays: list[Array], watch: _Stopwatch | None = None, cancellation: Cancellation | None = None
    ) -> list[Array]:
        try:
            if not self._has_strings:
                return self._run(arrays, StringTable() if self.host_calls else None, watch, cancellation)
            strings = StringTable()
            outputs = self._run([strings.encode(array) for array in arrays], strings, watch, cancellation)
            return [strings.decode(y) if type.dtype == STRING else y for y, (_, type) in zip(outputs, self.outputs)]
        except MemoryError as error:
            shapes, cause = ", ".join(str(array.shape) for array in arrays), f": {error}" if str(error) else ""
            raise PlanishError(
                f"there is not enough memory for a run on inputs of the shapes {shapes}{cause}."
            ) from None

    def use_threads(self, threads: int) -> None:
        """Only while nothing runs."""
        self.threads = threads
        self._idle.clear()

    def time_steps(self, arrays: list[Array], cold: bool = False) -> StepTimes:
        watch = _Stopwatch(np.zeros((self._step_count, 2), I64))
        for weight in self.weights if cold else ():
            self._limits().evict(weight)
        self.run(arrays, watch)
        return StepTimes((watch.table[:, 0] / 1e9).tolist(), watch.table[:, 1].tolist(), watch.sizes)

    def least_seconds(self, operations: int, weight_bytes: int, other_bytes: int) -> float:
        """Weights come from as far away as all of them together do; the rest was written just before."""
        limits, cores = self._limits(), self._cores
        return max(
            operations / limits.operations_per_second(cores),
            weight_bytes / limits.bytes_per_second(cores, self._weight_bytes),
            other_bytes / limits.bytes_per_second(cores, other_bytes),
        )

    @cached_property
    def _cores(self) -> int:
        return min(self.threads, system.usable_cores())

    def _run(
        self,
        arrays: list[Array],
        strings: StringTable | None,
        watch: _Stopwatch | None,
        cancellation: Cancellation | None,
    ) -> list[Array]:
        shapes = tuple([array.shape for array in arrays])
        sizes = self._sizes.get(shapes) or self._bind(shapes)
        if self.pool.asked_for < self.threads:
            self.pool.grow(self.threads)
        try:
            context = self._idle.contexts.pop()
        except IndexError:
            context = self._new_context()
        frame = context.frame
        outputs: dict[int, Array] = {}
        try:
            frame[Word.RESUME] = 0
            if watch:
                frame[Word.LAUNCH], frame[Word.TIMES] = self.pool.timed_launch, system.address_of(watch.table)
            if cancellation:
                frame[Word.CANCELLATION] = ctypes.addressof(cancellation.flag)
            if self._runs:
                frame[Word.FRESH_DRAW] = self.seed()
                frame[Word.REPEATABLE_DRAW] = next(self._runs) % 2**28 << 32
            for word, size in sizes.words:
                frame[word] = size
            for word, array in zip(self._input_words, arrays):
                frame[word] = system.address_of(array)
            for number, word in enumerate(self._output_words):
                frame[word + 1] = -1
                if (shape := sizes.output_shapes.get(number)) is not None:
                    try:
                        outputs[number] = self._new_output(context, number, shape)
                    except MemoryError:  # the code will ask for it, and then more is tried
                        continue
            while status := self._entry(context.address):
                if status == Status.LONG_CHUNKS and handles_signals():
                    status = self._enter_aside(context, (arrays, outputs.copy(), watch, cancellation))
                if not status:
                    break
                if cancellation and cancellation.flag:
                    raise PlanishError("the run was cancelled.")
                start = time.perf_counter_ns()
                self._serve(Status(status), context, sizes, arrays, outputs, strings)
                if watch and status == Status.HOST_STEP:
                    watch.table[self._host_steps[frame[Word.SUBJECT]]] += time.perf_counter_ns() - start, 1
            return [outputs[number] for number in range(len(outputs))]
        except MemoryError:
            context.free()
            outputs.clear()
            raise
        finally:
            if cancellation:
                frame[Word.CANCELLATION] = 0
            if watch:
                frame[Word.LAUNCH], watch.sizes = self.pool.launch, context.symbols()
            if context.is_reusable:
                self._idle.put(context)

    def _enter_aside(self, context: Context, memory: object) -> int:
        """If a signal ends the run meanwhile, the code goes on to its next breather, and takes the context along."""
        was_reusable, context.is_reusable, context.frame[Word.MAY_BLOCK] = context.is_reusable, False, 1
        status = call_aside(partial(self._entry, context.address), (self, copy.copy(context), memory))
        context.is_reusable, context.frame[Word.MAY_BLOCK] = was_reusable, 0
        return status

    def _bind(self, shapes: Shapes) -> _Sizes:
        sizes = _Sizes(shapes, [(self.layout.symbol(s), size) for s, size in bind_sizes(self.inputs, shapes).items()])
        if len(self._sizes) >= _REMEMBERED_SHAPES:
            self._sizes.clear()
        self._sizes[shapes] = sizes
        return sizes

    def _new_context(self) -> Context:
        context = Context(self.layout, min(self.threads, self.pool.threads))
        frame = context.frame
        frame[Word.LAUNCH], frame[Word.POOL] = self.pool.launch, self.pool.address
        for slot, weight in enumerate(self.weights, len(self.inputs) + len(self.outputs)):
            frame[self.layout.address(slot)] = system.address_of(weight)
        return context

    def _new_output(self, context: Context, number: int, shape: tuple[int, ...]) -> Array:
        dtype = self._output_dtypes[number]
        try:
            array = np.empty(shape, dtype)
        except (MemoryError, ValueError):  # the latter if it is too large for NumPy to count
            raise system.OutOfMemory(math.prod(shape) * dtype.itemsize) from None
        word = self._output_words[number]
        context.frame[word], context.frame[word + 1] = system.address_of(array), array.nbytes
        return array

    def _serve(
        self,
        status: Status,
        context: Context,
        sizes: _Sizes,
        inputs: list[Array],
        outputs: dict[int, Array],
        strings: StringTable | None,
    ) -> None:
        subject, amount = context.frame[Word.SUBJECT], context.frame[Word.AMOUNT]
        match status:
            case Status.NEEDS_MEMORY | Status.NEEDS_MORE_MEMORY | Status.NEEDS_SCRATCH:
                with suppress(MemoryError):
                    return self._provide(status, context, sizes, outputs)
                idle.free_all()
                try:
                    self._provide(status, context, sizes, outputs)
                except MemoryError:
                    has_scratch = status == Status.NEEDS_SCRATCH or context.frame[Word.SCRATCH]
                    if not has_scratch or context.frame[Word.THREADS] == 1:
                        raise
                    context.halve_threads()  # and the code asks again
            case Status.BREATHER | Status.LONG_CHUNKS if not handles_signals():
                context.frame[Word.DEADLINE], context.frame[Word.MAY_BLOCK] = _NEVER, 1
            case Status.HOST_STEP:
                assert strings
                owners = [*inputs, *map(outputs.get, range(len(self.outputs))), *self.weights]
                call_host(self.host_calls[subject], context, strings, owners)
            case Status.FAILED_CHECK:
                raise self._refusals.failed_check(self.checks[subject], context.symbols(), sizes.shapes)
            case Status.BAD_INDEX:
                fault = self.faults[context.frame[Word.FAULT] - 1]
                raise self._refusals.bad_index(fault, amount, *context.evaluate((fault.size,)))

    def _provide(self, status: Status, context: Context, sizes: _Sizes, outputs: dict[int, Array]) -> None:
        slot, amount = context.frame[Word.SUBJECT], context.frame[Word.AMOUNT]
        if status == Status.NEEDS_SCRATCH:
            context.reserve_scratch(amount)
        elif status == Status.NEEDS_MEMORY and (number := slot - len(self.inputs)) < len(self.outputs):
            declared = self.outputs[number][1].shape
            outputs[number] = self._new_output(context, number, context.evaluate(declared))
            if dims.symbols(*declared) <= self._given:
                sizes.output_shapes[number] = outputs[number].shape
        else:
            context.reserve(slot, amount, keep=status == Status.NEEDS_MORE_MEMORY)
