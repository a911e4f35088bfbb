"""Runs an engine's own code where that fits, and otherwise compiles the portable model in it."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterator
from dataclasses import replace

from lockstep.errors import InvalidProtobuf, NoSuchFile, TensorCoresFailed
from lockstep.models.compatibility import Hardware
from lockstep.models.loading import (
    Loader,
    fork_safe_variants,
    has_same_operators,
    install,
    take_over,
)
from lockstep.program.program import Program
from lockstep.program.target import Options, Progress
from lockstep.runtime.device import Device
from lockstep.runtime.loaded import LoadedProgram
from lockstep.runtime.variants import Variants
from lockstep.store.engine import EngineFile
from lockstep.store.source import ENGINE_SUFFIXES, Source

_log = logging.getLogger("lockstep")


def engine_variants(
    source: Source, device: Device, options: Options, progress: Progress | None
) -> Variants[LoadedProgram]:
    engine = source.engine
    assert engine is not None
    hardware = Hardware.of(device)
    wide = engine.wide_nodes if options.precision == engine.precision else ()

    @functools.cache
    def portable() -> Loader:
        return Loader(source, device, replace(options, wide_nodes=wide), progress)

    def say_why(reason: str) -> None:
        _log.warning(
            "%s %s. So the portable model in it is compiled for %s, or taken from the cache.%s",
            engine.subject,
            reason,
            hardware.name,
            "" if _distrust(source) else " `lockstep build` makes an engine that needs neither.",
        )

    def variants(programs: list[Program], reason: str | None) -> Iterator[LoadedProgram]:
        has_any = False
        try:
            while programs:
                yield install(programs.pop(0), device)
                has_any = True
        except TensorCoresFailed as failure:
            programs.clear()
            reason = f"has code that the driver refuses: {failure.first_cause}"
        built_for = f" (it is built for {engine.shapes})" if engine.shapes.optimal else ""
        say_why(reason or f"has no code for these inputs{built_for}")
        if not has_any:
            yield portable().variant({})
        yield from portable().stored(first_too=has_any)

    reason = _distrust(source) or _mismatch(engine, hardware, options)
    code = None if reason else hardware.best_of(engine.targets)
    try:
        engine.check(large_too=False)
        # All are read now, since the file may be gone by the time that a run needs another.
        programs = [] if code is None else list(engine.programs(code, source.weights))
    except (InvalidProtobuf, NoSuchFile):
        if not source.is_kept:
            raise
        code, programs, reason = None, [], "has changed or gone since the session was made"
    take_over(source)
    if not all(has_same_operators(program, source, options) for program in programs):
        code, programs, reason = None, [], "was built with other definitions of its operators"
    if code is not None and hardware.is_underused_by(code):
        _log.warning(
            "%s has no code for %s. Its code for %s runs, which may be slower. Add --target %s.",
            *(engine.subject, hardware.name, code.name, hardware.name),
        )
    stored = variants(programs, reason)
    return fork_safe_variants(
        next(stored),
        lambda hints: portable().variant(hints),
        stored,
        is_preferred=code is not None and code.is_tuned,
    )


def _distrust(source: Source) -> str | None:
    if not source.may_run_code:
        return (
            "holds native code, which runs only if the file's name ends in "
            f"{' or '.join(ENGINE_SUFFIXES)}, or with SessionOptions.allow_engine_code"
        )
    return "has other weights than the session's options give" if source.overrides else None


def _mismatch(engine: EngineFile, hardware: Hardware, options: Options) -> str | None:
    if not engine.is_current:
        return f"was built by lockstep {engine.release}, for another runtime than this one's"
    if hardware.best_of(engine.targets) is None:
        obstacles = "; ".join(filter(None, map(hardware.obstacle, engine.targets)))
        return f"does not fit this machine: {obstacles}"
    if options.precision != engine.precision:
        return f"is built in {engine.precision}, and {options.precision} is asked for"
    if options != Options(engine.precision):
        return "is built with all optimizations and free dimensions, unlike the session's options"
    return None
