"""What a module's Python holds at one moment, so that a call's changes can be found and undone."""

from __future__ import annotations

import dis
import functools
import inspect
import random
import site
import sys
import sysconfig
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

Items = dict[Any, Any]

# Other objects of the standard library, such as loggers and queues, belong to the process and not to a model.
_PLAIN_MODULES = "types", "argparse", "collections"
_INSTALLED = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), *site.getsitepackages(), "<frozen")
# A module keeps these attributes in dicts of their own.
_REGISTRIES = "_parameters", "_buffers", "_modules"


@dataclass
class Table:
    """Anything that holds objects by keys: a container, an object's attributes, or a function's variables."""

    read: Callable[[], Items]
    write: Callable[[Items], None]
    name: Callable[[Any], str]  # of the item with a key
    is_sequence: bool = False

    def __post_init__(self) -> None:
        self.saved = self.read()

    def changed_keys(self) -> list[Any]:
        now = self.read()
        if len(now) == len(self.saved) and all(a is b for a, b in zip(now.values(), self.saved.values())):
            return [key for key, old in zip(now, self.saved) if key != old]
        return [key for key in self.saved | now if self.saved.get(key, self) is not now.get(key, self)] or list(now)


@dataclass
class Generator:
    """Of Python's or NumPy's random numbers."""

    name: str
    read: Callable[[], Any]
    write: Callable[[Any], None]
    draw: Callable[[int], Any]  # so many numbers from 0 to 1

    def __post_init__(self) -> None:
        self.saved = self.read()

    @staticmethod
    def of(name: str, source: Any) -> Generator:
        if isinstance(source, np.random.Generator):
            bits = source.bit_generator
            return Generator(name, lambda: bits.state, functools.partial(setattr, bits, "state"), source.random)
        if hasattr(source, "get_state"):
            return Generator(name, lambda: source.get_state(legacy=False), source.set_state, source.random)
        return Generator(name, source.getstate, source.setstate, lambda count: [source.random() for _ in range(count)])

    def has_moved(self) -> bool:
        return not _is_same(self.read(), self.saved)


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return all(_is_same(a[key], b[key]) for key in a)
    return np.array_equal(a, b) if isinstance(a, np.ndarray) else bool(a == b)


class Snapshot:
    """Covers what a module reaches: attributes, containers, and the variables of code that is not installed.

    With `contents`, it also has a copy of each tensor and array.
    """

    def __init__(self, module: Any, contents: bool = True) -> None:
        self.tables: list[Table] = []
        self.generators = [Generator.of("random", random), Generator.of("numpy.random", np.random)]
        self.literals: set[float] = set()  # the numbers in the code
        self._copies: dict[int, tuple[str, Any, Any, Any]] = {}  # each with its name, itself, and its memory
        self._torch_state = generator_states()
        seen, pending = dict[int, Any](), deque([("self", module)])
        while pending:
            name, item = pending.popleft()
            if isinstance(item, str | bytes | int | float | None) or id(item) in seen:
                continue
            seen[id(item)] = item
            if isinstance(item, torch.Tensor | np.ndarray):
                if contents:
                    self._copy(name, item)
            else:
                pending += self._parts(name, item)

    def changes(self) -> list[str]:
        """The names of the variables and generators that are no longer as they were."""
        names = [table.name(keys[0]) for table in self.tables if (keys := table.changed_keys())]
        names += [f"{name}.data" for name, x, memory, _ in self._copies.values() if _has_left(x, memory)]
        names += [name for name, x, _, copy in self._copies.values() if isinstance(x, np.ndarray) and _differs(x, copy)]
        return names + [f"the state of {each.name}" for each in self.generators if each.has_moved()]

    def copy_of(self, tensor: Any) -> Any:
        """The tensor as it was. Nothing may write to it."""
        return self._copies[id(tensor)][3] if id(tensor) in self._copies else tensor

    def restore(self, unread: Collection[int] = ()) -> None:
        """Puts everything back. The tensors whose ids are `unread` are trusted to hold what they did."""
        for table in self.tables:
            if table.changed_keys():
                table.write(table.saved)
        for generator in self.generators:
            generator.write(generator.saved)
        set_generator_states(self._torch_state)
        for _, x, memory, copy in self._copies.values():
            if isinstance(x, np.ndarray):
                if _differs(x, copy):
                    x[...] = copy
                continue
            with torch.inference_mode(x.is_inference()):
                if _has_left(x, memory):
                    x.data = memory
                if id(x) not in unread and not memory.equal(copy):
                    with suppress(RuntimeError):  # it is expanded, so nothing wrote to it, and differs by a NaN
                        memory.copy_(copy)

    def _copy(self, name: str, x: Any) -> None:
        if type(x) is np.ndarray and x.flags.writeable:
            self._copies[id(x)] = name, x, x, x.copy()
        elif (
            type(x) in (torch.Tensor, torch.nn.Parameter)
            and x.layout == torch.strided
            and not (x.is_meta or x.is_nested or x.is_quantized)
        ):
            self._copies[id(x)] = name, x, x.data, x.data.clone()

    def _parts(self, name: str, item: Any) -> Iterator[tuple[str, Any]]:
        """Records an object's own tables, and gives what they and it refer to."""
        if isinstance(item, random.Random | np.random.RandomState | np.random.Generator):
            self.generators += [] if isinstance(item, random.SystemRandom) else [Generator.of(name, item)]
            return
        if isinstance(item, tuple):
            yield from ((f"{name}[{index}]", part) for index, part in enumerate(item))
        elif isinstance(item, types.MethodType):
            yield from ((name, item.__func__), (name, item.__self__))
        elif isinstance(item, functools.partial):
            yield from ((name, item.func), (name, item.args), (name, item.keywords))
        elif isinstance(item, staticmethod | classmethod | property):
            yield name, item.fget if isinstance(item, property) else item.__func__
        elif isinstance(item, types.FunctionType):
            yield from ((name, item.__defaults__), (name, getattr(item, "__wrapped__", None)))
            self.literals.update(x for code in _own_code(item) for x in code.co_consts if type(x) in (int, float))
        elif not isinstance(item, type):
            yield from ((kind.__name__, kind) for kind in type(item).__mro__ if _is_own_class(kind))
        for table in _tables_of(name, item):
            self.tables.append(table)
            yield from ((table.name(key), part) for key, part in table.saved.items())


