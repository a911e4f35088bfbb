"""Builds C++ programs against the onnxruntime that `make native-cpp` installs."""

import os
import subprocess
from pathlib import Path

# Where the Makefile installs the clients.
CLIENTS = Path(os.environ.get("NATIVE_CLIENTS") or Path(__file__).parents[2] / ".native")
HEADERS = CLIENTS / "cpp/include/onnxruntime/core/session"
LIBRARIES = CLIENTS / "cpp/lib"


def compile_cpp(source: Path, folder: Path, *flags: str) -> Path:
    """The object file."""
    if not HEADERS.is_dir():
        raise FileNotFoundError(f"{HEADERS} is missing. `make native-cpp` installs it.")
    target = folder / f"{source.stem}.o"
    subprocess.run(
        ["c++", "-std=c++17", *flags, "-I", HEADERS, "-c", source, "-o", target], check=True
    )
    return target


def link(compiled: Path, target: Path, *flags: str) -> Path:
    """With the real library, which it finds by itself."""
    library = ["-L", LIBRARIES, "-lonnxruntime", f"-Wl,--enable-new-dtags,-rpath,{LIBRARIES}"]
    subprocess.run(
        ["c++", compiled, *flags, *library, "-pthread", "-ldl", "-o", target], check=True
    )
    return target
