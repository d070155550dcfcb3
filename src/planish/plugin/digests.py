"""A digest of a plugin's code, which is the same in every process and changes when the code is edited."""

import dis
import hashlib
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# Where wrappers, such as a cache or a JIT compiler, keep their function.
_WRAPPED = ("__wrapped__", "fn", "py_func")


def digest_of(functions: Iterable[Callable[..., Any]]) -> str:
    """It follows the helpers and constants that the functions name, but does not enter other people's packages.

    What can change while a program runs, such as a list or a counter, is left out.
    """
    roots = list(functions)
    walk = _Walk({_package(function) for function in roots})
    facts = list(walk.facts(tuple(roots)))
    for item in walk.found:  # which grows meanwhile
        facts += walk.contents(item)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _package(item: object) -> str:
    name = item.__name__ if isinstance(item, ModuleType) else getattr(item, "__module__", None)
    return str(name).partition(".")[0]


class _Walk:
    def __init__(self, packages: set[str]) -> None:
        self.packages = packages
        self.found: list[object] = []
        self.numbers: dict[int, int] = {}  # by identity

    def is_foreign(self, item: object) -> bool:
        package = _package(item)
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        installed = package == "planish" or package in sys.stdlib_module_names or file.startswith(_INSTALLED)
        return installed and package not in self.packages

    def facts(self, item: Any, names: Iterable[str] = ()) -> Iterator[object]:
        """`names` are those that the code at hand might look up in a module."""
        if item is None or isinstance(item, int | float | complex | str | bytes | np.generic | np.dtype):
            yield repr(item)
        elif isinstance(item, tuple):
            for part in item:
                yield from self.facts(part)
        elif isinstance(item, frozenset):
            yield sorted(repr(list(self.facts(part))) for part in item)
        elif isinstance(item, ModuleType):
            yield item.__name__
            for name in () if self.is_foreign(item) else names:
                if name in vars(item):
                    yield from self.facts(vars(item)[name], [other for other in names if other != name])
        elif isinstance(item, list | dict):  # perhaps a table of tactics
            parts = item.values() if isinstance(item, dict) else item
            yield from self.facts(tuple(part for part in parts if isinstance(part, FunctionType | partial)))
        else:
            if id(item) not in self.numbers:
                self.numbers[id(item)] = len(self.found)
                self.found.append(item)
            yield self.numbers[id(item)]

    def contents(self, item: Any) -> Iterator[object]:
        match item:
            case CodeType():
                yield item.co_code, item.co_names
                yield from self.facts(item.co_consts)
            case partial():
                yield from self.facts((item.func, item.args, tuple(item.keywords.items())))
            case MethodType() | staticmethod() | classmethod():
                yield from self.facts((item.__func__, getattr(item, "__self__", None)))
            case FunctionType() | type() if self.is_foreign(item):
                yield item.__qualname__
            case FunctionType():
                yield from self.function(item)
            case type():
                members = (member for name, member in vars(item).items() if callable(member) or name.isupper())
                yield from self.facts((*members, *item.__bases__))
            case _:
                inner = getattr(item, "__dict__", {})
                yield from self.facts((type(item), *(inner[name] for name in _WRAPPED if name in inner)))

    def function(self, function: FunctionType) -> Iterator[object]:
        code = function.__code__
        steps = [step for part in _nested(code) for step in dis.get_instructions(part)]
        changing = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")}
        names = [name for part in _nested(code) for name in part.co_names if name not in changing]
        known = {name: function.__globals__[name] for name in names if name in function.__globals__}
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            with suppress(ValueError):  # it has no value yet
                known |= {} if name in changing else {name: cell.cell_contents}
        yield from self.facts((code, function.__defaults__, tuple((function.__kwdefaults__ or {}).values())))
        for value in known.values():
            yield from self.facts(value, names)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
