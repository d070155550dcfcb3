"""Gathering the engine file that every engine has in memory, for when it is saved or pickled.

It costs little, since a weight that can be unpacked is not kept a second time. It reads no file, and writes none.
"""

import itertools
import json
import re
import zlib
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from planish.interface.calls import host_array
from planish.ir import records
from planish.ir.payload import Payload
from planish.ir.types import U8, Array, DType
from planish.ir.weights import Packing, Weight
from planish.options import BuildOptions
from planish.runtime.executable import Executable
from planish.runtime.runner import Runner
from planish.runtime.weights import unpack
from planish.serialization.codec import STATE, Encoder, encode_interface
from planish.serialization.engine_file import (
    EngineFile,
    Member,
    Places,
    SavedGraph,
    StoredPayload,
    code_members,
    raw,
    release,
)
from planish.serialization.migrations import FORMAT

_WEIGHT_NAME = re.compile(rb'"(weights/[0-9]+)"')


@dataclass(frozen=True, eq=False)
class _Kept:
    """A member in memory that is ours, and so outlives the model and the file that it came from."""

    contents: Array

    def __call__(self) -> Array:
        return self.contents


@dataclass(frozen=True, eq=False)
class _Packed:
    """A weight that a runner holds anyway."""

    memory: Any
    packing: Packing
    dtype: DType

    def __call__(self) -> Array:
        with np.errstate(all="ignore"):
            return raw(unpack(self.packing, host_array(self.memory)).astype(self.dtype, copy=False))


class Draft:
    """An engine file that is being put together, from new builds and from an earlier file."""

    def __init__(self, options: BuildOptions, earlier: EngineFile | None = None, keeps_code: bool = True) -> None:
        """Begin a draft. Without `keeps_code`, the earlier file's targets keep only their graphs."""
        self.options, self._earlier = options, earlier
        self._members: dict[str, Member] = dict(earlier.members) if earlier else {}
        self._graphs: dict[str, Member] = {}
        self._interfaces: dict[str, Member] = {}
        self._codes: dict[str, dict[str, Member]] = {}
        self._places: Places = {}
        self._alike: dict[object, list[str]] = {}
        self._names = (f"weights/{number}" for number in itertools.count())
        if earlier:
            self._graphs = {target: earlier.document("graph", target) for target in earlier.targets}
            self._interfaces = {target: earlier.document("interface", target) for target in earlier.targets}
            built = [target for target in earlier.targets if keeps_code and target not in earlier.unbuilt]
            self._codes = {target: {name: earlier.member(name) for name in code_members(target)} for target in built}

    def graph(self, target: str | None) -> SavedGraph:
        """Read the earlier file's graph. What is built from it shares that file's weights."""
        assert self._earlier
        return self._earlier.graph(target, self._places)

    def executable(self, target: str) -> Executable:
        """Read the earlier file's code."""
        assert self._earlier
        return self._earlier.executable(target, self._places)

    def add(self, saved: SavedGraph, executable: Executable, first: bool = False) -> None:
        """Add a target. The `first` one's graph is the one that others fall back on."""
        target, store = executable.target, partial(self._store, seeks_twin=bool(self._graphs) or not first)
        document = _document(Encoder(store).encode(saved))
        self._graphs = ({target: document} if first else {}) | self._graphs | {target: document}
        fields = records.fields(executable)
        self._interfaces[target] = _document(encode_interface(fields.pop("interface")))
        program = _document(Encoder().encode(fields.pop("program")()))
        code = _document(Encoder(store).encode(tuple(fields.items())))
        self._codes[target] = dict(zip(code_members(target), (code, program)))

    def finish(self, running: Executable | None = None, runner: Runner | None = None) -> EngineFile:
        """Make the file, reading and so checking whatever the runner does not hold. `running` is of this draft."""
        documents = {name: _kept(member) for name, member in self._documents().items()}
        needed = {name.decode() for document in documents.values() for name in _WEIGHT_NAME.findall(document().data)}
        for weight, memory in zip(running.weights, runner.weights) if running and runner else ():
            name, dtype = self._places[weight.payload]
            if _is_exact(weight, packed := _Packed(memory, weight.packing, dtype)):
                self._members[name] = packed
        for number, array in enumerate(running.interface.initial_state.values() if running else ()):
            self._members[f"{STATE}{number}"] = _Kept(raw(array))
        arrays = {name: _kept(each) for name, each in self._members.items() if name in needed or name.startswith(STATE)}
        return EngineFile(documents | arrays, "the engine")

    def close(self) -> int:
        """Let go of the plain weights, and give their number of bytes."""
        held = sum(payload.array.nbytes for payload in self._places if not isinstance(payload, StoredPayload))
        self._members, self._places, self._alike, self._earlier = {}, {}, {}, None
        return held

    def _documents(self) -> dict[str, Member]:
        manifest = {"planish": FORMAT, "release": release(), "targets": list(self._graphs)}
        manifest["options"] = self.options.as_json()
        if unbuilt := [target for target in self._graphs if target not in self._codes]:
            manifest["unbuilt"] = unbuilt
        documents: dict[str, Member] = {"manifest.json": _document(manifest)}
        for kind, by_target in {"interface": self._interfaces, "graph": self._graphs}.items():
            (_, first), *others = ((target, _kept(by_target[target])) for target in self._graphs)
            documents[f"{kind}.json"] = first
            documents |= {f"{kind}s/{name}.json": own for name, own in others if not np.array_equal(own(), first())}
        return documents | {name: code for each in self._graphs for name, code in self._codes.get(each, {}).items()}

    def _store(self, payload: Payload, seeks_twin: bool) -> str:
        """Find or make a weight's member. Targets often convert one to the same numbers, which are stored once."""
        if payload not in self._places:
            array = payload.array
            key = (array.dtype, array.shape, zlib.crc32(raw(array).data)) if seeks_twin else payload
            alike = self._alike.setdefault(key, [])
            name = next((name for name in alike if np.array_equal(self._members[name](), raw(array))), None)
            if name is None:
                name = next(name for name in self._names if name not in self._members)
                self._members[name] = partial(raw, array)
                alike.append(name)
            self._places[payload] = name, array.dtype
        return self._places[payload][0]


def _document(contents: object) -> _Kept:
    return _Kept(np.frombuffer(json.dumps(contents, separators=(",", ":")).encode(), U8))


def _kept(member: Member) -> Member:
    return member if isinstance(member, _Kept | _Packed) else _Kept(np.require(member(), requirements="O"))


def _is_exact(weight: Weight, packed: _Packed) -> bool:
    """Tell whether unpacking gives the weight's own bits. A conversion may round, or turn one NaN into another."""
    if weight.packing.transforms:
        return False
    return packed.dtype == weight.packing.dtype or np.array_equal(packed(), raw(weight.payload.array))
