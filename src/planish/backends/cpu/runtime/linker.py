"""Turning an object file into functions of this process.

LLVM's own linker keeps some kilobytes of every object for good, and aborts the process if the system refuses it
executable memory. Our objects hold only code and constants, so little is needed in its place.
"""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from planish import system


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


# The numbers are ELF's own, and those of its supplements for x86-64 and for 64-bit Arm.
_SYMBOLS, _RELOCATIONS = 2, 4  # kinds of section
_LOADED = 2  # a section's flag
_X86_64, _AARCH64 = 62, 183
_ABSOLUTE, _RELATIVE = (1, 257), (2, 261)
_X86_CALL, _X86_ENTRY = 4, (9, 41, 42)
_ARM_CALL, _ARM_PAGE, _ARM_ENTRY_PAGE, _ARM_ENTRY_OFFSET = (282, 283), 275, 311, 312
# An address within its page, by the size of the access that it is counted in.
_ARM_OFFSETS = {277: 1, 278: 1, 284: 2, 285: 4, 286: 8, 299: 16, _ARM_ENTRY_OFFSET: 8}

# The C library is too far away for a call. So each of its functions gets a stub, which jumps to the address after it.
_STUBS = {
    _X86_64: bytes.fromhex("ff2502000000cccc"),  # jmp *2(%rip)
    _AARCH64: bytes.fromhex("5000005800021fd6"),  # ldr x16, .+8; br x16
}
_STUB_BYTES = 16


@dataclass(frozen=True)
class Linked:
    """The addresses of an object file's symbols. Its code stays in memory for as long as this does."""

    memory: object
    addresses: dict[str, int]

    def __getitem__(self, name: str) -> int:
        return self.addresses[name]


def link(code: bytes) -> Linked:
    image = Image(code)
    memory = system.CodeMemory(image.size)
    contents, addresses = image.at(memory.address, system.c_symbol)
    memory.fill(contents)
    return Linked(memory, addresses)


class Image:
    """An object file as it lies in memory: its sections, and then a stub for each symbol."""

    def __init__(self, code: bytes) -> None:
        self._code = code
        self._machine, start, count = struct.unpack_from("<18xH20xQ12xH", code)
        headers = struct.iter_unpack("<IIQQQQIIQQ", code[start : start + 64 * count])
        self._sections = list(map(_Section._make, headers))
        self._places, end = {}, 0
        for number, section in enumerate(self._sections):
            if section.flags & _LOADED:
                self._places[number] = end + -end % max(section.alignment, 1)
                end = self._places[number] + section.size
        (table,) = (section for section in self._sections if section.kind == _SYMBOLS)
        names = self._contents(self._sections[table.link])
        self._symbols = [
            (names[name : names.index(0, name)].decode(), section, value)
            for name, section, value in struct.iter_unpack("<I2xHQ8x", self._contents(table))
        ]
        self._first_stub = end + -end % _STUB_BYTES
        self.size = self._first_stub + _STUB_BYTES * len(self._symbols)

    def at(self, base: int, imported: Callable[[str], int]) -> tuple[bytearray, dict[str, int]]:
        """Relocate it to the page at `base`, and give its bytes and addresses. `imported` finds those it lacks."""
        image = bytearray(self.size)
        for number, place in self._places.items():
            image[place : place + self._sections[number].size] = self._contents(self._sections[number])
        addresses = [
            imported(name) if name and not section else base + self._places.get(section, 0) + value
            for name, section, value in self._symbols
        ]
        image[self._first_stub :] = b"".join(_STUBS[self._machine] + struct.pack("<Q", each) for each in addresses)
        for place, kind, symbol, addend in self._relocations():
            target, stub = addresses[symbol], base + self._first_stub + _STUB_BYTES * symbol
            if kind in (*_X86_ENTRY, _ARM_ENTRY_PAGE, _ARM_ENTRY_OFFSET):
                target = stub + 8  # the stubs' addresses serve as the global offset table
            elif kind in (_X86_CALL, *_ARM_CALL) and not base <= target < base + self.size:
                target = stub
            _relocate(image, place, kind, base + place, target + addend)
        return image, {name: address for (name, _, _), address in zip(self._symbols, addresses)}

    def _contents(self, section: _Section) -> bytes:
        return self._code[section.offset : section.offset + section.size]

    def _relocations(self) -> Iterator[tuple[int, int, int, int]]:
        for section in self._sections:
            if section.kind == _RELOCATIONS and section.info in self._places:
                for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", self._contents(section)):
                    yield self._places[section.info] + offset, kind, symbol, addend


def _relocate(image: bytearray, place: int, kind: int, address: int, target: int) -> None:
    """Make the bytes at `place`, which will lie at `address`, refer to `target`."""
    if kind in (*_RELATIVE, _X86_CALL, *_X86_ENTRY):
        return struct.pack_into("<i", image, place, target - address)
    if kind in _ABSOLUTE:
        return struct.pack_into("<Q", image, place, target)
    if kind in _ARM_CALL:
        assert abs(target - address) < 2**27, "the code is too large for a call to cross it"
        field = (target - address >> 2) % 2**26
    elif kind in (_ARM_PAGE, _ARM_ENTRY_PAGE):
        pages = (target >> 12) - (address >> 12)
        field = pages % 4 << 29 | (pages >> 2) % 2**19 << 5
    else:
        field = target % 4096 // _ARM_OFFSETS[kind] << 10
    struct.pack_into("<I", image, place, struct.unpack_from("<I", image, place)[0] | field)
