"""What tuning gains and costs: engines of each level take turns, and each is built with an empty timing cache."""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

from report import print_conditions, print_header, print_row
from workloads import WORKLOADS, add_workload_options, chosen_workloads, model_path

import planish
from planish.cli.contenders import start_planish
from planish.cli.terminal import progress, reporting
from planish.cli.timing import race

LEVELS = ("off", "quick", "full")


def measure(name: str, models: Path, threads: int, rounds: int, folder: Path) -> None:
    workload, seconds = WORKLOADS[name], {}
    feeds = workload.feeds()
    options = {"samples": feeds, "ragged": workload.mask, "threads": threads, "timing_cache": folder / name}
    with progress():
        for level in LEVELS:
            start = time.perf_counter()
            engine = planish.compile(model_path(workload.model, models), tune=level, **options)
            seconds[level] = time.perf_counter() - start
            engine.save(folder / level)
        off, *tuned = race(
            {level: partial(start_planish, folder / level, threads) for level in LEVELS}, feeds, rounds
        ).values()
    assert max(timing.error_from(off) for timing in tuned) <= workload.tolerance
    gains = [f"{off.ratio_to(timing):.2f}" for timing in tuned]
    print_row(name, f"{off.seconds * 1e3:.2f}", *gains, *(f"{seconds[level]:.1f}" for level in LEVELS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload_options(parser)
    options = parser.parse_args()
    names = chosen_workloads(parser, options)
    print_conditions(options.threads, ["planish"])
    print_header(["workload"], ["off, ms", "quick, gain", "full, gain", *(f"build {level}, s" for level in LEVELS)])
    with reporting(), tempfile.TemporaryDirectory() as folder:
        for name in names:
            measure(name, options.models, options.threads, options.rounds, Path(folder))


if __name__ == "__main__":
    main()
