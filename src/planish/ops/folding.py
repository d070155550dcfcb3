"""What is worked out the moment a node is made: constants, shape computations, and operators that change nothing."""

from collections.abc import Callable
from typing import Any

import numpy as np

from planish.errors import InputError, ModelError
from planish.ir import dims, records
from planish.ir.dims import Dim
from planish.ir.graph import Node, Op, Value
from planish.ir.payload import Payload
from planish.ir.size_hints import GUESSED_SIZE
from planish.ir.types import BOOL, F16, F32, I32, I64, INTEGERS, STRING, Array, DType
from planish.ops.elementwise import Bitcast, Cast, Elementwise
from planish.ops.host import Strings
from planish.ops.indexing import Gather
from planish.ops.reductions import Reduce
from planish.ops.sources import Constant, ShapeTensor
from planish.ops.views import Broadcast, Concat, Reshape, Slice, Transpose, fixed

# A tensor of up to this many elements may be a shape, and may be made by folding however small its operands are.
SMALL = 64
# A formula can double in length with each operator. Beyond this many characters, a kernel computes it instead.
_LONGEST_FORMULA = 2000


class Opaque(Op):
    """An operator that is never worked out while building, even if all its operands are constants."""


def constant(data: Any, dtype: DType | None = None) -> Value:
    array = np.asarray(data, dtype)
    return Strings(tuple(array.flat), array.shape)() if array.dtype == STRING else Constant(Payload(array))()


def sizes(elements: Any, dtype: DType = I64) -> Value:
    """A tensor of a dimension or of nested lists of them."""
    array = np.array(elements, object)
    flat = tuple(item if isinstance(item, dims.Polynomial) else int(item) for item in array.flat)
    op = ShapeTensor(flat, array.shape, dtype)
    return op() if dims.symbols(*flat) else constant(op.reference())


def array_of(value: Value) -> Array | None:
    """The contents of a constant."""
    return value.op.payload.array if isinstance(value.op, Constant) else None


def elements_of(value: Value) -> Array | None:
    """The contents of a small integer or boolean tensor as an object array of Dims, if they are known as such."""
    if isinstance(value.op, ShapeTensor):
        return np.array(value.op.elements, object).reshape(value.op.shape)
    array = array_of(value)
    if array is None or array.size > SMALL or array.dtype not in (BOOL, *INTEGERS):
        return None
    return np.array([int(item) for item in array.flat], object).reshape(array.shape)


def fold(node: Node) -> Value | None:
    if len(node.outputs) != 1 or not node.inputs or node.op.has_effect or node.op.binds or node.regions:
        return None
    if isinstance(node.op, Opaque):
        return None
    for attempt in (_unchanged, _fold_constants, _fold_sizes):
        try:
            if (result := attempt(node)) is not None:
                return result
        except InputError as error:
            raise ModelError(error.message) from None
    return None


def _unchanged(node: Node) -> Value | None:
    x = node.inputs[0]
    match node.op:
        case Transpose(order) if list(order) == sorted(order):
            return x
        case Reshape() | Broadcast() | Cast() | Slice(start=0, step=1) | Reduce() if node.output.type == x.type:
            return x
        case Concat() if len(node.inputs) == 1:
            return x
    return None


def _fold_constants(node: Node) -> Value | None:
    arrays = [array for value in node.inputs if (array := array_of(value)) is not None]
    size = node.output.type.size
    if len(arrays) < len(node.inputs) or not isinstance(size, int) or node.op.symbols_read:
        return None
    if node.output.dtype == STRING:  # a constant is bytes
        return None
    # Never enlarge: a broadcast or widened weight is cheaper to compute in its reader than to store.
    if size > SMALL and size * node.output.dtype.itemsize > sum(array.nbytes for array in arrays):
        return None
    with np.errstate(all="ignore"):
        result = np.asarray(node.op.reference(*arrays))
        return None if result.dtype == F16 and _leaves_the_range(node.op, arrays, result) else constant(result)


