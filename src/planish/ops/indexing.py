"""Reading and writing at positions that tensors give."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from planish.errors import InputError
from planish.ir import dims
from planish.ir.axes import AxisMap, ending_at
from planish.ir.dims import Shape
from planish.ir.graph import Arithmetic, Node, Op
from planish.ir.types import I32, I64, Array, TensorType
from planish.ops.checks import broadcast_shapes, expect, expect_axes, expect_dtype, require, require_broadcastable
from planish.ops.elementwise import FUNCTIONS, arithmetic_of


def indexed_shape(x: TensorType, axis: int, indices: tuple[TensorType, ...]) -> Shape:
    """The shape of x[:, ..., indices[0], indices[1], ...], where the first index stands at `axis`."""
    expect(bool(indices), "at least one index is needed")
    expect_axes(x, *range(axis, axis + len(indices)))
    for index in indices:
        expect_dtype((I32, I64), index)
    picked = broadcast_shapes(*(index.shape for index in indices))
    shape = (*x.shape[:axis], *picked, *x.shape[axis + len(indices) :])
    for size in x.shape[axis : axis + len(indices)]:
        # Kernels fall back on element 0 while they report a bad index, so there must be one.
        require(dims.either(size - 1, -dims.product(shape)), "cannot index an empty axis of {}", x.shape)
    return shape


def _key(x: Array, axis: int, indices: tuple[Array, ...], wraps: bool, clamps: bool = False) -> tuple[Any, ...]:
    key: list[Any] = [slice(None)] * axis
    for index, size in zip(indices, x.shape[axis:]):
        if not clamps and (outside := index[(index < (-size if wraps else 0)) | (index >= size)]).size:
            raise InputError(f"index {outside[0]} is outside an axis of size {size}")
        key.append(np.clip(index, 0, max(size - 1, 0)) if clamps else index)
    return (*key, ...)


@dataclass(frozen=True)
class Gather(Op):
    """NumPy's x[:, ..., i, j, ...]: the indices broadcast together, and stand for the axes from `axis` on.

    An index out of range is an error, or with `clamps` goes to the edge. A negative one is out of range too, unless
    the operator `wraps` and does not clamp: then it counts from the end.
    """

    axis: int
    clamps: bool = False
    wraps: bool = True

    arithmetic = "copies"

    def picked_axes(self, node: Node) -> range:
        """The axes of the result that come from the indices."""
        return range(self.axis, self.axis + max(index.rank for index in node.inputs[1:]))

    def axis_map(self, node: Node) -> AxisMap:
        indices, end = node.inputs[1:], self.picked_axes(node).stop
        table = (*range(self.axis), *[None] * len(indices), *range(end, node.output.rank))
        return AxisMap([table, *(ending_at(end, index.rank) for index in indices)])

    def infer(self, x: TensorType, *indices: TensorType) -> TensorType:
        return x.with_shape(*indexed_shape(x, self.axis, indices))

    def reference(self, x: Array, *indices: Array) -> Any:
        key = _key(x, self.axis, indices, self.wraps, self.clamps)
        if not x.size:  # the result is empty too, but NumPy wants an element to clamp to
            end = self.axis + len(indices)
            x = np.empty([size or int(self.axis <= axis < end) for axis, size in enumerate(x.shape)], x.dtype)
        return x[key]


@dataclass(frozen=True)
class Scatter(Op):
    """A copy of x after x[:, ..., i, j, ...] = updates, one element at a time in row-major order."""

    axis: int
    combine: Literal["add", "mul", "min", "max"] | None = None
    wraps: bool = True  # as in Gather

    @property
    def arithmetic(self) -> Arithmetic:
        return arithmetic_of(self.combine)

    def infer(self, x: TensorType, updates: TensorType, *indices: TensorType) -> TensorType:
        expect_dtype(FUNCTIONS[self.combine].dtypes if self.combine else (x.dtype,), x, updates)
        require_broadcastable(updates.shape, indexed_shape(x, self.axis, indices))
        return x

    def reference(self, x: Array, updates: Array, *indices: Array) -> Array:
        # NumPy follows the memory order of indices that have several axes, so they become one.
        places = np.arange(x.size).reshape(x.shape)[_key(x, self.axis, indices, self.wraps)]
        result, updates = x.flatten(), np.broadcast_to(updates, places.shape).ravel()
        if self.combine:
            ufunc: Any = FUNCTIONS[self.combine].meaning
            ufunc.at(result, places.ravel(), updates)
        else:
            result.put(places.ravel(), updates)
        return result.reshape(x.shape)
