"""Moves with matmul, convolution, pooling and attention, in floats and quantised."""

import math

from generated.draft import SOME_FLOATS, SOME_INTEGERS, move, numbers, resized
from generated.moves import along_lines, arithmetic, concatenation, cut, gathering, positions, reduction, scan, views

from planish.frontends.shared.convolution import conv_transpose
from planish.frontends.shared.cutting import pad_with
from planish.ir import dims
from planish.ir.types import BF16, BOOL, F16, F32, FLOATS, I8, I16, I32, U8
from planish.ops import Attention, Conv, MatMul, Pool, WindowAxis
from planish.ops.build import apply, broadcast, cast, gather, iota, matmul, reshape, transpose, where
from planish.ops.folding import constant

_SUMMED = SOME_FLOATS * 3 + SOME_INTEGERS[2:7]
_BETWEEN = [along_lines, arithmetic, concatenation, gathering, positions, reduction, scan, views, views]
_COLUMNS = [1, 2, 3, 5, 8, 16, 17, 24, 32, 48, 50, 64, 65, 96, 140]


def _has_fixed(axis):
    return lambda x: isinstance(x.shape[axis], int)


def rows(d, dtypes=_SUMMED):
    """With a fixed last axis."""
    x = d.pick(dtypes, range(2, 5), _has_fixed(-1)) if d.chance(0.7) else None
    if x is not None:
        return x
    depth = d.either(1, 2, 3, 4, 7, 8, 16, 18, 32, 37, 64, 128, 400, 1540)
    outer = [d.size(1, 2, 3) for _ in range(d.either(0, 0, 1))]
    return d.like((*outer, d.size(1, 2, 5, 6, 7, 13, 30), depth), d.rng.choice(dtypes), constants=0.05)


def _columns(d, depth):
    return d.rng.choice([n for n in _COLUMNS if n * depth < 60_000] or [1])


def matrix(d, x, columns=None):
    depth = x.shape[-1]
    return d.constant((depth, columns or _columns(d, depth)), x.dtype, 1 / math.sqrt(depth or 1))


def finished(d, y, axis):
    """Biases and scales, which move into the weights if they run along the channels; and the rest of an epilogue."""
    channels = y.shape[axis]
    if y.dtype not in FLOATS or not isinstance(channels, int):
        return y

    def figures():
        shape = (channels, *[1] * (y.rank - 1 - axis % y.rank))
        fixed = tuple(n if isinstance(n, int) else 1 for n in y.shape)
        across = (fixed[d.axis(y)], *[1] * d.rng.randrange(y.rank))
        shape = d.nearly(
            d.either(shape, shape, shape, ()), (1,) * (y.rank + 1), fixed, across, (channels, 1), (channels,)
        )
        return constant(numbers(d.rng, shape, y.dtype, is_wild=d.chance(0.05)))

    for name in d.either([], ["add"], ["mul"], ["add", "mul"], ["add", "div", "add"], ["add", "add"], ["sub", "mul"]):
        y = apply(name, *d.nearly([d.shared(y), figures()], [figures(), y]))
    return d.either(y, y, apply("max", y, 0), apply("gelu", y)) if d.chance(0.8) else y + d.beside(y)


@move(4)
def projection(d):
    x = rows(d)
    weights = d.shared(matrix(d, x))
    if d.chance(0.1):
        d.values.append(matmul(d.like(x.shape, x.dtype), weights))
    if d.chance(0.3):  # as Gemm needs it
        flat = matmul(reshape(x, (dims.product(x.shape[:-1]), x.shape[-1])), weights)
        flat = d.shared(flat) + d.like(d.nearly(flat.shape[1:], flat.shape, (flat.shape[0], 1), ()), x.dtype)
        shape = (*x.shape[:-1], weights.shape[1])
        return reshape(flat, d.nearly(shape, shape[::-1], (*shape[-2::-1], shape[-1]), (1, *shape)))
    return finished(d, matmul(x, weights), -1)


@move(3)
def product_of_values(d):
    x = d.pick(_SUMMED, range(2, 5))
    batch = d.stretchable(x.shape[:-2]) if x.rank > 2 else [d.size(2, 3)] * d.chance(0.3)
    if d.chance(0.2):
        return matmul(x, transpose(x, (*range(x.rank - 2), -1, -2)))
    if d.chance(0.3):
        return matmul(d.like((*batch, d.size(), x.shape[-2]), x.dtype), x)
    return finished(d, matmul(x, d.like((*batch, x.shape[-1], d.size()), x.dtype)), -1)


