"""An engine: a portable model and its compiled variants for some targets, in one file.

The manifest of format 1 is spelled out here by hand, since every later release must read it.
Programs are not part of that promise: only a release with the same `runtime` number decodes them.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lockstep.dtypes import Array
from lockstep.errors import InvalidProtobuf, NoSuchFile
from lockstep.program.program import Program, Weight
from lockstep.program.shapes import ShapeRange
from lockstep.program.target import CudaTarget, Options, Target
from lockstep.store.container import MAGIC_BYTES, Container, ContainerWriter, DamagedFile
from lockstep.store.folder import replacing
from lockstep.store.programs import read_program, write_program
from lockstep.store.reading import File
from lockstep.store.versions import RUNTIME_INTERFACE, release

FORMAT = 1
_MAGIC = b"LOCKSTEP ENGINE\n"


@dataclass(frozen=True)
class PortableModel:
    """An .onnx file's content, and its external data by the locations that it names."""

    content: Array
    data: Mapping[str, Array] = field(default_factory=dict)


@dataclass(frozen=True)
class Compiled:
    """One target's variants. If it `is_tuned`, the first is for the optimal shapes alone."""

    target: Target
    programs: Sequence[Program]
    is_tuned: bool = False


@dataclass(frozen=True)
class StoredCode:
    """What one target's variants need of the hardware. `capability` is None for the CPU."""

    name: str
    triple: str
    features: frozenset[str]
    capability: int | None
    shared_memory: int
    has_cubins: bool
    is_tuned: bool
    variants: tuple[Any, ...]
    has_mma: bool = False


def is_engine(source: File | Path | bytes) -> bool:
    """Whether the content is an engine's. What cannot be read is left to the loader of models."""
    if isinstance(source, bytes):
        return source.startswith(_MAGIC)
    with contextlib.suppress(OSError, ValueError):
        file = File(source) if isinstance(source, Path) else source
        return file.read(0, MAGIC_BYTES).tobytes() == _MAGIC
    return False


def write_engine(
    path: Path,
    model: PortableModel,
    compiled: Sequence[Compiled],
    options: Options,
    shapes: ShapeRange,
    *,
    notes: Any = None,
    is_private: bool = False,
) -> None:
    """Writes an engine atomically. `notes` is any JSON value, which `EngineFile` gives back."""
    digest = hashlib.sha256(model.content.data)
    for content in model.data.values():
        digest.update(content.data)
    with replacing(path, is_private=is_private) as file:
        writer = ContainerWriter(file, _MAGIC)
        manifest = {
            "format": FORMAT,
            "lockstep": release(),
            "runtime": RUNTIME_INTERFACE,
            "device": compiled[0].target.device,
            "precision": options.precision,
            "wide_nodes": options.wide_nodes,
            "shapes": {"min": shapes.smallest, "opt": shapes.optimal, "max": shapes.largest},
            "targets": [_write_target(writer, x) for x in compiled],
            "model": {
                "sha256": digest.hexdigest(),
                "onnx": writer.add(model.content),
                "data": {location: writer.add(x) for location, x in model.data.items()},
            },
            "notes": notes,
        }
        writer.finish(manifest)


def _write_target(writer: ContainerWriter, compiled: Compiled) -> dict[str, Any]:
    target = compiled.target
    gpu, host = (target, target.host) if isinstance(target, CudaTarget) else (None, target)
    functions = [function for program in compiled.programs for function in program.gpu_functions]
    return {
        "name": target.name,
        "triple": host.triple,
        "features": host.features.split(","),
        "capability": gpu.capability if gpu else None,
        "shared_memory": max((function.shared_memory for function in functions), default=0),
        "cubins": any(function.is_cubin for function in functions),
        "mma": any(b"mma.sync" in x.image for x in functions if not x.is_cubin),
        "tuned": compiled.is_tuned,
        "variants": [write_program(writer, program) for program in compiled.programs],
    }


def _read_target(entry: Mapping[str, Any]) -> StoredCode:
    return StoredCode(
        entry["name"],
        entry["triple"],
        frozenset(entry["features"]),
        entry["capability"],
        entry["shared_memory"],
        entry["cubins"],
        entry["tuned"],
        tuple(entry["variants"]),
        entry.get("mma", False),
    )


class EngineFile:
    """An open engine. Its manifest is checked at once, and each section when it is needed."""

    def __init__(self, source: File | Path | bytes) -> None:
        path = source.path if isinstance(source, File) else source
        self.subject = f"The engine {str(path)!r}" if isinstance(path, Path) else "The engine"
        with self._refusing_damage():
            opened = File(source) if isinstance(source, Path) else source
            self._container = Container(opened, _MAGIC)
            manifest = self._container.manifest
            if manifest["format"] != FORMAT:
                raise InvalidProtobuf(
                    f"{self.subject} has the format {manifest['format']}, and lockstep "
                    f"{release()} reads only {FORMAT}. Upgrade lockstep, or build it again."
                )
        self.size: int = self._container.size
        self.release: str = manifest["lockstep"]
        self.is_current = manifest["runtime"] == RUNTIME_INTERFACE
        self.device: str = manifest["device"]
        self.precision: str = manifest["precision"]
        self.wide_nodes: tuple[str, ...] = tuple(manifest["wide_nodes"])
        bounds = [manifest["shapes"][bound] for bound in ("min", "opt", "max")]
        self.shapes = ShapeRange(*({name: tuple(x[name]) for name in x} for x in bounds))
        self.targets = list(map(_read_target, manifest["targets"]))
        self.digest = self._container.digest
        # The sections of the external data by location, and that of the .onnx file under None.
        self._portable = {None: manifest["model"]["onnx"], **manifest["model"]["data"]}
        self.notes: Any = manifest["notes"]

    def programs(self, code: StoredCode, loaded: MutableMapping[str, Weight]) -> Iterator[Program]:
        """Reads one target's variants. They share the weights that are `loaded`, and add theirs."""
        assert self.is_current
        for variant in code.variants:
            with self._refusing_damage():
                program = read_program(self._container, variant, loaded)
            yield program

    def portable_ranges(self) -> dict[str | None, tuple[int, int]]:
        """The offset and size of the .onnx file, under None, and of its data, by location."""
        with self._refusing_damage():
            return {x: self._container.range_of(number) for x, number in self._portable.items()}

    def check_portable(self, location: str | None, content: Array) -> None:
        with self._refusing_damage():
            self._container.check_content(self._portable[location], content)

    def check(self, *, large_too: bool) -> None:
        with self._refusing_damage():
            self._container.check(large_too=large_too)

    @contextlib.contextmanager
    def _refusing_damage(self) -> Iterator[None]:
        try:
            yield
        except DamagedFile as damage:
            raise InvalidProtobuf(
                f"{self.subject} is damaged: {damage}. Copy it again, or build it again with "
                "`lockstep build`."
            ) from None
        except OSError as error:
            raise NoSuchFile(f"{self.subject} cannot be read: {error.strerror}.") from None
