"""Time every family of ONNX's operators beside onnxruntime, each operator alone in a model, through InferenceSession.

A ratio is planish's time over onnxruntime's. The cases are in operator_cases.py.
"""

import argparse
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
from operator_cases import FAMILIES, Case, cases_of
from report import print_conditions, print_header, print_row, scratch, session

import planish
from planish.cli.timing import wait_until_idle
from planish.numerics import Standard, compare
from planish.options import thread_count

TURN_SECONDS, LEAST_RUNS = 0.015, 3


@dataclass(frozen=True)
class Result:
    label: str
    ours: float
    theirs: float

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs


def disagreement(case: Case, got: list, wanted: list) -> str:
    if case.is_random:
        got, wanted = ([np.array([y.mean(), y.std()]) for y in outputs] for outputs in (got, wanted))
    standard = Standard(case.tolerance, lowered=case.rounds)
    return "; ".join(each.detail for a, b in zip(got, wanted) if (each := compare(a, b, standard)).differs)


def best_of_turn(runtime, feeds: list[dict]) -> float:
    moments = [time.perf_counter()]
    while len(moments) <= LEAST_RUNS or moments[-1] - moments[0] < TURN_SECONDS:
        for feed in feeds:
            runtime.run(None, feed)
        moments.append(time.perf_counter())
    return float(np.diff(moments).min()) / len(feeds)


def measure(case: Case, feeds: list[dict], threads: int, rounds: int) -> Result:
    model = case.model.SerializeToString()
    sessions = [session(runtime, model, threads) for runtime in (planish, onnxruntime)]
    if detail := disagreement(case, *(each.run(None, case.feed) for each in sessions)):
        sys.exit(f"{case.label}: a time means nothing where the results differ: {detail}")
    turns = []
    for each in sessions * rounds:
        if threads > 1:
            wait_until_idle()
        turns.append(best_of_turn(each, feeds))
    return Result(case.label, min(turns[::2]), min(turns[1::2]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help=f"some of: {', '.join(FAMILIES)}")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--threads", type=int, default=thread_count(None))
    parser.add_argument("--at-most", type=float, help="fail if a family's mean ratio is greater, and list such cases")
    parser.add_argument("--open-sizes", action="store_true", help="leave the inputs' larger sizes to run time")
    parser.add_argument("--cases", action="store_true", help="list every case")
    options = parser.parse_args()
    if unknown := [name for name in options.families if name not in FAMILIES]:
        parser.error(f"there is no family {unknown[0]!r}; the families are {', '.join(FAMILIES)}")
    onnxruntime.set_default_logger_severity(3)
    bound = options.at_most or float("inf")

    print_conditions(options.threads, ["planish", "onnxruntime"])
    print_header(["family", "its worst case"], ["cases", "mean ratio", "worst ratio"])
    listed, failed = [], []
    with scratch(Path(tempfile.gettempdir())):
        for name in options.families or FAMILIES:
            results = [measure(*each, options.threads, options.rounds) for each in cases_of(name, options.open_sizes)]
            mean = statistics.geometric_mean(result.ratio for result in results)
            worst = max(results, key=lambda result: result.ratio)
            print_row(name, worst.label, str(len(results)), f"{mean:.2f}", f"{worst.ratio:.2f}")
            listed += [result for result in results if options.cases or result.ratio > bound]
            failed += [name] * (mean > bound)
    if listed:
        print()
        print_header(["case"], ["planish, µs", "onnxruntime, µs", "ratio"])
        for result in listed:
            print_row(result.label, f"{result.ours * 1e6:.1f}", f"{result.theirs * 1e6:.1f}", f"{result.ratio:.2f}")
    if failed:
        sys.exit(f"\nThese take more than {bound} times onnxruntime's time: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
