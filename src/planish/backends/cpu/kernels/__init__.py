"""The kernels, a file per kind. Importing one registers it."""

from planish.backends.cpu.kernels import (
    attention,
    cached_attention,
    convolution,
    experts,
    matmul,
    reductions,
    rescoring,
    rounding,
    sort,
    trees,
    window,
)

__all__ = [
    "attention",
    "cached_attention",
    "convolution",
    "experts",
    "matmul",
    "reductions",
    "rescoring",
    "rounding",
    "sort",
    "trees",
    "window",
]
