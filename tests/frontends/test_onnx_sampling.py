import numpy as np
import pytest
from frontends.harness import INT64_MAX, check, outputs_of, parse

import planish


@pytest.mark.parametrize(
    ("mode", "padding", "aligned"),
    [
        ("nearest", "zeros", 1), ("nearest", "reflection", 0), ("linear", "zeros", 0), ("linear", "border", 1),
        ("linear", "reflection", 1), ("cubic", "zeros", 1), ("cubic", "border", 0), ("cubic", "reflection", 0),
    ],
)  # fmt: skip
def test_grid_sample_inside_and_far_outside(mode, padding, aligned):
    body = f'y = GridSample <mode = "{mode}", padding_mode = "{padding}", align_corners = {aligned}> (x, grid)'
    grid = np.random.default_rng(0).normal(size=(2, 5, 17, 2)) * 2
    check(parse("float[n, c, h, w] x, float[n, a, b, 2] grid", body), [(2, 3, 4, 7), grid], [(2, 1, 2, 3), grid])


def test_grid_sample_reads_zero_at_infinity_even_beside_nan():
    model = parse("float[1, 1, w] x, float[1, n, 1] grid", "y = GridSample(x, grid)")
    (y,) = outputs_of(model, [[[np.nan, 2, np.nan]]], [[[np.inf], [-1e30], [3]]])
    assert y.tolist() == [[[0, 0, 0]]]


def test_deform_conv_with_two_kinds_of_groups():
    inputs = "float[n, 12, h, w] x, float[4, 6, 2, 3] k, float[n, 36, a, b] shift, float[4] bias, float[n, 18, a, b] m"
    settings = "group = 2, offset_group = 3, strides = [2, 1], dilations = [1, 2], pads = [1, 0, 0, 2]"
    model = parse(inputs, f"y = DeformConv <{settings}> (x, k, shift, bias, m)")
    check(model, [(2, 12, 5, 6), (4, 6, 2, 3), (2, 36, 3, 4), (4,), (2, 18, 3, 4)])
    with pytest.raises(planish.InputError, match="offsets must have the shape"):
        outputs_of(model, (2, 12, 5, 6), (4, 6, 2, 3), (2, 36, 4, 3), (4,), (2, 18, 4, 3))


REGIONS = np.array([[0, 0, 19, 15], [3.3, 2.1, 4, 9], [-9, -6, 5, 5], [14, 9, 40, 31], [7, 7, 7, 7], [50, 50, 60, 60]])
ROI_INPUTS = "float[n, c, h, w] x, float[r, 4] rois, int64[r] images"


@pytest.mark.parametrize(
    ("opset", "settings"), [(16, "sampling_ratio = 0"), (16, 'mode = "max"'), (10, "sampling_ratio = 2")]
)
def test_roi_align_gives_each_region_its_own_grid(opset, settings):
    body = f"y = RoiAlign <output_height = 2, output_width = 3, spatial_scale = 0.5, {settings}> (x, rois, images)"
    check(
        parse(ROI_INPUTS, body, opset=opset), [(2, 5, 8, 10), REGIONS, [0, 1, 1, 0, 1, 0]], [(1, 2, 3, 3), (0, 4), []]
    )


def test_roi_align_refuses_an_image_outside_the_batch():
    with pytest.raises(planish.InputError, match="no image -1 in a batch of 2"):
        outputs_of(parse(ROI_INPUTS, "y = RoiAlign(x, rois, images)"), (2, 1, 4, 4), REGIONS[:1], [-1])


def test_max_roi_pool():
    body = "y = MaxRoiPool <pooled_shape = [2, 3], spatial_scale = 0.5> (x, rois)"
    check(parse("float[n, c, h, w] x, float[r, 5] rois", body), [(2, 5, 8, 10), np.c_[[0, 1, 1, 0, 1, 0], REGIONS]])


@pytest.mark.parametrize(("centred", "operands"), [(0, "most, iou, least"), (1, "most, iou")])
def test_non_max_suppression(centred, operands):
    inputs = "float[b, n, 4] boxes, float[b, c, n] scores, int64 most, float iou, float least"
    model = parse(inputs, f"y = NonMaxSuppression <center_point_box = {centred}> (boxes, scores, {operands})")
    rng = np.random.default_rng(0)
    boxes, scores = rng.integers(0, 12, (2, 150, 4)), rng.integers(0, 20, (2, 3, 150))  # with many ties
    settings = [(INT64_MAX, 0.5, 4), (5, 0.25, 0), (150, 0, 18), (0, 0.5, 0), (-1, 0.5, 0), (9, 1, 19)]
    check(model, *([boxes, scores, *setting] for setting in settings), [(1, 0, 4), (1, 2, 0), 3, 0.5, 0])


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("lengths", [[4, 5], [3, 2, 4]], ids=str)
def test_affine_grid_also_of_a_single_picture(corners, lengths):
    model = parse(
        f"float[n, a, b] theta, int64[{len(lengths) + 2}] size",
        f"y = AffineGrid <align_corners = {corners}> (theta, size)",
    )
    check(model, *([(batch, len(lengths), len(lengths) + 1), [batch, 3, *lengths]] for batch in (1, 2)))
