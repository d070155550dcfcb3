"""Converters, a file per family. Importing a file registers them."""

from planish.frontends.onnx.operators import (
    activations,
    attention,
    boxes,
    control,
    elementwise,
    features,
    host,
    indexing,
    microsoft_attention,
    microsoft_fused,
    microsoft_quantized,
    norms,
    pooling,
    products,
    quantization,
    random,
    recurrent,
    reductions,
    resize,
    sampling,
    sequences,
    shapes,
    slicing,
    sources,
    spectra,
    unique,
)

__all__ = [
    "activations", "attention", "boxes", "control", "elementwise", "features", "host", "indexing",
    "microsoft_attention", "microsoft_fused", "microsoft_quantized", "norms", "pooling", "products", "quantization",
    "random", "recurrent", "reductions", "resize", "sampling", "sequences", "shapes", "slicing", "sources", "spectra",
    "unique",
]  # fmt: skip
