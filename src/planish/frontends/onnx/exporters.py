"""Where an exporter's files mean something other than the specification says."""

from collections.abc import Mapping
from typing import Any

from onnx import AttributeProto, NodeProto

from planish.ir.graph import Value
from planish.ops.folding import array_of


def as_meant(
    producer: str, node: NodeProto, operands: list[Any], attributes: Mapping[str, AttributeProto]
) -> list[Any]:
    """The operands with which the specification gives what the node's author got.

    PyTorch writes `unbind` as a split into parts of 1 with keepdims=0, and counts on onnxruntime to drop the axis.
    By the specification keepdims counts only where there is no split.
    """
    if (producer, node.op_type, len(operands)) == ("pytorch", "SplitToSequence", 2) and "keepdims" in attributes:
        split = array_of(operands[1]) if isinstance(operands[1], Value) else None
        if attributes["keepdims"].i == 0 and split is not None and split.ndim == 0 and split == 1:
            return operands[:1]
    return operands
