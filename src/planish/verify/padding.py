"""Leaving the positions of padding out of a comparison."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from planish.ir.interface import Interface, with_role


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
