"""A plugin that works along the channels, and so is faster when they come last. The build finds that out."""

import numpy as np
import onnx

import planish
import planish.plugin as trtp


@trtp.register("example::BestClass")
def describe(scores: trtp.TensorDesc) -> trtp.TensorDesc:
    classes = scores.like()
    classes.shape_expr[1] = 1
    classes.dtype = np.int64
    return classes


@trtp.autotune("example::BestClass")
def offer(scores, outputs):
    return [trtp.AutoTuneCombination("FP32, INT64", "LINEAR|HWC")]


@trtp.impl("example::BestClass")
def compute(scores, outputs):
    # The axes are [batch, channels, height, width] in either layout. Only the strides differ.
    np.argmax(np.asarray(scores), axis=1, keepdims=True, out=np.asarray(outputs[0]))


MODEL = """
<ir_version: 10, opset_import: ["": 21, "example": 1]>
segment (float[n, 8, h, w] features, float[256, 8, 1, 1] weights) => (int64[n, 1, h, w] classes) {
    scores = Conv (features, weights)
    classes = example.BestClass (scores)
}
"""


def main():
    random = np.random.default_rng(0)
    features = random.integers(-9, 9, (1, 8, 64, 64)).astype(np.float32)
    weights = random.integers(-9, 9, (256, 8, 1, 1)).astype(np.float32)
    model = onnx.parser.parse_model(MODEL)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    engine = planish.compile(model, samples=[{"features": features}])

    want = np.einsum("nchw,kc->nkhw", features, weights[:, :, 0, 0]).argmax(1, keepdims=True)
    np.testing.assert_array_equal(engine.run({"features": features})["classes"], want)
    for step in engine.steps:
        print(f"{step.name}: {step.layout}")


if __name__ == "__main__":
    main()
