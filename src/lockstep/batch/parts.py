"""Scores one piece into files of its own."""

from __future__ import annotations

import contextlib
import io
import threading
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as parquet

from lockstep.batch.finding import Failure, Feed, stamp_of
from lockstep.batch.frames import notes_on, with_index_columns
from lockstep.batch.operator_data import OperatorData
from lockstep.batch.pieces import Feeds, Piece, Rows
from lockstep.batch.places import Place
from lockstep.batch.results import Receipt, Results
from lockstep.batch.scorer import Scorer
from lockstep.batch.tables import opened, read_group
from lockstep.errors import Fail, InvalidArgument, LockstepError
from lockstep.scoring.merging import Outcome, as_outcome
from lockstep.scoring.model import Tensors
from lockstep.tools.archives import add_arrays
from lockstep.tools.inputs.reading import parse_file, parse_test_data


class _Cursor:
    """A place in a row group. A worker's next piece is often further on in the same one."""

    def __init__(self, root: Place, piece: Rows) -> None:
        self._group, self._next_start = (piece.file, piece.group), 0
        self._tables = read_group(root / piece.file, piece.group, piece.step)
        self._damage: Exception | None = None

    def reaches(self, piece: Rows) -> bool:
        return (piece.file, piece.group) == self._group and piece.start >= self._next_start

    def read(self, piece: Rows) -> Any:
        """The table, or what is wrong with the group at or before it."""
        try:
            while self._damage is None:
                table, start = next(self._tables), self._next_start
                self._next_start += piece.step
                if start == piece.start:
                    return table
        except Exception as error:  # Arrow's errors for damaged files have no common base.
            self._damage = error
        return self._damage


class PartWriter:
    """Scores pieces into files. Threads take turns at the model, and read and write meanwhile."""

    def __init__(
        self,
        scorer: Scorer,
        root: Place,
        results: Results,
        operator_data: OperatorData | None = None,
    ) -> None:
        self.scorer, self._root, self._results = scorer, root, results
        self._operator_data = operator_data
        self._cursor: _Cursor | None = None
        self._reading, self._scoring = threading.Lock(), threading.Lock()

    def write(self, piece: Piece) -> list[Failure]:
        receipt = self._write_feeds(piece) if isinstance(piece, Feeds) else self._write_rows(piece)
        self._results.acknowledge(piece, receipt)
        return receipt.failures

    @contextlib.contextmanager
    def _turn_at_the_model(self) -> Iterator[None]:
        with self._scoring:
            yield
            if self._operator_data is not None:
                self._operator_data.record()

    def _read_rows(self, piece: Rows) -> Any:
        with self._reading:
            if self._cursor is None or not self._cursor.reaches(piece):
                self._cursor = _Cursor(self._root, piece)
            return self._cursor.read(piece)

    def _write_rows(self, piece: Rows) -> Receipt:
        file, sizes = self._root / piece.file, {}
        table, first = self._read_rows(piece), piece.group_start + piece.start
        # A store that is out of reach raises here too, and stops the job, which can resume.
        if stamp_of(file) != piece.stamp:
            raise Fail(
                f"The input {str(file)!r} has changed since the job began, so rows could be lost "
                "or repeated. Start anew, with a new output folder."
            )
        if isinstance(table, Exception):
            errors = [f"Row group {piece.group} cannot be read: {table}"] * piece.count
        else:
            try:
                added = self.scorer.added(["error"])
                result = self._score(
                    with_index_columns(table, first, piece.index_columns, piece.range_column, added)
                )
                sizes[piece.result] = _write_table(self._results, piece.result, result)
            except (pa.ArrowException, InvalidArgument) as error:
                errors = [f"The result cannot be written: {error}"] * piece.count
            else:
                errors = result.columns[-1].to_pylist()
        failures = [Failure(str(file), row, x) for row, x in enumerate(errors, first) if x]
        return Receipt(sizes, failures)

    def _score(self, table: Any) -> Any:
        with self._turn_at_the_model():
            result = self.scorer.score_table(table)
        kept = self.scorer.passed_through(table.column_names)
        return result.replace_schema_metadata(notes_on(table.schema, kept) or None)

    def _write_feeds(self, piece: Feeds) -> Receipt:
        contents = list(self._root.map(self._read_feed, piece.feeds))
        with self._turn_at_the_model():
            outcomes = self.scorer.score_feeds([feed for feed, _ in contents])
        failures, archives = [], {}
        for feed, (_, others), outcome in zip(piece.feeds, contents, outcomes, strict=True):
            if isinstance(outcome, LockstepError):
                failures.append(Failure(str(self._root / feed.path), None, str(outcome)))
            else:
                archives[feed.result] = outcome, others

        def write(path: str) -> int:
            return self._results.write(path, _archive(*archives[path]))

        sizes = self._results.folder.map(write, list(archives))
        return Receipt(dict(zip(archives, sizes, strict=True)), failures)

    def _read_feed(self, feed: Feed) -> tuple[Outcome, Tensors]:
        """The feed, and the file's other arrays."""
        place = self._root / feed.path
        try:
            if feed.tensors:
                saved = parse_test_data({name: (place / name).read() for name in feed.tensors})
            else:
                saved = parse_file(place.read(), self.scorer.layout.images)
            arrays = saved.feed_for(self.scorer.model.signature)
            return arrays, {name: arrays.pop(name) for name in self.scorer.passed_through(arrays)}
        except OSError as error:
            place.status()
            return InvalidArgument(f"It cannot be read: {error.strerror or error}."), {}
        except Exception as error:
            return as_outcome(error), {}


