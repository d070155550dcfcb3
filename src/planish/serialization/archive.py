"""An uncompressed zip, whose members any number of threads and forked processes may read at once."""

import io
import os
import struct
import weakref
import zipfile
import zlib
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from planish.cache.members import Member
from planish.ir.types import U8, Array
from planish.system.files import read_into

# Of a member's own header, only the lengths of the name and of the extra fields that follow it.
_HEADER = struct.Struct("<26xHH")


class Archive:
    """Reads a zip. Damage raises ValueError or BadZipFile, and no member can claim to be larger than the file."""

    def __init__(self, stream: IO[bytes]) -> None:
        """Take over a stream, and close it in the end. One without a descriptor is kept as bytes."""
        weakref.finalize(self, stream.close)
        with zipfile.ZipFile(stream) as directory:
            self._members = {member.filename: member for member in directory.infolist()}
        if any(member.compress_type != zipfile.ZIP_STORED for member in self._members.values()):
            raise ValueError("it is compressed")
        if sum(member.file_size for member in self._members.values()) > stream.seek(0, os.SEEK_END):
            raise ValueError("its members are larger than the file")
        self._source: IO[bytes] | bytes = stream
        try:
            stream.fileno()
        except OSError:
            stream.seek(0)
            self._source = stream.read()
            stream.close()

    @property
    def sizes(self) -> dict[str, int]:
        return {name: member.file_size for name, member in self._members.items()}

    def read(self, name: str) -> Array:
        member = self._members[name]
        start = member.header_offset + _HEADER.size
        start += sum(_HEADER.unpack(self._bytes(member.header_offset, _HEADER.size).data))
        contents = self._bytes(start, member.file_size)
        if zlib.crc32(contents.data) != member.CRC:
            raise ValueError(f"the CRC-32 of {name!r} is wrong")
        return contents

    def _bytes(self, start: int, count: int) -> Array:
        if isinstance(self._source, bytes):
            return np.frombuffer(self._source, U8, count, start)
        return read_into(self._source, start, np.empty(count, U8))


class ByteCounter(io.BytesIO):
    """A stream that keeps only its length."""

    size = 0

    def write(self, data: Any, /) -> int:
        count = memoryview(data).nbytes
        self.size = max(self.size, self.seek(count, os.SEEK_CUR))
        return count


def write_zip(stream: IO[bytes], members: Mapping[str, Member]) -> None:
    """Write members without dates, so that equal contents make equal files."""
    with zipfile.ZipFile(stream, "w") as archive:
        for name, member in members.items():
            with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as written:
                written.write(member.read().data)
