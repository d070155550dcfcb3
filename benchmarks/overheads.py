"""What it costs to call an engine, and to have its weights mapped from the cache and not in huge pages of its own."""

import argparse
import timeit
from functools import partial

import numpy as np
import onnx
from report import print_conditions, print_header, print_row, scratch
from workloads import add_models_option, model_path, texts

import planish
from planish.cli.contenders import start_planish
from planish.cli.timing import race
from planish.options import thread_count

ONE_NODE = '<ir_version: 10, opset_import: ["" : 21]> one (float[n, 16] x) => (float[n, 16] y) { y = Relu(x) }'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=25)
    add_models_option(parser)
    options, threads = parser.parse_args(), thread_count(None)
    model = model_path("bert", options.models)

    print_conditions(threads, ["planish"])
    print_header(["BERT-base"], ["mapped, ms", "huge pages, ms", "ratio"])
    with scratch(options.models) as folder:
        planish.compile(model).save(file := folder / "engine")
        starters = {str(cache): partial(start_planish, file, threads, cache=cache) for cache in (True, False)}
        for tokens in (16, 128):
            mapped, own = race(starters, texts(3, 1, tokens), options.rounds).values()
            times = (f"{timing.seconds * 1e3:.2f}" for timing in (mapped, own))
            print_row(f"1 x {tokens} tokens", *times, f"{mapped.ratio_to(own):.2f}")
        engine, feed = planish.compile(onnx.parser.parse_model(ONE_NODE)), {"x": np.ones((1, 16), np.float32)}
        seconds = np.median(timeit.repeat(lambda: engine.run(feed), number=2000, repeat=9)) / 2000
    print(f"\nOne warm run of a one-node model takes {seconds * 1e6:.1f} µs.\n")


if __name__ == "__main__":
    main()
