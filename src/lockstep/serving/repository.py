"""Finds the models that are to be served, and their versions."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass
from pathlib import Path

from lockstep.errors import InvalidArgument, LockstepError, NoSuchFile
from lockstep.scoring.model import Recipe
from lockstep.store.source import ENGINE_SUFFIXES
from lockstep.tools.engines import Engine
from lockstep.tools.hub import locate_model

# Each model's versions, or what is wrong with it.
Listing = dict[str, dict[int, Recipe] | Exception]

_SUFFIXES = (".onnx", *ENGINE_SUFFIXES)
_CONFIG = "config.pbtxt"

_log = logging.getLogger("lockstep")


@dataclass(frozen=True)
class Repository:
    """A model repository. `location` is one model, which may have a `name`, or a folder."""

    location: str
    name: str | None = None
    device: str | None = None
    precision: str | None = None
    outputs: tuple[str, ...] = ()
    batch_size: int = 32

    def read(self) -> Listing:
        if not (folder := Path(self.location).absolute()).is_dir():
            name = _checked(self.name or Path(self.location).stem, "Give one with --name")
            return {name: {1: self._recipe(locate_model(self.location))}}
        if self.name is not None:
            raise InvalidArgument("In a folder, models have their own names. Leave out --name.")
        listing: Listing = {}
        for entry in _visible(folder):
            name = entry.name if entry.is_dir() else entry.stem
            try:
                if files := _versions_of(entry):
                    if _checked(name, f"Rename {str(entry)!r} to one") in listing:
                        raise InvalidArgument(f"Two models in {str(folder)!r} have this name.")
                    listing[name] = {version: self._recipe(x) for version, x in files.items()}
            except (LockstepError, OSError) as error:
                listing[name] = error
        if not listing:
            raise NoSuchFile(
                f"{str(folder)!r} holds no model. Put NAME.onnx or NAME/1/model.onnx into it."
            )
        return listing

    def _recipe(self, path: Path) -> Recipe:
        engine = Engine.suiting(path, self.device, self.precision)
        return Recipe(str(path), engine, self.outputs, self.batch_size)


def _checked(name: str, advice: str) -> str:
    if not re.fullmatch(r"[\w.+-]*\w[\w.+-]*", name, re.ASCII):
        raise InvalidArgument(
            f"The name {name!r} does not fit in a URL. {advice} of letters, digits, dots and "
            "dashes."
        )
    return name


def _visible(folder: Path) -> list[Path]:
    return sorted(x for x in folder.iterdir() if not x.name.startswith("."))


def _versions_of(entry: Path) -> dict[int, Path]:
    """Empty for what is no model."""
    if not entry.is_dir():
        return {1: entry} if entry.suffix.lower() in _SUFFIXES else {}
    inside = _visible(entry)
    folders = {int(x.name): x for x in inside if re.fullmatch("[1-9][0-9]{0,17}", x.name)}
    if (entry / _CONFIG).exists():
        return _configured_versions(entry, folders or {1: entry})
    if not folders and not any(x.suffix.lower() in _SUFFIXES for x in inside):
        _log.warning("The folder %r holds no model, and is passed over.", str(entry))
        return {}
    return {version: _model_in(x) for version, x in (folders or {1: entry}).items()}


def _configured_versions(entry: Path, folders: dict[int, Path]) -> dict[int, Path]:
    from lockstep.serving.triton_config import TritonConfig

    config = TritonConfig(entry / _CONFIG)
    if not (chosen := config.chosen(folders)) or set(chosen) - folders.keys():
        raise InvalidArgument(
            f"The version_policy in {str(entry / _CONFIG)!r} asks for the versions {chosen}, and "
            f"there are {sorted(folders)}."
        )
    return {version: _model_in(folders[version], config.file_name) for version in chosen}


def _model_in(folder: Path, name: str = "") -> Path:
    found = [x for x in _visible(folder) if x.suffix.lower() in _SUFFIXES]
    if name:
        found = [x for x in [folder / name] if x.exists()]
    elif len(found) > 1:
        found = [x for x in found if x.stem == "model"] or found
    if len(found) != 1:
        raise InvalidArgument(
            f"{str(folder)!r} must hold one model, such as {name or 'model.onnx'}, but has "
            f"{[x.name for x in found] or 'none'}."
        )
    # Triton lets a model with external data be a folder.
    return _model_in(found[0]) if found[0].is_dir() else found[0]
