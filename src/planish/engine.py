"""The engine, as users hold it."""

import io
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from planish.errors import PlanishError
from planish.interface.calls import call, host_array
from planish.ir.convention import Kind, Parcel, default_signature
from planish.ir.types import Array, DType
from planish.runtime.executable import Executable, Step
from planish.runtime.profile import Profile, profile
from planish.runtime.runnable import Runnable
from planish.runtime.runner import Runner
from planish.runtime.seeds import torch_seed
from planish.serialization.engine_file import EngineFile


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


@contextmanager
def _memory_to(verb: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise PlanishError(f"there is not enough memory to {verb} this engine.") from None


class Engine(Runnable):
    """A compiled model, from `planish.compile` or `planish.load`. Any number of threads may run it at once.

    If the model changes its own buffers, the engine keeps them from run to run and saves them, and runs take turns.
    """

    inputs: list[Port]
    outputs: list[Port]
    steps: list[Step]
    accuracy: dict[str, float]  # the relative error of each output on the samples, if the precision was lowered

    def __init__(
        self,
        executable: Executable,
        runner: Runner | None,
        file: EngineFile,
        complete: Callable[[EngineFile], EngineFile],
        unpickle: Callable[[bytes], "Engine"],
    ) -> None:
        """`complete` builds the code that a file's other targets lack."""
        super().__init__(executable, runner)
        self._file, self._complete, self._unpickle, self._costs = file, complete, unpickle, executable.costs
        convention = self._convention
        state_outputs = {state.output for state in convention.state}
        self.inputs = [_port(parcel) for parcel in convention.inputs if parcel.name not in self._state]
        self.outputs = [_port(parcel) for parcel in convention.outputs if parcel.name not in state_outputs]
        self._signature = convention.signature or default_signature(convention.inputs, convention.outputs)
        if runner and self._signature.from_torch:  # only now, so that a build's trials leave the generator alone
            runner.seed = torch_seed
        self._turns: dict[int, threading.Lock] = {}  # by process, since a fork may find a lock held
        self.steps, self.accuracy = list(executable.steps), dict(executable.accuracy)

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name, in the model's order. They are new arrays, which the caller owns."""
        if not self._state:
            return self._all_outputs(self._runner or self._refuse(), feed)
        with self._turns.setdefault(os.getpid(), threading.Lock()):
            outputs, self._state = self._step(self._runner or self._refuse(), feed)
        return outputs

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call it as its source is called. Tensors give tensors and arrays give arrays, without a copy.

        An ONNX model takes its inputs in order or by name, and gives its one output or a tuple of them.
        """
        return call(self.run, self._signature, args, kwargs)

    def profile(self, feed: Mapping[str, Any]) -> Profile:
        """Run a feed several times, and give each step's time, operations, bytes and share of the machine's limit."""
        with _memory_to("profile"):
            return profile(self._runner or self._refuse(), partial(self._run_on, feed=feed), self.steps, self._costs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `planish.load`. A file that is there already is replaced only by a whole new one."""
        with _memory_to("save"):
            self._whole_file().save(path, self._saved_state())

    def _whole_file(self) -> EngineFile:
        if self._file.unbuilt:
            self._file = self._complete(self._file)
        return self._file

    def _saved_state(self) -> list[Array]:
        state = self._state  # a run replaces it as a whole
        return [host_array(state[each.input]) for each in self._convention.state]

    def __reduce__(self) -> tuple[Callable[[bytes], "Engine"], tuple[bytes]]:
        with _memory_to("pickle"):
            self._whole_file().write(contents := io.BytesIO(), self._saved_state())
            return self._unpickle, (contents.getvalue(),)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(repr(port.name) for port in ports) for ports in (self.inputs, self.outputs))
        return f"<planish.Engine for {self._target}: {inputs} -> {outputs} in {len(self.steps)} steps>"
