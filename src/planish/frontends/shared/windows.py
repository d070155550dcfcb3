"""The geometry that convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from planish.frontends.shared.basics import Ints, expect_choice
from planish.ir import dims
from planish.ir.dims import Dim, Shape
from planish.ops import WindowAxis
from planish.ops.build import known
from planish.ops.checks import expect, require


@dataclass(frozen=True)
class WindowSpec:
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    auto_pad: str

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def pads_itself(self) -> bool:
        return self.auto_pad.startswith("SAME")

    def share(self, padding: Dim) -> tuple[Dim, Dim]:
        """Divide padding between the two ends."""
        half = padding // 2
        return (half, padding - half) if self.auto_pad == "SAME_UPPER" else (padding - half, half)

    def pads(self, length: Dim, span: Dim | None = None) -> tuple[Dim, Dim]:
        """The padding at both ends. `span` is that of a window whose size only a run can tell."""
        if not self.pads_itself:
            return self.before, self.after
        span = self.span if span is None else span
        return self.share(dims.maximum((dims.ceildiv(length, self.stride) - 1) * self.stride + span - length, 0))

    def placed(self, length: Dim, ceil_mode: int = 0) -> WindowAxis:
        before, after = self.pads(length)
        last_start = length + before + after - self.span
        if self.pads_itself:
            last_start = length - 1
        elif ceil_mode:  # the last window may hang over the end, but must not start in the padding
            last_start = dims.minimum(last_start + self.stride - 1, length + before - 1)
        return WindowAxis(self.taps, self.stride, self.dilation, before, last_start // self.stride + 1)


def per_axis(name: str, values: Ints | None, count: int, least: int) -> Ints:
    """Check an attribute that has an entry for each axis. The least value is the default too."""
    values = values or [least] * count
    expect(len(values) == count, f"{name} must have {count} entries, but is {list(values)}")
    expect(all(value >= least for value in values), f"{name} must be at least {least}, but is {list(values)}")
    return values


def window_specs(
    kernel_shape: Ints, strides: Ints | None, dilations: Ints | None, pads: Ints | None, auto_pad: str = "NOTSET"
) -> list[WindowSpec]:
    expect_choice("auto_pad", auto_pad or "NOTSET", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
    expect(auto_pad in ("", "NOTSET") or not any(pads or ()), f"pads cannot be given with auto_pad={auto_pad}")
    count = len(kernel_shape)
    expect(count > 0, "a window needs at least one axis")
    pads = per_axis("pads", pads, 2 * count, 0)
    settings = zip(
        per_axis("kernel_shape", kernel_shape, count, 1),
        per_axis("strides", strides, count, 1),
        per_axis("dilations", dilations, count, 1),
        pads,
        pads[count:],
    )
    return [WindowSpec(*setting, auto_pad) for setting in settings]


def place_window(axes: Sequence[WindowSpec], shape: Shape, ceil_mode: int = 0) -> tuple[WindowAxis, ...]:
    """Lay a window over a shape, and require at least one output on each axis."""
    window = _laid_over(axes, shape, ceil_mode)
    for placed in window:
        _require_room(placed.outputs - 1, axes, shape)
    return window


def place_pool_window(
    axes: Sequence[WindowSpec], shape: Shape, ceil_mode: int, overhangs: bool = True
) -> tuple[WindowAxis, ...]:
    """Lay a window over a shape as onnxruntime's pools do, which round the number of strides towards zero.

    So a window that is longer than its padded input by less than a stride gives one output, which `overhangs` allows,
    and deployed models count on that. One that is longer still gives none, and from two strides on is refused.
    """
    window = []
    for axis, placed, length in zip(axes, _laid_over(axes, shape, ceil_mode), shape[2:]):
        outputs = placed.outputs
        if not (ceil_mode or axis.pads_itself or axis.stride == 1 or known(outputs - 1)):
            rounded_up = axis.placed(length + axis.stride - 1).outputs
            if known(rounded_up - 1) or dims.provably(axis.placed(axis.stride).outputs - 1):
                outputs = _at_least_one_output(axis, length)
            else:
                outputs = dims.maximum(outputs, dims.minimum(rounded_up, 1))
            if not overhangs:
                _require_room(dims.maximum(placed.outputs - 1, -outputs), axes, shape)
        _require_room(length - 1, axes, shape)
        _require_room(outputs, axes, shape)
        window.append(replace(placed, outputs=outputs))
    return tuple(window)


def _laid_over(axes: Sequence[WindowSpec], shape: Shape, ceil_mode: int) -> tuple[WindowAxis, ...]:
    expect(len(shape) == len(axes) + 2, f"a window over {len(axes)} axes does not fit the shape {shape}")
    return tuple(axis.placed(length, ceil_mode) for axis, length in zip(axes, shape[2:]))


def _require_room(margin: Dim, axes: Sequence[WindowSpec], shape: Shape) -> None:
    require(margin, "the shape {} is too small for a window of {}", shape, tuple(axis.span for axis in axes))


def _at_least_one_output(axis: WindowSpec, length: Dim) -> Dim:
    """Count the outputs, but at least 1. A chain of pools gets one maximum, and not one inside another."""
    match dims.as_atom(length):
        case dims.Call("max", 1, inner) if dims.provably(1 - axis.placed(1).outputs):
            length = inner
    return dims.maximum(axis.placed(length).outputs, 1)
