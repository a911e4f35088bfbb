"""Collects a session's timings, and writes them as a Chrome trace in onnxruntime's form."""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

from lockstep.api.provider_options import CPU, CUDA
from lockstep.errors import InvalidArgument
from lockstep.program.placement import Placement

MOST_EVENTS = 1_000_000

_log = logging.getLogger("lockstep")


class Profile:
    def __init__(self, prefix: str) -> None:
        self.start_time_ns, self._origin = time.time_ns(), time.perf_counter_ns()
        self._stem = f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}"
        self._events: list[tuple[Placement | str, int, int, int]] = []
        self._process, self._is_written = os.getpid(), False

    def observe(self, what: Placement | str, began: int, ended: int, *_: object) -> None:
        if len(self._events) < MOST_EVENTS:
            self._events.append((what, began, ended, threading.get_native_id()))

    @contextlib.contextmanager
    def span(self, name: str) -> Iterator[None]:
        began = time.perf_counter_ns()
        try:
            yield
        finally:
            self.observe(name, began, time.perf_counter_ns())

    def write(self) -> str:
        """Writes the trace into a new file, and returns its name."""
        if len(self._events) >= MOST_EVENTS:
            _log.warning("The profile holds only the first %d events.", MOST_EVENTS)
        lines = ",\n".join([json.dumps(self._entry(*event)) for event in self._events])
        for number in itertools.count():
            name = f"{self._stem}_{number}.json" if number else f"{self._stem}.json"
            try:
                with open(name, "x", encoding="ascii") as file:
                    file.write(f"[\n{lines}\n]\n")
                break
            except FileExistsError:
                continue
            except OSError as error:
                raise InvalidArgument(
                    f"The profile cannot be written to {name!r}: {error.strerror}. Create the "
                    "folder, or choose another profile_file_prefix."
                ) from None
        self._is_written, self._events = True, []
        return name

    def rescue(self) -> None:
        """Writes the profile of a session that ends without `end_profiling`."""
        if not self._is_written and self._process == os.getpid():
            try:
                self.write()
            except InvalidArgument as error:
                _log.warning("%s", error)

    def _entry(self, what: Placement | str, began: int, ended: int, thread: int) -> dict[str, Any]:
        entry = {
            "ph": "X",
            "pid": os.getpid(),
            "tid": thread,
            "ts": (began - self._origin) / 1000,
            "dur": (ended - began) / 1000,
        }
        if isinstance(what, str):
            return {"cat": "Session", "name": what, **entry, "args": {}}
        details = {
            "op_name": what.kind,
            "provider": CUDA if what.device == "cuda" else CPU,
            "nodes": what.nodes,
            "functions": what.functions,
        }
        name = f"{' + '.join(what.nodes) or what.kind}_kernel_time"
        return {"cat": "Node", "name": name, **entry, "args": details}
