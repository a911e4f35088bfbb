"""Identifies the compiler by its content, and the runtime's interface by a number."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import platform
import sys
from pathlib import Path

from lockstep.store.folder import short_digest

# Counts the changes to what stored code relies on: the records of a Program, the tables of `abi`
# and the host functions. Raise it too when their meaning changes, or stored code proves wrong.
RUNTIME_INTERFACE = 5

_PACKAGE = Path(__file__).parents[1]
_SHAPING_THE_OUTPUT = ("llvmlite", "ml_dtypes", "numpy", "onnx")


def release() -> str:
    return str(sys.modules["lockstep"].__version__)


def build_info() -> str:
    return f"lockstep {release()}, Python {platform.python_version()}, {platform.machine()}"


@functools.cache
def compiler_digest() -> str:
    """A digest of lockstep's files, and of the versions of the packages that shape its output."""
    digest, root = hashlib.sha256(), str(_PACKAGE)
    # Every warm start comes here, and pathlib would take several times as long as the reading.
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(x for x in subfolders if x != "__pycache__")
        for path in filter(os.path.isfile, sorted(os.path.join(folder, x) for x in names)):
            with open(path, "rb", buffering=0) as file:
                digest.update(b"\0%b\0%b" % (os.fsencode(path.removeprefix(root)), file.read()))
    return short_digest(digest.digest(), *map(_installed, _SHAPING_THE_OUTPUT))


def _installed(package: str) -> list[str]:
    """Names such as `onnx-1.24.0.dist-info`. Importing it or `importlib.metadata` is slow."""
    spec = importlib.util.find_spec(package)
    assert spec is not None and spec.origin is not None
    names = os.listdir(Path(spec.origin).parents[1])
    return sorted(x for x in names if x.startswith((f"{package}-", f"{package}_weekly-")))
