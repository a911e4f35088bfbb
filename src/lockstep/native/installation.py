"""The Python environment that the library embeds, and the compiler that builds it."""

from __future__ import annotations

import importlib.util
import os
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

import lockstep
from lockstep.compat import ordinary_path

COMPILER_ADVICE = "Install a C compiler as `cc`, or lockstep's extra [native], which brings one."
LIBPYTHON_ADVICE = (
    f"Install Python's shared library: libpython{sysconfig.get_python_version()} on Debian and "
    "Ubuntu, or python3-libs on Fedora. Build any other Python with --enable-shared."
)


def is_supported() -> bool:
    return sys.platform == "linux"


def find_compiler() -> list[str] | None:
    """The command line of a C compiler, if there is one."""
    command = shlex.split(os.environ.get("CC", "")) or ["cc"]
    if shutil.which(command[0]):
        return command
    return [sys.executable, "-m", "ziglang", "cc"] if importlib.util.find_spec("ziglang") else None


def libpython() -> Path:
    """Where Python's shared library is, or would be."""
    name = f"libpython{sysconfig.get_config_var('LDVERSION')}.so.1.0"
    # An installation that was moved still names the folder that it was built for.
    paths = [Path(sys.base_prefix, "lib", name), Path(sysconfig.get_config_var("LIBDIR"), name)]
    return next((path for path in paths if path.exists()), paths[-1])


def package_folders() -> list[str]:
    """Where this process finds lockstep and the packages that are installed."""
    installed = [x for x in ordinary_path() if any(Path(x).glob("*.dist-info"))]
    folders = [str(Path(lockstep.__file__).parents[1]), *installed]
    return list(dict.fromkeys(map(os.path.abspath, folders)))
