"""The engine file: an uncompressed zip, described in docs/engine-file.md.

Every engine has one behind it, a temporary one until it is saved. That is where the plain weights stay, so that memory
holds only the packed ones. Runs never touch it.
"""

from __future__ import annotations

import hashlib
import io
import json
import os
import stat
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np

from planish.errors import EngineFileError
from planish.ir.convention import Convention
from planish.ir.dims import Symbol
from planish.ir.graph import Graph
from planish.ir.payload import Payload
from planish.ir.types import U8, Array, DType
from planish.ir.verify import verify
from planish.runtime.archive import Archive, new_member
from planish.runtime.atomic import replacing
from planish.runtime.codec import Decoder, Encoder
from planish.runtime.executable import Executable

FORMAT = 1
# An engine that is smaller than this keeps its file in memory.
_SPILLED_BYTES = 1 << 22
_COPIED_BYTES = 1 << 22
_STATE = "state/"


@cache
def release() -> str:
    """Stored code counts on the runtime that made it, so any change to the source is another release."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


class EngineFile:
    def __init__(self, stream: IO[bytes], name: str) -> None:
        self._name = name
        with self._reading("is not an engine file, or was cut short"):
            self._archive = Archive(stream)
            self._unread = set(self._archive.names)
            manifest = json.loads(self._read("manifest.json").tobytes())
            version, self.release = manifest["planish"], str(manifest["release"])
            self.targets = [str(target) for target in manifest["targets"]]
            if version > FORMAT:
                raise EngineFileError(
                    f"{name} has format {version}, and this release of planish reads formats up to {FORMAT}.",
                    hint="Upgrade planish, or build the engine again from its model.",
                )

    @staticmethod
    def open(path: str | os.PathLike[str]) -> EngineFile:
        name = _quoted(path)
        try:
            if stat.S_IFMT(os.stat(path).st_mode) not in (stat.S_IFREG, stat.S_IFDIR):  # a pipe would block
                raise EngineFileError(f"cannot open {name}: Not a regular file.")
            return EngineFile(open(path, "rb"), name)
        except OSError as error:
            raise EngineFileError(f"cannot open {name}: {error.strerror}.") from None

    @staticmethod
    def create(graph: Graph, usual_sizes: Mapping[Symbol, int], executables: Sequence[Executable]) -> EngineFile:
        documents, arrays = _contents(graph, usual_sizes, executables)
        name = "the engine's temporary file"
        if sum(array.nbytes for array in arrays.values()) >= _SPILLED_BYTES:
            with suppress(OSError):  # with no room for temporary files, an engine only takes more memory
                return EngineFile(_written(tempfile.TemporaryFile(), documents, arrays), name)
        return EngineFile(_written(io.BytesIO(), documents, arrays), name)

    def graph(self) -> tuple[Graph, dict[Symbol, int]]:
        """With the usual values of its inputs' symbols."""
        with self._reading("is damaged"):
            graph, usual_sizes = self._decode("graph.json", lambda *member: Payload(self._array(*member)))
            verify(graph)
            graph.convention = self._as_saved(graph.convention)
            return graph, dict(usual_sizes)

    def executable(self, target: str) -> Executable:
        """Its weights are read only when they are packed."""
        with self._reading("is damaged"):
            executable: Executable = self._decode(f"code/{target}.json", lambda *member: _Stored(self, *member))
            return replace(executable, convention=self._as_saved(executable.convention))

    def _as_saved(self, convention: Convention | None) -> Convention | None:
        """With the state that the engine had when it was saved."""
        if convention is None:
            return None
        saved = []
        for number, state in enumerate(convention.state):
            first = state.initial.array
            saved.append(replace(state, initial=Payload(self._array(f"{_STATE}{number}", first.dtype, first.shape))))
        return replace(convention, state=tuple(saved))

    def check_unread(self) -> None:
        """Damage is best found at once, even where it does no harm until the engine is saved or rebuilt."""
        for name in list(self._unread):
            for _ in self._pieces(name, "is damaged"):
                pass

    def copy_to(self, stream: IO[bytes], state: Sequence[Array] = ()) -> None:
        with zipfile.ZipFile(stream, "w") as copy:
            for name in self._archive.names:
                if not name.startswith(_STATE):
                    with new_member(copy, name) as member:
                        for piece in self._pieces(name, "has been overwritten since this engine was loaded from it"):
                            member.write(piece.data)
            for number, array in enumerate(state):
                _write_array(copy, f"{_STATE}{number}", array)

    def save(self, path: str | os.PathLike[str], state: Sequence[Array] = ()) -> None:
        name = _quoted(path)
        try:
            with replacing(path) as stream:
                self.copy_to(stream, state)
        except OSError as error:
            raise EngineFileError(f"cannot write {name}: {error.strerror}.") from None

    def _pieces(self, name: str, problem: str) -> Iterator[Array]:
        with self._reading(problem):
            yield from self._archive.pieces(name, _COPIED_BYTES)

    def _read(self, name: str) -> Array:
        self._unread.discard(name)
        return self._archive.read(name)

    def _array(self, name: str, dtype: DType, shape: tuple[int, ...]) -> Array:
        with self._reading("is damaged"):
            return np.frombuffer(self._read(name).data.toreadonly(), dtype).reshape(shape)

    def _decode(self, name: str, fetch: Any) -> Any:
        return Decoder(fetch).decode(json.loads(self._read(name).tobytes()))

    @contextmanager
    def _reading(self, problem: str) -> Iterator[None]:
        try:
            yield
        except (EngineFileError, MemoryError):
            raise
        except Exception as error:  # arbitrary bytes fail in arbitrary ways
            raise EngineFileError(f"{self._name} {problem}: {error}") from None


