"""Convolutions and pools."""

from collections.abc import Callable
from typing import Any

import torch

from planish.errors import UnsupportedError
from planish.frontends.shared.basics import widen, without_axes
from planish.frontends.shared.convolution import conv, conv_transpose
from planish.frontends.shared.picking import matches
from planish.frontends.shared.pooling import col2im, peak_indices, taps_within
from planish.frontends.shared.statistics import mean
from planish.frontends.shared.windows import WindowSpec, place_window, window_specs
from planish.frontends.torch.operators.common import Dims, fixed
from planish.frontends.torch.registry import aten
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Value
from planish.ir.types import F32, FLOATS, HALVES, I64
from planish.ops import Pool, WindowAxis
from planish.ops.build import apply, cast, gather, iota, reduce, reshape, sliced, where
from planish.ops.checks import require
from planish.ops.folding import constant, sizes


@aten("convolution _convolution")
def convolution(
    x: Value,
    weights: Value,
    bias: Value | None,
    strides: Dims,
    pads: Dims,
    dilations: Dims,
    transposed: bool,
    extras: Dims,
    groups: Dim,
    *_: bool,
) -> Value:
    count = weights.rank - 2
    settings: dict[str, Any] = {
        "strides": fixed("the stride", strides, count),
        "pads": fixed("the padding", pads, count) * 2,
        "dilations": fixed("the dilation", dilations, count),
        "group": fixed("the number of groups", groups)[0],
    }
    if x.dtype in HALVES and bias is not None:  # it is added before the sums are rounded
        bias, settings["sums"] = widen(bias), F32
    if transposed:
        y = conv_transpose(x, weights, bias, output_padding=fixed("the output padding", extras, count), **settings)
    else:
        y = conv(x, weights, bias, **settings)
    _require_outputs(x, y.shape[2:])
    return y


def _require_outputs(x: Value, outputs: Dims) -> None:
    for size in outputs:
        require(size - 1, "the shape {} is too small for the window", x.shape)


def spatial(names: str) -> Callable[[Callable[..., Any]], None]:
    """Serve the operators whose names have 1, 2 or 3 in place of the `*`, with or without an axis for the batch."""

    def register(function: Callable[..., Any]) -> None:
        def convert(count: int, x: Value, *rest: Any) -> Any:
            if x.rank == count + 2:
                return function(x, *rest)
            results = function(reshape(x, (1, *x.shape)), *rest)
            return [without_axes(y, [0]) for y in results] if isinstance(results, tuple) else without_axes(results, [0])

        for count in (1, 2, 3):
            for name in names.replace("*", str(count)).split():
                if hasattr(torch.ops.aten, name):
                    aten(name, count)(convert)

    return register


def _window(
    x: Value, taps: Dims, strides: Dims, pads: Dims, dilations: Dims, ceil_mode: bool
) -> tuple[list[WindowSpec], tuple[WindowAxis, ...]]:
    settings = [fixed("the window", given, x.rank - 2) for given in (taps, strides or taps, dilations, pads)]
    axes = window_specs(settings[0], settings[1], settings[2], settings[3] * 2)
    window = place_window(axes, x.shape, ceil_mode)
    _require_outputs(x, [placed.outputs for placed in window])
    return axes, window


@spatial("max_pool*d_with_indices")
def max_pool(x: Value, taps: Dims, strides: Dims, pads: Dims, dilations: Dims, ceil_mode: bool) -> tuple[Value, Value]:
    _, window = _window(x, taps, strides, pads, dilations, ceil_mode)
    peaks = Pool("max", window)(x)
    return peaks, apply("rem", peak_indices(x, peaks, window, False, last_nan=True), dims.product(x.shape[2:]))


@spatial("avg_pool*d")
def average_pool(
    x: Value, taps: Dims, strides: Dims, pads: Dims, ceil_mode: bool, counts_pads: bool, divisor: int | None = None
) -> Value:
    if x.dtype not in FLOATS:
        raise UnsupportedError("it averages integers")
    axes, window = _window(x, taps, strides, pads, [1], ceil_mode)
    sums, count = Pool("add", window)(widen(x)), constant(1, I64)
    for index, (axis, placed, length) in enumerate(zip(axes, window, x.shape[2:])):
        pad = axis.before * counts_pads
        count = count * taps_within(placed, -pad, length + pad, len(axes) - 1 - index)
    return sums / (divisor or cast(count, sums.dtype))


def _bins(length: Dim, size: Dim, trailing_axes: int) -> tuple[Value, Value]:
    """The positions in each of so many bins as [bin, tap, 1, ...], and flags for those that belong to it."""
    require(dims.either(length - 1, -size), "an empty axis cannot be pooled into {}", size)
    starts = iota(size, trailing_axes + 1) * length / size
    ends = ((iota(size, trailing_axes + 1) + 1) * length + size - 1) / size
    at = starts + iota(dims.minimum(dims.ceildiv(length, dims.maximum(size, 1)) + 1, length), trailing_axes)
    return at, at < ends


@spatial("adaptive_avg_pool*d _adaptive_avg_pool*d")
def adaptive_average_pool(x: Value, given: Dims) -> Value:
    outputs = list(given) * (x.rank - 2) if len(given) == 1 else given
    y = mean(x, [axis for axis, size in enumerate(outputs, 2) if size == 1])
    for axis, size in reversed(list(enumerate(outputs, 2))):
        length = y.shape[axis]
        if size == length:
            continue
        if (share := dims.exact_quotient(length, size)) is not None:
            y = without_axes(mean(reshape(y, dims.shape_with(y.shape, axis, size, share)), [axis + 1]), [axis + 1])
        else:
            at, inside = _bins(length, size, x.rank - 1 - axis)
            taps = where(inside, gather(y, axis, reshape(at, at.shape[:2]), clamps=True), 0)
            y = reduce("add", taps, [axis + 1], False) / reduce("add", cast(inside, y.dtype), [1], False)
    return y


@spatial("adaptive_max_pool*d")
def adaptive_max_pool(x: Value, given: Dims) -> tuple[Value, Value]:
    """A tap beyond its bin repeats the bin's first element."""
    count = x.rank - 2
    coordinates, flat = [], constant(0, I64)
    for index, (length, size) in enumerate(zip(x.shape[2:], list(given) * count)):
        at, inside = _bins(length, size, 2 * (count - 1 - index))
        coordinates.append(where(inside, at, sliced(at, 1, 0, 1)))
        flat = flat * length + coordinates[-1]
    taps = gather(x, 2, *coordinates, clamps=True)
    axes = range(3, taps.rank, 2)
    peaks = reduce("max", taps, axes)
    first = reduce("min", where(matches(taps, peaks), flat, dims.product(x.shape[2:])), axes, False)
    return without_axes(peaks, axes), first


@aten("col2im")
def fold(x: Value, lengths: Dims, taps: Dims, dilations: Dims, pads: Dims, strides: Dims) -> Value:
    steps, gaps, edges = (fixed("the window", given, 2) for given in (strides, dilations, pads))
    batch = x if x.rank == 3 else reshape(x, (1, *x.shape))
    y = col2im(batch, sizes(list(lengths)), sizes(list(taps)), dilations=gaps, pads=edges * 2, strides=steps)
    return y if x.rank == 3 else without_axes(y, [0])
