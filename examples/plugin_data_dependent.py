"""A plugin whose output's size depends on the data, in an engine that is saved and loaded."""

import tempfile
from pathlib import Path

import numpy as np
import onnx

import planish
import planish.plugin as trtp


@trtp.register("example::KeepConfident")
def describe(rows: trtp.TensorDesc, threshold: float) -> tuple[trtp.TensorDesc, trtp.TensorDesc]:
    count = trtp.size_tensor(opt=rows.shape_expr[0] // 2, upper_bound=rows.shape_expr[0])
    kept = rows.like()
    kept.shape_expr[0] = count.expr()
    return kept, count


@trtp.impl("example::KeepConfident")
def compute(rows, threshold, outputs):
    rows, kept, count = map(np.asarray, (rows, *outputs))
    chosen = rows[rows[:, 0] > threshold]
    kept[: len(chosen)] = chosen  # it has room for the upper bound
    count[...] = len(chosen)


MODEL = """
<ir_version: 10, opset_import: ["": 21, "example": 1]>
detect (float[n, 5] rows) => (float[m, 5] y) {
    kept = example.KeepConfident <threshold = 0.5> (rows)
    y = Sqrt (kept)
}
"""


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "detect.planish")
        planish.compile(onnx.parser.parse_model(MODEL)).save(path)
        engine = planish.load(path)  # another program would import this module first

    for size in (0, 1, 100):
        rows = np.random.default_rng(size).random((size, 5), np.float32)
        y = engine.run({"rows": rows})["y"]
        np.testing.assert_allclose(y, np.sqrt(rows[rows[:, 0] > 0.5]), rtol=1e-6)
        print(f"kept {len(y)} of {size} rows")


if __name__ == "__main__":
    main()
