"""The NVIDIA back end: kernels written as Triton text, with memory, streams and libraries from PyTorch."""
