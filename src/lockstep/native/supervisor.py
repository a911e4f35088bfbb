"""Runs a program for `lockstep exec`, and says at the end if no model was loaded on lockstep.

It is a script of its own, in a process without threads, so that it can wait for signals. To whoever
started it, it ends as the program does.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import shutil
import signal
import sys
from typing import NoReturn

_FORWARDED = {
    signal.SIGALRM,
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGWINCH,
}
_AWAITED = {*_FORWARDED, signal.SIGCHLD}
_SET_PARENT_DEATH_SIGNAL = 1
_CANNOT_EXECUTE = 126


def supervise(scratch: str, log: str, complaint: str, *command: str) -> NoReturn:
    """Runs a command, then removes `scratch`. `log` grows with each model that is loaded."""
    size = _size_of(log)
    # Python ignores the first two, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    if not (child := os.fork()):
        _become(command, mask)
    # Whoever is at the other end must see it when the program closes its input or output.
    os.closerange(0, 2)
    status = _wait_for(child)
    has_loaded = _size_of(log) != size
    shutil.rmtree(scratch, ignore_errors=True)
    if not has_loaded:
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)
        with contextlib.suppress(OSError):
            os.write(2, os.fsencode(f"{complaint}\n"))
    _end_with(status)


def _size_of(path: str) -> int:
    return os.path.getsize(path) if os.path.exists(path) else 0


def _become(command: tuple[str, ...], mask: set[int | signal.Signals]) -> NoReturn:
    # SIGKILL cannot be forwarded.
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL))
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        os.execv(command[0], command)
    except OSError as error:
        print(f"error: {command[0]!r} does not start: {error.strerror}.", file=sys.stderr)
    os._exit(_CANNOT_EXECUTE)


def _wait_for(child: int) -> int:
    """Its exit status, or its signal negated."""
    while True:
        received = signal.sigwaitinfo(_AWAITED)
        # What the terminal sends reaches the program by itself, except for a hangup.
        is_for_us_alone = received.si_code <= 0 or received.si_signo == signal.SIGHUP
        if received.si_signo in _FORWARDED and is_for_us_alone:
            os.kill(child, received.si_signo)
        # As a container's first process, this one inherits orphans too.
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                return os.waitstatus_to_exitcode(ended[1])


def _end_with(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        os.kill(os.getpid(), -status)
    os._exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    supervise(*sys.argv[1:])
