"""Applying a user's operator, for every front end."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from planish.errors import PluginError
from planish.ir import dims, records
from planish.ir.dims import Polynomial
from planish.ir.graph import Value, builder
from planish.ir.types import STRING
from planish.notes import note_users_code
from planish.ops.checks import require
from planish.ops.plugins import PLUGINS, Plugin

# TensorRT's parser reads these itself. "aot" is 0 where a node wants the Python implementation.
_DIRECTIONS = ("plugin_namespace", "plugin_version", "aot")


def has_plugin(name: str) -> bool:
    """Names look like "namespace::name"."""
    return name in PLUGINS


def apply_plugin(name: str, operands: Sequence[Value], attributes: Mapping[str, Any]) -> tuple[Value, ...]:
    """All of the plugin's outputs, size tensors too. An attribute that is None counts as left out."""
    definition = PLUGINS[name]
    note_users_code()
    for number, operand in enumerate(operands):
        if not isinstance(operand, Value) or operand.dtype == STRING:
            raise PluginError(f"input {number} of the plugin {name!r} must be a tensor of numbers.")
    directions = {key: attributes.get(key) for key in _DIRECTIONS if key not in definition.attribute_names}
    own = {key: value for key, value in attributes.items() if key not in directions}
    described = definition.describe([x.type for x in operands], own)
    for output in described.use.outputs:
        for size in output.type.shape:
            require(size, "a plugin's output would have the shape {}", output.type.shape)
    symbols = {old: builder().fresh_symbol(old.low, old.high) for old in described.usual}
    rename = partial(dims.substitute, values={old: new.dim for old, new in symbols.items()})
    op = Plugin(
        described.use,
        records.replace(described.results, Polynomial, rename),
        tuple(symbols.values()),
        tuple(described.usual.values()),
        described.variants,
        native=bool(definition.native) and not (directions.get("aot") == 0 and definition.runs_in_python),
    )
    return builder().add(op, operands)
