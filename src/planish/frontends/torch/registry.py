"""Converters by the names of ATen's operators.

A converter takes the positional arguments of the operator's schema, defaults included, and by name those keyword-only
ones that it lists. Two further keywords are not the schema's: `result` receives the element type of the first result,
which settles every question of promotion, and `site` the call's `Site`.

Its results are cast to the types that PyTorch gives them, so it may leave them wider. It may give spare ones, and leave
out trailing ones. If those are needed, or it raises UnsupportedError, the operator runs in PyTorch.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from planish.errors import UnsupportedError
from planish.frontends.torch.scalars import Real
from planish.ir.dims import Dim
from planish.ir.types import DType

Function = TypeVar("Function", bound=Callable[..., Any])

# These change no value, or only the type of the result.
_IMMATERIAL = frozenset(["dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "sparse_grad"])


@dataclass(frozen=True)
class Site:
    """For the few operators whose meaning depends on what PyTorch saw while tracing."""

    node: Any
    look_up: Callable[[Any], Any]  # what an earlier node became
    size_of: Callable[[Any], Dim]  # one of PyTorch's symbolic integers
    symbols: Mapping[str, Dim]
    unrolls: bool = False  # whether a fixed number of time steps is to be spelled out


class Converter:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        parameters = inspect.signature(function).parameters.values()
        self.keywords = {parameter.name for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY}

    def __call__(self, schema: Any, arguments: Mapping[str, Any], result: DType | None, site: Site) -> Any:
        positional = [arguments[formal.name] for formal in schema.arguments if not formal.kwarg_only]
        if any(isinstance(arguments[f.name], Real) and "float" in str(f.type) for f in schema.arguments):
            raise UnsupportedError("one of its settings is known only at run time")
        named = {"result": result, "site": site}
        for formal in schema.arguments:
            if formal.kwarg_only:
                given = named[formal.name] = arguments[formal.name]
                if formal.name not in self.keywords | _IMMATERIAL and given != formal.default_value:
                    raise UnsupportedError(f"the argument {formal.name!r} is not supported")
        return self.function(*positional, **{name: named[name] for name in self.keywords if name in named})


CONVERTERS: dict[str, Converter] = {}


def aten(names: str, *settings: Any) -> Callable[[Function], Function]:
    """Serve operators, as in "relu add.Tensor", with a function that takes `settings` before their arguments.

    A name without an overload stands for the default one.
    """

    def register(function: Function) -> Function:
        for name in names.split():
            assert f"aten::{name}" not in CONVERTERS, f"{name} has two converters"
            CONVERTERS[f"aten::{name}"] = Converter(partial(function, *settings))
        return function

    return register
