"""Time planish beside onnxruntime and OpenVINO, by the method of `planish bench`.

"speed-up" is the faster rival's time over planish's, and "error" the relative L2 distance from onnxruntime's outputs.
"of peak" counts the products' operations, on real tokens and by the direct method.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from chart import chart, summary
from report import peak, print_conditions, print_header, print_row, scratch
from workloads import FIRST_SET, SECOND_SET, WORKLOADS, add_workload_options, chosen_workloads, model_path

import planish
from planish.cli.contenders import start_openvino, start_planish
from planish.cli.terminal import progress, reporting
from planish.cli.timing import Arrays, Runner, Timing, race
from planish.verify.rivals import start_onnxruntime

BF16_TOLERANCE = 5e-2
SETS = {"First set": FIRST_SET, "Second set": SECOND_SET}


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


def only_shapes(feeds: Sequence[Arrays]) -> dict[str, tuple[int, ...]]:
    """Nothing, if they differ from feed to feed."""
    first, *others = ({name: array.shape for name, array in feed.items()} for feed in feeds)
    return first if all(shapes == first for shapes in others) else {}


def measure(name: str, models: Path, threads: int, rounds: int, precision: str, file: Path) -> float:
    """Prints the workload's row and gives its speed-up."""
    workload = WORKLOADS[name]
    model, feeds = model_path(workload.model, models), workload.feeds()
    with progress():
        engine = planish.compile(model, samples=feeds, threads=threads, ragged=workload.mask, precision=precision)
        engine.save(file)
        shapes, outputs = {} if workload.mask else only_shapes(feeds), list(engine.run(feeds[0]))
        rivals_of = {
            "onnxruntime": partial(start_onnxruntime, model, threads),
            "openvino": partial(start_openvino, model, threads, shapes, outputs, precision),
        }
        if not workload.suits_openvino:
            del rivals_of["openvino"]
        if workload.mask:
            rivals_of = {name: partial(start_row_by_row, start, workload.mask) for name, start in rivals_of.items()}
        operations = statistics.mean(sum(entry.operations for entry in engine.profile(feed)) for feed in feeds)
        timings = race({"planish": partial(start_planish, file, threads), **rivals_of}, feeds, rounds)
    truth = timings["onnxruntime"]
    if workload.truth:
        truth = Timing(list(map(start_onnxruntime(model_path(workload.truth, models), threads), feeds)))
    errors = {runtime: timing.error_from(truth) for runtime, timing in timings.items()}
    tolerance = workload.tolerance if precision == "f32" else max(workload.tolerance, BF16_TOLERANCE)
    if wrong := {runtime: error for runtime, error in errors.items() if error > tolerance}:
        sys.exit(f"{name}: a time means nothing with these errors: {wrong}")
    ours, *rivals = timings.values()
    speed_up = min(rivals, key=lambda rival: rival.seconds).ratio_to(ours)
    times = [f"{timing.seconds * 1e3:.2f}" for timing in timings.values()] + ["fails"] * (2 - len(rivals))
    share = operations / ours.seconds / peak(threads)
    print_row(name, workload.description, *times, f"{speed_up:.2f}", f"{share:.0%}", f"{errors['planish']:.0e}")
    return speed_up


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload_options(parser)
    parser.add_argument("--precision", choices=["f32", "bf16"], default="f32", help="onnxruntime has only f32")
    parser.add_argument("--chart", type=Path, help="where to draw the speed-ups, as SVG")
    options = parser.parse_args()
    names = chosen_workloads(parser, options, list(WORKLOADS))

    print_conditions(options.threads, ["planish", "onnxruntime", "openvino"])
    print(f"The float32 peak is {peak(options.threads) / 1e9:.0f} GFLOP/s.\n")
    figures, speed_ups = ["planish, ms", "onnxruntime, ms", "OpenVINO, ms", "speed-up", "of peak", "error"], {}
    for title, members in SETS.items():
        if chosen := [name for name in names if name in members]:
            print_header(["workload", "what it is"], figures)
            with reporting(), scratch(options.models) as folder:
                settings = options.models, options.threads, options.rounds, options.precision, folder / "engine"
                own = speed_ups[title] = {WORKLOADS[name].description: measure(name, *settings) for name in chosen}
            print(f"\n{summary(title, own)}.\n")
    if options.chart:
        options.chart.write_text(chart(speed_ups))


if __name__ == "__main__":
    main()
