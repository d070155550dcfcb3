"""What tuning gains and costs: engines of each level take turns, and each is built without a cache."""

import argparse
import statistics
import time
from functools import partial
from pathlib import Path

from report import print_conditions, print_header, print_row, scratch
from workloads import WORKLOADS, add_workload_options, chosen_workloads, model_path

import planish
from planish.cli.contenders import start_planish
from planish.cli.terminal import progress, reporting
from planish.cli.timing import race

LEVELS = ("default", "quick", "full")


def measure(name: str, models: Path, threads: int, rounds: int, folder: Path) -> list[float]:
    """Prints the workload's row and gives its gains."""
    workload, seconds = WORKLOADS[name], {}
    feeds = workload.feeds()
    options = {"samples": feeds, "ragged": workload.mask, "threads": threads, "cache": False}
    with progress():
        for level in LEVELS:
            start = time.perf_counter()
            engine = planish.compile(model_path(workload.model, models), tune=level, **options)
            seconds[level] = time.perf_counter() - start
            engine.save(folder / level)
        default, *tuned = race(
            {level: partial(start_planish, folder / level, threads) for level in LEVELS}, feeds, rounds
        ).values()
    assert max(timing.error_from(default) for timing in tuned) <= workload.tolerance
    gains, builds = list(map(default.ratio_to, tuned)), [f"{seconds[level]:.1f}" for level in LEVELS]
    print_row(name, f"{default.seconds * 1e3:.2f}", *(f"{gain:.2f}" for gain in gains), *builds)
    return gains


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload_options(parser)
    options = parser.parse_args()
    names = chosen_workloads(parser, options)
    print_conditions(options.threads, ["planish"])
    print_header(["workload"], ["default, ms", "quick, gain", "full, gain", *(f"build {level}, s" for level in LEVELS)])
    with reporting(), scratch(options.models) as folder:
        gains = [measure(name, options.models, options.threads, options.rounds, folder) for name in names]
    quick, full = map(statistics.geometric_mean, zip(*gains))
    print(f"\nThe geometric means of the gains are {quick:.2f} and {full:.2f}.\n")


if __name__ == "__main__":
    main()
