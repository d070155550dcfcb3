"""What the command says and does about padding."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from planish.ir.convention import Unpadding
from planish.ir.graph import Graph


def unpadding_of(graph: Graph) -> Unpadding | None:
    return graph.convention.unpadding if graph.convention else None


def unused_mask(graph: Graph) -> str | None:
    """The input with which --ragged would have saved work."""
    from planish.passes.padding import would_gain  # running an engine must not pay for the passes

    return None if unpadding_of(graph) else would_gain(graph)


def without_padding(outputs: Mapping[str, Any], unpadding: Unpadding | None, feed: Mapping[str, Any]) -> dict[str, Any]:
    """With zeros at the padding, where an engine that was built with --ragged owes no result."""
    cleared = dict(outputs)
    if unpadding:
        padding = np.asarray(feed[unpadding.mask]) == 0
        for name in outputs.keys() & unpadding.outputs:
            if np.shape(outputs[name])[:2] == padding.shape:
                cleared[name] = np.array(outputs[name])
                cleared[name][padding] = 0
    return cleared
