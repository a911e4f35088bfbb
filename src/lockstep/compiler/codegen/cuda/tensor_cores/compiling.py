"""Compiles Triton sources to cubins, in a pool of processes."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import queue
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from lockstep import system
from lockstep.children.process import Child, ChildFailed, this_python
from lockstep.compiler.codegen.built import Source
from lockstep.errors import TensorCoresFailed
from lockstep.program.program import Box, GpuFunction
from lockstep.program.target import CudaTarget
from lockstep.threads import Threads

_SCRIPT = Path(__file__).with_name("worker.py")
_MOST_WORKERS = 16
_MOST_REMEMBERED = 2048
_MOST_CAUSE_CHARACTERS = 400
_MEMORY_FOLDER = "/dev/shm"
# For the files of one kernel in each worker.
_SCRATCH_BYTES = 48 << 20
_ASSEMBLER_VARIABLES = ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH")

# Variants of a model share most of their kernels.
_compiled: dict[tuple[str, CudaTarget], GpuFunction] = {}


def compile_cubins(
    sources: Sequence[Source], target: CudaTarget, advance: Callable[[], None]
) -> list[GpuFunction]:
    """Raises `TensorCoresFailed` with all that do not compile, once the others have."""
    causes: dict[str, str] = {}
    functions = {x.name: known for x in sources if (known := _compiled.get((x.name, target)))}
    for _ in functions:
        advance()
    missing = [source for source in sources if source.name not in functions]
    cores = len(system.allowed_processors())
    count = max(min(len(missing), cores, _MOST_WORKERS), 1)
    with contextlib.ExitStack() as stack:
        scratch = tempfile.TemporaryDirectory(prefix="lockstep", dir=_scratch_parent())
        folder = Path(stack.enter_context(scratch))
        python = this_python(_environment(folder, target))

        def start_worker() -> Child:
            return stack.enter_context(Child(python, _SCRIPT, log_folder=folder))

        idle: queue.SimpleQueue[Child] = queue.SimpleQueue()
        for _ in range(count if missing else 0):
            idle.put(start_worker())

        def compile_one(source: Source) -> GpuFunction | None:
            worker = idle.get()
            try:
                return _compile(worker, source, target)
            except ChildFailed as failure:
                cause = str(failure)[-_MOST_CAUSE_CHARACTERS:]
                causes[source.name] = f"Triton {target.triton} failed: {cause}"
                worker = worker if worker.alive else start_worker()
                return None
            finally:
                idle.put(worker)

        threads = Threads(count, "lockstep-triton")
        try:
            for function in threads.map(compile_one, missing):
                if function is not None:
                    functions[function.name] = _compiled[function.name, target] = function
                advance()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
    if causes:
        raise TensorCoresFailed(dict(sorted(causes.items())))
    if len(_compiled) > _MOST_REMEMBERED:
        _compiled.clear()
    return [functions[source.name] for source in sources]


def _scratch_parent() -> str | None:
    """A folder in memory, since a kernel's source holds the model's scalar constants."""
    is_usable = os.access(_MEMORY_FOLDER, os.W_OK)
    has_room = is_usable and shutil.disk_usage(_MEMORY_FOLDER).free >= _SCRATCH_BYTES
    return _MEMORY_FOLDER if has_room else None


def _environment(folder: Path, target: CudaTarget) -> dict[str, str]:
    """A worker's variables.

    Triton's own settings are left out. They are meant for the user's kernels, and would change
    ours unseen by the cache's key.
    """
    variables = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("TRITON_") or name in _ASSEMBLER_VARIABLES
    }
    variables["TMPDIR"] = str(folder)
    # The lines of a source that is thrown away would be two thirds of a cubin.
    variables["TRITON_DISABLE_LINE_INFO"] = "1"
    spec = importlib.util.find_spec("triton")
    if spec and spec.origin and target.spec.assembler == 12:
        # Triton's wheel has a CUDA 13 assembler too, whose cubins need driver 580. The version of
        # the PTX follows the assembler's. A Triton without its own keeps the user's.
        assembler = Path(spec.origin).parent / "backends" / "nvidia" / "bin" / "ptxas"
        if assembler.exists():
            variables |= dict.fromkeys(_ASSEMBLER_VARIABLES, str(assembler))
    return variables


def _compile(worker: Child, source: Source, target: CudaTarget) -> GpuFunction:
    assert source.settings is not None
    limits = {
        "capability": target.capability,
        "assembled_for": target.assembled_for,
        "shared_memory": target.shared_memory,
        "tensor_memory": target.spec.tensor_memory,
    }
    job = {"name": source.name, "text": source.text} | vars(source.settings) | limits
    result = worker.call(None, "compile_kernel", job=job)
    return GpuFunction(
        name=source.name,
        cluster=source.settings.cluster,
        waits=target.overlaps_kernels,
        boxes=tuple(Box(*box) for box in result.pop("boxes")),
        **result,
    )
