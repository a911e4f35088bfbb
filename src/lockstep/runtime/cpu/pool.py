"""Starts the threads that run the generated worker loop."""

from __future__ import annotations

import ctypes
import os
import threading

import numpy as np

from lockstep.program import abi
from lockstep.program.abi import Pool, Worker
from lockstep.program.memory import address_of, aligned_bytes
from lockstep.runtime.native import Library, python_function

# Python's own locks are a portable way for native code to sleep, and need no GIL.
_allocate_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire_lock = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_WORKER = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)


class ThreadPool:
    """Worker threads for the process. The caller of a launch function serves as thread 0."""

    def __init__(self, threads: int, code: bytes) -> None:
        # Linked on its own, so that no model's code stays mapped for the sake of the pool.
        library = Library([code], [abi.WORKER])
        record = aligned_bytes(8 * (Pool.WORDS + threads * Worker.WORDS)).view(np.int64)
        record[:] = 0
        record[Pool.THREADS] = threads
        record[Pool.ACQUIRE] = python_function("PyThread_acquire_lock")
        record[Pool.RELEASE] = python_function("PyThread_release_lock")
        self.address = address_of(record)
        # The workers never return, so their code and memory must outlive even the interpreter.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((record, library)))
        worker = _WORKER(library.address(abi.WORKER))
        for number in range(1, threads):
            lock = _allocate_lock()
            _acquire_lock(lock, 1)
            record[Pool.WORDS + number * Worker.WORDS + Worker.LOCK] = lock
            arguments = (self.address, number)
            threading.Thread(target=worker, args=arguments, name="lockstep", daemon=True).start()


class _Caller(threading.local):
    worker = 0


_pools: dict[tuple[int, int], ThreadPool] = {}
_starting, _caller = threading.Lock(), _Caller()


def use_pools_of(worker: int) -> None:
    """Gives this thread the pools of a server's worker, as a pool serves one run at a time."""
    _caller.worker = worker


def thread_pool(threads: int, code: bytes) -> ThreadPool:
    """The caller's pool of this size. `code` is the object file with the worker loop."""
    if (key := (_caller.worker, threads)) not in _pools:
        with _starting:
            if key not in _pools:
                _pools[key] = ThreadPool(threads, code)
    return _pools[key]


def _forget_pools() -> None:
    """Threads do not survive a fork, so the child starts its own."""
    global _starting
    _starting = threading.Lock()
    _pools.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_pools)
