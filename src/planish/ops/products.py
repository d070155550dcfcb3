"""Matrix products, alone and as attention."""

from dataclasses import dataclass

import numpy as np

from planish.ir.dims import Dim, floordiv
from planish.ir.graph import Op
from planish.ir.types import BOOL, F32, F64, FLOATS, HALVES, I8, I16, I32, I64, NUMBERS, U8, Array, DType, TensorType
from planish.ops.checks import broadcast_shapes, expect, expect_dtype, require_broadcastable, require_equal
from planish.ops.elementwise import widened
from planish.ops.reductions import softmax

# No kernel adds more float32 terms in one chain. Equal terms, the worst case, cost it 1e-4, and random ones 2e-6.
LONGEST_CHAIN = 8192


@dataclass(frozen=True)
class FastProducts:
    """Which products of narrow operands a device has instructions for. It runs all others too, by widening."""

    halves: tuple[DType, ...] = ()  # where both operands may be of this type; elsewhere only narrow weights gain
    byte_rows: DType = U8  # the type of rows that it multiplies best by int8 weights
    shorts: bool = False  # whether int16 by int16 outruns float32
    byte_dots: bool = False  # whether one instruction sums four products of bytes


def sum_dtype(sums: DType | None, a: TensorType, b: TensorType) -> DType:
    """Operands have the type of the result, unless that is given: then each may be narrower, and is widened exactly."""
    if sums is None:
        return expect_dtype(NUMBERS, a, b)
    narrow = (I8, U8, I16, *([*HALVES, F32] if sums == F32 else []))
    expect(sums in (F32, I32) and a.dtype in narrow and b.dtype in narrow, f"cannot sum {a} by {b} in {sums}")
    return sums


def as_summed(x: Array, sums: DType | None) -> Array:
    """Products of narrow integers are exact in float64 too, and NumPy is far quicker at those."""
    return widened(x) if sums is None else x.astype(F64)


def rounded(total: Array, dtype: DType) -> Array:
    """Integers wrap."""
    total = np.asarray(total)
    return (total.astype(I64) if total.dtype == F64 and dtype == I32 else total).astype(dtype)


@dataclass(frozen=True)
class MatMul(Op):
    """[..., m, k] by [..., k, n]. The leading axes broadcast."""

    sums: DType | None = None

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        dtype = sum_dtype(self.sums, a, b)
        expect(a.rank >= 2 and b.rank >= 2, f"cannot multiply {a} by {b}")
        require_equal(a.shape[-1], b.shape[-2], "cannot multiply matrices of shapes {} and {}", a.shape, b.shape)
        return TensorType(dtype, (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))

    def reference(self, a: Array, b: Array) -> Array:
        return rounded(as_summed(a, self.sums) @ as_summed(b, self.sums), self.sums or a.dtype)


