"""Windows. `posix` says what each function does."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import msvcrt
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import psutil

from lockstep.system import access_lists, win32

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

assert sys.platform == "win32"

CUDA_DRIVER = "nvcuda.dll"
TRITON_ADVICE = "It needs Linux: install lockstep with the extra [cuda] under WSL 2."
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)
RELOAD_SIGNALS: tuple[signal.Signals, ...] = ()
EVENT_LOOP_PACKAGES: tuple[str, ...] = ()

_COMMIT_AND_RESERVE, _RELEASE = 0x3000, 0x8000
_PAGE_READWRITE, _PAGE_EXECUTE_READ = 0x04, 0x20
_GENERIC_READ, _SHARE_ALL, _OPEN_EXISTING, _FOLDERS_TOO = 0x8000_0000, 7, 3, 0x0200_0000
_GENERIC_WRITE, _CREATE_NEW = 0x4000_0000, 1
_INVALID_HANDLE = HANDLE(-1).value
_END_OF_FILE = 38
_MOST_BYTES_AT_ONCE = 1 << 30
# FILE_BASIC_INFO has five words. Its times count 100 ns from the year 1601.
_BASIC_INFO, _WRITE_TIME, _CHANGE_TIME, _TICKS_BEFORE_1970 = 0, 2, 3, 116_444_736_000_000_000
_PAUSES_BEFORE_RETRIES = (0.01, 0.05, 0.2, 0.5)
_FIRST_EXCEPTION = 0x8000_0000
_EXCEPTIONS = {
    0xC000_0005: "access violation",
    0xC000_001D: "illegal instruction",
    0xC000_00FD: "stack overflow",
    0xC000_0409: "abort",
}

_in_kernel = win32.library("kernel32")
_allocate = _in_kernel("VirtualAlloc", LPVOID, LPVOID, ctypes.c_size_t, DWORD, DWORD)
_protect = _in_kernel("VirtualProtect", BOOL, LPVOID, ctypes.c_size_t, DWORD, LPVOID)
_free = _in_kernel("VirtualFree", BOOL, LPVOID, ctypes.c_size_t, DWORD)
_flush = _in_kernel("FlushInstructionCache", BOOL, HANDLE, LPVOID, ctypes.c_size_t)
_create = _in_kernel("CreateFileW", HANDLE, LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE)
_read = _in_kernel("ReadFile", BOOL, HANDLE, LPVOID, DWORD, LPVOID, LPVOID)
_write = _in_kernel("WriteFile", BOOL, HANDLE, LPVOID, DWORD, LPVOID, LPVOID)
_inquire = _in_kernel("GetFileInformationByHandleEx", BOOL, HANDLE, ctypes.c_int, LPVOID, DWORD)


class CodePages:
    address = 0

    def __init__(self, size: int) -> None:
        self.address = win32.checked(_allocate(None, size, _COMMIT_AND_RESERVE, _PAGE_READWRITE))

    def make_executable(self, size: int) -> None:
        win32.checked(_protect(self.address, size, _PAGE_EXECUTE_READ, ctypes.byref(DWORD())))
        win32.checked(_flush(win32.THIS_PROCESS, self.address, size))

    def __del__(self, free: Callable[..., int] = _free, release: int = _RELEASE) -> None:
        if self.address:
            free(self.address, 0, release)


def c_libraries() -> Sequence[ctypes.CDLL]:
    """The last has `__chkstk`, which touches the pages of a large stack frame in order."""
    return [ctypes.CDLL(name) for name in ("vcruntime140.dll", "ucrtbase.dll", "ntdll.dll")]


def open_for_reading(path: Path) -> int:
    """`os.open` would forbid renaming and deleting the file."""
    handle = _open(path, _GENERIC_READ, None, _OPEN_EXISTING, _FOLDERS_TOO)
    return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)


def create_private(path: Path) -> int:
    with access_lists.security_descriptor(access_lists.private_acl()) as descriptor:
        # SECURITY_ATTRIBUTES: its own size, the descriptor, and whether children inherit the file.
        attributes = (LPVOID * 3)(ctypes.sizeof(LPVOID * 3), descriptor, None)
        handle = _open(path, _GENERIC_WRITE, attributes, _CREATE_NEW, 0)
    return msvcrt.open_osfhandle(handle, os.O_WRONLY | os.O_NOINHERIT)


def _open(path: Path, access: int, security: Any, disposition: int, flags: int) -> int:
    if "\0" in str(path):
        raise ValueError("embedded null character")
    handle: int = _create(str(path), access, _SHARE_ALL, security, disposition, flags, None)
    if handle == _INVALID_HANDLE:
        error = ctypes.WinError(ctypes.get_last_error())
        raise OSError(error.errno, os.strerror(error.errno or errno.EINVAL), str(path))
    return handle


def read_at(descriptor: int, into: memoryview, offset: int) -> int:
    return _transfer(_read, descriptor, into, offset)


def write_at(descriptor: int, content: memoryview, offset: int) -> int:
    return _transfer(_write, descriptor, content, offset)


def _transfer(function: Any, descriptor: int, memory: memoryview, offset: int) -> int:
    # The third word of an OVERLAPPED is the position in the file.
    overlapped, count = (ctypes.c_uint64 * 4)(0, 0, offset, 0), DWORD()
    buffer = (ctypes.c_char * 0).from_buffer(memory)
    handle, size = msvcrt.get_osfhandle(descriptor), min(memory.nbytes, _MOST_BYTES_AT_ONCE)
    has_succeeded = function(handle, buffer, size, ctypes.byref(count), overlapped)
    win32.checked(has_succeeded or ctypes.get_last_error() == _END_OF_FILE)
    return count.value


def release_page_cache(descriptor: int) -> None:
    """Windows has no such call for an open file."""


def replace_file(source: Path, target: Path) -> None:
    """Another writer, or a virus scanner, may be in the way for a moment."""
    for seconds in _PAUSES_BEFORE_RETRIES:
        with contextlib.suppress(PermissionError, FileNotFoundError):
            return _replace_once(source, target)
        time.sleep(seconds)
    return _replace_once(source, target)


def _replace_once(source: Path, target: Path) -> None:
    """A file that is open cannot be replaced, but it can be moved aside and deleted."""
    try:
        return os.replace(source, target)
    except PermissionError:
        if not (target.is_file() and os.access(target, os.W_OK)):
            raise
    os.replace(target, aside := source.with_suffix(".old"))
    try:
        os.replace(source, target)
    except BaseException:
        with contextlib.suppress(FileExistsError):
            os.rename(aside, target)
        raise
    finally:
        if target.exists():
            with contextlib.suppress(OSError):
                aside.unlink()


def remove_file(path: Path) -> None:
    """Not every file system frees the name of a deleted file before it is closed."""
    path.replace(path.with_name(f"{os.urandom(8).hex()}.old")).unlink()


def last_change_ns(descriptor: int) -> int:
    """`st_ctime` is the time of creation here. FAT keeps only the time of writing."""
    info, handle = (ctypes.c_int64 * 5)(), msvcrt.get_osfhandle(descriptor)
    win32.checked(_inquire(handle, _BASIC_INFO, info, ctypes.sizeof(info)))
    return 100 * (int(info[_CHANGE_TIME] or info[_WRITE_TIME]) - _TICKS_BEFORE_1970)


def is_trusted(descriptor: int) -> bool:
    return access_lists.only_we_can_write(msvcrt.get_osfhandle(descriptor))


def make_trusted(path: Path) -> None:
    """Other users lose the right to read it too."""
    access_lists.set_acl(str(path), access_lists.private_acl())


def boot_identity() -> str:
    """The minute of the start, as its second wavers."""
    return str(psutil.boot_time() // 60)


def become(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """`os.execve` would return to the shell at once, without the exit status."""
    import subprocess

    # The console gives Ctrl+C to the command too, which decides what it means.
    for number in (signal.SIGINT, signal.SIGBREAK):
        signal.signal(number, lambda *_: None)
    os._exit(ctypes.c_int32(subprocess.call(command, env=environment)).value)


def describe_exit(status: int) -> str:
    if status < _FIRST_EXCEPTION:
        return f"exit status {status}"
    return f"exception {status:#x}" + (f" ({_EXCEPTIONS[status]})" if status in _EXCEPTIONS else "")


def without_sigpipe() -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def new_event_loop() -> AbstractEventLoop:
    import asyncio

    return asyncio.new_event_loop()


def on_signal(loop: AbstractEventLoop, number: int, callback: Callable[[], object]) -> None:
    signal.signal(number, lambda *_: loop.call_soon_threadsafe(callback))


def reset_signal(loop: AbstractEventLoop, number: int) -> None:
    signal.signal(number, signal.SIG_DFL)


def allowed_processors() -> Sequence[int]:
    return psutil.Process().cpu_affinity() or range(os.cpu_count() or 1)


def allowed_cores() -> int:
    processors = len(allowed_processors())
    return min(processors, psutil.cpu_count(logical=False) or processors)


def memory_bytes() -> int:
    return int(psutil.virtual_memory().total)


def swap_bytes() -> int | None:
    return None


def permit_amx() -> bool:
    """It is used only where it has been tried."""
    return False


def arm_features() -> set[str]:
    """LLVM writes no ELF objects for Windows on Arm, so no target runs there."""
    return set()
