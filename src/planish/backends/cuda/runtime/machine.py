"""What the runner needs of a GPU. Triton's interpreter stands in for one behind the same interface."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias

from planish.backends.cuda.runtime.code import TritonSource
from planish.ir.types import Array

TorchTensor: TypeAlias = Any
Grid: TypeAlias = tuple[int, ...]  # the number of a kernel's instances along each of up to three axes
# Takes a grid, the frame and the integers.
Launcher: TypeAlias = Callable[[Grid, TorchTensor, Sequence[int]], None]
Job: TypeAlias = Callable[[], None]


class Machine(Protocol):
    """A GPU. What it is asked to do goes onto the current stream, and nothing waits for it unless that is said."""

    device: Any  # PyTorch's name for its memory
    capability: int  # 90 for sm_90
    identity: str
    bytes_per_second: float

    def turn(self) -> AbstractContextManager[int]:
        """Make this the current GPU, and give its current stream. Everything else happens inside a turn."""

    def stream(self) -> int:
        """Give the current stream's handle."""

    def load(self, source: TritonSource, index64: bool) -> Launcher: ...

    def upload(self, place: TorchTensor, array: Array) -> None:
        """Copy an array to the GPU. It may be changed as soon as this returns."""

    def borrow(self, tensor: TorchTensor) -> None:
        """Keep memory that belongs to another stream from being reused while the current one still needs it."""

    def recorder(self) -> Callable[[Job], Job]:
        """Make a function that does a job, and gives a quicker way to do it again. Its jobs must never run at once."""

    def hold_back(self, launches: int, cold: bool) -> None:
        """Stay busy until the host has sent that many launches, so that their times include no waiting for it."""

    def timed(self, job: Job) -> Callable[[], float]:
        """Do a job, and give a function that waits for its end and tells its seconds."""

    def wait(self) -> None: ...
