"""Running a float32 layer in fewer bits. This changes results, so `planish.precision` decides where, and measures."""

import math
from collections.abc import Mapping
from typing import Literal, TypeAlias

import ml_dtypes
import numpy as np

from planish.ir.graph import Graph, Node, Op, Value
from planish.ir.types import BF16, F16, F32, HALVES, I16, Array, DType
from planish.ops import (
    Attention,
    Contraction,
    Conv,
    MatMul,
    PackedAttention,
    Reshape,
    Slice,
    Transpose,
)
from planish.ops.build import cast, replace_nodes
from planish.ops.folding import array_of
from planish.ops.products import FastProducts
from planish.passes.quantization.integers import Multiply, Seen, peaks_of, per_output
from planish.passes.quantization.pictures import in_integers
from planish.passes.quantization.rows import by_rows, takes_rows
from planish.passes.quantization.stored import half_product

Mode: TypeAlias = Literal["f16", "int16", "bf16", "int8"]
Mix: TypeAlias = Mapping[Node, Mode]  # the layers that are not float32

HALF_OF: dict[Mode, DType] = {"f16": F16, "bf16": BF16}

# A convolution with fewer channels in a group has too little to sum for narrow operands to pay.
_FEWEST_CHANNELS = 4


def weights_of(node: Node) -> Array | None:
    """The constant weights of a product that is summed in float32, or None for any other node."""
    is_product = isinstance(node.op, Contraction) and node.output.dtype == F32
    weights = array_of(node.inputs[1]) if is_product else None
    return weights if weights is not None and weights.dtype in (F32, *HALVES) else None


def modes_for(node: Node, products: FastProducts, lowers_attention: bool) -> list[Mode]:
    """The modes that a node can run in, if it is a layer. Attention includes the products of two activations."""
    if (weights := weights_of(node)) is None:
        attends = isinstance(node.op, Attention | PackedAttention | MatMul) and node.inputs[1].dtype == F32
        return [mode for mode, half in HALF_OF.items() if lowers_attention and attends and half in products.halves]
    if not weights.size or (isinstance(node.op, Conv) and weights.shape[1] < _FEWEST_CHANNELS):
        return []
    if not np.isfinite(weights).all():
        return []
    modes: list[Mode] = ["f16", "int16", "bf16", "int8"]
    assert isinstance(node.op, Contraction)
    depth = math.prod(weights.shape[axis] for axis in node.op.summed_axes(weights.ndim))
    sums_fit = {"int16": products.short_rate > 0, "int8": 255 * 127 * depth < 2**31}
    return [mode for mode in modes if sums_fit.get(mode, True)]


class Quantizer:
    """Builds layers in any mode. It converts each weight once, however many graphs are tried."""

    def __init__(self, products: FastProducts, seen: Mapping[Node, Seen]) -> None:
        self.products, self.seen = products, seen
        self._prepared: dict[tuple[Value, type[Op], bool, Mode, Seen | None], Multiply] = {}

    def apply(self, graph: Graph, mix: Mix) -> Graph:
        return replace_nodes(graph, mix, lambda node, inputs: [self.layer(node, mix[node], node.op, inputs)])

    def layer(self, node: Node, mode: Mode, op: Op, inputs: tuple[Value, ...]) -> Value:
        """Build a layer in a mode. `op` and `inputs` are the node's own, or the same for other sizes."""
        if (weights := weights_of(node)) is None:
            return _activations_in_half(op, inputs, HALF_OF[mode])
        assert isinstance(op, Contraction)
        seen, has_rows = None if mode in HALF_OF else self.seen.get(node), takes_rows(node)
        if (key := (node.inputs[1], type(op), has_rows, mode, seen)) not in self._prepared:
            weights = weights.astype(F32, copy=False)
            if mode in HALF_OF:
                self._prepared[key] = _in_half(op, weights, HALF_OF[mode], self.products)
            else:
                dtype = I16 if mode == "int16" else self.products.byte_rows
                self._prepared[key] = (by_rows if has_rows else in_integers)(op, weights, dtype, seen)
        return self._prepared[key](op, cast(inputs[0], F32))


def _in_half(op: Contraction, weights: Array, half: DType, products: FastProducts) -> Multiply:
    """Round weights to a half. Columns that would overflow, or lose bits at the lower end, are scaled by 2**n."""
    peaks, limits = peaks_of(op, weights), ml_dtypes.finfo(half)
    strays = (peaks > float(limits.max)) | ((peaks > 0) & (peaks < 16 * float(limits.tiny)))
    scales = np.ldexp(np.float32(1), np.where(strays, np.maximum(np.frexp(peaks)[1] - 1, -126), 0))
    rounded = (weights / scales if strays.any() else weights).astype(half)

    def multiply(op: Contraction, x: Value) -> Value:
        sums = half_product(op, cast(x, half) if half in products.halves else x, rounded, products)
        return sums * per_output(op, scales) if strays.any() else sums

    return multiply


def _activations_in_half(op: Op, inputs: tuple[Value, ...], half: DType) -> Value:
    if isinstance(op, MatMul):
        return MatMul(F32)(*(cast(x, half) for x in inputs))
    q, k, v, *masks = inputs  # which stay as they are, so that a huge one still swallows a score
    # The parts of one product are converted as a whole, which its epilogue can do.
    is_one = _viewed(q) is _viewed(k) is _viewed(v)
    return cast(op(*(_cast_whole(x, half) if is_one else cast(x, half) for x in (q, k, v)), *masks), F32)


def _viewed(x: Value) -> Value:
    return _viewed(x.operands[0]) if isinstance(x.op, Reshape | Transpose | Slice) else x


def _cast_whole(x: Value, dtype: DType) -> Value:
    """Convert what a view is taken of, and take the view again."""
    return x.op(_cast_whole(x.operands[0], dtype)) if x.op and _viewed(x) is not x else cast(x, dtype)
