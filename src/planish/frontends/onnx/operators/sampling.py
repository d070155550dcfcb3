"""GridSample and DeformConv, which read images between their pixels, and AffineGrid, which says where."""

from planish.frontends.onnx.operators.common import MICROSOFT, shaped
from planish.frontends.onnx.registry import onnx_op
from planish.frontends.shared.basics import Ints, along, expect_choice, pick, size_list, widen
from planish.frontends.shared.sampling import grid_sample, padded_taps, sampled
from planish.frontends.shared.windows import place_window, window_specs
from planish.ir import dims
from planish.ir.graph import Value
from planish.ir.types import FLOATS
from planish.ops.build import cast, iota, matmul, reshape
from planish.ops.checks import expect, expect_dtype, require


@onnx_op("GridSample", domain=MICROSOFT)
@onnx_op("GridSample", since=16)
def grid_sample_(
    x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    mode = {"bilinear": "linear", "bicubic": "cubic"}.get(mode, mode)  # their names before opset 20
    expect_choice("mode", mode, ("nearest", "linear", "cubic"))
    expect_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    return grid_sample(x, grid, mode, padding_mode, align_corners)


@onnx_op("AffineGrid", since=20)
def affine_grid(theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    """ONNX's own body squeezes a batch of one away."""
    expect_dtype(FLOATS, theta.type)
    shape = size_list("size", size)
    expect(len(shape) in (4, 5), f"size must have 4 or 5 elements, not {len(shape)}")
    batch, count = shape[0], len(shape) - 2
    matrix = reshape(widen(shaped("theta", theta, batch, count, count + 1)), (batch, *[1] * count, count, count + 1))
    grid = pick(matrix, -1, count)
    for column, length in enumerate(reversed(shape[2:])):
        twice = cast(2 * iota(length, column + 1) + (0 if align_corners else 1), matrix.dtype)
        at = twice / (dims.maximum(length - 1, 1) if align_corners else length) - 1
        grid = grid + at * pick(matrix, -1, column)
    return cast(grid, theta.dtype)


@onnx_op("DeformConv", since=19)
def deform_conv(
    x: Value,
    weights: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    offset_group: int = 1,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    expect_dtype(FLOATS, *(operand.type for operand in (x, weights, offset, bias, mask) if operand is not None))
    expect(x.rank == weights.rank == offset.rank, f"{x.type}, {weights.type} and {offset.type} differ in rank")
    expect(group > 0 and offset_group > 0, "group and offset_group must be positive")
    kernel = kernel_shape or [size for size in weights.shape[2:] if isinstance(size, int)]
    window = place_window(window_specs(kernel, strides, dilations, pads), x.shape)
    (batch, channels), filters, count = x.shape[:2], weights.shape[0], len(window)
    outputs, taps = [placed.outputs for placed in window], dims.product(kernel)
    require(-(filters % group) - channels % offset_group, "{} filters or {} channels do not divide", filters, channels)
    weights = shaped("the weights", weights, filters, channels // group, *kernel)
    offset = shaped("the offsets", offset, batch, offset_group * taps * count, *outputs)
    # Each group of offsets moves its own channels, as if they were an image apart.
    images, places = batch * offset_group, (batch * offset_group, 1, *kernel, *outputs)
    shifts = reshape(widen(offset), (images, taps, count, *outputs))
    axes = []
    for axis, (placed, length) in enumerate(zip(window, x.shape[2:])):
        start = iota(placed.outputs, count - 1 - axis) * placed.stride - placed.before
        regular = start + iota(placed.taps, 2 * count - 1 - axis) * placed.dilation
        at = reshape(pick(shifts, 2, axis), places) + cast(regular, shifts.dtype)
        axes.append(padded_taps(at, length, "linear", "zeros"))
    columns = sampled(reshape(widen(x), (images, channels // offset_group, *x.shape[2:])), axes)
    if mask is not None:
        mask = shaped("the mask", mask, batch, offset_group * taps, *outputs)
        columns = columns * reshape(widen(mask), places)
    depth = channels // group * taps
    rows = reshape(widen(weights), (group, filters // group, depth))
    y = reshape(
        matmul(rows, reshape(columns, (batch, group, depth, dims.product(outputs)))), (batch, filters, *outputs)
    )
    if bias is not None:
        bias = shaped("the bias", bias, filters)
        y = y + along(widen(bias), 1, y.rank)
    return cast(y, x.dtype)
