"""Calls into Windows' libraries through ctypes."""

import ctypes
import sys
from collections.abc import Callable
from ctypes.wintypes import HANDLE
from typing import Any

assert sys.platform == "win32"

THIS_PROCESS = HANDLE(-1)


def library(file: str) -> Callable[..., Any]:
    """Gives a library's functions by their name, their result's type and their arguments' types."""
    loaded = ctypes.WinDLL(file, use_last_error=True)

    def declare(name: str, result: Any, *arguments: Any) -> Any:
        function = loaded[name]
        function.restype, function.argtypes = result, arguments
        return function

    return declare


def checked(result: int | None) -> int:
    """The result of a call. A zero raises the error that the call has left."""
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result
