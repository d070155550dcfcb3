"""Steps and their times, for the terminal and as JSON."""

import math
from collections.abc import Sequence
from typing import Any

from planish.cli.terminal import say, say_table
from planish.cli.wording import duration, some_of
from planish.interface.text import dtype_name
from planish.ir.program import Step
from planish.runtime.profile import StepProfile


def step_record(step: Step) -> dict[str, Any]:
    return {
        "name": step.name,
        "where": step.where,
        "nodes": list(step.nodes),
        "dtype": dtype_name(step.dtype),
        "layout": step.layout,
        "tactic": step.tactic,
    }


def profile_record(entry: StepProfile) -> dict[str, Any]:
    figures = ("calls", "seconds", "operations", "bytes", "share")
    return step_record(entry.step) | {name: getattr(entry, name) for name in figures}


def say_steps(steps: Sequence[Step]) -> None:
    rows = [
        [str(number), step.name, step.where, dtype_name(step.dtype), step.layout, str(step.tactic), some_of(step.nodes)]
        for number, step in enumerate(steps)
    ]
    say_table([["step", "kind", "where", "type", "layout", "tactic", "nodes"], *rows], left=(1, 2, 3, 4, 6))


def say_profile(profile: Sequence[StepProfile]) -> None:
    """Print the steps that ran, the slowest first."""
    total = sum(entry.seconds for entry in profile)
    rows = [
        [
            str(number),
            entry.step.name,
            duration(entry.seconds),
            f"{entry.seconds / (total or 1):.1%}",
            f"{entry.operations / 1e6:.1f}",
            f"{entry.bytes / 1e6:.2f}",
            "" if math.isnan(entry.share) else f"{entry.share:.0%}",
            some_of(entry.step.nodes, 1),
        ]
        for number, entry in sorted(enumerate(profile), key=lambda pair: -pair[1].seconds)
        if entry.calls
    ]
    say("")
    heads = ["step", "kind", "time", "of run", "MFLOP", "MB", "of limit", "nodes"]
    say_table([heads, *rows, ["", "in all", duration(total), *[""] * 5]], left=(1, 7))
