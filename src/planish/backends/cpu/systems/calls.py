"""The calls that every system provides."""

from __future__ import annotations

from abc import ABC, abstractmethod

from planish.backends.cpu.language import Function, Int, Pointer, Val
from planish.ir.types import BOOL


class SystemCalls(ABC):
    """A semaphore lies in eight words of the caller's, and a thread's handle in one."""

    def __init__(self, f: Function) -> None:
        self.f = f

    @abstractmethod
    def now(self, coarse: bool = False) -> Val:
        """In nanoseconds. The coarse clock may move only every few milliseconds, and costs next to nothing to read."""

    @abstractmethod
    def offer_core(self) -> None:
        """Let another thread run, if one is waiting for this core."""

    @abstractmethod
    def make_semaphore(self, place: Pointer) -> Val:
        """Whether there now is one, at zero."""

    @abstractmethod
    def wait(self, semaphore: Pointer) -> None:
        """Sleep until it is woken, or not at all if it was since the last wait. It may also return for no reason."""

    @abstractmethod
    def wake(self, semaphore: Pointer) -> None: ...

    @abstractmethod
    def free_semaphore(self, semaphore: Pointer) -> None: ...

    @abstractmethod
    def spawn(self, handle: Pointer, function: Val, argument: Int | Pointer) -> Val:
        """Whether a new thread now runs the function at that address."""

    @abstractmethod
    def join(self, handle: Pointer) -> None:
        """Wait for a thread's function to return."""

    @abstractmethod
    def map(self, size: Int) -> Val:
        """The address of zeroed pages, huge where that can be asked for, or 0. The size must be positive."""

    @abstractmethod
    def unmap(self, address: Val, size: Int) -> None: ...

    @abstractmethod
    def cores(self) -> Val:
        """How many threads of this process can run at full speed, and at least 1."""

    def apart(self, function: Function, stack_end: Pointer) -> Val:
        """Run a function in a process of its own that shares this one's memory, and wait for it.

        Gives its result, from 0 to 63, or 64 plus the number of the signal that ended it, or -1 if it did not start.
        """
        return self.f.value(-1)

    def ask_for_tiles(self) -> Val:
        """Whether the process may now use AMX."""
        return self.f.value(False, BOOL)

    @abstractmethod
    def open_to_read(self, path: Int | Pointer) -> Val:
        """A `FILE *` for the bytes at a path in UTF-8, or 0 with `errno` set."""
