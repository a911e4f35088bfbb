"""Compiles a Program's sources. LLVM works on one while Python generates the next."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import TypeVar

from lockstep.compiler.codegen.built import Source
from lockstep.compiler.codegen.cuda import compile_generic
from lockstep.compiler.codegen.cuda.tensor_cores.compiling import compile_cubins
from lockstep.compiler.codegen.llvm.machine import compile_object
from lockstep.compiler.codegen.llvm.pool import LlvmPool
from lockstep.errors import CompilerError, LockstepError, some_of
from lockstep.program.program import GpuFunction
from lockstep.program.target import CpuTarget, Progress, Target
from lockstep.threads import Threads

_Code = TypeVar("_Code")


# Told what LLVM starts on, and None when it is done. LLVM may abort the process in between.
witness: contextvars.ContextVar[Callable[[str | None], None]] = contextvars.ContextVar(
    "witness", default=lambda work: None
)


class Toolchain:
    """Compiles sources to machine code in the background. `labels` name the model's nodes."""

    def __init__(
        self, target: Target, host: CpuTarget, labels: Sequence[str], progress: Progress | None
    ) -> None:
        self._target, self._host, self._progress = target, host, progress
        self._labels, self._witness = labels, witness.get()
        self._pool = LlvmPool()
        self._threads = Threads(1 + self._pool.most, "lockstep-llvm")
        self._objects: list[Future[bytes]] = []
        self._generic: list[Future[GpuFunction]] = []
        self._tiled: list[Source] = []
        self._origins: dict[str, Iterable[int]] = {}
        self._finished = 0

    def __enter__(self) -> Toolchain:
        return self

    def __exit__(self, *failure: object) -> None:
        with contextlib.closing(self._pool):
            self._threads.shutdown(cancel_futures=True)

    def add(self, source: Source, origins: Iterable[int] = ()) -> None:
        """`origins` are the nodes of the first kernel that needs the source."""
        self._origins[source.name] = origins
        if source.language == "host":
            self._pool.expect(source.text)
            self._objects.append(self._threads.submit(self._compile_for_host, source))
        elif source.language == "ptx":
            self._generic.append(self._threads.submit(self._compile_generic, source))
        else:
            self._tiled.append(source)

    def finish(self) -> tuple[tuple[bytes, ...], tuple[GpuFunction, ...]]:
        tiled = []
        if not isinstance(self._target, CpuTarget):
            tiled = compile_cubins(self._tiled, self._target, self._advance)
        return self._results(self._objects), (*tiled, *self._results(self._generic))

    def _results(self, pending: Sequence[Future[_Code]]) -> tuple[_Code, ...]:
        for future in pending:
            future.result()
            self._advance()
        return tuple(future.result() for future in pending)

    def nodes_of(self, function: str) -> list[str]:
        return [self._labels[origin] for origin in sorted(self._origins[function])]

    @contextlib.contextmanager
    def blaming(self, origins: Iterable[int]) -> Iterator[None]:
        """A fault of the compiler inside this names the nodes."""
        try:
            yield
        except Exception as error:
            is_ours = isinstance(error, CompilerError)
            if isinstance(error, LockstepError | MemoryError) and not is_ours:
                raise
            cause = error if is_ours else f"{type(error).__name__}: {error}. Please report this."
            raise CompilerError(f"Compiling {self._work_on(origins)} failed. {cause}") from error

    def _work_on(self, origins: Iterable[int]) -> str:
        return some_of([self._labels[x] for x in sorted(origins)]) or "code that all nodes share"

    @contextlib.contextmanager
    def _compiling(self, source: Source) -> Iterator[None]:
        origins = self._origins[source.name]
        self._witness(self._work_on(origins))
        with self.blaming(origins):
            yield
        self._witness(None)

    def _compile_for_host(self, source: Source) -> bytes:
        def here() -> bytes:
            with self._compiling(source):
                return compile_object(source.text, self._host)

        with self.blaming(self._origins[source.name]):
            return self._pool.compile(source.text, self._host, here)

    def _compile_generic(self, source: Source) -> GpuFunction:
        assert not isinstance(self._target, CpuTarget)
        with self._compiling(source):
            return compile_generic(source, self._target)

    def _advance(self) -> None:
        self._finished += 1
        if self._progress is not None:
            total = len(self._objects) + len(self._generic) + len(self._tiled)
            self._progress(self._finished, total)
