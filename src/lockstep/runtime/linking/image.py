"""Lays objects out in one block of memory, so that 32-bit distances reach all of it."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterable

from lockstep.runtime.linking.elf import UNDEFINED, LinkError, ObjectFile
from lockstep.runtime.linking.relocations import ARCHITECTURES

# A loop's place in its cache lines, and so its speed, must not depend on the other objects.
_LINE_BYTES = 64
_STUB_BYTES, _SLOT_BYTES = 8, 16


class Image:
    """Slots, code and constants up to `executable_size`, then pages of variables up to `size`.

    Each global symbol has a slot: a stub that jumps to it, and its address. Through those the
    code reaches functions of the process, which may lie anywhere. `offsets` has the others.
    """

    def __init__(self, objects: Iterable[bytes]) -> None:
        self._files = [ObjectFile(image) for image in objects]
        machines = {file.machine for file in self._files}
        if len(machines) != 1 or not machines <= ARCHITECTURES.keys():
            raise LinkError(f"the objects are for the machines {sorted(machines)}")
        self._architecture = ARCHITECTURES[machines.pop()]
        names = dict.fromkeys(name for file in self._files for name in file.names.values())
        self._slots = {name: number * _SLOT_BYTES for number, name in enumerate(names)}
        self.size = len(names) * _SLOT_BYTES
        # For each file, the offsets of its sections.
        self._starts: list[dict[int, int]] = [{} for _ in self._files]
        self._place(writable=False)
        self.executable_size = self.size = self.size + -self.size % mmap.PAGESIZE
        self._place(writable=True)
        self.offsets = self._definitions()

    def _place(self, *, writable: bool) -> None:
        for file, starts in zip(self._files, self._starts, strict=True):
            for number, section in enumerate(file.sections):
                if section.is_loaded and section.is_writable == writable:
                    starts[number] = self.size + -self.size % max(section.alignment, _LINE_BYTES)
                    self.size = starts[number] + section.size

    def _definitions(self) -> dict[str, int]:
        offsets: dict[str, int] = {}
        for file, starts in zip(self._files, self._starts, strict=True):
            for number, name in file.names.items():
                section, offset = file.symbols[number]
                if section != UNDEFINED:
                    if name in offsets:
                        raise LinkError(f"{name} is defined twice")
                    offsets[name] = starts[section] + offset
        return offsets

    def write(self, memory: memoryview, base: int, find: Callable[[str], int]) -> None:
        """Links into zeroed memory at `base`. `find` gives the address of undefined symbols."""
        filled: set[str] = set()

        def slot_of(name: str) -> int:
            slot = self._slots[name]
            if name not in filled:
                address = base + self.offsets[name] if name in self.offsets else find(name)
                entry = self._architecture.stub + address.to_bytes(8, "little")
                memory[slot : slot + _SLOT_BYTES] = entry
                filled.add(name)
            return slot

        for file, starts in zip(self._files, self._starts, strict=True):
            for number, start in starts.items():
                content = file.content(file.sections[number])
                memory[start : start + len(content)] = content
            self._relocate(file, starts, memory, base, slot_of)

    def _relocate(
        self,
        file: ObjectFile,
        starts: dict[int, int],
        memory: memoryview,
        base: int,
        slot_of: Callable[[str], int],
    ) -> None:
        patches, indirect = self._architecture.patches, self._architecture.indirect
        for patched, relocations in file.relocations():
            for offset, kind, symbol, addend in relocations:
                if kind not in patches:
                    raise LinkError(f"relocations of type {kind} are not supported")
                section, target = file.symbols[symbol]
                if kind in indirect:
                    target = slot_of(file.names[symbol]) + _STUB_BYTES
                elif section != UNDEFINED:
                    target += starts[section]
                else:
                    target = self.offsets.get(name := file.names[symbol]) or slot_of(name)
                offset += starts[patched]
                patches[kind](memory, offset, base + offset, base + target + addend)
