"""A whole model: its opset, inputs and outputs."""

import numpy as np
import onnx

from planish.errors import ModelError, PlanishError, UnsupportedError
from planish.frontends.input_shapes import DimsOption, ShapesOption, Size, resolve_input_shapes
from planish.frontends.onnx.library import Library, Opsets, opsets_of
from planish.frontends.onnx.reading import ModelFile, ModelSource, dtype_of
from planish.frontends.onnx.scope import Scope, inputs_of
from planish.ir.graph import Graph, Value
from planish.ir.rewrite import drop_dead_nodes
from planish.ir.types import DType, TensorType
from planish.ops.build import GraphBuilder


def import_onnx(model: ModelSource, shapes: ShapesOption | None = None, dims: DimsOption | None = None) -> Graph:
    """`shapes` fixes, frees or renames an input's dimensions, and `dims` gives named ones (least, usual, most)."""
    file = ModelFile(model)
    proto, opsets, library = file.model.graph, opsets_of(file.model), Library(file.model)
    _check_opset(opsets)
    library.refuse_unsupported(proto.node, opsets)
    inputs = inputs_of(proto)
    dtypes = {value.name: _declared_dtype(value) for value in inputs}
    if len(dtypes) < len(inputs):
        raise ModelError(f"two inputs have one name: {[value.name for value in inputs]}")
    resolved = resolve_input_shapes({value.name: _declared_shape(value) for value in inputs}, shapes, dims)
    with GraphBuilder() as graph, np.errstate(over="ignore"):  # attributes beyond float16 rightly become infinite
        values = {name: graph.add_input(name, TensorType(dtypes[name], shape)) for name, shape in resolved.items()}
        results = Scope(file, library, opsets).run(proto, values)
        for name, result in dict(zip((output.name for output in proto.output), results)).items():
            if not isinstance(result, Value):
                raise UnsupportedError(f"output {name!r} is not a tensor")
            graph.add_output(name, result)
    return drop_dead_nodes(graph)


def _check_opset(opsets: Opsets) -> None:
    if not opsets:
        raise ModelError("the model does not say which opset it is written in")
    newest = onnx.defs.onnx_opset_version()
    if opsets.get("", newest) > newest:
        message = f"the model is written in opset {opsets['']}, but the installed onnx knows only those up to {newest}"
        raise UnsupportedError(message, "Upgrade planish and onnx, or export for an older opset.")


def _declared_dtype(value: onnx.ValueInfoProto) -> DType:
    if (kind := value.type.WhichOneof("value")) not in ("tensor_type", None):
        raise UnsupportedError(f"input {value.name!r} is not a tensor, but has a {kind}")
    try:
        return dtype_of(value.type.tensor_type.elem_type)
    except PlanishError as error:
        raise type(error)(f"input {value.name!r}: {error.message}") from None


def _declared_shape(value: onnx.ValueInfoProto) -> list[Size] | None:
    def size(dim: onnx.TensorShapeProto.Dimension) -> Size:
        if dim.HasField("dim_value"):
            return dim.dim_value if dim.dim_value >= 0 else None
        return None if dim.dim_param in ("", "?", "-1") else str(dim.dim_param)

    tensor = value.type.tensor_type
    return [size(dim) for dim in tensor.shape.dim] if tensor.HasField("shape") else None