@dataclass(frozen=True)
class BlockMatMul(Op):
    """float32 [..., m, k] by the weights (code - zero) * scale, where `block` rows share a row of zeros and scales.

    The codes are uint8 [k * bits / 8, n], and with 4 bits the even row is in a byte's lower half.
    The scales are float32 and the zeros uint8, both [k / block, n]. `block` is even, and divides k.
    """

    bits: int
    block: int

    def infer(self, x: TensorType, codes: TensorType, scales: TensorType, zeros: TensorType) -> TensorType:
        expect_dtype((F32,), x, scales)
        expect_dtype((U8,), codes, zeros)
        fits = self.bits in (4, 8) and self.block % 2 == 0 and x.rank >= 2 and codes.rank == scales.rank == 2
        expect(fits and scales.shape == zeros.shape, f"cannot multiply {x} by blocks of {codes}")
        depth, columns = scales.shape[0] * self.block, scales.shape[1]
        expect(codes.shape == (depth * self.bits // 8, columns), f"the codes {codes} do not fit the scales {scales}")
        require_equal(x.shape[-1], depth, "cannot multiply matrices of shapes {} and {}", x.shape, (depth, columns))
        return x.with_shape(*x.shape[:-1], columns)

    def reference(self, x: Array, codes: Array, scales: Array, zeros: Array) -> Array:
        if self.bits == 4:
            codes = np.stack([codes & 15, codes >> 4], 1).reshape(-1, codes.shape[1])
        weights = (codes.astype(F32) - zeros.repeat(self.block, 0)) * scales.repeat(self.block, 0)
        return np.asarray(widened(x) @ widened(weights)).astype(F32)


@dataclass(frozen=True)
class Attention(Op):
    """softmax(where(keep, scale * q . k + bias, fill)) . v, with every operand as [batch, tokens, heads, width].

    `bias` and `keep` broadcast to [batch, heads, queries, keys]; a scalar 0 and a scalar True stand for none.
    The scores of halves, and the fill, are float32, and their bias may be.
    Several heads of q may share a head of k and v: head h reads h // (q's heads / k's heads).
    A row of scores that is all minus infinity has NaN for its weights, unless `zeroes_nan` puts 0 for every NaN weight.
    `zeroes_masked` puts 0 only for such a row's, and so lets a NaN in the scores through.
    """

    scale: float
    fill: float = -np.inf
    zeroes_nan: bool = False
    zeroes_masked: bool = False

    def infer(self, q: TensorType, k: TensorType, v: TensorType, bias: TensorType, keep: TensorType) -> TensorType:
        dtype = expect_dtype(FLOATS, q, k, v)
        expect_dtype((dtype, F32) if dtype in HALVES else (dtype,), bias)
        expect_dtype((BOOL,), keep)
        expect(q.rank == k.rank == v.rank == 4, f"attention needs 4 axes, not {q}, {k} and {v}")
        batch, queries, heads, width = q.shape
        message = "the queries {}, keys {} and values {} of attention do not fit together"
        whole_groups = floordiv(heads, k.shape[2]) * k.shape[2]
        for a, b in [(batch, k.shape[0]), (width, k.shape[3]), (heads, whole_groups), *zip(k.shape[:3], v.shape)]:
            require_equal(a, b, message, q.shape, k.shape, v.shape)
        for mask in (bias, keep):
            require_broadcastable(mask.shape, (batch, heads, queries, k.shape[1]))
        return q.with_shape(batch, queries, heads, v.shape[3])

    def reference(self, q: Array, k: Array, v: Array, bias: Array, keep: Array) -> Array:
        k, v = (widened(x).repeat(q.shape[2] // max(x.shape[2], 1), axis=2) for x in (k, v))
        scores = widened(q).transpose(0, 2, 1, 3) @ k.transpose(0, 2, 3, 1)
        # Rounded as in the model, where a huge finite bias swallows the score that it is added to.
        working = F32 if q.dtype in HALVES else q.dtype
        scores = widened((scores * self.scale + widened(bias)).astype(working))
        scores = np.where(keep, scores, widened(np.array(self.fill, working)))
        weights = softmax(scores, -1)
        if self.zeroes_masked:
            weights = np.where(np.isneginf(scores).all(-1, keepdims=True), 0, weights)
        if self.zeroes_nan:
            weights = np.where(np.isnan(weights), 0, weights)
        return np.asarray(weights @ v.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3).astype(q.dtype)


@dataclass(frozen=True)
class PackedAttention(Op):
    """Attention on a batch of one, in which several sequences lie end to end and each attends only to itself.

    Sequence i has the tokens from boundaries[i] up to boundaries[i + 1], at most `longest` of them, and together they
    have all. The masks broadcast to [1, heads, tokens, tokens], but only the sequences' own blocks are ever computed.
    """

    attention: Attention
    longest: Dim

    def infer(self, q: TensorType, k: TensorType, v: TensorType, *rest: TensorType) -> TensorType:
        bias, keep, boundaries = rest
        result = self.attention.infer(q, k, v, bias, keep)
        fits = q.shape[:2] == (1, k.shape[1]) and (boundaries.dtype, boundaries.rank) == (I64, 1)
        expect(fits, f"{q} and {k} are not sequences with the boundaries {boundaries}")
        return result

    def reference(self, q: Array, k: Array, v: Array, bias: Array, keep: Array, boundaries: Array) -> Array:
        bias, keep = (np.broadcast_to(mask, (1, q.shape[2], q.shape[1], q.shape[1])) for mask in (bias, keep))
        result = np.empty((*q.shape[:3], v.shape[3]), q.dtype)
        for own in map(slice, boundaries[:-1], boundaries[1:]):
            masks = bias[..., own, own], keep[..., own, own]
            result[:, own] = self.attention.reference(q[:, own], k[:, own], v[:, own], *masks)
        return result
