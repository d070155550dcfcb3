"""What it costs to build an engine, to load one, and to call one. Each figure is a median over fresh processes."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx
from report import print_conditions, print_header, print_row
from workloads import add_models_option, model_path

from planish.options import thread_count

# Each program prints seconds. The clocks of the first two start before planish is imported.
BUILD = """
import sys, time
start = time.perf_counter()
import planish
engine = planish.compile(sys.argv[1], tune="off")
print(time.perf_counter() - start)
engine.save(sys.argv[2])
"""
LOAD = """
import sys, time, warnings
start = time.perf_counter()
import planish
warnings.simplefilter("error", UserWarning)  # a rebuild is not a load
planish.load(sys.argv[1])
print(time.perf_counter() - start)
assert not {"onnx", "torch"} & set(sys.modules), "loading an engine imported onnx or torch"
"""
CALL = """
import sys, timeit
import numpy, planish
engine, feed = planish.compile(sys.argv[1]), {"x": numpy.ones((1, 16), "float32")}
print(sorted(timeit.repeat(lambda: engine.run(feed), number=2000, repeat=9))[4] / 2000)
"""
ONE_NODE = '<ir_version: 10, opset_import: ["" : 21]> one (float[n, 16] x) => (float[n, 16] y) { y = Relu(x) }'


def seconds(repeats: int, program: str, *paths: Path) -> float:
    def once() -> float:
        with tempfile.TemporaryDirectory() as empty:
            command, environment = [sys.executable, "-c", program, *paths], os.environ | {"PLANISH_CACHE": empty}
            return float(subprocess.check_output(command, env=environment))

    return statistics.median(once() for _ in range(repeats))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    add_models_option(parser)
    options = parser.parse_args()
    models = {"MiniLM-L6": model_path("minilm", options.models), "BERT-base": model_path("bert", options.models)}

    print_conditions(thread_count(None), ["planish", "llvmlite"])
    print_header(["in a fresh process"], ["time"])
    with tempfile.TemporaryDirectory() as folder:
        for name, model in models.items():
            time = seconds(options.repeats, BUILD, model, Path(folder, name))
            print_row(f'import planish and build {name} with `tune="off"`', f"{time:.2f} s")
        time = seconds(options.repeats, LOAD, Path(folder, "BERT-base"))
        print_row("import planish and load a saved BERT-base, without onnx or torch", f"{time:.2f} s")
        onnx.save(onnx.parser.parse_model(ONE_NODE), model := Path(folder, "one.onnx"))
        print_row("one warm run of a one-node model", f"{seconds(options.repeats, CALL, model) * 1e6:.1f} µs")


if __name__ == "__main__":
    main()
