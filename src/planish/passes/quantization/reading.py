"""Finding the narrow data behind the operands of a product."""

from dataclasses import dataclass, replace

import numpy as np

from planish.ir import records
from planish.ir.graph import Op, Value
from planish.ir.types import F32, FLOATS, HALVES, I8, I16, I32, U8, Array, DType
from planish.ops import Bitcast, Broadcast, Cast, Concat, Constant, Elementwise, Gather, Iota, Reshape, Slice, Transpose
from planish.ops.build import reshape
from planish.ops.folding import array_of

_VIEWS = (Reshape, Transpose, Slice)
_DECODING = (*_VIEWS, Broadcast, Concat, Constant, Iota, Elementwise, Cast, Bitcast, Gather)
_LONGEST_DECODING = 24


@dataclass(frozen=True)
class Quantized:
    """(codes - zero) * scale. The codes are bytes, and the zero point is a whole number that their type can hold."""

    codes: Value
    zero: Value | None = None
    scale: Value | None = None

    @property
    def parameters(self) -> list[Value]:
        return [value for value in (self.zero, self.scale) if value is not None]


@dataclass(frozen=True, eq=False)
class QuantizedWeights:
    """Constant `Quantized` weights, as arrays that all have the shape of the weights."""

    codes: Array
    zeros: Array
    scales: Array


def quantized_rows(x: Value) -> Quantized | None:
    """Find the codes behind a product's input, and build them in its shape if views lie between."""
    source, views = _behind_views(x)
    found = _quantized(source)
    if not found or not views:
        return found
    if any(parameter.type.size != 1 for parameter in found.parameters):
        return None
    codes = found.codes
    for view in views:
        codes = view(codes)
    return Quantized(codes, *(None if value is None else reshape(value, ()) for value in (found.zero, found.scale)))


def quantized_weights(weights: Value) -> QuantizedWeights | None:
    source, views = _behind_views(weights)
    if not (found := _quantized(source)) or not _is_static(weights):
        return None
    codes = _evaluate(found.codes)
    zeros = np.zeros((), I16) if found.zero is None else _evaluate(found.zero).astype(I16)
    scales = np.ones((), F32) if found.scale is None else _evaluate(found.scale).astype(F32)
    return QuantizedWeights(*(_viewed(array, views) for array in np.broadcast_arrays(codes, zeros, scales)))


def half_weights(weights: Value) -> Array | None:
    """Weights that are stored in 16-bit floats, whether or not the model widens them."""
    if (array := array_of(weights)) is not None:
        return array if array.dtype in HALVES else None
    source, views = _behind_views(weights)
    if source.dtype not in HALVES or weights.dtype not in (source.dtype, F32) or not _is_static(weights):
        return None
    return np.ascontiguousarray(_viewed(_evaluate(source), views))


def _behind_views(x: Value) -> tuple[Value, list[Op]]:
    """Skip views, and list them. A cast between floats to the type of x goes too: the product rounds as much."""
    views: list[Op] = []
    dtype = x.dtype
    while x.op and (isinstance(x.op, _VIEWS) or _is_float_cast(x, dtype)):
        if isinstance(x.op, _VIEWS):
            views.insert(0, x.op)
        x = x.operands[0]
    return x, views


def _is_float_cast(x: Value, dtype: DType) -> bool:
    return isinstance(x.op, Cast) and x.dtype == dtype and {dtype, x.operands[0].dtype} <= {*FLOATS}


def _viewed(array: Array, views: list[Op]) -> Array:
    for view in views:
        array = view.reference(array)
    return array


def _quantized(x: Value) -> Quantized | None:
    if x.op == Elementwise("mul") and x.dtype in FLOATS:
        readings = (replace(found, scale=b) for a, b in (x.operands, x.operands[::-1]) if (found := _centered(a)))
        return next((found for found in readings if found.codes.shape == x.shape), None)
    found = _centered(x)
    return found if found and found.codes.shape == x.shape else None


def _centered(x: Value) -> Quantized | None:
    x = _before_casts(x)
    if x.dtype in (U8, I8):
        return Quantized(x)
    if x.op != Elementwise("sub") or x.dtype not in (I32, *FLOATS):
        return None
    codes, zero = map(_before_casts, x.operands)
    return Quantized(codes, zero) if codes.dtype in (U8, I8) and _is_code(zero, codes.dtype) else None


def _before_casts(x: Value) -> Value:
    """Skip casts to types that hold every difference of two bytes, and so change nothing if x is one."""
    while isinstance(x.op, Cast) and x.dtype in (I32, *FLOATS):
        x = x.operands[0]
    return x


def _is_code(zero: Value, dtype: DType) -> bool:
    if zero.dtype == dtype or not _is_static(zero):
        return zero.dtype == dtype
    numbers, limits = _evaluate(zero).astype(np.float64), np.iinfo(dtype)
    return np.array_equal(numbers, np.clip(np.rint(numbers), limits.min, limits.max))


def _is_static(x: Value) -> bool:
    """Whether a few operators make it of constants alone."""
    level = {x}
    for _ in range(_LONGEST_DECODING):
        if any(not isinstance(value.op, _DECODING) or records.symbols_in((value.op, value.type)) for value in level):
            return False
        level = {operand for value in level for operand in value.operands}
    return not level


def _evaluate(x: Value, known: dict[Value, Array] | None = None) -> Array:
    known = {} if known is None else known
    if x not in known:
        assert x.op
        with np.errstate(all="ignore"):
            known[x] = np.asarray(x.op.reference(*(_evaluate(operand, known) for operand in x.operands)))
    return known[x]
