"""trtexec's ways to name tensors, and to give their shapes, formats and raw files."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from lockstep.dtypes import Array, DType
from lockstep.errors import InvalidArgument, NoSuchFile
from lockstep.program.shapes import Shape, ShapeRange, parse_shapes
from lockstep.program.signature import Port

Item = TypeVar("Item")

_TYPE_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp8": "float8_e4m3fn"}


def _unquoted(name: str) -> str:
    return name[1:-1] if re.fullmatch(r"'.*'|\".*\"", name) else name


def _matches(pattern: str, name: str) -> bool:
    head, star, tail = pattern.partition("*")
    return name == pattern or bool(
        star and name.startswith(head) and name[len(head) :].endswith(tail)
    )


def _resolved(flag: str, entries: Mapping[str, Item], names: Collection[str]) -> dict[str, Item]:
    """The entries by tensor name. A whole name beats a wildcard, and an earlier one a later one."""
    resolved: dict[str, Item] = {}
    for pattern, item in entries.items():
        matched = [pattern] if pattern in names else [x for x in names if _matches(pattern, x)]
        if not matched:
            raise InvalidArgument(f"--{flag} names {pattern!r}, but the model has {list(names)}.")
        resolved = dict.fromkeys(matched, item) | resolved
    return resolved | {name: item for name, item in entries.items() if name in names}


def shapes_of(flag: str, given: Mapping[str, str], names: Collection[str]) -> dict[str, Shape]:
    try:
        entries = parse_shapes(given[flag]) if flag in given else {}
    except InvalidArgument as error:
        raise InvalidArgument(f"--{flag}: {error}") from None
    return _resolved(flag, {_unquoted(name): shape for name, shape in entries.items()}, names)


def range_of(profiles: Sequence[Mapping[str, str]], names: Collection[str]) -> ShapeRange:
    """One range that spans all profiles, with the optimal shapes of the first that has them."""
    low: dict[str, Shape] = {}
    best: dict[str, Shape] = {}
    high: dict[str, Shape] = {}
    for profile in profiles:
        bounds = (shapes_of(f"{bound}Shapes", profile, names) for bound in ("min", "opt", "max"))
        own = ShapeRange.of(*bounds)
        for name, shape in own.optimal.items():
            if len(best.setdefault(name, shape)) != len(shape):
                raise InvalidArgument(f"The profiles give input {name!r} different ranks.")
            low[name] = tuple(map(min, low.get(name, shape), own.smallest[name]))
            high[name] = tuple(map(max, high.get(name, shape), own.largest[name]))
    return ShapeRange(low, best, high)


def files_of(flag: str, given: Mapping[str, str], names: Collection[str]) -> dict[str, Path]:
    """A flag's files by tensor name. Both may hold colons: the model's longest name wins."""
    entries = {}
    for entry in _entries(flag, given):
        if not (splits := _splits(entry)):
            raise InvalidArgument(f"--{flag} takes NAME:FILE, not {entry!r}. Names: {list(names)}.")
        known = (x for x in splits if any(_matches(x[0], name) for name in names))
        name, file = next(known, splits[0])
        if name in entries:
            raise InvalidArgument(f"--{flag} gives {name!r} twice. Keep one.")
        entries[name] = file
    return _resolved(flag, entries, names)


def possible_files(given: Mapping[str, str]) -> list[Path]:
    """The raw files that may be meant, before the model's names settle where each one begins."""
    entries = [*_entries("loadInputs", given), *_entries("loadRefOutputs", given)]
    return [file for entry in entries for _, file in _splits(entry)]


def _entries(flag: str, given: Mapping[str, str]) -> list[str]:
    return given[flag].removesuffix(",").split(",") if flag in given else []


def _splits(entry: str) -> list[tuple[str, Path]]:
    """Each way to read NAME:FILE, from the longest name on."""
    colons = [found.start() for found in re.finditer(":", entry)]
    return [(_unquoted(entry[:at]), Path(_unquoted(entry[at + 1 :]))) for at in reversed(colons)]


def read_raw(
    path: Path, name: str, dtype: DType, shape: Shape, warn: Callable[[str], None]
) -> Array:
    """Reads a file that holds the elements in row-major order, and nothing else."""
    if dtype.is_handle or 1 < dtype.bits < 8:
        raise InvalidArgument(f"{name!r} has the type {dtype}, which no raw file can give.")
    try:
        content = path.read_bytes()
    except OSError as error:
        raise NoSuchFile(f"Cannot read {str(path)!r} for {name!r}: {error.strerror}.") from None
    needed = math.prod(shape) * dtype.itemsize
    if len(content) == needed:
        stored = np.uint8 if dtype is DType.BOOL else dtype.numpy
        return np.frombuffer(content, stored).astype(dtype.numpy).reshape(shape)
    if dtype is DType.INT64 and 2 * len(content) == needed:
        words = np.frombuffer(content, np.int32)
        # Half as many 64-bit numbers would have nothing but signs in every second word.
        if words.size % 2 or not words.any() or (words[1::2] != words[::2] >> 31).any():
            warn(f"{str(path)!r} is read as int32, which TensorRT 8 takes for the int64 {name!r}.")
            return words.astype(np.int64).reshape(shape)
    has_header = content.startswith(b"\x93NUMPY")
    raise InvalidArgument(
        f"{str(path)!r} has {len(content):,} bytes, but {name!r} is {dtype} of the shape "
        f"{list(shape)}, which takes {needed:,}. "
        + ("Write it with `tofile`, not `save`." if has_header else "Check --shapes and the type.")
    )


def require_own_formats(flag: str, given: Mapping[str, str], ports: Sequence[Port]) -> None:
    """Refuses I/O formats other than the model's own. A single entry is for all tensors."""
    entries = given[flag].split(",") if flag in given else []
    if len(entries) not in (0, 1, len(ports)):
        raise InvalidArgument(f"--{flag} has {len(entries)} entries for {len(ports)} tensors.")
    for entry, port in zip(entries * len(ports), ports, strict=False):
        kind, _, layouts = entry.partition(":")
        if _TYPE_NAMES.get(kind, kind) != port.type.stored.label or "chw" not in layouts.split("+"):
            raise InvalidArgument(
                f"--{flag}={entry} is not supported: {port.name!r} keeps the model's own type, "
                f"{port.type.stored}, and the layout chw. Leave out the flag, or add a Cast."
            )
