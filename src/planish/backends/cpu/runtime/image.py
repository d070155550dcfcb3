"""Machine code that is linked but for its place in memory, and making it part of this process.

LLVM's own loader keeps some kilobytes of every object for good, and aborts the process if the system refuses it
executable memory. Our code has only functions and constants, so little is needed in its place.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass

from planish import system
from planish.ir import records


@records.stored
class Image:
    """Code that may lie at the start of any page."""

    contents: bytes
    # Each place that holds an offset from the C function of that name, or without a name from the image's start.
    pointers: tuple[tuple[int, str], ...]
    exports: tuple[tuple[str, int], ...]

    def at(self, base: int, imported: Callable[[str], int]) -> tuple[bytearray, dict[str, int]]:
        """Give its bytes as they must be at an address, and its exports' addresses."""
        contents = bytearray(self.contents)
        for place, name in self.pointers:
            (offset,) = struct.unpack_from("<q", contents, place)
            struct.pack_into("<q", contents, place, offset + (imported(name) if name else base))
        return contents, {name: base + place for name, place in self.exports}


@dataclass(frozen=True)
class Loaded:
    """The addresses of an image's exports. Its code stays in memory for as long as this does."""

    memory: object
    addresses: dict[str, int]

    def __getitem__(self, name: str) -> int:
        return self.addresses[name]


def load(image: Image) -> Loaded:
    memory = system.CodeMemory(len(image.contents))
    contents, addresses = image.at(memory.address, system.c_symbol)
    memory.fill(contents)
    return Loaded(memory, addresses)
