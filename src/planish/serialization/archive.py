"""An uncompressed zip, whose members any number of threads and forked processes may read at once."""

import io
import os
import struct
import weakref
import zipfile
import zlib
from typing import IO, Any

import numpy as np

from planish.ir.types import U8, Array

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
        self._source: int | bytes
        try:
            self._source = stream.fileno()
        except OSError:
            stream.seek(0)
            self._source = stream.read()
            stream.close()

    @property
    def names(self) -> list[str]:
        return list(self._members)

    def read(self, name: str) -> Array:
        member = self._members[name]
        start = member.header_offset + _HEADER.size
        start += sum(_HEADER.unpack(self._bytes(member.header_offset, _HEADER.size).data))
        contents = self._bytes(start, member.file_size)
        if zlib.crc32(contents.data) != member.CRC:
            raise ValueError(f"the CRC-32 of {name!r} is wrong")
        return contents

    def _bytes(self, start: int, count: int) -> Array:
        """Read without using the file's position, which a fork shares."""
        if isinstance(self._source, bytes):
            return np.frombuffer(self._source, U8, count, start).copy()
        result, done = np.empty(count, U8), 0
        while done < count:
            if not (more := os.preadv(self._source, [result[done:].data], start + done)):
                raise ValueError("it ends too early")
            done += more
        return result


class ByteCounter(io.BytesIO):
    """A stream that keeps only its length."""

    size = 0

    def write(self, data: Any, /) -> int:
        count = memoryview(data).nbytes
        self.size = max(self.size, self.seek(count, os.SEEK_CUR))
        return count


def new_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    """Open a member without a date, so that equal contents make equal files."""
    return archive.open(zipfile.ZipInfo(name), "w", force_zip64=True)
