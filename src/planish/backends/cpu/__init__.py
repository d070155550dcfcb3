"""The CPU back end: kernels written in Python, and compiled by LLVM."""
