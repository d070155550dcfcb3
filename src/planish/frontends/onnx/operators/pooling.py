"""Pools, and the operators that undo a window's gathering."""

from collections.abc import Sequence

from planish.errors import UnsupportedError
from planish.frontends.onnx.operators.common import Ints, expect_floats, size_list, widen
from planish.frontends.onnx.operators.reductions import matches, mean
from planish.frontends.onnx.operators.windows import slides, window_axes
from planish.frontends.onnx.registry import onnx_op
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Operand, Value
from planish.ir.types import I64
from planish.ops import Pool, Scatter, Slide
from planish.ops.build import apply, broadcast, cast, gather, iota, known, narrow, reduce, reshape, where
from planish.ops.checks import expect, require, require_equal
from planish.ops.folding import constant


@onnx_op("MaxPool")
def max_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: Ints | None = None,
    outputs: int,
) -> tuple[Value, ...]:
    window = slides(window_axes(kernel_shape, strides, dilations, pads, auto_pad), x.shape, ceil_mode)
    peaks = Pool("max", window)(x)
    return (peaks,) if outputs == 1 else (peaks, _peak_indices(x, peaks, window, storage_order))


def _peak_indices(x: Value, peaks: Value, window: Sequence[Slide], column_major: int) -> Value:
    """Where each window's first maximum lies in the flattened input."""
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
    if column_major:
        rest, first = first, constant(0, I64)
        for length in reversed(lengths):
            rest, first = rest / length, first * length + apply("rem", rest, length)
    return first + (iota(x.shape[0], count + 1) * x.shape[1] + iota(x.shape[1], count)) * area


@onnx_op("AveragePool")
def average_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    expect_floats(x)
    axes = window_axes(kernel_shape, strides, dilations, pads, auto_pad)
    window = slides(axes, x.shape, ceil_mode)
    sums = Pool("add", window)(widen(x))
    divisor = constant(1, sums.dtype)
    for index, (axis, slide, length) in enumerate(zip(axes, window, x.shape[2:])):
        before, after = axis.pads(length) if count_include_pad else (0, 0)
        if count_include_pad and ceil_mode and slide.dilation > 1 and not known(length + after - 1 - slide.last_tap):
            # ONNX's tests count such taps and onnxruntime does not. For plain windows, PyTorch settles what is meant.
            raise UnsupportedError(
                "the divisor is ambiguous where a dilated window hangs over its padding with ceil_mode=1 and "
                "count_include_pad=1",
                hint="Use explicit pads with ceil_mode=0 to count those taps, or count_include_pad=0 not to.",
            )
        count = _taps_within(slide, -before, length + after, len(axes) - 1 - index)
        divisor = divisor * (cast(count, sums.dtype) if isinstance(count, Value) else count)
    return cast(sums / divisor, x.dtype)


def _taps_within(slide: Slide, low: Dim, high: Dim, trailing_axes: int) -> Operand:
    """How many taps of each window read a position from `low` up to, but without, `high`."""
    if known(-slide.before - low) and known(high - 1 - slide.last_tap):
        return slide.taps
    starts = iota(slide.outputs, trailing_axes) * slide.stride - slide.before

    def taps_below(limit: Dim) -> Value:
        reach = apply("max", limit - starts, 0)
        return apply("min", reach if slide.dilation == 1 else (reach + slide.dilation - 1) / slide.dilation, slide.taps)

    return taps_below(high) - taps_below(low)


def _powers(x: Value, p: int) -> Value:
    expect_floats(x)
    expect(p > 0, f"p must be positive, but is {p}")
    return apply("pow", apply("abs", widen(x)), p)


@onnx_op("LpPool", since=2)
def lp_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    p: int = 2,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    window = slides(window_axes(kernel_shape, strides, dilations, pads, auto_pad), x.shape, ceil_mode)
    return cast(apply("pow", Pool("add", window)(_powers(x, p)), 1 / p), x.dtype)


@onnx_op("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return cast(mean(x, range(2, x.rank)), x.dtype)


@onnx_op("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return reduce("max", x, range(2, x.rank))


@onnx_op("GlobalLpPool", since=2)
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    return cast(apply("pow", reduce("add", _powers(x, p), range(2, x.rank)), 1 / p), x.dtype)


@onnx_op("MaxUnpool")
def max_unpool(
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    axes = window_axes(kernel_shape, strides, None, pads)
    expect(x.rank == len(axes) + 2, f"a window over {len(axes)} axes does not fit {x.type}")
    lengths = [(length - 1) * a.stride + a.span - a.before - a.after for a, length in zip(axes, x.shape[2:])]
    shape = [*x.shape[:2], *lengths] if output_shape is None else size_list("output_shape", output_shape)
    zeros = broadcast(constant(0, x.dtype), [dims.product(shape)])
    return reshape(Scatter(0)(zeros, x, indices), shape)


@onnx_op("Col2Im")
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
    axes, count = window_axes([1] * len(taps), strides, dilations, pads), len(taps)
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
    zeros = broadcast(constant(0, x.dtype), (*outer, *padded))
    image = Scatter(2, "add")(zeros, reshape(x, (*outer, *taps, *blocks)), *coordinates)
    for index, (axis, length) in enumerate(zip(axes, lengths), 2):
        image = narrow(image, index, axis.before, length)
    return image