class _Stored(Payload):
    def __init__(self, file: EngineFile, name: str, dtype: DType, shape: tuple[int, ...]) -> None:
        self._file, self._member = file, (name, dtype, shape)
        self._key = dtype, shape, name

    @property
    def array(self) -> Array:
        return self._file._array(*self._member)


def _quoted(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        hint = "To keep an engine as bytes, pickle it."
        raise EngineFileError(f"an engine file is given by its path, not as {type(path).__name__}.", hint)
    return repr(os.fspath(path))


def _contents(
    graph: Graph, usual_sizes: Mapping[Symbol, int], executables: Sequence[Executable]
) -> tuple[dict[str, Any], dict[str, Array]]:
    names: dict[Payload, str] = {}
    arrays: dict[str, Array] = {}
    alike: dict[object, list[str]] = {}

    def store(payload: Payload) -> str:
        """Each target converts weights for itself, often to the same numbers."""
        if payload not in names:
            array = payload.array
            key = (array.dtype, array.shape, zlib.crc32(_raw(array).data)) if len(executables) > 1 else payload
            twins = (name for name in alike.setdefault(key, []) if np.array_equal(_raw(arrays[name]), _raw(array)))
            name = names[payload] = next(twins, f"weights/{len(arrays)}")
            arrays.setdefault(name, array)
            alike[key].append(name)
        return names[payload]

    encoder = Encoder(store)
    documents = {
        "manifest.json": {"planish": FORMAT, "release": release(), "targets": [each.target for each in executables]},
        "graph.json": encoder.encode((graph, tuple(usual_sizes.items()))),
        **{f"code/{each.target}.json": encoder.encode(each) for each in executables},
    }
    state = graph.convention.state if graph.convention else ()
    return documents, arrays | {f"{_STATE}{number}": each.initial.array for number, each in enumerate(state)}


def _written(stream: IO[bytes], documents: Mapping[str, Any], arrays: Mapping[str, Array]) -> IO[bytes]:
    try:
        with zipfile.ZipFile(stream, "w") as archive:
            for name, document in documents.items():
                with new_member(archive, name) as member:
                    member.write(json.dumps(document, separators=(",", ":")).encode())
            for name, array in arrays.items():
                _write_array(archive, name, array)
        stream.flush()
    except BaseException:
        stream.close()
        raise
    return stream


def _write_array(archive: zipfile.ZipFile, name: str, array: Array) -> None:
    with new_member(archive, name) as member:
        member.write(_raw(array).data)


def _raw(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(U8)
