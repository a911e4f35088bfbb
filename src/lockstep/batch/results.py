"""A job's output folder, with the records from which a stopped job resumes.

Each piece has result files of fixed names that appear whole, and then a receipt. Scoring a piece
twice changes nothing, so each row comes out once, however often workers or the job are killed.
"""

from __future__ import annotations

import functools
import json
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from typing import IO, Any

from lockstep.batch.finding import Failure
from lockstep.batch.pieces import Piece
from lockstep.batch.places import Place, Status
from lockstep.errors import InvalidArgument

# Readers of Parquet pass over names that start like these.
FAILURES, _FINISHED, _RECORDS = "_failures.jsonl", "_SUCCESS", "_lockstep"
_MANIFEST = "job.json"


@dataclass(frozen=True)
class Manifest:
    """All that decides a job's results. `settings` are by option, and `stamps` by input file."""

    model: str
    settings: dict[str, str]
    stamps: dict[str, str]
    pieces: str

    def difference_from(self, old: Manifest) -> str | None:
        if self.model != old.model:
            return "the model has changed, or its operators have"
        for option, value in self.settings.items():
            if old.settings.get(option) != value:
                return f"{option} was {old.settings.get(option)}, and is now {value}"
        for path in sorted(self.stamps.keys() | old.stamps.keys()):
            if (before := old.stamps.get(path)) != (now := self.stamps.get(path)):
                change = "is new" if before is None else "is gone" if now is None else "has changed"
                return f"the input {path!r} {change}"
        return None if self.pieces == old.pieces else "the input is cut into other pieces"


@dataclass(frozen=True)
class Receipt:
    """The record of a finished piece. `sizes` has those of its result files, by path."""

    sizes: dict[str, int]
    failures: list[Failure]


@dataclass(frozen=True)
class Results:
    folder: Place

    @property
    def records(self) -> Place:
        """The job's own folder, which goes when the job is finished."""
        return self.folder / _RECORDS

    def writing(self, path: str) -> AbstractContextManager[IO[bytes]]:
        return (self.folder / path).writing(self.records)

    def write(self, path: str, content: Any) -> int:
        with self.writing(path) as file:
            return file.write(content)

    def stopped_job(self) -> Manifest | None:
        """A stopped job's manifest, or None for an empty folder. Any other one is refused."""
        status, place = self.folder.status(), repr(str(self.folder))
        names = self.folder.entries() if status.kind == "folder" else {}
        if _FINISHED in names:
            raise InvalidArgument(
                f"{place} is not an empty folder: it has a finished job's results."
            )
        if (self.records / _MANIFEST).status().kind == "file":
            try:
                return Manifest(**json.loads((self.records / _MANIFEST).read()))
            except (ValueError, TypeError):
                raise InvalidArgument(
                    f"The record of the job in {place} is damaged. Choose a new folder."
                ) from None
        if status.kind not in ("absent", "folder") or names.keys() - {_RECORDS}:
            raise InvalidArgument(f"{place} is not an empty folder. Choose a new one.")
        return None

    def begin(self, manifest: Manifest) -> None:
        self.write(f"{_RECORDS}/{_MANIFEST}", json.dumps(vars(manifest)).encode())

    def acknowledge(self, piece: Piece, receipt: Receipt) -> None:
        self.write(f"{_RECORDS}/{piece.number}.json", json.dumps(asdict(receipt)).encode())

    def receipts(self, pieces: Sequence[Piece]) -> Iterator[tuple[Piece, Receipt]]:
        """The receipts whose results are all there. A power cut may have shortened a file."""
        names = self.records.entries()
        noted = [piece for piece in pieces if f"{piece.number}.json" in names]

        @functools.cache
        def listing(folder: str) -> dict[str, Status]:
            place = self.folder / folder
            return place.entries() if place.status().kind == "folder" else {}

        def size_of(path: str) -> int | None:
            status = listing(posixpath.dirname(path)).get(posixpath.basename(path))
            return None if status is None else status.size

        for piece, receipt in zip(noted, self.folder.map(self.receipt, noted), strict=True):
            if receipt and all(size_of(path) == size for path, size in receipt.sizes.items()):
                yield piece, receipt

    def receipt(self, piece: Piece) -> Receipt | None:
        try:
            fields = json.loads((self.records / f"{piece.number}.json").read())
        except ValueError:
            return None
        return Receipt(fields["sizes"], [Failure(**x) for x in fields["failures"]])

    def finish(self, failures: Iterable[Failure]) -> None:
        lines = bytearray()
        for failure in failures:
            lines += f"{json.dumps(vars(failure))}\n".encode()
        if lines:
            self.write(FAILURES, lines)
        self.write(_FINISHED, b"")
        self.records.remove_folder()
