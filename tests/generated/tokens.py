"""Moves for a padded batch of texts, whose mask is the graph's first input. Many of them let the padding in."""

import math

from generated.moves import arithmetic, cut
from generated.products import finished, matrix

from planish.ir.types import BOOL, F16, F32, I32, I64
from planish.ops import Attention, Normalize, Scan, Softmax
from planish.ops.build import (
    apply,
    broadcast,
    cast,
    concat,
    gather,
    iota,
    matmul,
    reduce,
    reshape,
    sliced,
    transpose,
    where,
)
from planish.ops.folding import constant

_WIDTH = 8


def embedding(d):
    shape = (d.either(d.a, d.a, d.a, 1, 3), d.either(d.b, d.b, d.c, 6))
    d.input(shape, d.either(I64, I64, I32, BOOL, F32))
    if d.chance(0.5):
        return d.input((*shape, _WIDTH), F32)
    return gather(d.constant((20, _WIDTH), d.either(F32, F32, F32, F16)), 0, d.input(shape, I64), clamps=True)


def _tokens(d):
    mask = d.graph.inputs[0]
    fitting = [x for x in d.values if x.rank == 3 and x.shape[:2] == mask.shape and x.shape[2] in range(1, 70)]
    x = fitting[-1] if fitting and d.chance(0.8) else d.rng.choice(fitting or [d.input((*mask.shape, 4), F32)])
    return x if x.dtype == F16 else cast(x, F32)


def _flags(d, dtype, *shape):
    """1 at real tokens and 0 at padding, unless it slips."""
    mask = reshape(d.graph.inputs[0], shape)
    flags = cast(d.either(mask, mask, cast(mask, BOOL)), dtype)
    if dtype == BOOL:
        return d.nearly(d.either(flags, cast(mask, F32) > 0, ~apply("eq", cast(mask, I64), 0)), ~flags)
    name = d.either("tanh", "exp", "neg", "abs", "sigmoid", "floor", "cos")
    return d.nearly(flags, 1 - flags, flags + 0.5, apply(name, flags), apply("max", flags, 1e-3), flags * flags - 1)


def layer(d):
    x = _tokens(d)
    y = finished(d, matmul(x, matrix(d, x, d.either(_WIDTH, _WIDTH, 4, 1))), -1)
    return Normalize(y.rank - d.nearly(1, 2), 0.1)(y + x if y.shape == x.shape else y) if d.chance(0.4) else y


def within_tokens(d):
    """Each token has its own statistics and matrices."""
    x = _tokens(d)
    batch, length, width = x.shape
    match d.rng.randrange(4):
        case 0:
            return x - reduce(d.either("add", "max"), x, [2]) / 4
        case 1:
            return transpose(matmul(d.constant((4, width), x.dtype), transpose(x, (0, 2, 1))), (0, 2, 1))
        case 2:
            return x + sliced(d.like((1, length + d.either(0, 2), width), x.dtype), 1, d.nearly(0, 1), length)
    column, row = reshape(x, (batch, length, width, 1)), reshape(x, (batch, length, 1, width))
    y = matmul(*d.shuffled([column, row]))
    return reshape(y, (batch, length, y.shape[2] * y.shape[3]))


def placed(d):
    x = _tokens(d)
    batch, length, width = x.shape
    counted = Scan("add", 1)(cast(_flags(d, BOOL, batch, length), I64))
    places = d.either(iota(length), counted, length - iota(length), counted - iota(batch, 1))
    return x + gather(d.constant((12, width), x.dtype), 0, places, clamps=True)


