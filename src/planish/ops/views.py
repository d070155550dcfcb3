"""Operators that move elements without looking at them."""

from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import Any

import numpy as np

from planish.ir import dims
from planish.ir.axes import AxisMap
from planish.ir.dims import Dim, Shape
from planish.ir.graph import Node, Op
from planish.ir.types import Array, TensorType
from planish.ops.checks import expect, expect_axes, expect_dtype, require, require_broadcastable, require_equal


def fixed(shape: Shape) -> tuple[int, ...]:
    return tuple(dims.evaluate(size, {}) for size in shape)


def _require_sizes(shape: Shape, x: TensorType) -> None:
    for size in shape:
        if size not in x.shape:
            require(size, "the shape {} has a negative size", shape)


class View(Op):
    """An operator whose result is its operand under other strides, where the memory's order allows."""

    arithmetic = "copies"


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape

    def axis_map(self, node: Node) -> AxisMap:
        """Link the axes that are neither split nor merged: they keep their size, and that of all before them."""
        old, new = (list(zip(shape, accumulate(shape, mul, initial=1))) for shape in (node.inputs[0].shape, self.shape))
        links = tuple(new.index(axis) if axis in new and old.count(axis) == 1 else None for axis in old)
        return AxisMap([links], [axis for axis in range(len(new)) if axis not in links])

    def infer(self, x: TensorType) -> TensorType:
        _require_sizes(self.shape, x)
        require_equal(x.size, dims.product(self.shape), "cannot reshape {} into {}", x.shape, self.shape)
        return x.with_shape(*self.shape)

    def reference(self, x: Array) -> Array:
        return x.reshape(fixed(self.shape))


@dataclass(frozen=True)
class Transpose(View):
    """Reorder the axes: axis i of the result is axis order[i] of the operand."""

    order: tuple[int, ...]

    def axis_map(self, node: Node) -> AxisMap:
        return AxisMap([tuple(map(self.order.index, range(len(self.order))))])

    def infer(self, x: TensorType) -> TensorType:
        expect(sorted(self.order) == list(range(x.rank)), f"{self.order} is not an order of the axes of {x}")
        return x.with_shape(*(x.shape[axis] for axis in self.order))

    def reference(self, x: Array) -> Array:
        return x.transpose(self.order)


@dataclass(frozen=True)
class Broadcast(View):
    shape: Shape

    def axis_map(self, node: Node) -> AxisMap:
        return AxisMap.aligned(node)

    def infer(self, x: TensorType) -> TensorType:
        _require_sizes(self.shape, x)
        require_broadcastable(x.shape, self.shape)
        return x.with_shape(*self.shape)

    def reference(self, x: Array) -> Array:
        return np.broadcast_to(x, fixed(self.shape))


@dataclass(frozen=True)
class Slice(View):
    """`size` elements of one axis, at start, start + step, and so on. Nothing is clamped or counted from the end."""

    axis: int
    start: Dim
    size: Dim
    step: Dim = 1

    def axis_map(self, node: Node) -> AxisMap:
        return AxisMap.aligned(node, mixed=[self.axis])

    def infer(self, x: TensorType) -> TensorType:
        expect_axes(x, self.axis)
        length, last = x.shape[self.axis], self.start + (self.size - 1) * self.step
        message, details = "{} elements from {} in steps of {} do not lie in an axis of {}", (self.size, self.start)
        require(self.size, message, *details, self.step, length)
        for margin in (self.start, last, length - 1 - self.start, length - 1 - last):
            require(dims.either(margin, -self.size), message, *details, self.step, length)
        return x.with_shape(*dims.shape_with(x.shape, self.axis, self.size))

    def reference(self, x: Array) -> Any:
        start, size, step = fixed((self.start, self.size, self.step))
        if size == 0 or step == 0:
            return np.take(x, np.full(size, start), self.axis)
        return x[(*[slice(None)] * self.axis, slice(start, None, step))][(*[slice(None)] * self.axis, slice(size))]


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    arithmetic = "copies"

    def axis_map(self, node: Node) -> AxisMap:
        return AxisMap.aligned(node, mixed=[self.axis])

    def infer(self, *pieces: TensorType) -> TensorType:
        expect(bool(pieces), "there is nothing to concatenate")
        first = pieces[0]
        expect_dtype((first.dtype,), *pieces)
        expect_axes(first, self.axis)
        shape = list(first.shape)
        for piece in pieces[1:]:
            expect(piece.rank == first.rank, f"cannot concatenate {first} and {piece}")
            for axis, size in enumerate(piece.shape):
                if axis == self.axis:
                    shape[axis] += size
                else:
                    message = "cannot concatenate {} and {} along axis {}"
                    shape[axis] = require_equal(shape[axis], size, message, first.shape, piece.shape, self.axis)
        return first.with_shape(*shape)

    def reference(self, *pieces: Array) -> Array:
        return np.concatenate(pieces, self.axis)
