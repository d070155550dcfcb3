"""What the command says and does about padding."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from planish.cli.models import is_engine
from planish.engine import Port
from planish.ir.convention import Unpadding
from planish.ir.graph import Graph
from planish.ir.types import FLOATS


def unpadding_of(graph: Graph) -> Unpadding | None:
    return graph.convention.unpadding if graph.convention else None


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
