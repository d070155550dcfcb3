"""Upsampling and grid sampling. Positions are computed as PyTorch computes them, since a rounding picks a pixel."""

from collections.abc import Callable, Sequence
from typing import Any

from planish.errors import UnsupportedError
from planish.frontends.shared.resampling import AxisResize, Resampler
from planish.frontends.shared.sampling import grid_sample
from planish.frontends.torch.operators.common import Dims
from planish.frontends.torch.operators.layouts import dense_order
from planish.frontends.torch.registry import Function, Site, aten
from planish.frontends.torch.scalars import Scalar, compute
from planish.frontends.torch.tensors import converted
from planish.ir import dims
from planish.ir.dims import Dim, Polynomial
from planish.ir.graph import Value
from planish.ir.types import F32, F64, FLOATS, DType, working_dtype
from planish.ops.build import known, where
from planish.ops.checks import require
from planish.ops.folding import constant
from planish.ops.regions import holds

Factors = Sequence[Scalar | None]

# Up to this height plus width of the result, PyTorch picks nearest pixels with another kernel.
_SMALL_PICTURE = 128


def _upsampling(names: str, *settings: Any) -> Callable[[Function], Function]:
    """Serve both overloads of some operators."""
    return aten(" ".join(f"{name} {name}.vec" for name in names.split()), *settings)


def _outputs(x: Value, given: Dims | None, scales: Sequence[Any]) -> tuple[Dims, Factors]:
    """One overload has sizes or a list of factors. The other has sizes, and then a factor or None for each axis."""
    factors = scales[0] if isinstance(scales[0], list) else [*scales, None, None][: x.rank - 2]
    if given is None:
        found = [compute("trunc", compute("mul", length, factor)) for length, factor in zip(x.shape[2:], factors)]
        given = [size for size in found if isinstance(size, int | Polynomial)]
    for size in (*x.shape[2:], *given):
        require(size - 1, "cannot resize {} to {}", x.shape, tuple(given))
    return given, factors


def _chosen(condition: Dim, a: float, b: Value) -> Value:
    if known(condition) or known(dims.negation(condition)):
        return constant(a, b.dtype) if known(condition) else b
    return where(holds(condition), a, b)


def _step(length: Dim, size: Dim, factor: Scalar | None, dtype: DType) -> Value:
    """How far in the input one output is from the next."""
    if factor is not None:
        return converted(1 / converted(factor, F64), dtype)
    if isinstance(times := dims.exact_quotient(size, length), int):
        length, size = 1, times
    return converted(length, dtype) / converted(size, dtype)


def _resize(axis: int, length: Dim, size: Dim, step: Value) -> AxisResize:
    return AxisResize(axis, length, size, constant(1, step.dtype), step)


def _has_channels_last(site: Site) -> bool:
    traced = site.node.args[0].meta["val"]
    long = [axis for axis in (0, *range(2, traced.dim()), 1) if str(traced.shape[axis]) != "1"]
    return traced.dim() > 3 and [axis for axis in dense_order(traced) or () if axis in long] == long


@_upsampling("upsample_nearest1d upsample_nearest2d upsample_nearest3d", False)
@_upsampling("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d", True)
def nearest(exact: bool, x: Value, given: Dims | None, *scales: Any, site: Site) -> Value:
    outputs, factors = _outputs(x, given, scales)
    # For small pictures and for channels last, eager takes a kernel that ignores the factor if a size stays or doubles.
    rounds = _SMALL_PICTURE - dims.total(outputs) if x.rank == 4 else -1
    rounds = dims.either(rounds, x.shape[1] - 4) if _has_channels_last(site) else rounds
    resizes = []
    for axis, (length, size, factor) in enumerate(zip(x.shape[2:], outputs, factors), 2):
        step = _step(length, size, factor, F32)
        if not exact and factor is not None and factor not in (1, 2):
            for times in (1, 2):
                step = _chosen(dims.both(rounds, dims.equal(size, times * length)), 1 / times, step)
        resizes.append(_resize(axis, length, size, step))
    return Resampler("nearest", "tf_half_pixel_for_nn" if exact else "asymmetric", "floor")(x, resizes)


@_upsampling("upsample_linear1d upsample_bilinear2d upsample_trilinear3d", "linear", False)
@_upsampling("upsample_bicubic2d", "cubic", False)
@_upsampling("_upsample_bilinear2d_aa", "linear", True)
@_upsampling("_upsample_bicubic2d_aa", "cubic", True)
def filtered(
    mode: str, antialias: bool, x: Value, given: Dims | None, align_corners: bool, *scales: Any, site: Site
) -> Value:
    if x.dtype not in FLOATS:
        raise UnsupportedError("it interpolates bytes in fixed point")
    outputs, factors = _outputs(x, given, scales)
    if antialias and site.node.meta["val"].is_cpu and (x.shape[1] == 1 or not _has_channels_last(site)):
        _require_no_single_column(x, *outputs)
    resizes, dtype = [], working_dtype(x.dtype)
    for axis, (length, size, factor) in enumerate(zip(x.shape[2:], outputs, factors), 2):
        if align_corners:
            step = _chosen(1 - size, 0, _step(length - 1, dims.maximum(size - 1, 1), None, dtype))
        else:
            step = _step(length, size, factor, dtype)
        if antialias or mode == "linear" or factor is None or align_corners:  # an axis that keeps its size is copied
            step = _chosen(dims.equal(size, length), 1, step)
        resizes.append(_resize(axis, length, size, step))
    coordinates = "asymmetric" if align_corners and not antialias else "half_pixel"
    return Resampler(mode, coordinates, "floor", -0.5 if antialias else -0.75, antialias, antialias)(x, resizes)


def _require_no_single_column(x: Value, height: Dim, width: Dim) -> None:
    """Eager's result is then not that of its own filter, and only its kernel can give it."""
    usual = dims.either(dims.either(width - 2, 1 - height), dims.equal(height, x.shape[2]))
    if known(dims.negation(usual)):
        raise UnsupportedError("it antialiases to a width of 1")
    require(usual, "antialiasing to the size {} needs a fixed size, since it must run in PyTorch", (height, width))


@aten("grid_sampler_2d grid_sampler_3d")
def grid_sampler(x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    modes, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    return grid_sample(x, grid, modes[mode], paddings[padding], align_corners, reflects_first=True)
