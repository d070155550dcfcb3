"""Running a program on a GPU. The host waits for it only to read a size, a condition, or whether an index was bad."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from planish.backends.cuda.runtime import tensors
from planish.backends.cuda.runtime.code import GpuCode
from planish.backends.cuda.runtime.context import SPACING, GpuContext
from planish.backends.cuda.runtime.machine import Machine, TorchTensor
from planish.backends.cuda.runtime.segments import Segment, segmented
from planish.interface.feeds import bind_sizes
from planish.ir.dims import Evaluator, Symbol
from planish.ir.program import Block, Branch, CallHost, NextSeed, ReadSizes, Repeat, Require, SetSizes, Swap
from planish.ir.tensors import Tensor
from planish.ir.types import Array, DType
from planish.runtime.executable import Executable
from planish.runtime.host_steps import call_host
from planish.runtime.idle import Idle
from planish.runtime.run_errors import RunErrors
from planish.runtime.runner import StepTimes
from planish.runtime.seeds import fresh_seed, repeatable_seed
from planish.runtime.strings import StringTable
from planish.system.files import drop_pages


class GpuRunner:
    """The runner for a GPU."""

    def __init__(self, executable: Executable, weights: Sequence[Array], machine: Machine) -> None:
        assert isinstance(executable.code, GpuCode)
        self.machine, self.code, self.program = machine, executable.code, executable.program()
        self.inputs, self.outputs = executable.inputs, executable.outputs
        self.errors = RunErrors(executable.inputs, executable.interface)
        self.body = segmented(self.program.body, machine, self.code)
        self._runs = itertools.count()
        self.seed: Callable[[], int] = fresh_seed
        # Dropping a CUDA graph on a thread of our own could break a capture of the user's, so only runs do that.
        self._idle = Idle[GpuContext](on_host=False)
        with self._turn():
            for source in self.code.sources:
                machine.load(source, False)
            self._block, self.weights = _upload_weights(machine, weights)
            self._weights = dict(enumerate(self.weights, self.program.ports))
            machine.wait()  # since any stream may read them

    def accept(self, name: str, dtype: DType, given: Any, /) -> Any:
        return tensors.accept(self.machine, name, dtype, given)

    def run(self, arrays: list[Any]) -> list[Any]:
        """Run once. The outputs are tensors on the GPU if any input is, and else arrays."""
        with self._run(arrays) as run:
            return run.outputs(on_gpu=not all(isinstance(array, np.ndarray) for array in arrays))

    def time_steps(self, arrays: list[Any], cold: bool = False) -> StepTimes:
        seconds, calls = [0.0] * len(self.program.steps), [0] * len(self.program.steps)
        with self._run(arrays, timed=True, cold=cold) as run:
            for launches in run.times:
                for step, elapsed in launches:
                    seconds[step] += elapsed()
                for step in {step for step, _ in launches}:
                    calls[step] += 1
            return StepTimes(seconds, calls, dict.fromkeys(self.program.symbols, 0) | run.symbols)

    def least_seconds(self, operations: int, weight_bytes: int, other_bytes: int) -> float:
        """Count only the memory. A GPU does not tell the speed of its tensor cores, so a product's limit is unknown."""
        return math.nan if operations else (weight_bytes + other_bytes) / (self.machine.bytes_per_second or math.nan)

    @contextmanager
    def _turn(self) -> Iterator[int]:
        """Enter the machine, and leave PyTorch's inference mode, whose memory could not be written outside of it."""
        try:
            with self.machine.turn() as stream, torch.inference_mode(False), torch.no_grad():
                yield stream
        except torch.OutOfMemoryError as error:  # in a library or a plugin; PyTorch says how much was asked for
            raise tensors.out_of_memory(self.machine, str(error)) from None

    @contextmanager
    def _run(self, arrays: list[Any], timed: bool = False, cold: bool = False) -> Iterator["_Run"]:
        shapes = [tuple(array.shape) for array in arrays]
        symbols = bind_sizes(self.inputs, shapes)
        with self._turn() as stream:
            context = self._context_for(stream)
            run = _Run(self, context, shapes, symbols, next(self._runs), timed, cold)
            try:
                run.start(arrays)
                yield run
            except BaseException:
                context.faults.zero_()
                context.report = None
                raise
            finally:
                context.release(range(self.program.ports))
                self._idle.put(context)

    def _context_for(self, stream: int) -> GpuContext:
        for context in self._idle.contexts[::-1]:
            if context.stream == stream and self._idle.take(context):
                return context
        self.machine.borrow(self._block)
        return GpuContext(self.machine, stream, self.code, self.program.slots, self._weights)


