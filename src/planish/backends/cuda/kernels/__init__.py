"""Importing this registers every kernel."""

from planish.backends.cuda.kernels import attention, contraction, lines, plugin, sort, window

__all__ = ["attention", "contraction", "lines", "plugin", "sort", "window"]
