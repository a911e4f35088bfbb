"""Builds the stand-in library for this Python environment, and keeps it in the cache."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from lockstep import system
from lockstep.compat import ONNXRUNTIME_VERSION
from lockstep.errors import Fail
from lockstep.native import installation, sources
from lockstep.store.folder import note_use, replacing, short_digest, usable_folder
from lockstep.store.versions import build_info

NAME, SONAME, REDIRECT = "libonnxruntime.so", "libonnxruntime.so.1", "lockstep-redirect.so"

_FLAGS = ("-shared", "-fPIC", "-O2", "-std=gnu11", "-D_GNU_SOURCE", "-fvisibility=hidden")
# Some clients close the library, but an interpreter cannot be unloaded.
_LIBRARY_FLAGS = (f"-Wl,-soname,{SONAME}", "-Wl,-z,nodelete", "-pthread", "-ldl")
_REDIRECT_FLAGS = ("-nostdlib", "-fno-stack-protector", "-fno-sanitize=all", "-fno-builtin")
# A linked client asks for the release that it was built against, as a symbol version.
_RELEASES = [f"1.{minor}.{patch}" for minor in range(7, 61) for patch in range(8)]
_MOST_COMPILER_OUTPUT = 600


class StandIn(NamedTuple):
    """The library, and the module for `LD_AUDIT` that leads to it."""

    library: Path
    redirect: Path


def write_stand_in(folder: Path) -> StandIn:
    """Builds it under the names that clients look for. Users of an earlier one are not harmed."""
    folder = folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    stand_in = StandIn(library=folder / NAME, redirect=folder / REDIRECT)
    _build(stand_in, is_private=False)
    (folder / SONAME).unlink(missing_ok=True)
    (folder / SONAME).symlink_to(NAME)
    return stand_in


def cached_stand_in(spare_folder: Path) -> StandIn:
    """The library in the cache, or in the spare folder if that is off or cannot be written."""
    key = short_digest(_installation(), os.environ.get("CC"), _FLAGS, _LIBRARY_FLAGS, _RELEASES)
    with contextlib.suppress(OSError):
        stem = usable_folder().absolute() / f"{key}.{short_digest(usable_folder().absolute())}"
        stand_in = StandIn(library=Path(f"{stem}.so"), redirect=Path(f"{stem}-redirect.so"))
        if not all(map(_is_usable, stand_in)):
            _build(stand_in, is_private=True)
        for path in stand_in:
            note_use(path)
        return stand_in
    return write_stand_in(spare_folder)


def _is_usable(path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError), open(system.open_for_reading(path), "rb") as file:
        return system.is_trusted(file.fileno())
    return False


def build_probe(folder: Path) -> Path:
    """A program that starts the library which it is given, and prints what goes wrong."""
    _compile([str(sources.PROGRAMS / "probe.c"), "-ldl", "-o", "probe"], str(folder))
    return folder / "probe"


def _installation() -> dict[str, str]:
    """The constants of `installation.h`."""
    return {
        "PYTHON_PROGRAM": sys.executable,
        "PYTHON_LIBRARY": str(installation.libpython()),
        "PYTHON_LIBRARY_ADVICE": installation.LIBPYTHON_ADVICE,
        "PACKAGE_FOLDERS": ascii(installation.package_folders()),
        "SOURCE_DIGEST": sources.source_digest(),
        "ONNXRUNTIME_VERSION": ONNXRUNTIME_VERSION,
        "BUILD_INFO": build_info(),
    }


def _header(constants: Mapping[str, str]) -> str:
    """Each byte is escaped, since a path may hold any."""
    literals = {
        x: "".join(f"\\{n:03o}" for n in os.fsencode(text)) for x, text in constants.items()
    }
    return "".join(f'#define {name} "{literal}"\n' for name, literal in literals.items())


def _build(stand_in: StandIn, *, is_private: bool) -> None:
    if not installation.is_supported():
        raise Fail("The stand-in for onnxruntime's library needs Linux. Use `lockstep serve`.")
    files = [str(path) for path in sorted(sources.FOLDER.glob("*.c"))]
    jobs = {
        stand_in.library: [*files, "-Wl,--version-script=versions", *_LIBRARY_FLAGS],
        stand_in.redirect: [str(sources.PROGRAMS / "redirect.c"), *_REDIRECT_FLAGS],
    }
    with tempfile.TemporaryDirectory(prefix="lockstep-") as scratch:
        constants = _installation() | {"STAND_IN": str(stand_in.library)}
        Path(scratch, "installation.h").write_text(_header(constants))
        # The loader takes a symbol without a version for any version that the library declares.
        Path(scratch, "versions").write_text("".join(f"VERS_{x} {{}};\n" for x in _RELEASES))
        for target, arguments in jobs.items():
            with replacing(target, is_private=is_private) as file:
                _compile([*_FLAGS, "-I.", *arguments, "-o", "built.so"], scratch)
                with open(Path(scratch, "built.so"), "rb") as built:
                    shutil.copyfileobj(built, file)


def _compile(arguments: list[str], folder: str) -> None:
    import subprocess  # A warm `lockstep exec` has no use for it.

    subject = "The stand-in for onnxruntime's library"
    if (compiler := installation.find_compiler()) is None:
        raise Fail(f"{subject} cannot be built without a compiler. {installation.COMPILER_ADVICE}")
    process = subprocess.run(
        [*compiler, *arguments], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True
    )
    if process.returncode:
        said = process.stderr.decode(errors="replace").strip()[-_MOST_COMPILER_OUTPUT:]
        raise Fail(
            f"{subject} did not build with {compiler[0]}, which said {said!r}. Install the C "
            "library's headers, or choose another compiler with CC."
        )
