"""Sequences of tensors. They exist only while a model is imported: what the graph holds of them is plain tensors.

Positions here count from the front and are in range.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from planish.errors import ModelError, UnsupportedError
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Value
from planish.ir.interface import MOST_AXES, ROW_HEAD, ROW_WIDTH, table_row
from planish.ir.types import I64, DType
from planish.ops.build import concat, dims_of, reshape, settled, sliced
from planish.ops.folding import constant, sizes
from planish.ops.regions import empty, for_each

# A cut into more pieces than this is not spelled out even if their number is known, as each would add code.
_MOST_LISTED = 64

# The sizes that pieces of one rank have, with None where they may differ.
Pattern: TypeAlias = tuple[Dim | None, ...]
# A pattern for each rank that a piece may have, in rising order; or None if it may have any.
Patterns: TypeAlias = tuple[Pattern, ...] | None


def merged(*groups: Patterns) -> Patterns:
    by_rank: dict[int, Pattern] = {}
    for group in groups:
        if group is None:
            return None
        for new in group:
            by_rank[len(new)] = tuple(a if a == b else None for a, b in zip(by_rank.get(len(new), new), new))
    return tuple(sorted(by_rank.values(), key=len))


@dataclass(frozen=True)
class Listed:
    """A sequence whose length is known when building."""

    dtype: DType
    pieces: tuple[Value, ...]

    @property
    def length(self) -> int:
        return len(self.pieces)

    @property
    def patterns(self) -> Patterns:
        return merged(tuple(piece.shape for piece in self.pieces))

    def flat(self) -> Flat:
        if not self.pieces:
            return Flat(empty(self.dtype), constant(np.zeros((0, ROW_WIDTH), I64)), ())
        rows = []
        start: Dim = 0
        for piece in self.pieces:
            if piece.rank > MOST_AXES:
                raise UnsupportedError(f"a tensor whose place or rank varies can have {MOST_AXES} axes at most")
            rows.append(sizes([table_row(start, piece.shape)]))
            start += piece.type.size
        elements = concat([reshape(piece, [piece.type.size]) for piece in self.pieces], 0)
        return Flat(elements, concat(rows, 0), self.patterns)


@dataclass(frozen=True)
class Cut:
    """Consecutive slices of one tensor, each of which is a view."""

    source: Value
    axis: int
    length: Dim
    parts: Dim | tuple[Value, Value]  # one size for all but a shorter last piece, or the vectors of starts and sizes
    keeps_axis: bool = True

    @property
    def dtype(self) -> DType:
        return self.source.dtype

    @property
    def listed_length(self) -> int | None:
        return self.length if isinstance(self.length, int) and self.length <= _MOST_LISTED else None

    @property
    def patterns(self) -> Patterns:
        shape, whole = self.source.shape, self.source.shape[self.axis]
        even = None if isinstance(self.parts, tuple) or whole % self.parts != 0 else self.parts
        return ((*shape[: self.axis], *([even] if self.keeps_axis else []), *shape[self.axis + 1 :]),)

    def at(self, position: Dim) -> Value:
        whole = self.source.shape[self.axis]
        if isinstance(self.parts, tuple):
            start, size = (dims_of(sliced(vector, 0, position, 1), low=0)[0] for vector in self.parts)
        else:
            start = position * self.parts
            size = self.parts if whole % self.parts == 0 else settled(dims.minimum(self.parts, whole - start))
        piece = sliced(self.source, self.axis, start, size)
        return piece if self.keeps_axis else reshape(piece, dims.shape_with(piece.shape, self.axis))

    def flat(self) -> Flat:
        def append(position: Dim, elements: Value, table: Value) -> list[Value]:
            longer = Flat(elements, table, ()).inserted(None, Listed(self.dtype, (self.at(position),)).flat())
            return [longer.elements, longer.table]

        start = Listed(self.dtype, ()).flat()
        elements, table = for_each(self.length, [start.elements, start.table], append)
        return Flat(elements, reshape(table, (self.length, ROW_WIDTH)), self.patterns)


@dataclass(frozen=True)
class Flat:
    """Any sequence, as `planish.ir.interface` lays it out. Elements are only appended, which loops do in place."""

    elements: Value
    table: Value
    patterns: Patterns

    @property
    def dtype(self) -> DType:
        return self.elements.dtype

    @property
    def length(self) -> Dim:
        return self.table.shape[0]

    def flat(self) -> Flat:
        return self

    def at(self, position: Dim) -> Value | Unranked:
        if self.patterns == ():
            raise ModelError("the sequence is empty")
        if self.patterns and len(self.patterns) == 1:
            return self.read(position, self.patterns[0])
        start, count, rank = self._row(position, ROW_HEAD)
        row = sliced(self.table, 0, position, 1) + _shift(-start)
        return Unranked(Flat(sliced(self.elements, 0, start, count), row, self.patterns), rank)

    def read(self, position: Dim, pattern: Pattern) -> Value:
        """Read a piece that is known to have this pattern."""
        start, _, _, *found = self._row(position, ROW_HEAD + len(pattern))
        shape = [size if given is None else given for size, given in zip(found, pattern)]
        return reshape(sliced(self.elements, 0, start, dims.product(shape)), shape)

    def inserted(self, position: Dim | None, more: Flat) -> Flat:
        """Insert pieces at a position, or for None at the end."""
        rows = more.table + _shift(self.elements.shape[0])
        parts = (
            [self.table, rows]
            if position is None or position == self.length
            else self._around(position, position, rows)
        )
        elements = concat([self.elements, more.elements], 0)
        return Flat(elements, concat(parts, 0), merged(self.patterns, more.patterns))

    def erased(self, position: Dim) -> Flat:
        return replace(self, table=concat(self._around(position, position + 1), 0))

    def _around(self, end: Dim, start: Dim, *rows: Value) -> Sequence[Value]:
        return sliced(self.table, 0, 0, end), *rows, sliced(self.table, 0, start, self.length - start)

    def _row(self, position: Dim, count: int) -> list[Dim]:
        return dims_of(sliced(sliced(self.table, 0, position, 1), 1, 0, count), low=0)


@dataclass(frozen=True)
class Unranked:
    """A tensor whose rank only a run can tell: the only piece of a sequence."""

    only: Flat
    rank: Dim


Pieces: TypeAlias = Listed | Cut | Flat


def spelled_out(sequence: Pieces) -> Pieces:
    """Turn a sequence into a list, where that can be done."""
    if isinstance(sequence, Cut) and sequence.listed_length is not None:
        return Listed(sequence.dtype, tuple(map(sequence.at, range(sequence.listed_length))))
    return sequence


def alone(tensor: Value | Unranked) -> Listed | Flat:
    """The sequence of this one tensor."""
    return tensor.only if isinstance(tensor, Unranked) else Listed(tensor.dtype, (tensor,))


def _shift(distance: Dim) -> Value:
    """A row that moves the starts of the rows that it is added to."""
    return sizes([distance, *[0] * (ROW_WIDTH - 1)])
