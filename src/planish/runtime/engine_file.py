"""The engine file: an uncompressed zip, described in docs/engine-file.md.

Every engine has one behind it, a temporary one until it is saved. That is where the plain weights stay, so that memory
holds only the packed ones. Runs never touch it.
"""

from __future__ import annotations

import hashlib
import io
import json
import os
import tempfile
import weakref
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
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
        weakref.finalize(self, stream.close)
        with self._reading("is not an engine file, or was cut short"):
            self._zip = zipfile.ZipFile(stream)
            self._unread = set(self._zip.namelist())
            manifest = json.loads(self._read("manifest.json"))
            version, self.release, self.targets = manifest["planish"], manifest["release"], manifest["targets"]
            if version > FORMAT:
                raise EngineFileError(
                    f"{name} has format {version}, and this release of planish reads formats up to {FORMAT}.",
                    hint="Upgrade planish, or build the engine again from its model.",
                )

    @staticmethod
    def open(path: str | os.PathLike[str]) -> EngineFile:
        name = _quoted(path)
        try:
            return EngineFile(open(path, "rb"), name)
        except OSError as error:
            raise EngineFileError(f"cannot open {name}: {error.strerror}.") from None

    @staticmethod
    def create(graph: Graph, usual_sizes: Mapping[Symbol, int], executable: Executable) -> EngineFile:
        stream: IO[bytes] = tempfile.SpooledTemporaryFile(_SPILLED_BYTES)  # noqa: SIM115
        try:
            _write(stream, graph, usual_sizes, executable)
        except OSError:  # with no room for temporary files, an engine only takes more memory
            _write(stream := io.BytesIO(), graph, usual_sizes, executable)
        return EngineFile(stream, "the engine's temporary file")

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
        if convention is None or f"{_STATE}0" not in self._zip.namelist():
            return convention
        saved = []
        for number, state in enumerate(convention.state):
            first = state.initial.array
            saved.append(replace(state, initial=Payload(self._array(f"{_STATE}{number}", first.dtype, first.shape))))
        return replace(convention, state=tuple(saved))

    def check_unread(self) -> None:
        with self._reading("is damaged"):
            for name in list(self._unread):
                self._read(name)

    def copy_to(self, stream: IO[bytes], state: Sequence[Array] = ()) -> None:
        with zipfile.ZipFile(stream, "w") as copy:
            for name in self._zip.namelist():
                if not name.startswith(_STATE):
                    with _member(copy, name) as member:
                        for piece in self._pieces(name):
                            member.write(piece)
            for number, array in enumerate(state):
                _write_array(copy, f"{_STATE}{number}", array)

    def save(self, path: str | os.PathLike[str], state: Sequence[Array] = ()) -> None:
        name = _quoted(path)
        try:
            with replacing(path) as stream:
                self.copy_to(stream, state)
        except OSError as error:
            raise EngineFileError(f"cannot write {name}: {error.strerror}.") from None

    def _pieces(self, name: str) -> Iterator[bytes]:
        with self._reading("has been overwritten since this engine was loaded from it"), self._zip.open(name) as member:
            yield from iter(lambda: member.read(_COPIED_BYTES), b"")

    def _read(self, name: str) -> bytes:
        """The zip's checksum is verified on the way."""
        self._unread.discard(name)
        return self._zip.read(name)

    def _array(self, name: str, dtype: DType, shape: tuple[int, ...]) -> Array:
        with self._reading("is damaged"):
            return np.frombuffer(self._read(name), dtype).reshape(shape)

    def _decode(self, name: str, fetch: Any) -> Any:
        return Decoder(fetch).decode(json.loads(self._read(name)))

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


def _member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    """Without a date, so that equal engines are equal files."""
    return archive.open(zipfile.ZipInfo(name), "w", force_zip64=True)


def _write(stream: IO[bytes], graph: Graph, usual_sizes: Mapping[Symbol, int], executable: Executable) -> None:
    names: dict[Payload, str] = {}
    encoder = Encoder(lambda payload: names.setdefault(payload, f"weights/{len(names)}"))
    documents = {
        "manifest.json": {"planish": FORMAT, "release": release(), "targets": [executable.target]},
        "graph.json": encoder.encode((graph, tuple(usual_sizes.items()))),
        f"code/{executable.target}.json": encoder.encode(executable),
    }
    with zipfile.ZipFile(stream, "w") as archive:
        for name, document in documents.items():
            with _member(archive, name) as member:
                member.write(json.dumps(document, separators=(",", ":")).encode())
        for payload, name in names.items():
            _write_array(archive, name, payload.array)


def _write_array(archive: zipfile.ZipFile, name: str, array: Array) -> None:
    with _member(archive, name) as member:
        member.write(np.ascontiguousarray(array).reshape(-1).view(U8).data)
