"""A run step by step, each set against what this machine could do at best."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from planish.interface.runnable import Runnable
from planish.ir import dims
from planish.ir.interface import Interface
from planish.ir.program import Program, Step
from planish.ir.types import Array
from planish.runtime.runner import Runner, StepTimes

_RUNS = 7


@dataclass(frozen=True)
class StepProfile:
    """The figures are sums over the step's calls. In a loop whose sizes change, its last sizes stand for all."""

    step: Step
    calls: int
    seconds: float
    operations: int  # the multiplications and additions of a product, counted by the direct method
    bytes: int  # read and written
    share: float  # of the limit, which is the float32 peak or the speed of memory, whichever binds; NaN if unknown


class Profile(list[StepProfile]):
    """An entry for each of `engine.steps`. Printed, it is a table of those that ran, the slowest first."""

    def __str__(self) -> str:
        def row(entry: StepProfile) -> str:
            name, nodes = repr(entry.step.name)[1:-1], repr(entry.step.nodes[0]) if entry.step.nodes else ""
            figures = f"{entry.seconds * 1e3:9.3f}{entry.operations / 1e6:10.1f}{entry.bytes / 1e6:9.2f}"
            return f"{figures}{entry.share:7.0%}  {name:12}{nodes}"

        ran = sorted((entry for entry in self if entry.calls), key=lambda entry: -entry.seconds)
        total = f"{sum(entry.seconds for entry in self) * 1e3:9.3f} in all"
        return "\n".join(["       ms     MFLOP       MB  limit  step        node", *map(row, ran), total])


def profile(runner: Runner, interface: Interface, run: Callable[[Runnable], object], program: Program) -> Profile:
    """Time the steps of every call of the code that `run` makes. A ragged feed may take many."""
    timings: list[list[StepTimes]] = []

    def timed(arrays: list[Array]) -> list[Array]:
        outputs = runner.run(arrays)
        timings.append([runner.time_steps(arrays) for _ in range(_RUNS)])
        return outputs

    run(Runnable(interface, timed, runner.accept))

    def parts(number: int) -> Iterator[tuple[int, float, int, int, float]]:
        cost = program.costs[number]
        for runs in timings:
            if calls := runs[0].calls[number]:
                amounts = cost.operations, cost.weight_bytes, cost.other_bytes
                operations, weights, others = (dims.evaluate(amount, runs[0].sizes) for amount in amounts)
                seconds = statistics.median(times.seconds[number] for times in runs)
                least = runner.least_seconds(operations, weights, others)
                yield calls, seconds, calls * operations, calls * (weights + others), calls * least

    def entry(number: int, step: Step) -> StepProfile:
        total = StepProfile(step, *map(sum, zip((0, 0.0, 0, 0, 0.0), *parts(number))))
        return replace(total, share=total.share / total.seconds if total.seconds else 0.0)

    return Profile(map(entry, range(len(program.steps)), program.steps))
