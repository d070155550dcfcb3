"""Moves with single operators: arithmetic, views, indexing, reductions, sizes and control flow."""

import numpy as np
from engines import random_trees
from generated.draft import MOVES, SOME_INTEGERS, SOME_TYPES, move, resized

from planish.frontends.shared.basics import flip, pick
from planish.frontends.shared.cutting import pad_from_within, pad_with
from planish.ir import dims
from planish.ir.graph import Value, builder
from planish.ir.types import BOOL, F32, F64, FLOATS, I32, I64, NUMBERS, TensorType
from planish.ops import ArgSort, Bitcast, If, Normalize, Scan, Scatter, Softmax, While
from planish.ops.build import (
    apply,
    broadcast,
    cast,
    concat,
    dims_of,
    gather,
    iota,
    matmul,
    reduce,
    reshape,
    sliced,
    transpose,
    where,
)
from planish.ops.elementwise import FUNCTIONS
from planish.ops.folding import constant, sizes
from planish.ops.regions import for_each

SOME_NUMBERS = [dtype for dtype in SOME_TYPES if dtype != BOOL]
_WITH_AXES = range(1, 6)
_USUAL = ["add", "sub", "mul", "max", "min", "neg", "abs", "tanh", "sigmoid"]


@move(14)
def arithmetic(d):
    x = d.pick()
    for _ in range(d.either(1, 1, 2, 3)):
        # The tangent has poles all over, and a power of 64-bit integers is slow to compile.
        names = [name for name in [*FUNCTIONS, *_USUAL * 3] if x.dtype in FUNCTIONS[name].dtypes and name != "tan"]
        name = d.rng.choice([name for name in names if name != "pow" or x.dtype in FLOATS or x.dtype.itemsize == 1])
        other = d.beside(x) if FUNCTIONS[name].arity > 1 else None
        if name == "where":
            x = where(d.beside(x, BOOL), *d.shuffled([x, other]))
        elif FUNCTIONS[name].compares and d.chance(0.6):
            x = where(apply(name, x, other), x, d.beside(x))
        elif name in ("sqrt", "log", "log1p", "pow", "acosh") and d.chance(0.8):
            x = apply(name, apply("abs", x) + 1, *[other] * (other is not None))
        else:
            x = apply(name, *d.shuffled([x, *[other] * (other is not None)]))
        d.shared(x)
    return x


@move(1)
def long_chain(d):
    """Its expression outgrows what one kernel takes."""
    x = y = d.pick([I32, I64, F32], _WITH_AXES)
    for _ in range(d.either(6, 9)):
        y = apply(
            d.either("max", "min", "sub"), y, sliced(y, 0, y.shape[0] - 1, y.shape[0], -1) if d.chance(0.3) else -y + x
        )
    return y


@move(2)
def conversion(d):
    x = d.pick()
    twins = [dtype for dtype in SOME_INTEGERS if dtype.itemsize == x.dtype.itemsize]
    return Bitcast(d.rng.choice(twins))(x) if x.dtype != BOOL and d.chance(0.2) else cast(x, d.rng.choice(SOME_TYPES))


def regrouped(d, x):
    """The same elements under another shape."""
    factors = []
    for size in x.shape:
        part = d.rng.choice([n for n in (1, 2, 3, 4, d.a, d.b) if dims.exact_quotient(size, n) is not None])
        factors += d.shuffled([part, dims.exact_quotient(size, part)]) if part != 1 or d.chance(0.2) else [size]
    factors = d.shuffled(factors) if d.chance(0.2) else factors
    while len(factors) > 5 or (len(factors) > 1 and d.chance(0.5)):
        at = d.rng.randrange(len(factors) - 1)
        factors[at : at + 2] = [factors[at] * factors[at + 1]]
    return reshape(x, [size for size in factors if size != 1] if d.chance(0.2) else factors or [1])


