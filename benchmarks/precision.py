"""Speed, error and size of each precision, beside planish's own float32.

"on samples" is `engine.accuracy`, and "unseen" the greatest error on texts that the build was not given.
"top 10" is the share of each paragraph's ten nearest neighbours, by mean-pooled embedding, that float32 finds too.
"""

import argparse
import math
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from report import print_conditions, print_header, print_row, scratch
from workloads import MASK, add_models_option, model_path, paragraphs, texts

import planish
from planish.cli.contenders import start_planish
from planish.cli.terminal import progress, reporting
from planish.cli.timing import race, relative_error
from planish.options import thread_count
from planish.serialization.engine_file import EngineFile

MODES: dict[str, dict[str, Any]] = {
    "f32": {},
    "bf16": {"precision": "bf16"},
    "f16": {"precision": "f16"},
    "int8": {"precision": "int8"},
    "auto": {"precision": "auto"},
    "auto, 1e-6": {"precision": "auto", "tolerance": 1e-6},
}
# With each one's batch, and its numbers of samples and of unseen feeds.
MODELS = {"minilm": ("MiniLM-L6", 8, 2, 4), "bert": ("BERT-base", 1, 4, 16)}
TOKENS, NEIGHBOURS = 128, 10
# A text runs on into the paragraphs that begin the next ones, so this many lie between the samples and the unseen.
GAP = 16


def neighbours(engine: planish.Engine) -> list[set[int]]:
    pooled = []
    for feed in paragraphs(8, 32, by_length=True):
        (hidden,) = engine.run(feed).values()
        pooled.append((hidden * feed[MASK][..., None]).sum(axis=1))
    embeddings = np.concatenate(pooled)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    similarities = embeddings @ embeddings.T
    np.fill_diagonal(similarities, -np.inf)
    return [set(row) for row in np.argsort(-similarities)[:, :NEIGHBOURS].tolist()]


def packed_bytes(path: Path) -> int:
    file = EngineFile.open(path)
    packings = [weight.packing for weight in file.executable(file.targets[0]).weights]
    return sum(math.prod(packing.packed_shape) * packing.dtype.itemsize for packing in packings)


def measure(name: str, models: Path, folder: Path, threads: int, rounds: int) -> None:
    title, batch, sample_count, unseen_count = MODELS[name]
    feeds = texts(sample_count + GAP // batch + unseen_count, batch, TOKENS)
    samples, unseen = feeds[:sample_count], feeds[-unseen_count:]
    files, cells, outputs, nearest = {mode: folder / f"{i}.planish" for i, mode in enumerate(MODES)}, {}, {}, {}
    with progress():
        for mode, options in MODES.items():
            engine = planish.compile(model_path(name, models), samples=samples, threads=threads, **options)
            engine.save(files[mode])
            outputs[mode] = [array for feed in unseen for array in engine.run(feed).values()]
            nearest[mode] = neighbours(engine) if name == "minilm" else []
            shared = [len(ours & right) / NEIGHBOURS for ours, right in zip(nearest[mode], nearest["f32"])]
            types = Counter(step.dtype.name for step in engine.steps if step.name == "matmul")
            cells[mode] = (
                ", ".join(f"{count} {dtype}" for dtype, count in types.most_common()),
                f"{max(engine.accuracy.values(), default=0):.1e}",
                f"{max(map(relative_error, outputs[mode], outputs['f32'])):.1e}",
                f"{np.mean(shared):.1%}" if shared else "",
                *(f"{size / 1e6:.0f}" for size in (packed_bytes(files[mode]), files[mode].stat().st_size)),
            )
        timings = race(
            {mode: partial(start_planish, file, threads) for mode, file in files.items()}, samples[:2], rounds
        )
    for mode, timing in timings.items():
        layers, *figures = cells[mode]
        speed = f"{timing.seconds * 1e3:.1f}", f"{timings['f32'].ratio_to(timing):.2f}"
        print_row(f"{title}, {batch} x {TOKENS}", mode, layers, *speed, *figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"by default all: {', '.join(MODELS)}")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--threads", type=int, default=thread_count(None))
    add_models_option(parser)
    options = parser.parse_args()
    names = options.names or list(MODELS)
    if unknown := [name for name in names if name not in MODELS]:
        parser.error(f"there is no model {unknown[0]!r}")
    for name in names:  # exporting is noisy, so it comes before the table
        model_path(name, options.models)

    print_conditions(options.threads, ["planish"])
    figures = ["ms", "speed-up", "error on samples", "unseen", "top 10", "packed weights, MB", "file, MB"]
    print_header(["model", "precision", "matmuls"], figures)
    with reporting(), scratch(options.models) as folder:
        for name in names:
            measure(name, options.models, folder, options.threads, options.rounds)


if __name__ == "__main__":
    main()
