"""Putting an engine file together, from new builds and from an earlier file. No weight is copied or packed yet."""

import itertools
import re
from functools import partial

import numpy as np

from planish.cache.digests import release
from planish.cache.members import Member
from planish.ir import records
from planish.ir.payload import Payload
from planish.ir.types import raw
from planish.options import BuildOptions
from planish.runtime.executable import Executable
from planish.serialization.codec import STATE, Encoder, encode_interface
from planish.serialization.engine_file import ATTACHED, EngineFile, Places, SavedGraph, code_members, document_of
from planish.serialization.migrations import FORMAT
from planish.system import SYSTEM
from planish.system.files import drop_pages

_WEIGHT_NAME = re.compile(rb'"(weights/[0-9]+)"')
# The members that no document names.
_KEPT = STATE, ATTACHED


class Draft:
    def __init__(self, options: BuildOptions, earlier: EngineFile | None = None, keeps_code: bool = True) -> None:
        """Begin a draft. Without `keeps_code`, the earlier file's targets keep only their graphs."""
        self.options, self._earlier = options, earlier
        self._members: dict[str, Member] = {}
        self._graphs: dict[str, Member] = {}
        self._interfaces: dict[str, Member] = {}
        self._codes: dict[str, dict[str, Member]] = {}
        self._places: Places = {}
        self._alike: dict[object, list[str]] = {}
        self._names = (f"weights/{number}" for number in itertools.count())
        if earlier:
            arrays = [name for name in earlier.members if name.startswith(("weights/", *_KEPT))]
            self._members = {name: earlier.weight(name) for name in (*arrays, *(name for name, _ in earlier.packed))}
            self._graphs = {target: earlier.document("graph", target) for target in earlier.targets}
            self._interfaces = {target: earlier.document("interface", target) for target in earlier.targets}
            built = [target for target in earlier.targets if keeps_code and target not in earlier.unbuilt]
            self._codes = {target: {name: earlier.member(name) for name in code_members(target)} for target in built}
            self._members = self._needed_by(self._documents())  # which frees the names of what old code derived

    def graph(self, target: str | None) -> SavedGraph:
        """Read the earlier file's graph. What is built from it shares that file's weights."""
        assert self._earlier
        return self._earlier.graph(target, self._places)

    def add(self, saved: SavedGraph, executable: Executable, first: bool = False) -> None:
        """Add a target. The `first` one's graph is the one that others fall back on."""
        target, store = executable.target, partial(self._store, seeks_twins=bool(self._graphs))
        document = document_of(Encoder(store).encode(saved))
        self._graphs = ({target: document} if first else {}) | self._graphs | {target: document}
        fields = records.fields(executable)
        self._interfaces[target] = document_of(encode_interface(fields.pop("interface")))
        program = document_of(Encoder().encode(fields.pop("program")()))
        code = document_of(Encoder(store).encode(tuple(fields.items())))
        self._codes[target] = dict(zip(code_members(target), (code, program)))
        for number, array in enumerate(executable.interface.initial_state.values()):
            self._members[f"{STATE}{number}"] = Member.of(array)

    def finish(self) -> EngineFile:
        return EngineFile((documents := self._documents()) | self._needed_by(documents))

    def _needed_by(self, documents: dict[str, Member]) -> dict[str, Member]:
        named = {name.decode() for each in documents.values() for name in _WEIGHT_NAME.findall(each.read().data)}
        return {name: each for name, each in self._members.items() if name in named or name.startswith(_KEPT)}

    def _documents(self) -> dict[str, Member]:
        manifest = {"planish": FORMAT, "release": release(), "system": SYSTEM, "targets": list(self._graphs)}
        manifest["options"] = self.options.as_json()
        if unbuilt := [target for target in self._graphs if target not in self._codes]:
            manifest["unbuilt"] = unbuilt
        documents: dict[str, Member] = {"manifest.json": document_of(manifest)}
        for kind, by_target in {"interface": self._interfaces, "graph": self._graphs}.items():
            (_, first), *others = ((target, by_target[target]) for target in self._graphs)
            documents[f"{kind}.json"] = first
            documents |= {
                f"{kind}s/{name}.json": own for name, own in others if not np.array_equal(own.read(), first.read())
            }
        return documents | {name: code for each in self._graphs for name, code in self._codes.get(each, {}).items()}

    def _store(self, payload: Payload, seeks_twins: bool) -> str:
        """Find or make a weight's member. Targets often convert one to the same numbers, which are stored once."""
        if payload not in self._places:
            array = payload.array
            alike = self._alike.setdefault(
                (array.dtype, array.shape, array.flat[:: array.size // 64 + 1].tobytes()), []
            )
            drop_pages(array)  # each of those few elements has brought in a huge page
            twins = (name for name in alike if seeks_twins and np.array_equal(self._members[name].read(), raw(array)))
            if (name := next(twins, None)) is None:
                name = next(name for name in self._names if name not in self._members)
                self._members[name] = Member.of(array)
                alike.append(name)
            self._places[payload] = name, array.dtype
        return self._places[payload][0]
