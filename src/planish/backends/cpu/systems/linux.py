"""Linux, through glibc or musl."""

from __future__ import annotations

from planish.backends.cpu.language import Function, Int, Pointer, Val, larger, select
from planish.backends.cpu.systems.posix import Posix
from planish.ir.types import I32, I64

_CLOCK_MONOTONIC, _CLOCK_MONOTONIC_COARSE = 1, 6
_MADV_HUGEPAGE = 14
_MASK_WORDS = 128  # a bit for each processor that the kernel can be built for

# Only AMX needs these, so the numbers are those of x86-64.
_SIGACTION, _SIGPROCMASK, _WAIT4, _ARCH_PRCTL, _EXIT_GROUP = 13, 14, 61, 158, 231
_FAULTS = 4, 7, 8, 11, 31  # SIGILL, SIGBUS, SIGFPE, SIGSEGV and SIGSYS
_SIG_SETMASK, _SA_RESTORER, _WALL = 2, 0x0400_0000, 0x4000_0000
_CLONE_VM, _CLONE_VFORK = 0x100, 0x4000
_ARCH_REQ_XCOMP_PERM, _XTILEDATA = 0x1023, 18
_SIGNALLED = 64


class Linux(Posix):
    map_anonymous = 0x20

    def now(self, coarse: bool = False) -> Val:
        time = self.f.stack(2)
        self.f.call_c("clock_gettime", _CLOCK_MONOTONIC_COARSE if coarse else _CLOCK_MONOTONIC, time)
        return time[0] * 10**9 + time[1]

    def make_semaphore(self, place: Pointer) -> Val:
        return self.f.call_c("sem_init", place, 0, 0).equals(0)

    def wait(self, semaphore: Pointer) -> None:
        self.f.call_c("sem_wait", semaphore)

    def wake(self, semaphore: Pointer) -> None:
        self.f.call_c("sem_post", semaphore)

    def free_semaphore(self, semaphore: Pointer) -> None:
        self.f.call_c("sem_destroy", semaphore)

    def map(self, size: Int) -> Val:
        address = super().map(size)
        with self.f.when(address.differs(0)):
            self.f.call_c("madvise", address, size, _MADV_HUGEPAGE)
        return address

    def cores(self) -> Val:
        f, mask, count = self.f, self.f.stack(_MASK_WORDS), self.f.variable(0)
        with f.when(f.call_c("sched_getaffinity", 0, 8 * _MASK_WORDS, mask).equals(0)):
            count.value = f.call_c("__sched_cpucount", 8 * _MASK_WORDS, mask).to(I64)
        cores: Val = larger(count.value, 1)
        return cores

    def apart(self, function: Function, stack_end: Pointer) -> Val:
        """Unlike a fork, it copies no page tables, calls no library's handlers and sends no SIGCHLD.

        The program's signal handlers must not run in the child, so it blocks all but faults, and exits on those.
        """
        f, masks, status = self.f, self.f.stack(2), self.f.stack(1).viewed_as(I32)
        child = Function(f.library, "child", 0, effort="none")
        handler = Function(f.library, "on_fault", 1, effort="none")
        _syscall(handler, _EXIT_GROUP, handler.parameters[0] + _SIGNALLED)
        handler.finish()
        action = child.stack(4)
        action[0], action[1], action[2], action[3] = child.address_of(handler), _SA_RESTORER, 0, 0
        for signal in _FAULTS:
            _syscall(child, _SIGACTION, signal, action, 0, 8)
        action[0] = ~sum(1 << signal - 1 for signal in _FAULTS)
        _syscall(child, _SIGPROCMASK, _SIG_SETMASK, action, 0, 8)
        child.finish(child.call(function))

        masks[0], result = -1, f.variable(-1)
        _syscall(f, _SIGPROCMASK, _SIG_SETMASK, masks, masks + 1, 8)
        process = f.call_c("clone", f.address_of(child), stack_end, _CLONE_VM | _CLONE_VFORK, 0, 0, 0, 0).to(I64)
        with f.when(process > 0), f.when(_syscall(f, _WAIT4, process, status, _WALL, 0).equals(process)):
            killer, code = status[0].to(I64) & 0x7F, status[0].to(I64) >> 8 & 0xFF
            result.value = select(killer.equals(0), code, killer + _SIGNALLED)
        _syscall(f, _SIGPROCMASK, _SIG_SETMASK, masks + 1, 0, 8)
        outcome: Val = result.value
        return outcome

    def ask_for_tiles(self) -> Val:
        """It holds for all threads, and for good. It is refused if one of them has a small stack for signals."""
        return _syscall(self.f, _ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XTILEDATA).equals(0)


def _syscall(f: Function, *words: Int | Pointer) -> Val:
    """Go past the C library's wrappers, in whose place a program may have its own."""
    return f.call_c("syscall", *words, *[0] * (7 - len(words)), gives=I64)
