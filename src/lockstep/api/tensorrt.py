"""`TensorrtExecutionProvider`: lockstep's engines under the options of that provider."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections.abc import Mapping
from pathlib import Path

from lockstep.api.provider_options import profile_of
from lockstep.errors import InvalidProtobuf
from lockstep.models.compatibility import Hardware
from lockstep.models.isolation import call_isolated
from lockstep.models.loading import needs_child, take_over
from lockstep.models.runner import Runner, open_compiled
from lockstep.program.shapes import ShapeRange
from lockstep.program.target import Options, Progress, Target
from lockstep.runtime.device import Device
from lockstep.store.engine import Compiled, write_engine
from lockstep.store.folder import evict, short_digest, usable_folder
from lockstep.store.reading import File
from lockstep.store.source import Source
from lockstep.store.versions import compiler_digest
from lockstep.system import make_trusted

_log = logging.getLogger("lockstep")


def open_as_tensorrt(
    source: Source, device: Device, options: Options, settings: Mapping[str, str]
) -> Runner:
    """Opens a model through an engine that is built and cached as the provider's `settings` say."""
    _log.warning(
        "TensorrtExecutionProvider runs lockstep's own engines. NVIDIA's TensorRT library is not "
        "involved."
    )
    shapes, is_kept = profile_of(settings), settings["trt_engine_cache_enable"] == "1"
    # An engine records no session options but the precision.
    overrides = source.overrides
    is_plain = options == Options(options.precision)
    is_plain &= not (overrides.files or overrides.initializers)
    if is_kept and not is_plain:
        _log.warning(
            "No engine is written to trt_engine_cache_path, as the session's options change the "
            "compiled code."
        )
    # Only a program that asks for an engine's file gets one of a model that it passed in memory.
    may_store = is_kept or (shapes.optimal and source.may_be_stored)
    if source.engine is not None or not is_plain or not may_store:
        return open_compiled(source, device, options)
    take_over(source)
    hardware = Hardware.of(device)
    key = short_digest(source.file_digest, hardware, options, shapes)
    folder = Path(settings.get("trt_engine_cache_path", "")).absolute()
    prefix = settings.get("trt_engine_cache_prefix") or "lockstep"
    try:
        path = folder / f"{prefix}_{key}_{hardware.name}.engine"
        path = path if is_kept else usable_folder() / f"{key}.engine"
        try:
            if (engine := _fresh_engine(path, source)) is not None:
                return open_compiled(engine, device, options)
        except InvalidProtobuf:
            _log.warning("The cached engine %r is damaged, and is built again.", str(path))
        build = functools.partial(_build, path, device.target, options, shapes, not is_kept)
        if needs_child(source):
            call_isolated(functools.partial(build, source.detached()), None)
        else:
            build(source, None)
    except OSError as error:
        _log.warning(
            "The engine could not be written to %s (%s), so the model runs without one. Choose "
            "another trt_engine_cache_path.",
            *(repr(str(folder)) if is_kept else "the cache", error.strerror or error),
        )
        return open_compiled(source, device, options)
    # Another process may have replaced it already.
    return open_compiled(_fresh_engine(path, source) or source, device, options)


def _origin(source: Source) -> dict[str, str]:
    """What an engine depends on beside what its name covers. If that changes, it is replaced."""
    return {"compiler": compiler_digest(), "model": source.digest}


def _fresh_engine(path: Path, source: Source) -> Source | None:
    """The cached engine, if it is current and no other user can have put its code there."""
    with contextlib.suppress(OSError):
        if File(path).is_trusted():
            stored = Source(path)
            stored.is_secret, stored.operators = source.is_secret, source.operators
            if stored.engine is None:
                raise InvalidProtobuf
            if stored.engine.notes == _origin(source):
                return stored
    return None


def _build(
    path: Path,
    target: Target,
    options: Options,
    shapes: ShapeRange,
    is_private: bool,
    source: Source,
    progress: Progress | None,
) -> None:
    from lockstep.models.building import Blueprint

    path.parent.mkdir(0o700 if is_private else 0o777, parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(0, "Permission denied")
    blueprint = Blueprint(source, options, shapes, progress)
    for corner in filter(None, shapes.corners()):
        blueprint.cover(corner)
    compiled = Compiled(target, blueprint.programs(target))
    model, notes = blueprint.portable_model(), _origin(source)
    write_engine(path, model, [compiled], options, shapes, notes=notes, is_private=is_private)
    if is_private:
        evict(path)
    else:
        make_trusted(path)
