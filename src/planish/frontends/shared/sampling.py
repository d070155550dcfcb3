"""Reading images between their pixels, at positions that tensors give."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from planish.frontends.shared.basics import clip, expect_floats, expect_rank, pick, widen
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Value
from planish.ir.types import F64, FLOATS, I64, ORDERED
from planish.ops.build import apply, cast, gather, iota, reshape, where
from planish.ops.checks import expect, expect_dtype, require_equal
from planish.ops.folding import constant

_CUBIC_COEFFICIENT = -0.75


@dataclass(frozen=True)
class Tap:
    """One of the pixels that a position reads on an axis. It counts as 0 where it is not `inside`."""

    index: Value
    weight: Value
    inside: Value | None = None


def weighted_pixels(read: Callable[..., Value], axes: Sequence[Sequence[Tap]]) -> Iterator[Value]:
    """A term for each way to choose one tap on every axis. `read` takes an index for each axis.

    Only floats are weighted, so other types serve for the nearest pixel alone.
    """
    for taps in itertools.product(*axes):
        pixel = read(*(tap.index for tap in taps))
        if flags := [tap.inside for tap in taps if tap.inside is not None]:
            pixel = where(functools.reduce(operator.and_, flags), pixel, 0)
        weight = functools.reduce(operator.mul, [tap.weight for tap in taps])
        yield pixel * cast(weight, pixel.dtype) if pixel.dtype in FLOATS else pixel


def neighbors(at: Value, mode: str) -> list[Tap]:
    if mode == "nearest":
        return [Tap(cast(apply("round", at), I64), constant(1, at.dtype))]
    floor = apply("floor", at)
    base, ahead = cast(floor, I64), at - floor
    behind = 1 - ahead
    if mode == "linear":
        return [Tap(base, behind), Tap(base + 1, ahead)]
    # Keys's cubic kernel, factored by its zeros.
    outer = _CUBIC_COEFFICIENT * ahead * behind
    near = [behind * behind * (1 + 2 * ahead) - outer * ahead, ahead * ahead * (1 + 2 * behind) - outer * behind]
    return [Tap(base + offset, weight) for offset, weight in enumerate([outer * behind, *near, outer * ahead], -1)]


def padded_taps(at: Value, length: Dim, mode: str, padding: str, align_corners: int = 0) -> list[Tap]:
    if padding == "reflection":
        period = dims.maximum(2 * (length - 1), 1) if align_corners else 2 * length

        def reflected(index: Value) -> Value:
            if not align_corners:  # the mirror stands between pixels -1 and 0, not on pixel 0
                index = where(index < 0, ~index, index)
            index = apply("abs", apply("rem", index, period))
            return apply("min", index, period - (not align_corners) - index)

        return [Tap(reflected(tap.index), tap.weight) for tap in neighbors(at, mode)]
    # Nothing changes further out than the widest kernel reaches, and an infinity would make the weights NaN.
    taps = neighbors(clip(at, -3, length + 2), mode)
    if padding == "border":
        return taps
    return [Tap(tap.index, tap.weight, (tap.index >= 0) & (tap.index < length)) for tap in taps]


def sampled(x: Value, axes: Sequence[Sequence[Tap]]) -> Value:
    """Read images at taps of [batch, 1, ...], which gives [batch, channels, ...]."""
    rank = axes[0][0].index.rank
    outer = iota(x.shape[0], rank - 1), iota(x.shape[1], rank - 2)
    return functools.reduce(operator.add, weighted_pixels(lambda *at: gather(x, 0, *outer, *at, clamps=True), axes))


def _mirrored(at: Value, length: Dim, align_corners: int) -> Value:
    """A position's reflection into the axis."""
    margin, period = (0, dims.maximum(2 * (length - 1), 1)) if align_corners else (0.5, 2 * length)
    at = apply("rem", apply("abs", at + margin), period)
    return apply("min", at, period - at) - margin


def grid_sample(
    x: Value, grid: Value, mode: str, padding: str, align_corners: int, reflects_first: bool = False
) -> Value:
    """Read images at a grid's positions. `reflects_first` is before rounding, where ties go to the even pixel."""
    expect_dtype(ORDERED, x.type)
    expect_floats(grid)
    expect_rank("the input", x, 3)
    expect(grid.rank == x.rank, f"the grid {grid.type} and the input {x.type} differ in rank")
    for found, wanted in ((grid.shape[0], x.shape[0]), (grid.shape[-1], x.rank - 2)):
        require_equal(found, wanted, "the grid {} does not fit the input {}", grid.shape, x.shape)
    axes = []
    for axis, length in enumerate(x.shape[2:]):
        at = reshape(widen(pick(grid, -1, x.rank - 3 - axis)), (x.shape[0], 1, *grid.shape[1:-1])) + 1
        at = at / 2 * (length - 1) if align_corners else (at * length - 1) / 2
        if reflects_first and (mode, padding) == ("nearest", "reflection"):
            at = _mirrored(at, length, align_corners)
        axes.append(padded_taps(at, length, mode, padding, align_corners))
    return cast(sampled(x if mode == "nearest" else widen(x) if x.dtype in FLOATS else cast(x, F64), axes), x.dtype)
