"""A copy of a module that shares its weights. A build traces and tries copies, so it has nothing to put back.

The copy reaches beyond attributes, to the classes, functions and global variables of code that is not installed. That
code then counts and draws in variables of its own, while other threads go on with the real ones.
"""

import abc
import ast
import copy
import dis
import enum
import functools
import gc
import itertools
import random
import site
import sys
import sysconfig
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from planish.frontends.torch.checking.recording import has_storage, manual_seed
from planish.frontends.torch.checking.tables import GENERATORS, Items, Table, globals_table, is_a, tables_of

GLOBAL_GENERATORS = {"random": vars(random)["_inst"], "numpy.random": vars(np.random.mtrand)["_rand"]}

_ATOMS = {str, bytes, int, float, bool, type(None)}
_INSTALLED = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), *site.getsitepackages())
# Of libraries, only the ways to their generators are copied. None stands for all names.
_WAYS_TO_GENERATORS = {"random": None, "numpy.random": None, "numpy": {"random"}, "torch": {"manual_seed"}}
# Other objects of the standard library, such as loggers and queues, belong to the process and not to a model.
_PLAIN_MODULES = "abc", "argparse", "collections", "typing"
_NATIVE_BASES = OrderedDict, defaultdict, dict, list, set, deque, types.SimpleNamespace, threading.local, object
_LOCKS = type(threading.Lock()), type(threading.RLock()), threading.Condition
_CACHED = type(functools.cache(id))


class Sharing(enum.IntEnum):
    """What a copy shares with its module, beside weights. The more it shares, the surer it is to act alike."""

    NOTHING = 0
    GLOBALS = 1  # classes, global variables, and whatever these reach
    EVERYTHING = 2


class _Recipe(NamedTuple):
    """How to make an object's copy from those of its parts. What its tables hold is filled in afterwards."""

    make: Callable[..., Any]
    parts: Sequence[Any] = ()
    has_tables: bool = True


