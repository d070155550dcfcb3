"""The engine, as users hold it."""

import io
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from planish.ir.convention import Kind, Parcel
from planish.ir.types import DType
from planish.runtime.engine_file import EngineFile
from planish.runtime.executable import Executable, Step
from planish.runtime.profile import Profile, profile
from planish.runtime.runnable import Runnable
from planish.runtime.runner import Runner


@dataclass(frozen=True)
class Port:
    """An input or output. A size that can vary is a name, or a formula over names.

    A sequence is a list of arrays, and the type is that of each. Their shape is ("...",) if their rank may vary.
    An optional may be None, and as an input may be left out.
    """

    name: str
    dtype: DType
    shape: tuple[int | str, ...]
    kind: Kind = "tensor"
    optional: bool = False


def _port(parcel: Parcel) -> Port:
    shape = ("...",) if parcel.shape is None else parcel.shape
    return Port(parcel.name, parcel.dtype, shape, parcel.kind, parcel.optional)


class Engine(Runnable):
    """A compiled model, from `planish.compile` or `planish.load`. Any number of threads may run it at once."""

    inputs: list[Port]
    outputs: list[Port]
    steps: list[Step]
    accuracy: dict[str, float]  # the relative error of each output on the samples, if the precision was lowered

    def __init__(
        self, executable: Executable, runner: Runner | None, file: EngineFile, unpickle: Callable[[bytes], "Engine"]
    ) -> None:
        super().__init__(executable, runner)
        self._file, self._unpickle, self._costs = file, unpickle, executable.costs
        self.inputs = list(map(_port, self._convention.inputs))
        self.outputs = list(map(_port, self._convention.outputs))
        self.steps, self.accuracy = list(executable.steps), dict(executable.accuracy)

    def profile(self, feed: Mapping[str, Any]) -> Profile:
        """Run a feed several times, and give each step's time, operations, bytes and share of the machine's limit."""
        return profile(self._runner or self._refuse(), partial(self._run_on, feed=feed), self.steps, self._costs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `planish.load`. A file that is there already is replaced only by a whole new one."""
        self._file.save(path)

    def __reduce__(self) -> tuple[Callable[[bytes], "Engine"], tuple[bytes]]:
        contents = io.BytesIO()
        self._file.copy_to(contents)
        return self._unpickle, (contents.getvalue(),)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(repr(port.name) for port in ports) for ports in (self.inputs, self.outputs))
        return f"<planish.Engine for {self._target}: {inputs} -> {outputs} in {len(self.steps)} steps>"
