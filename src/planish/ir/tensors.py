"""Tensors as expressions of their index: the one form through which everything fuses.

Each leaf of an expression has a stride per axis. Transposing, slicing, broadcasting and most reshaping only change
those strides, so they apply to a whole expression as cheaply as to a single buffer.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from planish.ir import dims, records
from planish.ir.caching import cached_property
from planish.ir.dims import Dim, Shape
from planish.ir.graph import Op
from planish.ir.size_hints import likely_size
from planish.ir.types import I64, DType, TensorType


@records.stored
class Buffer:
    """Memory for elements of one type. Until lowering gives it a slot, it has a negative number to itself."""

    dtype: DType
    slot: int = field(default_factory=itertools.count(-1, -1).__next__)


@records.stored
class IndexFault:
    """What to tell the user about an index that is out of range."""

    size: Dim
    sources: tuple[str, ...]
    inputs: tuple[str, ...]  # the engine's inputs that the index was computed from
    wraps: bool = True  # whether a negative index counts from the end, or is out of range


@dataclass(frozen=True)
class Lookup:
    """Adds index * stride to a position. Without a fault the index is clamped; with one it is checked."""

    index: Expr
    size: Dim
    stride: Dim
    fault: IndexFault | None


@records.stored
class Position:
    """The offset plus each axis's index times its stride, plus the lookups."""

    strides: Shape
    offset: Dim = 0
    lookups: tuple[Lookup, ...] = ()

    dtype = I64


@records.stored
class Load:
    buffer: Buffer
    position: Position

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype


@dataclass(frozen=True)
class Literal:
    dtype: DType
    bits: bytes  # not a number, since -0.0 == 0.0 and NaN != NaN


@dataclass(frozen=True)
class Apply:
    op: Op  # one that works element by element
    dtype: DType
    operands: tuple[Expr, ...]


@dataclass(frozen=True)
class Accumulator:
    """In a kernel's epilogue: the element that the kernel itself has just computed."""

    dtype: DType


@dataclass(frozen=True)
class Store:
    target: Load
    value: Expr

    @property
    def dtype(self) -> DType:
        return self.target.dtype


