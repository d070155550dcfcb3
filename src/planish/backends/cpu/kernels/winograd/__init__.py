"""When a convolution takes Winograd's method, and with how many points.

The points decide the rounding, so a rule chooses them, and never a timing. Only the height of a block is a tactic.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from planish.backends.cpu.kernels.dot_instructions import Dot
from planish.backends.cpu.kernels.microkernel import Tile
from planish.backends.cpu.kernels.paired.candidates import paired_dot
from planish.backends.cpu.kernels.registry import Setting
from planish.backends.cpu.kernels.window import image_layouts
from planish.backends.cpu.kernels.winograd.guard import channel_scales
from planish.backends.cpu.kernels.winograd.kernel import WinogradKernel, patches_along
from planish.backends.cpu.kernels.winograd.transforms import Strided, Transform
from planish.backends.cpu.targets import Target
from planish.ir import dims
from planish.ir.graph import Node
from planish.ir.payload import Payload
from planish.ir.size_hints import likely_size
from planish.ir.types import F32, Array
from planish.ir.weights import Packing, Weight
from planish.lowering.candidates import AsView, Candidate, Choice
from planish.ops import Constant, Conv, WindowAxis
from planish.ops.views import fixed

# With fewer channels the transforms cost more than they save. Nor is a filter that counts pixels then made inexact.
_LEAST_CHANNELS = 16
# Each phase of a stride has its own points, and a patch must stay small.
_WIDEST_STRIDE = 2
# Times the greatest input that the guard lets through, such a weight is still far from an overflow.
_WEIGHT_RANGE = 1e-10, 1e10
# The rule counts multiply-adds of vectors. Fetching a weight from memory takes as long as _PER_WEIGHT of them, and
# transforming a vector as _PER_TRANSFORM. Both were fitted to 48 layers on Zen 3.
_PER_WEIGHT, _PER_TRANSFORM = 1.6, 10
# The method must take at most this share of the direct one's time, or it is not worth its memory and its rounding.
_WORTHWHILE = 0.9
# What is left of the direct method's time if its products are paired.
_PAIRED = 0.8
# So it keeps up with the direct method in 16 bits, and not with that in bytes.
_USUAL_SPEED = 1.9
# The strips of patches in a block, by the hundreds of the tactic. Its last digit is the points.
_STRIPS = {100: 4, 200: 2, 300: 8, 400: 16}


def methods_by_cost(op: Conv, node: Node, setting: Setting) -> list[int]:
    """The points that a convolution may have on each axis, and 0 for the direct method, from the quickest on."""
    if not (allowed := _possible_points(op, node)):
        return [0]
    batches = dims.symbols(node.output.shape[0])
    batch, _, *extents = (likely_size(size, setting.usual_sizes, batches) for size in node.output.shape)
    (outputs, channels, *taps), lanes = fixed(node.inputs[1].shape), setting.target.lanes(F32)

    def cost(places: float, points: int, depth: int, transforming: int) -> float:
        arithmetic = batch * places * points * (depth * outputs + transforming * (depth + outputs)) / lanes
        return max(arithmetic, _PER_WEIGHT * points * depth * outputs)

    places = math.prod(extents) * (_PAIRED if paired_dot(node, setting.target) else 1)
    costs = {0: _WORTHWHILE * cost(places, math.prod(taps), channels, 0)}
    for points in allowed:
        transforms = _transforms(op.window, points)
        patches = math.prod(map(patches_along, extents, op.window, transforms))
        depth = channels * -(-taps[0] // transforms[0].taps)
        costs[points] = cost(patches, math.prod(x.points for x in transforms), depth, _PER_TRANSFORM)
    return sorted(costs, key=costs.__getitem__)


def _possible_points(op: Conv, node: Node) -> list[int]:
    """Those that are exact enough. Lower precisions could not absorb the error."""
    x, weights = node.inputs
    if not isinstance(weights.op, Constant) or (x.dtype, weights.dtype, op.groups) != (F32, F32, 1):
        return []
    if min(fixed(weights.shape[:2])) < _LEAST_CHANNELS or x.shape[1] != weights.shape[1]:
        return []
    wide_axes = sum(slide.taps > 1 for slide in op.window)
    strided = [slide for slide in op.window if slide.stride > 1]
    if not wide_axes or any(s.stride > _WIDEST_STRIDE or s.taps <= s.stride or s.dilation > 1 for s in strided):
        return []
    if not _are_ordinary(weights.op.payload.array):
        return []
    # Rounding errors multiply from axis to axis, and with a stride so do the weights, for hardly any gain.
    allowed = {1: (4, 6, 8), 2: (4,) if strided else (4, 6)}.get(wide_axes, (4,))
    return [points for points in allowed if all(x.outputs > 1 or x.taps == 1 for x in _transforms(op.window, points))]


def _are_ordinary(weights: Array) -> bool:
    """Whether they are of a size that the transforms can take. A tap of zeros, as in a masked window, is not."""
    by_tap = weights.reshape(math.prod(weights.shape[:2]), -1)
    peaks = np.maximum(by_tap.max(axis=0), -by_tap.min(axis=0))
    return bool(((peaks > _WEIGHT_RANGE[0]) & (peaks < _WEIGHT_RANGE[1])).all())


def _transforms(window: Sequence[WindowAxis], points: int) -> tuple[Transform | Strided, ...]:
    """For a single axis, with the length of piece that takes the fewest products."""
    if len(window) > 1 or window[0].stride > 1:
        phases = [Transform(points if slide.taps > 1 else 1, -(-slide.taps // slide.stride)) for slide in window]
        return tuple(Strided(x, s.taps, s.stride) if s.stride > 1 else x for x, s in zip(phases, window))
    choices = [Transform(points, taps) for taps in range(2, min(window[0].taps, points - 1) + 1)]
    return (max(choices, key=lambda x: x.outputs / -(-window[0].taps // x.taps)),)


def winograd(op: Conv, node: Node, target: Target, points: int) -> Iterator[Candidate]:
    weights = node.inputs[1]
    assert isinstance(weights.op, Constant)
    outputs, channels, *taps = fixed(weights.shape)
    transforms, tile = _transforms(op.window, points), Tile.for_target(target, Dot.plain(F32), outputs)
    first, *others = (transform.weight_matrix() for transform in transforms)
    # Each point of the first axis has a row for each piece, which is zero outside that piece's own taps.
    length = transforms[0].taps
    spread = [
        ([0.0] * start + row + [0.0] * taps[0])[: taps[0]] for row in first for start in range(0, taps[0], length)
    ]
    matrices = tuple(tuple(map(tuple, matrix)) for matrix in (spread, *others))
    transformed = Packing(
        F32, (outputs, channels, *taps), (*range(2, 2 + len(taps)), 1, 0), tile.width, transforms=matrices
    )
    plain = Packing(F32, (outputs, channels, math.prod(taps)), (2, 1, 0), tile.width)
    scales = Weight(Payload(channel_scales(weights.op.payload.array)), Packing(F32, (channels,), (0,)))
    further = Weight(weights.op.payload, transformed), scales
    # Along one axis there is little arithmetic to hide a large block's fetching, unless the weights are large.
    usual = 4 if sum(count > 1 for count in taps) > 1 else 8 if outputs * channels > 128 * 128 else 2
    for hundreds, strips in sorted(_STRIPS.items(), key=lambda item: item[1] != usual):
        choice = Choice(WinogradKernel(tile, op.window, transforms, strips), (AsView(F32, 1), plain), F32, further)
        method = f"Winograd's with {points} points"
        yield Candidate(choice, hundreds + points, image_layouts(node), method=method, speed=_USUAL_SPEED)
