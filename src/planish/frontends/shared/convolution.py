"""Convolutions, plain and transposed."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from planish.errors import UnsupportedError
from planish.frontends.shared.basics import Ints, along, expect_rank, widen
from planish.frontends.shared.cutting import pad_with
from planish.frontends.shared.windows import WindowSpec, per_axis, place_window, window_specs
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Value
from planish.ir.types import F64, FLOATS, I64, DType
from planish.ops import Conv, WindowAxis
from planish.ops.build import broadcast, cast, concat, full, gather, reshape, sliced, transpose
from planish.ops.checks import expect, require, require_equal
from planish.ops.folding import constant
from planish.ops.regions import for_each


def with_kernel_shape(w: Value, kernel_shape: Ints | None) -> tuple[Value, Ints]:
    """The weights with fixed spatial sizes, and those sizes."""
    expect_rank("the weights", w, 3)
    taps = kernel_shape or [size for size in w.shape[2:] if isinstance(size, int)]
    if not kernel_shape and len(taps) < w.rank - 2:
        raise UnsupportedError(f"the size of the window must be fixed, but the weights are {w.type}")
    expect(len(taps) == w.rank - 2, f"kernel_shape is {list(taps)}, but the weights are {w.type}")
    for size, wanted in zip(w.shape[2:], taps):
        require_equal(size, wanted, "kernel_shape is {}, but the weights have the shape {}", tuple(taps), w.shape)
    return reshape(w, (*w.shape[:2], *taps)), taps


def add_bias(y: Value, bias: Value | None) -> Value:
    if bias is None:
        return y
    require_equal(bias.type.size, y.shape[1], "there are {} biases for {} channels")
    return y + along(bias, 1, y.rank)


def conv(
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
    sums: DType | None = None,
) -> Value:
    if not kernel_shape and not all(isinstance(size, int) for size in w.shape[2:]):
        axes = window_specs([1] * (w.rank - 2), strides, dilations, pads, auto_pad)
        return add_bias(_tap_by_tap(x, w, axes, group, sums), b)
    w, taps = with_kernel_shape(w, kernel_shape)
    window = place_window(window_specs(taps, strides, dilations, pads, auto_pad), x.shape)
    return add_bias(Conv(window, group, sums)(x, w), b)


def _tap_by_tap(x: Value, w: Value, axes: Sequence[WindowSpec], group: int, sums: DType | None) -> Value:
    """Convolve with a window whose size only a run can tell: a loop that adds up a convolution for each tap."""
    expect(x.rank == w.rank and x.dtype == w.dtype, f"the input {x.type} does not fit the weights {w.type}")
    padded, taps, outputs = widen(x), w.shape[2:], []
    for index, (axis, length, count) in enumerate(zip(axes, x.shape[2:], taps), 2):
        span = (count - 1) * axis.dilation + 1
        padded = pad_with(constant(0, padded.dtype), padded, index, *axis.pads(length, span))
        room = padded.shape[index] - span
        require(dims.both(count - 1, room), "the shape {} does not fit a window of {} taps", x.shape, taps)
        outputs.append(room // axis.stride + 1)
    pointwise = Conv(tuple(WindowAxis(1, 1, 1, 0, size) for size in outputs), group, sums)
    dtype = sums or x.dtype

    def add_tap(tap: Dim, total: Value) -> list[Value]:
        inputs, weights = padded, widen(w)
        for index, (axis, size) in enumerate(zip(axes, outputs)):
            at = tap // dims.product(taps[index + 1 :]) % taps[index]
            inputs = sliced(inputs, index + 2, at * axis.dilation, size, axis.stride)
            weights = sliced(weights, index + 2, at, 1)
        return [total + cast(pointwise(inputs, weights), total.dtype)]

    zeros = full((x.shape[0], w.shape[0], *outputs), 0, F64 if dtype in FLOATS else dtype)
    return cast(for_each(dims.product(taps), [zeros], add_tap)[0], dtype)


def conv_transpose(
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
    sums: DType | None = None,
) -> Value:
    """Convolve transposed: output q * stride + r takes taps r, r + stride, ... from inputs q, q - 1, ...

    So each phase r is a plain convolution. One Conv makes all phases with the same window as its channels, and a view
    interleaves them. Filling the shorter windows up with zeros would cost products, and carry a NaN too far.
    """
    w, taps = with_kernel_shape(w, kernel_shape)
    axes, count = window_specs(taps, strides, dilations, pads, auto_pad), len(taps)
    expect(x.rank == w.rank and group > 0, f"the input {x.type} does not fit the weights {w.type} in {group} group(s)")
    require_equal(x.shape[1], w.shape[0], "the input {} does not fit the weights {}", x.shape, w.shape)
    extras = per_axis("output_padding", output_padding, count, 0)
    wanted = per_axis("output_shape", output_shape[-count:], count, 0) if output_shape else [None] * count
    crops = [_crop(*setting) for setting in zip(axes, x.shape[2:], extras, wanted)]

    steps = [axis.stride for axis in axes]
    extents = [dims.ceildiv(before % step + size, step) for step, (before, size) in zip(steps, crops)]
    batch, channels = x.shape[0], group * w.shape[1]

    def interleaved(chosen: tuple[_Phases, ...]) -> Value:
        """[batch, channels, extent, phases, extent, phases, ...], with all phases of the axes that are not chosen."""
        if len(chosen) < count:
            return concat([interleaved((*chosen, each)) for each in _phases(axes[len(chosen)])], 3 + 2 * len(chosen))
        shape = (batch, channels, *(size for pair in zip(extents, chosen) for size in (pair[0], pair[1].count)))
        if not all(each.taps for each in chosen):
            return broadcast(constant(0, sums or x.dtype), shape)
        window = tuple(
            WindowAxis(each.taps, 1, each.dilation, each.reach - before // step, extent)
            for each, step, (before, _), extent in zip(chosen, steps, crops, extents)
        )
        y = Conv(window, group, sums)(x, _phase_weights(w, chosen, group))
        y = reshape(y, (batch, group, *(each.count for each in chosen), w.shape[1], *extents))
        return reshape(
            transpose(y, (0, 1, 2 + count, *(at for i in range(count) for at in (3 + count + i, 2 + i)))), shape
        )

    y = reshape(interleaved(()), (batch, channels, *(step * extent for step, extent in zip(steps, extents))))
    for index, (step, (before, size)) in enumerate(zip(steps, crops), 2):
        y = sliced(y, index, before % step, size)
    return add_bias(y, b)


def _crop(axis: WindowSpec, length: Dim, extra: int, wanted: Dim | None) -> tuple[Dim, Dim]:
    """Where the output begins within the unpadded result, and its size."""
    whole = (length - 1) * axis.stride + axis.span + extra
    if wanted is None and axis.pads_itself:
        wanted = length * axis.stride
    if wanted is not None:
        return axis.share(dims.maximum(whole - wanted, 0))[0], wanted
    size = whole - axis.before - axis.after
    require(size - 1, "the pads {} and {} leave nothing of a result of {}", axis.before, axis.after, whole)
    return axis.before, size


@dataclass(frozen=True)
class _Phases:
    """Neighbouring phases of one axis that have the same window. It begins `reach` inputs before an output's own."""

    weights: tuple[tuple[int, ...], ...]  # for each phase, the tap of the model's weights under each of the window's
    dilation: int
    reach: int

    @property
    def count(self) -> int:
        return len(self.weights)

    @property
    def taps(self) -> int:
        return len(self.weights[0])