def masked_attention(d):
    x = _tokens(d)
    batch, length, width = x.shape
    heads = d.either(1, 2 - width % 2)
    q, k = (reshape(y, (batch, length, heads, width // heads)) for y in (x, matmul(x, matrix(d, x, width))))
    by_key, by_query = (batch, 1, 1, length), (batch, 1, length, 1)
    by_key, lowest = d.nearly(by_key, by_query), d.nearly(-1e4 if x.dtype == F16 else d.either(-1e4, -1e30), -3, 0)
    distance = iota(length) - iota(length, 1)
    bias = d.either(constant(0, x.dtype), cast(distance, x.dtype) / 8, d.constant((heads, 1, 1), x.dtype))
    bias = _by_position(d, d.either(q, k), distance) if d.chance(0.3) else bias
    keep = d.either(constant(True), constant(True), distance <= 0, apply("abs", distance) < 2, distance < 0)
    match d.rng.randrange(4):
        case 0:
            bias += (1 - _flags(d, x.dtype, *by_key)) * lowest
        case 1:
            bias += (1 - _flags(d, x.dtype, *by_key) * _flags(d, x.dtype, *by_query)) * lowest
        case 2:
            flags = reshape(_flags(d, BOOL, batch, length), [batch * length])
            keep &= gather(flags, 0, iota(batch, 3) * length + iota(length, d.nearly(0, 1)))
        case _:
            flags = _flags(d, BOOL, *by_key)
            keep &= d.either(flags, broadcast(flags, (batch, 1, length, length)))
    op = Attention(0.5, *d.either((-math.inf, True), (-math.inf, False, True), (lowest,), (lowest,)))
    return x + reshape(op(q, k, k, bias, keep), x.shape)


def _by_position(d, x, distance):
    """Scores of each token, as a query or as a key, against vectors that the distance chooses."""
    batch, length, heads, width = x.shape
    table = d.constant((heads, width, 5), x.dtype)
    table = d.either(table, broadcast(table, (batch, *table.shape)), d.like((batch, *table.shape), x.dtype))
    own, buckets = d.nearly(iota(length, 1), iota(length), -iota(length, 1)), apply("min", apply("abs", distance), 4)
    scores = gather(matmul(transpose(x, (0, 2, 1, 3)), table), 2, own, buckets, clamps=d.chance(0.3))
    return transpose(scores, d.either((0, 1, 2, 3), (0, 1, 3, 2)))


def cross_attention(d):
    x = _tokens(d)
    batch, length, width = x.shape
    tokens, others = reshape(x, (batch, length, 1, width)), d.like((batch, d.either(1, 2, d.c), 1, width), x.dtype)
    if d.chance(0.3):
        return reshape(Attention(0.5)(tokens, others, others, constant(0, x.dtype), constant(True)), x.shape)
    bias = (1 - _flags(d, x.dtype, batch, 1, 1, length)) * d.nearly(-1e4, -3)
    return Attention(0.5)(others, tokens, tokens, bias, constant(True))


def rotated(d):
    x = _tokens(d)
    _, length, width = x.shape
    half, (cos, sin) = d.nearly(width // 2, 1), (d.like((length, width), x.dtype) for _ in range(2))
    return x * cos + concat([-sliced(x, 2, half, width - half), sliced(x, 2, 0, half)], 2) * sin


def masked(d):
    x = _tokens(d)
    column = (*x.shape[:2], 1)
    if d.chance(0.5):
        return x * _flags(d, x.dtype, *column)
    return where(_flags(d, BOOL, *column), x, d.either(0, -1e4, 0.5, 1))


def pooled(d):
    x = masked(d)
    batch, length, _ = x.shape
    match d.rng.randrange(5):
        case 0:
            return matmul(_flags(d, x.dtype, batch, 1, length), _tokens(d))
        case 1:
            return x * Softmax(1)(x)
        case 2:
            return _tokens(d) + reduce("add", x, [1]) / 8
    order = d.either([0, 1, 2], [0, 1, 2], d.shuffled(range(3)))
    axes = [order.index(axis) for axis in d.either([1], [1], [0, 1], [1, 2], [0])]
    return reduce(d.either("add", "add", "max", "min"), transpose(x, order), axes, d.chance(0.5))


def head(d):
    x = _tokens(d)
    batch, length, _ = x.shape
    last = reduce("add", cast(_flags(d, BOOL, batch, length), I64), [1], keep_axes=False) - 1
    given, clamps = apply("rem", d.input((batch,), I64), length), d.chance(0.3)
    if d.chance(0.4):
        return cut(d, x, d.either(1, 1, 0))
    if d.chance(0.6):
        return gather(x, 0, iota(batch), d.either(last, given), clamps=clamps)
    return gather(x, 1, d.either(constant(0, I64), constant([-1, 0], I64), given), clamps=clamps)


TOKEN_MOVES = (
    [layer] * 4
    + [masked_attention] * 4
    + [within_tokens, placed, masked, pooled, pooled, head, head, arithmetic]
    + [cross_attention, rotated]
)
