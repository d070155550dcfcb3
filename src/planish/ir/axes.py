"""How the axes of an operator's operands relate to those of its result."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from planish.ir.dims import Dim

if TYPE_CHECKING:
    from planish.ir.graph import Node


@dataclass(frozen=True)
class Summed:
    """An operand's axis that a product sums over. `size` is what the other factor needs it to be."""

    size: Dim


# The axis of the result that an operand's axis runs along, or broadcasts to. None for one that is read at will.
Link: TypeAlias = int | Summed | None


@dataclass(frozen=True)
class AxisMap:
    """A link for each axis of each operand, and the axes of the result that are mixed.

    Along any other axis, positions are independent: picking some from the linked operands, in any order, gives those
    of the result. An axis is mixed if an element depends on its position, or on other positions, or in case of doubt.
    """

    operands: Sequence[tuple[Link, ...]]
    mixed: Collection[int] = ()

    @staticmethod
    def aligned(node: Node, mixed: Collection[int] = ()) -> AxisMap:
        """The map of an operator whose operands line up with the last axes of its result, as in broadcasting."""
        return AxisMap([ending_at(node.output.rank, x.rank) for x in node.inputs], mixed)


def ending_at(end: int, count: int) -> tuple[int, ...]:
    """The `count` axes before the axis `end`."""
    return tuple(range(end - count, end))
