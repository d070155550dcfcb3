"""What a second thread gains, beside what it gains in the processor's peak, and what ten times the batch costs."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from memory import peak_megabytes, run_all
from report import peak, print_conditions, print_header, print_row, scratch
from workloads import WORKLOADS, add_workload_options, chosen_workloads, model_path

import planish
from planish.cli.contenders import start_planish
from planish.cli.terminal import progress, reporting
from planish.cli.timing import Arrays, Runner, race

DENSE = ["minilm-dense", "bert-dense", "resnet50", "vit"]


def start_tenfold(start: Callable[[], Runner]) -> Runner:
    run = start()

    def run_tenfold(feed: Arrays) -> Arrays:
        return run({name: np.concatenate([array] * 10) for name, array in feed.items()})

    return run_tenfold


def measure(name: str, models: Path, rounds: int, file: Path) -> None:
    feeds = WORKLOADS[name].feeds()[:1]
    with progress():
        planish.compile(model_path(WORKLOADS[name].model, models), samples=feeds, threads=2).save(file)
        starters = {"one": partial(start_planish, file, 1), "two": partial(start_planish, file, 2)}
        starters["tenfold"] = partial(start_tenfold, starters["two"])
        one, two, tenfold = race(starters, feeds, rounds).values()
        small, large = (peak_megabytes(partial(run_all, starters[key], feeds)) for key in ("two", "tenfold"))
    print_row(name, *(f"{ratio:.2f}" for ratio in (one.ratio_to(two), tenfold.ratio_to(two), large / small)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload_options(parser, rounds=9)
    options = parser.parse_args()
    names = chosen_workloads(parser, options, DENSE)
    print_conditions(2, ["planish"])
    print(f"A second thread multiplies the peak by {peak(2) / peak(1):.2f}.\n")
    print_header(["workload"], ["gain of a second thread", "time of ten times the batch", "its memory"])
    with reporting(), scratch(options.models) as folder:
        for name in names:
            measure(name, options.models, options.rounds, folder / "engine")


if __name__ == "__main__":
    main()
