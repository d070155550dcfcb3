"""The named parts of an engine file or of an entry of the cache, and laying them out in one block."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from planish.ir.types import U8, Array, raw
from planish.system import CACHE_LINE, allocate
from planish.system.files import drop_pages
from planish.system.threads import in_parallel

# Each thread holds one member at a time, and memory bandwidth is soon used up.
_MOST_THREADS, _BYTES_PER_THREAD = 4, 1 << 22


class Member(NamedTuple):
    """So many bytes, which may be read, packed or unpacked only when they are asked for."""

    size: int
    array: Callable[[], Array]  # of any type and layout

    @staticmethod
    def of(contents: Array | bytes) -> "Member":
        array = np.frombuffer(contents, U8) if isinstance(contents, bytes) else contents
        return Member(array.nbytes, lambda: array)

    def read(self) -> Array:
        return raw(self.array())


class Block:
    """Members one after the other, each from the start of a cache line."""

    def __init__(self, members: Mapping[str, Member]) -> None:
        self._members, self.size = members, 0
        self.places: dict[str, tuple[int, int]] = {}
        for name, member in members.items():
            self.places[name] = self.size, self.size + member.size
            self.size += member.size + -member.size % CACHE_LINE

    def copy(self, write: Callable[[str, Array], object]) -> None:
        """Hand each member's bytes to a function, on several threads."""

        def copy_one(name: str) -> None:
            write(name, raw(array := self._members[name].array()))
            drop_pages(array)

        in_parallel(copy_one, self._members, min(_MOST_THREADS, 1 + self.size // _BYTES_PER_THREAD))

    def in_memory(self) -> dict[str, Array]:
        memory = allocate(self.size)
        parts = {name: memory[start:stop] for name, (start, stop) in self.places.items()}
        self.copy(lambda name, contents: np.copyto(parts[name], contents))
        return parts