class Copy:
    """`convert` gives what the copy's tensors hold. By default they share their memory with the module's."""

    def __init__(self, module: Any, sharing: Sharing, convert: Callable[[Any], Any] = lambda x: x) -> None:
        self.tables: list[Table] = []  # nobody else sees these, so they may be written to
        self.numbers: set[float] = set()  # those in the code, and the limits of deques
        self._convert, self._copies = convert, dict[int, Any]()
        self._found: dict[int, tuple[str, Any, _Recipe, list[Table]]] = {}  # each object, with its name
        self._spaces: dict[int, tuple[Items, set[str]]] = {}  # each dict of globals, with the names that code uses
        self._walk(module if sharing < Sharing.EVERYTHING else None)
        if sharing == Sharing.GLOBALS:
            self._share_globals()
        self._modules = {key: types.ModuleType("") for key in self._spaces}
        self.module = self._of(module)
        for key, (space, names) in self._spaces.items():
            vars(self._modules[key]).update(space)
            self._fill([globals_table(space, names)], [globals_table(vars(self._modules[key]), names)])
        for name, item, recipe, tables in self._found.values():
            self._fill(tables, list(tables_of(name, self._of(item))) if recipe.has_tables else [])
        self.generators = [item for item in self._copies.values() if is_a(item, *GENERATORS)]

    def changes(self) -> list[str]:
        """The names of the variables and generators that are no longer as they were."""
        return [table.name(keys[0]) for table in self.tables if (keys := table.changed_keys())]

    def _walk(self, module: Any) -> None:
        pending, modules, looked_up = deque([("self", module)]), dict[Any, None](), set[str]()
        while pending:
            name, item = pending.popleft()
            if is_a(item, types.ModuleType):
                modules[item] = None
            elif id(item) not in self._found and (recipe := self._recipe(item)):
                name = next((key for key, each in GLOBAL_GENERATORS.items() if each is item), name)
                name = item.__name__ if is_a(item, type) else name
                is_whole = not recipe.has_tables or is_a(item, np.ndarray, *GENERATORS)
                tables = [] if is_whole else list(tables_of(name, item))
                self._found[id(item)] = name, item, recipe, tables
                labels = item.__code__.co_freevars if is_a(item, types.FunctionType) else ()
                pending += zip(itertools.chain(labels, itertools.repeat(name)), recipe.parts)
                pending += _held(tables)
                if is_a(item, types.FunctionType) and _is_own(item.__globals__.get("__name__")):
                    variables, names, numbers = _read_code(item.__code__)
                    pending += self._use(item.__globals__, variables | {"__name__"})
                    looked_up |= names
                    self.numbers |= numbers
            for each in () if pending else modules:  # only now is it known what code may look up in them
                ways = _WAYS_TO_GENERATORS.get(each.__name__, None if _is_own(each.__name__) else set())
                if names := looked_up if ways is None else looked_up & ways:
                    pending += self._use(vars(each), names)

    def _use(self, space: Items, names: set[str]) -> list[tuple[str, Any]]:
        """Notes that code uses these globals, and gives those that are new."""
        _, used = self._spaces.setdefault(id(space), (space, set()))
        new = _held([globals_table(space, sorted(names - used))])
        used |= names
        return new

    def _share_globals(self) -> None:
        """Also shares what anything shared refers to, which would else meet both an object and its copy."""
        found = self._found.values()
        pending = [x for _, x, _, _ in found if is_a(x, type) or _is_registered(x)]
        pending += [space.get(name) for space, names in self._spaces.values() for name in names]
        pending += [x for _, _, _, tables in found for _, x in _held(tables) if id(x) not in self._found]
        self._spaces, seen = {}, dict[int, Any]()
        while pending:
            if entry := self._found.pop(id(item := pending.pop()), None):
                pending += [*entry[2].parts, *(part for _, part in _held(entry[3]))]
            elif id(item) not in seen and not is_a(item, type, types.ModuleType, types.FunctionType, types.FrameType):
                pending += gc.get_referents(item)
            seen[id(item)] = item

    def _of(self, item: Any) -> Any:
        """The copy of an object, whose tables may still be empty."""
        if is_a(item, types.ModuleType):
            return self._modules.get(id(vars(item)), item)
        if id(item) in self._found and id(item) not in self._copies:
            recipe = self._found[id(item)][2]
            parts = list(map(self._of, recipe.parts))
            is_kept = parts and not recipe.has_tables and all(a is b for a, b in zip(parts, recipe.parts))
            self._copies[id(item)] = item if is_kept else recipe.make(*parts)
        return self._copies.get(id(item), item)

    def _key_of(self, key: Any) -> Any:
        """Gives the key for a dict's copy. One that is hashed by its contents stays, as its copy may still be empty."""
        if type(key) is int and key in self._found:
            return id(self._of(self._found[key][1]))
        if type(key) is tuple:
            return tuple(map(self._key_of, key))
        return self._of(key) if type(key).__hash__ in (object.__hash__, torch.Tensor.__hash__) else key

    def _fill(self, theirs: list[Table], ours: list[Table]) -> None:
        for source, table in zip(theirs, ours):
            is_plain = {*map(type, source.saved.values())} <= _ATOMS and {*map(type, source.saved)} <= {str}
            table.write(source.saved if is_plain else {self._key_of(k): self._of(x) for k, x in source.saved.items()})
            table.saved = table.read()
        self.tables += ours

    def _recipe(self, item: Any) -> _Recipe | None:
        """None for what is shared."""
        kind = type(item)
        if recipe := _generator_recipe(item) or _wrapper_recipe(item):
            return recipe
        if kind is types.FunctionType and (_is_own(item.__globals__.get("__name__")) or _is_local_closure(item)):
            parts = *(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__
            return _Recipe(functools.partial(self._new_function, item), parts)
        if kind in (type, abc.ABCMeta) and _is_own_class(item):
            return _Recipe(functools.partial(_new_class, item), item.__bases__)
        if kind in (torch.Tensor, torch.nn.Parameter) and has_storage(item):
            return _Recipe(lambda: self._new_tensor(item))
        if kind is types.CellType or (kind is np.ndarray and item.flags.writeable):
            return _Recipe(types.CellType if kind is types.CellType else functools.partial(item.copy, "K"))
        if is_a(item, deque):
            self.numbers.add(item.maxlen or 0)
        return _Recipe(functools.partial(_new_object, item), [kind]) if _is_data(item) else None

    def _new_function(self, function: Any, *parts: Any) -> Any:
        module = self._modules.get(id(function.__globals__))
        space = vars(module) if module else function.__globals__
        new = types.FunctionType(function.__code__, space, None, parts[-2], parts[:-2])
        new.__kwdefaults__ = parts[-1]
        for key in "__module__", "__name__", "__qualname__":
            setattr(new, key, getattr(function, key))
        return new

    def _new_tensor(self, x: Any) -> Any:
        with torch.inference_mode(x.is_inference()):
            new = self._convert(x.data)
            return torch.nn.Parameter(new, x.requires_grad) if is_a(x, torch.nn.Parameter) else new


def _held(tables: Iterable[Table]) -> list[tuple[str, Any]]:
    pairs = ((table, key, item) for table in tables for key, item in table.saved.items())
    return [(table.name(key), x) for table, key, item in pairs for x in (key, item) if type(x) not in _ATOMS]


class _Count(types.SimpleNamespace):
    """An `itertools.count` whose number can be read and written."""

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> Any:
        self.number += self.step
        return self.number - self.step


def _generator_recipe(item: Any) -> _Recipe | None:
    """For sources of numbers. Those that hide their state get a stand-in that can be wound forward."""
    if type(item) is itertools.count:
        with suppress(ValueError):  # it counts fractions or decimals
            numbers = ast.literal_eval(repr(item).removeprefix("count").replace(")", ", 1)"))
            return _Recipe(lambda: _Count(number=numbers[0], step=numbers[1]))
    if is_a(item, *GENERATORS):
        return _Recipe(random.Random if is_a(item, random.SystemRandom) else lambda: copy.deepcopy(item))
    if item is np.random.seed:
        return _Recipe(lambda generator: generator.seed, [GLOBAL_GENERATORS["numpy.random"]], False)
    if item is np.random.default_rng:
        return _Recipe(lambda spare: lambda seed=None: spare if seed is None else item(seed), [item()], False)
    return _Recipe(lambda: manual_seed, (), False) if item is torch.manual_seed else None


def _wrapper_recipe(item: Any) -> _Recipe | None:
    """For what only refers to other objects, and always to the same ones."""
    kind, recipe = type(item), functools.partial(_Recipe, has_tables=False)
    if item is not None and (kind is tuple or (is_a(item, tuple) and hasattr(kind, "_make"))):
        return recipe(lambda *parts: tuple.__new__(kind, parts), item)
    if kind is types.MethodType:
        return recipe(kind, [item.__func__, item.__self__])
    if kind is types.BuiltinMethodType and not is_a(item.__self__, types.ModuleType):
        return recipe(lambda holder: getattr(holder, item.__name__), [item.__self__])
    if kind in (staticmethod, classmethod, property):
        return recipe(kind, [item.fget, item.fset, item.fdel] if kind is property else [item.__func__])
    if kind is functools.partial:
        names, parts = list(item.keywords), [item.func, item.args, *item.keywords.values()]
        return _Recipe(lambda function, args, *values: kind(function, *args, **dict(zip(names, values))), parts)
    if kind is _CACHED:  # the copy begins empty, and keeps the tensors of a trace out of the real one
        return recipe(functools.lru_cache(**item.cache_parameters()), [item.__wrapped__])
    if kind is weakref.ref:
        return recipe(kind, [item()])
    if kind not in weakref.ProxyTypes:
        return None
    with suppress(ReferenceError):
        return recipe(weakref.proxy, [item.__sizeof__.__self__])
    return recipe(object)  # export fails on a dead proxy, even if the module never looks at it


def _new_class(kind: Any, *bases: type) -> Any:
    # The first base keeps the others from hearing of their new subclass.
    quiet = type("Quiet", (), {"__slots__": (), "__init_subclass__": lambda *_, **__: None})
    slots = {key: x for key, x in vars(kind).items() if key == "__slots__"}
    return type(kind)(kind.__name__, (quiet, *bases), {"__qualname__": kind.__qualname__, **slots})


def _new_object(item: Any, kind: Any) -> Any:
    base: Any = next(base for base in _NATIVE_BASES if is_a(item, base))
    new = base.__new__(kind)
    if base is deque:
        deque.__init__(new, (), item.maxlen)
    elif base is defaultdict:
        new.default_factory = item.default_factory
    return new


def _is_data(item: Any) -> bool:
    """Whether an object is no more than what its tables hold, and may exist twice."""
    kind = type(item)
    if hasattr(kind, "__del__") or is_a(item, enum.Enum) or kind is object:
        return False
    for base in (base for base in kind.__mro__ if base not in (*_NATIVE_BASES, _Count)):
        package = str(base.__module__).partition(".")[0]
        is_standard = package in sys.stdlib_module_names and package not in (*_PLAIN_MODULES, "__main__")
        is_machinery = is_standard or package in ("torch", "planish")
        if _is_native(base) or (is_machinery and not is_a(item, torch.nn.Module)):
            return False
    # A library's object that has a lock, such as a pool of connections, is meant to be shared.
    is_locked = kind.__dictoffset__ and any(is_a(x, *_LOCKS) for x in list(vars(item).values()))
    return not is_locked or _is_own(kind.__module__) or is_a(item, torch.nn.Module)


def _is_native(kind: type) -> bool:
    is_immutable = kind.__flags__ & (1 << 8)  # Py_TPFLAGS_IMMUTABLETYPE
    return bool(is_immutable) or is_a(vars(kind).get("__new__"), types.BuiltinFunctionType)


def _is_own(name: Any) -> bool:
    """Whether a Python module is the user's own. A library's globals are not a model's."""
    file = getattr(sys.modules.get(name), "__file__", None)
    if str(name).partition(".")[0] in ("torch", "planish"):
        return False
    return file.endswith(".py") and not file.startswith(_INSTALLED) if file else name == "__main__"


def _is_own_class(kind: type) -> bool:
    """Containers and errors pass between a module and its caller, so their classes are shared."""
    is_passed = kind in pytree.SUPPORTED_NODES or issubclass(kind, tuple | BaseException)
    return not is_passed and any(_is_own(base.__module__) for base in kind.__mro__)


def _is_registered(item: Any) -> bool:
    """Whether it is in one of the weak dicts or sets of the standard library."""
    callbacks = (ref.__callback__ for ref in weakref.getweakrefs(item) if is_a(ref, weakref.ref))
    return any(getattr(callback, "__module__", None) in ("weakref", "_weakrefset") for callback in callbacks)


def _is_local_closure(function: Any) -> bool:
    is_public = getattr(sys.modules.get(function.__module__), function.__name__, None) is function
    return bool(function.__closure__) and not is_public


@functools.lru_cache(1024)
def _read_code(code: types.CodeType) -> tuple[set[str], set[str], set[float]]:
    """Gives the global variables, all names, and the numbers in a function, and in the functions within it."""
    codes = [code]
    for each in codes:
        codes += [inner for inner in each.co_consts if isinstance(inner, types.CodeType)]
    variables = {step.argval for each in codes for step in dis.get_instructions(each) if "_GLOBAL" in step.opname}
    numbers = {x for each in codes for x in each.co_consts if type(x) in (int, float)}
    return variables, {name for each in codes for name in each.co_names}, numbers
