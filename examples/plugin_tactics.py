"""A plugin with three tactics: a slow one, a fast one, and a faster one that is wrong. The build keeps the second."""

import numpy as np
import onnx

import planish
import planish.plugin as trtp

PLAIN, RUNNING, CARELESS = 1, 2, 3


@trtp.register("example::MovingSum")
def describe(x: trtp.TensorDesc, window: int) -> trtp.TensorDesc:
    y = x.like()
    y.shape_expr[0] -= window - 1
    return y


@trtp.autotune("example::MovingSum")
def offer(x, outputs):
    # The first candidate is the one that the others are checked against.
    return [trtp.AutoTuneCombination("FP32, FP32", tactics=[PLAIN, RUNNING, CARELESS])]


@trtp.impl("example::MovingSum")
def compute(x, window, outputs, tactic):
    x, y = np.asarray(x), np.asarray(outputs[0])
    if tactic == PLAIN:
        for i in range(len(y)):
            y[i] = x[i : i + window].sum()
    elif tactic == RUNNING:
        totals = np.concatenate([[0], x.cumsum(dtype=np.float64)])
        y[:] = totals[window:] - totals[:-window]
    else:
        y[:] = x[: len(y)] * window


MODEL = """
<ir_version: 10, opset_import: ["": 21, "example": 1]>
smooth (float[n] x) => (float[m] y) {
    y = example.MovingSum <window = 16> (x)
}
"""


def main():
    x = np.random.default_rng(0).standard_normal(5000, np.float32)
    engine = planish.compile(onnx.parser.parse_model(MODEL), samples=[{"x": x}])  # warns that tactic 3 is dropped

    np.testing.assert_allclose(engine.run({"x": x})["y"], np.convolve(x, np.ones(16), "valid"), atol=1e-4)
    for step in engine.steps:
        print(f"{step.name}: tactic {step.tactic}")


if __name__ == "__main__":
    main()
