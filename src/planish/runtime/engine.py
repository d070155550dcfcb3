"""The engine, as users hold it."""

import io
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from planish.errors import UnsupportedError
from planish.ir.convention import Convention, Kind, Parcel, plain_parcels
from planish.ir.types import DType
from planish.runtime.batches import run_ragged
from planish.runtime.driver import Driver
from planish.runtime.engine_file import EngineFile
from planish.runtime.executable import Executable, Step
from planish.runtime.feeds import arrays_for
from planish.runtime.parcels import run_parcels
from planish.runtime.ragged import Ragged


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


class Engine:
    """A compiled model, from `planish.compile` or `planish.load`. Any number of threads may run it at once."""

    inputs: list[Port]
    outputs: list[Port]
    steps: list[Step]

    def __init__(
        self, executable: Executable, driver: Driver | None, file: EngineFile, unpickle: Callable[[bytes], "Engine"]
    ) -> None:
        self._driver, self._file, self._unpickle, self._target = driver, file, unpickle, executable.target
        self._output_names = [name for name, _ in executable.outputs]
        self._is_plain = executable.convention is None
        self._convention = executable.convention or Convention(
            plain_parcels(executable.inputs), plain_parcels(executable.outputs)
        )
        self.inputs, self.outputs = (
            list(map(_port, self._convention.inputs)),
            list(map(_port, self._convention.outputs)),
        )
        self.steps = list(executable.steps)

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name, in the model's order. They are new arrays, which the caller owns."""
        if self._driver is None:
            raise UnsupportedError(
                f"this engine was built for {self._target}, which this processor cannot run.",
                hint="Save it and load it there, or build it without target=.",
            )
        if isinstance(feed, (dict, Mapping)) and Ragged in map(type, feed.values()):
            return run_ragged(self._driver, self._convention, feed)
        if self._is_plain:
            return dict(zip(self._output_names, self._driver.run(arrays_for(self._driver.inputs, feed))))
        return run_parcels(self._driver, self._convention, feed)[0]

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
