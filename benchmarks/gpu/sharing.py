"""Lets processes take turns on one GPU, by a lock on a file, which ends even with a crash."""

import contextlib
import fcntl
import functools


@contextlib.contextmanager
def _holding(mode, lock):
    with lock.open("w") as file:
        fcntl.flock(file, mode)
        yield


# For first runs, and for timings.
shared, alone = (functools.partial(_holding, mode) for mode in (fcntl.LOCK_SH, fcntl.LOCK_EX))
