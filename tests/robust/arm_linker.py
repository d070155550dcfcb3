"""Just enough of a linker for aarch64, so that the emulator is the only program that the tests need."""

import struct
from collections import namedtuple

Section = namedtuple("Section", "name kind flags address offset size link info alignment entry_size")
Symbol = namedtuple("Symbol", "name info other section value size")
SYMBOLS, RELOCATIONS, ZEROS, ALLOCATED = 2, 4, 8, 2
# The lower 12 bits of an address, by the size of the access that they are counted in.
LOW_BITS = {277: 1, 278: 1, 284: 2, 285: 4, 286: 8, 299: 16}


def link(code, base, imported):
    """The image of an object file at the address `base`, and its symbols. `imported(name)` gives an address."""
    (start,), (count,) = struct.unpack_from("<Q", code, 40), struct.unpack_from("<H", code, 60)
    sections = [Section(*fields) for fields in struct.iter_unpack("<IIQQQQIIQQ", code[start : start + 64 * count])]
    contents = [bytes(s.size) if s.kind == ZEROS else code[s.offset : s.offset + s.size] for s in sections]
    image, places = bytearray(), {}
    for number, section in enumerate(sections):
        if section.flags & ALLOCATED:
            image += bytes(-len(image) % max(section.alignment, 1))
            places[number] = len(image)
            image += contents[number]

    (table,) = (number for number, section in enumerate(sections) if section.kind == SYMBOLS)
    addresses, named = [], {}
    for symbol in map(Symbol._make, struct.iter_unpack("<IBBHQQ", contents[table])):
        name = contents[sections[table].link][symbol.name :].partition(b"\0")[0].decode()
        is_imported = name and not symbol.section
        addresses.append(imported(name) if is_imported else base + places.get(symbol.section, 0) + symbol.value)
        named[name] = addresses[-1]

    for section, entries in zip(sections, contents):
        if section.kind == RELOCATIONS and section.info in places:
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", entries):
                _relocate(image, base, places[section.info] + offset, kind, addresses[symbol] + addend)
    return bytes(image), named


def _relocate(image, base, at, kind, target):
    """The kinds are numbered as in "ELF for the Arm 64-bit Architecture"."""
    (word,), distance = struct.unpack_from("<I", image, at), target - (base + at)
    if kind in (282, 283):  # a branch
        word |= (distance >> 2) % 2**26
    elif kind == 275:  # adrp
        pages = (target >> 12) - ((base + at) >> 12)
        word |= pages % 4 << 29 | (pages >> 2) % 2**19 << 5
    elif kind == 261:
        word = distance % 2**32
    else:
        word |= target % 4096 // LOW_BITS[kind] << 10
    struct.pack_into("<I", image, at, word)


def program(image, base, entry):
    """An executable file with one segment."""
    header = struct.pack("<4s4B8xHHIQQQIHHH6x", b"\x7fELF", 2, 1, 1, 0, 2, 183, 1, entry, 64, 0, 0, 64, 56, 1)
    segment = struct.pack("<IIQQQQQQ", 1, 7, 1 << 16, base, base, len(image), len(image), 1 << 16)
    return (header + segment).ljust(1 << 16, b"\0") + image
