"""Reading and writing the engine file: an uncompressed zip, described in docs/engine-file.md."""

from __future__ import annotations

import hashlib
import json
import os
import stat
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from planish.errors import EngineFileError
from planish.ir import records
from planish.ir.graph import Graph
from planish.ir.interface import Interface
from planish.ir.payload import Payload
from planish.ir.program import Program
from planish.ir.types import U8, Array, DType
from planish.ir.verify import verify
from planish.options import BuildOptions
from planish.runtime.executable import Executable
from planish.serialization.archive import Archive, ByteCounter, new_member
from planish.serialization.atomic import replacing
from planish.serialization.codec import STATE, Decoder
from planish.serialization.migrations import FORMAT, migrated

_MANIFEST = "manifest.json"
_NO_ENGINE, _DAMAGED = "is not an engine file, or was cut short", "is damaged"

# Gives a member's bytes.
Member: TypeAlias = Callable[[], Array]
# The member that holds each payload, and the type in which it does.
Places: TypeAlias = dict[Payload, tuple[str, DType]]


@cache
def release() -> str:
    """Name this release by a digest of its source, since stored code counts on the very runtime that made it."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


@records.stored
class SavedGraph:
    """What a target's code is built from: the graph after the choice of precisions, and before tuning."""

    graph: Graph
    accuracy: tuple[tuple[str, float], ...]


class EngineFile:
    """An engine file whose members lie in a zip, or in memory."""

    def __init__(self, members: Mapping[str, Member], name: str) -> None:
        self.members, self._name = members, name
        with _reading(name, _NO_ENGINE):
            manifest = json.loads(members[_MANIFEST]().tobytes())
            version, self.release = manifest["planish"], str(manifest["release"])
            self.targets = [str(target) for target in manifest["targets"]]
            self.unbuilt = [target for target in self.targets if target in manifest.get("unbuilt", ())]
            if version > FORMAT:
                raise EngineFileError(
                    f"{name} has format {version}, and this release of planish reads formats up to {FORMAT}.",
                    hint="Upgrade planish, or build the engine again from its model.",
                )
        with _reading(name, _DAMAGED):
            manifest, self.members = migrated(manifest, members)
            self.options = BuildOptions(**manifest["options"])

    @staticmethod
    def open(path: str | os.PathLike[str]) -> EngineFile:
        name = _quoted(path)
        try:
            if stat.S_IFMT(os.stat(path).st_mode) not in (stat.S_IFREG, stat.S_IFDIR):  # a pipe would block
                raise EngineFileError(f"cannot open {name}: Not a regular file.")
            return EngineFile.in_zip(open(path, "rb"), name)
        except OSError as error:
            raise EngineFileError(f"cannot open {name}: {error.strerror}.") from None

    @staticmethod
    def in_zip(stream: IO[bytes], name: str) -> EngineFile:
        """Read a file from a stream, which is closed once nothing may read from it any more."""

        def read(member: str) -> Array:
            with _reading(name, _DAMAGED):
                return archive.read(member)

        with _reading(name, _NO_ENGINE):
            archive = Archive(stream)
            if _MANIFEST not in archive.names:
                raise ValueError(f"it has no member {_MANIFEST!r}")
        return EngineFile({member: partial(read, member) for member in archive.names}, name)

    def member(self, name: str) -> Member:
        if name not in self.members:
            raise EngineFileError(f"{self._name} {_DAMAGED}: it has no member {name!r}")
        return self.members[name]

    def document(self, kind: str, target: str | None) -> Member:
        """Find a target's "graph" or "interface": its own, or else that of the first target."""
        return self.member(own if target and (own := f"{kind}s/{target}.json") in self.members else f"{kind}.json")

    def interface(self, target: str | None = None) -> Interface:
        """Read a target's interface, or else the first's. Its initial state is the one that was saved."""
        with _reading(self._name, _DAMAGED):
            interface: Interface = self._decode(self.document("interface", target), None, _in_memory)
            return interface

    def graph(self, target: str | None = None, places: Places | None = None) -> SavedGraph:
        """Read a target's graph, or else the first's, and note in `places` where its weights lie."""
        with _reading(self._name, _DAMAGED):
            saved: SavedGraph = self._decode(self.document("graph", target), places, _in_memory)
            saved.graph.interface = self.interface(target)
            verify(saved.graph)
            return saved

    def executable(self, target: str, places: Places | None = None) -> Executable:
        """Read a target's code. Weights are read only when they are packed, and the program is decoded on demand."""
        with _reading(self._name, _DAMAGED):
            code, program = map(self.member, code_members(target))
            fields = dict(self._decode(code, places, lambda stored: stored))
            read_program = cache(partial(_program, program(), self._name))
            return Executable(**fields, program=read_program, interface=self.interface(target))

    def write(self, stream: IO[bytes], state: Sequence[Array] = ()) -> None:
        tensors: dict[str, Member] = {f"{STATE}{number}": partial(raw, array) for number, array in enumerate(state)}
        with zipfile.ZipFile(stream, "w") as archive:
            for name, member in {**self.members, **tensors}.items():
                with new_member(archive, name) as written:
                    written.write(member().data)

    def size(self) -> int:
        """Count the bytes that a save writes."""
        self.write(counter := ByteCounter())
        return counter.size

    def save(self, path: str | os.PathLike[str], state: Sequence[Array] = ()) -> None:
        name = _quoted(path)
        try:
            with replacing(path) as stream:
                self.write(stream, state)
        except OSError as error:
            raise EngineFileError(f"cannot write {name}: {error.strerror}.") from None

    def _stored(self, name: str, dtype: DType, shape: tuple[int, ...]) -> StoredPayload:
        def read() -> Array:
            with _reading(self._name, _DAMAGED):
                return np.frombuffer(self.member(name)().data.toreadonly(), dtype).reshape(shape)

        return StoredPayload(read, name)

    def _decode(self, document: Member, places: Places | None, convert: Callable[[StoredPayload], Payload]) -> Any:
        def fetch(member: str, dtype: DType, shape: tuple[int, ...]) -> Payload:
            payload = convert(self._stored(member, dtype, shape))
            if places is not None:
                places[payload] = member, dtype
            return payload

        return Decoder(fetch).decode(json.loads(document().tobytes()))


def code_members(target: str) -> tuple[str, str]:
    """Name the members that hold a target's executable, and apart from it its program."""
    return f"code/{target}.json", f"code/{target}.program.json"


def _program(document: Array, name: str) -> Program:
    with _reading(name, _DAMAGED):
        program: Program = Decoder().decode(json.loads(document.tobytes()))
        return program


class StoredPayload(Payload):
    """A constant that is read from the file each time that it is asked for."""

    def __init__(self, read: Callable[[], Array], member: str) -> None:
        self._read, self._key = read, member

    @property
    def array(self) -> Array:
        return self._read()


def _in_memory(stored: StoredPayload) -> Payload:
    return Payload(stored.array)


@contextmanager
def _reading(name: str, problem: str) -> Iterator[None]:
    try:
        yield
    except (EngineFileError, MemoryError):
        raise
    except Exception as error:  # arbitrary bytes fail in arbitrary ways
        raise EngineFileError(f"{name} {problem}: {error}") from None


def _quoted(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        hint = "To keep an engine as bytes, pickle it."
        raise EngineFileError(f"an engine file is given by its path, not as {type(path).__name__}.", hint)
    return repr(os.fspath(path))


def raw(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(U8)
