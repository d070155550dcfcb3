"""A whole model: its opset, inputs and outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from planish.errors import ModelError, PlanishError, UnsupportedError
from planish.frontends.input_shapes import DimsOption, ShapesOption, resolve_input_shapes
from planish.frontends.long_sizes import spelled_out
from planish.frontends.onnx.declarations import Declared, declared
from planish.frontends.onnx.flattening import Item
from planish.frontends.onnx.library import Library, Opsets, opsets_of
from planish.frontends.onnx.ports import add_output, add_packed_input, plain_parcel
from planish.frontends.onnx.reading import ModelFile, ModelSource, check_text
from planish.frontends.onnx.scope import Malformed, Scope, inputs_of
from planish.ir.convention import Convention, Parcel
from planish.ir.graph import Graph, Value
from planish.ir.rewrite import drop_dead_nodes
from planish.ir.types import TensorType
from planish.ops.build import GraphBuilder


def import_onnx(
    model: ModelSource | ModelFile, shapes: ShapesOption | None = None, dims: DimsOption | None = None
) -> Graph:
    """`shapes` fixes, frees or renames an input's dimensions, and `dims` gives named ones (least, usual, most)."""
    file = model if isinstance(model, ModelFile) else ModelFile(model)
    proto, opsets, library = file.model.graph, opsets_of(file.model), Library(file.model)
    _check_opset(opsets)
    check_text(*(value.name for value in (*proto.input, *proto.output)))
    library.refuse_unsupported(proto.node, opsets)
    with GraphBuilder() as graph, np.errstate(over="ignore"):  # attributes beyond float16 rightly become infinite
        inputs = add_inputs(graph, inputs_of(proto), shapes or {}, dims)
        try:
            results = Scope(file, library, opsets).run(proto, {parcel.name: item for parcel, item in inputs})
        except Malformed as error:
            raise ModelError(error.message, error.hint) from error.__cause__
        named = dict(zip((output.name for output in proto.output), results))
        if absent := [name for name, result in named.items() if result is None]:
            raise ModelError(f"nothing defines the output {absent[0]!r}")
        outputs = tuple(add_output(graph, name, result) for name, result in named.items())
    shapes_shown = spelled_out(graph, {name: y.shape for name, y in named.items() if isinstance(y, Value)})
    spelled = tuple(replace(parcel, shape=shapes_shown.get(parcel.name, parcel.shape)) for parcel in outputs)
    convention = Convention(tuple(parcel for parcel, _ in inputs), spelled)
    if spelled != outputs or not all(parcel.is_plain for parcel in convention.inputs + outputs):
        graph.convention = convention
    return drop_dead_nodes(graph)


def add_inputs(
    graph: Graph, inputs: Sequence[onnx.ValueInfoProto], shapes: ShapesOption, dims: DimsOption | None
) -> list[tuple[Parcel, Item]]:
    types = {value.name: _declared_input(value) for value in inputs}
    if len(types) < len(inputs):
        raise ModelError(f"two inputs have one name: {[value.name for value in inputs]}")
    # Only the tensors of a sequence or an optional can do without a rank.
    ranked = {name: type.shape for name, type in types.items() if type.is_tensor or type.shape is not None}
    ranked |= {name: types[name].shape for name in types if isinstance(shapes, Mapping) and name in shapes}
    resolved = resolve_input_shapes(ranked, shapes, dims)

    def add(name: str, type: Declared) -> tuple[Parcel, Item]:
        if not type.is_tensor:
            return add_packed_input(graph, name, type.kind, type.optional, type.dtype, resolved.get(name))
        tensor = graph.add_input(name, TensorType(type.dtype, resolved[name]))
        return plain_parcel(name, tensor), tensor

    return [add(name, type) for name, type in types.items()]


def _check_opset(opsets: Opsets) -> None:
    if not opsets:
        raise ModelError("the model does not say which opset it is written in")
    newest = onnx.defs.onnx_opset_version()
    if opsets.get("", newest) > newest:
        message = f"the model is written in opset {opsets['']}, but the installed onnx knows only those up to {newest}"
        raise UnsupportedError(message, "Upgrade planish and onnx, or export for an older opset.")


def _declared_input(value: onnx.ValueInfoProto) -> Declared:
    try:
        return declared(value.type)
    except PlanishError as error:
        raise type(error)(f"input {value.name!r}: {error.message}") from None
