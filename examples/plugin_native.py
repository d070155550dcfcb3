"""A plugin in the kernel language. It runs natively on all threads, and its engine needs none of this file."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import planish
import planish.plugin as trtp


@trtp.register("example::GatedNorm")
def describe(x: trtp.TensorDesc, gain: trtp.TensorDesc, epsilon: float = 1e-5) -> trtp.TensorDesc:
    return x.like()


@trtp.aot_impl("example::GatedNorm")
def generate(k: trtp.Kernel, x, gain, epsilon, outputs):
    """Scale each row to unit root mean square, and gate it."""
    width = x.shape[-1]
    x, y = x.reshape(-1, width), outputs[0].reshape(-1, width)
    for row in k.parallel(x.shape[0]):
        squares = k.accumulator("sum")
        for i in k.vectors(width):
            squares.add(x[row, i] ** 2)
        scale = 1 / k.sqrt(squares.value / width + epsilon)
        for i in k.vectors(width):
            y[row, i] = x[row, i] * scale * k.sigmoid(gain[i])


MODEL = """
<ir_version: 10, opset_import: ["": 21, "example": 1]>
norm (float[batch, tokens, width] x, float[width] gain) => (float[batch, tokens, width] y) {
    y = example.GatedNorm (x, gain)
}
"""

ELSEWHERE = """
import numpy, planish
engine = planish.load("norm.planish")
numpy.save("y.npy", engine.run(dict(numpy.load("feed.npz")))["y"])
for step in engine.steps:
    print(f"{step.name}: {step.where}")
"""


def main():
    random = np.random.default_rng(0)
    x, gain = random.standard_normal((4, 50, 203), np.float32), random.standard_normal(203, np.float32)
    with tempfile.TemporaryDirectory() as folder:
        planish.compile(onnx.parser.parse_model(MODEL)).save(Path(folder, "norm.planish"))
        np.savez(Path(folder, "feed.npz"), x=x, gain=gain)
        subprocess.run([sys.executable, "-c", ELSEWHERE], cwd=folder, check=True)
        y = np.load(Path(folder, "y.npy"))

    want = x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-5) / (1 + np.exp(-gain))
    np.testing.assert_allclose(y, want, rtol=1e-5)


if __name__ == "__main__":
    main()
