"""Makes `import onnxruntime` give lockstep.

The folder `shadow` holds a package and distribution records under onnxruntime's names. Putting it
first on the module path is all it takes, so nothing is patched and no `sitecustomize` is needed.
"""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

from lockstep.errors import InvalidArgument

__all__ = ["install"]

# The release whose interface lockstep has.
ONNXRUNTIME_VERSION = "1.32.0"

_NAME = "onnxruntime"
_SHADOW = Path(__file__).resolve().with_name("shadow")


def install() -> None:
    """From now on, `import onnxruntime` gives lockstep in this process."""
    if (imported := sys.modules.get(_NAME)) is not None and not _is_stand_in(imported):
        raise InvalidArgument(
            "onnxruntime is already imported, and whatever imported it would go on using it. "
            "Call lockstep.compat.install() before other imports, or use `lockstep exec`."
        )
    sys.path[:] = [str(_SHADOW), *ordinary_path()]


def child_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """An environment in which every Python process gets lockstep for onnxruntime."""
    folders = filter(None, [str(_SHADOW), environment.get("PYTHONPATH")])
    return {**environment, "PYTHONPATH": os.pathsep.join(folders)}


def real_folders() -> list[str]:
    """Where the real package is installed, if it is."""
    spec = importlib.machinery.PathFinder.find_spec(_NAME, ordinary_path())
    return list(spec.submodule_search_locations or ()) if spec and spec.origin else []


def import_real() -> ModuleType:
    """The real onnxruntime, whatever `import onnxruntime` gives. It may raise `ImportError`."""
    if _is_stand_in(sys.modules.get(_NAME)) or ordinary_path() != sys.path:
        return _import_behind_stand_in()
    return importlib.import_module(_NAME)


@functools.cache
def _import_behind_stand_in() -> ModuleType:
    """Imports the real package, which has its name to itself for a moment, as its modules need."""
    path, stand_ins = list(sys.path), _take_modules()
    sys.path[:] = ordinary_path()
    try:
        return importlib.import_module(_NAME)
    finally:
        _take_modules()
        sys.modules.update(stand_ins)
        sys.path[:] = path


def _take_modules() -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] == _NAME]
    return {name: sys.modules.pop(name) for name in names}


def ordinary_path() -> list[str]:
    """The module path without the stand-in's folder."""
    return [folder for folder in sys.path if folder != str(_SHADOW)]


def _is_stand_in(module: ModuleType | None) -> bool:
    return hasattr(module, "lockstep_version")