def _archive(outputs: Tensors, others: Tensors) -> memoryview:
    """The `others` stay as they are, and may have types that no model has, such as dates."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        add_arrays(archive, outputs)
        for name, array in others.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)
    return content.getbuffer()


def _write_table(results: Results, path: str, table: Any) -> int:
    """The file's size."""
    # Dictionaries and statistics of a tensor's elements cost much time, and serve nobody.
    flat = [field.name for field in table.schema if not pa.types.is_nested(field.type)]
    with results.writing(path) as file:
        parquet.write_table(table, file, use_dictionary=flat, write_statistics=flat)
        return file.tell()


def unify_types(results: Results, pieces: Sequence[Piece]) -> None:
    """Readers want one schema for a folder, but a piece's types may be less specific than others'.

    Its outputs are untyped if it has no good row, and its timestamps may not need nanoseconds.
    """
    paths, types = [x.result for x in pieces if isinstance(x, Rows)], dict[str, Any]()
    groups: dict[tuple[Any, ...], list[str]] = {}
    for path, fields in zip(
        paths, results.folder.map(lambda x: _fields(results.folder / x), paths), strict=True
    ):
        groups.setdefault(fields, []).append(path)
    for field in (field for fields in groups for field in fields):
        if field.name not in types or _is_refined_by(types[field.name], field.type):
            types[field.name] = field.type
    for fields, alike in groups.items():
        refined = {x.name: types[x.name] for x in fields if _is_refined_by(x.type, types[x.name])}
        for path in alike if refined else ():
            _write_table(results, path, _retyped(results.folder / path, refined))


def _fields(part: Place) -> tuple[Any, ...]:
    """A piece that could not be read has no part."""
    with contextlib.suppress(FileNotFoundError), opened(part) as file:
        return tuple(file.schema_arrow)
    return ()


def _is_refined_by(old: Any, new: Any) -> bool:
    in_nanoseconds = str(old).replace("timestamp[us", "timestamp[ns")
    return bool(old != new) and (old == pa.null() or in_nanoseconds == str(new) != str(old))


def _retyped(part: Place, types: dict[str, Any]) -> Any:
    with opened(part) as file:
        table = file.read()
    for position, field in enumerate(table.schema):
        # A date that nanoseconds cannot reach stays as it is.
        with contextlib.suppress(pa.ArrowException):
            column = table.column(position).cast(types.get(field.name, field.type))
            table = table.set_column(position, field.with_type(column.type), column)
    return table
