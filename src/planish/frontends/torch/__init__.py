"""PyTorch: modules, exported programs and .pt2 files."""

from planish.frontends.torch.importer import import_torch

__all__ = ["import_torch"]
