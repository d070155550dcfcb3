"""From a feed to named outputs, around whatever runs a graph's tensors: an engine's code, a trial's, the reference."""

from collections.abc import Callable, Mapping
from typing import Any

from planish.interface.batches import run_ragged
from planish.interface.feeds import Accept, as_array
from planish.interface.flattening import flatten, unflatten
from planish.interface.ragged import Ragged
from planish.ir.interface import Interface, with_role
from planish.ir.types import Array


class Runnable:
    """Runs feeds. It holds no state: whoever owns some passes it to each step, and keeps what comes back."""

    def __init__(
        self, interface: Interface, run_tensors: Callable[[list[Array]], list[Array]], accept: Accept = as_array
    ) -> None:
        self.interface, self._run_tensors, self._accept = interface, run_tensors, accept
        self._next_state = with_role(interface.output_ports, "state")
        # Most graphs take and give just the callers' tensors, and a call is worth a short cut of a microsecond.
        names = [port.name if port.is_tensor else None for port in (*interface.inputs, *interface.outputs)]
        is_direct = names == [*interface.input_tensors, *interface.output_tensors]
        self._direct = {port.name: port.dtype for port in interface.inputs} if is_direct else None

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """Give the outputs by name, in the model's order. The run begins in the initial state."""
        interface, accept, direct = self.interface, self._accept, self._direct
        if isinstance(feed, (dict, Mapping)):
            if Ragged in map(type, feed.values()):
                return run_ragged(interface, self._run_tensors, feed)
            if direct and feed.keys() == direct.keys():
                arrays = [accept(name, dtype, feed[name]) for name, dtype in direct.items()]
                return dict(zip(interface.output_tensors, self._run_tensors(arrays)))
        return unflatten(interface, self._run_tensors(flatten(interface, feed, accept)), interface.outputs)

    def step(self, feed: Mapping[str, Any], state: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Give the outputs and the next state. An empty state is the initial one."""
        if not self._next_state or not isinstance(feed, Mapping) or Ragged in map(type, feed.values()):
            return self.run(feed), {}
        interface = self.interface
        results = self._run_tensors(flatten(interface, {**state, **feed}, self._accept))
        return unflatten(interface, results, interface.outputs), unflatten(interface, results, self._next_state)
