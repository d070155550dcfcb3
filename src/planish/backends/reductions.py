"""What all back ends' reductions, softmax, norms and scans share: how their axes lie, and what they need."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from planish.ir import records
from planish.ir.graph import Node, Op
from planish.ir.tensors import Position, Tensor, coalesce, memory_order
from planish.ir.types import working_dtype
from planish.lowering.candidates import AsExpression, AsView, Candidate, Choice
from planish.ops import Normalize, Softmax


class LineAxes(NamedTuple):
    """An operand and its result, both with the axes that are kept in front of those that a line runs along."""

    x: Tensor
    result: Tensor
    kept: int  # the number of those in front
    across: bool  # whether neighbours in memory belong to different lines


def line_axes(x: Tensor, result: Tensor, axes: Sequence[int]) -> LineAxes:
    """Put the axes in the memory order of the leaf that moves along most of them, and merge what can be merged."""
    strides = max(x.positions or result.positions, key=_moving_axes).strides
    order = memory_order([axis for axis in range(x.rank) if x.shape[axis] != 1], strides)
    groups = [a for a in order if a not in axes], [a for a in order if a in axes]
    (x, result), (kept, _) = coalesce([x, result.broadcast(x.shape)], *groups)
    return LineAxes(x, result, kept, bool(order) and order[-1] not in axes)


def _moving_axes(position: Position) -> int:
    """Count the axes along which a position moves, by itself or through its lookups."""
    return sum(any(x != 0 for x in strides) for strides in zip(*(p.strides for p in records.find(position, Position))))


def lister_of(kernel: Callable[[Any], Hashable]) -> Callable[..., list[Candidate]]:
    """Make the function that lists the one candidate of an operator with this kernel."""
    return partial(_candidates, kernel)


def _candidates(kernel: Callable[[Any], Hashable], op: Op, node: Node, *setting: object) -> list[Candidate]:
    # What is swept several times is better stored than computed again.
    need = AsView if isinstance(op, Softmax | Normalize) else AsExpression
    return [Candidate(Choice(kernel(op), (need(node.output.dtype),), working_dtype(node.output.dtype)))]
