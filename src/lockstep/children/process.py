"""A child process that answers requests within a time limit."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from lockstep import system
from lockstep.children import wire

_PACKAGE = Path(__file__).resolve().parents[1]
# Makes a package of this folder and the served module's, since that Python may not have lockstep.
_BOOTSTRAP = """
import importlib, sys, types
sys.modules["child"] = types.ModuleType("child")
sys.modules["child"].__path__ = sys.argv[1:3]
sys.path += sys.argv[4:]
importlib.import_module("child.serving").serve(sys.argv[3])
"""
_MOST_LAST_WORDS = 300


class ChildFailed(Exception):
    """A failed call. `kind` is crash, hang, error, or the exception's `kind_of_failure`."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


@dataclass(frozen=True)
class Python:
    """A command that starts an interpreter, the folders of its packages, and its variables."""

    command: Sequence[str]
    packages: Sequence[str] = ()
    search_path: Sequence[str] = ()
    variables: Mapping[str, str] | None = None


def package_folders() -> list[str]:
    """This process's module path, without the folder where lockstep stands in for onnxruntime."""
    return [x for x in sys.path if x and not Path(x).is_relative_to(_PACKAGE / "compat")]


def this_python(variables: Mapping[str, str] | None = None) -> Python:
    return Python([sys.executable, "-P"], (), [*package_folders(), str(_PACKAGE.parent)], variables)


class Child:
    """Serves the functions of the file `module`. After a crash or a hang it is no longer `alive`.

    What they report goes to `listen`, or else into the `reports` of the last call.
    """

    def __init__(
        self,
        python: Python,
        module: str | Path,
        listen: Callable[[dict[str, Any]], None] | None = None,
        log_folder: Path | None = None,
    ) -> None:
        self._log = tempfile.TemporaryFile(dir=log_folder)  # noqa: SIM115
        self._listen, self._log_start, self._has_hung = listen, 0, False
        self.reports: list[dict[str, Any]] = []
        arguments = [Path(__file__).parent, Path(module).parent, Path(module).stem]
        own = {"ORT_DISABLE_TELEMETRY": "1", "PYTHONPATH": os.pathsep.join(python.search_path)}
        self._process = subprocess.Popen(
            [*python.command, "-c", _BOOTSTRAP, *map(str, arguments), *python.packages],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**(python.variables or os.environ), **own},
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._process.kill()
        with contextlib.suppress(OSError), self._log, self._process:
            pass

    @property
    def alive(self) -> bool:
        return not self._has_hung and self._process.poll() is None

    def call(self, seconds: float | None, function: str, **arguments: Any) -> Any:
        assert self._process.stdin is not None and self._process.stdout is not None
        self.reports, self._log_start = [], os.fstat(self._log.fileno()).st_size
        watchdog = threading.Timer(seconds or 0, self._give_up)
        if seconds is not None:
            watchdog.start()
        try:
            # A child that is gone shows in the answer. Windows has no BrokenPipeError for it.
            with contextlib.suppress(OSError):
                wire.send(self._process.stdin, {"function": function, **arguments})
            while "report" in (answer := wire.receive(self._process.stdout)):
                (self._listen or self.reports.append)(answer["report"])
        except EOFError:
            status = self._process.wait()
            if self._has_hung:
                raise ChildFailed("hang", f"there is no answer after {seconds:g} s") from None
            raise ChildFailed("crash", self._describe_end(status)) from None
        finally:
            watchdog.cancel()
        if "failure" in answer:
            raise ChildFailed(answer["failure"], " ".join(answer["message"].split()))
        return answer["result"]

    def printed(self) -> str:
        """What the child wrote to stdout and stderr during the last call."""
        text = bytearray(os.fstat(self._log.fileno()).st_size - self._log_start)
        count = system.read_at(self._log.fileno(), memoryview(text), self._log_start)
        return text[:count].decode(errors="replace").replace("\r\n", "\n")

    def _give_up(self) -> None:
        self._has_hung = True
        self._process.kill()

    def _describe_end(self, status: int) -> str:
        how = system.describe_exit(status)
        last_words = self.printed().strip().rpartition("\n")[2][-_MOST_LAST_WORDS:]
        return f"the process ends with {how}" + (f": {last_words}" if last_words else "")
