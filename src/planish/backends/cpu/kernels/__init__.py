"""The kernels, a file per kind. Importing one registers it."""

from planish.backends.cpu.kernels import attention, convolution, lines, matmul, sort, window

__all__ = ["attention", "convolution", "lines", "matmul", "sort", "window"]
