"""Spreads a large model's LLVM work over child processes, since llvmlite has one global lock."""

from __future__ import annotations

import contextlib
import os
import queue
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lockstep import system
from lockstep.children.process import Child, ChildFailed, this_python
from lockstep.compiler.codegen.llvm.machine import compile_object
from lockstep.program.target import CpuTarget

_MOST_CHILDREN = 5
# Of the IR that waits. LLVM takes about twice as long for this as a child takes to start.
_CHARACTERS_FOR_A_CHILD = 400_000
_MOST_START_SECONDS = 60
_MOST_REMEMBERED = 2048

# Variants of a model share most of their kernels.
_from_children: dict[tuple[str, CpuTarget], bytes] = {}


def most_children() -> int:
    """Where Python is embedded or frozen, `sys.executable` is the application itself."""
    is_python = Path(sys.executable or "").name.startswith("python")
    cores = len(system.allowed_processors())
    return min(cores - 1, _MOST_CHILDREN) if is_python else 0


class LlvmPool:
    """This process's own LLVM, and up to `most` children, which join as work piles up.

    A child gives the same object code, so one that cannot start is not missed.
    """

    def __init__(self) -> None:
        self.most, self._started, self._waiting = most_children(), 0, 0
        self._idle: queue.SimpleQueue[Child | None] = queue.SimpleQueue()
        self._idle.put(None)
        self._children, self._lock = contextlib.ExitStack(), threading.Lock()

    def expect(self, text: str) -> None:
        """`compile` will be called with it."""
        with self._lock:
            self._waiting += len(text)
        if self._started < min(self.most, self._waiting // _CHARACTERS_FOR_A_CHILD):
            self._started += 1
            with contextlib.suppress(OSError):
                python = this_python(os.environ | {"OPENBLAS_NUM_THREADS": "1"})
                child = self._children.enter_context(Child(python, __file__))
                threading.Thread(target=self._admit, args=[child], name="lockstep-llvm").start()

    def _admit(self, child: Child) -> None:
        # Its pipes are closed if the compile ends first.
        with contextlib.suppress(ChildFailed, ValueError, OSError):
            child.call(_MOST_START_SECONDS, "start")
            self._idle.put(child)

    def compile(self, text: str, target: CpuTarget, here: Callable[[], bytes]) -> bytes:
        """Waits for a free LLVM, and calls `here` if that is this process's own."""
        child = self._idle.get()
        try:
            if known := _from_children.get((text, target)):
                return known
            if child is None:
                return here()
            code: bytes = child.call(None, "compile_in_child", text=text, target=vars(target))
            if len(_from_children) > _MOST_REMEMBERED:
                _from_children.clear()
            return _from_children.setdefault((text, target), code)
        finally:
            with self._lock:
                self._waiting -= len(text)
            self._idle.put(child)

    def close(self) -> None:
        self._children.close()


def start(report: object) -> None:
    """Answers once the child has imported this module."""


def compile_in_child(report: object, text: str, target: dict[str, Any]) -> bytes:
    return compile_object(text, CpuTarget(**target))
