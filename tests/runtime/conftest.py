import numpy as np
import onnx
import pytest
from onnx import numpy_helper


@pytest.fixture(scope="session")
def model():
    """Embeds tokens, masks them and projects them."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]>
        embed (int64[batch, tokens] ids, float[batch, tokens] mask) => (float[batch, tokens, 48] y, float[] total)
        <int64[1] last = {2}> {
            [lookup] rows = Gather(table, ids)
            spread = Unsqueeze(mask, last)
            masked = Mul(rows, spread)
            [project] y = MatMul(masked, projection)
            total = ReduceSum<keepdims = 0>(y)
        }""")
    rng = np.random.default_rng(0)
    for name, shape in [("table", (100, 64)), ("projection", (64, 48))]:
        model.graph.initializer.append(numpy_helper.from_array(rng.normal(size=shape).astype(np.float32), name))
    return model


@pytest.fixture(scope="session")
def make_feed():
    def make(batch=3, tokens=7):
        rng = np.random.default_rng([batch, tokens])
        return {"ids": rng.integers(0, 100, (batch, tokens)), "mask": rng.random((batch, tokens), np.float32)}

    return make


@pytest.fixture(scope="session")
def assert_right(model):
    table, projection = (numpy_helper.to_array(tensor) for tensor in model.graph.initializer[-2:])

    def check(engine, feed):
        want = (table[np.asarray(feed["ids"])] * np.asarray(feed["mask"], np.float32)[..., None]) @ projection
        np.testing.assert_allclose(engine.run(feed)["y"], want, rtol=1e-4, atol=1e-4, strict=True)

    return check
