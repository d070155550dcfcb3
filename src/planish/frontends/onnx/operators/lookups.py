"""Finding elements among constant keys."""

import numpy as np

from planish.frontends.shared.basics import clip, is_nan, with_axis
from planish.interface.text import dtype_name
from planish.ir.graph import Value
from planish.ir.types import F64, FLOATS, I32, I64, INTEGERS, STRING, U64, Array
from planish.ops import strings
from planish.ops.build import apply, cast, gather, iota, reduce, where
from planish.ops.checks import expect
from planish.ops.folding import constant

# A table with a place for every whole number between the keys may be so many times as long as they are.
_SPARSEST = 16
# Up to so many other numbers, comparing with all of them is faster than a step in Python.
_MOST_COMPARED = 1024
# A bucket fits at one try in four or so, unless the keys were made to collide.
_MOST_TRIES = 200
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def places_among(keys: Array, x: Value) -> Value:
    """Find each element's last place among some keys, or else give their number. NaN finds NaN."""
    expect(keys.dtype == x.dtype, f"the keys are {dtype_name(keys.dtype)}, but the input is {dtype_name(x.dtype)}")
    count = len(keys)
    if x.dtype != STRING and count and np.all((np.abs(keys.astype(F64)) < 2**23) & (keys == np.round(keys))):
        whole = keys.astype(I64)
        low, high = int(whole.min()) - 1, int(whole.max()) + 1
        if high - low <= _SPARSEST * count + _MOST_COMPARED:
            table = np.full(high - low + 1, count, I64)
            last = dict(zip((whole - low).tolist(), range(count)))
            table[list(last)] = list(last.values())
            number = cast(x, I64)
            number = where(apply("eq", cast(number, x.dtype), x), clip(number, low, high), low)
            return gather(constant(table), 0, number - low, clamps=True)
    if x.dtype in INTEGERS and count and (hashed := _hashed(keys.astype(U64), cast(x, U64))) is not None:
        return hashed
    if x.dtype == STRING or not 0 < count <= _MOST_COMPARED:
        return strings.LookUp(tuple(keys.tolist()))(x)
    column, listed = with_axis(x, -1), constant(keys)
    hits = apply("eq", column, listed)
    if x.dtype in FLOATS:
        hits = hits | (is_nan(column) & is_nan(listed))
    found = reduce("max", where(hits, iota(count), -1), [-1], keep_axes=False)
    return where(found < 0, count, found)


def _hashed(keys: Array, x: Value) -> Value | None:
    """A perfect hash. Each bucket of keys gets a factor whose products send them to slots of their own."""
    distinct, from_end = np.unique(keys[::-1], return_index=True)
    bits = len(distinct).bit_length()
    buckets, factors = (distinct * _GOLDEN >> 64 - bits).astype(I64), np.zeros(1 << bits, U64)
    owners, waiting = np.full(2 << bits, -1), np.arange(len(distinct))
    for factor in np.random.PCG64(0).random_raw(_MOST_TRIES) | 1:
        slots = (distinct[waiting] * factor >> 63 - bits).astype(I64)
        clashes = (owners[slots] >= 0) | (np.bincount(slots)[slots] > 1)
        fits = ~np.isin(buckets[waiting], buckets[waiting[clashes]])
        owners[slots[fits]], factors[buckets[waiting[fits]]] = waiting[fits], factor
        if not (waiting := waiting[~fits]).size:
            break
    else:
        return None

    def look_up(table: Array, index: Value) -> Value:
        return gather(constant(table), 0, cast(index, I64), clamps=True)

    # An empty slot repeats the last key with its place, which is right wherever it is found.
    slot = x * look_up(factors, x * constant(_GOLDEN) >> 64 - bits) >> 63 - bits
    places = (len(keys) - 1 - from_end[owners]).astype(I32)
    return where(apply("eq", look_up(distinct[owners], slot), x), cast(look_up(places, slot), I64), len(keys))
