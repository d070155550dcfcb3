"""Converters, a file per family. Importing a file registers them."""

from planish.frontends.onnx.operators import (
    activations,
    convolution,
    einsum,
    elementwise,
    indexing,
    norms,
    pooling,
    products,
    random,
    reductions,
    resize,
    shapes,
    slicing,
    sources,
)

__all__ = [
    "activations", "convolution", "einsum", "elementwise", "indexing", "norms", "pooling", "products", "random",
    "reductions", "resize", "shapes", "slicing", "sources",
]  # fmt: skip
