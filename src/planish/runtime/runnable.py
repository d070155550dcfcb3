"""From a feed to named outputs: all that an engine and a trial build have in common."""

from collections.abc import Mapping
from typing import Any

from planish.errors import InputError, UnsupportedError
from planish.interface.batches import run_ragged
from planish.interface.feeds import arrays_for
from planish.interface.parcels import run_parcels
from planish.interface.ragged import Ragged
from planish.ir.convention import Convention, plain_parcels
from planish.runtime.executable import Executable
from planish.runtime.runner import Runner


class Runnable:
    def __init__(self, executable: Executable, runner: Runner | None) -> None:
        self._runner, self._target = runner, executable.target
        self._output_names = [name for name, _ in executable.outputs]
        self._convention = executable.convention or Convention(
            plain_parcels(executable.inputs), plain_parcels(executable.outputs)
        )
        self._is_plain = self._convention.is_plain
        self._state: dict[str, Any] = {state.input: state.initial.array for state in self._convention.state}

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name, in the model's order. They are new arrays, which the caller owns."""
        return self._run_on(self._runner or self._refuse(), feed)

    def _run_on(self, runner: Runner, feed: Mapping[str, Any]) -> dict[str, Any]:
        """Leaves the state as it is."""
        return self._step(runner, feed)[0] if self._state else self._all_outputs(runner, feed)

    def _step(self, runner: Runner, feed: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The outputs, and the next state."""
        if isinstance(feed, Mapping):
            if Ragged in map(type, feed.values()):
                raise InputError("this engine keeps state between runs, so it takes no Ragged or nested batch.")
            feed = {**self._state, **feed}
        outputs = self._all_outputs(runner, feed)
        state = {each.input: outputs.pop(each.output) for each in self._convention.state if each.output in outputs}
        return outputs, state

    def _all_outputs(self, runner: Runner, feed: Mapping[str, Any]) -> dict[str, Any]:
        if isinstance(feed, (dict, Mapping)) and Ragged in map(type, feed.values()):
            return run_ragged(runner, self._convention, feed)
        if self._is_plain:
            return dict(zip(self._output_names, runner.run(arrays_for(runner.inputs, feed, runner.accept))))
        return run_parcels(runner, self._convention, feed)[0]

    def _refuse(self) -> Runner:
        raise UnsupportedError(
            f"this engine was built for {self._target}, which this machine cannot run.",
            hint="Save it and load it there, or build it without target=.",
        )
