"""Convolutions, plain and transposed."""

import numpy as np

from planish.errors import UnsupportedError
from planish.frontends.shared.basics import Ints, along, expect_rank, flip
from planish.frontends.shared.cutting import pad_with
from planish.frontends.shared.windows import WindowAxis, per_axis, slides, window_axes
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Value
from planish.ir.types import DType
from planish.ops import Conv, Slide
from planish.ops.build import narrow, reshape, transpose
from planish.ops.checks import expect, require, require_equal
from planish.ops.folding import array_of, constant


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
    w, taps = with_kernel_shape(w, kernel_shape)
    return add_bias(Conv(slides(window_axes(taps, strides, dilations, pads, auto_pad), x.shape), group, sums)(x, w), b)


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
    """Output q * stride + r takes taps r, r + stride, ... from inputs q, q - 1, ...

    So each phase r is a plain convolution. One Conv makes all phases as channels, and a view interleaves them.
    """
    w, taps = with_kernel_shape(w, kernel_shape)
    axes, count = window_axes(taps, strides, dilations, pads, auto_pad), len(taps)
    expect(x.rank == w.rank and group > 0, f"the input {x.type} does not fit the weights {w.type} in {group} group(s)")
    require_equal(x.shape[1], w.shape[0], "the input {} does not fit the weights {}", x.shape, w.shape)
    extras = per_axis("output_padding", output_padding, count, 0)
    wanted = per_axis("output_shape", output_shape[-count:], count, 0) if output_shape else [None] * count
    crops = [_crop(*setting) for setting in zip(axes, x.shape[2:], extras, wanted)]

    weights = _phase_weights(w, axes, group)
    window = []
    for axis, length, (before, size) in zip(axes, weights.shape[2:], crops):
        assert isinstance(length, int)
        dilation = axis.dilation if axis.stride == 1 else 1
        outputs = dims.ceildiv(before % axis.stride + size, axis.stride)
        window.append(Slide(length, 1, dilation, (length - 1) * dilation - before // axis.stride, outputs))
    phases = Conv(tuple(window), group, sums)(x, weights)

    batch, depth, steps = x.shape[0], w.shape[1], [axis.stride for axis in axes]
    y = reshape(phases, (batch, group, *steps, depth, *phases.shape[2:]))
    y = transpose(y, (0, 1, 2 + count, *(at for i in range(count) for at in (3 + count + i, 2 + i))))
    y = reshape(y, (batch, group * depth, *(step * size for step, size in zip(steps, phases.shape[2:]))))
    for index, (step, (before, size)) in enumerate(zip(steps, crops), 2):
        y = narrow(y, index, before % step, size)
    return add_bias(y, b)


def _crop(axis: WindowAxis, length: Dim, extra: int, wanted: Dim | None) -> tuple[Dim, Dim]:
    """Where the output begins within the unpadded result, and its size."""
    full = (length - 1) * axis.stride + axis.span + extra
    if wanted is None and axis.pads_itself:
        wanted = length * axis.stride
    if wanted is not None:
        return axis.share(dims.maximum(full - wanted, 0))[0], wanted
    size = full - axis.before - axis.after
    require(size - 1, "the pads {} and {} leave nothing of a result of {}", axis.before, axis.after, full)
    return axis.before, size


def _phase_weights(w: Value, axes: list[WindowAxis], groups: int) -> Value:
    """[inputs, outputs / groups, *taps] as weights for Conv, whose outputs are ordered [groups, *phases, the rest]."""
    split: list[Dim] = []
    for index, axis in enumerate(axes, 2):
        if axis.stride > 1:
            outer, inner = w.shape[:index], w.shape[index + 1 :]
            spread = _append_zeros(reshape(w, (*outer, axis.taps, 1, *inner)), index + 1, axis.dilation - 1)
            w = narrow(reshape(spread, (*outer, axis.taps * axis.dilation, *inner)), index, 0, axis.span)
            w = _append_zeros(w, index, -axis.span % axis.stride)
        split += [w.shape[index] // axis.stride, axis.stride]
    depth = w.shape[0] // groups
    w = reshape(w, (groups, depth, w.shape[1], *split))
    taps, phases = range(3, w.rank, 2), range(4, w.rank, 2)
    for index in taps:
        w = flip(w, index)
    outputs = groups * dims.product(split[1::2]) * w.shape[2]
    return reshape(transpose(w, (0, *phases, 2, 1, *taps)), (outputs, depth, *split[::2]))


def _append_zeros(w: Value, axis: int, count: int) -> Value:
    if count and (array := array_of(w)) is not None:  # folding would not enlarge them, but kernels want them constant
        return constant(np.pad(array, [(0, count * (index == axis)) for index in range(w.rank)]))
    return pad_with(constant(0, w.dtype), w, axis, 0, count)
