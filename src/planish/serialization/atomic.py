"""Writing a file so that a failure, or a kill, leaves the old one whole."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from planish import system


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Open a stream whose contents take the path's place, and its permissions, at the end. Raises OSError."""
    final = Path(os.path.realpath(path))
    if final.exists() and not final.is_file():  # renaming would put a file in a device's place
        raise OSError(errno.EINVAL, "Not a regular file")
    partial = final.parent / f".{secrets.token_hex(8)}.partial"
    try:
        unnamed = system.unnamed_file(final.parent)  # of which a kill leaves nothing behind
        with unnamed or partial.open("xb") as stream:
            with suppress(OSError):  # there is no old file, or the file system has no permissions
                os.fchmod(stream.fileno(), final.stat().st_mode & 0o777)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
            if unnamed:
                system.give_name(unnamed, partial)
        partial.replace(final)
    finally:
        partial.unlink(missing_ok=True)
