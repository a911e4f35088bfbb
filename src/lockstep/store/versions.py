"""Tells whether stored code was made by this lockstep. Its version number alone is too coarse."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from lockstep.store.folder import short_digest

_PACKAGE = Path(__file__).parents[1]


def release() -> str:
    return str(sys.modules["lockstep"].__version__)


def _source_digest(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in sorted(paths):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:32]


@functools.cache
def compiler_digest() -> str:
    """Covers lockstep's own source, and the installed packages that shape its output."""
    specs = [importlib.util.find_spec(name) for name in ("onnx", "llvmlite")]
    installed = [os.stat(spec.origin).st_mtime_ns for spec in specs if spec and spec.origin]
    return short_digest(_source_digest(_PACKAGE.rglob("*.py")), installed)


@functools.cache
def runtime_digest() -> str:
    """Covers the source that gives a Program its meaning. It is the same on every machine."""
    parts = [(_PACKAGE / name).rglob("*.py") for name in ("program", "runtime", "host")]
    return _source_digest([_PACKAGE / "dtypes.py", *(path for part in parts for path in part)])
