"""Converters, a file per family. Importing a file registers them."""

from planish.frontends.torch.operators import (
    elementwise,
    indexing,
    layouts,
    norms,
    products,
    reductions,
    resize,
    shapes,
    slicing,
    sources,
    windows,
)
from planish.frontends.torch.registry import CONVERTERS

__all__ = [
    "CONVERTERS", "elementwise", "indexing", "layouts", "norms", "products", "reductions", "resize", "shapes",
    "slicing", "sources", "windows",
]  # fmt: skip
