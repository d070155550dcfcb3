"""Einsum."""

from planish.frontends.onnx.registry import onnx_op
from planish.frontends.shared.einsum import einsum

onnx_op("Einsum")(einsum)
