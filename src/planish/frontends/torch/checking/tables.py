"""Reading and writing what a Python object holds, in one way for all kinds of object."""

import copy
import inspect
import operator
import random
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

Items = dict[Any, Any]

GENERATORS = random.Random, np.random.RandomState, np.random.Generator
# A module keeps these attributes in dicts of their own.
_REGISTRIES = "._parameters", "._buffers", "._modules"
# A class makes these itself, and a copy of one must not register itself anywhere.
_NOT_COPIED = "__dict__", "__weakref__", "__slots__", "_abc_impl", "__init_subclass__"
_MOST_ELEMENTS = 1 << 16


@dataclass
class Table:
    """Anything that holds objects by keys: a container, an object's attributes, or a function's variables."""

    read: Callable[[], Items]
    write: Callable[[Items], object]  # leaves other keys alone, except in a sequence
    name: Callable[[Any], str]  # of the item with a key
    is_sequence: bool = False

    def __post_init__(self) -> None:
        self.saved = self.read()

    def changed_keys(self) -> list[Any]:
        now, old = self.read(), self.saved
        if len(now) == len(old) and all(map(operator.is_, [*now, *now.values()], [*old, *old.values()])):
            return []
        changed = [key for key, item in now.items() if not _is_same(old.get(key, self), item)]
        return changed or [key for key, new in zip(old, [*now, *[self] * len(old)]) if not _is_same(key, new)]


def _is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    return bool(a.tobytes() == b.tobytes() if type(a) is np.ndarray else type(a) in (int, float) and a == b)


def is_a(item: Any, *kinds: Any) -> bool:
    """Tests an object's type without running its code, which `isinstance` does, and which fails for a dead proxy."""
    return issubclass(type(item), kinds)


def tables_of(name: str, item: Any) -> Iterator[Table]:
    def attribute(key: str) -> str:
        return f"{name}.{key}"

    def entry(key: Any) -> str:
        shown = repr(key) if is_a(key, str, int) else "..."
        return f"{name.rpartition('.')[0]}.{key}" if name.endswith(_REGISTRIES) else f"{name}[{shown}]"

    def single(shown: str, read: Callable[[], Any], write: Callable[[Any], object] = id) -> Table:
        return Table(lambda: {"": read()}, lambda items: write(items[""]), lambda _: shown)

    if is_a(item, type):
        own = [key for key, x in vars(item).items() if key in _NOT_COPIED or inspect.ismemberdescriptor(x)]
        yield _attribute_table(item, lambda: {k: x for k, x in dict(vars(item)).items() if k not in own}, attribute)
    elif is_a(item, types.CellType):
        yield _attribute_table(item, lambda: _attributes(item, ["cell_contents"]), lambda _: name)
    elif is_a(item, *GENERATORS):
        yield single(f"the state of {name}", lambda: copy.deepcopy(item).random())
    else:
        if is_a(item, np.ndarray) and item.size <= _MOST_ELEMENTS:
            yield single(name, item.copy, lambda values: np.copyto(item, values, "unsafe"))
        elif is_a(item, torch.Tensor):
            yield single(attribute("data"), item.untyped_storage)
        elif is_a(item, dict):
            yield _dict_table(item, entry)
        elif is_a(item, set):
            yield Table(lambda: dict.fromkeys(item), item.update, lambda _: name)
        elif is_a(item, list, deque):
            yield _sequence_table(item, name)
        if (type(item).__dictoffset__ and type(item) is not OrderedDict) or is_a(item, threading.local):
            yield _dict_table(vars(item), attribute)
        kinds = [kind for kind in type(item).__mro__ if "__slots__" in vars(kind)]
        if slots := [key for kind in kinds for key, x in vars(kind).items() if inspect.ismemberdescriptor(x)]:
            yield _attribute_table(item, lambda: _attributes(item, slots), attribute)


def globals_table(held: Items, names: Collection[str]) -> Table:
    return Table(lambda: {name: held[name] for name in names if name in held}, held.update, str)


def _dict_table(held: Items, name: Callable[[Any], str]) -> Table:
    base: Any = OrderedDict if is_a(held, OrderedDict) else dict  # a subclass may do anything
    return Table(lambda: dict(base.items(held)), lambda new: [base.__setitem__(held, *x) for x in new.items()], name)


def _sequence_table(held: Any, name: str) -> Table:
    base: Any = list if is_a(held, list) else deque

    def write(items: Items) -> None:
        base.clear(held)
        base.extend(held, items.values())

    return Table(lambda: dict(enumerate(base.__iter__(held))), write, lambda _: name, is_sequence=True)


def _attribute_table(holder: Any, read: Callable[[], Items], name: Callable[[Any], str]) -> Table:
    base: Any = type if is_a(holder, type) else object  # past a frozen dataclass's guard
    return Table(read, lambda items: [base.__setattr__(holder, *pair) for pair in items.items()], name)


def _attributes(holder: Any, keys: Collection[str]) -> Items:
    found = {}
    for key in keys:
        with suppress(AttributeError, ValueError):  # an empty slot or cell
            found[key] = object.__getattribute__(holder, key)
    return found
