"""Interpreters take feeds that no one engine can. This builds an engine for each kind of feed that comes."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from planish import compiler
from planish.engine import Engine
from planish.errors import InputError, ModelError
from planish.frontends.onnx.declarations import declared
from planish.frontends.onnx.library import opsets_of, schema_of
from planish.frontends.onnx.reading import ModelFile
from planish.frontends.onnx.scope import initializers_of
from planish.interface.feeds import as_array

_MOST_ENGINES = 8
# Of the operands after these, only the types and shapes matter.
_OPERANDS_READ = {"Shape": 0, "Size": 0, "CastLike": 1}


@dataclass(frozen=True)
class _Variant:
    untied: frozenset[str] = frozenset()  # names of dimensions that stand for several sizes
    ranks: tuple[tuple[str, int], ...] = ()  # of the inputs that declare none
    overridden: frozenset[str] = frozenset()  # initializers that the feed replaces
    pinned: tuple[tuple[str, tuple[int, ...], bytes], ...] = ()  # the inputs that choose axes, with their values


class Variants:
    """The engines of one model. `plain` is the first, or None if a feed must be seen before any build."""

    def __init__(self, file: ModelFile, threads: int | None) -> None:
        model, self._threads = file.model, threads
        self._engines: dict[_Variant, Engine] = {}
        self._lock = threading.Lock()
        self._defaults = {value.name for value in model.graph.input} & set(initializers_of(model.graph))
        types = {value.name: declared(value.type) for value in model.graph.input}
        self._tensors = {name: type for name, type in types.items() if type.is_tensor}
        self._required = [name for name in types if name not in self._defaults]
        self._choosing_axes = _behind_axes(model)
        self._always_untied: frozenset[str] = frozenset()
        self.plain: Engine | None = None
        needed = {name: type.shape for name, type in self._tensors.items() if name not in self._defaults}
        waits = None in needed.values() or not self._choosing_axes.isdisjoint(needed)
        uses = Counter(size for shape in needed.values() for size in shape or () if isinstance(size, str))
        tied = frozenset(name for name, count in uses.items() if count > 1)
        self._reopen = file.kept() if waits or tied or self._defaults else None
        if waits:
            return
        try:
            self.plain = self._build(file, _Variant())
        except ModelError:  # sizes with one name may be bound to differ
            if not tied:
                raise
            self._always_untied = tied
            self.plain = self._build(file, _Variant(tied))
        self._engines[_Variant(self._always_untied)] = self.plain

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(feed, Mapping):
            raise InputError(f"a feed is a dict from input names to arrays, not a {type(feed).__name__}.")
        rest, untied, ranks, pinned = dict(feed), set(self._always_untied), [], []
        sizes: dict[str, int] = {}
        for name, type_ in self._tensors.items():
            if name not in feed:
                if name in self._defaults:
                    continue
                hint = f"The feed has {list(feed)}, and the inputs are {self._required}."
                raise InputError(f"input {name!r} is missing.", hint)
            array = rest[name] = as_array(name, type_.dtype, feed[name])
            if name in self._choosing_axes and array.dtype != object:
                pinned.append((name, array.shape, rest.pop(name).tobytes()))
            elif type_.shape is None:
                ranks.append((name, array.ndim))
            elif len(type_.shape) == array.ndim:
                named = [(dim, size) for dim, size in zip(type_.shape, array.shape) if isinstance(dim, str)]
                untied.update(dim for dim, size in named if sizes.setdefault(dim, size) != size)
        overridden = frozenset(self._defaults.intersection(feed))
        return self._engine(_Variant(frozenset(untied), tuple(ranks), overridden, tuple(pinned))).run(rest)

    def _engine(self, variant: _Variant) -> Engine:
        if engine := self._engines.get(variant):
            return engine
        with self._lock:
            if variant not in self._engines:
                assert self._reopen
                engine = self._build(self._reopen(), variant)
                if len(self._engines) == _MOST_ENGINES:
                    del self._engines[next(key for key, old in self._engines.items() if old is not self.plain)]
                self._engines[variant] = engine
            return self._engines[variant]

    def _build(self, file: ModelFile, variant: _Variant) -> Engine:
        self._edit(file.model.graph, variant)
        constant = (self._defaults - variant.overridden) | {name for name, _, _ in variant.pinned}
        ranks = dict(variant.ranks)
        shapes = {
            name: [
                f"{name}[{axis}]" if size is None or size in variant.untied else size
                for axis, size in enumerate(type.shape or [None] * ranks.get(name, 0))
            ]
            for name, type in self._tensors.items()
            if name not in constant
        }
        return compiler.compile(file, shapes=shapes, threads=self._threads)

    def _edit(self, graph: onnx.GraphProto, variant: _Variant) -> None:
        for tensor in [tensor for tensor in graph.initializer if tensor.name in variant.overridden]:
            graph.initializer.remove(tensor)
        for sparse in [sparse for sparse in graph.sparse_initializer if sparse.values.name in variant.overridden]:
            graph.sparse_initializer.remove(sparse)
        for name, shape, data in variant.pinned:
            array = np.frombuffer(data, self._tensors[name].dtype).reshape(shape)
            graph.initializer.append(onnx.numpy_helper.from_array(array, name))


def _behind_axes(model: onnx.ModelProto) -> set[str]:
    """Find the values whose elements go into an operand that chooses axes, and so must be constant."""
    found: set[str] = set()
    opsets = opsets_of(model)
    for node in reversed(model.graph.node):
        if schema := schema_of(node, opsets):
            found.update(name for name, formal in zip(node.input, schema.inputs) if formal.name in ("axes", "axis"))
        if not found.isdisjoint(filter(None, node.output)):
            found.update(node.input[: _OPERANDS_READ.get(node.op_type)])
    return found
