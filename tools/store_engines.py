"""Save small engines, with feeds and results, that every later release must open. Those that exist are left alone.

Between them they hold every native operator, host steps, plugins, each precision, and every kind of port.
Add one whenever the format's vocabulary grows.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import onnx
import torch

import planish
from planish.serialization.engine_file import FORMAT

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path.insert(0, str(TESTS))
from runtime import stored_plugins  # noqa: E402
from tiny_decoders import tiny  # noqa: E402
from tiny_encoder import PACKABLE, encoder  # noqa: E402

HEADER = '<ir_version: 10, opset_import: ["" : 26, "stored" : 1, "ai.onnx.ml" : 3, "com.microsoft" : 1]>'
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
PARTS = """
    parts (float[n, 2] x, optional(seq(float[2])) given) => (halves, rows, surely, same) {
        minus = Neg(x)
        halves = SequenceConstruct(x, minus)
        surely = Optional(minus)
        same = Identity(given)
        rows = SplitToSequence(x)
    }"""
# Padding has a say here, so a Ragged batch runs row by row.
BACKWARDS = """
    backwards (float[b, t] x, bool[b, t] mask) => (y) <int64 one = {1}> { y = CumSum<reverse = 1>(x, one) }"""
WORDS = """
    words (int64[n] numbers) => (counts, parsed, matches, order, grams) {
        digits = Cast<to = 8>(numbers)
        parts, counts = StringSplit<delimiter = "0">(digits)
        upper = StringNormalizer<case_change_action = "UPPER">(digits)
        parsed = Cast<to = 1>(upper)
        matches = RegexFullMatch<pattern = "1.*">(digits)
        distinct, order = Unique(digits)
        grams = TfIdfVectorizer<
            mode = "TF", min_gram_length = 1, max_gram_length = 1, max_skip_count = 0, ngram_counts = [0],
            ngram_indexes = [0, 1], pool_int64s = [7, 105]>(numbers)
    }"""
LEARNED = """
    learned (float[n, 2] x, string[n] texts) => (scores, hot, best, places) <int64[1] one = {1}> {
        label, scores = ai.onnx.ml.TreeEnsembleClassifier<
            nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2], nodes_featureids = [1, 0, 0],
            nodes_modes = ["BRANCH_EQ", "LEAF", "LEAF"], nodes_values = [2.0, 0.0, 0.0], nodes_truenodeids = [1, 0, 0],
            nodes_falsenodeids = [2, 0, 0], class_treeids = [0, 0], class_nodeids = [1, 2], class_ids = [0, 0],
            class_weights = [0.25, 1.0], classlabels_int64s = [0, 1]>(x)
        words = com.microsoft.Tokenizer<mark = 0, mincharnum = 1, pad_value = "", separators = [" "]>(texts)
        hot = ai.onnx.ml.OneHotEncoder<cats_strings = ["a", "b"]>(words)
        best, places = TopK(x, one)
    }"""
MAPS = """
    maps (map(int64, float) given) => (named, numbers) {
        row = ai.onnx.ml.DictVectorizer<int64_vocabulary = [7, 3]>(given)
        named = ai.onnx.ml.ZipMap<classlabels_strings = ["b", "a"]>(row)
        numbers = ai.onnx.ml.CastMap<cast_to = "TO_STRING">(given)
    }"""
# Each product reads an input, so that no processor's rounding can change what is quantised.
LAYERS = """
    layers (float[n, 16] rows, float[n, 4, 3, 3] x) => (product, features) {
        product = MatMul(rows, weights)
        features = Conv(x, kernel)
    }"""
QUANTISED = """
    quantised (float[n, 16] rows) => (blocked, whole) <float step = {0.05}, uint8 zero = {120}> {
        few_bits = DequantizeLinear<axis = 0, block_size = 8>(nibbles, scales)
        blocked = MatMul(rows, few_bits)
        codes = QuantizeLinear(rows, step, zero)
        rounded = DequantizeLinear(codes, step, zero)
        weights = DequantizeLinear(bytes, step)
        whole = MatMul(rounded, weights)
    }"""
PLUGINS = """
    plugins (float[n, 2] rows, float[1, 3, h, 2] x) => (kept, scaled) {
        kept = stored.Above<limits = [0.0, -1.0]>(rows)
        scaled = stored.Scale<factor = 0.5>(x)
    }"""


class Tally(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x, gain, *, mode="sum"):
        self.total.add_(x.sum(0) * gain)
        return {"total": self.total * 2, "parts": [x + 1, x - 1]}


class Inverse(torch.nn.Module):
    def forward(self, x):
        return torch.linalg.inv(x), torch.linalg.vector_norm(torch.fft.fft(x), dim=1, dtype=torch.complex128)


class Accumulate(torch.nn.Module):
    def forward(self, terms, total):
        total.add_(terms["a"] * terms["b"][0])
        return total.sum(), None


def with_weights(text, **arrays):
    model = onnx.parser.parse_model(HEADER + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
    return model


def store(name, model, feed, runs_before=0, target="x86-64", pickled=False, **options):
    path = TESTS / "runtime" / "stored" / f"format{FORMAT}" / f"{name}.engine"
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    engine = planish.compile(with_weights(model) if isinstance(model, str) else model, target=target, **options)
    for _ in range(runs_before):
        engine.run(feed)
    engine.save(path)
    if pickled:
        path.with_suffix(".pickle").write_bytes(pickle.dumps(engine))
    if any(port.kind == "map" for port in engine.inputs):  # NumPy's files hold none, so a test of its own has the feed
        return
    np.savez(path.with_suffix(".feed.npz"), **feed)
    np.savez(path.with_suffix(".results.npz"), **engine.run(feed))


def store_generator(name, model, source=None, **options):
    if not (path := TESTS / "runtime" / "stored" / f"format{FORMAT}" / f"{name}.generator").exists():
        generator = planish.generation.compile(model, target="x86-64", **options)
        generator.save(path)
        logits = generator.start(source).extend(ids := [1, 5, 9, 3], all_logits=True)
        np.savez(path.with_suffix(".results.npz"), ids=ids, source=source or [], logits=logits)


def normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


rng = np.random.default_rng(0)
store("pictures", PICTURES, {"x": normal(2, 2, 4, 5)})
store(
    "control", CONTROL, {"x": np.float32([-3, 1, 2]), "count": 3, "flag": True, "square": np.float32([[1, 2], [3, 4]])}
)
store("lists", LISTS, {"pieces": list(np.float32([[1, 2], [3, 4]]))})
store("text", encoder(PACKABLE), {"ids": [[3, 1, 4], [9, 7, 7]], "mask": [[1, 1, 1], [1, 0, 0]]}, ragged="mask")
store("words", WORDS, {"numbers": [105, 7, 30, 7]})

layers = with_weights(LAYERS, weights=normal(16, 5), kernel=normal(3, 4, 2, 2))
feed = {"rows": normal(2, 16), "x": normal(2, 4, 3, 3)}
for precision in ("f16", "bf16", "int8"):
    store(precision, layers, feed, precision=precision, samples=[feed])
codes = rng.integers(-8, 8, (16, 5))
quantised = with_weights(QUANTISED, nibbles=codes.astype("int4"), scales=normal(2, 5), bytes=np.int8(codes * 15))
store("quantised", quantised, {"rows": normal(3, 16)})

stored_plugins.register()
store("plugins", PLUGINS, {"rows": normal(9, 2), "x": normal(1, 3, 4, 2)})
x = normal(2, 3)
store(
    "state",
    Tally(),
    {"x": x, "gain": x[0]},
    2,
    samples=[{"x": torch.tensor(x), "gain": torch.tensor(x[0]), "mode": "sum"}],
)
store("fallback", Inverse(), {"x": x[:, :2]}, samples=[(torch.tensor(x[:, :2]),)])
store("targets", LISTS, {"pieces": list(x)}, target=["x86-64", "aarch64", "sm_90"])
store("parts", PARTS, {"x": normal(3, 2), "given": list(normal(2, 2))})
store("backwards", BACKWARDS, {"x": x, "mask": x < np.inf}, ragged="mask", pickled=True)
store(
    "writes",
    Accumulate(),
    {"terms.a": x, "terms.b.0": x, "total": x.copy()},
    samples=[({"a": torch.tensor(x), "b": [torch.tensor(x)]}, torch.tensor(x))],
)
store("learned", LEARNED, {"x": np.float32([[3, 2], [0, 1]]), "texts": ["b c", "a"]})
store("maps", MAPS, {})
PRODUCT = "product (float[n, 64] x) => (y) { y = MatMul(x, weights) }"
store("rounded", with_weights(PRODUCT, weights=normal(64, 4)), {"x": normal(2, 64)}, precision="int8")
paired = with_weights(PRODUCT, weights=normal(64, 128) * np.logspace(-3, -1, 128, dtype=np.float32))
store("paired", paired, {"x": normal(2, 64)}, target="x86-64-v4-zen5", pickled=True)
small = {"vocab_size": 40, "hidden_size": 32, "num_hidden_layers": 1, "tie_word_embeddings": True}
store_generator("experts", tiny("mixtral", intermediate_size=8, num_local_experts=3, **small), precision="int4")
store_generator("translator", tiny("t5", num_decoder_layers=1, num_layers=1, d_ff=8, d_kv=4, d_model=8), [4, 7, 2])
