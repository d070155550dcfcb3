"""Integer layers in which each result depends on one row or pixel, which so can have a step of its own."""

from dataclasses import replace

import numpy as np

from planish.ir import dims
from planish.ir.graph import Node, Value, builder
from planish.ir.types import F32, F64, I8, I16, Array, DType
from planish.ops import Contraction, Conv, MatMul, RoundRows
from planish.ops.build import move_axis, sliced
from planish.ops.folding import constant
from planish.ops.products import LONGEST_ROUNDED, random_signs
from planish.passes.quantization.fitting import Feedback, balancing, turned
from planish.passes.quantization.integers import Multiply, Seen, per_output, scaled_product, scales_for

# Longer ones gain next to nothing. A shorter one is taken where this share of the depth would not fill the last group.
_LONGEST_ROTATION, _MOST_FILLING = 128, 1 / 15
# How quiet a channel is believed to be, beside a usual one, where the rows are many.
_QUIETEST = 0.25
# Of the mean energy of a channel.
_DAMPING = 0.3
# Feedback takes memory by the square of the depth, and time by its cube.
_DEEPEST_FEEDBACK = 6144


def takes_rows(node: Node) -> bool:
    """Whether a layer is a product with one matrix, or a convolution that is one for some of its pixels."""
    op, (x, weights) = node.op, node.inputs
    if not isinstance(op, Conv):
        return weights.rank == 2 and dims.provably(LONGEST_ROUNDED - weights.shape[0])
    inside = (
        s.taps == 1 and s.before == 0 and dims.provably(size - 1 - s.last_tap)
        for s, size in zip(op.window, x.shape[2:])
    )
    return op.groups == 1 and dims.provably(LONGEST_ROUNDED - weights.shape[1]) and all(inside)


def by_rows(op: Contraction, weights: Array, dtype: DType, seen: Seen | None) -> Multiply:
    """Compute x @ W as H((x - m) * f) @ H(W / f) + m @ W, with both factors rounded. See `fitting`."""
    is_conv = isinstance(op, Conv)
    matrix = weights.reshape(len(weights), -1).T if is_conv else weights
    depth = len(matrix)
    # No rotation changes the error of int16. But without outliers its sums have room for kernels that add before
    # they multiply.
    rounding = RoundRows(dtype, _rotation_for(depth))
    means, factors = np.zeros(depth, F32), np.ones(depth, F32)
    if seen:
        means = seen.means
        factors = balancing(matrix, seen.rows - means, _QUIETEST if seen.are_many else 1)
    # With signs at random, what many channels have in common does not pile up in one.
    factors *= random_signs(depth) / np.float32(rounding.rotation)

    rotated = np.ascontiguousarray(turned(matrix.T / (factors * rounding.rotation), rounding.rotation).T)
    scales = scales_for(MatMul(), rotated, dtype)
    if dtype != I16 and seen and seen.checked and seen.are_many and depth <= _DEEPEST_FEEDBACK:
        rows = turned((seen.rows - means) * factors, rounding.rotation).astype(F64)
        damping = _DAMPING * np.square(rows).sum() / len(rotated) + 1e-100
        codes = Feedback.of(rows, damping).rounded(rotated, scales, -127, 127)
    else:
        codes = np.rint(rotated / scales).astype(I16 if dtype == I16 else I8)

    def shaped(x: Array) -> Array:
        return np.ascontiguousarray(x.T).reshape(len(weights), -1, *weights.shape[2:]) if is_conv else x

    product, offsets = scaled_product(op, shaped(codes), shaped(scales)), (means.astype(F64) @ matrix).astype(F32)

    def multiply(op: Contraction, x: Value) -> Value:
        if isinstance(op, Conv):
            for axis, slide in enumerate(op.window, 2):
                x = sliced(x, axis, 0, slide.outputs, slide.stride)
            op = replace(op, window=tuple(replace(slide, stride=1) for slide in op.window))
        made = builder().add(rounding, [move_axis(x, op.channel_axis, -1), constant(means), constant(factors)])
        x, steps = (move_axis(each, -1, op.channel_axis) for each in made)
        y = product(op, x, rounding.zero) * steps
        return y + per_output(op, offsets[None]) if offsets.any() else y

    return multiply


def _rotation_for(depth: int) -> int:
    sizes = (1 << level for level in range(_LONGEST_ROTATION.bit_length()))
    return max(size for size in sizes if -depth % size <= depth * _MOST_FILLING)
