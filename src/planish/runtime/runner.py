"""What runs an executable, on whichever device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from planish.ir.dims import Symbol
from planish.ir.types import Array, DType, TensorType


@dataclass(frozen=True)
class StepTimes:
    """Of one run. The sequences have an item for each of the executable's steps."""

    seconds: Sequence[float]
    calls: Sequence[int]
    sizes: dict[Symbol, int]  # as they were at the end


class Runner(Protocol):
    seed: Callable[[], int]  # of each run that draws random numbers

    @property
    def inputs(self) -> Sequence[tuple[str, TensorType]]: ...

    @property
    def weights(self) -> Sequence[Any]:
        """The bytes of each of the executable's weights, packed, as an array or a GPU's tensor."""

    def accept(self, name: str, dtype: DType, given: Any, /) -> Array:
        """What a user gave for an input, checked, in the form that `run` takes."""

    def run(self, arrays: list[Array]) -> list[Array]: ...

    def time_steps(self, arrays: list[Array], cold: bool = False) -> StepTimes:
        """Run once. With `cold`, the weights are in no cache when it starts."""

    def least_seconds(self, operations: int, weight_bytes: int, other_bytes: int) -> float:
        """What a step with so much to do would take at the machine's limit. NaN if that is not known."""
