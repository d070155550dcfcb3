"""Cutting parts out of an ONNX file."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import onnx
from onnx import ModelProto, TensorProto, TypeProto, helper, numpy_helper

from planish.frontends.onnx.library import name_of
from planish.frontends.onnx.messages import external_tensors
from planish.frontends.onnx.reading import ModelFile, ModelSource
from planish.frontends.onnx.scope import in_order, initializers_of, inputs_of, reads
from planish.ir.types import Array, DType


def tensor_type(dtype: DType, shape: Sequence[int | str] | None) -> TypeProto:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), shape)


class OnnxFile:
    """A model whose nodes all have names, and are numbered in an order in which they can run."""

    def __init__(self, model: ModelSource) -> None:
        self._file = ModelFile(copy.deepcopy(model))  # the caller's nodes get no names
        graph = self._file.model.graph
        for position, node in enumerate(graph.node):
            node.name = name_of(node, position)
        self.nodes = [node for _, node in in_order(graph.node)]
        self.makers = {name: number for number, node in enumerate(self.nodes) for name in node.output if name}
        self.inputs = {value.name: value.type for value in inputs_of(graph)}

    def cut(
        self,
        numbers: Collection[int],
        inputs: Mapping[str, TypeProto],
        outputs: Iterable[str],
        constants: Mapping[str, Array],
    ) -> ModelProto:
        """Make a model of those nodes that needs no other file."""
        whole, nodes = self._file.model, [self.nodes[number] for number in sorted(numbers)]
        part = ModelProto(
            ir_version=max(whole.ir_version, 4),  # before that, initializers had to be inputs
            opset_import=whole.opset_import,
            functions=whole.functions,
            producer_name=whole.producer_name,  # what some nodes mean depends on it
        )
        graph = part.graph
        graph.name = "part"
        graph.node.extend(nodes)
        graph.input.extend(helper.make_value_info(name, type) for name, type in inputs.items())
        graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
        needed = {*(name for node in nodes for name in reads(node)), *(output.name for output in graph.output)}
        for name, tensor in initializers_of(whole.graph).items():
            if name in needed:
                holder: Any = graph.initializer if isinstance(tensor, TensorProto) else graph.sparse_initializer
                holder.append(tensor)
        graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants.items())
        for tensor in list(external_tensors(part)):
            tensor.CopyFrom(numpy_helper.from_array(self._file.array(tensor), tensor.name))
        return part


def declare_outputs(model: onnx.ModelProto, results: Mapping[str, Any]) -> None:
    """Give the outputs the types of their results, since ONNX's checker wants some."""
    for output in model.graph.output:
        match results[output.name]:
            case [first, *_]:
                output.type.CopyFrom(helper.make_sequence_type_proto(tensor_type(first.dtype, None)))
            case None | []:
                pass
            case array:
                sizes = [f"{output.name}_{axis}" for axis in range(array.ndim)]
                output.type.CopyFrom(tensor_type(array.dtype, sizes))
