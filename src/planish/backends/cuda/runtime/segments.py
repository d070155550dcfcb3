"""Segments: runs of instructions whose sizes are all known at their start, so that the host need not wait within one.

A segment is launched one kernel at a time, or as a CUDA graph if it has come before.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

from planish.backends.cuda.runtime import library, tensors
from planish.backends.cuda.runtime.code import GpuCode, LibraryCall, stored_dtype
from planish.backends.cuda.runtime.context import INDEX32_LIMIT, GpuContext
from planish.backends.cuda.runtime.machine import Grid, Job, Machine, TorchTensor
from planish.errors import InputError
from planish.ir import dims, records
from planish.ir.dims import Evaluator, Symbol
from planish.ir.program import Allocate, Block, Instruction, Launch, Require, with_blocks

# Enough for a server's batch sizes and lengths, and few enough that ever new ones cost little memory.
_REMEMBERED_SIZES = 256
# CUDA's limits, for every supported GPU.
_LARGEST_GRID = 2**31 - 1, 2**16 - 1, 2**16 - 1


def segmented(block: Block, machine: Machine, code: GpuCode) -> Block:
    """Gather each run of checks, allocations and launches into a `Segment`."""
    result: list[Instruction] = []
    for is_queued, group in groupby(block, lambda each: isinstance(each, Require | Allocate | Launch)):
        if is_queued:
            result.append(Segment(machine, code, tuple(group)))
        else:
            result += (with_blocks(each, partial(segmented, machine=machine, code=code)) for each in group)
    return tuple(result)


@dataclass(frozen=True)
class Binding:
    """A segment's numbers for some values of the symbols, which have passed its checks."""

    sizes: Evaluator
    needs: dict[int, int]  # bytes, by slot
    words: list[int]
    index64: bool  # whether indices need 64 bits
    grids: tuple[Grid, ...]
    rounded_grids: tuple[Grid, ...]  # what a capture is made with, so that it serves a whole bucket of sizes


class Segment(Instruction):
    """Instructions that go to the GPU as one. All of an engine's runs share it."""

    def __init__(self, machine: Machine, code: GpuCode, block: Block) -> None:
        self._machine, self._sources = machine, code.sources
        steps = {each.step: code.steps[each.step] for each in block if isinstance(each, Launch)}
        self._launches = [(number, launch) for number, step in steps.items() for launch in step.launches]
        self._checks = [each for each in block if isinstance(each, Require)]
        scratch = (each for step in steps.values() for each in step.scratch)
        self._allocations = {
            (each.buffer.slot, dims.product(each.shape) * stored_dtype(each.buffer.dtype).itemsize): None
            for each in (*block, *scratch)
            if isinstance(each, Allocate)
        }
        self._words = dict(word for step in steps.values() for word in step.words)
        self._extents = {extent for step in steps.values() for extent in step.extents}
        self._views = [view for _, launch in self._launches if launch.library for view in launch.library.operands]
        self._symbols = list(records.symbols_in((*self._checks, *self._allocations, *steps.values())))
        self._bindings: dict[tuple[int, ...], Binding] = {}

    def bind(self, symbols: dict[Symbol, int], refusal: Callable[[Require], Exception]) -> Binding:
        values = tuple([symbols[symbol] for symbol in self._symbols])
        if (binding := self._bindings.get(values)) is None:
            sizes = Evaluator(dict(zip(self._symbols, values)))
            if failed := next((check for check in self._checks if sizes[check.condition] < 0), None):
                raise refusal(failed)
            if len(self._bindings) >= _REMEMBERED_SIZES:
                self._bindings.clear()
            binding = self._bindings[values] = self._binding(sizes)
        return binding

    def run(self, context: GpuContext, binding: Binding) -> None:
        if not any(min(grid) > 0 for grid in binding.grids):
            return
        index64 = self._prepare(context, binding)

        def job_for(capturing: bool) -> Job:
            jobs = self._jobs(context, binding.sizes, binding.rounded_grids if capturing else binding.grids, index64)
            return partial(_one_after_another, [job for _, job in jobs])

        context.replay((id(self), index64, binding.rounded_grids, self._library_key(context, binding.sizes)), job_for)

    def time(self, context: GpuContext, binding: Binding, cold: bool) -> list[tuple[int, Callable[[], float]]]:
        """Run, and give each launch's step and a way to ask for its seconds."""
        jobs = self._jobs(context, binding.sizes, binding.grids, self._prepare(context, binding))
        self._machine.hold_back(len(jobs), cold)
        return [(step, self._machine.timed(job)) for step, job in jobs]

    def _binding(self, sizes: Evaluator) -> Binding:
        needs: dict[int, int] = {}
        for slot, size in self._allocations:
            needs[slot] = max(needs.get(slot, 0), sizes[size])
        words = [(sizes[size] + 2**63) % 2**64 - 2**63 for size in self._words.values()]
        index64 = any(abs(sizes[extent]) >= INDEX32_LIMIT for extent in self._extents)
        grids = tuple([sizes.shape(launch.grid) for _, launch in self._launches])
        rounded = [(_rounded(*grid),) if x.may_round_up else grid for (_, x), grid in zip(self._launches, grids)]
        return Binding(sizes, needs, words, index64, grids, tuple(rounded))

    def _prepare(self, context: GpuContext, binding: Binding) -> bool:
        """Put the sizes into the frame, and tell whether indices need 64 bits."""
        context.words[list(self._words)] = binding.words
        context.upload_frame()
        return binding.index64 or context.is_large

    def _library_key(self, context: GpuContext, sizes: Evaluator) -> Hashable:
        """List the addresses and exact sizes that a capture holds, since libraries do not read the frame."""
        places = ((x.load.buffer.slot, (x.load.position.offset, *x.shape, *x.strides)) for x in self._views)
        return tuple([(context.words[slot], sizes.shape(numbers)) for slot, numbers in places])

    def _jobs(
        self, context: GpuContext, sizes: Evaluator, grids: Sequence[Grid], index64: bool
    ) -> list[tuple[int, Job]]:
        jobs: list[tuple[int, Job]] = []
        for (step, launch), grid in zip(self._launches, grids):
            if any(count > most for count, most in zip(grid, _LARGEST_GRID)):
                raise InputError(f"these sizes need a kernel with the grid {grid}, which no GPU can launch.")
            if min(grid) > 0:
                start = partial(self._machine.load(self._sources[launch.source], index64), grid, context.frame)
                if launch.library:
                    readers = [context.reader(view, sizes) for view in launch.library.operands]
                    jobs.append((step, partial(_call, launch.library, readers, start, launch.integers)))
                else:
                    jobs.append((step, partial(start, launch.integers)))
        return jobs


def _rounded(instances: int) -> int:
    """Round a grid up to a power of two. An instance too many reads one word and ends."""
    return instances if not 1 < instances < INDEX32_LIMIT else 1 << (instances - 1).bit_length()


def _call(
    call: LibraryCall,
    readers: Sequence[Callable[[], TorchTensor]],
    epilogue: Callable[[Sequence[int]], None],
    integers: Sequence[int],
) -> None:
    made = tensors.readable(library.call(call.routine, call.settings, [read() for read in readers]))
    epilogue((integers[0], made.data_ptr(), *integers[2:]))


def _one_after_another(jobs: Sequence[Job]) -> None:
    for job in jobs:
        job()
