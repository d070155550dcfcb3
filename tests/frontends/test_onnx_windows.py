import numpy as np
import pytest
from frontends.harness import check, parse
from onnx import numpy_helper

import planish
from planish.frontends.onnx import import_onnx
from planish.ops import Conv
from planish.ops.folding import array_of
from planish.ops.interpreter import interpret

PICTURES = [[(1, 4, 7, 8)], [(2, 4, 10, 9)]]


def convolution(body, weights):
    model = parse("float[n, 4, h, w] x", body, constants="float[6] bias = {1, 2, 3, 4, 5, 6}")
    array = np.random.default_rng(1).normal(size=weights).astype(np.float32)
    model.graph.initializer.append(numpy_helper.from_array(array, "weights"))
    return model


@pytest.mark.parametrize(
    "attributes",
    [
        "pads = [0, 1, 2, 3], dilations = [2, 1]",
        'auto_pad = "SAME_LOWER", strides = [2, 3]',
        'auto_pad = "SAME_UPPER", strides = [4, 1]',
        'auto_pad = "VALID", strides = [2, 2]',
    ],
)
def test_conv(attributes):
    check(convolution(f"y = Conv <group = 2, {attributes}> (x, weights, bias)", (6, 2, 3, 2)), *PICTURES)


@pytest.mark.parametrize(
    "attributes",
    [
        "strides = [1, 1], dilations = [2, 3], pads = [1, 0, 2, 1]",
        "strides = [2, 2]",
        "strides = [3, 4], pads = [4, 1, 2, 0], output_padding = [1, 3]",
        "strides = [2, 3], dilations = [2, 2], pads = [1, 2, 0, 3]",
        'strides = [2, 2], auto_pad = "SAME_UPPER"',
        'strides = [2, 1], auto_pad = "SAME_LOWER"',
    ],
)
def test_conv_transpose(attributes):
    model = convolution(f"y = ConvTranspose <group = 2, {attributes}> (x, weights, bias)", (4, 3, 3, 4))
    marked = np.ones((1, 4, 7, 8))
    marked[0, 1, 3, 4] = np.nan  # which reaches only the outputs that its taps do
    check(model, *PICTURES, [marked])
    products = [node for node in import_onnx(model).nodes if isinstance(node.op, Conv)]
    assert products and all(array_of(node.inputs[1]) is not None for node in products)


def test_conv_transpose_to_a_given_shape_with_run_time_weights():
    model = parse("float[1, 2, n] x, float[2, 3, 5] w", "y = ConvTranspose <strides = [2], output_shape = [10]> (x, w)")
    check(model, [(1, 2, 4), (2, 3, 5)], [(1, 2, 5), (2, 3, 5)])


WINDOWS = [
    "kernel_shape = [3, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1",
    "kernel_shape = [2, 3], strides = [3, 2], ceil_mode = 1",
    "kernel_shape = [3, 2], dilations = [2, 3], pads = [2, 0, 1, 1]",
    'kernel_shape = [3, 4], strides = [2, 3], auto_pad = "SAME_LOWER"',
]


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("pool", ["AveragePool <", "AveragePool <count_include_pad = 1,", "LpPool <p = 3,"])
def test_summing_pools(pool, window):
    check(parse("float[n, 4, h, w] x", f"y = {pool} {window}> (x)"), *PICTURES)


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("order", [0, 1])
def test_max_pool_finds_the_first_maximum(window, order):
    check(parse("int8[n, 4, h, w] x", f"y, i = MaxPool <{window}, storage_order = {order}> (x)", "y, i"), *PICTURES)


@pytest.mark.parametrize("rows", ["h", 2])
def test_a_pool_has_one_window_where_that_is_a_little_too_long(rows):
    window = "<kernel_shape = [4, 2], strides = [3, 2], pads = [1, 0, 0, 0]>"
    body = f"""m, i = MaxPool {window} (x) a = AveragePool {window} (x) l = LpPool {window} (x)
        again = MaxPool {window} (m)"""
    runs = [[(1, 4, h, w)] for h, w in [(2, 1), (2, 9), (1, 2), (3, 3), (20, 5)] if rows in ("h", h)]
    check(parse(f"float[1, 4, {rows}, w] x", body, "m, i, a, l, again"), *runs)


