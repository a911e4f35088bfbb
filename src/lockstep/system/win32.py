"""Calls into Windows' libraries through ctypes."""

import ctypes
import sys
from ctypes.wintypes import HANDLE
from typing import Any

assert sys.platform == "win32"

THIS_PROCESS = HANDLE(-1)

kernel = ctypes.WinDLL("kernel32", use_last_error=True)


def bind(library: ctypes.CDLL, name: str, result: Any, *arguments: Any) -> Any:
    """A function of the library, with the types of its result and its arguments."""
    function = library[name]
    function.restype, function.argtypes = result, arguments
    return function


def checked(result: int | None) -> int:
    """The result of a call. A zero raises the error that the call has left."""
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result
