"""Stand-ins for the recurrent operators while a module is traced.

PyTorch finds their results' shapes by running every time step, which takes long and fixes the number of steps.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

_LIBRARY = torch.library.Library("planish_tracing", "FRAGMENT")


def _results(x: Any, initial: Any, *settings: Any) -> tuple[Any, ...]:
    states, is_bidirectional = [initial] if isinstance(initial, torch.Tensor) else initial, settings[-2]
    y = x.new_empty(*x.shape[:2], states[0].shape[2] * (1 + is_bidirectional))
    return y, *(x.new_empty(state.shape) for state in states)


def _stand_in(name: str) -> Any:
    original = getattr(torch.ops.aten, name).input
    _LIBRARY.define(name + str(original._schema).removeprefix(original.name()))
    _LIBRARY.impl(name, partial(_contiguous, original), "CompositeExplicitAutograd")
    torch.library.register_fake(f"{_LIBRARY.ns}::{name}", _results, lib=_LIBRARY)
    return getattr(getattr(torch.ops, _LIBRARY.ns), name).default


def _contiguous(original: Any, *args: Any) -> tuple[Any, ...]:
    return tuple(y.contiguous() for y in original(*args))


_NAMES = "lstm", "gru", "rnn_tanh", "rnn_relu"
_STAND_INS = {getattr(torch, name): _stand_in(name) for name in _NAMES}
ORIGINALS = {_STAND_INS[getattr(torch, name)]: getattr(torch.ops.aten, name).input for name in _NAMES}


class StandingIn(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        stand_in = next((new for old, new in _STAND_INS.items() if function is old), None)
        # A packed sequence has one more tensor in front. Autocast has no rule for a stand-in.
        if not (stand_in and len(args) == 9 and isinstance(args[3], bool)) or torch.is_autocast_enabled(
            args[0].device.type
        ):
            return function(*args, **kwargs or {})
        x, *rest, batch_first = args
        y, *last = stand_in(x.transpose(0, 1) if batch_first else x, *rest, False)
        return y.transpose(0, 1) if batch_first else y, *last