def _differs(array: Any, copy: Any) -> bool:
    return bool(array.tobytes() != copy.tobytes())


def _has_left(x: Any, memory: Any) -> bool:
    """Whether a tensor has been given other memory, through `.data`."""
    return x is not memory and not (x.dtype == memory.dtype and x.is_set_to(memory))


def generator_states() -> list[Any]:
    """Those of PyTorch's own generators."""
    return [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())]


def set_generator_states(states: list[Any]) -> None:
    torch.set_rng_state(states[0])
    torch.cuda.set_rng_state_all(states[1:])


def _tables_of(name: str, item: Any) -> Iterator[Table]:
    def attribute(key: str) -> str:
        return f"{name}.{key}"

    if isinstance(item, dict):
        owner, _, last = name.rpartition(".")
        yield _dict_table(item, lambda key: f"{owner}.{key}" if last in _REGISTRIES else f"{name}[{key!r}]")
    elif isinstance(item, list | deque | set):
        yield _collection_table(item, name)
    if isinstance(item, types.FunctionType):
        if codes := _own_code(item):
            steps = (step for code in codes for step in dis.get_instructions(code))
            yield _globals_table(item.__globals__, [step.argval for step in steps if step.opname.endswith("_GLOBAL")])
            yield _dict_table(vars(item), attribute)
            yield _cells_table(dict(zip(item.__code__.co_freevars, item.__closure__ or ())))
    elif isinstance(item, type):
        if _is_own_class(item):
            yield _attribute_table(item, lambda: dict(vars(item)), attribute)
    elif _is_data(item):
        if isinstance(attributes := getattr(item, "__dict__", None), dict):
            yield _dict_table(attributes, attribute)
        kinds = [kind for kind in type(item).__mro__ if "__slots__" in vars(kind)]
        if slots := [key for kind in kinds for key, x in vars(kind).items() if inspect.ismemberdescriptor(x)]:
            yield _attribute_table(item, lambda: {x: getattr(item, x) for x in slots if hasattr(item, x)}, attribute)


def _is_data(item: Any) -> bool:
    package = type(item).__module__.partition(".")[0]
    if package in ("torch", "planish"):
        return isinstance(item, torch.nn.Module)
    is_standard = package in sys.stdlib_module_names and package != "__main__"
    return package in _PLAIN_MODULES if is_standard else not isinstance(item, types.ModuleType)


def _is_own_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return not file.startswith(_INSTALLED) if file else kind.__module__ == "__main__"


def _own_code(function: types.FunctionType) -> list[types.CodeType]:
    """With that of the functions within it, and none if it is installed. A library's globals are not a model's."""
    codes = [] if function.__code__.co_filename.startswith(_INSTALLED) else [function.__code__]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
    return codes


def _dict_table(held: Items, name: Callable[[Any], str]) -> Table:
    base: Any = OrderedDict if isinstance(held, OrderedDict) else dict  # a subclass may do anything

    def write(items: Items) -> None:
        is_in_order = [key for key in base.keys(held) if key in items] == list(items)
        for key in [key for key in base.keys(held) if not (is_in_order and key in items)]:
            base.__delitem__(held, key)
        for key, item in items.items():
            base.__setitem__(held, key, item)

    return Table(lambda: dict(base.items(held)), write, name)


def _collection_table(held: Any, name: str) -> Table:
    def write(items: Items) -> None:
        held.clear()
        (held.update if isinstance(held, set) else held.extend)(items.values())

    return Table(lambda: dict(enumerate(held)), write, lambda _: name, is_sequence=not isinstance(held, set))


def _globals_table(held: Items, names: list[str]) -> Table:
    return Table(lambda: {name: held[name] for name in names if name in held}, held.update, str)


def _cells_table(cells: dict[str, Any]) -> Table:
    def read() -> Items:
        return {name: cell.cell_contents for name, cell in cells.items() if cell != types.CellType()}

    def write(items: Items) -> None:
        for name, item in items.items():
            cells[name].cell_contents = item

    return Table(read, write, str)


def _attribute_table(holder: Any, read: Callable[[], Items], name: Callable[[Any], str]) -> Table:
    base: Any = type if isinstance(holder, type) else object  # past a frozen dataclass's guard

    def write(items: Items) -> None:
        for key in (now := read()):
            if key not in items:
                base.__delattr__(holder, key)
        for key, item in items.items():
            if now.get(key, now) is not item:
                base.__setattr__(holder, key, item)

    return Table(read, write, name)
