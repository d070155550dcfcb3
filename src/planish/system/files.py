"""What Linux offers for files: ones without a name, mappings, locks, and who may write to them."""

import ctypes
import fcntl
import mmap
import os
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np

from planish.ir.types import U8, Array
from planish.system import address_of

_DESCRIPTORS = Path("/proc/self/fd")
_mprotect = ctypes.CDLL(None).mprotect


def unnamed_file(folder: Path, mode: int) -> IO[bytes] | None:
    """Open a file that a kill leaves no trace of. None if there is no such thing, or it could not be given a name."""
    try:
        return open(os.open(folder, os.O_TMPFILE | os.O_RDWR, mode), "r+b") if _DESCRIPTORS.is_dir() else None
    except OSError:
        return None


def give_name(unnamed: IO[bytes], path: Path) -> None:
    folder = os.open(_DESCRIPTORS, os.O_RDONLY)
    try:  # only with a folder's descriptor does Python follow the link
        os.link(str(unnamed.fileno()), path, src_dir_fd=folder)
    finally:
        os.close(folder)


def lies_on_disk(file: IO[bytes]) -> bool:
    """Whether a file is on a disk. One in a pipe, a tmpfs or a memfd may have been decrypted, and must reach none."""
    with suppress(OSError):
        fcntl.fcntl(file, fcntl.F_GET_SEALS)  # only files in memory have seals
        return False
    return file.seekable()


def is_private(status: os.stat_result) -> bool:
    """Whether only this user and root can write to a file or a folder."""
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022


def try_lock(file: IO[bytes], shared: bool = False) -> bool:
    """Lock a file until its last descriptor or mapping goes. Where there are no locks, nobody else has one either."""
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def read_into(file: IO[bytes], start: int, place: Array) -> Array:
    """Fill bytes without using the file's position, which threads and forks share. Raises ValueError at its end."""
    done = 0
    while done < place.size:
        if not (more := os.preadv(file.fileno(), [place[done:].data], start + done)):
            raise ValueError("it ends too early")
        done += more
    return place


def write_at(file: IO[bytes], start: int, contents: Array) -> None:
    done = 0
    while done < contents.size:
        done += os.pwrite(file.fileno(), contents[done:].data, start + done)


class _Mapping(mmap.mmap):
    """A file's pages, which can be dropped without loss."""


def mapped(file: IO[bytes]) -> Array:
    """Map a file that nobody will shorten, since reading beyond its end kills the process."""
    pages = _Mapping(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
    with suppress(OSError):  # a kernel without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, U8)


def drop_pages(array: Array) -> None:
    """Stop holding an array in this process's memory, if it is part of a mapped file. It can still be read."""
    if found := _pages_of(array):
        mapping, start, size = found
        with suppress(OSError):  # the process has locked its pages
            mapping.madvise(mmap.MADV_DONTNEED, start, size)


def survive_writes(array: Array) -> None:
    """Let a write into an array that is part of a mapped file change a private copy, and not kill the process."""
    if found := _pages_of(array):
        mapping, start, size = found
        first = ctypes.c_void_p(address_of(np.frombuffer(mapping, U8)) + start)
        _mprotect(first, ctypes.c_size_t(size), mmap.PROT_READ | mmap.PROT_WRITE)


def _pages_of(array: Array) -> tuple[_Mapping, int, int] | None:
    """Find the mapping that an array is part of, where in it the array's first page is, and the bytes from there."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if not isinstance(owner, _Mapping) or not array.size:
        return None
    base = address_of(np.frombuffer(owner, U8))
    start, stop = (address - base for address in np.lib.array_utils.byte_bounds(array))
    start -= start % mmap.PAGESIZE
    return owner, start, stop - start
