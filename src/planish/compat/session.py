"""The interface of onnxruntime."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from planish.cache.store import Cache
from planish.compat.outline import ModelMetadata
from planish.compat.session_options import ExecutionMode, GraphOptimizationLevel, SessionOptions, with_options
from planish.compat.variants import Variants, own_source
from planish.errors import InputError, PlanishError
from planish.frontends.input_shapes import Declared, Size
from planish.ir.interface import Port

__all__ = ["ExecutionMode", "GraphOptimizationLevel", "InferenceSession", "SessionOptions", "get_available_providers"]

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]]

# Where ONNX's name for an element type is not NumPy's without its underscore.
_ELEMENTS = {
    "float32": "float",
    "float64": "double",
    "object": "string",
    "float8_e8m0fnu": "float8e8m0",
    "float4_e2m1fn": "float4e2m1",
    "float6_e2m3fn": "float6e2m3",
    "float6_e3m2fn": "float6e3m2",
}


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[Size]


def get_available_providers() -> list[str]:
    return ["CPUExecutionProvider"]


def _is_foreign(options: object, kind: str) -> bool:
    return isinstance(options, getattr(sys.modules.get("onnxruntime"), kind, ()))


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
        path_or_bytes: Any,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        cache: bool = True,
        **ignored: Any,
    ) -> None:
        _warn_of_missing(providers)
        self._options = sess_options or SessionOptions()
        if not isinstance(self._options, SessionOptions) and not _is_foreign(self._options, "SessionOptions"):
            message = f"sess_options must be a SessionOptions, not {type(sess_options).__name__}."
            raise PlanishError(message, "Pass providers by name, as providers=[...].")
        source, options = own_source(path_or_bytes, found := Cache.find(cache)), self._options
        if not isinstance(options, SessionOptions):
            from planish.compat.foreign_options import read_session_options

            options = read_session_options(options, source)
        self._variants = Variants(with_options(options, source), max(options.intra_op_num_threads, 0) or None, found)
        outline = self._variants.outline
        inputs = [_node_arg(name, type) for name, type in outline.inputs.items()]
        self._inputs = [arg for arg in inputs if arg.name not in outline.defaults]
        self._overridable = [arg for arg in inputs if arg.name in outline.defaults]
        names = {size for arg in self._inputs for size in arg.shape}
        ports = {port.name: port for port in self._variants.plain.outputs} if self._variants.plain else {}
        self._outputs = [_output_arg(name, stated, ports.get(name), names) for name, stated in outline.outputs]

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
        if self._overridable and _is_foreign(run_options, "RunOptions"):
            from planish.compat.foreign_options import refuse_adapters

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
        return self._variants.outline.metadata


def _node_arg(name: str, type: Declared) -> NodeArg:
    element = _ELEMENTS.get(type.dtype.name) or type.dtype.name.replace("_", "")
    text = f"tensor({element})" if type.kind == "tensor" else f"seq(tensor({element}))"
    shape = type.shape if type.kind == "tensor" else None
    return NodeArg(name, f"optional({text})" if type.optional else text, list(shape or []))


def _output_arg(name: str, stated: Declared | None, port: Port | None, input_sizes: set[Size]) -> NodeArg:
    """Describe an output by what the model declares, completed by what the engine knows."""
    if port is None:
        return _node_arg(name, stated) if stated else NodeArg(name, "", [])
    shape = stated.shape if stated and stated.shape and len(stated.shape) == len(port.shape) else None
    merged = [
        size if isinstance(size, int) or (given is None and size in input_sizes) else given
        for size, given in zip(port.shape, shape or [None] * len(port.shape))
    ]
    return _node_arg(name, Declared(port.kind, port.optional, port.dtype, merged))