def cut(d, x, axis):
    n = x.shape[axis]
    one, rest, few = dims.minimum(n, 1), dims.maximum(n - 1, 0), dims.minimum(n, d.either(2, 3, d.b))
    usual = [(0, n // 2), (n // 2, n - n // 2), (n - 1, n, -1), (0, (n + 1) // 2, 2), (1, (n + 1) // 3, 3), (one, rest)]
    rare = [(0, one), (rest, one), (n - few, few), (0, few), (n - 1, n // 2, -2), (0, 1), (0, 0), (rest, 2 * one, 0)]
    return sliced(x, axis, *d.rng.choice(usual * 2 + rare))


def view(d, x):
    kind = d.rng.randrange(8)
    if kind < 2 and x.rank > 1:
        return transpose(x, d.shuffled(range(x.rank)))
    if kind < 5 and x.rank:
        return cut(d, x, d.axis(x))
    if kind == 5 and x.rank < 5:
        at = d.rng.randint(0, x.rank)
        x = reshape(x, (*x.shape[:at], 1, *x.shape[at:])) if at and 1 not in x.shape else x
        shape = [d.size(1, 2, 3, 5) if n == 1 else d.a if n == d.u else n for n in x.shape]
        return broadcast(x, [d.size(1, 2)] * (x.rank < 5 and d.chance(0.4)) + shape)
    return regrouped(d, x)


@move(14)
def views(d):
    x = d.pick()
    for _ in range(d.either(1, 1, 2, 2, 3, 5)):
        x = d.shared(view(d, x))
    return x


@move(6)
def concatenation(d):
    x = d.pick(ranks=_WITH_AXES)
    axis = d.axis(x)
    rest = resized(x.shape, axis, 0)
    fitting = [y for y in d.values if y.rank == x.rank and resized(y.shape, axis, 0) == rest] or [x]
    others = [
        cast(d.rng.choice(fitting), x.dtype)
        if d.chance(0.6)
        else d.like(resized(x.shape, axis, d.size(0, 1, 2, 5)), x.dtype)
        for _ in range(d.either(1, 1, 2))
    ]
    return concat(d.shuffled([x, *others]), axis)


@move(1)
def padding(d):
    x = d.pick(ranks=_WITH_AXES)
    place = d.axis(x), d.either(0, 1, 2, d.b), d.either(0, 1, 3)
    if d.chance(0.5):
        return pad_with(d.like((), x.dtype), x, *place)
    return pad_from_within(x, *place, d.either("edge", "reflect", "wrap"))


def _indices(d, x, axis, may_stray=False):
    """For some neighbouring axes. Nearly always they lie within those."""
    shape = tuple(d.size(1, 2, 3, 5, 17) for _ in range(d.either(0, 1, 1, 1, 2) if x.rank < 5 else 1))
    found = []
    for size in x.shape[axis : axis + d.either(1, 1, 1, 2)]:
        index = d.like(d.stretchable(shape) if found else shape, d.either(I64, I64, I32))
        found.append(index if may_stray or d.chance(0.02) else apply("rem", index, size))
    return found


@move(5)
def gathering(d):
    x, clamps = d.pick(ranks=_WITH_AXES), d.chance(0.4)
    axis = d.axis(x)
    return gather(x, axis, *_indices(d, x, axis, clamps), clamps=clamps)


@move(3)
def scattering(d):
    x = d.pick(ranks=_WITH_AXES)
    axis = d.axis(x)
    indices = _indices(d, x, axis)
    picked = gather(x, axis, *indices)
    combiners = ["min", "max", *["add"] * 2 * (x.dtype != BOOL), *["mul"] * (x.dtype in SOME_INTEGERS)]
    updates = picked if d.chance(0.15) else d.beside(picked)
    return Scatter(axis, d.either(None, d.rng.choice(combiners)))(x, updates, *indices)


def _combiner(d, x):
    return d.either("min", "max") if x.dtype == BOOL else d.either("add", "add", "add", "max", "min", "mul")


@move(6)
def reduction(d):
    x = d.pick(ranks=_WITH_AXES)
    combiner, keeps = _combiner(d, x), d.chance(0.6)
    x = 1 + apply("tanh", x) / 8 if combiner == "mul" and x.dtype in FLOATS else x
    total = reduce(combiner, x, [d.axis(x) for _ in range(d.either(1, 1, 2, 4))], keeps)
    return apply("max" if x.dtype == BOOL else "sub", x, total) if keeps and d.chance(0.4) else total


@move(4)
def along_lines(d):
    x = d.floats(1)
    axis = d.axis(x)
    return d.either(Softmax(axis), Normalize(axis, d.either(1e-5, 0.1), centres=d.chance(0.6)))(x)


@move(2)
def scan(d):
    x = d.pick(ranks=_WITH_AXES)
    return Scan(_combiner(d, x), d.axis(x))(x)


@move(1)
def sorting(d):
    x = d.pick(ranks=_WITH_AXES)
    axis = d.axis(x)
    size = x.shape[axis]
    count = (size + 1) // 2 if d.chance(0.5) else None
    order = ArgSort(axis, d.chance(0.5), count)(x)
    places = [iota(size, x.rank - 1 - i) for i, size in enumerate(x.shape)]
    return order if d.chance(0.4) else gather(x, 0, *resized(places, axis, order))


@move(1)
def trees(d):
    x = d.pick(dtypes=(F32, F64), ranks=(2,))
    if not isinstance(features := x.shape[1], int) or not features:
        return x
    return random_trees(features, x.dtype, trees=2 if d.chance(0.5) else 9, width=1 if d.chance(0.5) else 3)(x)


@move(3)
def positions(d):
    x = d.pick(SOME_NUMBERS, _WITH_AXES)
    here, there = (iota(x.shape[axis], x.rank - 1 - axis) for axis in (d.axis(x), d.axis(x)))
    if d.chance(0.5):
        return x + cast(here - there * d.either(0, 2), x.dtype)
    return where(here <= there + d.either(0, -1, x.shape[0] // 2), x, d.either(0, 1))


@move(3)
def shape_arithmetic(d):
    """As exporters spell it. It is folded into dimensions, and may decide a size."""
    x = d.pick(ranks=_WITH_AXES)
    dtype = d.either(I64, I64, I32)
    shape = y = sizes(x.shape, dtype)
    for _ in range(d.rng.randint(1, 3)):
        other = d.either(d.constant([], dtype), d.constant(y.shape, dtype), sizes(d.b - 2, dtype), shape)
        name = d.either("add", "sub", "mul", "div", "rem", "min", "max", "lt", "le", "eq")
        y = apply(name, *d.shuffled([y, other]))
        y = (
            d.either(cast(y, dtype), where(~y, other, shape))
            if y.dtype == BOOL
            else d.either(y, y, -y, apply("abs", y))
        )
    y = reduce(d.either("add", "min", "max"), y, [0]) if d.chance(0.5) else sliced(y, 0, d.axis(x), 1)
    if d.chance(0.5):
        return y
    axis = d.axis(x)
    return sliced(x, axis, 0, dims.clamp(dims_of(y, -20, 20)[0], 0, x.shape[axis]))


@move(2)
def size_from_data(d):
    x = d.pick(ranks=_WITH_AXES)
    axis = d.axis(x)
    (size,) = dims_of(reduce("add", cast(d.like([d.size(1, 3, 6)], BOOL, constants=0), I64), [0]), 0, 20)
    if d.chance(0.3):
        return concat(d.shuffled([x, d.like(resized(x.shape, axis, size), x.dtype)]), axis)
    size = dims.minimum(size, x.shape[axis])
    return sliced(x, axis, *d.either((0, size), (size, x.shape[axis] - size)))


def _grown(d, given, wanted):
    """Some moves inside a region, and for each wanted type a value of it. A size of None may be anything."""
    outer, d.values = d.values, [*d.values, *given]
    try:
        for _ in range(d.either(0, 1, 1, 2)):
            d.play(d.rng.choice(MOVES))
        results = []
        for dtype, shape in wanted:
            fitting = [
                x for x in d.values if x.rank == len(shape) and all(n in (None, m) for n, m in zip(shape, x.shape))
            ]
            result = cast(fitting[-1] if d.chance(0.6) else d.rng.choice(fitting), dtype)
            if d.values[-1] not in fitting and dtype in NUMBERS:
                total = reduce("add", cast(d.values[-1], F32), range(d.values[-1].rank), keep_axes=False)
                result += cast(apply("tanh", total / 16) * 3, dtype)
            results.append(result)
        return results
    finally:
        d.values = outer


@move(2)
def branch(d):
    given = [d.pick() for _ in range(d.either(1, 1, 2))]
    flag = d.input((), BOOL) if d.chance(0.6) else sizes(d.either(d.a, d.b)) < 3
    wanted = [(x.dtype, [None if d.chance(0.3) else size for size in x.shape]) for x in given]
    regions = []
    for _ in range(2):
        with builder().region() as region:
            region.outputs = _grown(d, given, wanted)
        regions.append(region)
    symbols, results = [], []
    for first, second in zip(*(region.outputs for region in regions)):
        own = {axis: builder().fresh_symbol() for axis in range(first.rank) if first.shape[axis] != second.shape[axis]}
        symbols += own.values()
        results.append(first.type.with_shape(*(own[i].dim if i in own else n for i, n in enumerate(first.shape))))
    return list(builder().add(If(*regions, tuple(results), tuple(symbols)), [flag]))


@move(2)
def loop(d):
    """Its state may change places, pass through untouched, and grow along an axis."""
    x = d.pick()
    first = [x, *[d.like(x.shape, x.dtype) for _ in range(d.either(0, 1))]]
    rounds = d.either(constant(np.int64(2)), sizes(dims.minimum(d.a, 3)), apply("rem", d.input((), I64), 4))
    axis, symbol = d.either(0, d.axis(x)) if x.rank and d.chance(0.5) else None, builder().fresh_symbol()
    with builder().region() as body:
        count, state = Value(TensorType(I64, ())), [Value(y.type) for y in first]
        body.inputs = [Value(TensorType(BOOL, ())), count, *state]
        results = _grown(d, [count, *d.shuffled(state)], [(x.dtype, x.shape)] * len(state))
        body.outputs = [count + 1 < rounds, count + 1, *results]
        if axis is not None:
            body.inputs.append(log := Value(x.type.with_shape(*resized(x.shape, axis, symbol.dim))))
            pieces = [log, d.either(*state, *results, cut(d, log, axis))]
            body.outputs.append(concat(pieces if d.chance(0.8) else pieces[::-1], axis))
    first += [] if axis is None else [sliced(x, axis, 0, d.either(0, x.shape[axis]))]
    op = While(body, () if axis is None else (symbol,))
    return list(builder().add(op, [rounds > 0, constant(np.int64(0)), *first])[2:])


@move(1)
def recurrence(d):
    """A cell over time. Its columns may change places, and now and then its rows meet."""
    steps, rows, width, gates = d.either(d.a, d.b, 1, 3), d.size(), d.either(1, 3, 16, 40, 128), d.either(1, 2, 4)
    dtype, depth = d.either(F32, F32, F32, F64), d.either(width, 5)
    xs, lengths = d.like((steps, rows, depth), dtype), d.like((rows, 1), I64)
    first = [d.like((rows, width), dtype) for _ in range(2)]
    inward, recurrent = (d.constant((size, gates * width), dtype, 1 / size) for size in (depth, width))
    starts = [d.either(d.rng.randrange(gates) * width, d.rng.randint(0, (gates - 1) * width)) for _ in range(2)]
    mirrored, is_backwards, masks = d.nearly(None, 0, 1), d.chance(0.3), d.chance(0.3)
    kept = [d.rng.randrange(4) for _ in range(d.either(0, 1, 2))]

    def one_round(index, h, c):
        time = steps - 1 - index if is_backwards else index
        sums = matmul(pick(xs, 0, time), inward) + matmul(h, recurrent)
        gate, news = (sliced(sums if mirrored is None else flip(sums, mirrored), 1, at, width) for at in starts)
        memory = apply("sigmoid", gate) * c + news
        hidden = where(lengths > time, apply("tanh", memory), h) if masks else apply("tanh", memory)
        return [hidden, memory, *([hidden, memory, h, sums][place] for place in kept)]

    return for_each(steps, first, one_round)
