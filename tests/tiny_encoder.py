"""One masked attention, with an ending that keeps padding out of the results or lets it in."""

import numpy as np
import onnx
from onnx import numpy_helper

ENCODER = """
    <ir_version: 10, opset_import: ["" : 23]>
    encoder (int64[b, t] ids, int64[b, t] mask) => (float[b, t, 8] hidden, float[b, 8] first)
    <int64[2] middle = {1, 2}, int64 zero = {0}, float one = {1}, float huge = {-1e30}, int64[1] second = {1}> {
        x = Gather(table, ids)
        y = MatMul(x, weights)
        keys = Transpose<perm = [0, 2, 1]>(y)
        scores = MatMul(y, keys)
        flags = Cast<to = 1>(mask)
        gaps = Sub(one, flags)
        bias = Mul(gaps, huge)
        spread = Unsqueeze(bias, second)
        masked = Add(scores, spread)
        shares = Softmax(masked)
        mixed = MatMul(shares, y)
        %s
        first = Gather<axis = 1>(hidden, zero)
    }"""
PACKABLE = "hidden = MatMul(mixed, weights)"
LEAKING = "[leak] mean = ReduceMean(mixed, second)  hidden = Sub(mixed, mean)"


def encoder(ending):
    model, rng = onnx.parser.parse_model(ENCODER % ending), np.random.default_rng(0)
    for name, shape in [("table", (10, 8)), ("weights", (8, 8))]:
        model.graph.initializer.append(numpy_helper.from_array(rng.normal(0, 0.5, shape).astype(np.float32), name))
    return model
