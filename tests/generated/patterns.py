"""Moves that spell out what the passes look for, rightly or with a slip. Those about weights are in products.py."""

import math

import numpy as np
from generated.draft import SOME_FLOATS, SOME_TYPES, move, resized
from generated.moves import SOME_NUMBERS, cut, regrouped, view
from generated.products import masks, queries

from planish.frontends.shared.resampling import AxisResize, Resampler
from planish.ir import dims
from planish.ir.types import BOOL, F16, F32, F64, FLOATS, HALVES, I32, I64
from planish.ops import Conv, Normalize, Softmax, WindowAxis
from planish.ops.build import (
    apply,
    as_value,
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
from planish.ops.folding import constant, sizes


def _filled(d, x, number, other):
    """A constant that broadcasts with x, and may add axes to it. A near miss has another number in one place."""
    fixed = [size if isinstance(size, int) else 1 for size in x.shape]
    array = np.full(d.either((), (), d.stretchable(fixed), (2, *[1] * x.rank)[: 5 * (x.rank < 5)]), number, x.dtype)
    if array.size and d.nearly(False, True):
        array.flat[d.either(0, -1)] = other
    return constant(array)


@move(3)
def identity(d):
    x = d.pick(SOME_NUMBERS)
    is_float = x.dtype in FLOATS
    match d.rng.randrange(6):
        case 0:
            name = d.either("mul", "div", *["pow"] * is_float)
            return apply(name, *d.nearly([x, _filled(d, x, 1, 2)], [_filled(d, x, 1, 2), x]))
        case 1:
            zero = _filled(d, x, d.either(0.0, -0.0), d.either(1, 0.0, -0.0))
            x = x * 0 if d.chance(0.3) else x
            return apply(d.either("add", "sub"), *d.nearly([x, zero], [zero, x]))
        case 2:
            flags = d.beside(x, BOOL)
            flags = d.either(~flags, ~~flags, flags & _filled(d, flags, True, False), flags | constant(True))
            return where(flags, x, d.beside(x))
        case 3:
            flags = _filled(d, cast(x, BOOL), chosen := d.chance(0.5), not chosen)
            return where(flags, *d.shuffled([x, d.beside(x)]))
        case 4 if x.rank:
            places = iota(x.shape[0], x.rank - 1)
            return where(apply(d.nearly("le", "lt"), d.nearly(0, 1), d.nearly(places, places - 1, -places)), x, 1)
    return x - x if is_float else ~~x & 1


@move(1)
def power(d):
    """A root stands in for it only where the base is neither -0 nor minus infinity."""
    x = d.floats()
    size = apply("abs", x)
    positive = d.either(x * x, size, size + 1, apply("exp", x), size / (size + 1))
    base = d.either(x, x * 0, x / 0, positive, positive, positive * -0.0, positive - 0.5, x * d.beside(x))
    return apply("pow", base, _filled(d, x, d.either(2, 3, 0.5, 0.5, -0.5, -0.5, -2, 1.5), 1))


@move(2)
def casts(d):
    x = d.pick()
    stop = d.shared(cast(x, d.either(F32, F64, I64, d.rng.choice(SOME_TYPES), d.rng.choice(SOME_TYPES))))
    return cast(stop, d.either(x.dtype, x.dtype, d.rng.choice(SOME_TYPES)))


@move(3)
def repeated(d):
    """Broadcasts move past arithmetic and views."""
    x = d.pick(ranks=range(1, 5))
    y = broadcast(d.beside(x), x.shape)
    for _ in range(d.either(1, 2, 3)):
        match d.rng.randrange(4):
            case 0:
                y = apply("max", y, broadcast(d.beside(y), y.shape) if d.chance(0.5) else d.beside(y))
            case 1:
                y = cast(y, d.rng.choice(SOME_TYPES))
            case _:
                y = view(d, y)
    return y


@move(2)
def there_and_back(d):
    """Chains of reshapes and transpositions that cancel, or all but."""
    x = d.pick(ranks=range(1, 5))
    split = d.shared(regrouped(d, x))
    order = d.shuffled(range(split.rank))
    turned = d.shared(transpose(split, order))
    turned = reshape(regrouped(d, turned), d.nearly(turned.shape, turned.shape[::-1]))
    return reshape(transpose(turned, d.either(np.argsort(order).tolist(), order)), x.shape)


@move(2)
def cut_and_joined(d):
    x = d.pick(ranks=range(1, 6))
    axis, step = d.axis(x), d.either(1, 1, 1, 2)
    count = x.shape[axis] // step
    half = d.either(count // 2, dims.minimum(count, 1))
    first = sliced(x, axis, 0, half, step)
    start, size, step = d.nearly((half * step, count - half, step), (0, count - half, step), (half, count - half, 1))
    second = sliced(d.nearly(x, d.like(x.shape, x.dtype)), axis, start, size, step)
    pieces = d.nearly([first, second], [second, first], [first, sliced(x, axis, 0, 0), second], [first, x, second])
    joined = d.shared(concat(pieces, axis))
    if d.chance(0.4):
        joined = concat(d.shuffled([joined, d.like(joined.shape, x.dtype)]), d.nearly(axis, d.axis(x)))
    if d.chance(0.3):
        return joined
    places = [(0, half), (half, count - half), (1, dims.minimum(half, dims.maximum(count - 1, 0)))]
    return sliced(joined, axis, *d.rng.choice(places)) if d.chance(0.6) else cut(d, joined, d.nearly(axis, d.axis(x)))


@move(3)
def counting_gather(d):
    """Indices that merely count are a slice, unless they leave the axis or walk it together."""
    x = d.pick(ranks=range(1, 5))
    axis, clamps, indices = d.axis(x), d.chance(0.4), []
    lengths = x.shape[axis : axis + d.either(1, 1, 2)]
    for place, n in enumerate(lengths):
        few = dims.minimum(n, 2)
        start, count = d.either((0, n), (n // 2, n - n // 2), (-few, few), (n - few, few), (0, 1), (-1, 1))
        start += d.nearly(0, 1, -1)
        if isinstance(start, int) and isinstance(count, int) and d.chance(0.5):
            index = constant(np.arange(start, start + count) * d.nearly(1, -1, 0), d.either(I64, I32))
        elif count == 1:
            index = sizes([start])
        else:
            index = d.either(iota(count), sliced(iota(count + 2), 0, 2, count) + -2) + start
            index = d.nearly(index, index + iota(count), index / 2)
        trailing = d.nearly(len(lengths) - 1 - place, 0, place)
        index = reshape(index, () if count == 1 and d.chance(0.5) else (count, *[1] * trailing))
        indices.append(broadcast(index, (d.size(0, 2), *index.shape)) if not place and d.chance(0.15) else index)
    return gather(x, axis, *indices, clamps=clamps)


@move(3)
def spelled_norm(d):
    x = d.floats(1)
    first = d.either(x.rank - 1, d.axis(x))

    def mean(y):
        axes = d.nearly(range(first, x.rank), [d.axis(x)], range(x.rank))
        count = dims.product(x.shape[first:])
        total = d.shared(reduce(d.nearly("add", "max"), y, axes))
        return total / as_value(d.nearly(count, count + 1, x.shape[0], x.shape[-1]), x.dtype)

    centred = d.shared(d.nearly(x, d.like(x.shape, x.dtype)) - mean(x)) if d.chance(0.6) else x
    if d.chance(0.15):
        return Normalize(d.nearly(first, d.axis(x)), 0.01, d.chance(0.3))(centred)
    squares = d.nearly(d.either(centred * centred, apply("pow", centred, 2)), centred * x, apply("abs", centred))
    epsilon = constant(np.full(d.nearly((), (1,) * (x.rank + 1)), d.nearly(d.either(1e-5, 0.1), 0, -1e-3), x.dtype))
    variance = mean(squares)
    rms = d.nearly(apply("sqrt", variance + epsilon), apply("sqrt", variance) + epsilon)
    top = d.nearly(centred, x) * d.beside(x) if d.chance(0.3) else d.nearly(centred, x)
    return d.either(top / rms, top * (d.nearly(1, 2) / rms), top * apply("pow", variance + epsilon, -0.5))


@move(2)
def spelled_gelu(d):
    x = d.floats()
    root, one = d.nearly(math.sqrt(2), 1.4142, 1.4, -math.sqrt(2)), d.nearly(1, 1.001, 0)
    inner = d.nearly(x, -x, d.beside(x))
    erf = d.shared(apply(d.nearly("erf", "tanh"), d.either(inner / root, inner * (1 / root))))

    def half(y):
        return d.either(y * _filled(d, y, 0.5, 0.25), y / d.nearly(2, 0.5, 2.001))

    return d.either(half(x * (one + erf)), half(x) * (erf + one), x * half(one + erf), x * (one / 2 + half(erf)))


def _resampled(d, x, axis):
    """As the front ends spell it."""
    factor, length = d.either(2, 3), x.shape[axis]
    resize = AxisResize(axis, length, factor * length, constant(factor, F32), constant(1, F32))
    resampler = Resampler(d.either("nearest", "linear", "cubic"), d.either("half_pixel", "asymmetric"), "floor")
    return resampler(x, [resize])


@move(2)
def upsampled_channels(d):
    """A convolution that only mixes channels moves before a resize that only mixes pixels."""
    extents = [d.size(1, 2, 3, 5) for _ in range(d.either(1, 2))]
    y = d.like((d.either(1, 2, d.a), d.nearly(d.either(16, 19), 8), *extents), d.nearly(F32, F64, F16), 0)
    for axis in range(2, y.rank):
        if d.chance(0.4):
            y = d.shared(_resampled(d, y, axis))
            continue
        places, trailing = iota(2 * y.shape[axis]), y.rank - 1 - axis
        low, high = (gather(d.nearly(y, -y), axis, (places + n) / 2, clamps=True) for n in (0, 1))
        share = d.nearly(cast(reshape(places & 1, (*places.shape, *[1] * trailing)), y.dtype) / 4, d.beside(low))
        blend = low * d.nearly(1 - share, high) + d.nearly(high * share, share)
        y = d.shared(d.either(low, blend, blend, where(share > 0, low, d.nearly(high, 1))))
    others = [d.like(resized(y.shape, 1, d.either(1, 4, 16)), y.dtype) for _ in range(d.either(0, 1, 2))]
    y = concat(d.shuffled([y, *others]), 1)
    window = tuple(WindowAxis(1, d.nearly(1, 2), 1, d.nearly(0, 1), size) for size in y.shape[2:])
    return Conv(window)(y, d.shared(d.constant((d.either(1, 5, 16), y.shape[1], *[1] * len(window)), y.dtype)))


@move(5)
def spelled_attention(d):
    q, keys, shared_heads = queries(d)
    (batch, tokens, heads, width), dtype = q.shape, q.dtype
    is_flat, is_tiled = d.chance(0.25), d.nearly(False, True)

    def operand(width):
        x = transpose(d.like((d.nearly(batch, 1), keys, shared_heads, width), dtype), (0, 2, 1, 3))
        if shared_heads not in (1, heads) or is_flat or d.chance(0.5):
            at = 1 if is_tiled else 2
            x = reshape(x, (*x.shape[:at], 1, *x.shape[at:]))
            x = broadcast(x, (batch, *resized(x.shape, at, heads // shared_heads)[1:]))
            x = reshape(x, (batch, heads, keys, width))
        return reshape(x, (batch * heads, keys, width)) if is_flat else x

    def scaled(x):
        factor = d.nearly(d.either(0.5, 0.3, -0.25), 0, None)
        factor = d.beside(x) if factor is None else factor
        return d.either(x, x, x * factor, x / (2 if factor == 0 else factor))

    q = transpose(scaled(q), (0, 2, 1, 3))
    q, k = reshape(q, (batch * heads, tokens, width)) if is_flat else q, scaled(operand(width))
    k, is_widened = transpose(k, (*range(k.rank - 2), -1, -2)), dtype in HALVES and d.chance(0.5)
    scores = d.shared(matmul(cast(q, F32), cast(k, F32)) if is_widened else matmul(q, k))
    flat = scores.shape
    if is_flat and d.chance(0.6):
        scores = reshape(
            scores, d.nearly((batch, heads, tokens, keys), (heads, batch, tokens, keys), (batch, heads, keys, tokens))
        )
    if dtype in HALVES and d.chance(0.2):
        scores = cast(scores, F32)
    fill = d.either(-math.inf, -1e4, -1e4 if scores.dtype == F16 else -1e30, 0)
    steps = ["scale", "bias", *["bias"] * d.chance(0.3), "fill", *["fill"] * d.chance(0.3)]
    for step in d.either(steps, steps, steps, d.shuffled(steps), [*steps[1:], "scale"]):
        bias, keep = masks(d, d.nearly(scores.shape, (2, *scores.shape)[-5:]), scores.dtype)
        if is_widened and step == "fill":
            scores = cast(scores, d.nearly(dtype, F32))
        elif is_widened and bias is not None:
            bias = cast(cast(bias, d.nearly(dtype, F32)), scores.dtype)
        if step == "scale":
            scores = scaled(scores)
        elif step == "bias" and bias is not None:
            scores = d.nearly(d.either(scores + bias, bias + scores, scores - (-bias)), bias - scores)
        elif step == "fill" and keep is not None:
            filler = d.nearly(max(fill, -1e4) if is_widened and d.chance(0.7) else fill, -3, math.inf, d.beside(scores))
            scores = d.either(where(keep, scores, filler), where(~keep, filler, scores), where(keep, filler, scores))
    scores = cast(d.shared(scores), d.nearly(F32 if dtype in HALVES and d.chance(0.5) else scores.dtype, *SOME_FLOATS))
    weights = d.shared(Softmax(scores.rank - d.nearly(1, 2))(scores))
    weights = cast(weights, dtype) if d.chance(0.5) else weights
    if d.chance(0.3):
        weights = where(apply("eq", weights, weights), weights, d.nearly(0, 1))
    weights = cast(reshape(weights, flat) if is_flat and weights.type.size == dims.product(flat) else weights, dtype)
    return transpose(y := matmul(weights, operand(d.either(width, 3))), (*range(y.rank - 3), -2, -3, -1))
