"""What lowering asks of a back end."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from planish.ir.graph import Node
from planish.ir.program import Packing, Weight
from planish.ir.types import DType
from planish.ir.variants import Variant


@dataclass(frozen=True)
class AsExpression:
    """The kernel evaluates the operand itself, so whatever computes it may be fused in."""

    dtype: DType


@dataclass(frozen=True)
class AsView:
    """The operand lies in memory, with a stride of 1 along `unit_axis` if one is named."""

    dtype: DType
    unit_axis: int | None = None


@dataclass(frozen=True)
class AsDense:
    """The operand lies in memory without gaps, its axes in this order from the outermost."""

    dtype: DType
    order: tuple[int, ...]


Need: TypeAlias = AsExpression | AsView | AsDense | Packing


@dataclass(frozen=True)
class Choice:
    kernel: Hashable
    needs: tuple[Need, ...]  # one per operand; a Packing only for a constant
    dtype: DType  # of what the kernel hands to its epilogue
    weights: tuple[Weight, ...] = ()  # further ones that it reads, which follow its operands


@dataclass(frozen=True)
class Whole:
    """A kernel that takes all operands, and fills all results, as dense row-major memory."""

    kernel: Hashable


class Backend(Protocol):
    @property
    def loop(self) -> Hashable:
        """The kernel that only evaluates its result, in any order."""

    @property
    def ordered_loop(self) -> Hashable:
        """The same in row-major order, for a store that may meet an element twice."""

    def choose(self, node: Node, variant: Variant | None) -> Choice | Whole:
        """The kernel for an operator that no expression can say. Without a variant, a rule picks one."""
