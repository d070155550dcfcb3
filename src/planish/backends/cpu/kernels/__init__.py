"""The kernels, a file per kind. Importing one registers it."""

from planish.backends.cpu.kernels import attention, contraction, lines, sort, window

__all__ = ["attention", "contraction", "lines", "sort", "window"]