def _upload_weights(machine: Machine, weights: Sequence[Array]) -> tuple[TorchTensor, list[TorchTensor]]:
    """Copy the weights into one block, and give that and each one's part."""
    sizes = [weight.size for weight in weights]
    bounds = [0, *itertools.accumulate(size + -size % SPACING for size in sizes)]
    block = tensors.allocate(machine, bounds[-1], "the weights")
    for weight, start, size in zip(weights, bounds, sizes):
        block[start : start + size].copy_(torch.from_numpy(np.require(weight, requirements="W")))
        drop_pages(weight)
    return block, [block[start:end] for start, end in itertools.pairwise(bounds)]


class _Run:
    """One walk through a program."""

    def __init__(
        self,
        runner: GpuRunner,
        context: GpuContext,
        shapes: Sequence[tuple[int, ...]],
        symbols: dict[Symbol, int],
        number: int,
        timed: bool,
        cold: bool,
    ) -> None:
        self.runner, self.context, self.machine = runner, context, runner.machine
        self.shapes, self.symbols, self.timed, self.cold = shapes, symbols, timed, cold
        self.times: list[list[tuple[int, Callable[[], float]]]] = []
        self._strings = StringTable(runner.program)
        self._output_slots = range(len(runner.inputs), runner.program.ports)
        self._seeds = {True: repeatable_seed(number), False: runner.seed() if runner.program.takes_seeds else 0}
        self._arena_is_live = False

    def start(self, arrays: Sequence[Any]) -> None:
        for slot, given in enumerate(arrays):
            if isinstance(given, np.ndarray):
                contents = tensors.raw(self._strings.encode(given))
                memory = tensors.allocate(self.machine, contents.size, f"input {self.runner.inputs[slot][0]!r}")
                self.machine.upload(memory, contents)
            else:
                memory = tensors.bytes_of(tensors.readable(given))
            self.context.place(slot, memory)
        self._follow(self.runner.body)
        self._check_indices()

    def outputs(self, on_gpu: bool) -> list[Any]:
        sizes, results = Evaluator(self.symbols), []
        for slot, (_, type) in zip(self._output_slots, self.runner.outputs):
            result = tensors.typed(self.context.memory[slot], type.dtype, sizes.shape(type.shape))
            if not on_gpu or not tensors.is_shared(type.dtype):
                result = tensors.to_host(result, type.dtype)
            results.append(self._strings.decode(result, type.dtype))
        return results

    def _follow(self, block: Block) -> None:
        for instruction in block:
            match instruction:
                case Segment():
                    self._launch(instruction)
                case ReadSizes(symbols, view):
                    values = self._read(view).tolist()
                    self.symbols.update((s, min(max(value, s.low), s.high)) for s, value in zip(symbols, values))
                case SetSizes(symbols, sizes):
                    self.symbols.update(zip(symbols, Evaluator(self.symbols).shape(sizes)))
                case NextSeed(symbol, repeatable):
                    self.symbols[symbol] = self._seeds[repeatable] = self._seeds[repeatable] + 1
                case CallHost(step):
                    self._check_indices()
                    start = time.perf_counter()
                    call_host(self.runner.program, step, self.context, self.symbols, self._strings)
                    self._arena_is_live = True
                    if self.timed:
                        self.machine.wait()
                        self.times.append([(step, partial(float, time.perf_counter() - start))])
                case Swap(first, second):
                    self.context.swap(first.slot, second.slot)
                case Branch(condition, then, otherwise):
                    self._follow(then if self._read(condition) else otherwise)
                case Repeat(condition, body):
                    while self._read(condition):
                        self._follow(body)

    def _launch(self, segment: Segment) -> None:
        context, binding = self.context, segment.bind(self.symbols, self._refusal)
        needs = dict(binding.needs)
        for slot, (name, _) in zip(self._output_slots, self.runner.outputs):
            if slot in needs:
                size = needs.pop(slot)
                context.place(slot, tensors.allocate(self.machine, size, f"output {name!r}"))
        context.reserve(needs, keep=self._arena_is_live)
        self._arena_is_live |= bool(needs)
        if self.timed:
            self.times.append(segment.time(context, binding, self.cold))
        else:
            segment.run(context, binding)

    def _read(self, view: Tensor) -> Array:
        self._check_indices()
        return self.context.read(view, Evaluator(self.symbols))

    def _check_indices(self) -> None:
        """Raise the error for a bad index before the host acts on any result. A kernel goes on, with element 0."""
        report, self.context.report = self.context.report, None
        if report:
            for fault, (index, size) in zip(self.runner.code.faults, report().reshape(-1, 2).tolist()):
                if index:
                    raise self.runner.errors.bad_index(fault, index, size)

    def _refusal(self, check: Require) -> Exception:
        self._check_indices()
        return self.runner.errors.failed_check(check, self.symbols, self.shapes)
