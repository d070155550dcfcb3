"""The table through which kernels enter: each operator has a function that lists its candidates for a node."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar, runtime_checkable

from planish.backends.cpu.language import Kernel
from planish.backends.cpu.targets import Target
from planish.ir.dims import Symbol
from planish.ir.graph import Node, Op
from planish.ir.tensors import Tensor
from planish.ir.types import working_dtype as working_dtype
from planish.lowering.candidates import Candidate

SomeOp = TypeVar("SomeOp", bound=Op)


@dataclass(frozen=True)
class Setting:
    """All that a rule may depend on, beside its node."""

    target: Target
    usual_sizes: Mapping[Symbol, int]


Lister: TypeAlias = Callable[[SomeOp, Node, Setting], Iterable[Candidate]]

CANDIDATES: dict[type[Op], Lister[Any]] = {}


@runtime_checkable
class Generator(Protocol):
    """A kernel: a frozen dataclass that, with the operands' and the result's expressions, decides all of its code.

    An `OpaqueCall` kernel is given all of its results first. Its steps are called after its operator, and are of
    the kind "other", unless it has a `name` or a `kind`.
    """

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None: ...


def candidates_for(kind: type[SomeOp]) -> Callable[[Lister[SomeOp]], Lister[SomeOp]]:
    """Register a function. A build that times nothing takes only the first that it yields."""
    return lambda lister: CANDIDATES.setdefault(kind, lister)
