"""Launching a stretch: one kernel at a time, or as a CUDA graph if it has come before."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

from planish.backends.cuda.plan import GpuLaunch, GpuLibraryCall, GpuPlan, GpuStretch
from planish.backends.cuda.runtime import library, tensors
from planish.backends.cuda.runtime.context import Context
from planish.backends.cuda.runtime.machine import Grid, Job, Launcher, Machine, TorchTensor
from planish.backends.cuda.runtime.sizes import Sized
from planish.errors import InputError
from planish.ir import records
from planish.ir.dims import Evaluator, Symbol
from planish.ir.program import Require

_REMEMBERED_SIZES = 256
_LARGEST_GRID = 2**31 - 1, 2**16 - 1, 2**16 - 1


class Stretch:
    """It is shared by all of an engine's runs."""

    def __init__(self, machine: Machine, plan: GpuPlan, planned: GpuStretch, checks: Sequence[Require]) -> None:
        self._machine, self._plan, self._planned = machine, plan, planned
        self._checks = [checks[number] for number in planned.checks]
        self._symbols = list(records.symbols_in((planned, *self._checks)))
        self._places = [word for word, _ in planned.words]
        self._launches = [x.epilogue if isinstance(x, GpuLibraryCall) else x for x in planned.work]
        self._views = [view for x in planned.work if isinstance(x, GpuLibraryCall) for view in x.operands]
        self._sized: dict[tuple[int, ...], Sized] = {}

    def sized(self, symbols: dict[Symbol, int], refusal: Callable[[Require], Exception]) -> Sized:
        values = tuple([symbols[symbol] for symbol in self._symbols])
        if (sized := self._sized.get(values)) is None:
            sizes = Evaluator(dict(zip(self._symbols, values)))
            if failed := next((check for check in self._checks if sizes[check.condition] < 0), None):
                raise refusal(failed)
            if len(self._sized) >= _REMEMBERED_SIZES:
                self._sized.clear()
            sized = self._sized[values] = Sized.of(self._planned, self._launches, sizes)
        return sized

    def run(self, context: Context, sized: Sized) -> None:
        if not any(min(grid) > 0 for grid in sized.grids):
            return
        wide = self._prepare(context, sized)

        def job_for(capturing: bool) -> Job:
            jobs = self._jobs(context, sized.sizes, sized.rounded_grids if capturing else sized.grids, wide)
            return partial(_one_after_another, [job for _, job in jobs])

        context.replay((id(self), wide, sized.rounded_grids, self._seen_by_libraries(context, sized.sizes)), job_for)

    def time(self, context: Context, sized: Sized, cold: bool) -> list[tuple[int, Callable[[], float]]]:
        """Run, and give each launch's step and a way to ask for its seconds."""
        jobs = self._jobs(context, sized.sizes, sized.grids, self._prepare(context, sized))
        self._machine.hold_back(len(jobs), cold)
        return [(step, self._machine.timed(job)) for step, job in jobs]

    def _prepare(self, context: Context, sized: Sized) -> bool:
        """Tells whether indices need 64 bits."""
        context.words[self._places] = sized.words
        context.upload_frame()
        return sized.wide or context.is_large

    def _seen_by_libraries(self, context: Context, sizes: Evaluator) -> Hashable:
        """They do not read the frame, so a capture holds their addresses and their exact sizes."""
        return tuple([(context.words[x.slot], sizes.shape((x.offset, *x.shape, *x.strides))) for x in self._views])

    def _jobs(self, context: Context, sizes: Evaluator, grids: Sequence[Grid], wide: bool) -> list[tuple[int, Job]]:
        jobs: list[tuple[int, Job]] = []
        for work, launch, grid in zip(self._planned.work, self._launches, grids):
            if any(count > most for count, most in zip(grid, _LARGEST_GRID)):
                raise InputError(f"these sizes need a kernel with the grid {grid}, which no GPU can launch.")
            if min(grid) > 0:
                launcher = self._machine.load(self._plan.sources[launch.source], wide)
                if isinstance(work, GpuLaunch):
                    jobs.append((work.step, partial(launcher, grid, context.frame, launch.integers)))
                else:
                    readers = [context.reader(view, sizes) for view in work.operands]
                    jobs.append((work.step, partial(_call, work, readers, launcher, grid, context.frame)))
        return jobs


def _call(
    call: GpuLibraryCall,
    readers: Sequence[Callable[[], TorchTensor]],
    epilogue: Launcher,
    grid: Grid,
    frame: TorchTensor,
) -> None:
    made = tensors.readable(library.call(call.routine, call.settings, [read() for read in readers]))
    null, _, *others = call.epilogue.integers
    epilogue(grid, frame, (null, made.data_ptr(), *others))


def _one_after_another(jobs: Sequence[Job]) -> None:
    for job in jobs:
        job()
