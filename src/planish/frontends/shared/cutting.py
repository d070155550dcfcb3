"""Cutting axes, lengthening them and repeating them."""

from collections.abc import Sequence

from planish.frontends.shared.basics import size_list
from planish.ir import dims
from planish.ir.dims import Dim, Shape
from planish.ir.graph import Value
from planish.ops.build import apply, broadcast, concat, gather, iota, known, reshape, settled, sliced, where
from planish.ops.checks import expect, require, require_equal


def split_into(x: Value, axis: int, parts: Sequence[Dim]) -> tuple[Value, ...]:
    length = x.shape[axis]
    for part in parts:
        require(part, "the split must not be negative, but is {}", tuple(parts))
    require_equal(dims.total(parts), length, "the sizes {} do not add up to the axis of {}", tuple(parts), length)
    return tuple(sliced(x, axis, dims.total(parts[:index]), part) for index, part in enumerate(parts))


def pad_with(fill: Value, x: Value, axis: int, before: Dim, after: Dim) -> Value:
    """Pad an axis with a number. A negative pad removes elements."""
    length = x.shape[axis]

    def filler(size: Dim) -> Value:
        return broadcast(fill, dims.shape_with(x.shape, axis, size))

    if known(before) and known(after):
        return concat([*([filler(before)] if before != 0 else []), x, *([filler(after)] if after != 0 else [])], axis)
    if known(-before) and known(-after):
        return sliced(x, axis, -before, length + before + after)
    at = iota(length + before + after) - before
    return gather(concat([x, filler(1)], axis), axis, where(at < 0, length, at), clamps=True)


def pad_from_within(x: Value, axis: int, before: Dim, after: Dim, mode: str) -> Value:
    """Pad with the axis's own elements: those that negative pads leave."""
    size = x.shape[axis] + before + after
    cut_before, cut_after = settled(dims.maximum(-before, 0)), settled(dims.maximum(-after, 0))
    length = x.shape[axis] - cut_before - cut_after
    at = iota(size) - (before + cut_before)
    if mode == "reflect":
        period = dims.maximum(2 * length - 2, 1)
        at = apply("rem", apply("abs", at), period)
        at = apply("min", at, period - at)
    elif mode == "wrap":
        at = apply("rem", at, length)
        at = where(at < 0, at + length, at)
    if known(before) and known(after):  # the middle is then a plain copy, or none if it is made in place
        ends = [(0, before), (before + length, after)]
        first, last = ([gather(x, axis, sliced(at, 0, *end), clamps=True)] if end[1] != 0 else [] for end in ends)
        return concat([*first, x, *last], axis)
    return gather(sliced(x, axis, cut_before, length), axis, at, clamps=True)


def missing_size(source: Shape, target: Sequence[Dim]) -> Dim:
    """What -1 stands for. Cancelling factors keeps the spelling plain, and the answer right when they are 0."""
    remaining, divisors = list(source), []
    for size in target:
        if size in remaining:
            remaining.remove(size)
        elif size != -1:
            divisors.append(size)
    expect(0 not in divisors, f"the -1 in the shape {tuple(target)} could be any size")
    rest, divisor = dims.product(remaining), dims.product([])
    for size in divisors:
        quotient = dims.exact_quotient(rest, size)
        rest, divisor = (rest, divisor * size) if quotient is None else (quotient, divisor)
    return dims.floordiv(rest, divisor)


def tile(x: Value, repeats: Value) -> Value:
    counts = size_list("repeats", repeats)
    expect(len(counts) == x.rank, f"there are {len(counts)} repeats for the {x.rank} axes of the input")
    spaced = reshape(x, (size for length in x.shape for size in (1, length)))
    repeated = broadcast(spaced, (size for pair in zip(counts, x.shape) for size in pair))
    return reshape(repeated, (count * length for count, length in zip(counts, x.shape)))
