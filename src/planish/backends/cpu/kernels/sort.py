"""Stable sorting of positions, and of only the first so many. Elements become unsigned keys with the same order.

for each line:                                          shared between the threads
    for each vector: keep the keys that may be among the first
        if the room is full: find a bound by bisection, and drop what lies beyond it
    sort what is kept: a few by counting each one's predecessors, and more by radix

No order of the input makes that slower than linear.
"""

import operator
from dataclasses import dataclass
from functools import partial

import numpy as np

from planish.backends.cpu.halves import widen
from planish.backends.cpu.kernels.registry import Setting, candidates_for
from planish.backends.cpu.language import Function, Kernel, Lanes, Library, Pointer, Val, larger, select, smaller, times
from planish.backends.cpu.points import Point
from planish.ir.graph import Node
from planish.ir.tensors import Tensor
from planish.ir.types import I32, I64, U32, U64, DType
from planish.lowering.candidates import AsExpression, Candidate, Choice
from planish.ops import ArgSort

_CYCLES_PER_SORTED = 40
# Counting predecessors takes quadratic time, but up to so many vectors less than clearing a radix sort's tables.
_MOST_COUNTED_VECTORS = 12
_DIGIT_BITS = 8


@dataclass(frozen=True)
class SortKernel:
    axis: int
    descending: bool

    name = "sort"

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        x, axis = operands[0], self.axis
        rows, size = k.dims(x.shape[:axis] + x.shape[axis + 1 :]) or [1], k.dim(x.shape[axis])
        count, dtype = k.dim(result.shape[axis]), U64 if x.dtype.itemsize == 8 else U32
        width = k.target.lanes(dtype)
        room = smaller(size, 2 * count + 4 * width)
        spare = room + 2 * width  # where the second half of the scratch starts
        keys, places = k.scratch(dtype, 2 * spare), k.scratch(I64, 2 * spare)
        prune, sort = (k.library.shared((f, dtype), partial(f, k.library, dtype)) for f in (_pruner, _sorter))
        for start, stop in k.parallel(times(rows), size + _CYCLES_PER_SORTED * room):
            for row in k.walk(rows, start, stop):
                others, held, bound = row[: x.rank - 1], k.variable(0), k.variable(np.iinfo(dtype).max, dtype)
                for lanes in k.vectors(size, width):
                    key = _key(widen(Point(k, others, lanes, axis).read(x)))
                    key = ~key if self.descending else key
                    passes = (key <= bound.value) & lanes.mask(k.body)
                    with k.when(passes.any()):
                        (keys + held.value).store_chosen(key, passes)
                        (places + held.value).store_chosen(lanes.steps(k.body) + lanes.start, passes)
                        held.value = held.value + passes.count()
                        with k.when(held.value > room):
                            held.value = k.call(prune, keys, places, held.value, count)
                            bound.value = larger(keys[held.value], 1) - 1  # a later one that ties comes too late
                with k.when(held.value > count + count // 4 + width):
                    held.value = k.call(prune, keys, places, held.value, count)
                order = places + k.call(sort, keys, places, held.value, spare)
                for lanes in k.vectors(count, width):
                    Point(k, others, lanes, axis).write(result, order[lanes])


def _key(x: Val) -> Val:
    """Both zeros get one key, and every NaN the greatest."""
    signed, unsigned = (I64, U64) if x.dtype.itemsize == 8 else (I32, U32)
    if x.is_float:
        bits = (x + 0).bits_as(signed)
        flipped = bits ^ ((bits >> signed.itemsize * 8 - 1) | np.iinfo(signed).min)
        key: Val = select(x.differs(x), -1, flipped).to(unsigned)
        return key
    return (x.to(signed) ^ np.iinfo(signed).min if x.is_signed else x).to(unsigned)


def _pruner(library: Library, dtype: DType) -> Function:
    """f(keys, places, held, count) keeps little more than the first `count`, as they lie, and gives their number.

    After the last key it leaves one that none of them exceeds.
    """
    f, width = Function(library, "prune", 4), library.target.lanes(dtype)
    keys, places, (held, count) = Pointer.at(f.parameters[0], dtype), Pointer.at(f.parameters[1], I64), f.parameters[2:]
    least, most = f.variable(keys[0], width=width), f.variable(keys[0], width=width)
    for lanes in f.vectors(held, width):
        least.value, most.value = (
            smaller(least.value, lanes.where(keys[lanes], keys[0])),
            larger(most.value, keys[lanes]),
        )
    low, high, ties = f.variable(least.value.fold(smaller)), f.variable(most.value.fold(larger)), f.variable(count)
    with f.repeat() as go_on_while:
        go_on_while(low.value < high.value)
        middle, within = low.value + ((high.value - low.value) >> 1), f.variable(0)
        for lanes in f.vectors(held, width):
            within.value = within.value + ((keys[lanes] <= middle) & lanes.mask(f.body)).count()
        is_short = within.value < count
        low.value, high.value = select(is_short, middle + 1, low.value), select(is_short, high.value, middle)
        ties.value = select(is_short, count - within.value, ties.value)  # how many that equal the bound may be needed
        go_on_while(is_short | (within.value > count + count // 8 + 1))
    kept = f.variable(0)
    for lanes in f.vectors(held, width):
        key, place = keys[lanes], places[lanes]
        stays = ((key < high.value) | (key.equals(high.value) & (ties.value > 0))) & lanes.mask(f.body)
        (keys + kept.value).store_chosen(key, stays)
        (places + kept.value).store_chosen(place, stays)
        kept.value, ties.value = kept.value + stays.count(), ties.value - key.equals(high.value).count()
    keys[kept.value] = high.value
    f.finish(kept.value)
    return f


def _sorter(library: Library, dtype: DType) -> Function:
    """f(keys, places, held, spare) gives where the sorted places start: at 0 or at `spare`."""
    f, width = Function(library, "sort", 4), library.target.lanes(dtype)
    keys, places, (held, spare) = Pointer.at(f.parameters[0], dtype), Pointer.at(f.parameters[1], I64), f.parameters[2:]
    with f.when(held <= _MOST_COUNTED_VECTORS * width):
        for first in f.loop(held, 0, width):
            key, rank = keys[Lanes(first, width)], f.variable(0, dtype, width)
            own = (Lanes(0, width).steps(f.body) + first).to(dtype)
            for other in f.loop(held):
                precedes = select(f.value(other).to(dtype) < own, keys[other] <= key, keys[other] < key)
                rank.value = select(precedes, rank.value + 1, rank.value)
            keys[Lanes(spare + first, width)] = rank.value
        for i in f.loop(held):
            places[spare + keys[spare + i].to(I64)] = places[i]
        f.finish(spare)
    varying, source, digits = f.variable(0, dtype, width), f.variable(0), 1 << _DIGIT_BITS
    for lanes in f.vectors(held, width):
        varying.value = varying.value | lanes.where(keys[lanes] ^ keys[0], 0)
    starts = f.stack(digits)
    for shift in f.loop(dtype.itemsize * 8, 0, _DIGIT_BITS):
        digit = partial(_digit, f.value(shift).to(dtype))
        with f.when(digit(varying.value.fold(operator.or_)).differs(0)):
            target, total = spare - source.value, f.variable(0)
            for lanes in f.vectors(digits, width):
                starts[lanes] = 0
            for i in f.loop(source.value + held, source.value):
                starts[digit(keys[i])] = starts[digit(keys[i])] + 1
            for i in f.loop(digits):
                starts[i], total.value = target + total.value, total.value + starts[i]
            for i in f.loop(source.value + held, source.value):
                key, place = keys[i], places[i]
                at = starts[digit(key)]
                keys[at], places[at], starts[digit(key)] = key, place, at + 1
            source.value = target
    f.finish(source.value)
    return f


def _digit(shift: Val, key: Val) -> Val:
    return ((key >> shift) & ((1 << _DIGIT_BITS) - 1)).to(I64)


@candidates_for(ArgSort)
def _sort(op: ArgSort, node: Node, setting: Setting) -> list[Candidate]:
    return [Candidate(Choice(SortKernel(op.axis, op.descending), (AsExpression(node.inputs[0].dtype),), I64))]
