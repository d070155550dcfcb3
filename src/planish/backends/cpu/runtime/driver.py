"""Running an executable from Python: arrays, host steps, signals and profiles, around the native driver."""

import copy
import ctypes
import itertools
import math
import struct
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from planish import system
from planish.backends.cpu.runtime.code import CpuCode
from planish.backends.cpu.runtime.context import Context, HostMemory
from planish.backends.cpu.runtime.frame import NEVER, Status, Word
from planish.backends.cpu.runtime.image import load
from planish.backends.cpu.runtime.interruption import Cancellation, call_aside, handles_signals
from planish.backends.cpu.runtime.native import brief_function, input_table, shared_driver
from planish.backends.cpu.runtime.pool import ThreadPool
from planish.backends.cpu.runtime.roofline import Roofline
from planish.errors import PlanishError
from planish.interface.feeds import Misfit, as_array, misfit_error
from planish.ir import dims, records
from planish.ir.caching import cached_property
from planish.ir.dims import Shape, Symbol
from planish.ir.types import I64, STRING, Array
from planish.runtime import idle
from planish.runtime.executable import Executable
from planish.runtime.host_steps import call_host
from planish.runtime.run_errors import RunErrors, no_memory
from planish.runtime.runner import StepTimes
from planish.runtime.seeds import fresh_seed, repeatable_seed
from planish.runtime.strings import StringTable, native_dtype

# Enough for a server's batch sizes and lengths, and few enough that ever new ones cost little memory.
_REMEMBERED_SHAPES = 256

Shapes = tuple[tuple[int, ...], ...]


@dataclass
class _Binding:
    """The values of the symbols for the shapes of a feed, each with its word."""

    shapes: Shapes
    words: list[tuple[int, int]]
    # For each output, unless it depends on data. Only then must a run stop to ask for its memory.
    output_shapes: list[tuple[int, ...] | None]


@dataclass
class _Stopwatch:
    """Where a timed run leaves its times."""

    table: Array  # nanoseconds and calls, by step
    sizes: dict[Symbol, int] = field(default_factory=dict)


def _packed(words: Sequence[int]) -> bytes:
    return struct.pack(f"{len(words)}q", *words)


