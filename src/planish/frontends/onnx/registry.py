"""Converters by operator and opset.

A converter's signature mirrors the specification. Operands are its positional parameters, and attributes are its
keyword-only ones. An optional operand has None as its default, or only in its annotation if a required one follows.
Tensor attributes arrive as arrays and graphs as `Subgraph`s.
The keyword `outputs` is no attribute: it receives the number of results that the node asks for.
A converter returns one result, or a tuple of at least that many.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from planish.errors import ModelError, UnsupportedError
from planish.ir.graph import Value

Function = TypeVar("Function", bound=Callable[..., Any])

# Keywords of shared functions that only other callers set.
_OUR_OWN = ("sums", "wraps")
# Attributes that are 0 or 1. Runtimes differ on other values, which some test for 1 and others for 0.
_FLAGS = {
    "align_corners", "allowzero", "antialias", "causal", "ceil_mode", "center_point_box", "channels_last",
    "count_include_pad", "detect_negative", "detect_positive", "do_rotary", "exclude_outside", "exclusive", "fmod",
    "input_forget", "interleaved", "inverse", "is_case_sensitive", "is_causal", "keepdims", "largest", "layout",
    "new_axis", "noop_with_empty_axes", "onesided", "reverse", "rotary_interleaved", "saturate", "select_last_index",
    "sorted", "storage_order", "training_mode", "unidirectional", "upper",
}  # fmt: skip


class Converter:
    def __init__(self, function: Callable[..., Any], tensors_only: bool) -> None:
        self.function, self.tensors_only = function, tensors_only
        parameters = inspect.signature(function).parameters.values()
        self.operands = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self.variadic = any(p.kind == p.VAR_POSITIONAL for p in parameters)
        self.attributes = {p.name: p for p in parameters if p.kind == p.KEYWORD_ONLY and p.name not in _OUR_OWN}
        self.counts_outputs = self.attributes.pop("outputs", None) is not None

    def __call__(self, operands: Sequence[Any], attributes: Mapping[str, Any], outputs: int) -> tuple[Any, ...]:
        self._check_operands(operands)
        if unknown := [name for name in attributes if name not in self.attributes]:
            raise UnsupportedError(f"the attribute {unknown[0]!r} is not supported")
        for name, parameter in self.attributes.items():
            if parameter.default is parameter.empty and name not in attributes:
                raise ModelError(f"the attribute {name!r} is missing")
        for name in sorted(_FLAGS.intersection(attributes)):
            if attributes[name] not in (0, 1):
                raise ModelError(f"the attribute {name!r} must be 0 or 1, but is {attributes[name]}")
        results = self.function(*operands, **attributes, **({"outputs": outputs} if self.counts_outputs else {}))
        return results if isinstance(results, tuple) else (results,)

    def _check_operands(self, operands: Sequence[Any]) -> None:
        if len(operands) > len(self.operands) and not self.variadic:
            raise ModelError(f"there are {len(operands)} operands, but at most {len(self.operands)} are expected")
        for index, parameter in enumerate(self.operands):
            if not _is_optional(parameter) and (index >= len(operands) or operands[index] is None):
                raise ModelError(f"the operand {parameter.name!r} is missing")
        for index, operand in enumerate(operands):
            if operand is None and index >= len(self.operands):
                raise ModelError(f"operand {index} is missing")
            if self.tensors_only and not isinstance(operand, Value | None):
                raise ModelError(f"operand {index} must be a tensor")


def _is_optional(operand: inspect.Parameter) -> bool:
    return operand.default is not operand.empty or str(operand.annotation).endswith("| None")


# By domain and operator, then by the first opset that each serves.
CONVERTERS: dict[tuple[str, str], dict[int, Converter]] = {}


def onnx_op(name: str, since: int = 1, domain: str = "", tensors_only: bool = True) -> Callable[[Function], Function]:
    """Serve an operator from opset `since` until another converter takes over."""

    def register(function: Function) -> Function:
        versions = CONVERTERS.setdefault((domain, name), {})
        assert since not in versions, f"{name} has two converters since opset {since}"
        versions[since] = Converter(function, tensors_only)
        return function

    return register


def attributes_of(other: Callable[..., Any]) -> Callable[[Function], Function]:
    """Let a converter's `**attributes` stand for the keyword-only parameters of `other`. It goes below `onnx_op`."""

    def extend(function: Any) -> Any:
        *own, _ = inspect.signature(function, eval_str=True).parameters.values()
        shared = [p for p in inspect.signature(other, eval_str=True).parameters.values() if p.kind == p.KEYWORD_ONLY]
        function.__signature__ = inspect.Signature([*own, *shared])
        return function

    return extend


def find_converter(domain: str, name: str, opset: int) -> Converter | None:
    versions = CONVERTERS.get((domain, name), {})
    return versions.get(max((since for since in versions if since <= opset), default=0))
