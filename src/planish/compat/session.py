"""The interface of onnxruntime."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx

from planish.compat.foreign_options import is_foreign, read_session_options, refuse_adapters
from planish.compat.session_options import ExecutionMode, GraphOptimizationLevel, SessionOptions, apply_options
from planish.compat.variants import Variants
from planish.errors import InputError, PlanishError
from planish.frontends.input_shapes import Size
from planish.frontends.onnx.declarations import Declared, declared
from planish.frontends.onnx.reading import ModelFile, ModelSource
from planish.frontends.onnx.scope import initializers_of
from planish.ir.interface import Port

__all__ = ["ExecutionMode", "GraphOptimizationLevel", "InferenceSession", "SessionOptions", "get_available_providers"]

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]]


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[Size]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def get_available_providers() -> list[str]:
    return ["CPUExecutionProvider"]


def _warn_of_missing(providers: Providers | None) -> None:
    listed = [providers] if isinstance(providers, str) else providers or ()
    asked = [provider if isinstance(provider, str) else provider[0] for provider in listed]
    if missing := [name for name in asked if name not in get_available_providers()]:
        warnings.warn(f"planish does not have the providers {missing}, so the model runs on the CPU.", stacklevel=3)


class InferenceSession:
    """Compiles an ONNX model, and runs it as onnxruntime's class of this name does.

    A feed that the first engine cannot take costs one more build: one in which dimensions of one name differ, that
    replaces an initializer, or that has new ranks or axes where the model leaves these open.
    """

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **ignored: Any,
    ) -> None:
        _warn_of_missing(providers)
        self._options = sess_options or SessionOptions()
        if not isinstance(self._options, SessionOptions) and not is_foreign(self._options, "SessionOptions"):
            message = f"sess_options must be a SessionOptions, not {type(sess_options).__name__}."
            raise PlanishError(message, "Pass providers by name, as providers=[...].")
        file = ModelFile(copy.deepcopy(path_or_bytes) if isinstance(path_or_bytes, onnx.ModelProto) else path_or_bytes)
        model, options = file.model, self._options
        options = options if isinstance(options, SessionOptions) else read_session_options(options, model)
        apply_options(options, file)
        graph, defaults = model.graph, initializers_of(model.graph)
        self._variants = Variants(file, max(options.intra_op_num_threads, 0) or None)
        inputs = [_node_arg(value.name, declared(value.type)) for value in graph.input]
        self._inputs = [arg for arg in inputs if arg.name not in defaults]
        self._overridable = [arg for arg in inputs if arg.name in defaults]
        names = {size for arg in self._inputs for size in arg.shape}
        ports = {port.name: port for port in self._variants.plain.outputs} if self._variants.plain else {}
        self._outputs = [_output_arg(value, ports.get(value.name), names) for value in graph.output]
        self._metadata = ModelMetadata(
            model.producer_name,
            graph.name,
            model.domain,
            model.doc_string,
            graph.doc_string,
            model.model_version,
            {entry.key: entry.value for entry in model.metadata_props},
        )

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[Any]:
        """Give the named outputs, or all of them. All are computed either way."""
        known = [arg.name for arg in self._outputs]
        if isinstance(output_names, str | Mapping) or not isinstance(output_names, Collection | None):
            message = f"output_names must be a list of names or None, not {type(output_names).__name__}."
            raise InputError(message, "Call it as session.run(None, feed) or session.run([name], feed).")
        if unknown := [name for name in output_names or () if name not in known]:
            raise InputError(f"there is no output {unknown[0]!r}.", f"The outputs are: {', '.join(map(repr, known))}.")
        if getattr(run_options, "terminate", False):
            raise PlanishError("the run was not begun, since its options say to terminate.")
        if self._overridable and is_foreign(run_options, "RunOptions"):
            refuse_adapters(run_options)
        results = self._variants.run(input_feed)
        return [results[name] for name in output_names or known]

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._overridable)

    def get_providers(self) -> list[str]:
        return get_available_providers()

    def set_providers(self, providers: Providers | None = None, provider_options: object = None) -> None:
        _warn_of_missing(providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} for name in get_available_providers()}

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata


def _node_arg(name: str, type: Declared) -> NodeArg:
    element = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(type.dtype)).lower()
    text = f"tensor({element})" if type.kind == "tensor" else f"seq(tensor({element}))"
    shape = type.shape if type.kind == "tensor" else None
    return NodeArg(name, f"optional({text})" if type.optional else text, shape or [])


def _output_arg(value: onnx.ValueInfoProto, port: Port | None, input_sizes: set[Size]) -> NodeArg:
    """Describe an output by what the model declares, completed by what the engine knows."""
    stated = declared(value.type) if value.type.WhichOneof("value") else None
    if port is None:
        return _node_arg(value.name, stated) if stated else NodeArg(value.name, "", [])
    shape = stated.shape if stated and stated.shape and len(stated.shape) == len(port.shape) else None
    merged = [
        size if isinstance(size, int) or (given is None and size in input_sizes) else given
        for size, given in zip(port.shape, shape or [None] * len(port.shape))
    ]
    return _node_arg(value.name, Declared(port.kind, port.optional, port.dtype, merged))
