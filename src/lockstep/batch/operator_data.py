"""Holds all workers of a job, before and after a stop, to one version of their operators' files."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path

from lockstep.batch.operator_reads import Reading, Watcher, digest_of
from lockstep.batch.places import Place
from lockstep.batch.results import Results
from lockstep.errors import Fail
from lockstep.host.operator_file import FILE_VARIABLE, forget_file


class OperatorData:
    """A job's records of the files that its operators have read, one for each file."""

    def __init__(self, results: Results, operator_file: Path) -> None:
        self._staging, self._records = results.records, results.records / "read"
        self._watcher = Watcher(operator_file.absolute().parent)
        # A file that has run unwatched in this process must run again.
        forget_file()

    @staticmethod
    def watch(results: Results) -> OperatorData | None:
        """None without an operator file. It must come before the model is loaded."""
        name = os.environ.get(FILE_VARIABLE)
        return OperatorData(results, Path(name)) if name else None

    def difference(self) -> str | None:
        """How the first recorded file that is no longer the same here has changed."""
        names = sorted(self._records.entries()) if self._records.status().kind == "folder" else []
        for old in filter(None, self._records.map(lambda x: _load(self._records / x), names)):
            path = self._watcher.path_of(old)
            if (digest := digest_of(path)) != old.digest:
                change = "is gone" if digest is None else "has changed"
                return f"the file {str(path)!r}, which its operators read, {change}"
        return None

    def record(self) -> None:
        """Records what has been read since the last call. It must come before results are written.

        A refused reading stays in the queue, so this worker finishes no further piece.
        """
        readings = self._watcher.readings
        while readings:
            if not self._watcher.is_written(self._watcher.path_of(readings[0])):
                self._record(readings[0])
            readings.popleft()

    def _record(self, reading: Reading) -> None:
        key = hashlib.sha256(ascii((reading.name, reading.is_beside)).encode()).hexdigest()
        if (old := _load(place := self._records / f"{key}.json")) is None:
            with place.writing(self._staging) as file:
                file.write(json.dumps(vars(reading)).encode())
        elif old != reading:
            raise Fail(
                f"The file {str(self._watcher.path_of(reading))!r}, which the operators read, has "
                "changed since the job began, or differs between its machines. Restore it and "
                "resume the job, or start anew, with a new output folder."
            )


def _load(place: Place) -> Reading | None:
    """None if there is no such record, or a power cut has shortened it."""
    try:
        return Reading(**json.loads(place.read()))
    except (FileNotFoundError, ValueError):
        return None