class Driver:
    """The runner for the CPU."""

    accept = staticmethod(as_array)

    def __init__(
        self,
        executable: Executable,
        weights: Sequence[Array],
        pool: ThreadPool,
        threads: int,
        roofline: Callable[[], Roofline],
    ) -> None:
        code = executable.code
        assert isinstance(code, CpuCode)
        self.inputs, self.outputs, self.layout = executable.inputs, executable.outputs, code.layout
        self._program, self._faults = executable.program, code.faults
        if code.calls_host:  # a plugin that is missing is better refused now than in the middle of a run
            self._program()
        self.weights, self.pool, self.threads, self._roofline = weights, pool, threads, roofline
        self._library = load(code.image)
        self._entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(self._library["run"])
        self._describe = brief_function(self._library["describe"], ctypes.c_int64)
        self._native, self._table = shared_driver(code.driver_image), _packed(input_table(self.inputs, self.layout))
        self._input_words = [self.layout.address(slot) for slot in range(len(self.inputs))]
        self._output_words = [self.layout.address(len(self.inputs) + i) for i in range(len(self.outputs))]
        self._output_dtypes = [native_dtype(type.dtype) for _, type in self.outputs]
        self._errors = RunErrors(self.inputs, executable.interface)
        given = records.symbols_in(self.inputs)
        self._given_words = [self.layout.symbol(symbol) for symbol in given]
        # A decoder has new sizes at each call, and dozens of outputs with one shape. Each shape is looked at once.
        kinds: dict[Shape, int] = {}
        self._output_kinds = [kinds.setdefault(type.shape, len(kinds)) for _, type in self.outputs]
        self._shape_words = [[self.layout.output_size(size) for size in shape] for shape in kinds]
        self._is_foreseen = [dims.symbols(*shape) <= given for shape in kinds]
        self._decodes_strings = code.calls_host or STRING in (type.dtype for _, type in self.outputs)
        self._needs_strings = self._decodes_strings or STRING in (type.dtype for _, type in self.inputs)
        self._weight_bytes = sum(weight.nbytes for weight in weights)
        self.takes_seeds = code.takes_seeds
        self._runs = itertools.count() if code.takes_seeds else None
        self.seed: Callable[[], int] = fresh_seed
        self._bindings: dict[Shapes, _Binding] = {}
        self._idle = idle.Idle[Context](on_host=True)

    def run(
        self,
        arrays: list[Array],
        watch: _Stopwatch | None = None,
        cancellation: Cancellation | None = None,
        homes: Mapping[int, Array] | None = None,
    ) -> list[Array]:
        """An output is written to its array in `homes`, by number, if that has its shape.

        These are of the outputs' types, contiguous and aligned, and overlap neither each other nor an input.
        """
        try:
            if not self._needs_strings:
                return self._run(arrays, None, watch, cancellation, homes)
            strings = StringTable(self._program(), self._decodes_strings)
            outputs = self._run([strings.encode(array) for array in arrays], strings, watch, cancellation, homes)
            if not self._decodes_strings:
                return outputs
            return [strings.decode(y, type.dtype) for y, (_, type) in zip(outputs, self.outputs)]
        except MemoryError as error:
            raise no_memory([array.shape for array in arrays], str(error)) from None

    def use_threads(self, threads: int) -> None:
        """Change the number of threads. Nothing may run meanwhile."""
        self.threads = threads
        self._idle.clear()

    def time_steps(
        self, arrays: list[Array], cold: bool = False, cancellation: Cancellation | None = None
    ) -> StepTimes:
        watch = _Stopwatch(np.zeros((len(self._program().steps), 2), I64))
        for weight in self.weights if cold else ():
            self._roofline().evict(weight)
        self.run(arrays, watch, cancellation)
        return StepTimes((watch.table[:, 0] / 1e9).tolist(), watch.table[:, 1].tolist(), watch.sizes)

    def least_seconds(self, operations: int, weight_bytes: int, other_bytes: int) -> float:
        """Take weights to come from as far away as all of them together do, and the rest to be fresh in cache."""
        roofline, cores = self._roofline(), self._cores
        return max(
            operations / roofline.operations_per_second(cores),
            weight_bytes / roofline.bytes_per_second(cores, self._weight_bytes),
            other_bytes / roofline.bytes_per_second(cores, other_bytes),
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
        homes: Mapping[int, Array] | None,
    ) -> list[Array]:
        shapes = tuple([array.shape for array in arrays])
        if self.pool.asked_for < self.threads:
            self.pool.grow(self.threads)
        try:
            context = self._idle.contexts.pop()
        except IndexError:
            context = self._new_context()
        frame, context.homes = context.words, homes
        outputs: list[Any] = [None] * len(self.outputs)
        try:
            binding = self._bindings.get(shapes) or self._bind(context, shapes)
            frame[Word.RESUME] = 0
            if watch:
                frame[Word.LAUNCH], frame[Word.TIMES] = self.pool.timed_launch, system.address_of(watch.table)
            if cancellation:
                frame[Word.CANCELLATION] = ctypes.addressof(cancellation.flag)
            if self._runs:
                frame[Word.FRESH_SEED] = self.seed()
                frame[Word.REPEATABLE_SEED] = repeatable_seed(next(self._runs))
            for word, size in binding.words:
                frame[word] = size
            for word, array in zip(self._input_words, arrays):
                frame[word] = system.address_of(array)
            for number, shape in enumerate(binding.output_shapes):
                if shape is not None:
                    try:
                        outputs[number] = self._new_output(context, number, shape)
                        continue
                    except MemoryError:  # the code will ask for it, and then more is tried
                        pass
                frame[self._output_words[number] + 1] = -1
            while status := self._entry(context.address):
                if status == Status.LONG_CHUNKS and handles_signals():
                    if homes:  # nothing may go on writing to the caller's memory once a signal has ended the run
                        frame[Word.MAY_BLOCK] = 1
                    else:
                        status = self._enter_aside(context, (arrays, outputs.copy(), watch, cancellation))
                if not status:
                    break
                if cancellation and cancellation.flag:
                    raise PlanishError("the run was cancelled.")
                start = time.perf_counter_ns()
                self._serve(status, context, binding, arrays, outputs, strings)
                if watch and status == Status.HOST_STEP:
                    watch.table[frame[Word.SUBJECT]] += time.perf_counter_ns() - start, 1
            return outputs
        except MemoryError:
            context.free()
            outputs.clear()
            raise
        finally:
            context.homes = None
            if cancellation:
                frame[Word.CANCELLATION] = 0
            if watch:
                frame[Word.LAUNCH], watch.sizes = self.pool.launch, context.symbols()
            if context.is_reusable:
                self._idle.put(context)

    def _enter_aside(self, context: Context, memory: object) -> int:
        """Call the code on another thread. If a signal ends the run, that goes on to its next yield by itself."""
        was_reusable, context.is_reusable, context.frame[Word.MAY_BLOCK] = context.is_reusable, False, 1
        status = call_aside(partial(self._entry, context.address), (self, copy.copy(context), memory))
        context.is_reusable, context.frame[Word.MAY_BLOCK] = was_reusable, 0
        return status

    def _bind(self, context: Context, shapes: Shapes) -> _Binding:
        frame, given = context.words, list[int]()
        for shape in shapes:
            given.append(len(shape))
            given += shape
        if misfit := self._native.bind(context.address, self._table, _packed(given)):
            number, axis = frame[Word.SUBJECT], frame[Word.AMOUNT]
            raise misfit_error(Misfit(misfit), self.inputs, shapes, number, axis, len(shapes[number]))
        self._describe(context.address)
        described = [tuple([frame[word] for word in words]) for words in self._shape_words]
        # A check will stop a run in which a size is negative.
        foreseen = [
            x if is_known and min(x, default=0) >= 0 else None for x, is_known in zip(described, self._is_foreseen)
        ]
        words = [(word, frame[word]) for word in self._given_words]
        binding = _Binding(shapes, words, [foreseen[kind] for kind in self._output_kinds])
        if len(self._bindings) >= _REMEMBERED_SHAPES:
            self._bindings.clear()
        self._bindings[shapes] = binding
        return binding

    def _new_context(self) -> Context:
        ports = len(self.inputs) + len(self.outputs)
        context = Context(self._native, self.layout, ports + len(self.weights), min(self.threads, self.pool.threads))
        frame = context.frame
        frame[Word.LAUNCH], frame[Word.POOL] = self.pool.launch, self.pool.address
        for slot, weight in enumerate(self.weights, ports):
            frame[self.layout.address(slot)] = system.address_of(weight)
        return context

    def _new_output(self, context: Context, number: int, shape: tuple[int, ...]) -> Array:
        dtype, array = self._output_dtypes[number], context.homes.get(number) if context.homes else None
        if array is None or array.shape != shape:
            try:
                array = np.empty(shape, dtype)
            except (MemoryError, ValueError):  # the latter if it is too large for NumPy to count
                raise system.OutOfMemory(math.prod(shape) * dtype.itemsize) from None
        word, frame = self._output_words[number], context.words
        frame[word], frame[word + 1] = system.address_of(array), array.nbytes
        return array

    def _serve(
        self,
        status: int,
        context: Context,
        binding: _Binding,
        inputs: list[Array],
        outputs: list[Any],
        strings: StringTable | None,
    ) -> None:
        subject, amount = context.frame[Word.SUBJECT], context.frame[Word.AMOUNT]
        match status:
            case Status.NEEDS_MEMORY | Status.NEEDS_MORE_MEMORY | Status.NEEDS_SCRATCH:
                with suppress(MemoryError):
                    return self._provide(status, context, outputs)
                idle.free_all()
                try:
                    self._provide(status, context, outputs)
                except MemoryError:
                    if not context.halve_threads(status):
                        raise
            case Status.YIELD | Status.LONG_CHUNKS if not handles_signals():
                context.frame[Word.DEADLINE], context.frame[Word.MAY_BLOCK] = NEVER, 1
            case Status.HOST_STEP:
                assert strings
                memory = HostMemory(context, [*inputs, *outputs, *self.weights])
                call_host(self._program(), subject, memory, symbols := context.symbols(), strings)
                for symbol, size in symbols.items():
                    context.frame[self.layout.symbol(symbol)] = size
            case Status.FAILED_CHECK:
                raise self._errors.failed_check(self._program().checks[subject], context.symbols(), binding.shapes)
            case Status.BAD_INDEX:
                fault = self._faults[context.frame[Word.FAULT] - 1]
                raise self._errors.bad_index(fault, amount, dims.evaluate(fault.size, context.symbols()))

    def _provide(self, status: int, context: Context, outputs: list[Any]) -> None:
        number = context.words[Word.SUBJECT] - len(self.inputs)
        if status != Status.NEEDS_MEMORY or number >= len(self.outputs):
            return context.provide(status)
        self._describe(context.address)
        shape = tuple([context.words[word] for word in self._shape_words[self._output_kinds[number]]])
        outputs[number] = self._new_output(context, number, shape)
