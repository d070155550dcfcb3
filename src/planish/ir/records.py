"""Walking through nested frozen dataclasses and tuples, which is what attributes, types and programs are made of."""

import dataclasses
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
        item = pending.pop()
        if id(item) not in seen:
            seen.add(id(item))
            if isinstance(item, kind):
                yield item
            pending.extend(reversed(_parts(item)))


def replace(record: Record, kind: type[T], change: Callable[[T], object]) -> Record:
    """A copy with every `kind` passed through `change`, inner ones first. Shared parts stay shared."""
    done: dict[int, Any] = {}

    def visit(item: Any) -> Any:
        if id(item) not in done:
            old = _parts(item)
            new = list(map(visit, old))
            result = item
            if any(a is not b for a, b in zip(old, new)):
                result = tuple(new) if isinstance(item, tuple) else type(item)(*new)
            done[id(item)] = change(result) if isinstance(result, kind) else result
        return done[id(item)]

    copy: Record = visit(record)
    return copy


def symbols_in(record: object) -> frozenset[Symbol]:
    return frozenset().union(*(dim.symbols for dim in find(record, Polynomial)))


def _parts(item: object) -> tuple[Any, ...]:
    if isinstance(item, tuple):
        return item
    kind: type = type(item)
    names = _field_names(kind)
    return tuple([getattr(item, name) for name in names]) if names else ()
