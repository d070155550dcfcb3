"""Operators that look along axes."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from planish.ir import dims
from planish.ir.axes import AxisMap
from planish.ir.dims import Dim
from planish.ir.graph import Arithmetic, Node, Op
from planish.ir.types import BOOL, F64, FLOATS, I64, ORDERED, Array, DType, TensorType
from planish.ops.checks import expect, expect_axes, expect_dtype, require
from planish.ops.elementwise import FUNCTIONS, arithmetic_of, widened

Combiner: TypeAlias = Literal["add", "mul", "min", "max"]


def identity(combiner: Combiner, dtype: DType) -> float:
    """What combining no elements gives."""
    if combiner in ("add", "mul"):
        return int(combiner == "mul")
    if dtype in FLOATS:
        return np.inf if combiner == "min" else -np.inf
    if dtype == BOOL:
        return combiner == "min"
    return np.iinfo(dtype).max if combiner == "min" else np.iinfo(dtype).min


@dataclass(frozen=True)
class Reduce(Op):
    """Combine all elements along some axes, which stay with a size of 1."""

    combiner: Combiner
    axes: tuple[int, ...]

    @property
    def arithmetic(self) -> Arithmetic:
        return arithmetic_of(self.combiner)

    def axis_map(self, node: Node) -> AxisMap:
        return AxisMap.aligned(node, mixed=self.axes)

    def infer(self, x: TensorType) -> TensorType:
        expect_dtype(FUNCTIONS[self.combiner].dtypes, x)
        expect_axes(x, *self.axes)
        return x.with_shape(*(1 if axis in self.axes else size for axis, size in enumerate(x.shape)))

    def reference(self, x: Array) -> Array:
        ufunc: Any = FUNCTIONS[self.combiner].meaning
        result = ufunc.reduce(widened(x), self.axes, keepdims=True, initial=identity(self.combiner, x.dtype))
        return np.asarray(result).astype(x.dtype)


@dataclass(frozen=True)
class Scan(Op):
    """Each element combined with all before it along an axis."""

    combiner: Combiner
    axis: int

    @property
    def arithmetic(self) -> Arithmetic:
        return arithmetic_of(self.combiner)

    def axis_map(self, node: Node) -> AxisMap:
        return AxisMap.aligned(node, mixed=[self.axis])

    def infer(self, x: TensorType) -> TensorType:
        expect_dtype(FUNCTIONS[self.combiner].dtypes, x)
        expect_axes(x, self.axis)
        return x

    def reference(self, x: Array) -> Array:
        ufunc: Any = FUNCTIONS[self.combiner].meaning
        return np.asarray(ufunc.accumulate(widened(x), self.axis)).astype(x.dtype)


@dataclass(frozen=True)
class ArgSort(Op):
    """The positions that put an axis in order. Equal elements keep their order, and NaN is the greatest."""

    axis: int
    descending: bool = False
    count: Dim | None = None  # of the first positions, if only these are wanted. The axis must be no shorter.

    arithmetic = "exact"

    def axis_map(self, node: Node) -> AxisMap:
        return AxisMap.aligned(node, mixed=[self.axis])

    def infer(self, x: TensorType) -> TensorType:
        expect_dtype(ORDERED, x)
        expect_axes(x, self.axis)
        if self.count is None:
            return TensorType(I64, x.shape)
        require(
            x.shape[self.axis] - self.count, "cannot take the top {} of {} elements", self.count, x.shape[self.axis]
        )
        return TensorType(I64, dims.shape_with(x.shape, self.axis, self.count))

    def reference(self, x: Array) -> Array:
        if self.descending:
            backwards = np.argsort(np.flip(widened(x), self.axis), self.axis, kind="stable")
            order = x.shape[self.axis] - 1 - np.flip(backwards, self.axis)
        else:
            order = np.argsort(widened(x), self.axis, kind="stable")
        return np.asarray(order[(*[slice(None)] * self.axis, slice(self.count))])


@dataclass(frozen=True)
class Softmax(Op):
    axis: int

    arithmetic = "rounds"

    def axis_map(self, node: Node) -> AxisMap:
        return AxisMap.aligned(node, mixed=[self.axis])

    def infer(self, x: TensorType) -> TensorType:
        expect_dtype(FLOATS, x)
        expect_axes(x, self.axis)
        return x

    def reference(self, x: Array) -> Array:
        return softmax(widened(x), self.axis).astype(x.dtype)


def softmax(x: Array, axis: int) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return np.asarray(powers / powers.sum(axis, keepdims=True))


class Rescue(NamedTuple):
    """How to rescale a line: by `shrink` if its mean square overflows, and by `grow` if that is below `least`."""

    shrink: float
    grow: float
    least: float
    epsilon: float  # for such a line


@dataclass(frozen=True)
class Normalize(Op):
    """Scale to unit root mean square over the axes from `axis` on, after removing the mean if `centres`.

    This is layer, instance, group and RMS norm. Their gain and bias are ordinary arithmetic, and fuse as such.
    """

    axis: int
    epsilon: float
    centres: bool = True

    arithmetic = "rounds"

    def axis_map(self, node: Node) -> AxisMap:
        return AxisMap.aligned(node, mixed=range(self.axis, node.output.rank))

    def infer(self, x: TensorType) -> TensorType:
        expect_dtype(FLOATS, x)
        expect(0 <= self.axis < x.rank, f"{x} has no axis {self.axis}")
        return x

    def rescue(self, dtype: DType) -> "Rescue":
        """How a kernel that works in this type keeps the squares within its range."""
        limits = np.finfo(dtype)
        shrink, grow = 2.0 ** -(limits.maxexp * 5 // 8), 2.0 ** (limits.maxexp * 7 // 10)
        if self.epsilon == 0:
            return Rescue(shrink, grow, float(limits.tiny / limits.eps), 0)
        # Squares that underflow are nothing beside an epsilon. Shrunk, it only keeps a flat line from being 0 / 0.
        return Rescue(shrink, 1, 0, float(limits.tiny))

    def reference(self, x: Array) -> Array:
        axes = tuple(range(self.axis, x.ndim))

        def mean(y: Array) -> Any:
            return y.sum(axes, keepdims=True) / np.prod(x.shape[self.axis :])

        # A power of two brings each line near 1, so that even the squares of doubles stay in range.
        exponent = np.frexp(np.abs(widened(x)).max(axes, keepdims=True, initial=0))[1]
        exponent = np.maximum(exponent, 0) if self.epsilon else exponent
        wide, least = np.ldexp(widened(x), -exponent), min(self.epsilon, np.finfo(F64).tiny)
        for _ in range(2 * self.centres):  # the second time takes away what rounding has left
            wide = wide - mean(wide)
        epsilon = np.maximum(np.ldexp(np.float64(self.epsilon), -2 * exponent), least)
        return np.asarray(wide / np.sqrt(mean(wide**2) + epsilon)).astype(x.dtype)
