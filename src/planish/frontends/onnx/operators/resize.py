"""Resize and Upsample: which axes change, and to what size. `resampling` computes the elements."""

from collections.abc import Sequence

from planish.errors import ModelError
from planish.frontends.onnx.operators.common import distinct_axes
from planish.frontends.onnx.registry import onnx_op
from planish.frontends.shared.basics import Ints, expect_choice, integer, pick, size_list
from planish.frontends.shared.resampling import AxisResize, Resampler
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Value
from planish.ir.types import F32, F64, FLOATS, I64
from planish.ops import Concat
from planish.ops.build import apply, as_value, cast, dims_of, reduce
from planish.ops.checks import expect, require
from planish.ops.folding import array_of, constant, sizes

# A scale whose denominator is at most this multiplies any likely size exactly, in float32 as in the algebra.
_EXACT_DENOMINATOR = 64


@onnx_op("Upsample", since=7)
def upsample_7(x: Value, *, scales: Sequence[float], mode: str = "nearest") -> Value:
    return resize_10(x, constant(scales, F32), mode=mode)


@onnx_op("Upsample", since=9)
@onnx_op("Resize", since=10)
def resize_10(x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    expect_choice("mode", mode, ("nearest", "linear", "bilinear"))
    resampler = Resampler("nearest" if mode == "nearest" else "linear", "asymmetric", rounding="by_direction")
    return resampler(x, _by_scales(x, range(x.rank), scales))


@onnx_op("Resize", since=11)
def resize_11(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    expect_choice("nearest_mode", nearest_mode, ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"))
    chosen = distinct_axes(axes, x.rank)
    roi, scales, sizes = (None if given is None or given.type.size == 0 else given for given in (roi, scales, sizes))
    if sizes is not None:
        expect(scales is None, "scales and sizes exclude each other")
        resizes = _by_sizes(x, chosen, sizes, keep_aspect_ratio_policy)
    elif scales is not None:
        resizes = _by_scales(x, chosen, scales)
    else:
        raise ModelError("either scales or sizes must be given")
    if coordinate_transformation_mode == "tf_crop_and_resize":
        if roi is None:
            raise ModelError("tf_crop_and_resize needs a roi")
        ends = _entries("roi", roi, 2 * len(chosen))
        resizes = [resize.cropped(*pair) for resize, *pair in zip(resizes, ends, ends[len(chosen) :])]
    resampler = Resampler(
        mode,
        coordinate_transformation_mode,
        nearest_mode,
        cubic_coeff_a,
        bool(antialias),
        bool(exclude_outside),
        extrapolation_value,
    )
    return resampler(x, resizes)


def _entries(name: str, x: Value, count: int) -> list[Value]:
    """The scalars of a vector. Exporters join constant scales for batch and channels to computed ones."""
    expect(x.dtype in FLOATS and x.rank == 1, f"{name} must be a list of floats, but is {x.type}")
    require(dims.equal(x.shape[0], count), f"{name} must have {{}} entries, but has {{}}", count, x.shape[0])
    lengths = [piece.type.size for piece in x.operands]
    if isinstance(x.op, Concat) and not dims.symbols(*lengths):
        return [entry for piece, n in zip(x.operands, lengths) for entry in _entries(name, piece, dims.evaluate(n, {}))]
    return [pick(x, 0, index) for index in range(count)]


def _by_scales(x: Value, axes: Ints, scales: Value) -> list[AxisResize]:
    """Scale the sizes in float32, where 0.7 takes 10 to 7 as its author meant; exactly, it falls just short."""
    resizes = []
    for axis, scale in zip(axes, _entries("scales", cast(scales, F32), len(axes))):
        valid = (scale > 0) & (scale < float("inf"))
        require(integer("scales", cast(valid, I64)) - 1, "the scale of axis {} must be positive and finite", axis)
        length, fixed = x.shape[axis], array_of(scale)
        if fixed is not None and (ratio := float(fixed).as_integer_ratio())[1] <= _EXACT_DENOMINATOR:
            size = length * ratio[0] // ratio[1]
        else:
            (size,) = dims_of(cast(scale * length, I64), low=0)
        resizes.append(AxisResize(axis, length, size, scale, constant(1, F32)))
    return resizes


def _by_sizes(x: Value, axes: Ints, wanted: Value, policy: str) -> list[AxisResize]:
    expect_choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    listed, lengths = size_list("sizes", wanted), [x.shape[axis] for axis in axes]
    expect(len(listed) == len(axes), f"sizes must have {len(axes)} entries, but has {len(listed)}")
    if policy == "stretch":
        return [
            AxisResize(axis, length, size, *_ratio(size, length)) for axis, length, size in zip(axes, lengths, listed)
        ]
    ratios = cast(sizes(listed), F64) / cast(sizes(lengths), F64)
    scale = reduce("min" if policy == "not_larger" else "max", ratios, [0], keep_axes=False)
    listed = dims_of(cast(apply("floor", scale * cast(sizes(lengths), F64) + 0.5), I64), low=0)
    return [
        AxisResize(axis, length, size, scale, constant(1, F64)) for axis, length, size in zip(axes, lengths, listed)
    ]


def _ratio(size: Dim, length: Dim) -> tuple[Value, Value]:
    """The scale as a fraction, so that a position which falls on or between two samples is computed exactly."""
    if isinstance(factor := dims.exact_quotient(size, length), int):
        size, length = factor, 1
    return as_value(size, F64), as_value(length, F64)
