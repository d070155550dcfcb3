"""Operators that cut axes, or lengthen them."""

from collections.abc import Sequence

from planish.frontends.onnx.operators.common import distinct_axes
from planish.frontends.onnx.registry import onnx_op
from planish.frontends.shared.basics import (
    Ints,
    expect_choice,
    expect_rank,
    from_front,
    integers,
    positions,
    scalar,
    size_list,
)
from planish.frontends.shared.cutting import pad_from_within, pad_with, split_into
from planish.ir import dims
from planish.ir.dims import SIZE_LIMIT, Dim
from planish.ir.graph import Value
from planish.ir.types import I64
from planish.ops.build import axis_of, cast, settled, sliced, where
from planish.ops.checks import expect, require, require_equal
from planish.ops.folding import constant

# Exporters write the ends of 32-bit or 64-bit integers for "as far as the axis goes".
_OPEN_BOUND = 2**31 - 1


@onnx_op("Slice")
def slice_1(x: Value, *, starts: Ints, ends: Ints, axes: Ints | None = None) -> Value:
    return _slice(x, starts, ends, axes, [1] * len(starts))


@onnx_op("Slice", since=10)
def slice_10(x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None) -> Value:
    firsts = integers("starts", starts)
    return _slice(
        x, firsts, integers("ends", ends), axes, [1] * len(firsts) if steps is None else integers("steps", steps)
    )


def _slice(
    x: Value, starts: Sequence[Dim], ends: Sequence[Dim], axes: Value | Ints | None, steps: Sequence[Dim]
) -> Value:
    chosen = distinct_axes(range(len(starts)) if axes is None else axes, x.rank)
    expect(len(starts) == len(ends) == len(chosen) == len(steps), "starts, ends, axes and steps differ in length")
    for axis, start, end, step in zip(chosen, starts, ends, steps):
        length = x.shape[axis]
        require(dims.negation(dims.equal(step, 0)), "the step of a slice must not be 0")
        step = dims.clamp(step, -SIZE_LIMIT, SIZE_LIMIT) if isinstance(step, int) else step
        start, end = _bound(start, length), _bound(end, length)
        # Each bound is clamped on one side only. Past the other the slice is empty, and its start does not matter.
        forwards = dims.maximum(start, 0)
        backwards = dims.minimum(dims.maximum(start, 0), length - 1)
        first = settled(dims.select(step, forwards, backwards))
        span = dims.select(step, dims.minimum(end, length) - forwards, backwards - dims.maximum(end, -1))
        size = settled(dims.ceildiv(dims.maximum(span, 0), dims.maximum(dims.maximum(step, -step), 1)))
        x = sliced(x, axis, 0 if size == 0 else first, size, step)
    return x


def _bound(position: Dim, length: Dim) -> Dim:
    if not isinstance(position, int) or isinstance(length, int) or abs(position) < _OPEN_BOUND:
        return from_front(position, length)
    if abs(position) < SIZE_LIMIT:
        require(abs(position) - 1 - length, "an axis of {} is too long for the bound {}", length, position)
    return length if position > 0 else -1


@onnx_op("Split", since=2)
def split_2(x: Value, *, axis: int = 0, split: Ints | None = None, outputs: int) -> tuple[Value, ...]:
    return _split(x, axis_of(axis, x.rank), split, outputs)


@onnx_op("Split", since=13)
def split_13(
    x: Value, split: Value | None = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> tuple[Value, ...]:
    axis = axis_of(axis, x.rank)
    if num_outputs is None:
        return _split(x, axis, None if split is None else size_list("the split", split), outputs)
    expect(split is None, "split and num_outputs exclude each other")
    expect(num_outputs == outputs > 0, f"num_outputs is {num_outputs}, but there are {outputs} outputs")
    length = x.shape[axis]
    part = dims.ceildiv(length, outputs)
    last = length - part * (outputs - 1)
    require(last, "cannot split an axis of {} into {} parts of {} with a smaller last one", length, outputs, part)
    return split_into(x, axis, [*[part] * (outputs - 1), last])


def _split(x: Value, axis: int, parts: Sequence[Dim] | None, outputs: int) -> tuple[Value, ...]:
    expect(outputs > 0, "a split needs at least one output")
    if not parts:
        length = x.shape[axis]
        require_equal(length % outputs, 0, "cannot split an axis of {} into {} equal parts", length, outputs)
        parts = [length // outputs] * outputs
    expect(len(parts) == outputs, f"there are {len(parts)} sizes for {outputs} outputs")
    return split_into(x, axis, parts)


@onnx_op("Pad", since=2)
def pad_2(x: Value, *, pads: Ints, mode: str = "constant", value: float = 0.0) -> Value:
    return _pad(x, pads, constant(value, x.dtype), None, mode)


@onnx_op("Pad", since=11)
def pad_11(
    x: Value, pads: Value, constant_value: Value | None = None, axes: Value | None = None, *, mode: str = "constant"
) -> Value:
    fill = constant(0, x.dtype)
    if constant_value is not None and constant_value.type.size != 0:
        fill = scalar("constant_value", constant_value)
    return _pad(x, integers("pads", pads), fill, axes, mode)


def _pad(x: Value, pads: Sequence[Dim], fill: Value, axes: Value | None, mode: str) -> Value:
    expect_choice("mode", mode, ("constant", "edge", "reflect", "wrap"))
    chosen = distinct_axes(axes, x.rank)
    expect(len(pads) == 2 * len(chosen), f"there are {len(pads)} pads for {len(chosen)} axes")
    for axis, before, after in zip(chosen, pads, pads[len(chosen) :]):
        if (before, after) != (0, 0):
            size = x.shape[axis] + before + after
            require(size, "the pads {} and {} remove more than an axis of {}", before, after, x.shape[axis])
            x = (
                pad_with(fill, x, axis, before, after)
                if mode == "constant"
                else pad_from_within(x, axis, before, after, mode)
            )
    return x


@onnx_op("CenterCropPad")
def center_crop_pad(x: Value, shape: Value, *, axes: Ints | None = None) -> Value:
    chosen, wanted = distinct_axes(axes, x.rank), size_list("the shape", shape)
    expect(len(chosen) == len(wanted), f"there are {len(wanted)} sizes for {len(chosen)} axes")
    for axis, size in zip(chosen, wanted):
        change = size - x.shape[axis]
        before = settled(dims.maximum(change, 0) // 2 - dims.maximum(-change, 0) // 2)
        x = pad_with(constant(0, x.dtype), x, axis, before, change - before)
    return x


@onnx_op("Trilu")
def trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    expect_rank("the input", x, 2)
    diagonal = positions(x, -1) - positions(x, -2)
    offset = 0 if k is None else cast(scalar("k", k), I64)
    return where(diagonal >= offset if upper else diagonal <= offset, x, 0)
