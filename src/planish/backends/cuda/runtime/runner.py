"""Running a plan. The host waits for the GPU only to read a size, a condition, or whether an index was out of range."""

import itertools
import math
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from planish.backends.cuda import plan
from planish.backends.cuda.plan import GpuPlan, GpuStretch, GpuView, Orders
from planish.backends.cuda.runtime import tensors
from planish.backends.cuda.runtime.context import SPACING, Context
from planish.backends.cuda.runtime.host_steps import call_host
from planish.backends.cuda.runtime.machine import Machine, TorchTensor
from planish.backends.cuda.runtime.segments import Stretch
from planish.interface.feeds import bind_sizes
from planish.ir import records
from planish.ir.dims import Evaluator, Symbol
from planish.ir.program import Require, Weight
from planish.ir.types import I64, STRING, Array, DType
from planish.runtime.executable import Executable
from planish.runtime.idle import Idle
from planish.runtime.refusals import Refusals
from planish.runtime.runner import StepTimes
from planish.runtime.seeds import fresh_seed
from planish.runtime.strings import StringTable


class GpuRunner:
    def __init__(self, executable: Executable, machine: Machine) -> None:
        # The executable itself is not kept: its weights may be a mapping of the model's file.
        self.machine, self.plan = machine, GpuPlan.from_bytes(executable.code)
        self.inputs, self.outputs = executable.inputs, executable.outputs
        self.faults, self.host_calls = executable.faults, executable.host_calls
        self.refusals = Refusals(executable)
        self.stretches = {
            id(planned): Stretch(machine, self.plan, planned, executable.checks)
            for planned in records.find(self.plan.body, GpuStretch)
        }
        self._symbols, self._step_count = executable.layout.symbols, len(executable.steps)
        self._runs, self.draws = itertools.count(), executable.draws
        self.seed: Callable[[], int] = fresh_seed
        # Dropping a CUDA graph on a thread of our own could break a capture of the user's, so only runs do that.
        self._idle = Idle[Context](on_host=False)
        with self._turn():
            for source in self.plan.sources:
                machine.load(source, False)
            self._block, self.weights = _upload_weights(machine, executable.weights)
            self._weights = dict(enumerate(self.weights, len(self.inputs) + len(self.outputs)))
            machine.wait()  # since any stream may read them

    def accept(self, name: str, dtype: DType, given: Any, /) -> Any:
        return tensors.accept(self.machine, name, dtype, given)

    def run(self, arrays: list[Any]) -> list[Any]:
        """The outputs are tensors on the GPU if any input is, and else arrays."""
        with self._run(arrays) as run:
            return run.outputs(on_gpu=not all(isinstance(array, np.ndarray) for array in arrays))

    def time_steps(self, arrays: list[Any], cold: bool = False) -> StepTimes:
        seconds, calls = [0.0] * self._step_count, [0] * self._step_count
        with self._run(arrays, timed=True, cold=cold) as run:
            for launches in run.times:
                for step, elapsed in launches:
                    seconds[step] += elapsed()
                for step in {step for step, _ in launches}:
                    calls[step] += 1
            return StepTimes(seconds, calls, dict.fromkeys(self._symbols, 0) | run.symbols)

    def least_seconds(self, operations: int, weight_bytes: int, other_bytes: int) -> float:
        """A GPU does not tell the speed of its tensor cores, so the limit of a product is not known."""
        return math.nan if operations else (weight_bytes + other_bytes) / (self.machine.bytes_per_second or math.nan)

    @contextmanager
    def _turn(self) -> Iterator[Hashable]:
        """Memory that was made in PyTorch's inference mode could not be written outside of it."""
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
                raise
            finally:
                context.release(range(len(self.inputs) + len(self.outputs)))
                self._idle.put(context)

    def _context_for(self, stream: Hashable) -> Context:
        for context in self._idle.contexts[::-1]:
            if context.stream == stream and self._idle.take(context):
                return context
        self.machine.borrow(self._block)
        return Context(self.machine, stream, self.plan, self._weights, len(self.faults))


def _upload_weights(machine: Machine, weights: Sequence[Weight]) -> tuple[TorchTensor, list[TorchTensor]]:
    """One block, and each weight's part of it. The host holds one weight at a time."""
    sizes = [math.prod(weight.packing.shape) * weight.packing.dtype.itemsize for weight in weights]
    bounds = [0, *itertools.accumulate(size + -size % SPACING for size in sizes)]
    block = tensors.allocate(machine, bounds[-1], "the weights")
    for weight, start, size in zip(weights, bounds, sizes):
        packing = weight.packing
        packed = weight.payload.array.reshape(packing.shape).transpose(packing.order).astype(packing.dtype, order="C")
        block[start : start + size].copy_(torch.from_numpy(tensors.raw(packed)))
    return block, [block[start:end] for start, end in itertools.pairwise(bounds)]


