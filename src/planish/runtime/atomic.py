"""Writing a file so that a failure, or a kill, leaves the old one whole."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """What is written takes the path's place at the end. Raises OSError."""
    final = Path(os.path.realpath(path))
    if final.exists() and not final.is_file():  # renaming would put a file in a device's place
        raise OSError(errno.EINVAL, "Not a regular file")
    partial = final.parent / f".{secrets.token_hex(8)}.partial"
    try:
        with partial.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(final)
    finally:
        partial.unlink(missing_ok=True)
