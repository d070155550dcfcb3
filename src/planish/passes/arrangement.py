"""What a chain of reshapes and transpositions amounts to: split the axes into parts, reorder those, and merge."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from planish.ir import dims
from planish.ir.dims import Dim, Shape
from planish.ir.graph import Op, Value
from planish.ops import Reshape, Transpose


class Part(NamedTuple):
    place: tuple[int, ...]  # the source's axis, then 0 or 1 for the outer or inner side of each split
    size: Dim


@dataclass(frozen=True)
class Arrangement:
    source: Value
    axes: tuple[tuple[Part, ...], ...]  # the parts of each resulting axis, outermost first; none has the size 1
    length: int = 0  # of the chain that it was traced from

    @staticmethod
    def behind(value: Value) -> Arrangement:
        """Trace the longest chain that ends in `value` and amounts to one arrangement."""
        links: list[Op] = []
        sources = [value]
        while isinstance(op := sources[0].op, Reshape | Transpose):
            links.insert(0, op)
            sources.insert(0, sources[0].operands[0])
        return next(found for i, source in enumerate(sources) if (found := _trace(source, links[i:])))

    @property
    def reorders(self) -> bool:
        parts = list(chain(*self.axes))
        return parts != sorted(parts)

    def shortest_chain(self) -> list[Op]:
        start, end = self.source.shape, tuple(_size(axis) for axis in self.axes)
        if not self.reorders:
            return _reshaping(start, end)
        # Parts that stay neighbours move as one block.
        ranks = {part: rank for rank, part in enumerate(sorted(chain(*self.axes)))}
        blocks: list[tuple[Part, ...]] = []
        for part in chain(*self.axes):
            follows = blocks and ranks[blocks[-1][-1]] + 1 == ranks[part]
            blocks.append((*blocks.pop(), part) if follows else (part,))
        stored = sorted(blocks)
        before, after = [_size(block) for block in stored], [_size(block) for block in blocks]
        order = [stored.index(block) for block in blocks]

        def through(shape: Shape, order: list[int]) -> list[Op]:
            moved = tuple(shape[axis] for axis in order)
            return [*_reshaping(start, shape), Transpose(tuple(order)), *_reshaping(moved, end)]

        chains = []
        if runs := _runs(end, after):
            axes = [axis for block in stored for axis in runs[blocks.index(block)]]
            chains.append(through(tuple(end[axis] for axis in axes), [axes.index(axis) for axis in range(len(end))]))
        if runs := _runs(start, before):
            chains.append(through(start, [axis for block in order for axis in runs[block]]))
        return min([*chains, through(tuple(before), order)], key=len)

    def build(self) -> Value:
        value = self.source
        for op in self.shortest_chain():
            value = op(value)
        return value


def _reshaping(old: Shape, new: Shape) -> list[Op]:
    return [] if old == new else [Reshape(new)]


def _size(parts: tuple[Part, ...]) -> Dim:
    return dims.product(part.size for part in parts)


def _trace(source: Value, links: list[Op]) -> Arrangement | None:
    axes: list[tuple[Part, ...]] | None
    axes = [(Part((axis,), size),) if size != 1 else () for axis, size in enumerate(source.shape)]
    for op in links:
        if isinstance(op, Transpose):
            axes = [axes[axis] for axis in op.order]
        elif isinstance(op, Reshape) and (axes := _regroup(list(chain(*axes)), op.shape)) is None:
            return None
    return Arrangement(source, tuple(axes), len(links))


def _regroup(parts: list[Part], shape: Shape) -> list[tuple[Part, ...]] | None:
    """Deal the parts out to the axes of a shape, splitting them where needed. None if the sizes do not divide."""
    axes = []
    for wanted in shape:
        axis = []
        while wanted != 1:
            if not parts or 0 in (wanted, parts[0].size):
                return None
            part = parts.pop(0)
            if (rest := dims.exact_quotient(wanted, part.size)) is not None:
                axis.append(part)
                wanted = rest
            elif (rest := dims.exact_quotient(part.size, wanted)) is not None:
                axis.append(Part((*part.place, 0), wanted))
                parts.insert(0, Part((*part.place, 1), rest))
                wanted = 1
            else:
                return None
        axes.append(tuple(axis))
    return None if parts else axes


def _runs(shape: Shape, sizes: list[Dim]) -> list[list[int]] | None:
    """For each of the sizes, the run of whole axes that multiplies up to it."""
    runs: list[list[int]] = [[]]
    for axis in range(len(shape)):
        if len(runs) < len(sizes) and dims.product(shape[i] for i in runs[-1]) == sizes[len(runs) - 1]:
            runs.append([])
        runs[-1].append(axis)
    return runs if [dims.product(shape[i] for i in run) for run in runs] == sizes else None
