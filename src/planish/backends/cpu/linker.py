"""Linking object files into an image. They are ELF, and hold only code and constants."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from planish.backends.cpu.runtime.image import Image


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
_GLOBAL = 1  # a symbol's binding
_X86_64, _AARCH64 = 62, 183
_ABSOLUTE, _RELATIVE = (1, 257), (2, 261)
_X86_CALL, _X86_ENTRY = 4, (9, 41, 42)
_ARM_CALL, _ARM_PAGE, _ARM_ENTRY_PAGE, _ARM_ENTRY_OFFSET = (282, 283), 275, 311, 312
# An address within its page, by the size of the access that it is counted in.
_ARM_OFFSETS = {277: 1, 278: 1, 284: 2, 285: 4, 286: 8, 299: 16, _ARM_ENTRY_OFFSET: 8}

# The C library is too far away for a call. So each of its functions gets a stub, which jumps to the address after it.
# Those addresses also serve as the global offset table.
_STUBS = {
    _X86_64: bytes.fromhex("ff2502000000cccc"),  # jmp *2(%rip)
    _AARCH64: bytes.fromhex("5000005800021fd6"),  # ldr x16, .+8; br x16
}
_STUB_BYTES = 16


def link(object_files: Sequence[bytes], data: Mapping[str, bytes], exports: Sequence[str]) -> Image:
    """Join object files and named data. Any other symbol is taken to be the C library's."""
    image, defined = bytearray(), dict[str, int]()
    files = [_ObjectFile(contents, image) for contents in object_files]
    for name, contents in data.items():
        defined[name] = _append(image, contents, _STUB_BYTES)
    for file in files:
        defined |= file.globals
    pointers: list[tuple[int, str]] = []
    stubs: dict[int | str, int] = {}

    def point(place: int, target: int | str, addend: int) -> None:
        pointers.append((place, target if isinstance(target, str) else ""))
        struct.pack_into("<q", image, place, addend if isinstance(target, str) else target + addend)

    def stub(target: int | str, machine: int) -> int:
        if target not in stubs:
            stubs[target] = _append(image, _STUBS[machine] + bytes(8), _STUB_BYTES)
            point(stubs[target] + 8, target, 0)
        return stubs[target]

    for file in files:
        for place, kind, symbol, addend in file.relocations():
            target = defined.get(symbol, symbol) if isinstance(symbol, str) else symbol
            if kind in _ABSOLUTE:
                point(place, target, addend)
            elif kind in (*_X86_ENTRY, _ARM_ENTRY_PAGE, _ARM_ENTRY_OFFSET):
                _relocate(image, place, kind, stub(target, file.machine) + 8 + addend)
            else:
                assert isinstance(target, int) or kind in (_X86_CALL, *_ARM_CALL), f"nothing defines {target}"
                _relocate(
                    image, place, kind, (stub(target, file.machine) if isinstance(target, str) else target) + addend
                )
    return Image(bytes(image), tuple(pointers), tuple((name, defined[name]) for name in exports))


def _append(image: bytearray, contents: bytes, alignment: int) -> int:
    image += bytes(-len(image) % alignment) + contents
    return len(image) - len(contents)


class _ObjectFile:
    def __init__(self, contents: bytes, image: bytearray) -> None:
        """Read an object file, and append its sections to an image."""
        self._contents = contents
        self.machine, start, count = struct.unpack_from("<18xH20xQ12xH", contents)
        headers = struct.iter_unpack("<IIQQQQIIQQ", contents[start : start + 64 * count])
        self._sections = list(map(_Section._make, headers))
        self._places = {
            number: _append(image, self._bytes(section), max(section.alignment, 1))
            for number, section in enumerate(self._sections)
            if section.flags & _LOADED
        }
        (table,) = (section for section in self._sections if section.kind == _SYMBOLS)
        names = self._bytes(self._sections[table.link])
        self.globals: dict[str, int] = {}
        self._symbols: list[int | str] = []  # each one's place, or its name if it is defined elsewhere
        for at, kind, section, value in struct.iter_unpack("<IBxHQ8x", self._bytes(table)):
            name, place = names[at : names.index(0, at)].decode(), self._places.get(section, 0) + value
            self._symbols.append(place if section else name)
            if section and kind >> 4 == _GLOBAL:
                self.globals[name] = place

    def relocations(self) -> Iterator[tuple[int, int, int | str, int]]:
        """List the place, kind, symbol and addend of each."""
        for section in self._sections:
            if section.kind == _RELOCATIONS and section.info in self._places:
                for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", self._bytes(section)):
                    yield self._places[section.info] + offset, kind, self._symbols[symbol], addend

    def _bytes(self, section: _Section) -> bytes:
        return self._contents[section.offset : section.offset + section.size]


def _relocate(image: bytearray, place: int, kind: int, target: int) -> None:
    """Make the bytes at one place refer to another."""
    if kind in (*_RELATIVE, _X86_CALL, *_X86_ENTRY):
        return struct.pack_into("<i", image, place, target - place)
    if kind in _ARM_CALL:
        assert abs(target - place) < 2**27, "the code is too large for a call to cross it"
        field = (target - place >> 2) % 2**26
    elif kind in (_ARM_PAGE, _ARM_ENTRY_PAGE):
        pages = (target >> 12) - (place >> 12)
        field = pages % 4 << 29 | (pages >> 2) % 2**19 << 5
    else:
        field = target % 4096 // _ARM_OFFSETS[kind] << 10
    struct.pack_into("<I", image, place, struct.unpack_from("<I", image, place)[0] | field)
