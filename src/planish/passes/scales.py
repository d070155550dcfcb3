"""Per-channel scales, such as batch norm's, move into the weights of the product before them."""

import numpy as np

from planish.ir.graph import Value
from planish.ir.types import F32, F64, Array
from planish.ops import Contraction, Conv, Elementwise
from planish.ops.folding import array_of, constant
from planish.passes.broadcasts import aligned
from planish.passes.patterns import Pattern
from planish.passes.rules import Declined, Outcome, readers, rewrite


def _scaled(x: Pattern, scale: Pattern) -> Pattern:
    return (x * scale) | (x / scale)


@rewrite(
    lambda product, x, weights, bias, scale: _scaled(product(x, weights) | (product(x, weights) + bias), scale),
    exclusive=True,
)
def fold_scale(
    product: Contraction, x: Value, weights: Value, scale: Array, result: Value, bias: Array | None = None
) -> Outcome:
    """(x @ W + b) * s -> x @ (W * s) + b * s: the scaling is paid once, at build time."""
    if (array := array_of(weights)) is None:
        return None
    if result.dtype not in (F32, F64):
        return Declined(f"weights of {result.dtype} would lose too much")
    if readers(weights) > 1:
        return Declined("the weights have another reader, and would be stored twice")
    rank = max(x.rank, weights.rank)
    axis, weight_axis = (1, 0) if isinstance(product, Conv) else (rank - 1, weights.rank - 1)
    if result.rank != rank or scale.size not in (1, array.shape[weight_axis]):
        return Declined(f"the scale {scale.shape} is not one number per channel")
    if aligned(scale.shape, rank)[axis] != scale.size:
        return Declined(f"the scale {scale.shape} does not run along the channels")
    if not np.isfinite(scale).all():
        return Declined("the scale is not finite")
    scaled = np.multiply if result.op == Elementwise("mul") else np.divide
    try:
        with np.errstate(all="raise"):
            array = scaled(array, scale.reshape(-1, *[1] * (array.ndim - 1 - weight_axis)))
            bias = None if bias is None else scaled(bias, scale)
    except FloatingPointError as error:
        return Declined(f"the scaled weights leave the range of {result.dtype}: {error}")
    folded = product(x, constant(array))
    return folded if bias is None else folded + constant(bias)


@rewrite(lambda product, bias, shift: product(...) + bias + shift, exclusive=True)
def merge_biases(product: Contraction, bias: Array, shift: Array, result: Value) -> Outcome:
    """(x @ W + b) + c -> x @ W + (b + c)"""
    # Adding one huge number and taking it away again is a way to round, and the number may have been broadcast.
    if np.unique(bias).size <= 1 or bias.squeeze().shape != shift.squeeze().shape or result.dtype not in (F32, F64):
        return None
    with np.errstate(all="ignore"):
        total = bias + shift
    if total.size != bias.size or not np.isfinite(total).all():
        return Declined("the sum of the biases is larger than they are, or not finite")
    (biased,) = (operand for operand in result.operands if array_of(operand) is not shift)
    (unbiased,) = (operand for operand in biased.operands if operand.op is product)
    return unbiased + constant(total)
