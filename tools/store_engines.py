"""Save small engines, with feeds and results, that every later release must open. Run it once per file format.

Between them they hold every native operator, some host steps, and every kind of port.
"""

import sys
from pathlib import Path

import numpy as np
import onnx

import planish
from planish.runtime.engine_file import FORMAT

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path.insert(0, str(TESTS))
from tiny_encoder import PACKABLE, encoder  # noqa: E402

HEADER = '<ir_version: 10, opset_import: ["" : 26]>'
PICTURES = """
    pictures (float[n, 2, h, w] x) => (pooled, order, shares, bits, attended)
    <float[2, 2, 1, 2] kernel = {1, -2, 3, 0.5, -1, 2, 0.25, 4}, float[4] scales = {1, 1, 1.75, 2}, float[1] gain = {2},
     int64[1] two = {2}, int64 last = {-1}> {
        features = Conv<pads = [0, 1, 0, 0]>(x, kernel)
        large = Resize<mode = "linear">(features, "", scales)
        pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(large)
        normal = LayerNormalization(pooled, gain)
        best, order = TopK(normal, two)
        sums = CumSum(best, last)
        shares = Softmax(sums)
        half = Cast<to = 10>(x)
        bits = BitCast<to = 4>(half)
        attended = Attention<is_causal = 1>(x, x, x)
    }"""
CONTROL = """
    control (float[n] x, int64 count, bool flag, float[2, 2] square) => (rows, places, chosen, noise, determinant, text)
    <float one = {1}, bool yes = {1}, string[1] prefix = {"n="}> {
        last, rows = Loop(count, yes, x) <body = body (int64 i, bool go, float[n] a) => (go, b, a) { b = Add(a, one) }>
        places = NonZero(last)
        chosen = If(flag) <
            then_branch = twice () => (y) { y = Concat<axis = 0>(x, x) }, else_branch = once () => (z) { z = Neg(x) }>
        noise = RandomUniformLike<seed = 7.0>(x)
        determinant = Det(square)
        digits = Cast<to = 8>(count)
        joined = StringConcat(prefix, digits)
        same = Equal(joined, prefix)
        text = Cast<to = 7>(same)
    }"""
LISTS = """
    lists (seq(float[k]) pieces, optional(float[2]) extra) => (joined, has_extra) {
        joined = ConcatFromSequence<axis = 0>(pieces)
        has_extra = OptionalHasElement(extra)
    }"""


def store(name, model, feed, **options):
    folder = TESTS / "runtime" / "stored" / f"format{FORMAT}"
    folder.mkdir(parents=True, exist_ok=True)
    model = onnx.parser.parse_model(HEADER + model) if isinstance(model, str) else model
    engine = planish.compile(model, target="x86-64", **options)
    engine.save(folder / f"{name}.engine")
    np.savez(folder / f"{name}.feed.npz", **feed)
    np.savez(folder / f"{name}.results.npz", **engine.run(feed))


rng = np.random.default_rng(0)
store("pictures", PICTURES, {"x": rng.normal(size=(2, 2, 4, 5)).astype(np.float32)})
store(
    "control", CONTROL, {"x": np.float32([-3, 1, 2]), "count": 3, "flag": True, "square": np.float32([[1, 2], [3, 4]])}
)
store("lists", LISTS, {"pieces": list(np.float32([[1, 2], [3, 4]]))})
store("text", encoder(PACKABLE), {"ids": [[3, 1, 4], [9, 7, 7]], "mask": [[1, 1, 1], [1, 0, 0]]}, ragged="mask")
