import numpy as np
import pytest
from frontends.harness import check, outputs_of, parse

from planish.errors import InputError, ModelError
from planish.frontends.onnx import import_onnx
from planish.ops import Bind, Gather

COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
FILTERS = [
    'mode = "linear"',
    'mode = "cubic"',
    'mode = "cubic", cubic_coeff_a = -0.5, exclude_outside = 1',
    'mode = "linear", antialias = 1',
    'mode = "cubic", antialias = 1, exclude_outside = 1',
]
ROUNDINGS = [f'nearest_mode = "{mode}"' for mode in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")]
PICTURE = "float[n, c, h, w] x"


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize("attributes", FILTERS + ROUNDINGS)
def test_every_mode(coordinates, attributes):
    resize = f'y = Resize <axes = [3, 2], {attributes}, coordinate_transformation_mode = "{coordinates}">'
    fixed = parse(PICTURE, f'{resize} (x, "", scales)', constants="float[2] scales = {1.75, 0.625}")
    check(fixed, [(1, 2, 9, 5)], oracle="reference")
    by_scales = parse(f"{PICTURE}, float[2] scales", f'{resize} (x, "", scales)')
    check(by_scales, [(1, 2, 8, 3), [2, 0.5]], [(1, 1, 4, 3), [1, 0.25]], oracle="reference")
    by_sizes = parse(f"{PICTURE}, int64[2] sizes", f'{resize} (x, "", "", sizes)')
    check(by_sizes, [(1, 2, 7, 3), [8, 3]], [(1, 1, 4, 1), [3, 1]], oracle="reference")


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("operator", "opset"), [("Upsample", 9), ("Resize", 10)])
def test_old_forms(operator, opset, mode):
    model = parse(f"{PICTURE}, float[4] scales", f'y = {operator} <mode = "{mode}"> (x, scales)', opset=opset)
    check(model, [(1, 2, 3, 5), [1, 1, 2, 1.7]], *[[(1, 1, 10, 7), [1, 1, 0.7, 0.4]]] * (opset == 10))


def test_upsample_with_scales_as_an_attribute():
    check(parse(PICTURE, "y = Upsample <scales = [1.0, 1.0, 2.0, 3.0]> (x)", opset=7), [(1, 2, 3, 4)])


def test_scales_are_rounded_as_in_float32():
    body = 'y = Resize <nearest_mode = "floor", coordinate_transformation_mode = "asymmetric"> (x, "", scales)'
    check(parse("float[m, n] x", body, constants="float[2] scales = {0.7, 0.33333334}"), [(10, 9)])


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_keeping_the_aspect_ratio(policy):
    body = f'y = Resize <mode = "linear", axes = [2, 3], keep_aspect_ratio_policy = "{policy}"> (x, "", "", sizes)'
    check(parse(f"{PICTURE}, int64[2] sizes", body), [(1, 2, 4, 7), [6, 5]])


def test_crop_and_resize():
    attributes = 'mode = "linear", coordinate_transformation_mode = "tf_crop_and_resize", extrapolation_value = 9.0'
    model = parse(f"{PICTURE}, float[8] roi, int64[4] sizes", f'y = Resize <{attributes}> (x, roi, "", sizes)')
    roi = [0, 0, 0.3, -0.2, 1, 1, 1.3, 0.7]
    check(model, [(2, 2, 5, 6), roi, [2, 2, 4, 7]], [(1, 1, 5, 6), roi, [1, 1, 1, 6]], oracle="reference")


def test_integers_round_and_saturate():
    model = parse("uint8[n] x", 'y = Resize <mode = "cubic"> (x, "", scales)', constants="float[1] scales = {3}")
    check(model, [[0, 0, 255, 255, 7]], oracle="reference")


def test_a_nan_stays_in_its_own_picture():
    model = parse("float[m, n] x, float[2] scales", 'y = Resize <mode = "linear"> (x, "", scales)')
    assert outputs_of(model, [[1, 1], [np.nan, 0]], [1, 2])[0][0].tolist() == [1, 1, 1, 1]


def test_simple_scales_stay_in_the_algebra():
    graph = import_onnx(parse(PICTURE, 'y = Resize(x, "", scales)', constants="float[4] scales = {1, 1, 2, 1.75}"))
    assert str(graph.outputs[0].shape) == "(n, c, 2*h, floordiv(7*w, 4))"
    assert [node.op.axis for node in graph.nodes if isinstance(node.op, Bind | Gather)] == [3, 2]


def test_constant_scales_count_beside_computed_ones():
    body = 's = Concat <axis = 0> (ones, scales) y = Resize(x, "", s)'
    graph = import_onnx(parse(f"{PICTURE}, float[2] scales", body, constants="float[2] ones = {1, 1}"))
    assert [node.op.axis for node in graph.nodes if isinstance(node.op, Gather)] == [3, 2]


@pytest.mark.parametrize("scale", [0, -1, np.nan, np.inf])
def test_a_bad_scale_is_refused(scale):
    with pytest.raises(InputError, match="scale of axis 0"):
        outputs_of(parse("float[n] x, float[1] scales", 'y = Resize(x, "", scales)'), (3,), [scale])


def test_an_absurd_result_is_refused_before_any_axis_is_resized():
    body, huge = 'y = Resize <mode = "cubic"> (x, "", "", sizes)', [400, 4 * 10**9]
    with pytest.raises(InputError, match=r"resizing \(4, 4\) to \(400, 4000000000\) would take"):
        outputs_of(parse("float[4, 4] x, int64[2] sizes", body), (4, 4), huge)
    with pytest.raises(ModelError, match="more than a terabyte"):
        import_onnx(parse("float[4, 4] x", body, constants="int64[2] sizes = {400, 4000000000}"))


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialiasing_keeps_a_nan_within_its_filter(mode):
    body = f'y = Resize <mode = "{mode}", antialias = 1> (x, "", "", sizes)'
    x = np.ones((1, 1, 17, 17))
    x[..., 8, 5] = np.nan
    check(parse(PICTURE, body, constants="int64[4] sizes = {1, 1, 10, 10}"), [x])
