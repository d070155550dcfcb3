"""Convolutions, plain and transposed."""

from planish.frontends.onnx.registry import onnx_op
from planish.frontends.shared.convolution import conv, conv_transpose

onnx_op("Conv")(conv)
onnx_op("ConvTranspose")(conv_transpose)