@pytest.mark.parametrize("window", ["[3]", "[5], strides = [2]", "[5], strides = [2], ceil_mode = 1"])
@pytest.mark.parametrize("length", ["n", 2])
def test_a_pool_is_empty_where_its_window_is_a_stride_too_long(window, length):
    window = f"<kernel_shape = {window}>"
    body = f"m, i = MaxPool {window} (x) a = AveragePool {window} (x) l = LpPool {window} (x)"
    check(
        parse(f"float[1, 4, {length}] x", body, "m, i, a, l"), *[[(1, 4, n)] for n in range(2, 7) if length in ("n", n)]
    )


@pytest.mark.parametrize(
    ("node", "length"),
    [
        ("MaxPool <kernel_shape = [3]> (x)", 1),
        ("MaxPool <kernel_shape = [2], strides = [3]> (x)", 0),
        ("LpPool <kernel_shape = [4], strides = [2], ceil_mode = 1> (x)", 0),
        ("AveragePool <kernel_shape = [3], strides = [3], count_include_pad = 1> (x)", 2),
        ("Conv <strides = [3]> (x, w)", 2),
        ("ConvTranspose <pads = [2, 1]> (x, w)", 1),
    ],
)
def test_a_window_that_leaves_no_output_is_refused(node, length):
    fixed, free = (
        parse(f"float[1, 1, {size}] x", f"y = {node}", constants="float[1, 1, 3] w = {1, 2, 3}")
        for size in (length, "n")
    )
    with pytest.raises(planish.ModelError, match=r"too small for a window|leave nothing"):
        import_onnx(fixed)
    with pytest.raises(planish.InputError, match=r"too small for a window|leave nothing"):
        interpret(import_onnx(free), {"x": np.ones((1, 1, length), np.float32)})


@pytest.mark.parametrize("pool", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
def test_global_pools(pool):
    check(parse("float[n, 4, h, w] x", f"y = {pool}(x)"), *PICTURES)


def test_max_unpool():
    window = "<kernel_shape = [2, 2], strides = [2, 2]>"
    check(parse("float[n, c, h, w] x", f"p, i = MaxPool {window} (x) y = MaxUnpool {window} (p, i)"), [(2, 2, 4, 6)])


def test_col2im():
    body = "y = Col2Im <strides = [2, 1], pads = [1, 0, 1, 0], dilations = [1, 2]> (x, image, block)"
    check(parse("float[n, c, l] x, int64[2] image, int64[2] block", body), [(2, 12, 9), [5, 5], [3, 2]])


@pytest.mark.parametrize(
    "attributes",
    [
        "group = 2, strides = [2, 1], dilations = [1, 2], pads = [1, 0, 2, 1]",
        'auto_pad = "SAME_LOWER", group = 2, strides = [1, 2]',
    ],
)
def test_a_window_whose_size_comes_at_run_time(attributes):
    model = parse("float[n, 4, h, v] x, float[6, 2, k, l] w, float[6] b", f"y = Conv <{attributes}> (x, w, b)")
    check(model, *([(2, 4, 7, 8), (6, 2, *taps), (6,)] for taps in [(1, 1), (3, 2), (2, 5)]))


def test_a_run_time_window_of_integers_must_fit():
    model = parse("uint8[1, 2, t] x, uint8[3, 2, k] w", "y = ConvInteger(x, w)")
    check(model, [(1, 2, 5), (3, 2, 5)], [(1, 2, 9), (3, 2, 2)], oracle="reference")
    engine = planish.compile(model)
    for taps in 0, 6:
        with pytest.raises(planish.InputError, match="does not fit a window"):
            engine.run({"x": np.ones((1, 2, 5), np.uint8), "w": np.ones((3, 2, taps), np.uint8)})
