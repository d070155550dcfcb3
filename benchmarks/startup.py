"""Seconds from a fresh process to the first answer of an `InferenceSession`, imports included, beside onnxruntime.

"first" has an empty cache, and "again" the one that this left. "other weights" is then a copy with changed weights.
"""

import argparse
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from report import print_conditions, print_header, print_row, scratch
from workloads import WORKLOADS, add_workload_options, chosen_workloads, model_path

USUAL = ["minilm-query", "minilm-int8", "bert-dense", "resnet50", "vit", "unet", "piper"]
PROGRAM = """
import importlib, sys, time, numpy
package, model, feed, threads = sys.argv[1:]
feed, start = dict(numpy.load(feed)), time.perf_counter()
runtime = importlib.import_module(package)
options = runtime.SessionOptions()
options.intra_op_num_threads = int(threads)
runtime.InferenceSession(model, options).run(None, feed)
print(time.perf_counter() - start)
"""


def save_with_other_weights(model: Path, copy: Path) -> None:
    proto = onnx.load(model)
    for tensor in proto.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and np.prod(tensor.dims) > 8:  # a smaller one may be a setting
            tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * 1.01, tensor.name))
    onnx.save(proto, copy)


def one_round(model: Path, other: Path, feed: Path, threads: int) -> list[float]:
    starts = [("onnxruntime", model), ("planish", model), ("planish", model), ("planish", other)]
    with scratch(feed.parent):
        commands = ([sys.executable, "-c", PROGRAM, *start, feed, str(threads)] for start in starts)
        return [float(subprocess.check_output(command)) for command in commands]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload_options(parser, rounds=3)
    options = parser.parse_args()
    names, rows = chosen_workloads(parser, options, USUAL), []
    print_conditions(options.threads, ["planish", "onnxruntime"])
    print_header(["workload"], ["onnxruntime, s", "first, s", "again, s", "other weights, s"])
    with scratch(options.models) as folder:
        for name in names:
            model = model_path(WORKLOADS[name].model, options.models)
            save_with_other_weights(model, other := folder / "other.onnx")
            np.savez(feed := folder / "feed.npz", **WORKLOADS[name].feeds()[0])
            rows.append(np.median([one_round(model, other, feed, options.threads) for _ in range(options.rounds)], 0))
            print_row(name, *(f"{seconds:.2f}" for seconds in rows[-1]))
    peer, first, again, other = map(statistics.geometric_mean, zip(*rows))
    print(
        f"\nAs geometric means of onnxruntime's time: {first / peer:.1f}, {again / peer:.2f} and {other / peer:.1f}.\n"
    )


if __name__ == "__main__":
    main()
