"""The disk cache of compiled Programs. Any trouble with it costs a compile, never a run."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import logging
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lockstep import system
from lockstep.program.program import Program
from lockstep.program.target import Options, Target
from lockstep.store.container import Container, ContainerWriter, DamagedFile
from lockstep.store.folder import (
    evict,
    note_use,
    replacing,
    short_digest,
    usable_folder,
)
from lockstep.store.programs import read_program, write_program
from lockstep.store.reading import File
from lockstep.store.source import Source
from lockstep.store.versions import compiler_digest

# In the place of hints, this stands for the variant that tuning has found.
TUNED: Mapping[str, int] = {"tuned": 1}
_MAGIC = b"LOCKSTEP PROGRAM"
_WRITTEN_AT_ONCE_BYTES = 16 << 20
_WRITER = "lockstep-cache"

_log = logging.getLogger("lockstep")


def wait_for_writes() -> None:
    """Waits for the large entries that are being written in the background."""
    for thread in threading.enumerate():
        if thread.name == _WRITER and thread.is_alive():
            thread.join()


class CachedVariants:
    """The stored variants of one model, for one target and one set of options."""

    def __init__(self, source: Source, target: Target, options: Options) -> None:
        wait_for_writes()
        # The entries of one family share their weights.
        self._family = f"{source.digest[:32]}-{short_digest(target, compiler_digest())}"
        self._key = f"{self._family}-{short_digest(options)}"
        self._may_write = source.may_be_stored
        self._weights, self._has_warned = source.weights, False

    def with_options(self, options: Options) -> CachedVariants:
        other = copy.copy(self)
        other._key = f"{self._family}-{short_digest(options)}"
        return other

    def _name(self, hints: Mapping[str, int]) -> str:
        return f"{self._key}-{short_digest(sorted(hints.items()))}.program"

    def find(self, hints: Mapping[str, int]) -> Program | None:
        """The variant for these hints. With none, the one that loading the model gives."""
        return self._read(self._name(hints))

    def others(self) -> Iterator[Program]:
        stored = set()
        with contextlib.suppress(OSError):
            stored = {path.name for path in usable_folder().glob(f"{self._key}-*.program")}
        return filter(None, map(self._read, sorted(stored - {self._name({}), self._name(TUNED)})))

    def store(self, program: Program, hints: Mapping[str, int]) -> None:
        """Writes a variant, a large one beside the first run. The process waits for that to end."""
        if not self._may_write:
            return
        wait_for_writes()
        if program.weight_bytes < _WRITTEN_AT_ONCE_BYTES:
            self._write(self._name(hints), program)
        else:
            job = self._write, self._name(hints), program
            run = contextvars.copy_context().run
            threading.Thread(target=run, args=job, name=_WRITER, daemon=False).start()

    def _write(self, name: str, program: Program) -> None:
        place = ""
        try:
            path = usable_folder() / name
            place = f" in {str(path.parent)!r}"
            held = [sections["weights"] for _, sections in self._siblings(name, [])]
            elsewhere = {x for weights in held for x in weights if weights[x] is not None}
            with replacing(path, is_private=True) as file:
                writer = ContainerWriter(file, _MAGIC)
                writer.finish({"name": name, "program": write_program(writer, program, elsewhere)})
            evict(path)
        except OSError as error:
            if self._has_warned:
                return
            self._has_warned = True
            _log.warning(
                "The compiled model could not be cached%s (%s), so the next start compiles it "
                "again. Set LOCKSTEP_CACHE_DIR to a folder that can be written.",
                place,
                error.strerror or "there is no home folder",
            )

    def _read(self, name: str) -> Program | None:
        used: list[Path] = []
        try:
            container, sections = _open(path := usable_folder() / name)
            used.append(path)
            program = read_program(container, sections, self._weights, self._siblings(name, used))
        except OSError:
            return None
        except DamagedFile:
            # The next compile must not leave its weights to the entry that was read last.
            with contextlib.suppress(OSError, IndexError):
                system.remove_file(used[-1])
            return None
        for path in used:
            note_use(path)
        return program

    def _siblings(self, name: str, opened: list[Path]) -> Iterator[tuple[Container, Any]]:
        """The family's other entries. A piece of weights lies in the first that needed it."""
        for path in sorted(usable_folder().glob(f"{self._family}-*.program")):
            with contextlib.suppress(OSError, DamagedFile):
                if path.name != name:
                    entry = _open(path)
                    opened.append(path)
                    yield entry


def _open(path: Path) -> tuple[Container, Any]:
    container = Container(File(path), _MAGIC, is_private=True)
    if container.manifest.get("name") != path.name:
        raise DamagedFile("another entry was copied over it")
    return container, container.manifest["program"]
