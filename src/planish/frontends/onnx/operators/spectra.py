"""Fourier transforms as a few matrix products, and the mel filters."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from onnx import TensorProto

from planish.frontends.onnx.operators.common import fixed_axis
from planish.frontends.onnx.reading import dtype_of
from planish.frontends.onnx.registry import onnx_op
from planish.frontends.shared.basics import expect_floats, expect_rank, integer, one_size, pick, scalar, widen
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Value
from planish.ir.types import F64, I64, DType
from planish.ops.build import (
    apply,
    as_value,
    axis_of,
    cast,
    concat,
    dims_of,
    full,
    gather,
    iota,
    matmul,
    move_axis,
    reduce,
    reshape,
    sliced,
    where,
)
from planish.ops.checks import expect, require, require_equal
from planish.ops.folding import constant
from planish.ops.regions import branch, holds

# Up to this length one product with the whole table of roots is cheaper than two with transposes between them.
_LARGEST_RADIX = 128
# Where a run computes the tables, one factor may be so many times the other. Beyond that, its table costs too much.
_MOST_IMBALANCE = 8
# A longer table of roots is computed in each run, which takes a third longer, and spares the build gigabytes.
_LONGEST_TABLE = 1 << 20


@dataclass(frozen=True)
class _Complex:
    real: Value
    imaginary: Value | None = None

    def map(self, function: Callable[[Value], Value]) -> _Complex:
        return _Complex(function(self.real), None if self.imaginary is None else function(self.imaginary))

    def conjugate(self) -> _Complex:
        return self if self.imaginary is None else _Complex(self.real, -self.imaginary)

    def times(self, other: _Complex, product: Callable[[Value, Value], Value] = Value.__mul__) -> _Complex:
        assert other.imaginary is not None
        real, imaginary = product(self.real, other.real), product(self.real, other.imaginary)
        if self.imaginary is None:
            return _Complex(real, imaginary)
        return _Complex(
            real - product(self.imaginary, other.imaginary), imaginary + product(self.imaginary, other.real)
        )

    def interleaved(self) -> Value:
        assert self.imaginary is not None
        return concat([reshape(part, (*part.shape, 1)) for part in (self.real, self.imaginary)], -1)


def _roots(exponents: Value, order: Dim, dtype: DType) -> _Complex:
    """exp(-2 pi i exponents / order). Whole turns go while the numbers are still exact."""
    angles = cast(apply("rem", exponents, order), F64) / order * -math.tau
    return _Complex(cast(apply("cos", angles), dtype), cast(apply("sin", angles), dtype))


# These two give constants where they can, so that the roots are worked out while building.


def _counting(size: Dim) -> Value:
    return constant(np.arange(size), I64) if isinstance(size, int) and size <= _LONGEST_TABLE else iota(size)


def _products(rows: Dim, columns: Dim) -> Value:
    if isinstance(rows, int) and isinstance(columns, int) and rows * columns <= _LONGEST_TABLE:
        return constant(np.outer(range(rows), range(columns)), I64)
    return iota(rows, 1) * iota(columns)


def _radices(length: Dim) -> list[int] | None:
    """Small factors of similar size, if the length is made of such."""
    if not isinstance(length, int):
        return None
    if length <= _LARGEST_RADIX:
        return [length]
    first = max(radix for radix in range(1, min(math.isqrt(length), _LARGEST_RADIX) + 1) if length % radix == 0)
    rest = _radices(length // first) if first > 1 else None
    return rest and [first, *rest]


def _cooley_tukey(x: _Complex, radices: Sequence[Dim]) -> _Complex:
    """Transform each row of a matrix, whose length is the product of the radices."""
    (rows, length), dtype = x.real.shape, x.real.dtype
    radix, rest = radices[0], dims.product(radices[1:])
    table = _roots(_products(radix, radix), radix, dtype)
    if len(radices) == 1:
        return x.times(table, matmul)

    def transposed(y: _Complex, outer: Dim, inner: Dim, *shape: Dim) -> _Complex:
        return y.map(lambda part: reshape(move_axis(reshape(part, (rows, outer, inner)), 1, 2), shape))

    x = transposed(x, radix, rest, rows, rest, radix).times(table, matmul)
    x = x.times(_roots(_products(rest, radix), length, dtype))
    return transposed(
        _cooley_tukey(transposed(x, rest, radix, rows * radix, rest), radices[1:]), radix, rest, rows, length
    )


def _bluestein(x: _Complex) -> _Complex:
    """Any length, as a circular convolution with a chirp over a longer one that is a cube."""
    length, dtype = x.real.shape[1], x.real.dtype
    (side,) = dims_of(cast(apply("pow", as_value(2 * length, F64), 1 / 3), I64) + 1, low=1)
    radices, padded = [side] * 3, side * side * side
    ahead = _counting(length)
    around = apply("min", _counting(padded), padded - _counting(padded))
    chirp = _roots(ahead * ahead, 2 * length, dtype)
    kernel = _roots(reshape(around * around, (1, padded)), 2 * length, dtype).conjugate()
    signal = x.times(chirp).map(lambda part: _resized(part, padded))
    spectrum = _cooley_tukey(signal, radices).times(_cooley_tukey(kernel, radices))
    convolved = _cooley_tukey(spectrum.conjugate(), radices).conjugate()
    return convolved.map(lambda part: sliced(part, 1, 0, length) / padded).times(chirp)


def _any_length(x: _Complex) -> _Complex:
    """Most lengths that come up in a run have two factors of similar size, and then need no longer convolution."""
    (rows, length), divisors = x.real.shape, _counting(_LARGEST_RADIX) + 1
    fits = apply("eq", apply("rem", length, divisors), 0) & (divisors * divisors <= length)
    (radix,) = dims_of(reduce("max", where(fits, divisors, 1), [0]), 1, _LARGEST_RADIX)
    rest = length // radix

    def parts(y: _Complex) -> list[Value]:
        assert y.imaginary is not None
        return [reshape(part, (rows, length)) for part in (y.real, y.imaginary)]

    def factored() -> list[Value]:
        return parts(_cooley_tukey(x.map(lambda part: reshape(part, (rows, radix * rest))), [radix, rest]))

    is_even = holds(dims.both(_MOST_IMBALANCE * radix - rest, 2 * _LARGEST_RADIX - rest))
    return _Complex(*branch(is_even, factored, lambda: parts(_bluestein(x))))


def _transform(x: _Complex) -> _Complex:
    """Take the Fourier transform along the last axis."""
    shape = x.real.shape
    require(shape[-1] - 1, "a Fourier transform needs a length of at least 1, not {}", shape[-1])
    rows, radices = x.map(lambda part: reshape(part, (dims.product(shape[:-1]), shape[-1]))), _radices(shape[-1])
    unfactored = _bluestein if isinstance(shape[-1], int) else _any_length
    return (_cooley_tukey(rows, radices) if radices else unfactored(rows)).map(lambda part: reshape(part, shape))


def _resized(x: Value, length: Dim) -> Value:
    """Cut the last axis, or fill it up with zeros."""
    kept = sliced(x, -1, 0, dims.minimum(x.shape[-1], length))
    missing = dims.maximum(length - x.shape[-1], 0)
    whole = concat([kept, full((*x.shape[:-1], missing), 0, x.dtype)], -1) if missing != 0 else kept
    return reshape(whole, (*x.shape[:-1], length))


def _signal(x: Value) -> _Complex:
    expect_floats(x)
    expect_rank("the signal", x, 2)
    parts = x.shape[-1]
    require(dims.both(parts - 1, 2 - parts), "the last axis of a signal must have 1 or 2 elements, not {}", parts)
    real, last = (widen(pick(x, -1, position)) for position in (0, parts - 1))
    if isinstance(parts, int):
        return _Complex(real, last if parts == 2 else None)
    return _Complex(real, where(holds(parts - 2), last, 0))


def _with_sound_phases(y: _Complex, signal: Value, dtype: DType) -> _Complex:
    """Mend a real signal's spectrum for exporters' atan2, which divides the parts and then asks if `imaginary > 0`.

    The first and the middle bin are real, so a negative one would get -pi for pi. And a faint bin may cancel to exactly
    0, whose phase would be NaN for 0. Each gets a positive trace, far below rounding but not 0 in the result's type.
    """
    assert y.imaginary is not None
    length, least = y.real.shape[-1], float(ml_dtypes.finfo(dtype).smallest_subnormal)

    def trace(of: Value) -> Value:
        return where(of <= 0, 0, apply("max", of * (float(np.finfo(of.dtype).eps) / 256), least))

    is_real = apply("eq", apply("rem", 2 * _counting(length), length), 0)
    imaginary = where(is_real, trace(-y.real), y.imaginary)
    has_cancelled = apply("eq", y.real, 0) & apply("eq", imaginary, 0)
    return _Complex(where(has_cancelled, trace(reduce("max", apply("abs", signal), [-1])), y.real), imaginary)


def _first_half(x: _Complex) -> _Complex:
    return x.map(lambda part: sliced(part, -1, 0, part.shape[-1] // 2 + 1))


@onnx_op("DFT", since=17)
def dft_17(x: Value, dft_length: Value | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0) -> Value:
    axis = axis_of(axis, x.rank)
    expect(axis < x.rank - 1, "the last axis holds the real and imaginary parts, and cannot be transformed")
    to_real = inverse and onesided
    length = 2 * (x.shape[axis] - 1) if to_real else x.shape[axis]
    if dft_length is not None:
        length = one_size("dft_length", dft_length)
    require(length - 1, "a Fourier transform needs a length of at least 1, not {}", length)
    signal = _signal(x).map(lambda part: _resized(move_axis(part, axis, -1), length))
    if to_real:  # a frequency counts once more for its missing mirror image, unless it is its own
        twice = 2 * iota(length)
        copies = cast(twice <= length, I64) + cast((twice > 0) & (twice < length), I64)
        signal = signal.map(lambda part: where(copies > 0, part, 0) * cast(copies, part.dtype))
    y = _transform(signal.conjugate()).conjugate().map(lambda part: part / length) if inverse else _transform(signal)
    y = _with_sound_phases(y, signal.real, x.dtype) if signal.imaginary is None else y
    y = (_first_half(y) if onesided and not inverse else y).map(lambda part: cast(move_axis(part, -1, axis), x.dtype))
    return reshape(y.real, (*y.real.shape, 1)) if to_real else y.interleaved()


@onnx_op("DFT", since=20)
def dft_20(
    x: Value, dft_length: Value | None = None, axis: Value | None = None, *, inverse: int = 0, onesided: int = 0
) -> Value:
    return dft_17(
        x, dft_length, axis=-2 if axis is None else fixed_axis(axis, x.rank), inverse=inverse, onesided=onesided
    )


@onnx_op("STFT", since=17)
def stft(
    x: Value, frame_step: Value, window: Value | None = None, frame_length: Value | None = None, *, onesided: int = 1
) -> Value:
    if x.rank == 2:  # PyTorch's exporter leaves out the last axis of a real signal
        x = reshape(x, (*x.shape, 1))
    expect(x.rank == 3, f"the signal must be [batch, samples, 1 or 2], but is {x.type}")
    length = x.shape[1] if window is None else window.type.size
    if frame_length is not None:
        given = integer("frame_length", frame_length)
        length = given if window is None else require_equal(length, given, "the window has {} elements, but a frame {}")
    step = integer("frame_step", frame_step)
    require(step - 1, "frame_step must be positive, but is {}", step)
    require(x.shape[1] - length, "a signal of {} samples is shorter than a frame of {}", x.shape[1], length)
    samples = iota((x.shape[1] - length) // step + 1, 1) * step + iota(length)
    frames = _signal(x).map(lambda part: gather(part, 1, samples, clamps=True))
    if window is not None:
        frames = frames.map(lambda part: part * reshape(widen(window), [length]))
    y = _transform(frames)
    y = _with_sound_phases(y, frames.real, x.dtype) if frames.imaginary is None else y
    return (_first_half(y) if onesided else y).map(lambda part: cast(part, x.dtype)).interleaved()


@onnx_op("MelWeightMatrix", since=17)
def mel_weight_matrix(
    num_mel_bins: Value,
    dft_length: Value,
    sample_rate: Value,
    lower_edge_hertz: Value,
    upper_edge_hertz: Value,
    *,
    output_datatype: int = TensorProto.FLOAT,
) -> Value:
    bands = one_size("num_mel_bins", num_mel_bins)
    length = one_size("dft_length", dft_length)
    rate = integer("sample_rate", sample_rate)
    require(rate - 1, "sample_rate must be positive, but is {}", rate)
    # The edges are evenly spaced in log(1 + hertz / 700), of which the mel scale is a multiple.
    low, high = (
        apply("log1p", cast(scalar("an edge", edge), F64) / 700) for edge in (lower_edge_hertz, upper_edge_hertz)
    )
    hertz = 700 * apply("expm1", low + cast(_counting(bands + 2), F64) * (high - low) / (bands + 2))
    edges = apply("floor", hertz * (length + 1) / rate)
    left, peak, right = (sliced(edges, 0, start, bands) for start in range(3))
    at = cast(iota(length // 2 + 1, 1), F64)
    slopes = where(at < peak, (at - left) / (peak - left), (right - at) / (right - peak))
    return cast(where(apply("eq", at, peak), 1, apply("max", slopes, 0)), dtype_of(output_datatype))
