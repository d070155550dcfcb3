"""Importing this registers every kernel."""

from planish.backends.cuda.kernels import attention, gemm, plugin, reductions, rounding, sort, window

__all__ = ["attention", "gemm", "plugin", "reductions", "rounding", "sort", "window"]
