"""Time planish beside onnxruntime and OpenVINO, in float32, by the method of `planish bench`.

"speed-up" is the faster rival's time over planish's, and "error" the relative L2 distance from onnxruntime's outputs.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from report import print_conditions, print_header, print_row
from workloads import WORKLOADS, add_models_option, model_path

import planish
from planish.cli.contenders import start_onnxruntime
from planish.cli.terminal import progress, reporting
from planish.cli.timing import Arrays, Runner, race
from planish.options import thread_count


def start_planish(model: Path, threads: int, feeds: Sequence[Arrays], mask: str | None) -> Runner:
    return planish.compile(model, samples=feeds, threads=threads, ragged=mask).run


def start_row_by_row(start: Callable[[], Runner], mask: str) -> Runner:
    """A rival's best defence against padding: each row alone, cut to its length."""
    run = start()

    def run_rows(feed: Arrays) -> Arrays:
        pieces = defaultdict(list)
        for row, length in enumerate(feed[mask].sum(axis=1)):
            for name, array in run({name: x[row : row + 1, :length] for name, x in feed.items()}).items():
                pieces[name].append(array[0].copy())
        return {name: planish.Ragged(rows).to_padded() for name, rows in pieces.items()}

    return run_rows


def start_openvino(model: Path, threads: int, feeds: Sequence[Arrays]) -> Runner:
    import openvino

    core = openvino.Core()
    network = core.read_model(model)
    shapes = [{name: list(array.shape) for name, array in feed.items()} for feed in feeds]
    if shapes and shapes.count(shapes[0]) == len(shapes):  # it is fastest with fixed sizes
        network.reshape(shapes[0])
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    names = [output.any_name for output in network.outputs]
    return lambda feed: dict(zip(names, request.infer(feed).to_tuple()))


def measure(name: str, models: Path, threads: int, rounds: int) -> float:
    """Prints the workload's row and gives its speed-up."""
    workload = WORKLOADS[name]
    model, feeds = model_path(workload.model, models), workload.feeds()
    rivals_of = {
        "onnxruntime": partial(start_onnxruntime, model, threads),
        "openvino": partial(start_openvino, model, threads, () if workload.mask else feeds),
    }
    if workload.mask:
        rivals_of = {name: partial(start_row_by_row, start, workload.mask) for name, start in rivals_of.items()}
    starters = {"planish": partial(start_planish, model, threads, feeds, workload.mask), **rivals_of}
    with progress():
        timings = race(starters, feeds, rounds)
    errors = {runtime: timing.error_from(timings["onnxruntime"]) for runtime, timing in timings.items()}
    if wrong := {runtime: error for runtime, error in errors.items() if error > workload.tolerance}:
        sys.exit(f"{name}: a time means nothing with these errors: {wrong}")
    ours, *rivals = timings.values()
    speed_up = min(rivals, key=lambda rival: rival.seconds).ratio_to(ours)
    times = [f"{timing.seconds * 1e3:.2f}" for timing in timings.values()]
    print_row(name, workload.description, *times, f"{speed_up:.2f}", f"{errors['planish']:.0e}")
    return speed_up


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"by default all: {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--threads", type=int, default=thread_count(None))
    add_models_option(parser)
    options = parser.parse_args()
    names = options.workloads or list(WORKLOADS)
    if unknown := [name for name in names if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]!r}")
    for name in names:  # exporting is noisy, so it comes before the table
        model_path(WORKLOADS[name].model, options.models)

    print_conditions(options.threads, ["planish", "onnxruntime", "openvino"])
    print_header(["workload", "what it is"], ["planish, ms", "onnxruntime, ms", "OpenVINO, ms", "speed-up", "error"])
    with reporting():
        speed_ups = [measure(name, options.models, options.threads, options.rounds) for name in names]
    print(f"\nThe geometric mean of the speed-ups is {statistics.geometric_mean(speed_ups):.2f}.\n")


if __name__ == "__main__":
    main()
