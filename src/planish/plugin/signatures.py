"""Checking the functions of a plugin when they are registered, and calling them."""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from planish.errors import PluginError
from planish.plugin.attributes import KINDS, Kind
from planish.plugin.combinations import CombinationError
from planish.plugin.descriptors import TensorDesc

_RESERVED = ("outputs", "stream", "tactic")
_UNKNOWN = Parameter.empty


class SignatureError(PluginError, ValueError):
    """TensorRT raises ValueError here too."""


@dataclass(frozen=True)
class Schema:
    """What the function under @register declares."""

    inputs: tuple[str, ...]
    attributes: dict[str, Kind]
    defaults: dict[str, Any]
    outputs: int | None  # if its annotation tells


@dataclass(frozen=True)
class Hook:
    """A user's function, with the names of what it takes after its inputs."""

    function: Callable[..., Any]
    role: str  # for messages
    keywords: tuple[str, ...]

    def __call__(self, *inputs: Any, **offered: Any) -> Any:
        try:
            return self.function(*inputs, **{name: offered[name] for name in self.keywords})
        except PluginError as error:
            kind = CombinationError if isinstance(error, CombinationError) else PluginError
            raise kind(f"in {self.role}: {error.message}", error.hint) from error
        except Exception as error:
            raise PluginError(f"{self.role} raised {type(error).__name__}: {error}") from error


class Reader:
    """Reads one function's signature. `scope` has the local names of the place where it is decorated."""

    def __init__(self, function: Callable[..., Any], role: str, scope: Mapping[str, Any]) -> None:
        self.function, self.role, self.scope = function, role, dict(scope)
        try:
            self.signature = inspect.signature(function)
        except (TypeError, ValueError):
            raise self.refusal(f"must be a function, not {function!r}") from None
        self.parameters = list(self.signature.parameters.values())
        if starred := [p for p in self.parameters if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]:
            raise self.refusal(f"must name each of its parameters, but has {starred[0]}")
        lazy = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
        if any(test(function) for test in lazy):
            raise self.refusal("must be a plain function, with no yield and no async")

    def refusal(self, problem: str, hint: str = "") -> SignatureError:
        return SignatureError(f"{self.role} {problem}.", hint)

    def resolved(self, annotation: Any) -> Any:
        """An annotation that is text, and names what only a type checker imports, says nothing."""
        holder = type("Holder", (), {"__annotations__": {"it": annotation}})
        names = getattr(inspect.unwrap(self.function), "__globals__", {})
        try:
            return typing.get_type_hints(holder, names, self.scope)["it"]
        except (NameError, AttributeError, SyntaxError, TypeError):
            return _UNKNOWN

    def schema(self) -> Schema:
        inputs: list[str] = []
        attributes: dict[str, Kind] = {}
        for parameter in self.parameters:
            name, annotation = parameter.name, self.resolved(parameter.annotation)
            if name in _RESERVED:
                raise self.refusal(f"cannot have a parameter named {name!r}, which @impl has a use for")
            if annotation is TensorDesc:
                if attributes or parameter.kind == parameter.KEYWORD_ONLY:
                    raise self.refusal(f"must take its inputs first and by position, but {name!r} comes later")
                inputs.append(name)
            elif kind := Kind.of(annotation):
                attributes[name] = kind
            else:
                found = (
                    "no annotation" if parameter.annotation is _UNKNOWN else f"the annotation {parameter.annotation}"
                )
                raise self.refusal(f"has {found} for {name!r}", f"An input is a TensorDesc. An attribute is {KINDS}.")
        defaults = {p.name: p.default for p in self.parameters[len(inputs) :] if p.default is not p.empty}
        return Schema(tuple(inputs), attributes, defaults, self._count_outputs())

    def _count_outputs(self) -> int | None:
        returned = self.resolved(self.signature.return_annotation)
        if returned in (_UNKNOWN, tuple):
            return None
        items = typing.get_args(returned) if typing.get_origin(returned) is tuple else (returned,)
        if not all(item is ... or (isinstance(item, type) and issubclass(item, TensorDesc)) for item in items):
            raise self.refusal(f"must return a TensorDesc or a tuple of them, not {returned}")
        # Those who write for TensorRT say Tuple[TensorDesc] for any number.
        return None if ... in items or (len(items) < 2 and typing.get_origin(returned)) else len(items)

    def hook(self, schema: Schema, tensor: type, extras: Sequence[str], first: type | None = None) -> Hook:
        """For a function of `first` if that is given, the inputs, any attributes, the outputs and any extras."""
        leading = ([("k", first)] if first else []) + [(name, tensor) for name in schema.inputs]
        keywords = [*schema.attributes, "outputs", *extras]
        hint = f"Its parameters are ({', '.join([*(name for name, _ in leading), *keywords])})."
        hint += f" Those of {', '.join([*schema.attributes, *extras])} are optional." * (len(keywords) > 1)
        for (name, wanted), parameter in zip(leading, self.parameters):
            misplaced = parameter.name != name and parameter.name in (*schema.inputs, *keywords)
            if misplaced or parameter.kind == parameter.KEYWORD_ONLY:
                raise self.refusal(f"has {parameter.name!r} where {name!r} belongs", hint)
            if (annotation := self.resolved(parameter.annotation)) not in (_UNKNOWN, Any, wanted):
                raise self.refusal(f"gets a {wanted.__name__} for {parameter.name!r}, not {annotation}")
        rest = self.parameters[len(leading) :]
        for parameter in rest:
            if parameter.name not in keywords:
                raise self.refusal(f"has the parameter {parameter.name!r}, which is no attribute of the plugin", hint)
            self._check_annotation(parameter, schema, tensor)
        if "outputs" not in (parameter.name for parameter in rest):
            raise self.refusal("lacks the parameter 'outputs'", hint)
        return self.as_hook(len(leading))

    def as_hook(self, inputs: int) -> Hook:
        if unnamed := [p.name for p in self.parameters[inputs:] if p.kind == p.POSITIONAL_ONLY]:
            raise self.refusal(f"must be able to take {unnamed[0]!r} by its name")
        return Hook(self.function, self.role, tuple(parameter.name for parameter in self.parameters[inputs:]))

    def _check_annotation(self, parameter: Parameter, schema: Schema, tensor: type) -> None:
        name, annotation = parameter.name, self.resolved(parameter.annotation)
        if annotation in (_UNKNOWN, Any):
            return
        if name == "outputs":
            is_sequence = (typing.get_origin(annotation) or annotation) in (tuple, list, Sequence)
            items = set(typing.get_args(annotation)) - {..., Any}
            if not is_sequence or not all(isinstance(item, type) and issubclass(item, tensor) for item in items):
                raise self.refusal(f"gets a tuple of {tensor.__name__} for 'outputs', not {annotation}")
            return
        wanted = schema.attributes.get(name, Kind(int))
        is_enumeration = name == "tactic" and isinstance(annotation, type) and issubclass(annotation, int)
        if not is_enumeration and not ((kind := Kind.of(annotation)) and kind.agrees_with(wanted)):
            raise self.refusal(f"gets {wanted} for {name!r}, not {annotation}")
