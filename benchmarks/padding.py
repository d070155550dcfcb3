"""What removing padding costs where there is none, and that time follows the real tokens where there is much."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from report import print_conditions, print_header, print_row
from workloads import MASK, add_models_option, model_path, texts

import planish
from planish.cli.terminal import progress
from planish.cli.timing import Arrays, Runner, race
from planish.options import thread_count


def start(model: Path, mask: str | None, feed: Arrays) -> Runner:
    """Each contender has a feed of its own."""
    engine = planish.compile(model, ragged=mask)
    return lambda _: engine.run(feed)


def batch_of(*lengths: int) -> Arrays:
    ids = planish.Ragged([np.full(length, 1000) for length in lengths]).to_padded()
    return {"input_ids": ids, MASK: np.sign(ids), "token_type_ids": np.zeros_like(ids)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    add_models_option(parser)
    options = parser.parse_args()
    model = model_path("minilm", options.models)
    [query], [dense] = texts(1, 1, 16), texts(1, 8, 128)
    comparisons = {
        "1 x 16 tokens, no padding; against the plain engine": (query, None, query),
        "8 x 128 tokens, no padding; against the plain engine": (dense, None, dense),
        "one row of 512 tokens among 255 of 14; against 255 of 16": (
            batch_of(512, *[14] * 255),
            MASK,
            batch_of(*[16] * 255),
        ),
    }
    print_conditions(thread_count(None), ["planish"])
    print_header(["MiniLM-L6 with `ragged=`"], ["ms", "the other, ms", "ratio"])
    for description, (feed, other_mask, other_feed) in comparisons.items():
        starters = {"ours": partial(start, model, MASK, feed), "other": partial(start, model, other_mask, other_feed)}
        with progress():
            ours, other = race(starters, [{}], options.rounds).values()
        print_row(description, f"{ours.seconds * 1e3:.2f}", f"{other.seconds * 1e3:.2f}", f"{ours.ratio_to(other):.2f}")


if __name__ == "__main__":
    main()
