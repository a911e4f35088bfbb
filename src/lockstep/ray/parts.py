"""Scores one piece into files of its own.

These have fixed names and appear whole, so scoring a piece twice changes nothing. That is why each
row comes out once, however often workers are lost.
"""

from __future__ import annotations

import contextlib
import uuid
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as parquet

from lockstep.errors import InvalidArgument, LockstepError
from lockstep.ray.finding import Failure
from lockstep.ray.merging import Outcome
from lockstep.ray.models import Tensors
from lockstep.ray.pieces import Feeds, Piece, Rows
from lockstep.ray.scoring import Scorer
from lockstep.ray.tables import opened, read_group
from lockstep.tools.archives import write_arrays
from lockstep.tools.inputs.reading import read_saved

PARTIAL_FILES = ".*.partial"


class PartWriter:
    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        # A worker's next piece is often in the same row group.
        self._groups: dict[tuple[Path, int], Any] = {}

    def write(self, piece: Piece) -> list[Failure]:
        return self._write_feeds(piece) if isinstance(piece, Feeds) else self._write_rows(piece)

    def _write_rows(self, piece: Rows) -> list[Failure]:
        try:
            table = self._read_group(piece.file, piece.group).slice(piece.start, piece.count)
        except Exception as error:  # Arrow's errors for damaged files have no common base.
            errors = [f"Row group {piece.group} cannot be read: {error}"] * piece.count
        else:
            errors = self._write_scored(table, piece.output)
        first = piece.group_start + piece.start
        return [Failure(str(piece.file), row, x) for row, x in enumerate(errors, first) if x]

    def _write_scored(self, table: Any, output: Path) -> list[str]:
        """Returns each row's error, or None."""
        try:
            result = self._scorer.score_table(table)
            _write_table(result, output)
        except (pa.ArrowException, InvalidArgument) as error:
            return [f"The result cannot be written: {error}"] * len(table)
        return list(result.columns[-1].to_pylist())

    def _read_group(self, file: Path, group: int) -> Any:
        if (file, group) not in self._groups:
            self._groups.clear()
            self._groups[file, group] = read_group(file, group)
        return self._groups[file, group]

    def _write_feeds(self, piece: Feeds) -> list[Failure]:
        contents = [self._read_feed(file) for file, _ in piece.files]
        outcomes = self._scorer.score_feeds([feed for feed, _ in contents])
        failures = []
        for (file, output), (_, others), outcome in zip(
            piece.files, contents, outcomes, strict=True
        ):
            if isinstance(outcome, LockstepError):
                failures.append(Failure(str(file), None, str(outcome)))
                continue
            with _written_whole(output) as partial:
                write_arrays(partial, outcome)
                _append_unchanged(partial, others)
        return failures

    def _read_feed(self, file: Path) -> tuple[Outcome, Tensors]:
        """The feed, and the file's other arrays."""
        try:
            arrays = read_saved(file).feed_for(self._scorer.model.prover.signature)
            others = {name: arrays.pop(name) for name in self._scorer.passed_through(arrays)}
        except LockstepError as error:
            return error, {}
        return arrays, others


def _append_unchanged(path: Path, arrays: Tensors) -> None:
    """These may have types that no model has, such as dates."""
    with zipfile.ZipFile(path, "a") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)


@contextlib.contextmanager
def _written_whole(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(PARTIAL_FILES.replace("*", uuid.uuid4().hex))
    yield partial
    partial.replace(path)


def _write_table(table: Any, path: Path) -> None:
    with _written_whole(path) as partial, partial.open("wb") as file:
        parquet.write_table(table, file)


def unify_types(pieces: Sequence[Piece]) -> None:
    """Readers want one schema for a folder, but a piece's types may be less specific than others'.

    Its outputs are untyped if it has no good row, and its timestamps may not need nanoseconds.
    """
    schemas = {}
    for path in (x.output for x in pieces if isinstance(x, Rows) and x.output.exists()):
        with opened(path) as file:
            schemas[path] = file.schema_arrow
    types: dict[str, Any] = {}
    for field in (field for schema in schemas.values() for field in schema):
        if field.name not in types or _is_refined_by(types[field.name], field.type):
            types[field.name] = field.type
    for path, schema in schemas.items():
        refined = {x.name: types[x.name] for x in schema if _is_refined_by(x.type, types[x.name])}
        if refined:
            _retype(path, refined)


def _is_refined_by(old: Any, new: Any) -> bool:
    in_nanoseconds = str(old).replace("timestamp[us", "timestamp[ns")
    return bool(old != new) and (old == pa.null() or in_nanoseconds == str(new) != str(old))


def _retype(path: Path, types: dict[str, Any]) -> None:
    with opened(path) as file:
        table = file.read()
    for position, field in enumerate(table.schema):
        # A date that nanoseconds cannot reach stays as it is.
        with contextlib.suppress(pa.ArrowException):
            column = table.column(position).cast(types.get(field.name, field.type))
            table = table.set_column(position, field.with_type(column.type), column)
    _write_table(table, path)
