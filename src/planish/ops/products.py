"""Matrix products, alone and as attention."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from planish.ir import dims
from planish.ir.axes import AxisMap, Summed, ending_at
from planish.ir.dims import Dim
from planish.ir.graph import Node, Op, StandIn
from planish.ir.types import BOOL, F32, F64, FLOATS, HALVES, I8, I16, I32, I64, NUMBERS, U8, Array, DType, TensorType
from planish.ops.checks import broadcast_shapes, expect, expect_dtype, require_broadcastable, require_equal
from planish.ops.elementwise import widened
from planish.ops.reductions import softmax

# No kernel adds more float32 terms in one chain. Equal terms, the worst case, cost it 1e-4, and random ones 2e-6.
LONGEST_CHAIN = 8192
# A block of a row that stays below this is rounded to zeros, since the factor that makes bytes of it would overflow.
LEAST_ROUNDED = 1e-36
# The integer sum of a longer block of rounded rows could overflow.
LONGEST_ROUNDED = 1 << 15


@dataclass(frozen=True)
class FastProducts:
    """Which products of narrow operands a device has instructions for. It runs all others too, by widening."""

    halves: tuple[DType, ...] = ()  # where both operands may be of this type; elsewhere only narrow weights gain
    byte_rows: DType = U8  # the type of rows that it multiplies best by int8 weights
    # How many times as fast as float32 it multiplies those halves, int16 and bytes. With 0, int16 is not on offer.
    half_rate: float = 2
    short_rate: float = 0
    byte_rate: float = 2


class Contraction(Op):
    """An operator that multiplies an input by weights, and sums the products over the input's channels.

    Both have the type of the result, unless `sums` gives that: then each may be narrower, and is widened exactly.
    """

    sums: DType | None
    channel_axis: ClassVar[int]  # of the input and of the result

    factors = 2
    arithmetic = "rounds"

    def summed_axes(self, rank: int) -> tuple[int, ...]:
        """The axes, of weights of that rank, that each element of the result sums over."""
        raise NotImplementedError

    def operations(self, node: Node) -> Dim:
        weights = node.inputs[1]
        return 2 * node.output.type.size * dims.product(weights.shape[axis] for axis in self.summed_axes(weights.rank))

    def summing_in(self, dtype: DType) -> Self:
        return replace(self, sums=dtype)  # type: ignore[type-var]

    def _result_dtype(self, a: TensorType, b: TensorType) -> DType:
        if self.sums is None:
            return expect_dtype(NUMBERS, a, b)
        narrow = (I8, U8, I16, *([*HALVES, F32] if self.sums == F32 else []))
        fits = self.sums in (F32, I32) and a.dtype in narrow and b.dtype in narrow
        expect(fits, f"cannot sum {a} by {b} in {self.sums}")
        return self.sums

    def _widened(self, x: Array) -> Array:
        """Convert an operand for the reference. Narrow integers are exact in float64, where NumPy is far quicker."""
        return widened(x) if self.sums is None else x.astype(F64)

    def _rounded(self, total: Array, x: Array) -> Array:
        """Convert the reference's sums to the type of the result. Integers wrap."""
        total, dtype = np.asarray(total), self.sums or x.dtype
        return (total.astype(I64) if total.dtype == F64 and dtype == I32 else total).astype(dtype)


@dataclass(frozen=True)
class MatMul(Contraction):
    """Multiply [..., m, k] by [..., k, n]. The leading axes broadcast."""

    sums: DType | None = None

    channel_axis = -1

    def summed_axes(self, rank: int) -> tuple[int, ...]:
        return (rank - 2,)

    def axis_map(self, node: Node) -> AxisMap:
        (a, b), rows, depth = node.inputs, node.output.rank - 2, Summed(node.inputs[1].shape[-2])
        return AxisMap([(*ending_at(rows, a.rank - 2), rows, depth), (*ending_at(rows, b.rank - 2), depth, rows + 1)])

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        dtype = self._result_dtype(a, b)
        expect(a.rank >= 2 and b.rank >= 2, f"cannot multiply {a} by {b}")
        require_equal(a.shape[-1], b.shape[-2], "cannot multiply matrices of shapes {} and {}", a.shape, b.shape)
        return TensorType(dtype, (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))

    def reference(self, a: Array, b: Array) -> Array:
        return self._rounded(self._widened(a) @ self._widened(b), a)


