"""The library's source in C."""

from __future__ import annotations

import hashlib
from pathlib import Path

FOLDER = Path(__file__).with_name("c")
# What is not part of the library.
PROGRAMS = FOLDER / "programs"


def source_digest() -> str:
    """The digest of the C source. A library from other source may have other structures."""
    digest = hashlib.sha256()
    for path in sorted(FOLDER.rglob("*.[ch]")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:32]