def _phases(axis: WindowSpec) -> list[_Phases]:
    stride, dilation = axis.stride, axis.dilation
    by_phase: list[list[int]] = [[] for _ in range(stride)]
    for tap in reversed(range(axis.taps)):
        by_phase[tap * dilation % stride].append(tap)
    runs = itertools.groupby(map(tuple, by_phase), lambda taps: [tap * dilation // stride for tap in taps])
    return [_Phases(tuple(run), dilation // math.gcd(dilation, stride), max(backs, default=0)) for backs, run in runs]


def _phase_weights(w: Value, chosen: Sequence[_Phases], groups: int) -> Value:
    """[inputs, outputs / groups, *taps] as weights for Conv, whose outputs are ordered [groups, *phases, the rest]."""
    depth, outputs = w.shape[0] // groups, groups * math.prod(each.count for each in chosen) * w.shape[1]
    for axis, each in reversed(list(enumerate(chosen, 2))):
        w = gather(w, axis, constant(each.weights, I64), clamps=True)
    w = reshape(w, (groups, depth, *w.shape[1:]))
    phases, taps = range(3, w.rank, 2), range(4, w.rank, 2)
    return reshape(transpose(w, (0, *phases, 2, 1, *taps)), (outputs, depth, *(each.taps for each in chosen)))