Expr: TypeAlias = Position | Load | Literal | Apply | Accumulator | Store


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Strides without gaps, where `order` lists the axes from the outermost in memory to the innermost."""
    strides: list[Dim] = [0] * len(shape)
    stride: Dim = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], stride = stride, stride * shape[axis]
    return tuple(strides)


def memory_order(axes: Sequence[int], strides: Shape) -> list[int]:
    """The axes from the widest stride to the narrowest, as they probably are at run time."""
    reach = [abs(likely_size(stride)) or float("inf") for stride in strides]
    return sorted(axes, key=lambda axis: -reach[axis])


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@records.stored
class Tensor:
    shape: Shape
    expr: Expr

    @staticmethod
    def dense(buffer: Buffer, shape: Shape, order: Sequence[int] | None = None) -> Tensor:
        return Tensor(shape, Load(buffer, Position(dense_strides(shape, order))))

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_view(self) -> bool:
        return isinstance(self.expr, Load) and not self.expr.position.lookups

    @property
    def load(self) -> Load:
        """The memory that a view reads, or that a store writes."""
        load = self.expr.target if isinstance(self.expr, Store) else self.expr
        assert isinstance(load, Load)
        return load

    @property
    def strides(self) -> Shape:
        return self.load.position.strides

    @cached_property
    def positions(self) -> list[Position]:
        return list(records.find(self.expr, Position))

    def dense_order(self) -> list[int] | None:
        """The axes from outermost to innermost, if the memory has no gaps and no element is met twice."""
        remaining = [axis for axis, size in enumerate(self.shape) if size != 1]
        order: list[int] = []
        stride: Dim = 1
        while remaining:
            axis = next((axis for axis in remaining if self.strides[axis] == stride), None)
            if axis is None:
                return None
            remaining.remove(axis)
            order.append(axis)
            stride = stride * self.shape[axis]
        return [axis for axis, size in enumerate(self.shape) if size == 1] + order[::-1]

    def transpose(self, order: Sequence[int]) -> Tensor:
        """Reorder the axes. Axes that are left out stay at index 0."""
        return self._restrided(tuple(self.shape[axis] for axis in order), lambda old: [old[axis] for axis in order])

    def broadcast(self, shape: Shape) -> Tensor:
        if shape == self.shape:
            return self
        new_axes = len(shape) - self.rank
        # min(size - 1, 1) is 0 for a size that turns out to be 1 at run time, and else 1.
        factors = [
            0 if size == 1 else 1 if dims.never_broadcasts(size, wanted) else dims.minimum(size - 1, 1)
            for size, wanted in zip(self.shape, shape[new_axes:])
        ]
        return self._restrided(shape, lambda old: [*[0] * new_axes, *(a * b for a, b in zip(old, factors))])

    def slice(self, axis: int, start: Dim, size: Dim, step: Dim = 1) -> Tensor:
        def move(old: Position) -> Position:
            strides = dims.shape_with(old.strides, axis, old.strides[axis] * step)
            return Position(strides, old.offset + start * old.strides[axis], old.lookups)

        return Tensor(dims.shape_with(self.shape, axis, size), records.replace(self.expr, Position, move))

    def reshape(self, shape: Shape) -> Tensor | None:
        """Give the same elements another shape, or None where strides cannot express it."""
        new = {p.strides: _reshaped_strides(self.shape, p.strides, shape) for p in self.positions}
        return None if None in new.values() else self._restrided(shape, lambda old: new[old] or ())

    def split(self, axis: int, parts: int) -> Tensor:
        """One axis as two: the part, and the place within it."""
        size = self.shape[axis] // parts
        shape = dims.shape_with(self.shape, axis, parts, size)
        return self._restrided(shape, lambda old: [*old[:axis], old[axis] * size, *old[axis:]])

    def gather(self, axis: int, indices: Sequence[Tensor], shape: Shape, faults: Sequence[IndexFault | None]) -> Tensor:
        """Index the axes from `axis` on, giving `shape`."""
        end = axis + len(indices)
        trailing = self.rank - end
        spread = [
            index._restrided((*index.shape, *[1] * trailing), lambda old: [*old, *[0] * trailing]).broadcast(shape).expr
            for index in indices
        ]

        def move(old: Position) -> Position:
            strides = (*old.strides[:axis], *[0] * (len(shape) - axis - trailing), *old.strides[end:])
            lookups = map(Lookup, spread, self.shape[axis:], old.strides[axis:], faults)
            return Position(strides, old.offset, (*old.lookups, *(x for x in lookups if x.stride != 0 or x.fault)))

        return Tensor(shape, records.replace(self.expr, Position, move))

    def _restrided(self, shape: Shape, change: Callable[[Shape], Sequence[Dim]]) -> Tensor:
        expr = records.replace(self.expr, Position, lambda old: replace(old, strides=tuple(change(old.strides))))
        return Tensor(shape, expr)


def coalesce(tensors: Sequence[Tensor], *groups: Sequence[int]) -> tuple[list[Tensor], list[int]]:
    """Put the axes of equally shaped tensors in the given order, merging neighbours in a group where all leaves allow.

    Also gives the number of axes that each group is left with, which is at least one.
    """
    old_shape, strides = tensors[0].shape, {p.strides for tensor in tensors for p in tensor.positions}
    merged: list[list[int]] = []
    counts = []
    for group in groups:
        runs: list[list[int]] = []
        for axis in (axis for axis in group if old_shape[axis] != 1):
            if runs and all(s[runs[-1][-1]] == s[axis] * old_shape[axis] for s in strides):
                runs[-1].append(axis)
            else:
                runs.append([axis])
        merged += runs or [[]]
        counts.append(len(runs) or 1)
    shape = tuple(dims.product(old_shape[axis] for axis in run) for run in merged)
    return [x._restrided(shape, lambda old: [old[run[-1]] if run else 0 for run in merged]) for x in tensors], counts


def _reshaped_strides(old_shape: Shape, old_strides: Shape, shape: Shape) -> Shape | None:
    runs: list[tuple[Dim, Dim]] = []  # size and stride of each evenly spaced run, innermost first
    for size, stride in zip(reversed(old_shape), reversed(old_strides)):
        if size == 1:
            continue
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        else:
            runs.append((size, stride))
    runs = runs or [(1, 1)]
    strides: list[Dim] = []
    covered: Dim = 1
    for size in reversed(shape):
        strides.append(runs[0][1] * covered)
        covered = covered * size
        # The outermost run needs no proof of its size: the element counts are checked to be equal.
        if len(runs) > 1 and covered == runs[0][0]:
            runs, covered = runs[1:], 1
    return tuple(reversed(strides)) if len(runs) == 1 else None
