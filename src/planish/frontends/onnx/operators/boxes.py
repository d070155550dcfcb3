"""What detectors do with boxes. Each box brings its own amount of work, so these are loops."""

import functools
import math
from collections.abc import Callable, Sequence

from planish.frontends.onnx.operators.common import shaped
from planish.frontends.onnx.registry import onnx_op
from planish.frontends.shared.basics import Ints, clip, expect_choice, integer, pick, scalar, widen
from planish.frontends.shared.sampling import Tap, neighbors, weighted_pixels
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Value
from planish.ir.size_hints import likely_size
from planish.ir.types import F32, FLOATS, I64
from planish.ops import ArgSort
from planish.ops.build import (
    apply,
    cast,
    concat,
    dims_of,
    full,
    gather,
    iota,
    move_axis,
    reduce,
    reshape,
    sliced,
    where,
)
from planish.ops.checks import expect, expect_dtype, require
from planish.ops.folding import constant, sizes
from planish.ops.reductions import Combiner
from planish.ops.regions import for_each, holds, repeat

# Regions that read less than the whole of a map do not pay for its copy, and nor do so few channels.
_TAPS_PER_REGION, _FEW_CHANNELS = 800, 4


@onnx_op("NonMaxSuppression", since=10)
def non_max_suppression(
    boxes: Value,
    scores: Value,
    max_output_boxes_per_class: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    iou_threshold = constant(0, F32) if iou_threshold is None else scalar("iou_threshold", iou_threshold)
    expect_dtype(FLOATS, boxes.type)
    expect(scores.rank == 3, f"the scores must be [batch, classes, boxes], but are {scores.type}")
    batch, classes, count = scores.shape
    boxes = shaped("the boxes", boxes, batch, count, 4)
    cap = max_output_boxes_per_class
    most = 0 if cap is None else dims.minimum(integer("max_output_boxes_per_class", cap), count)
    a, b = (sliced(widen(boxes), 2, start, 2) for start in (0, 2))
    corners = concat([a - b / 2, a + b / 2] if center_point_box else [apply("min", a, b), apply("max", a, b)], 2)

    def select(turn: Dim, selected: Value) -> Sequence[Value]:
        image, label = turn // classes, turn % classes
        own = pick(reshape(scores, (batch * classes, count)), 0, turn)
        if score_threshold is None:
            ranking = ArgSort(0, descending=True)(own)
        else:
            passes = own > scalar("score_threshold", score_threshold)
            (passing,) = dims_of(reduce("add", cast(passes, I64), [0]), low=0)
            ranking = ArgSort(0, True, dims.minimum(passing, count))(where(passes, own, -math.inf))
        kept = _survivors(pick(corners, 0, image), ranking, most, cast(iou_threshold, corners.dtype))
        rows = where(iota(3) < 2, sizes([image, label, 0]), reshape(kept, (*kept.shape, 1)))
        return [concat([selected, rows], 0)]

    return for_each(batch * classes, [full((0, 3), 0, I64)], select)[0]


def _survivors(corners: Value, ranking: Value, most: Dim, threshold: Value) -> Value:
    """Keep each box in turn that overlaps none of those kept so far, and stop as soon as there are enough."""
    (count,) = ranking.shape

    def consider(turn: Dim, _: Value, kept: Value, kept_corners: Value) -> Sequence[Value]:
        index = sliced(ranking, 0, turn, 1)
        box = gather(corners, 0, index, clamps=True)
        (keeps,) = dims_of(~reduce("max", _overlap(kept_corners, box, threshold), [0]), 0, 1)
        kept = concat([kept, sliced(index, 0, 0, keeps)], 0)
        goes_on = dims.both(count - turn - 2, most - kept.shape[0] - 1)
        return holds(goes_on), kept, concat([kept_corners, sliced(box, 0, 0, keeps)], 0)

    first = [holds(dims.both(count - 1, most - 1)), sliced(ranking, 0, 0, 0), sliced(corners, 0, 0, 0)]
    return repeat(first, consider)[1]


def _overlap(a: Value, b: Value, threshold: Value) -> Value:
    """Whether the intersection over the union exceeds the threshold. A row is two low and then two high edges."""

    def area(low: Sequence[Value], high: Sequence[Value]) -> Value:
        return apply("max", high[0] - low[0], 0) * apply("max", high[1] - low[1], 0)

    first, second = ([pick(x, 1, edge) for edge in range(4)] for x in (a, b))
    inner = [apply("max" if edge < 2 else "min", first[edge], second[edge]) for edge in range(4)]
    shared, *own = (area(edges[:2], edges[2:]) for edges in (inner, first, second))
    return (shared > 0) & (shared / (own[0] + own[1] - shared) > threshold)


def _pool_regions(x: Value, images: Value, boxes: Value, pool: Callable[[Value, Sequence[Value]], Value]) -> Value:
    """Call `pool` for each region, on an image of [height, width, channels] and [top, left, bottom, right]."""
    expect_dtype(FLOATS, x.type, boxes.type)
    expect(x.rank == 4, f"the input must have 4 axes, but is {x.type}")
    count = images.type.size
    images = shaped("the batch indices", images, count)
    boxes = shaped("the regions", boxes, count, 4)
    # Flattening stores the channels last, if they are not so already. Each tap then reads whole vectors of them.
    batch, channels, height, width = x.shape
    pixels = move_axis(x, 1, 3)
    if likely_size(height * width - _TAPS_PER_REGION * count) < 0 and not dims.provably(_FEW_CHANNELS - channels):
        pixels = reshape(pixels, (batch, height * width * channels))

    def step(turn: Dim) -> Sequence[Value]:
        image = integer("the batch indices", pick(images, 0, turn))
        require(dims.both(image, x.shape[0] - 1 - image), "there is no image {} in a batch of {}", image, x.shape[0])
        box = [widen(pick(pick(boxes, 0, turn), 0, edge)) for edge in (1, 0, 3, 2)]
        pooled = pool(reshape(pick(pixels, 0, image), (height, width, channels)), box)
        return [move_axis(cast(pooled, x.dtype), 2, 0)]

    return for_each(count, [], step)[0]


@onnx_op("RoiAlign", since=16)
def roi_align(
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    coordinates, shape = coordinate_transformation_mode, (output_height, output_width)
    expect_choice("coordinate_transformation_mode", coordinates, ("half_pixel", "output_half_pixel"))
    expect_choice("mode", mode, ("avg", "max"))
    expect(min(shape) > 0, f"the output's height and width must be positive, but are {shape}")

    def pool(image: Value, box: Sequence[Value]) -> Value:
        edges = [edge * spatial_scale - 0.5 * (coordinates == "half_pixel") for edge in box]
        spans = [clip(edges[i + 2] - edges[i], None if coordinates == "half_pixel" else 1, None) for i in (0, 1)]
        return _aligned(image, edges[:2], spans, shape, sampling_ratio, "add" if mode == "avg" else "max")

    return _pool_regions(x, batch_indices, rois, pool)


onnx_op("RoiAlign", since=10)(functools.partial(roi_align, coordinate_transformation_mode="output_half_pixel"))


def _aligned(
    image: Value, starts: Sequence[Value], spans: Sequence[Value], shape: Ints, ratio: int, combiner: Combiner
) -> Value:
    """Pool one region of RoiAlign. As in onnxruntime, "max" takes the greatest weighted pixel, and not sample."""
    axes = []
    samples: Dim = 1
    for axis, (start, span, bins, length) in enumerate(zip(starts, spans, shape, image.shape)):
        step = span / bins
        (each,) = [ratio] if ratio > 0 else dims_of(cast(clip(apply("ceil", step), 0, None), I64), low=0)
        # These broadcast to [rows, columns, samples down, samples across].
        outer, inner = (cast(index, step.dtype) for index in (iota(bins, 3 - axis), iota(each, 1 - axis)))
        at = start + outer * step + (inner + 0.5) * step / each
        inside = reshape((at >= -1) & (at <= length), (*at.shape, 1))
        taps = neighbors(clip(at, 0, length - 1), "linear")
        axes.append([Tap(tap.index, reshape(tap.weight, inside.shape), inside) for tap in taps])
        samples = samples * each
    pixels = weighted_pixels(lambda *at: widen(gather(image, 0, *at, clamps=True)), axes)
    pooled = reduce(combiner, functools.reduce(functools.partial(apply, combiner), pixels), [2, 3], keep_axes=False)
    return where(holds(samples - 1), pooled / samples if combiner == "add" else pooled, 0)


@onnx_op("MaxRoiPool")
def max_roi_pool(x: Value, rois: Value, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Value:
    expect(len(pooled_shape) == 2 and min(pooled_shape) > 0, f"pooled_shape is {pooled_shape}, not a height and width")
    rois = shaped("the regions", rois, *rois.shape[:1], 5)

    def pool(image: Value, box: Sequence[Value]) -> Value:
        scaled = [edge * spatial_scale for edge in box]
        edges = [where(edge < 0, apply("ceil", edge - 0.5), apply("floor", edge + 0.5)) for edge in scaled]
        indices, filled = [], constant(True)
        for axis, (bins, length) in enumerate(zip(pooled_shape, image.shape)):
            step = apply("max", edges[axis + 2] - edges[axis] + 1, 1) / bins
            place = cast(iota(bins, 3 - axis), step.dtype)
            low, high = (
                cast(clip(bound + edges[axis], 0, length), I64)
                for bound in (apply("floor", place * step), apply("ceil", (place + 1) * step))
            )
            (reach,) = dims_of(reduce("max", high - low, [0]), low=1)
            indices.append(apply("min", low + iota(reach, 1 - axis), high - 1))  # narrower bins repeat their last pixel
            filled = filled & reshape(low < high, low.shape[:-1])
        return where(filled, reduce("max", gather(image, 0, *indices, clamps=True), [2, 3], keep_axes=False), 0)

    return _pool_regions(x, cast(pick(rois, 1, 0), I64), sliced(rois, 1, 1, 4), pool)
