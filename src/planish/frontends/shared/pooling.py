"""What pools need beside the pool itself, and the inverse of a window's gathering."""

from collections.abc import Sequence

from planish.frontends.shared.basics import Ints, size_list
from planish.frontends.shared.picking import matches
from planish.frontends.shared.windows import window_specs
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Operand, Value
from planish.ir.types import I64
from planish.ops import Scatter, WindowAxis
from planish.ops.build import apply, full, gather, iota, known, reduce, reshape, sliced, where
from planish.ops.checks import expect, require, require_equal
from planish.ops.folding import constant


def peak_indices(
    x: Value, peaks: Value, window: Sequence[WindowAxis], column_major: int, last_nan: bool = False
) -> Value:
    """Where each window's first maximum, or if asked its last NaN, lies in the flattened input."""
    count, lengths = len(window), x.shape[2:]
    area = dims.product(lengths)
    # These broadcast to [*outputs, *taps].
    coordinates = [
        iota(s.outputs, 2 * count - 1 - i) * s.stride - s.before + iota(s.taps, count - 1 - i) * s.dilation
        for i, s in enumerate(window)
    ]
    hits = matches(gather(x, 2, *coordinates, clamps=True), reshape(peaks, (*peaks.shape, *[1] * count)))
    flat = constant(0, I64)
    for at, length in zip(coordinates, lengths):
        hits, flat = hits & (at >= 0) & (at < length), flat * length + at
    first = reduce("min", where(hits, flat, area), range(-count, 0), keep_axes=False)
    if last_nan:
        last = reduce("max", where(hits, flat, 0), range(-count, 0), keep_axes=False)
        first = where(apply("eq", peaks, peaks), first, last)
    if column_major:
        rest, first = first, constant(0, I64)
        for length in reversed(lengths):
            rest, first = rest / length, first * length + apply("rem", rest, length)
    return first + (iota(x.shape[0], count + 1) * x.shape[1] + iota(x.shape[1], count)) * area


def taps_within(axis: WindowAxis, low: Dim, high: Dim, trailing_axes: int) -> Operand:
    """How many taps of each window read a position from `low` up to, but without, `high`."""
    if known(-axis.before - low) and known(high - 1 - axis.last_tap):
        return axis.taps
    starts = iota(axis.outputs, trailing_axes) * axis.stride - axis.before

    def taps_below(limit: Dim) -> Value:
        reach = apply("max", limit - starts, 0)
        return apply("min", reach if axis.dilation == 1 else (reach + axis.dilation - 1) / axis.dilation, axis.taps)

    return taps_below(high) - taps_below(low)


def col2im(
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    expect(x.rank == 3, f"the input must have 3 axes, but is {x.type}")
    lengths, taps = size_list("image_shape", image_shape), size_list("block_shape", block_shape)
    axes, count = window_specs([1] * len(taps), strides, dilations, pads), len(taps)
    expect(len(lengths) == count, "image_shape and block_shape differ in length")
    require(dims.product(taps) - 1, "block_shape must be positive, but is {}", tuple(taps))
    padded = [length + axis.before + axis.after for length, axis in zip(lengths, axes)]
    blocks = [(size - (t - 1) * axis.dilation - 1) // axis.stride + 1 for size, t, axis in zip(padded, taps, axes)]
    require_equal(dims.product(blocks), x.shape[2], "the image has {} blocks, but the input has {}")
    outer = x.shape[0], x.shape[1] // dims.product(taps)
    coordinates = [
        iota(taps[i], 2 * count - 1 - i) * axis.dilation + iota(blocks[i], count - 1 - i) * axis.stride
        for i, axis in enumerate(axes)
    ]
    zeros = full((*outer, *padded), 0, x.dtype)
    image = Scatter(2, "add")(zeros, reshape(x, (*outer, *taps, *blocks)), *coordinates)
    for index, (axis, length) in enumerate(zip(axes, lengths), 2):
        image = sliced(image, index, axis.before, length)
    return image
