"""The door through which kernels enter: each operator has a function that chooses one for a node."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeVar, runtime_checkable

from planish.backends.cpu.language import Kernel
from planish.backends.cpu.targets import Target
from planish.ir.dims import Symbol
from planish.ir.graph import Node, Op
from planish.ir.tensors import Tensor
from planish.ir.types import F32, HALVES, DType
from planish.ir.variants import Variant
from planish.lowering.backend import Choice, Whole
from planish.tuning.combinations import AutoTuneCombination

SomeOp = TypeVar("SomeOp", bound=Op)

CHOOSERS: dict[type[Op], Callable[..., Choice | Whole]] = {}
OFFERS: dict[type[Op], Callable[[Any, Node, Target, Mapping[Symbol, int]], Sequence[AutoTuneCombination]]] = {}


@runtime_checkable
class Generator(Protocol):
    """A frozen dataclass. With the operands' and the result's expressions, it decides all of a kernel's code.

    A `Whole` kernel is given all of its results first.
    """

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None: ...


def chooses_for(kind: type[SomeOp]) -> Callable[[Callable[[SomeOp, Node, Target], Choice | Whole]], None]:
    def register(chooser: Callable[[SomeOp, Node, Target], Choice | Whole]) -> None:
        CHOOSERS[kind] = chooser

    return register


def tunes(
    kind: type[SomeOp], offers: Callable[[SomeOp, Node, Target, Mapping[Symbol, int]], Sequence[AutoTuneCombination]]
) -> Callable[[Callable[[SomeOp, Node, Target, Variant | None], Choice]], None]:
    """The same for an operator with alternatives. Its chooser is also told which of the offers was taken."""

    def register(chooser: Callable[[SomeOp, Node, Target, Variant | None], Choice]) -> None:
        CHOOSERS[kind], OFFERS[kind] = chooser, offers

    return register


def tactic_offers(
    promising: Iterable[int], others: Iterable[int], layouts: str | None = None
) -> list[AutoTuneCombination]:
    """The rule's own, those that a quick build tries, and the rest."""
    return [AutoTuneCombination(None, layouts, tactics) for tactics in ((), promising, others)]


def working_dtype(dtype: DType) -> DType:
    return F32 if dtype in HALVES else dtype
