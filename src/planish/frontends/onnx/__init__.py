"""ONNX models as graphs. The format's quirks end here."""

from planish.frontends.onnx.importer import import_onnx

__all__ = ["import_onnx"]
