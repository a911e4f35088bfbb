"""The disk cache of compiled Programs. Any trouble with it costs a compile, never a run."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import logging
import threading
from collections.abc import Iterator, Mapping

from lockstep.program.program import Program
from lockstep.program.target import Options, Target
from lockstep.store.container import Container, ContainerWriter, DamagedFile
from lockstep.store.folder import cache_folder as cache_folder
from lockstep.store.folder import (
    evict,
    is_cache_off,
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
    """Large entries are written in the background."""
    for thread in threading.enumerate():
        if thread.name == _WRITER and thread.is_alive():
            thread.join()


class CachedVariants:
    """The stored variants of one model, for one target and one set of options."""

    def __init__(self, source: Source, target: Target, options: Options) -> None:
        wait_for_writes()
        self._model, self._subject = source.digest[:32], (target, compiler_digest())
        self._key = f"{self._model}-{short_digest(self._subject, options)}"
        self._may_write = not source.is_secret and not is_cache_off()
        self._has_warned = False

    def with_options(self, options: Options) -> CachedVariants:
        other = copy.copy(self)
        other._key = f"{self._model}-{short_digest(self._subject, options)}"
        return other

    def _name(self, hints: Mapping[str, int]) -> str:
        return f"{self._key}-{short_digest(sorted(hints.items()))}.program"

    def find(self, hints: Mapping[str, int]) -> Program | None:
        """With no hints, the variant that loading the model gives."""
        return self._read(self._name(hints))

    def others(self) -> Iterator[Program]:
        stored = set()
        with contextlib.suppress(OSError):
            stored = {path.name for path in usable_folder().glob(f"{self._key}-*.program")}
        return filter(None, map(self._read, sorted(stored - {self._name({}), self._name(TUNED)})))

    def store(self, program: Program, hints: Mapping[str, int]) -> None:
        """Large weights are written beside the first run. The process waits for that to end."""
        if not self._may_write:
            return
        if program.weights.size < _WRITTEN_AT_ONCE_BYTES:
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
            with replacing(path, is_private=True) as file:
                writer = ContainerWriter(file, _MAGIC)
                writer.finish({"name": name, "program": write_program(writer, program)})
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
        try:
            container = Container(file := File(usable_folder() / name), _MAGIC, is_private=True)
            # Another entry may have been copied over this one.
            if container.manifest.get("name") != name:
                return None
            program = read_program(container, container.manifest["program"])
        except (OSError, DamagedFile):
            return None
        note_use(file.path)
        return program
