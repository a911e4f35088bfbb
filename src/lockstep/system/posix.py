"""Linux and macOS."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import signal
import stat
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

assert sys.platform != "win32"

CUDA_DRIVER = "libcuda.so.1"
TRITON_ADVICE = "Install lockstep with the extra [cuda]."
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
RELOAD_SIGNALS = (signal.SIGHUP,)
EVENT_LOOP_PACKAGES = ("uvloop",)

_IS_MACOS = sys.platform == "darwin"
_WRITABLE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
_AT_HWCAP, _AT_HWCAP2 = 16, 26
# By LLVM's name: the word and the bit in Linux's auxiliary vector, and macOS's name.
_ARM_FEATURES = {
    "dotprod": (_AT_HWCAP, 20, b"hw.optional.arm.FEAT_DotProd"),
    "i8mm": (_AT_HWCAP2, 13, b"hw.optional.arm.FEAT_I8MM"),
    "bf16": (_AT_HWCAP2, 14, b"hw.optional.arm.FEAT_BF16"),
}

_libc = ctypes.CDLL(None, use_errno=True)


class CodePages:
    """Zeroed memory, which is there for as long as this object lives."""

    def __init__(self, size: int) -> None:
        self._mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))

    def make_executable(self, size: int) -> None:
        """Makes the pages of the first `size` bytes executable, and no longer writable."""
        start, length = ctypes.c_void_p(self.address), ctypes.c_size_t(size)
        if _libc.mprotect(start, length, mmap.PROT_READ | mmap.PROT_EXEC):
            raise OSError(number := ctypes.get_errno(), os.strerror(number))
        # Arm's instruction cache does not follow writes.
        if _IS_MACOS:
            _libc.sys_icache_invalidate(start, length)
        elif os.uname().machine == "aarch64":
            end = ctypes.c_void_p(self.address + size)
            ctypes.CDLL("libgcc_s.so.1")["__clear_cache"](start, end)


def c_libraries() -> Sequence[ctypes.CDLL]:
    """Where generated code finds the functions that it calls but does not define."""
    return [_libc]


def open_for_reading(path: Path) -> int:
    """A descriptor that keeps nobody from writing, replacing or deleting the file."""
    # Opening a pipe would wait for its writer.
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK)


def create_private(path: Path) -> int:
    """A descriptor for writing a new file, which no other user can open."""
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)


def read_at(descriptor: int, into: memoryview, offset: int) -> int:
    """Reads at an offset, and returns the count of bytes. Threads may share the descriptor."""
    return os.preadv(descriptor, [into], offset)


def write_at(descriptor: int, content: memoryview, offset: int) -> int:
    """Writes at an offset, and returns the count of bytes. Threads may share the descriptor."""
    return os.pwrite(descriptor, content, offset)


def release_page_cache(descriptor: int) -> None:
    """Waits until a file is on the disk, so that the next one can have its pages of memory."""
    if sys.platform == "linux":
        os.fdatasync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def replace_file(source: Path, target: Path) -> None:
    """Renames over a file. Whoever has `target` open for reading keeps the old one."""
    os.replace(source, target)


def remove_file(path: Path) -> None:
    """Deletes a file. Its name is free at once, even if it is open for reading."""
    path.unlink()


def last_change_ns(descriptor: int) -> int:
    """When anything about a file changed. Unlike the time of writing, copying cannot keep it."""
    return os.fstat(descriptor).st_ctime_ns


def is_trusted(descriptor: int) -> bool:
    """Whether no other user can have written a file, apart from the administrator."""
    status = os.fstat(descriptor)
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & _WRITABLE_BY_OTHERS


def make_trusted(path: Path) -> None:
    """Takes the right to write one of this user's files from all others."""
    path.chmod(path.stat().st_mode & ~_WRITABLE_BY_OTHERS)


def boot_identity() -> str:
    """A text that differs after each restart of the machine."""
    if _IS_MACOS:
        return _sysctl(b"kern.bootsessionuuid").hex()
    return _text_of("/proc/sys/kernel/random/boot_id")


def become(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Replaces this process by a command, which takes over its streams and its exit status."""
    os.execve(command[0], list(command), environment)


def describe_exit(status: int) -> str:
    """A `returncode` of `subprocess` in words."""
    if status < 0:
        return f"signal {-status} ({signal.strsignal(-status)})"
    return f"exit status {status}"


@contextlib.contextmanager
def without_sigpipe() -> Iterator[None]:
    """Blocks SIGPIPE, by which writing to a crashed child would end a host that heeds it."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})
    try:
        yield
    finally:
        if signal.SIGPIPE in signal.sigpending():
            signal.sigwait({signal.SIGPIPE})
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def new_event_loop() -> AbstractEventLoop:
    import uvloop

    return uvloop.new_event_loop()


def on_signal(loop: AbstractEventLoop, number: int, callback: Callable[[], object]) -> None:
    loop.add_signal_handler(number, callback)


def reset_signal(loop: AbstractEventLoop, number: int) -> None:
    """Gives a signal the system's default effect."""
    loop.remove_signal_handler(number)
    signal.signal(number, signal.SIG_DFL)


def allowed_processors() -> Sequence[int]:
    """The logical processors in this process's affinity mask."""
    if hasattr(os, "sched_getaffinity"):
        return list(os.sched_getaffinity(0))
    return range(os.cpu_count() or 1)


def allowed_cores() -> int:
    """The number of physical cores that the allowed processors belong to."""
    if _IS_MACOS:
        return int.from_bytes(_sysctl(b"hw.physicalcpu"), "little") or 1
    return len({_core_of(processor) for processor in allowed_processors()})


def _core_of(processor: int) -> str:
    siblings = _text_of(f"/sys/devices/system/cpu/cpu{processor}/topology/thread_siblings_list")
    return siblings or str(processor)


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def swap_bytes() -> int | None:
    """The size of the swap space, or None where it grows on demand."""
    fields = dict(line.split()[:2] for line in _text_of("/proc/meminfo").splitlines())
    return 1024 * int(fields["SwapTotal:"]) if "SwapTotal:" in fields else None


def permit_amx() -> bool:
    """Asks Linux for AMX, without which it kills the process. That covers all threads and forks."""
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return not _IS_MACOS and not _libc.syscall(*request)


def arm_features() -> set[str]:
    """The features of an AArch64 processor that lockstep uses. LLVM does not find all of them."""
    if _IS_MACOS:
        found = {name for name, (_, _, key) in _ARM_FEATURES.items() if any(_sysctl(key))}
    else:
        read = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", _libc))
        found = {name for name, (word, bit, _) in _ARM_FEATURES.items() if read(word) >> bit & 1}
    return {"neon", *found}


def _sysctl(name: bytes) -> bytes:
    """A value of macOS's sysctl, which is empty for an unknown name."""
    value = ctypes.create_string_buffer(64)
    size = ctypes.c_size_t(len(value))
    has_failed = _libc.sysctlbyname(name, value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if has_failed else value.raw[: size.value]


def _text_of(path: str) -> str:
    try:
        return Path(path).read_text("ascii")
    except OSError:
        return ""
