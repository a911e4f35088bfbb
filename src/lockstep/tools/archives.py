"""Writes named arrays as .npz files."""

from __future__ import annotations

import urllib.parse
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from lockstep.dtypes import Array, DType
from lockstep.errors import InvalidArgument


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Writes an .npz file. Unlike `numpy.savez`, it takes any name, and keeps the path."""
    try:
        with zipfile.ZipFile(path, "w") as archive:
            add_arrays(archive, arrays)
    except OSError as error:
        raise InvalidArgument(f"Cannot write {str(path)!r}: {error.strerror}.") from None


def add_arrays(archive: zipfile.ZipFile, arrays: Mapping[str, Array]) -> None:
    for name, array in arrays.items():
        with archive.open(_member_name(name), "w", force_zip64=True) as member:
            np.lib.format.write_array(member, _portable(array), allow_pickle=False)


def _member_name(name: str) -> str:
    """An array's name in the archive, quoted if zip cannot hold it or it could leave its folder."""
    if not name.isprintable() or ".." in name:
        name = urllib.parse.quote(name, safe="", errors="surrogateescape")
    return f"{name}.npy"


def _portable(array: Array) -> Array:
    """The array in a type that NumPy alone can read back. Widening to that is exact."""
    dtype = DType.of(array.dtype)
    if dtype is DType.STRING:
        return array.astype(str)
    return array if hasattr(np, dtype.label) else array.astype(dtype.computed.numpy)
