"""The table through which kernels enter: each operator has a function that lists its candidates for a node."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, Protocol, TypeAlias, TypeVar, runtime_checkable

from planish.backends.cuda.writing import StepWriter
from planish.ir.graph import Node, Op
from planish.ir.tensors import Tensor
from planish.lowering.candidates import Candidate

SomeOp = TypeVar("SomeOp", bound=Op)
# The rule's own comes first, and then the others from the most promising on.
Lister: TypeAlias = Callable[[SomeOp, Node], list[Candidate]]

CANDIDATES: dict[type[Op], Lister[Any]] = {}


class Tactic(IntEnum):
    """The tactics that are no tile. Those are numbered from 0."""

    LIBRARY = 100  # cuBLAS, cuDNN or PyTorch's attention, and then the epilogue as a kernel of its own
    TF32 = 101


@runtime_checkable
class Generator(Protocol):
    """A kernel: a frozen dataclass that, with the operands' and the result's expressions, decides all of its code.

    An `OpaqueCall` kernel is given all of its results first. Its steps are called after its operator, and are of
    the kind "other", unless it has a `name` or a `kind`.
    """

    def emit(self, step: StepWriter, result: Tensor, *operands: Tensor) -> None: ...


def candidates_for(kind: type[SomeOp]) -> Callable[[Lister[SomeOp]], Lister[SomeOp]]:
    return lambda lister: CANDIDATES.setdefault(kind, lister)
