"""Tiny models with the inputs and outputs of those that the manual names."""

import numpy as np
import onnx
from onnx import numpy_helper

_TEXT_ENCODER = """
    <ir_version: 10, opset_import: ["" : 21]>
    encoder (int64[batch, tokens] input_ids, int64[batch, tokens] attention_mask, int64[batch, tokens] token_type_ids)
        => (float[batch, tokens, 384] last_hidden_state)
    <float one = {1}, float huge = {-1e30}, int64[1] second = {1}> {
        word = Gather(words, input_ids)
        type = Gather(types, token_type_ids)
        x = Add(word, type)
        keys = Transpose<perm = [0, 2, 1]>(x)
        scores = MatMul(x, keys)
        flags = Cast<to = 1>(attention_mask)
        gaps = Sub(one, flags)
        bias = Mul(gaps, huge)
        spread = Unsqueeze(bias, second)
        masked = Add(scores, spread)
        shares = Softmax(masked)
        mixed = MatMul(shares, x)
        last_hidden_state = MatMul(mixed, weights)
    }"""
_CLASSIFIER = """
    <ir_version: 10, opset_import: ["" : 21]>
    classifier (float[batch, 3, h, w] x) => (float[batch, 10] y) {
        pooled = GlobalAveragePool(x)
        flat = Flatten(pooled)
        [classifier] y = MatMul(flat, weights)
    }"""


def _model(text, **shapes):
    model, rng = onnx.parser.parse_model(text), np.random.default_rng(0)
    for name, shape in shapes.items():
        model.graph.initializer.append(numpy_helper.from_array(rng.normal(0, 0.5, shape).astype(np.float32), name))
    return model


def text_encoder():
    return _model(_TEXT_ENCODER, words=(30522, 8), types=(2, 8), weights=(8, 384))


def classifier():
    return _model(_CLASSIFIER, weights=(3, 10))


def texts():
    ids = np.array([[101, 7592, 102, 0, 0], [101, 2088, 999, 999, 102]])
    return {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": np.zeros_like(ids)}


def pictures(seed=0):
    return {"x": np.random.default_rng(seed).random((1, 3, 224, 224), np.float32)}