def _leaves_the_range(op: Op, arrays: list[Array], result: Array) -> bool:
    """Whether rounding to float16 has overflowed, or lost all of a tensor. It may yet be worked out in float32."""
    if isinstance(op, Bitcast) or np.finfo(F16).tiny <= np.abs(result).max(initial=0) < np.inf:
        return False
    wide = [array.astype(F32) if array.dtype == F16 else array for array in arrays]
    exact = wide[0] if isinstance(op, Cast) else op.reference(*wide)
    return not np.allclose(result, exact, rtol=1e-3, atol=0, equal_nan=True)


def _truncating_divide(a: Dim, b: Dim) -> Dim:
    """Divide, rounding toward zero. A divisor of 0 gives any harmless number, so that n * k / n is plainly k."""

    def sign(dim: Dim) -> Dim:
        return dims.select(dim, 1, -1)

    return sign(a) * sign(b) * dims.floordiv(dims.maximum(a, -a), dims.maximum(b, -b))


_ON_DIMS: dict[str, Callable[..., Dim]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": _truncating_divide,
    "rem": lambda a, b: a - _truncating_divide(a, b) * b,
    "neg": lambda a: -a,
    "abs": lambda a: dims.maximum(a, -a),
    "min": dims.minimum,
    "max": dims.maximum,
    "eq": lambda a, b: dims.indicator(dims.equal(a, b)),
    "lt": lambda a, b: dims.indicator(b - a - 1),
    "le": lambda a, b: dims.indicator(b - a),
    "where": lambda flag, a, b: b + flag * (a - b),
}
_ON_FLAGS: dict[str, Callable[..., Dim]] = {
    **_ON_DIMS,
    "and": dims.minimum,
    "or": dims.maximum,
    "not": lambda a: 1 - a,
}


def _fold_sizes(node: Node) -> Value | None:
    """Evaluate a shape computation on dimensions, so that it leaves nothing to run."""
    op, result = node.op, node.output
    operands = [known for value in node.inputs if (known := elements_of(value)) is not None]
    if len(operands) < len(node.inputs) or result.dtype not in (BOOL, I32, I64) or records.symbols_in(op):
        return None
    if dims.symbols(*result.shape) or np.prod(fixed(result.shape)) > SMALL:
        return None
    functions = _ON_FLAGS if result.dtype == BOOL else _ON_DIMS
    elements: Any
    match op:
        case Reshape() | Transpose() | Broadcast() | Slice() | Concat():
            elements = op.reference(*operands)
        case Gather() if all(array_of(index) is not None for index in node.inputs[1:]):
            elements = op.reference(operands[0], *(index.astype(I64) for index in operands[1:]))
        case Elementwise(function) if function in functions:
            elements = np.frompyfunc(functions[function], len(operands), 1)(*operands)
        case Reduce(combiner, axes) if operands[0].size:
            elements = operands[0]
            for axis in axes:
                elements = np.frompyfunc(functions[combiner], 2, 1).reduce(elements, axis, keepdims=True)
        case Cast() if result.dtype == BOOL:
            elements = np.frompyfunc(lambda a: 1 - _ON_DIMS["eq"](a, 0), 1, 1)(operands[0])
        case Cast():
            elements = operands[0]
        case _:
            return None
    tame = all(_is_tame(element, result.dtype) for element in np.array(elements, object).flat)
    return sizes(elements, result.dtype) if tame else None


def _is_tame(dim: Dim, dtype: DType) -> bool:
    """Whether a formula may stand for an integer that wraps. One that overflows at an ordinary size is a hash."""
    limits = np.iinfo(I64 if dtype == BOOL else dtype)
    fits = all(limits.min <= factor * _reach(monomial) <= limits.max for monomial, factor in dims.terms(dim))
    return fits and dims.complexity(dim) <= _LONGEST_FORMULA


def _reach(monomial: dims.Monomial) -> int:
    """How large a term ordinarily gets. A flag stays small, and may choose the greatest integer as a slice's end."""
    low, high = dims.bounds(dims.Polynomial(((monomial, 1),)) if monomial else 1)
    return int(min(max(-low, high, 1), GUESSED_SIZE))
