"""Tensors without their data, as a plugin's author describes them."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, overload

import numpy as np

from planish.errors import PluginError
from planish.ir import dims
from planish.ir.dims import Dim, Symbol
from planish.ir.types import DTYPES, I32, STRING, DType, TensorType
from planish.plugin.combinations import DTYPE_OF

Size: TypeAlias = "ShapeExpr | int"

_BY_NAME: dict[str, DType] = {dtype.name: dtype for dtype in DTYPES} | {str(k): v for k, v in DTYPE_OF.items()}
_serial = itertools.count()


def dtype_of(given: Any) -> DType:
    """From NumPy's types, PyTorch's, or the names in a combination."""
    try:
        dtype = _BY_NAME.get(str(given).removeprefix("torch.")) or np.dtype(given)
    except (TypeError, ValueError):
        dtype = STRING
    if given is None or dtype == STRING or dtype not in DTYPES:
        raise PluginError(f"{given!r} is not a type of tensors.", hint='Give one such as np.float32 or "FP16".')
    return dtype


def _is_size(item: object) -> bool:
    return isinstance(item, ShapeExpr | int | np.integer)


def _dim_of(size: Size) -> Dim:
    if not _is_size(size):
        raise PluginError(f"a size is an integer or a shape expression, not {size!r}.")
    return size._dim if isinstance(size, ShapeExpr) else int(size)


def _expression(dim: Dim) -> ShapeExpr:
    made = ShapeExpr(0)
    made._dim = dim
    return made


def _divisor(dim: Dim) -> Dim:
    if dim == 0:
        raise PluginError("a size is divided by 0.")
    return dim


def _arithmetic(function: Callable[[Dim, Dim], Dim], swapped: bool = False) -> Callable[[ShapeExpr, Size], ShapeExpr]:
    def method(self: ShapeExpr, other: Size) -> ShapeExpr:
        a, b = self._dim, _dim_of(other)
        return _expression(function(b, a) if swapped else function(a, b))

    return method


def _comparison(sign: str, condition: Callable[[Dim, Dim], Dim]) -> Callable[[ShapeExpr, Any], bool]:
    def method(self: ShapeExpr, other: Any) -> bool:
        if not _is_size(other):
            return NotImplemented  # type: ignore[no-any-return]
        low, high = dims.bounds(condition(self._dim, _dim_of(other)))
        if low < 0 <= high:
            raise PluginError(
                f"whether {self} {sign} {other} is known only when the engine runs.",
                hint="Ask is_constant first, or use this module's min and max.",
            )
        return low >= 0

    return method


def _floordiv(a: Dim, b: Dim) -> Dim:
    return dims.floordiv(a, _divisor(b))


def _mod(a: Dim, b: Dim) -> Dim:
    return a - _floordiv(a, b) * b


class ShapeExpr:
    """One size, which may be known only when the engine runs. It takes + - * // % and ** with integers and its like."""

    __array_ufunc__ = None

    def __init__(self, value: Size) -> None:
        self._dim: Dim = _dim_of(value)

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, swapped=True)
    __floordiv__, __rfloordiv__ = _arithmetic(_floordiv), _arithmetic(_floordiv, swapped=True)
    __mod__, __rmod__ = _arithmetic(_mod), _arithmetic(_mod, swapped=True)
    __ge__, __gt__ = _comparison(">=", lambda a, b: a - b), _comparison(">", lambda a, b: a - b - 1)
    __le__, __lt__ = _comparison("<=", lambda a, b: b - a), _comparison("<", lambda a, b: b - a - 1)
    __eq__ = _comparison("==", dims.equal)

    def __hash__(self) -> int:
        return hash(self._dim)

    def __neg__(self) -> ShapeExpr:
        return _expression(-self._dim)

    def __pow__(self, exponent: int) -> ShapeExpr:
        if not _is_size(exponent) or int(exponent) < 0:
            raise PluginError(f"a size's exponent is a whole number from 0 on, not {exponent!r}.")
        return _expression(dims.product([self._dim] * int(exponent)))

    def __truediv__(self, other: object) -> ShapeExpr:
        raise PluginError("sizes are whole numbers, so they do not take /.", hint="Use // or cdiv.")

    __rtruediv__ = __truediv__

    def __bool__(self) -> bool:
        return self != 0

    @property
    def is_constant(self) -> bool:
        return isinstance(self._dim, int)

    def constant_value(self) -> int:
        if not isinstance(self._dim, int):
            raise PluginError(f"the size {self} is known only when the engine runs.", hint="Ask is_constant first.")
        return self._dim

    __index__ = constant_value

    def __repr__(self) -> str:
        return str(self._dim)


def cdiv(first: Size, second: Size) -> ShapeExpr:
    """Division that rounds up."""
    a, b = _dim_of(first), _divisor(_dim_of(second))
    return _expression(dims.ceildiv(a, b) if dims.provably(b) else -dims.floordiv(-a, b))


def minimum(first: Size, second: Size) -> ShapeExpr:
    """The lesser of two sizes."""
    return _expression(dims.minimum(_dim_of(first), _dim_of(second)))


