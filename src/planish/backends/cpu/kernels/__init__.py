"""The kernels, a file per kind. Importing one registers it."""

from planish.backends.cpu.kernels import attention, convolution, matmul, reductions, sort, window

__all__ = ["attention", "convolution", "matmul", "reductions", "sort", "window"]
