"""Small models, and ways to look at the cache."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from planish.cache.store import MAPPED_BYTES

X = np.arange(8, dtype=np.float32).reshape(2, 4)
# So many rows of four make weights that are mapped.
MANY = MAPPED_BYTES // 16 + 1


def weights(seed=0, rows=4):
    return np.random.default_rng(seed).normal(size=(rows, 4)).astype(np.float32)


def model_of(nodes, inputs, constants, outputs=("y",)):
    """`inputs` has an element type and a shape for each name."""
    graph = helper.make_graph(
        nodes,
        "case",
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(np.dtype(t)), s) for n, (t, s) in inputs],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("test", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def product(w):
    return model_of([helper.make_node("MatMul", ["x", "w"], ["y"])], [("x", ("f4", ["n", 4]))], {"w": w})


def lookup(w):
    """y = w[x], which is quick to build however large w is."""
    return model_of([helper.make_node("Gather", ["w", "x"], ["y"])], [("x", ("i8", ["n"]))], {"w": w})


def save(model, path, data=None):
    """The weights go into the file `data`, if there is one."""
    options = {"save_as_external_data": True, "location": data, "size_threshold": 0} if data else {}
    onnx.save(model, path, **options)
    return Path(path)


def assert_looks_up(engine, w):
    rows = np.array([0, len(w) // 2, len(w) - 1])
    np.testing.assert_array_equal(engine.run({"x": rows})["y"], w[rows])


def overwrite(path, old, new):
    """Change some bytes of a file in place, behind the same size and date."""
    status, contents = path.stat(), path.read_bytes()
    assert old in contents and len(old) == len(new)
    path.write_bytes(contents.replace(old, new))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def files_in(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


def mapped_files(folder):
    """Their inodes, since one that was mapped before it got its name keeps showing none."""
    return {int(line.split()[4]) for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line}


def start_python(program, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def python(program, *arguments):
    with start_python(program, *arguments) as process:
        out, _ = process.communicate(timeout=120)
    assert process.returncode == 0
    return out
