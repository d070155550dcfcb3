"""Rounding rows to integers, for a product to take."""

from dataclasses import dataclass

import numpy as np

from planish.ir.graph import Op
from planish.ir.types import F32, F64, I8, I16, U8, Array, DType, TensorType
from planish.ops.checks import expect, expect_dtype, require_equal
from planish.ops.products import LONGEST_ROUNDED, hadamard

# The length that a row of int16 is scaled to. None of its elements can be larger, so each fits.
ROW_LENGTH = 32000
# The reciprocal of this is finite in float32, and a row of zeros takes it as its step.
LEAST_STEP = 2e-38


@dataclass(frozen=True)
class RoundRows(Op):
    """Give the codes [..., n] and the steps [..., 1] whose product is about H((x - means) * factors), for x [..., k].

    H fills a row up with zeros to a multiple of `rotation`, and multiplies each so many elements by a Hadamard matrix.
    In bytes a row's greatest magnitude is 127 steps, and unsigned ones have 128 added. In int16 its length is
    ROW_LENGTH. A row that is not finite has a step of NaN, and any codes.
    """

    dtype: DType
    rotation: int = 1

    @property
    def zero(self) -> int:
        return 128 * (self.dtype == U8)

    def infer(self, x: TensorType, means: TensorType, factors: TensorType) -> tuple[TensorType, TensorType]:
        expect_dtype((F32,), x, means, factors)
        depth = means.size
        assert isinstance(depth, int)
        fits = x.rank > 0 and means.shape == factors.shape == (depth,) and 0 < depth <= LONGEST_ROUNDED
        expect(fits and self.dtype in (I8, U8, I16) and self.rotation.bit_count() == 1, f"{self} cannot round {x}")
        require_equal(x.shape[-1], depth, "cannot multiply the shape {} by weights with {} rows", x.shape, depth)
        return TensorType(self.dtype, (*x.shape[:-1], depth + -depth % self.rotation)), x.with_shape(*x.shape[:-1], 1)

    def reference(self, x: Array, means: Array, factors: Array) -> tuple[Array, Array]:
        filling = [*[(0, 0)] * (x.ndim - 1), (0, -len(means) % self.rotation)]
        rows = hadamard(np.pad((x - means) * factors, filling), self.rotation)
        if self.dtype == I16:
            steps = np.linalg.norm(rows.astype(F64), axis=-1, keepdims=True) / ROW_LENGTH
        else:
            steps = np.abs(rows).max(-1, keepdims=True) / 127
        steps = np.where(np.isfinite(steps), np.maximum(steps, LEAST_STEP), np.nan).astype(F32)
        return (np.nan_to_num(np.rint(rows * (1 / steps))) + self.zero).astype(self.dtype), steps
