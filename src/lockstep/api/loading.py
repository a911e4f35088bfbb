"""Puts the variants of a model on a device: from the cache, or from the compiler."""

from __future__ import annotations

import gc
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from lockstep.errors import TensorCoresFailed
from lockstep.program.cache import TUNED, CachedVariants
from lockstep.program.engine import EngineFile
from lockstep.program.placement import placement_of
from lockstep.program.program import Program
from lockstep.program.target import Options
from lockstep.runtime.device import Device
from lockstep.runtime.loaded import LoadedProgram

# Told how many of how many functions are compiled.
Progress = Callable[[int, int], None]

_WORTH_A_COLLECTION_BYTES = 16 << 20

_log = logging.getLogger("lockstep")


def install(program: Program, device: Device) -> LoadedProgram:
    loaded = LoadedProgram(program, device)
    for warning in program.warnings:
        _log.warning("%s", warning)
    return loaded


class Loader:
    """An engine stands for the portable model in it."""

    def __init__(
        self,
        source: Path | bytes | EngineFile,
        device: Device,
        options: Options,
        progress: Progress | None,
    ) -> None:
        self._source, self._device, self._progress = source, device, progress
        self._key = source.model_digest.encode() if isinstance(source, EngineFile) else source
        self._options, self._cache = options, CachedVariants(self._key, device.target, options)

    def variant(self, hints: Mapping[str, int]) -> LoadedProgram:
        """The one for a run with these symbols. With none, the one that loading the model gives."""
        while True:
            program = self._cache.find(hints) or self._compile(hints)
            if (loaded := self._install(program)) is not None:
                return loaded

    def tuned(self) -> LoadedProgram | None:
        program = self._cache.find(TUNED)
        return None if program is None else self._install(program)

    def stored(self, *, first_too: bool = False) -> Iterator[LoadedProgram]:
        """Those that the cache has from earlier runs."""
        first = self._cache.find({}) if first_too else None
        for programs in (filter(None, [first]), self._cache.others()):
            yield from filter(None, map(self._install, programs))

    def _install(self, program: Program) -> LoadedProgram | None:
        """None if the driver refuses tensor-core kernels, which later compiles then leave out."""
        try:
            return install(program, self._device)
        except TensorCoresFailed as failure:
            kernels = placement_of(program, self._device.name)
            refused = [x for x in kernels if not failure.causes.keys().isdisjoint(x.functions)]
            _log.warning("%s", failure.warning("load", [node for x in refused for node in x.nodes]))
            names = tuple(sorted({*self._options.generic_kernels, *failure.causes}))
            self._options = replace(self._options, generic_kernels=names)
            self._cache = self._cache.with_options(self._options)
            return None

    def _compile(self, hints: Mapping[str, int]) -> Program:
        from lockstep.api.compiling import Compilable

        source, options = self._source, self._options
        # The model is read again for each variant, so that its weights need not stay in memory.
        try:
            read = Compilable.read(
                source.portable_model() if isinstance(source, EngineFile) else source, options
            )
        finally:
            # A file that is gone or has changed is the better explanation of a failure, too.
            self._cache.require_unchanged()
        program = read.compile(self._device.target, options, hints, self._progress)
        self._cache.store(program, hints, read.model.external_files)
        del read
        if program.weights.size >= _WORTH_A_COLLECTION_BYTES:
            # Cycles among the compiler's objects hold the model's own copy of the weights.
            gc.collect()
        return program
