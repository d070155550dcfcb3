"""What a session needs to know of an ONNX model without building it. The cache keeps that, so onnx is imported late."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from planish.frontends.input_shapes import Declared
from planish.frontends.sources import Source

if TYPE_CHECKING:
    import onnx

# Of the operands after these, only the types and shapes matter.
_OPERANDS_READ = {"Shape": 0, "Size": 0, "CastLike": 1}


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Outline:
    inputs: dict[str, Declared]
    outputs: list[tuple[str, Declared | None]]
    defaults: frozenset[str]  # the inputs that have an initializer
    choosing_axes: frozenset[str]  # the inputs whose elements go into an operand that must be constant
    locations: frozenset[str]  # of its external data
    metadata: ModelMetadata


def outline_of(source: Source) -> Outline:
    from planish.frontends.onnx.declarations import declared
    from planish.frontends.onnx.messages import external_tensors, location_of
    from planish.frontends.onnx.reading import ModelFile
    from planish.frontends.onnx.scope import initializers_of
    from planish.frontends.onnx.wire import OWN_BYTES

    model = ModelFile(source).model
    graph, properties = model.graph, {entry.key: entry.value for entry in model.metadata_props}
    inputs = {value.name: declared(value.type) for value in graph.input}
    return Outline(
        inputs,
        [(value.name, declared(value.type) if value.type.WhichOneof("value") else None) for value in graph.output],
        frozenset(inputs.keys() & initializers_of(graph)),
        frozenset(inputs.keys() & _behind_axes(model)),
        frozenset(map(location_of, external_tensors(model))) - {OWN_BYTES},
        ModelMetadata(
            model.producer_name,
            graph.name,
            model.domain,
            model.doc_string,
            graph.doc_string,
            model.model_version,
            properties,
        ),
    )


def _behind_axes(model: onnx.ModelProto) -> set[str]:
    """Find the values whose elements go into an operand that chooses axes."""
    from planish.frontends.onnx.library import opsets_of, schema_of

    found: set[str] = set()
    opsets = opsets_of(model)
    for node in reversed(model.graph.node):
        if schema := schema_of(node, opsets):
            found.update(name for name, formal in zip(node.input, schema.inputs) if formal.name in ("axes", "axis"))
        if not found.isdisjoint(filter(None, node.output)):
            found.update(node.input[: _OPERANDS_READ.get(node.op_type)])
    return found