@move(1)
def siblings(d):
    x, results = rows(d, SOME_FLOATS), []
    for _ in range(d.either(2, 3)):
        y = d.shared(matmul(x, d.shared(matrix(d, x, d.either(1, 4, 6, 16)))))
        bias = d.nearly(y.shape[-1:], (), (1,) * y.rank + y.shape[-1:], (y.shape[-1], 1, 1))
        y = y + d.constant(bias, x.dtype) if d.chance(0.7) else y
        results.append(d.nearly(transpose(y, range(y.rank)[::-1]), y, -y))
    return results


@move(2)
def picked_rows(d):
    """A slice or a gather moves up through layers that keep their rows apart."""
    x = rows(d, SOME_FLOATS)
    if x.rank == 3 and d.chance(0.3):
        heads = reshape(x, (*x.shape[:2], 1, x.shape[2]))
        x = reshape(attended(d, heads, heads, heads), x.shape)
    y = finished(d, d.shared(matmul(x, matrix(d, x, x.shape[-1] if x.shape[-1] < 65 else 8))), -1)
    y = d.shared(y + x if y.shape == x.shape and d.chance(0.6) else y)
    for _ in range(d.either(0, 1, 2)):
        outer, d.values = d.values, [y]
        d.play(d.rng.choice(_BETWEEN))
        y, d.values = d.values[-1], outer
    if not y.rank:
        return y
    axis = d.axis(y)
    if d.chance(0.6):
        return cut(d, y, axis)
    index = apply("rem", d.like([d.either(1, 2, x.shape[0])], I32), y.shape[axis])
    return gather(y, axis, index, clamps=d.chance(0.3))


def pictures(d, dtypes=_SUMMED):
    x = d.pick(dtypes, range(3, 6), lambda x: _has_fixed(1)(x) and 0 < x.shape[1] < 70) if d.chance(0.6) else None
    if x is not None:
        return x
    extents = [d.size(1, 2, 4, 5, 7, 9, 14) for _ in range(d.either(1, 1, 2, 2, 2, 2, 3))]
    shape = (d.size(1, 1, 2) if d.chance(0.4) else 1, d.either(1, 2, 3, 4, 6, 8, 16, 17, 20, 32), *extents)
    return d.like(shape, d.rng.choice(dtypes), constants=0.05)


