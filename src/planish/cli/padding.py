"""What the command says and does about padding."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from planish.cli.models import is_engine
from planish.ir.interface import Interface, Port, with_role
from planish.ir.types import FLOATS


def unused_mask(model: Path, options: Mapping[str, Any], inputs: Sequence[Port]) -> str | None:
    """The input with which --ragged would have saved work.

    The model is read again, since the engine's own graph may already skip tokens in a way that hides this.
    """
    may_have_one = any(len(x.shape) == 2 and (x.dtype not in FLOATS or len(inputs) > 1) for x in inputs)
    if not may_have_one or "ragged" in options or not model.is_file() or is_engine(model):
        return None
    # Running an engine must not pay for these.
    from planish.frontends.models import import_model
    from planish.passes import optimize
    from planish.passes.padding import would_gain

    with warnings.catch_warnings(action="ignore"):  # the build has given them
        return would_gain(optimize(import_model(model, None, options.get("shapes"), options.get("dims"), True)[0]))


def without_padding(outputs: Mapping[str, Any], interface: Interface, feed: Mapping[str, Any]) -> dict[str, Any]:
    """Put zeros at the padding, where an engine that was built with `ragged=` owes no result."""
    tokens = [port.name for port in with_role(interface.outputs, "tokens")]
    return zeroed(outputs, tokens, feed[interface.mask.name]) if interface.mask else dict(outputs)


def zeroed(outputs: Mapping[str, Any], names: Iterable[str], mask: Any) -> dict[str, Any]:
    """Put zeros where the mask has them, into those of the named outputs that begin with its shape."""
    cleared, padding = dict(outputs), np.asarray(mask) == 0
    for name in outputs.keys() & names:
        if isinstance(outputs[name], np.ndarray) and outputs[name].shape[:2] == padding.shape:
            cleared[name] = np.array(outputs[name])
            cleared[name][padding] = 0
    return cleared
