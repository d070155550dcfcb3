"""Walking through nested frozen dataclasses and tuples, which is what attributes, types and programs are made of."""

import dataclasses
import operator
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, TypeVar, dataclass_transform

from planish.ir.dims import Polynomial, Symbol

T = TypeVar("T")
Record = TypeVar("Record")

# The classes that an engine file may hold, by their wire names. Those names and the fields' are part of its format.
STORED: dict[str, type] = {}
WIRE_NAMES: dict[type, str] = {}


def register(kind: type[Record], wire_name: str = "") -> type[Record]:
    """Let engine files hold a class: under its own name, or under one that stays when the class is renamed."""
    name = wire_name or kind.__name__
    STORED[name], WIRE_NAMES[kind] = kind, name
    return kind


@dataclass_transform(frozen_default=True)
def stored_as(wire_name: str) -> Callable[[type[Record]], type[Record]]:
    """Make a frozen dataclass that engine files hold under this name."""
    return lambda kind: register(dataclasses.dataclass(frozen=True)(kind), wire_name)


@dataclass_transform(frozen_default=True)
def stored(kind: type[Record]) -> type[Record]:
    """`stored_as` the name that the class has."""
    return stored_as(kind.__name__)(kind)


def fields(record: object) -> dict[str, Any]:
    """Empty for what is not a record: objects that are compared by identity, and dimensions, are opaque."""
    kind: type = type(record)
    return {name: getattr(record, name) for name in _field_names(kind)}


@cache
def _field_names(kind: type) -> tuple[str, ...]:
    if not dataclasses.is_dataclass(kind) or kind in (Polynomial, Symbol) or vars(kind).get("__eq__") is None:
        return ()
    return tuple(field.name for field in dataclasses.fields(kind))


def find(record: object, kind: type[T]) -> Iterator[T]:
    """Every `kind` inside the record, outer ones first. Shared parts are visited once."""
    seen: set[int] = set()
    pending = [record]
    while pending:
        if (parts := _PARTS[type(item := pending.pop())]) is None and not isinstance(item, kind):
            continue
        if id(item) not in seen:
            seen.add(id(item))
            if isinstance(item, kind):
                yield item
            if parts:
                pending += parts(item)[::-1]


def replace(record: Record, kind: type[T], change: Callable[[T], object]) -> Record:
    """A copy with every `kind` passed through `change`, inner ones first. Shared parts stay shared."""
    done: dict[int, Any] = {}

    def visit(item: Any) -> Any:
        if (parts := _PARTS[type(item)]) is None and not isinstance(item, kind):
            return item
        if (key := id(item)) not in done:
            old = parts(item) if parts else ()
            if any(map(operator.is_not, old, new := tuple(map(visit, old)))):
                item = new if isinstance(item, tuple) else type(item)(*new)
            done[key] = change(item) if isinstance(item, kind) else item
        return done[key]

    copy: Record = visit(record)
    return copy


def symbols_in(record: object) -> frozenset[Symbol]:
    return frozenset().union(*(dim.symbols for dim in find(record, Polynomial)))


class _Parts(dict[type, Callable[[Any], tuple[Any, ...]] | None]):
    """By class, a function that lists an object's parts. A build spends much of its time here."""

    def __missing__(self, kind: type) -> Callable[[Any], tuple[Any, ...]] | None:
        if len(names := _field_names(kind)) == 1:
            self[kind] = lambda item: (getattr(item, names[0]),)
        else:
            self[kind] = operator.attrgetter(*names) if names else tuple if issubclass(kind, tuple) else None
        return self[kind]


_PARTS = _Parts()
