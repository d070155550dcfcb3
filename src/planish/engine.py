"""The engine, as users hold it."""

import io
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

from planish.backends.cpu.runtime.driver import Driver
from planish.backends.device import Device
from planish.errors import PlanishError, UnsupportedError
from planish.interface.calls import call, host_array
from planish.interface.runnable import Runnable
from planish.ir.caching import cached_property
from planish.ir.graph import Graph
from planish.ir.interface import Interface, Port
from planish.ir.program import Step
from planish.ir.types import Array
from planish.options import BuildOptions, thread_count
from planish.runtime.executable import Executable
from planish.runtime.profile import Profile, profile
from planish.runtime.runner import Runner
from planish.runtime.seeds import torch_seed
from planish.serialization.engine_file import EngineFile


@contextmanager
def _memory_to(verb: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise PlanishError(f"there is not enough memory to {verb} this engine.") from None


class Engine:
    """A compiled model, from `planish.compile` or `planish.load`. Any number of threads may run it at once.

    If the model changes its own buffers, the engine keeps them from run to run and saves them, and runs take turns.
    """

    inputs: list[Port]
    outputs: list[Port]
    interface: Interface  # all ports, with their roles and tensors, and how the source is called
    options: BuildOptions
    device: Device
    target: str
    file: EngineFile  # in memory, with the state that the engine began with
    accuracy: dict[str, float]  # the relative error of each output on the samples, if the precision was lowered

    def __init__(
        self,
        executable: Executable,
        device: Device,
        runner: Runner | None,
        file: EngineFile,
        complete: Callable[[EngineFile], EngineFile],
        unpickle: Callable[[bytes], "Engine"],
    ) -> None:
        """Wrap an executable. `complete` builds the code that its file's other targets lack."""
        self.interface = interface = executable.interface
        self.inputs, self.outputs = list(interface.inputs), list(interface.outputs)
        self.options, self.device, self.target = file.options, device, executable.target
        self.accuracy = dict(executable.accuracy)
        self.file, self._complete, self._unpickle, self._program = file, complete, unpickle, executable.program
        self._runner, self._runnable = runner, runner and Runnable(interface, runner.run, runner.accept)
        if runner and interface.signature.from_torch:  # only now, so that a build's trials leave the generator alone
            runner.seed = torch_seed
        self._state: dict[str, Any] = interface.initial_state
        self._turns: dict[int, threading.Lock] = {}  # by process, since a fork may find a lock held

    @cached_property
    def steps(self) -> list[Step]:
        """Each kernel launch and host call."""
        return list(self._program().steps)

    @property
    def graph(self) -> Graph:
        """The saved graph that the code was made from. It is decoded, with a copy of the weights, at each access."""
        return self.file.graph(self.target).graph

    @property
    def threads(self) -> int | None:
        """How many threads a run may use, or None unless it runs on this machine's CPU. Set it only between runs."""
        return self._runner.threads if isinstance(self._runner, Driver) else None

    @threads.setter
    def threads(self, threads: int | None) -> None:
        if not isinstance(self._runner, Driver):
            raise UnsupportedError(f"this engine for {self.target} runs on none of this machine's threads.")
        self._runner.use_threads(thread_count(threads))

    @property
    def runnable(self) -> Runnable:
        """The same code without the engine's state, for those who keep their own or want the initial one."""
        return self._runnable or self._refuse()

    @property
    def runner(self) -> Runner:
        """What runs the tensors, for a door that cancels or times a run."""
        return self._runner or self._refuse()

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """Give the outputs by name, in the model's order. They are new arrays, which the caller owns."""
        if not self._state:
            return (self._runnable or self._refuse()).run(feed)
        with self._turns.setdefault(os.getpid(), threading.Lock()):
            outputs, self._state = (self._runnable or self._refuse()).step(feed, self._state)
        return outputs

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call it as its source is called. Tensors give tensors and arrays give arrays, without a copy.

        An ONNX model takes its inputs in order or by name, and gives its one output or a tuple of them.
        """
        return call(self.run, self.interface.signature, args, kwargs)

    def profile(self, feed: Mapping[str, Any]) -> Profile:
        """Run a feed several times, and give each step's time, operations, bytes and share of the machine's limit."""
        with _memory_to("profile"):
            step = partial(Runnable.step, feed=feed, state=self._state)
            return profile(self._runner or self._refuse(), self.interface, step, self._program())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `planish.load`. A file that is there already is replaced only by a whole new one."""
        with _memory_to("save"):
            self._whole_file().save(path, self._saved_state())

    def _whole_file(self) -> EngineFile:
        if self.file.unbuilt:
            self.file = self._complete(self.file)
        return self.file

    def _saved_state(self) -> list[Array]:
        state = self._state  # a run replaces it as a whole
        return [host_array(state[name]) for name in self.interface.initial_state]

    def _refuse(self) -> NoReturn:
        raise UnsupportedError(
            f"this engine was built for {self.target}, which this machine cannot run.",
            hint="Save it and load it there, or build it without target=.",
        )

    def __reduce__(self) -> tuple[Callable[[bytes], "Engine"], tuple[bytes]]:
        with _memory_to("pickle"):
            self._whole_file().write(contents := io.BytesIO(), self._saved_state())
            return self._unpickle, (contents.getvalue(),)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(repr(port.name) for port in ports) for ports in (self.inputs, self.outputs))
        return f"<planish.Engine for {self.target}: {inputs} -> {outputs} in {len(self.steps)} steps>"
