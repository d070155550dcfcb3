"""What a back end offers for a node: kernels, each with the form in which it needs its operands."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from planish.ir.dims import Dim, Symbol
from planish.ir.graph import Node
from planish.ir.schedule import Work
from planish.ir.types import DType, TensorType
from planish.ir.variants import Layout, Variant
from planish.ir.weights import Packing, Weight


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
class Prelude:
    """A kernel that runs first. Its dense result stands in for the first operands, which it `takes`."""

    kernel: Hashable
    takes: int
    result: TensorType


@dataclass(frozen=True)
class Choice:
    kernel: Hashable
    needs: tuple[Need, ...]  # one per operand; a Packing only for a constant
    dtype: DType  # of what the kernel hands to its epilogue
    weights: tuple[Weight, ...] = ()  # further ones that it reads, which follow its operands
    prelude: Prelude | None = None


@dataclass(frozen=True)
class OpaqueCall:
    """A kernel that takes all operands, and fills all results, as dense row-major memory."""

    kernel: Hashable


@dataclass(frozen=True)
class Candidate:
    """One way to run a node. The first that a back end lists is its rule's, and a timing may choose another."""

    choice: Choice | OpaqueCall
    tactic: int = 0  # the number that users see
    layouts: tuple[Layout, ...] = ()  # that suit its inputs and its output, where those are not all LINEAR
    is_promising: bool = False  # and so is tried in a quick build
    # Only candidates with the method of the rule's may take its place, since the method decides the rounding.
    method: str = ""
    speed: float = 1  # how many times as fast as the direct method it is taken to be
    is_worth_timing: bool = True  # unless it has a cost that a timing would not show
    is_lossy: bool = False  # it rounds its factors, and so is only for a search that measures the error

    def variant(self, node: Node) -> Variant:
        types = tuple(x.dtype for x in (*node.inputs, *node.outputs))
        return Variant(types, self.layouts or (Layout.LINEAR,) * len(types), self.tactic)


# Within a kernel that runs a whole loop, the number of the round.
ROUND = Symbol("#round", serial=-1)


class WholeLoop(NamedTuple):
    """A kernel for all rounds of a loop. Its results are its steps', and its operands the left ones of its products."""

    kernel: Hashable
    weights: tuple[Weight, ...]  # which follow its operands
    counters: int  # if any, so many int64 zeros come last, for it to write


@dataclass(frozen=True)
class GenericKernels:
    """What lowering needs of a back end beside its candidates."""

    where: str  # what its steps tell users of where they run
    loop: Hashable  # the kernel that only evaluates its result, in any order
    ordered_loop: Hashable  # the same in row-major order, for a store that may meet an element twice
    transposes: bool = False  # whether that loop changes a layout sooner than an epilogue could
    stores_twice: bool = False  # whether an epilogue may hold a Store, which then stands for the value that it stores
    # Takes a loop's steps, in strands that are independent of each other, and its rounds. See `recurrences.py`.
    recurrence: Callable[[Sequence[Sequence[Work]], Dim], WholeLoop | None] | None = None


# Gives the kernel for an operator that no expression can say.
Choose: TypeAlias = Callable[[Node], Candidate]