def maximum(first: Size, second: Size) -> ShapeExpr:
    """The greater of two sizes."""
    return _expression(dims.maximum(_dim_of(first), _dim_of(second)))


def _refuse_edit() -> PluginError:
    return PluginError("this TensorDesc cannot be changed.", hint="Its like() is a copy that can.")


class ShapeExprs(Sequence[ShapeExpr]):
    """A shape. It is made from sizes, or from the number of its axes, which are then 1 until they are set."""

    def __init__(self, sizes: int | Iterable[Size]) -> None:
        if not isinstance(sizes, int | Iterable):
            raise PluginError(f"a shape is a tuple of sizes, not {sizes!r}.")
        self._sizes = list(map(ShapeExpr, [1] * sizes if isinstance(sizes, int) else sizes))
        self._editable = True

    @overload
    def __getitem__(self, axis: int) -> ShapeExpr: ...
    @overload
    def __getitem__(self, axis: slice) -> tuple[ShapeExpr, ...]: ...
    def __getitem__(self, axis: int | slice) -> ShapeExpr | tuple[ShapeExpr, ...]:
        return tuple(self._sizes)[axis]

    def __setitem__(self, axis: int | slice, size: Any) -> None:
        if not self._editable:
            raise _refuse_edit()
        if isinstance(axis, slice):
            self._sizes[axis] = map(ShapeExpr, size)
        else:
            self._sizes[axis] = ShapeExpr(size)

    def __len__(self) -> int:
        return len(self._sizes)

    def __eq__(self, other: object) -> bool:
        return tuple(self) == tuple(other) if isinstance(other, Sequence) else NotImplemented

    def numel(self) -> ShapeExpr:
        return _expression(dims.product(map(_dim_of, self)))

    def __repr__(self) -> str:
        return str(self._sizes)


class TensorDesc:
    """A tensor's shape and element type, which is a NumPy dtype."""

    __slots__ = ("_alias", "_dtype", "_shape_expr")

    def __init__(self, shape_expr: Iterable[Size], dtype: Any) -> None:
        self._shape_expr, self._dtype = _shape(shape_expr), dtype_of(dtype)
        self._alias: TensorDesc | None = None

    @property
    def shape_expr(self) -> ShapeExprs:
        return self._shape_expr

    @shape_expr.setter
    def shape_expr(self, sizes: Iterable[Size]) -> None:
        if not self._shape_expr._editable:
            raise _refuse_edit()
        self._shape_expr = _shape(sizes)

    @property
    def dtype(self) -> DType:
        return self._dtype

    @dtype.setter
    def dtype(self, dtype: Any) -> None:
        if not self._shape_expr._editable:
            raise _refuse_edit()
        self._dtype = dtype_of(dtype)

    @property
    def ndim(self) -> int:
        return len(self._shape_expr)

    @property
    def shape(self) -> tuple[int, ...]:
        """With -1 for a size that varies."""
        return tuple(int(size) if size.is_constant else -1 for size in self._shape_expr)

    def like(self) -> TensorDesc:
        """A copy that can be edited."""
        return TensorDesc(self._shape_expr, self._dtype)

    def aliased(self) -> TensorDesc:
        """An output that starts as this input, and shares its memory while the plugin runs."""
        output = described(type_of(self))
        output._alias = self
        return output

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {type_of(self)}>"


def _shape(sizes: Iterable[Size]) -> ShapeExprs:
    if not isinstance(sizes, Iterable):
        raise PluginError(f"a shape is a tuple of sizes, not {sizes!r}.")
    return ShapeExprs(sizes)


class SizeTensorDesc(TensorDesc):
    """An int32 scalar among the outputs, in which the plugin says how long an axis has turned out to be."""

    def __init__(self, opt: Size, upper_bound: Size) -> None:
        super().__init__((), I32)
        self.opt, self.upper_bound = ShapeExpr(opt), ShapeExpr(upper_bound)
        most = dims.bounds(self.upper_bound._dim)[1]
        if most < 0:
            raise PluginError(f"a size tensor's upper bound cannot be {upper_bound}.")
        # One more than the bound, so that a size beyond it is still wrong after it has been clamped.
        self._symbol = Symbol(f"size#{(serial := next(_serial))}", 0, int(min(most + 1, dims.SIZE_LIMIT)), serial)

    def expr(self) -> ShapeExpr:
        """The size, for the shapes of the other outputs."""
        return _expression(self._symbol.dim)


def size_tensor(opt: Size, upper_bound: Size) -> SizeTensorDesc:
    """A size that depends on data: usually about `opt`, and never more than `upper_bound`."""
    return SizeTensorDesc(opt, upper_bound)


def from_shape_expr(shape_expr: Iterable[Size], dtype: Any) -> TensorDesc:
    """An output of these sizes and this type."""
    return TensorDesc(shape_expr, dtype)


def described(type: TensorType) -> TensorDesc:
    """It cannot be edited."""
    desc = TensorDesc(map(_expression, type.shape), type.dtype)
    desc.shape_expr._editable = False
    return desc


def type_of(desc: TensorDesc) -> TensorType:
    return TensorType(desc.dtype, tuple(map(_dim_of, desc.shape_expr)))
