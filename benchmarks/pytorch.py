"""Time the engine that is built from each PyTorch module beside the one from its ONNX file, as `planish bench` does.

"ratio" is the first time over the second, and "error" the relative L2 distance between their outputs.
"""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from exports import TextEncoder, recipe
from report import print_conditions, print_header, print_row
from workloads import WORKLOADS, add_models_option, model_path

import planish
from planish.cli.terminal import progress, reporting
from planish.cli.timing import Arrays, Runner, race
from planish.options import thread_count

NAMES = ["minilm-dense", "bert-dense", "resnet50", "vit", "unet"]


def exported(model: str) -> torch.export.ExportedProgram:
    """MiniLM's ONNX file is a published one, so it has no recipe of its own."""
    if model == "minilm":
        module, feed = TextEncoder("sentence-transformers/all-MiniLM-L6-v2"), WORKLOADS["minilm-dense"].feeds()[0]
        axes = {0: torch.export.Dim("batch", max=256), 1: torch.export.Dim("tokens", max=512)}
    else:
        module, [feed], axes = recipe(model)
    example = {name: torch.from_numpy(array) for name, array in feed.items()}
    return torch.export.export(module.eval(), (), example, dynamic_shapes=dict.fromkeys(feed, axes))


def start(source: str | Path, threads: int, feeds: Sequence[Arrays], tune: str) -> Runner:
    """From a module's name or an ONNX file. The two routes name the one output differently."""
    model = source if isinstance(source, Path) else exported(source)
    engine = planish.compile(model, samples=feeds, threads=threads, tune=tune, fallback=False)
    return lambda feed: dict(zip(["output"], engine.run(feed).values(), strict=True))


def measure(name: str, models: Path, threads: int, rounds: int, tune: str) -> None:
    workload = WORKLOADS[name]
    sources = {"module": workload.model, "onnx": model_path(workload.model, models)}
    feeds = workload.feeds()
    with progress():
        starters = {route: partial(start, source, threads, feeds, tune) for route, source in sources.items()}
        ours, theirs = race(starters, feeds, rounds).values()
    if (error := ours.error_from(theirs)) > workload.tolerance:
        sys.exit(f"{name}: a time means nothing with an error of {error}")
    times = [f"{timing.seconds * 1e3:.2f}" for timing in (ours, theirs)]
    print_row(name, workload.description, *times, f"{ours.ratio_to(theirs):.2f}", f"{error:.0e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"by default all: {', '.join(NAMES)}")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--threads", type=int, default=thread_count(None))
    parser.add_argument("--tune", default="quick")
    add_models_option(parser)
    options = parser.parse_args()
    names = options.workloads or NAMES
    if unknown := [name for name in names if name not in NAMES]:
        parser.error(f"there is no workload {unknown[0]!r}")
    for name in names:  # exporting is noisy, so it comes before the table
        model_path(WORKLOADS[name].model, options.models)

    print_conditions(options.threads, ["planish", "torch"])
    print_header(["workload", "what it is"], ["from the module, ms", "from ONNX, ms", "ratio", "error"])
    with reporting():
        for name in names:
            measure(name, options.models, options.threads, options.rounds, options.tune)


if __name__ == "__main__":
    main()
