"""A CPU, as far as running an engine needs it."""

from collections.abc import Sequence
from dataclasses import dataclass

from planish.backends.cpu.runtime.code import CpuCode
from planish.backends.cpu.runtime.driver import Driver
from planish.backends.cpu.runtime.pool import shared_pool
from planish.backends.cpu.runtime.roofline import Roofline
from planish.backends.cpu.runtime.tile_trial import pass_trial
from planish.backends.cpu.targets import Target
from planish.backends.device import Backend
from planish.ir.types import Array
from planish.runtime.executable import Executable
from planish.system.processor import processor_name


@dataclass(frozen=True)
class CpuDevice:
    target: Target
    threads: int

    kind = name = "cpu"
    needs_crosscheck = False

    @property
    def target_name(self) -> str:
        return self.target.name

    @property
    def runs_here(self) -> bool:
        return self.target.runs_here

    @property
    def identity(self) -> str:
        return f"{processor_name()} as {self.target.name} on {self.threads} threads" if self.runs_here else ""

    @property
    def backend(self) -> Backend:
        from planish.backends.cpu.backend import CpuBackend

        return CpuBackend(self.target)

    def start(self, executable: Executable, weights: Sequence[Array]) -> Driver:
        assert isinstance(executable.code, CpuCode)
        pass_trial(executable.code.image)
        return Driver(executable, weights, shared_pool(executable.code.pool_image), self.threads, _roofline)


def _roofline() -> Roofline:
    """Generate the code that measures the machine, when a profile or a timing first asks for it."""
    from planish.backends.cpu.backend import roofline

    return roofline()
