"""The files of a model, as they were when they were first read.

A mapping of the user's own file would follow it: a truncation would end the process with a bus error, and a copy over
it would mix two models. So what is mapped, or kept for a later build, is a private copy.
"""

import fcntl
import mmap
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO, TypeAlias

Contents: TypeAlias = bytes | mmap.mmap

# A file of up to this size is not worth a descriptor.
_SMALL_BYTES = 1 << 22
_CHUNK_BYTES = 1 << 20
# The Hugging Face cache keeps this beside the files that its repositories share.
_HUB_MARKER = "blobs/.huggingface-shared-blobs"


class PrivateCopy:
    """A copy of a stream's contents. A large one lies in an unnamed temporary file, and so takes no memory."""

    def __init__(self, stream: IO[bytes], size: int, may_spool: bool = True) -> None:
        self._held: bytes | IO[bytes]
        if size > _SMALL_BYTES and may_spool:
            with suppress(OSError):  # with no room for temporary files, it only takes more memory
                self._held = _spooled(stream)
                weakref.finalize(self, self._held.close)
                return
            stream.seek(0)
        self._held = stream.read()

    def contents(self) -> Contents:
        held = self._held
        return held if isinstance(held, bytes) else mmap.mmap(held.fileno(), 0, access=mmap.ACCESS_READ)


def _spooled(stream: IO[bytes]) -> IO[bytes]:
    with tempfile.TemporaryFile() as file:
        shutil.copyfileobj(stream, file, _CHUNK_BYTES)
        file.flush()
        return open(os.dup(file.fileno()), "rb")


class ExternalData:
    """The files that a model's tensors name, by their locations. Its methods raise ValueError or OSError."""

    def __init__(self, model: Path | None) -> None:
        self.folder = model.absolute().parent if model else None
        # A download cache links a model and its data to files with unrelated names.
        self._linked_folders = [Path(os.path.realpath(model)).parent] if model else []
        self._given: dict[Path, bytes] = {}
        self._copies: dict[Path, PrivateCopy] = {}

    def give(self, location: str, contents: bytes) -> None:
        """Let these contents stand for a file."""
        self._given[normal_location(location)] = contents

    def keep(self, location: str) -> None:
        """Copy a file, so that it may change or go from now on."""
        if (relative := normal_location(location)) not in self._given and relative not in self._copies:
            self._copies[relative] = copy_of(self._path_of(location))

    def contents(self, location: str) -> Contents:
        self.keep(location)
        relative = normal_location(location)
        return self._given[relative] if relative in self._given else self._copies[relative].contents()

    def _path_of(self, location: str) -> Path:
        if self.folder is None:
            raise ValueError(f"its data is in the file {location!r}, which is found only when the model is a path")
        relative = normal_location(location)
        if relative.anchor or ".." in relative.parts:
            raise ValueError(f"its data is said to be in {location!r}, which is outside the model's folder")
        path = Path(os.path.realpath(self.folder / relative))
        homes = [Path(os.path.realpath(self.folder)), *self._linked_folders]
        if not any(path.is_relative_to(home) or _is_blob_of_same_cache(path, home) for home in homes):
            raise ValueError(f"its data is in {location!r}, where a link leads outside the model's folder")
        if not path.is_file():
            raise ValueError(f"its data should be in {str(self.folder / relative)!r}, but there is no such file")
        return path


def lies_on_disk(path: Path) -> bool:
    """Whether a file is on a disk. One in a pipe, a tmpfs or a memfd may have been decrypted, and must reach none."""
    if not path.is_file():
        return False
    with suppress(OSError), path.open("rb") as file:
        fcntl.fcntl(file, fcntl.F_GET_SEALS)  # only files in memory have seals
        return False
    return True


def normal_location(location: str) -> Path:
    return Path(os.path.normpath(location))


def _is_blob_of_same_cache(path: Path, home: Path) -> bool:
    """Whether a path is a blob of the hub's cache, in cache/blobs/prefix/ or in cache/repository/blobs/."""
    cache = path.parent.parent.parent
    return "blobs" in path.parts[-3:-1] and home.is_relative_to(cache) and (cache / _HUB_MARKER).is_file()


def version_of(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def copy_of(path: Path, version: tuple[int, ...] | None = None) -> PrivateCopy:
    """Copy a file. Raises ValueError unless it stays as it is, or as it was in that version."""
    with path.open("rb") as file:
        before = os.fstat(file.fileno())
        copy = PrivateCopy(file, before.st_size, lies_on_disk(path))
        if version_of(os.fstat(file.fileno())) != (version or version_of(before)):
            raise ValueError(f"{str(path)!r} was changed while it was being read")
    return copy
