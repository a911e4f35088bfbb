"""Many strings in one buffer, where NumPy works on all of them with no call for each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lockstep.dtypes import Array

# A reader may run so far past the last string's end without a test.
_PADDING = 32


@dataclass(frozen=True)
class PackedTexts:
    """Strings in one buffer of `units`, one for each character. Each has a zero at its end."""

    units: Array
    starts: Array


def pack_texts(texts: Sequence[str]) -> PackedTexts | None:
    """None if a string has a zero or a surrogate."""
    joined = "\0".join(texts) + "\0" * (1 + _PADDING)
    is_wide = not joined.isascii()
    try:
        encoded = joined.encode("utf-32-le" if is_wide else "ascii")
    except UnicodeError:
        return None
    units = np.frombuffer(encoded, "<u4" if is_wide else np.uint8)
    ends = np.flatnonzero(units[:-_PADDING] == 0)
    if len(ends) != len(texts):
        return None
    starts = np.zeros_like(ends)
    np.add(ends[:-1], 1, out=starts[1:])
    return PackedTexts(units, starts)
