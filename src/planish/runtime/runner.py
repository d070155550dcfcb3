"""What runs an executable, on whichever device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from planish.ir.dims import Symbol
from planish.ir.types import Array, DType


@dataclass(frozen=True)
class StepTimes:
    """The time and the number of calls of each step, in one run."""

    seconds: Sequence[float]
    calls: Sequence[int]
    sizes: dict[Symbol, int]  # as they were at the end


class Runner(Protocol):
    """Runs one executable. Any number of threads may use it at once."""

    seed: Callable[[], int]  # of each run that draws random numbers

    @property
    def weights(self) -> Sequence[Any]:
        """The bytes of each of the executable's weights, packed, as an array or a GPU's tensor."""

    def accept(self, name: str, dtype: DType, given: Any, /) -> Array:
        """Check what a user gave for an input, and bring it into the form that `run` takes."""

    def run(self, arrays: list[Array]) -> list[Array]: ...

    def time_steps(self, arrays: list[Array], cold: bool = False) -> StepTimes:
        """Run once, and time each step. With `cold`, the weights are in no cache when it starts."""

    def least_seconds(self, operations: int, weight_bytes: int, other_bytes: int) -> float:
        """Tell what a step with so much to do would take at the machine's roofline. NaN if that is not known."""
