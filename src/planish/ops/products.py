"""Matrix products, alone and as attention."""

from dataclasses import dataclass

import numpy as np

from planish.ir.dims import Dim
from planish.ir.graph import Op
from planish.ir.types import BOOL, FLOATS, I64, NUMBERS, Array, TensorType
from planish.ops.checks import broadcast_shapes, expect, expect_dtype, require_equal, require_stretchable
from planish.ops.elementwise import widened
from planish.ops.reductions import softmax


@dataclass(frozen=True)
class MatMul(Op):
    """[..., m, k] by [..., k, n]. The leading axes broadcast."""

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        expect_dtype(NUMBERS, a, b)
        expect(a.rank >= 2 and b.rank >= 2, f"cannot multiply {a} by {b}")
        require_equal(a.shape[-1], b.shape[-2], "cannot multiply matrices of shapes {} and {}", a.shape, b.shape)
        return a.with_shape(*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])

    def reference(self, a: Array, b: Array) -> Array:
        return np.asarray(widened(a) @ widened(b)).astype(a.dtype)


@dataclass(frozen=True)
class Attention(Op):
    """softmax(where(keep, scale * q . k + bias, fill)) . v, with every operand as [batch, tokens, heads, width].

    `bias` and `keep` broadcast to [batch, heads, queries, keys]; a scalar 0 and a scalar True stand for none.
    Several heads of q may share a head of k and v: head h reads h // (q's heads / k's heads).
    A row of scores that is all minus infinity has NaN for its weights, unless `zeroes_nan` puts 0 for every NaN weight.
    """

    scale: float
    fill: float = -np.inf
    zeroes_nan: bool = False

    def infer(self, q: TensorType, k: TensorType, v: TensorType, bias: TensorType, keep: TensorType) -> TensorType:
        expect_dtype(FLOATS, q, k, v, bias)
        expect_dtype((BOOL,), keep)
        expect(q.rank == k.rank == v.rank == 4, f"attention needs 4 axes, not {q}, {k} and {v}")
        batch, queries, heads, width = q.shape
        message = "the queries {}, keys {} and values {} of attention do not fit together"
        whole_groups = heads // k.shape[2] * k.shape[2]
        for a, b in [(batch, k.shape[0]), (width, k.shape[3]), (heads, whole_groups), *zip(k.shape[:3], v.shape)]:
            require_equal(a, b, message, q.shape, k.shape, v.shape)
        for mask in (bias, keep):
            require_stretchable(mask.shape, (batch, heads, queries, k.shape[1]))
        return q.with_shape(batch, queries, heads, v.shape[3])

    def reference(self, q: Array, k: Array, v: Array, bias: Array, keep: Array) -> Array:
        k, v = (widened(x).repeat(q.shape[2] // max(x.shape[2], 1), axis=2) for x in (k, v))
        scores = widened(q).transpose(0, 2, 1, 3) @ k.transpose(0, 2, 3, 1)
        # Rounded as in the model, where a huge finite bias swallows the score that it is added to.
        scores = widened((scores * self.scale + widened(bias)).astype(q.dtype))
        weights = softmax(np.where(keep, scores, widened(np.array(self.fill, q.dtype))), -1)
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
