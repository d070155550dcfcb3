"""The memory of fresh processes: one that builds an engine, those that load and run it, and onnxruntime's."""

import argparse
import multiprocessing
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from threading import Barrier

from report import print_conditions, print_header, print_row, scratch
from speed import start_row_by_row
from workloads import WORKLOADS, add_workload_options, chosen_workloads, model_path

import planish
from planish.cli.contenders import start_planish
from planish.cli.timing import Arrays, Runner
from planish.verify.rivals import start_onnxruntime

WORKERS = 4


def peak_megabytes(work: Callable[[], object]) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_peak_after, work).result()


def _peak_after(work: Callable[[], object]) -> float:
    work()
    return _megabytes("status", "VmHWM")


def _megabytes(file: str, field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self", file).read_text())[0]) * 1024 / 1e6


def shared_megabytes(start: Callable[[], Runner], feeds: Sequence[Arrays]) -> float:
    """What several workers hold between them, with each shared page counted once (PSS)."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(WORKERS, context) as processes:
        work = partial(_share_after, start, feeds, manager.Barrier(WORKERS))
        return sum(future.result() for future in [processes.submit(work) for _ in range(WORKERS)])


def _share_after(start: Callable[[], Runner], feeds: Sequence[Arrays], barrier: Barrier) -> float:
    run = start()
    run(feeds[0])
    barrier.wait()
    share = _megabytes("smaps_rollup", "Pss")
    barrier.wait()
    return share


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
    options = {"samples": feeds, "ragged": workload.mask, "threads": threads}
    ours, rival = partial(start_planish, engine, threads), partial(start_onnxruntime, model, threads)
    peaks = [
        peak_megabytes(partial(build, model, engine, **options)),
        peak_megabytes(partial(run_all, ours, feeds)),
        peak_megabytes(partial(run_all, rival, feeds)),
    ]
    by_row = workload.mask and peak_megabytes(partial(run_all, partial(start_row_by_row, rival, workload.mask), feeds))
    shared = [f"{shared_megabytes(start, feeds):.0f}" for start in (ours, rival)]
    print_row(name, f"{size:.0f}", *(f"{peak:.0f}" for peak in peaks), f"{by_row:.0f}" if by_row else "", *shared)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload_options(parser, rounds=None)
    options = parser.parse_args()
    names = chosen_workloads(parser, options)
    print_conditions(options.threads, ["planish", "onnxruntime"])
    peaks = ["model, MB", "building", "loaded", "onnxruntime", "the same, row by row"]
    print_header(["workload"], [*peaks, f"{WORKERS} workers", f"{WORKERS} of onnxruntime"])
    with scratch(options.models) as folder:
        for name in names:
            measure(name, options.models, options.threads, folder)


if __name__ == "__main__":
    main()