def _window(d, x, is_wide=False):
    window, is_strided = [], is_wide and d.chance(0.5)
    for size in x.shape[2:]:
        taps = d.either(1, 2, 3, 3, *[5] * (x.rank < 5), *[7, 11] * (x.rank < 4))
        stride, dilation = d.either(1, 1, 2, 3), d.either(1, 1, 1, 2, 3)
        if is_wide:
            taps, (stride, dilation) = d.either(3, 3, 4, taps), d.either((1, 1), (1, 1), (1, 2), (2, 1))
        if is_strided:  # on every axis, as where a network halves its pictures
            stride, dilation = d.nearly((2, 1), (2, 2), (3, 1))
        span = (taps - 1) * dilation + 1
        before, after = (d.either(0, span // 2, span // 2, span - 1, 1, span) for _ in range(2))
        if d.chance(0.15):
            outputs = dims.ceildiv(size, stride)
            before = dims.maximum((outputs - 1) * stride + span - size, 0) // 2
        else:
            before = d.nearly(before, -1)
            outputs = dims.maximum((size + before + after - span) // stride + 1, 0)
        window.append(WindowAxis(taps, stride, dilation, before, outputs))
    return tuple(window)


def _convolution(d, x, is_wide=False):
    """The operator, and the shape of its weights."""
    channels = x.shape[1]
    groups = 1 if is_wide else d.either(1, 1, channels, *(n for n in (2, 3) if channels % n == 0))
    outputs = d.either(1, 1, 1, 2) if groups > 3 else d.either(16, 17, 33, 48, 70, *[1, 2, 3, 5, 8] * (not is_wide))
    window = _window(d, x, is_wide)
    return Conv(window, groups), (groups * outputs, channels // groups, *(slide.taps for slide in window))


@move(5)
def convolution(d):
    x = pictures(d)
    if d.chance(0.2):
        filler, axis = constant(d.nearly(0, 1), x.dtype), d.nearly(d.rng.randrange(2, x.rank), 0, 1)
        x = d.shared(pad_with(filler, x, axis, d.either(0, 1, *[d.b] * (axis != 1)), d.either(0, 2)))
    op, shape = _convolution(d, x)
    if d.chance(0.15):
        return op(x, d.like(shape, x.dtype, constants=0))
    return finished(d, op(x, d.shared(d.constant(shape, x.dtype, 1 / math.sqrt(math.prod(shape[1:]))))), 1)


@move(3)
def wide_convolution(d):
    """It has the channels and the window that Winograd's algorithm asks for, with strides of 1 or 2."""
    extents = [d.size(1, 3, 6, 7, 13) for _ in range(d.either(1, 2, 2))]
    x = d.like((d.either(1, 1, 2, d.a), d.either(16, 17, 24, 40), *extents), F32, constants=0)
    op, shape = _convolution(d, x, is_wide=True)
    return finished(d, op(x, d.constant(shape, F32, 1 / math.sqrt(math.prod(shape[1:])))), 1)


@move(1)
def deep_product(d):
    """It may be summed in parts, and in tiles of three vectors."""
    x = d.like((d.size(1, 5, 13, 30), d.either(768, 772, 800, 1540)), F32, constants=0)
    return finished(d, matmul(x, matrix(d, x, d.either(12, 24, 36, *[48, 72] * (x.shape[1] < 1000)))), -1)


@move(1)
def deep_narrow_product(d):
    """It is deep and wide enough for AMX's tiles."""
    left, right, sums = d.either((BF16, BF16, F32), (d.either(U8, I8), d.either(U8, I8), I32))
    depth, columns = d.either(32, 64, 70, 128), d.either(16, 33, 70)
    if d.chance(0.4):
        x = d.like((d.either(1, 2), depth, d.size(3, 8, 16), d.size(2, 7)), left, constants=0)
        op, shape = _convolution(d, x, is_wide=True)
        return op.summing_in(sums)(x, d.constant(shape, right))
    x = d.like((*d.either((), (2,)), d.size(3, 16, 33, 48), depth), left, constants=0)
    x = transpose(x, (1, 0, 2)) if x.rank == 3 and d.chance(0.3) else x
    batch = x.shape[:-2] if not dims.symbols(*x.shape[:-2]) and d.chance(0.3) else ()
    return finished(d, MatMul(sums)(x, d.constant((*batch, depth, columns), right)), -1)


@move(1)
def transposed_convolution(d):
    x = pictures(d, SOME_FLOATS)
    count, groups = x.rank - 2, d.either(1, *(n for n in (1, 2, x.shape[1]) if x.shape[1] % n == 0))
    taps, strides, dilations = (
        [d.either(*few) for _ in range(count)] for few in [(1, 2, 3, 4), (1, 2, 2, 3), (1, 1, 2)]
    )
    weights = d.like((x.shape[1], d.either(1, 2, 5), *taps), x.dtype, constants=0.9)
    pads = [d.rng.randint(0, n // 2) for n in taps * 2]
    return finished(d, conv_transpose(x, weights, group=groups, strides=strides, dilations=dilations, pads=pads), 1)


@move(3)
def pooling(d):
    x = d.pick(_SUMMED, range(3, 6)) if d.chance(0.5) else pictures(d)
    return Pool(d.either("max", "add"), _window(d, x))(x)


def masks(d, scores, dtype):
    """A bias and flags, either of which may be None."""
    causal = iota(scores[-1]) <= iota(scores[-2], 1) + d.either(0, 0, scores[-1] - scores[-2], -1)
    lowest = d.either(-math.inf, -1e4, -1e4 if dtype == F16 else -1e30)

    def flags():
        drawn = d.like(d.stretchable(scores), BOOL)
        return d.either(drawn, causal, drawn & causal, broadcast(causal, scores))

    bias = None
    if d.chance(0.6):
        bias = d.like(d.stretchable(scores), dtype) if d.chance(0.5) else where(flags(), constant(0, dtype), lowest)
    return bias, flags() if d.chance(0.5) else None


def attended(d, q, k, v):
    bias, keep = masks(d, (q.shape[0], q.shape[2], q.shape[1], k.shape[1]), q.dtype)
    zeroes = d.either({}, {}, {"zeroes_nan": True}, {"zeroes_masked": True})
    op = Attention(d.either(0.25, 0.5, -0.3), d.either(-math.inf, -math.inf, -1e4, 0.5), **zeroes)
    return op(q, k, v, constant(0, q.dtype) if bias is None else bias, constant(True) if keep is None else keep)


def queries(d):
    """As [batch, tokens, heads, width]; and a number of keys, and of their heads."""
    q = d.pick(SOME_FLOATS, [4], lambda x: _has_fixed(2)(x) and 0 < x.shape[2] < 9) if d.chance(0.3) else None
    if q is None:
        shape = (d.either(1, 2, d.a), d.size(1, 3, 7, 20, 50), d.either(1, 2, 4), d.either(1, 4, 5, 8, 16, 24))
        q = d.like(shape, d.rng.choice(SOME_FLOATS), constants=0)
    heads = q.shape[2]
    return q, d.either(q.shape[1], d.size(1, 2, 9, 33, 65, 270)), d.either(heads, heads, 1, heads // (2 - heads % 2))


@move(2)
def attention(d):
    q, keys, heads = queries(d)
    k, v = (d.like((q.shape[0], keys, heads, n), q.dtype) for n in (q.shape[3], d.either(q.shape[3], 3, 17, 70)))
    return attended(d, q, k, v)


def _dequantised(d, codes, shape, dtype):
    """(codes - zero) * scale, with figures of the given shape. A near miss has a zero that is no code."""
    stop = d.nearly(d.either(I32, dtype), I16, I8)
    zero = d.like(shape, codes.dtype, constants=0.8) if d.chance(0.4) else constant(d.either(0, 3, 127), codes.dtype)
    zero = d.nearly(cast(zero, stop), constant(100, stop) * 3, cast(constant(2.5, F32), stop))
    centred = cast(cast(codes, stop) - zero if d.chance(0.7) else codes, dtype)
    if dtype == I32:
        return centred
    scale = d.constant(shape, dtype, 0.01) if not dims.symbols(*shape) and d.chance(0.8) else d.like(shape, dtype) / 64
    return apply("mul", *d.shuffled([centred, scale]))


def _stored_weights(d, shape, axis, dtype):
    """Bytes of 4, 7 or 8 bits, with figures for the whole, for each output or for blocks of rows; or halves."""
    if dtype == F32 and d.chance(0.15):
        return cast(d.constant(shape, d.either(F16, BF16), 0.2), F32)
    codes = numbers(d.rng, shape, d.either(I8, I8, U8)) >> d.either(0, 0, 1, 4)
    blocks = [n for n in (2, 3, 4, 16, 32) if shape[0] % n == 0]
    if axis == 1 and blocks and d.chance(0.3):
        count = shape[0] // (block := d.rng.choice(blocks))
        return reshape(_dequantised(d, constant(codes.reshape(count, block, -1)), (count, 1, shape[1]), dtype), shape)
    if axis == 1 and d.chance(0.2):
        return transpose(_dequantised(d, constant(codes.T.copy()), (shape[1], 1), dtype), (1, 0))
    along = d.nearly(axis, 1 - axis)
    return _dequantised(d, constant(codes), d.either((), resized((1,) * len(shape), along, shape[along])), dtype)


@move(4)
def quantised_product(d):
    is_conv, dtype = d.chance(0.4), d.either(F32, F32, F32, F32, I32, F16)
    source = pictures if is_conv else rows
    if dtype != I32 and d.chance(0.3):
        x = source(d, [dtype])
    else:
        codes = source(d, [U8, I8, F32])
        if codes.dtype == F32:
            codes = cast(apply("round", codes * 20) + 100, U8)
        per_row = () if is_conv else (*codes.shape[:-1], 1)
        x = _dequantised(d, codes, d.nearly(d.either((), (), per_row), codes.shape[-1:]), dtype)
        x = transpose(x, (1, 0, 2)) if x.rank == 3 and not is_conv and d.chance(0.6) else x
    if 0 in x.shape:
        return x
    if is_conv:
        op, shape = _convolution(d, x)
        return finished(d, op(x, _stored_weights(d, shape, 0, dtype)), 1)
    return finished(d, matmul(x, _stored_weights(d, (x.shape[-1], _columns(d, x.shape[-1])), 1, dtype)), -1)


@move(1)
def quantised_siblings(d):
    """They merge only if they are rescaled alike."""
    codes = rows(d, [U8, I8])
    x = d.like(codes.shape, F32) if d.chance(0.4) else (cast(codes, F32) - d.either(0, 7)) * d.like((), F32)
    dtype, shift, has_zeros, results = d.either(I8, U8), d.either(0, 4), d.chance(0.4), []
    for columns in d.shuffled([4, 6, 16, 1])[: d.either(2, 2, 3)]:
        weights = cast(constant(numbers(d.rng, (x.shape[-1], columns), dtype) >> d.nearly(shift, 1)), F32)
        if d.nearly(has_zeros, not has_zeros):
            weights -= constant(numbers(d.rng, (columns,), dtype) >> shift, F32)
        y = d.shared(matmul(x, weights * d.constant(d.either((), (columns,)), F32, 0.01)))
        y = apply(d.nearly("add", "sub"), y, d.nearly(d.constant([columns]), d.constant([]), d.beside(y)))
        results.append(transpose(y, range(y.rank)[::-1]))
    return results


@move(1)
def narrow_product(d):
    """As the choice of a lower precision leaves it."""
    left, right, sums = d.either((U8, I8, I32), (I8, I8, I32), (I16, I16, I32), (BF16, BF16, F32), (F32, F16, F32))
    if d.chance(0.6):
        x = rows(d, [left])
        return MatMul(sums)(x, d.like((x.shape[-1], _columns(d, x.shape[-1])), right, constants=0.9))
    op, shape = _convolution(d, x := pictures(d, [left]))
    return Conv(op.window, op.groups, sums)(x, d.like(shape, right, constants=0.9))
