"""Which of PyTorch's own decompositions take operators apart before they are converted."""

from typing import Any

import torch

from planish.frontends.plugins import has_plugin
from planish.frontends.torch.operators import CONVERTERS

# Beyond those that lead to Core ATen. Each of these ends in operators that have converters.
_FURTHER = "dist _euclidean_dist narrow_copy permute_copy squeeze_copy diagonal_copy"


def decompositions() -> dict[Any, Any]:
    """An operator with a converter stays whole."""
    further = torch._decomp.get_decompositions([getattr(torch.ops.aten, name) for name in _FURTHER.split()])
    table = {**further, **torch.export.default_decompositions().materialize()}
    return {op: rule for op, rule in table.items() if op.name() not in CONVERTERS and not _has_plugin(op)}


def _has_plugin(op: Any) -> bool:
    return op.namespace != "aten" and has_plugin(op._schema.name)
