"""The peak memory of a fresh process that builds an engine, of one that loads and runs it, and of onnxruntime's."""

import argparse
import multiprocessing
import re
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from report import print_conditions, print_header, print_row
from speed import start_row_by_row
from workloads import WORKLOADS, add_workload_options, chosen_workloads, model_path

import planish
from planish.cli.contenders import start_planish
from planish.cli.timing import Arrays, Runner
from planish.verify.rivals import start_onnxruntime


def peak_megabytes(work: Callable[[], object]) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_peak_after, work).result()


def _peak_after(work: Callable[[], object]) -> float:
    work()
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def build(model: Path, engine: Path, **options: object) -> None:
    planish.compile(model, **options).save(engine)


def run_all(start: Callable[[], Runner], feeds: Sequence[Arrays]) -> None:
    run = start()
    for feed in [*feeds, *feeds]:
        run(feed)


def measure(name: str, models: Path, threads: int, folder: Path) -> None:
    workload, engine = WORKLOADS[name], folder / "engine"
    model, feeds = model_path(workload.model, models), workload.feeds()
    size = sum(path.stat().st_size for path in model.parent.glob(f"{model.name}*") if path.suffix != ".json") / 1e6
    options = {"samples": feeds, "ragged": workload.mask, "threads": threads, "timing_cache": folder / name}
    rival = partial(start_onnxruntime, model, threads)
    peaks = [
        peak_megabytes(partial(build, model, engine, **options)),
        peak_megabytes(partial(run_all, partial(start_planish, engine, threads), feeds)),
        peak_megabytes(partial(run_all, rival, feeds)),
    ]
    by_row = workload.mask and peak_megabytes(partial(run_all, partial(start_row_by_row, rival, workload.mask), feeds))
    print_row(name, f"{size:.0f}", *(f"{peak:.0f}" for peak in peaks), f"{by_row:.0f}" if by_row else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload_options(parser, rounds=None)
    options = parser.parse_args()
    names = chosen_workloads(parser, options)
    print_conditions(options.threads, ["planish", "onnxruntime"])
    print_header(["workload"], ["model, MB", "building", "loaded", "onnxruntime", "the same, row by row"])
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            measure(name, options.models, options.threads, Path(folder))


if __name__ == "__main__":
    main()
