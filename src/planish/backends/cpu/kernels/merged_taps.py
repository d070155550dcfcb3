"""A direct convolution of few channels, in which each row of the window is one tap.

The microkernel fetches its rows' addresses for every tap, which outweighs the multiplying of a few channels. With the
channels last, the taps of the last axis lie side by side, so they become depth. The sums keep their order.
"""

from dataclasses import dataclass, replace
from typing import Any

from planish.backends.cpu.kernels.chains import is_deep
from planish.backends.cpu.language import Kernel, ceil_div, clamp, dot, times
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Node
from planish.ir.tensors import Load, Position, Tensor, inverse
from planish.ir.types import F32, TensorType
from planish.lowering.candidates import AsDense, Choice, Prelude
from planish.lowering.layouts import channels_last
from planish.ops import Constant, Conv, WindowAxis

# Beyond these, the padded copy takes what merging saves. A single channel gains from three taps on.
_MOST_CHANNELS, _LEAST_TAPS = 8, 5


@dataclass(frozen=True)
class PaddedLines:
    """Copy [*outer, pixels, channels] from a convolution's input, with so many zeros in front of each line."""

    before: Dim

    name, kind = "pad", "loop"

    def emit(self, k: Kernel, result: Tensor, x: Tensor) -> None:
        x, width = x.transpose(channels_last(x.rank)), k.target.lanes(F32)
        *outer, pixels, channels = k.dims(result.shape)
        size, before = pixels * channels, k.dim(self.before) * channels
        first, last = clamp(before, 0, size), clamp(before + k.dim(x.shape[-2]) * channels, 0, size)
        for start, stop in k.parallel(times(outer), 2 * ceil_div(size, width) + 20):
            for index in k.walk(outer, start, stop):
                source, line = (k.start_of(each) + dot(index, k.dims(each.strides[:-2])) for each in (x, result))
                for edge, end in ((0, first), (last, size)):
                    for lanes in k.vectors(end - edge, width):
                        (line + edge)[lanes] = 0
                for lanes in k.vectors(last - first, width):
                    (line + first)[lanes] = (source + (first - before))[lanes]


@dataclass(frozen=True)
class MergedTaps:
    direct: Any  # the kernel of the merged window
    is_padded: bool

    kind = "gemm"

    def emit(self, k: Kernel, result: Tensor, x: Tensor, weights: Tensor) -> None:
        x = x.transpose(inverse(channels_last(x.rank))) if self.is_padded else x
        batch, _, *outer, _ = x.shape
        first, _, *strides, _ = x.strides
        position = Position((first, 1, *strides, x.shape[1]), x.load.position.offset)
        shape = (batch, self.direct.depth, *outer, self.direct.op.window[-1].last_tap + 1)
        self.direct.emit(k, result, Tensor(shape, Load(x.load.buffer, position)), weights)


def with_merged_taps(choice: Choice, node: Node) -> Choice:
    """Change the direct method's choice, if the convolution is of this kind."""
    (x, weights), op, direct = node.inputs, node.op, choice.kernel
    assert isinstance(op, Conv)
    slide, channels = op.window[-1], weights.shape[1]
    if not (isinstance(weights.op, Constant) and x.dtype == weights.dtype == F32 and op.groups == 1):
        return choice
    is_few = x.shape[1] == channels and dims.provably(_MOST_CHANNELS - channels)
    if (
        not is_few
        or slide.taps < (3 if channels == 1 else _LEAST_TAPS)
        or slide.dilation > 1
        or is_deep(weights.op.payload.array[:1].size)
    ):
        return choice
    window = (*op.window[:-1], WindowAxis(1, slide.stride, 1, 0, slide.outputs))
    direct = replace(direct, op=replace(op, window=window), depth=channels * slide.taps)  # type: ignore[type-var]
    prelude = None
    if slide.before != 0 or not dims.provably(x.shape[-1] - 1 - slide.last_tap):
        shape = (x.shape[0], *x.shape[2:-1], dims.maximum(slide.last_tap + slide.before + 1, 0), channels)
        prelude = Prelude(PaddedLines(slide.before), 1, TensorType(F32, shape))
    needs = (AsDense(F32, channels_last(x.rank)), *choice.needs[1:])
    return replace(choice, kernel=MergedTaps(direct, prelude is not None), needs=needs, prelude=prelude)
