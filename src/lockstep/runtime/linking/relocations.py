"""Each processor's relocations for position-independent code in the small code model."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from lockstep.runtime.linking.elf import LinkError

# Takes the image, the offset to patch, that place's address, and the address that it refers to.
Patch = Callable[[memoryview, int, int, int], None]

_INSTRUCTION, _DISTANCE, _ADDRESS = (struct.Struct(f"<{code}") for code in "IiQ")


@dataclass(frozen=True)
class Architecture:
    """A processor's relocations. Its `stub` has 8 bytes, and jumps to the address in the next 8.

    The `indirect` relocations refer to a word that holds the symbol's address, as in a GOT.
    """

    stub: bytes
    patches: Mapping[int, Patch]
    indirect: frozenset[int]


def _absolute(image: memoryview, offset: int, place: int, target: int) -> None:
    _ADDRESS.pack_into(image, offset, target)


def _relative(image: memoryview, offset: int, place: int, target: int) -> None:
    _DISTANCE.pack_into(image, offset, target - place)


def _set_bits(image: memoryview, offset: int, bits: int) -> None:
    _INSTRUCTION.pack_into(image, offset, _INSTRUCTION.unpack_from(image, offset)[0] | bits)


def _signed_field(value: int, bits: int) -> int:
    if not -1 << bits - 1 <= value < 1 << bits - 1:
        raise LinkError(f"a distance of {value} does not fit into {bits} bits")
    return value & (1 << bits) - 1


def _branch(image: memoryview, offset: int, place: int, target: int) -> None:
    _set_bits(image, offset, _signed_field(target - place >> 2, 26))


def _page(image: memoryview, offset: int, place: int, target: int) -> None:
    """`adrp` has the distance in pages of 4 KiB, with the two lowest bits apart."""
    pages = _signed_field((target >> 12) - (place >> 12), 21)
    _set_bits(image, offset, (pages & 3) << 29 | pages >> 2 << 5)


def _within_page(scale: int) -> Patch:
    """A load or a store counts in units of the `scale` bytes that it moves."""

    def patch(image: memoryview, offset: int, place: int, target: int) -> None:
        if target % scale:
            raise LinkError(f"an operand of {scale} bytes is not aligned")
        _set_bits(image, offset, (target & 0xFFF) // scale << 10)

    return patch


# By ELF's numbers for machines, and the psABIs' for relocations.
ARCHITECTURES = {
    62: Architecture(
        stub=bytes.fromhex("ff2502000000 cccc"),  # jmp [rip + 2]
        patches={
            1: _absolute,  # R_X86_64_64
            2: _relative,  # PC32
            4: _relative,  # PLT32
            9: _relative,  # GOTPCREL
            41: _relative,  # GOTPCRELX
            42: _relative,  # REX_GOTPCRELX
        },
        indirect=frozenset({9, 41, 42}),
    ),
    183: Architecture(
        stub=bytes.fromhex("50000058 00021fd6"),  # ldr x16, .+8; br x16
        patches={
            257: _absolute,  # R_AARCH64_ABS64
            261: _relative,  # PREL32
            275: _page,  # ADR_PREL_PG_HI21
            277: _within_page(1),  # ADD_ABS_LO12_NC
            278: _within_page(1),  # LDST8_ABS_LO12_NC
            282: _branch,  # JUMP26
            283: _branch,  # CALL26
            284: _within_page(2),  # LDST16_ABS_LO12_NC
            285: _within_page(4),  # LDST32_ABS_LO12_NC
            286: _within_page(8),  # LDST64_ABS_LO12_NC
            299: _within_page(16),  # LDST128_ABS_LO12_NC
            311: _page,  # ADR_GOT_PAGE
            312: _within_page(8),  # LD64_GOT_LO12_NC
        },
        indirect=frozenset({311, 312}),
    ),
}
