"""What onnxruntime's optimisers fuse, taken apart again: lowering makes its own fusions."""

from collections.abc import Callable, Sequence
from typing import Any

from onnx import TensorProto

from planish.errors import UnsupportedError
from planish.frontends.onnx.operators import activations
from planish.frontends.onnx.operators.common import MICROSOFT, rows_of
from planish.frontends.onnx.operators.norms import layer_normalization, rms_normalization
from planish.frontends.onnx.operators.products import gemm
from planish.frontends.onnx.reading import dtype_of
from planish.frontends.onnx.registry import CONVERTERS, attributes_of, onnx_op
from planish.frontends.shared import basics
from planish.frontends.shared.basics import expect_floats, mat_mul, widen
from planish.frontends.shared.convolution import conv
from planish.frontends.shared.statistics import mean
from planish.ir.graph import Value
from planish.ir.types import F32, I32
from planish.ops.build import apply, axis_of, cast, full, move_axis, reduce, sliced
from planish.ops.checks import expect, require_broadcastable

_ACTIVATIONS = {
    "Clip", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "ParametricSoftplus", "Relu", "ScaledTanh", "Selu",
    "Sigmoid", "Softplus", "Softsign", "Tanh", "ThresholdedRelu",
}  # fmt: skip


def _plus(x: Value, *terms: Value | None) -> Value:
    for term in terms:
        if term is not None:
            require_broadcastable(term.shape, x.shape)
            x = x + term
    return x


onnx_op("Gelu", domain=MICROSOFT)(lambda x: basics.gelu(x))
onnx_op("BiasGelu", domain=MICROSOFT)(lambda x, bias: basics.gelu(_plus(x, bias)))


@onnx_op("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return basics.gelu(_plus(x, bias), approximate="tanh")


@onnx_op("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return activations.swish(x, alpha=alpha)


def _activation(name: str) -> tuple[Callable[..., Value], list[str]]:
    """Find an activation, with the names of its parameters in the order in which a fused node lists them."""
    if name and name not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation {name!r} is not supported")
    versions = CONVERTERS["", name or "Identity"]
    oldest = versions[min(versions)]  # a later Clip has operands for its limits
    return oldest.function, list(oldest.attributes)


@onnx_op("FusedConv", domain=MICROSOFT)
@attributes_of(conv)
def fused_conv(
    x: Value,
    w: Value,
    b: Value | None = None,
    z: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Value:
    function, names = _activation(activation)
    expect(len(activation_params) >= len(names), f"{activation} needs {len(names)} activation_params")
    y = conv(x, w, b, **attributes)
    return function(_plus(y, z), **dict(zip(names, activation_params)))


@onnx_op("FusedGemm", domain=MICROSOFT)
@attributes_of(gemm)
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Value:
    function, names = _activation(activation)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    y = gemm(a, b, c, **attributes)
    return function(y, **{name: given[name] for name in names if given.get(name) is not None})


@onnx_op("TransposeMatMul", domain=MICROSOFT)  # its first name
@onnx_op("FusedMatMul", domain=MICROSOFT)
def fused_mat_mul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, batch_follows_rows: int, transposed: int) -> Value:
        x = move_axis(x, 0, -2) if batch_follows_rows else x
        return move_axis(x, -1, -2) if transposed and x.rank > 1 else x

    expect_floats(a)
    a, b = arranged(a, transBatchA, transA), arranged(b, transBatchB, transB)
    return mat_mul(a, b) if alpha == 1 else cast(mat_mul(widen(a), widen(b)) * alpha, a.dtype)


@onnx_op("SimplifiedLayerNormalization")  # onnxruntime puts this one in the default domain
def simplified_layer_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = TensorProto.FLOAT
) -> tuple[Value, Value]:
    y = rms_normalization(x, scale, axis=axis, epsilon=epsilon)
    mean_square = mean(widen(x) * widen(x), range(axis_of(axis, x.rank), x.rank))
    return y, cast(1 / apply("sqrt", mean_square + epsilon), dtype_of(stash_type))


@onnx_op("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    x: Value, skip: Value, gamma: Value, beta: Value | None = None, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    total = _plus(x, skip, bias)
    return *layer_normalization(total, gamma, beta, epsilon=epsilon, outputs=3), total


@onnx_op("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_simplified_layer_normalization(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    total = _plus(x, skip, bias)
    y, inverse_root = simplified_layer_normalization(total, gamma, epsilon=epsilon)
    return y, full(inverse_root.shape, 0, F32), inverse_root, total


@onnx_op("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    input_ids: Value,
    segment_ids: Value | None,
    word_embedding: Value,
    position_embedding: Value,
    segment_embedding: Value | None,
    gamma: Value,
    beta: Value | None = None,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,  # serves only shape inference
) -> tuple[Value, ...]:
    tables = word_embedding, position_embedding, segment_embedding
    words, places, segments = embeddings(input_ids, segment_ids, *tables, position_ids)
    return normalized_embeddings(words, places, segments, gamma, beta, mask, epsilon)


def embeddings(
    input_ids: Value,
    segment_ids: Value | None,
    word_embedding: Value,
    position_embedding: Value,
    segment_embedding: Value | None,
    position_ids: Value | None = None,
) -> tuple[Value, Value, Value | None]:
    """The tokens' rows of the three tables."""
    expect(input_ids.rank == 2, f"input_ids must be [batch, tokens], but is {input_ids.type}")
    expect((segment_ids is None) == (segment_embedding is None), "segment_ids and their table must be given together")
    tokens = input_ids.shape[1]
    places = (
        sliced(position_embedding, 0, 0, tokens) if position_ids is None else rows_of(position_embedding, position_ids)
    )
    segments = None if segment_ids is None or segment_embedding is None else rows_of(segment_embedding, segment_ids)
    return rows_of(word_embedding, input_ids), places, segments


def normalized_embeddings(
    words: Value,
    places: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value | None,
    mask: Value | None,
    epsilon: float,
) -> tuple[Value, ...]:
    """The norm of the sum, the rows' lengths, and the sum."""
    total = _plus(words, places, segments)
    if mask is None:
        lengths = full(words.shape[:1], 0, I32)
    else:
        lengths = reduce("add", cast(apply("eq", mask, 1), I32), [1], keep_axes=False)
    return *layer_normalization(total, gamma, beta, epsilon=epsilon, outputs=1), lengths, total
