"""Builds the stand-in for onnxruntime's library, and starts it in a program that is not Python."""

from __future__ import annotations

import subprocess
import tempfile
from pathlib import Path

from lockstep.errors import Fail
from lockstep.native import installation
from lockstep.native.library import build_probe, cached_stand_in
from lockstep.tools.doctor.environment import Failure, NativeLibrary


def probe_native(seconds: float) -> NativeLibrary | None:
    if not installation.is_supported():
        return None
    compiler, libpython = installation.find_compiler(), installation.libpython()
    can_start = compiler is not None and libpython.exists()
    return NativeLibrary(
        compiler=None if compiler is None else " ".join(compiler),
        libpython=str(libpython),
        has_libpython=libpython.exists(),
        failure=_start(seconds) if can_start else None,
    )


def _start(seconds: float) -> Failure | None:
    with tempfile.TemporaryDirectory(prefix="lockstep-") as scratch:
        try:
            command = [build_probe(Path(scratch)), cached_stand_in(Path(scratch)).library]
            process = subprocess.run(command, capture_output=True, timeout=seconds)
        except (Fail, OSError) as error:
            return Failure("error", str(error))
        except subprocess.TimeoutExpired:
            return Failure("hang", f"It did not start within {seconds:g} s.")
    if process.returncode < 0:
        return Failure("crash", f"It ended its host with signal {-process.returncode}.")
    said = (process.stdout or process.stderr).decode(errors="replace").strip()
    return Failure("error", said) if process.returncode else None
