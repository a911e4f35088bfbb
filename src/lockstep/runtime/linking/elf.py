"""Reads a relocatable ELF object of 64 bits, little-endian."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

# The magic with the class and the byte order, the machine, and the sections' offset and count.
_HEADER = struct.Struct("<6s12xH20xQ12xH2x")
_MAGIC = b"\x7fELF\x02\x01"
_SECTION = struct.Struct("<4xIQ8xQQIIQ8x")
# The offset of the name, the section's number, and the offset in that section.
_SYMBOL = struct.Struct("<I2xHQ8x")
# The offset in the section, the type, the symbol's number and the addend.
_RELOCATION = struct.Struct("<QIIq")

_SYMBOL_TABLE, _RELOCATIONS, _ZEROS, _UNWIND_TABLE = 2, 4, 8, 0x7000_0001
_WRITABLE, _ALLOCATED = 1, 2
UNDEFINED = 0


class LinkError(Exception):
    """The objects make no program."""


class Section(NamedTuple):
    type: int
    flags: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int

    @property
    def is_loaded(self) -> bool:
        """Whether it goes into memory. No exception crosses our code, so no unwind table does."""
        return bool(self.flags & _ALLOCATED) and self.type != _UNWIND_TABLE

    @property
    def is_writable(self) -> bool:
        return bool(self.flags & _WRITABLE)


class ObjectFile:
    """A parsed object. `symbols` have a section and offset. `names` has the global ones."""

    def __init__(self, image: bytes) -> None:
        self._image = memoryview(image)
        magic, self.machine, start, count = _HEADER.unpack_from(image)
        if magic != _MAGIC:
            raise LinkError("an object is not in the ELF format")
        table = self._image[start : start + count * _SECTION.size]
        self.sections = list(map(Section._make, _SECTION.iter_unpack(table)))
        (symbols,) = (section for section in self.sections if section.type == _SYMBOL_TABLE)
        entries = list(_SYMBOL.iter_unpack(self.content(symbols)))
        self.symbols: list[tuple[int, int]] = [entry[1:] for entry in entries]
        self.names: dict[int, str] = {}
        for number in range(symbols.info, len(entries)):
            first = self.sections[symbols.link].offset + entries[number][0]
            self.names[number] = image[first : image.index(0, first)].decode()

    def content(self, section: Section) -> memoryview:
        """A section's bytes, which are empty for one that is all zeros."""
        size = 0 if section.type == _ZEROS else section.size
        return self._image[section.offset : section.offset + size]

    def relocations(self) -> Iterator[tuple[int, Iterator[tuple[int, int, int, int]]]]:
        """The number of each section that is loaded and has some, with those."""
        for section in self.sections:
            if section.type == _RELOCATIONS and self.sections[section.info].is_loaded:
                yield section.info, _RELOCATION.iter_unpack(self.content(section))