class _Run:
    def __init__(
        self,
        runner: GpuRunner,
        context: Context,
        shapes: Sequence[tuple[int, ...]],
        symbols: dict[Symbol, int],
        number: int,
        timed: bool,
        cold: bool,
    ) -> None:
        self.runner, self.context, self.machine = runner, context, runner.machine
        self.shapes, self.symbols, self.timed, self.cold = shapes, symbols, timed, cold
        self.times: list[list[tuple[int, Callable[[], float]]]] = []
        self._strings = StringTable()
        self._output_slots = range(len(runner.inputs), len(runner.inputs) + len(runner.outputs))
        self._draws = {True: number % 2**28 << 32, False: runner.seed() if runner.draws else 0}
        self._arena_is_live = self._may_have_faulted = False

    def start(self, arrays: Sequence[Any]) -> None:
        for slot, given in enumerate(arrays):
            if isinstance(given, np.ndarray):
                contents = tensors.raw(self._strings.encode(given))
                memory = tensors.allocate(self.machine, contents.size, f"input {self.runner.inputs[slot][0]!r}")
                self.machine.upload(memory, contents)
            else:
                memory = tensors.bytes_of(tensors.readable(given))
            self.context.place(slot, memory)
        self._follow(self.runner.plan.body)
        self._check_indices()

    def outputs(self, on_gpu: bool) -> list[Any]:
        sizes, results = Evaluator(self.symbols), []
        for slot, (_, type) in zip(self._output_slots, self.runner.outputs):
            result = tensors.typed(self.context.memory[slot], type.dtype, sizes.shape(type.shape))
            if not on_gpu or not tensors.is_shared(type.dtype):
                result = tensors.to_host(result, type.dtype)
            results.append(self._strings.decode(result) if type.dtype == STRING else result)
        return results

    def _follow(self, orders: Orders) -> None:
        for order in orders:
            match order:
                case GpuStretch():
                    self._launch(self.runner.stretches[id(order)])
                case plan.GpuRead(symbols, view):
                    values = self._read(view).tolist()
                    self.symbols.update((s, min(max(value, s.low), s.high)) for s, value in zip(symbols, values))
                case plan.GpuSet(symbols, sizes):
                    self.symbols.update(zip(symbols, Evaluator(self.symbols).shape(sizes)))
                case plan.GpuDraw(symbol, repeatable):
                    self.symbols[symbol] = self._draws[repeatable] = self._draws[repeatable] + 1
                case plan.GpuHostStep(step, call):
                    self._check_indices()
                    start = time.perf_counter()
                    call_host(self.runner.host_calls[call], self.context, self.symbols, self._strings)
                    self._arena_is_live = True
                    if self.timed:
                        self.machine.wait()
                        self.times.append([(step, partial(float, time.perf_counter() - start))])
                case plan.GpuSwap(first, second):
                    self.context.swap(first, second)
                case plan.GpuBranch(condition, then, otherwise):
                    self._follow(then if self._read(condition) else otherwise)
                case plan.GpuRepeat(condition, body):
                    while self._read(condition):
                        self._follow(body)

    def _launch(self, stretch: Stretch) -> None:
        context, sized = self.context, stretch.sized(self.symbols, self._refusal)
        needs = dict(sized.needs)
        for slot, (name, _) in zip(self._output_slots, self.runner.outputs):
            if slot in needs:
                size = needs.pop(slot)
                context.place(slot, tensors.allocate(self.machine, size, f"output {name!r}"))
        context.reserve(needs, keep=self._arena_is_live)
        self._arena_is_live |= bool(needs)
        self._may_have_faulted = bool(self.runner.faults)
        if self.timed:
            self.times.append(stretch.time(context, sized, self.cold))
        else:
            stretch.run(context, sized)

    def _read(self, view: GpuView) -> Array:
        self._check_indices()
        return tensors.to_host(self.context.reader(view, Evaluator(self.symbols))().contiguous(), view.dtype)

    def _check_indices(self) -> None:
        """A kernel goes on after a bad index, with element 0, so this comes before the host acts on any result."""
        if self._may_have_faulted:
            self._may_have_faulted = False
            reports = tensors.to_host(self.context.faults.view(torch.int64), I64).reshape(-1, 2)
            for fault, (index, size) in zip(self.runner.faults, reports.tolist()):
                if index:
                    raise self.runner.refusals.bad_index(fault, index, size)

    def _refusal(self, check: Require) -> Exception:
        self._check_indices()
        return self.runner.refusals.failed_check(check, self.symbols, self.shapes)