@dataclass(frozen=True)
class BlockMatMul(Op):
    """Multiply float32 [..., m, k] by (code - zero) * scale, where `block` rows share a row of zeros and scales.

    The codes are uint8 [k * bits / 8, n], and with 4 bits the even row is in a byte's lower half.
    The scales are float32 and the zeros uint8, both [k / block, n]. `block` is even, and divides k.

    If it `rounds_rows`, each block of a row is first rounded to the 255 multiples of a 127th of its greatest magnitude,
    so that integers are multiplied. Before that, each `rotation` elements are multiplied by a Hadamard matrix, which
    spreads outliers. The weights must have been made for that.
    """

    bits: int
    block: int
    rounds_rows: bool = False
    rotation: int = 1

    factors = 2
    keeps_constants = True

    def axis_map(self, node: Node) -> AxisMap:
        last, depth = node.output.rank - 1, Summed(node.inputs[2].shape[0] * self.block)
        return AxisMap([(*range(last), depth), *[(None, last)] * 3])

    def operations(self, node: Node) -> Dim:
        return 2 * node.output.type.size * node.inputs[0].shape[-1]

    def infer(self, x: TensorType, codes: TensorType, scales: TensorType, zeros: TensorType) -> TensorType:
        expect_dtype((F32,), x, scales)
        expect_dtype((U8,), codes, zeros)
        fits = self.bits in (4, 8) and self.block % 2 == 0 and x.rank >= 2 and codes.rank == scales.rank == 2
        expect(fits and scales.shape == zeros.shape, f"cannot multiply {x} by blocks of {codes}")
        turns = (
            self.rotation.bit_count() == 1
            and self.block % max(self.rotation, 16) == 0
            and self.block <= LONGEST_ROUNDED
        )
        expect(turns if self.rounds_rows else self.rotation == 1, f"{self} cannot round its rows")
        depth, columns = scales.shape[0] * self.block, scales.shape[1]
        expect(codes.shape == (depth * self.bits // 8, columns), f"the codes {codes} do not fit the scales {scales}")
        require_equal(x.shape[-1], depth, "cannot multiply matrices of shapes {} and {}", x.shape, (depth, columns))
        return x.with_shape(*x.shape[:-1], columns)

    def reference(self, x: Array, codes: Array, scales: Array, zeros: Array) -> Array:
        if self.bits == 4:
            codes = np.stack([codes & 15, codes >> 4], 1).reshape(-1, codes.shape[1])
        weights = (codes.astype(F32) - zeros.repeat(self.block, 0)) * scales.repeat(self.block, 0)
        return np.asarray((self._rounded(x) if self.rounds_rows else widened(x)) @ widened(weights)).astype(F32)

    def _rounded(self, x: Array) -> Array:
        blocks = hadamard(x, self.rotation).reshape(*x.shape[:-1], x.shape[-1] // self.block, self.block)
        peaks = np.abs(blocks).max(-1, keepdims=True)
        codes = np.rint(blocks * np.where(peaks > LEAST_ROUNDED, 127 / np.maximum(peaks, LEAST_ROUNDED), 0))
        return np.asarray(codes * widened(peaks / 127)).reshape(x.shape)


def random_signs(count: int) -> Array:
    """Take the raw bits of a generator, which are the same in every release of NumPy."""
    return np.where(np.random.PCG64(0).random_raw(count) & 1, np.float32(1), np.float32(-1))


def hadamard(x: Array, size: int) -> Array:
    """Multiply each `size` elements of the last axis by Sylvester's Hadamard matrix, adding in the kernels' order."""
    for step in (1 << level for level in range(size.bit_length() - 1)):
        pairs = x.reshape(-1, 2, step)
        x = np.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], 1).reshape(x.shape)
    return x


@dataclass(frozen=True)
class ExpertMatMul(Op):
    """Multiply each float32 row of [..., k] by the one of the constant matrices [experts, k, n] that [...] chooses.

    A choice is clamped. The matrices may be halves.
    """

    def infer(self, x: TensorType, weights: TensorType, choices: TensorType) -> TensorType:
        expect_dtype((F32,), x)
        expect_dtype((F32, *HALVES), weights)
        fits = weights.rank == 3 and x.rank > 1 and x.shape == (*choices.shape, weights.shape[1])
        expect(fits and choices.dtype == I64 and 0 not in weights.shape, f"{choices} cannot pair {x} with {weights}")
        return x.with_shape(*choices.shape, weights.shape[2])

    def reference(self, x: Array, weights: Array, choices: Array) -> Array:
        chosen = widened(weights[choices.clip(0, len(weights) - 1)])
        return np.asarray(widened(x)[..., None, :] @ chosen)[..., 0, :].astype(F32)


@dataclass(frozen=True)
class Rescore(Op):
    """An estimate [m, n] of x [m, k] times the transposed table [n, k], whose greatest elements are made exact.

    Those are the ones that reach the least of the maxima of some `groups`, into which columns are dealt in turn. That
    needs no sorting, and about groups * log(groups) of them do.
    """

    groups: int

    def infer(self, estimate: TensorType, x: TensorType, table: TensorType) -> TensorType:
        expect_dtype((F32,), estimate, x)
        expect_dtype((F32, *HALVES), table)
        fits = x.rank == table.rank == 2 and estimate.shape == (x.shape[0], table.shape[0])
        expect(fits and x.shape[1] == table.shape[1], f"{estimate} is no estimate of {x} times the transposed {table}")
        return estimate

    def reference(self, estimate: Array, x: Array, table: Array) -> Array:
        peaks = [np.fmax.reduce(estimate[:, i :: self.groups], 1, initial=-np.inf) for i in range(self.groups)]
        return np.where(estimate >= np.min(peaks, 0)[:, None], widened(x) @ widened(table).T, estimate).astype(F32)


@dataclass(frozen=True)
class Attention(Op):
    """softmax(where(keep, scale * q . k + bias, fill)) . v, with every operand as [batch, tokens, heads, width].

    `bias` and `keep` broadcast to [batch, heads, queries, keys]; a scalar 0 and a scalar True stand for none.
    The scores of halves, and the fill, are float32, and their bias may be. Float32 queries may meet k and v in halves.
    Several heads of q may share a head of k and v: head h reads h // (q's heads / k's heads).
    A row of scores that is all minus infinity has NaN for its weights, unless `zeroes_nan` puts 0 for every NaN weight.
    `zeroes_masked` puts 0 only for such a row's, and so lets a NaN in the scores through.
    With a `cap`, each scaled product s is cap * tanh(s / cap) instead.
    """

    scale: float
    fill: float = -np.inf
    zeroes_nan: bool = False
    zeroes_masked: bool = False
    cap: float = 0

    factors = 3
    arithmetic = "rounds"

    def axis_map(self, node: Node) -> AxisMap:
        """Link the batch and the queries. Heads may share keys, and kernels are built around the width: both mix."""
        q, k, _, *masks = node.inputs
        width, keys = Summed(q.shape[3]), Summed(k.shape[1])
        scores = [(0, 2, 1, None)[4 - mask.rank :] for mask in masks]
        return AxisMap([(0, 1, 2, width), (0, keys, 2, width), (0, keys, 2, 3), *scores], mixed=(2, 3))

    def operations(self, node: Node) -> Dim:
        return 2 * (node.inputs[0].type.size + node.output.type.size) * node.inputs[1].shape[1]

    def stand_in(self, *operands: TensorType) -> StandIn:
        """Leave out the masks, which cost every tactic the same."""
        q, k, v = operands[:3]
        return StandIn(self, (q, k, v, np.zeros((), q.dtype), np.array(True)), dims.product(q.shape[:3]) * k.shape[1])

    def infer(self, q: TensorType, k: TensorType, v: TensorType, bias: TensorType, keep: TensorType) -> TensorType:
        dtype = q.dtype if q.dtype == F32 and k.dtype == v.dtype in HALVES else expect_dtype(FLOATS, q, k, v)
        expect_dtype((dtype, F32) if dtype in HALVES else (dtype,), bias)
        expect_dtype((BOOL,), keep)
        expect(q.rank == k.rank == v.rank == 4, f"attention needs 4 axes, not {q}, {k} and {v}")
        batch, queries, heads, width = q.shape
        message = "the queries {}, keys {} and values {} of attention do not fit together"
        whole_groups = dims.floordiv(heads, k.shape[2]) * k.shape[2]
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
        scores = np.tanh(scores * self.scale / self.cap) * self.cap if self.cap else scores * self.scale
        scores = widened((scores + widened(bias)).astype(working))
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

    factors = 3
    arithmetic = "rounds"

    def operations(self, node: Node) -> Dim:
        """Count as if the sequences were equally long."""
        length = node.inputs[1].shape[1] // dims.maximum(node.inputs[5].shape[0] - 1, 1)
        return 2 * (node.inputs[0].type.size + node.output.type.size) * length

    def stand_in(self, *operands: TensorType) -> StandIn:
        """Take a batch of equally long sequences."""
        batch = dims.maximum(operands[5].shape[0] - 1, 1)
        length = dims.maximum(operands[0].shape[1] // batch, 1)
        return self.attention.stand_in(*(x.with_shape(batch, length, *x.shape[2:]) for x in operands[:3]))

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
