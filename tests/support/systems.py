"""Marks for tests of what not every system has."""

import sys
import tempfile
from pathlib import Path

import pytest

IS_WINDOWS = sys.platform == "win32"


def needs_posix(what):
    return pytest.mark.skipif(IS_WINDOWS, reason=f"Windows has no {what}")


def _can_link():
    """Windows may refuse, and Wine may do nothing."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            Path(folder, "link").symlink_to(__file__)
        except OSError:
            return False
        return Path(folder, "link").exists()


needs_links = pytest.mark.skipif(not _can_link(), reason="no symbolic link can be made")


def let_everybody_write(path):
    if IS_WINDOWS:
        from lockstep.system.access_lists import private_acl, set_acl

        set_acl(str(path), f"{private_acl()}(A;OICI;FA;;;WD)")
    else:
        path.chmod(0o777)
