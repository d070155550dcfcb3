"""The door through which kernels enter: each operator has a function that lists its ways to run a node."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, Protocol, TypeVar, runtime_checkable

from planish.backends.cuda.writing import Script
from planish.ir.graph import Node, Op
from planish.ir.tensors import Tensor
from planish.lowering.backend import Choice, Whole

SomeOp = TypeVar("SomeOp", bound=Op)

# By tactic, the most promising first. Tactic 0 is the rule's own, and further small numbers are other tiles.
Tactics = dict[int, Choice | Whole]

CHOOSERS: dict[type[Op], Callable[[Any, Node], Tactics]] = {}


class Tactic(IntEnum):
    LIBRARY = 100  # cuBLAS, cuDNN or PyTorch's attention, and then the epilogue as a kernel of its own
    TF32 = 101


@runtime_checkable
class Generator(Protocol):
    """A frozen dataclass. With the operands' and the result's expressions, it decides all of a step's code.

    A `Whole` kernel is given all of its results first.
    """

    def emit(self, script: Script, result: Tensor, *operands: Tensor) -> None: ...


def chooses_for(kind: type[SomeOp]) -> Callable[[Callable[[SomeOp, Node], Tactics]], None]:
    def register(chooser: Callable[[SomeOp, Node], Tactics]) -> None:
        CHOOSERS[kind] = chooser

    return register
